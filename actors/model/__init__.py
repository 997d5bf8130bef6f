"""The model that the scheduler runs: its files, its forward pass and sampling."""
