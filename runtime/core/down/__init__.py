"""The way down: from the device to the host, and from the host to storage."""
