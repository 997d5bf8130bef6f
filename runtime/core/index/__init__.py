"""What the core indexes: the radix tree, the owners of its nodes, and the leases that hold them."""

from kvtier.runtime.core.index.fetch import Fetch, FetchState, Miss
from kvtier.runtime.core.index.leases import Lease, Purpose, Resume
from kvtier.runtime.core.index.owners import Engine, Owner, Tenant
from kvtier.runtime.core.index.tree import Node, Tree, locate, path

__all__ = [
    "Engine", "Fetch", "FetchState", "Lease", "Miss", "Node", "Owner", "Purpose", "Resume", "Tenant",
    "Tree", "locate", "path",
]  # fmt: skip
