"""What the server remembers of conversations. The scheduler or the router holds it for all tokenizers."""
