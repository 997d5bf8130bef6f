"""The native implementation, which runs the Llama family."""
