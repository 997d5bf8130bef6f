"""The transformers implementation, which runs any causal model's own modules over the pool's pages."""
