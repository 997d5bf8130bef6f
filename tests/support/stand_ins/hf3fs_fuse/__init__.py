"""A stand-in for the package of 3FS."""
