"""The link between the caches of different machines. docs/peers.md describes it."""
