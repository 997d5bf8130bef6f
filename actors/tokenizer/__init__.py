"""The tokenizer actor: HTTP, validation and text."""
