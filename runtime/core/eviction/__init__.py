"""Which page leaves first."""
