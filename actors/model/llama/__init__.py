"""The Llama family, tuned by hand."""
