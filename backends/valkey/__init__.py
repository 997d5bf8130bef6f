"""The `valkey` backend."""
