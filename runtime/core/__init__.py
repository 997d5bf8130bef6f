"""Every decision of the cache, as a synchronous state machine with no I/O and no clock."""
