"""Any causal model of transformers: its own modules, over the pool's pages."""
