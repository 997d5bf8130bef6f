"""The way up: finding a request's hit, and bringing it from storage and the host to the device."""
