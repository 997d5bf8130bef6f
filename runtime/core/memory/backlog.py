"""The queue of nodes that storage should get, and the count of the pages that never got there."""

from __future__ import annotations

from collections import OrderedDict

from kvtier.runtime.core.index import Engine, Node
from kvtier.runtime.core.index.tree import MUST_STORE
from kvtier.runtime.core.options import CoreOptions


class Backlog(OrderedDict[Node, int]):
    """Maps each queued node to its ticket, a serial number by which a drain knows what to wait for."""

    def __init__(self, options: CoreOptions) -> None:
        super().__init__()
        self._options = options
        self.epoch = 1
        """A node is in storage if its `stored` equals this. It changes with the store, or at a clear."""
        self.ticket = 0
        self.filters_writes = False
        """Whether the store is full, so that it gets only what write admission finds worth keeping."""
        # Those that can move on now. The rest wait for the job that fills their host pages.
        self.on_host: OrderedDict[Node, None] = OrderedDict()
        self.on_device: OrderedDict[Node, None] = OrderedDict()
        self.lost_pages = 0
        self._tally = 1

    def is_due(self, node: Node) -> bool:
        """Whether storage should get `node` once the host has it."""
        if not self._lacks(node):
            return False
        return not self.filters_writes or bool(node.storable & MUST_STORE or (node.note and node.note.keep))

    def skips(self, node: Node) -> bool:
        """Whether storage would get `node`, were it not for write admission."""
        return self._lacks(node) and not self.is_due(node) and node not in self

    def _lacks(self, node: Node) -> bool:
        """Whether storage lacks `node`, and the write policy would send it there."""
        options = self._options
        if not (options.storage and node.storable and node.alive and node.stored != self.epoch):
            return False
        is_selective = options.write_policy == "write_through_selective"
        return not is_selective or node.hits > 0 or bool(node.storable & MUST_STORE)

    def add(self, node: Node, ticket: int | None = None) -> None:
        if node not in self:
            if ticket is None:
                self.ticket = ticket = self.ticket + 1
            self[node] = ticket
        self.place(node)

    def place(self, node: Node) -> None:
        """File a queued node under the step that it needs next: a backup, or a copy to the host."""
        if node.host is None:
            self.on_host.pop(node, None)
        else:
            self.on_host[node] = None
        if node.host is None and not node.job:
            self.on_device[node] = None
        else:
            self.on_device.pop(node, None)

    def remove(self, node: Node) -> int | None:
        self.on_host.pop(node, None)
        self.on_device.pop(node, None)
        return self.pop(node, None)

    def lose(self, node: Node) -> None:
        """Give up on saving a node. Its next use queues it again, but each tally counts it once."""
        self.remove(node)
        if node.lost != self._tally:
            node.lost = self._tally
            self.count_lost(node.end - node.start, node.engine, *node.earlier_engines)

    def count_lost(self, pages: int, *engines: Engine | None) -> None:
        self.lost_pages += pages
        for engine in filter(None, engines):
            engine.lost_pages += pages

    def tally(self, engine: Engine | None) -> int:
        """Return the number of an engine's pages, or of all, that were lost since the last such call."""
        counts = engine or self
        lost, counts.lost_pages = counts.lost_pages, 0
        self._tally += 1
        return lost

    def forget_storage(self) -> None:
        self.epoch += 1
        self.filters_writes = False
        for queue in (self, self.on_host, self.on_device):
            queue.clear()
