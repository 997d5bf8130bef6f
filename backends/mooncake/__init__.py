"""The `mooncake` backend."""
