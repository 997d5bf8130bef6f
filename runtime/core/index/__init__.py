"""What the core indexes: the radix tree, the owners of its nodes, and the leases that hold them."""
