"""The `hf3fs` backend."""
