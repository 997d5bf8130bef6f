"""Pages as checked records in a backend."""
