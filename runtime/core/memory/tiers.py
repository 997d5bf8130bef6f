"""Which nodes each pool holds, which of them are pinned, and which may be evicted."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Literal, Protocol

from kvtier.runtime.core.allocator import Allocator, Pages, page_ids
from kvtier.runtime.core.eviction.fair import FairLeaves
from kvtier.runtime.core.eviction.policy import Evictor, Leaves, orphans_first
from kvtier.runtime.core.index import Engine, Lease, Node, Tenant, Tree, path
from kvtier.runtime.core.index.owners import DEVICE, HOST
from kvtier.runtime.core.index.tree import MAY_SEND
from kvtier.runtime.core.memory.backlog import Backlog
from kvtier.runtime.core.options import CoreOptions
from kvtier.runtime.keys import Key

_REMEMBERED_EVICTIONS = 8192


@dataclass(frozen=True)
class TierChange:
    """Says that pages have entered or left a tier. The kind `cleared` empties every tier."""

    kind: Literal["stored", "removed", "cleared"]
    tier: Literal["device", "host"] = "device"
    hashes: bytes = b""
    parent_hash: bytes | None = None
    tokens: bytes = b""
    namespace: bytes = b""


class Neighbours(Protocol):
    """The other cores that share the host pool's memory."""

    def lend(self, pages: int, victim: Node | None) -> bool:
        """Add free host pages, if the others value some less than this core values `victim`."""

    def used(self) -> None:
        """Hear that a request has ended."""

    @property
    def pinned_pages(self) -> int:
        """The memory that their pins hold, in this core's pages."""


class Tiers:
    """The tree, the two pools' allocators, and the candidates for eviction from each pool.

    Whoever changes a node's state calls `settle` afterwards, which keeps the candidates exact.
    """

    def __init__(self, options: CoreOptions, policy: Evictor) -> None:
        self.policy = policy
        self._has_orphans = bool(options.checkpoint_pages)  # so that a leaf's rank depends on its children
        if self._has_orphans:
            policy.rank = orphans_first(policy.rank)
        self.tree = Tree(options.page_size, self._split, options.lends)
        self.device = Allocator(options.device_pages)
        self.host = Allocator(options.host_pages)
        self.neighbours: Neighbours | None = None
        self.device_cached = 0  # pages in the tree and not pinned
        self.host_cached = 0
        self.device_leaves, self.host_leaves = Leaves(policy.rank), Leaves(policy.rank)
        policy.order(self.device_leaves, self.host_leaves)
        self.shared: list[FairLeaves] = []  # those two, once there are tenants
        self.active_weight = 1.0  # the sum of the weights of the tenants that are not idle
        self.changed_tenants: dict[Tenant, None] = {}  # those whose figures have, since the last stats
        self.duplicates: dict[Node, None] = {}  # unpinned host copies of nodes on the device
        self.kept_above: set[Node] = set()  # those that a cache above has on its device, and will save again
        self._drops_kept = not options.lends  # Peers cannot read those devices.
        self._new_storable = MAY_SEND * options.machine
        self.unsaved = Backlog(options)
        # Stored nodes with a use that storage has not heard of, and the backlog's last ticket at that time.
        self.untouched: dict[Node, int] = {}
        self.evicted_pages = {"device": 0, "host": 0}
        self.changes: list[TierChange] | None = None  # set it to a list to have them
        self._evictions: dict[int, None] = {}

    def share(self) -> None:
        """Divide the pools among tenants from now on. Until this is called, tenants cost nothing."""
        if not self.shared:
            self.shared = [FairLeaves(self.policy.rank, tier) for tier in (DEVICE, HOST)]
            for fair, plain in zip(self.shared, (self.device_leaves, self.host_leaves), strict=True):
                for node in plain.members:
                    fair.add(node)
            self.device_leaves, self.host_leaves = self.shared
            self.policy.order(*self.shared)

    def _count(self, node: Node, tier: int, pages: int) -> None:
        tenant = node.owner.tenant
        tenant.pages[tier] += pages
        if node.engine:  # so there is no device tier
            node.engine.host_pages += pages
        if self.shared:
            self.shared[tier].changed[tenant] = self.changed_tenants[tenant] = None

    def _grow(self, lease: Lease, key: Key, limit: int, parent: Node) -> Node:
        node = self.tree.grow(key, limit, parent)
        node.owner, node.born_s = lease.owner, max(lease.born_s, parent.born_s)
        node.engine, node.storable = lease.engine, self._new_storable
        self.policy.inserted(node, lease)
        return node

    def used_by(self, engine: Engine | None, nodes: Iterable[Node]) -> None:
        """Note that an engine is the last to have used these nodes."""
        if engine is None:
            return
        for node in nodes:
            if (last := node.engine) is not engine:
                pages, node.engine = len(node.host or ()), engine
                engine.host_pages += pages
                if last:
                    last.host_pages -= pages
                    users = (last, *node.earlier_engines)
                    node.earlier_engines = tuple(
                        each for each in users if each.is_attached and each is not engine
                    )
                    node.lost = 0  # so that its new user hears of a loss too

    def give_up(self, engine: Engine, node: Node) -> None:
        """Leave a node to the other engines that use it, if there are any."""
        if others := [each for each in node.users if each is not engine]:
            self.used_by(others[0], [node])
            node.earlier_engines = tuple(others[1:])

    def _split(self, upper: Node, lower: Node) -> None:
        """Enter the upper half of a split node wherever the lower half is listed."""
        if lower in self.duplicates:
            self.duplicates[upper] = None
        if lower in self.kept_above:
            self.kept_above.add(upper)
        if lower in self.unsaved:
            self.unsaved.add(upper, self.unsaved[lower])
        if lower in self.untouched:
            self.untouched[upper] = self.untouched[lower]

    def merge(self, nodes: list[Node]) -> None:
        """Merge the neighbouring nodes of a pinned path that are in the same state.

        A chat's turns and partial evictions cut a long prefix ever finer, and each piece would cost a job.
        """
        first = 0
        for at, upper in enumerate(nodes, 1):
            if len(upper.children) == 1 and at < len(nodes) and self._alike(upper, nodes[at]):
                self.duplicates.pop(upper, None)
                self.untouched.pop(upper, None)
                continue
            if at - first > 1:
                self.tree.join(nodes[first:at])
            first = at

    def _alike(self, upper: Node, lower: Node) -> bool:
        return (
            bool(upper.hits) == bool(lower.hits)
            and upper.note is lower.note
            and upper.pins == 1
            and not (upper.job or lower.job or upper.host_pins or lower.host_pins)
            and (upper.host is None) == (lower.host is None)
            and (upper.storable, upper.stored, not upper.hashes)
            == (lower.storable, lower.stored, not lower.hashes)
            and upper not in self.unsaved
            and lower not in self.unsaved
            and (upper in self.untouched) == (lower in self.untouched)
            and len(lower.edge) == self.tree.page_bytes
            and self.policy.rank(upper) == self.policy.rank(lower)
        )

    def settle(self, node: Node) -> None:
        """Update whether `node` may be evicted. If it is an unneeded hole, remove it, and so on upwards."""
        while node.end:
            if not node.alive:
                self._release_flushed(node)
            if self._has_orphans:
                self.device_leaves.members.pop(node, None)
                self.host_leaves.members.pop(node, None)
            on_device = node.device is not None
            leaves = self.device_leaves
            if on_device and node.alive and not node.pins and not node.device_children:
                if node not in leaves.members:
                    leaves.add(node)
            elif node in leaves.members:
                leaves.remove(node)

            if self.host.capacity:
                loose = node.host is not None and not node.host_pins
                if loose and (is_copy := on_device or node in self.kept_above):
                    self.duplicates[node] = None
                else:
                    self.duplicates.pop(node, None)
                leaves = self.host_leaves
                if loose and not is_copy and not node.children:
                    if node not in leaves.members:
                        leaves.add(node)
                elif node in leaves.members:
                    leaves.remove(node)
                if node in self.unsaved:
                    self.unsaved.place(node)

            if on_device or node.host is not None or node.job:
                return
            if node in self.unsaved:
                self.unsaved.lose(node)
            if node in self.untouched:
                del self.untouched[node]
            node.stored = 0  # if it is ever recomputed, storage has failed to supply it
            if node.children or node.host_pins or node.parent.children.get(node.edge) is not node:
                return
            if node.alive:
                self.policy.evicted(node)
                self._evictions[hash((node.namespace, node.start, node.edge))] = None
                if len(self._evictions) > 2 * _REMEMBERED_EVICTIONS:
                    self._evictions = dict.fromkeys(list(self._evictions)[_REMEMBERED_EVICTIONS:])
            self.kept_above.discard(node)
            self.tree.remove(node)
            node = node.parent

    def holes(self, lease: Lease, key: Key, node: Node, limit: int) -> list[Node]:
        """Return the holes after `node` that no job fills, creating them as needed. The caller fills them."""
        last = self.tree.match(key, limit, node)
        nodes = path(last, node.end)
        for i, found in enumerate(nodes):
            if found.host is not None or found.device is not None or found.job:
                return nodes[:i]
        while last.end < limit:
            parent, last = last, self._grow(lease, key, limit, last)
            self.settle(parent)
            nodes.append(last)
        return nodes

    def note_kept(self, nodes: list[Node], is_kept: bool) -> None:
        """Note whether a cache above has these nodes on its device. If so, their host copies go first."""
        for node in nodes if self._drops_kept else ():
            if is_kept != (node in self.kept_above):
                (self.kept_above.add if is_kept else self.kept_above.remove)(node)
                self.settle(node)

    def bridge(self, lease: Lease, node: Node, page: int) -> Node:
        """Return the lease's node that ends at `page`, after `node`. The caller pins the holes on the way."""
        last = self.tree.match(lease.key, page, node)
        while last.end < page:
            parent, last = last, self._grow(lease, lease.key, page, last)
            self.settle(parent)
        return last

    def reach_on_host(self, key: Key, limit: int, node: Node) -> Node:
        """Follow `key` on from `node` for as long as the host has its pages, or a job is bringing them."""
        for found in path(self.tree.match(key, limit, node), node.end):
            if found.host is None and not found.job:
                break
            node = found
        return node

    def publish(
        self, lease: Lease, key: Key, tail: Node, limit: int, pages: Pages, duplicates: Pages, first: int = 0
    ) -> list[Node]:
        """Put the key's pages after `tail` on the device, and return their nodes. The caller pins the last.

        `pages` begins at page `first` of the key. Those that the tree had already are added to `duplicates`.
        """
        last = self.tree.match(key, limit, tail)
        nodes = path(last, tail.end)
        while last.end < limit:
            last = self._grow(lease, key, limit, last)
            nodes.append(last)
        for node in nodes:
            node.storable |= lease.storable
            if node.device is None:
                self.set_device(node, pages[node.start - first : node.end - first])
            else:
                duplicates += pages[node.start - first : node.end - first]
        return nodes

    def _release_flushed(self, node: Node) -> None:
        """Free each copy of a flushed node that nothing holds any more."""
        if node.device is not None and not node.pins and not node.job:
            self.device.give(self._unset_device(node))
        if node.host is not None and not node.host_pins:
            self.host.give(self._unset_host(node))

    def was_evicted(self, key: Key, page: int) -> bool:
        """Whether a node that began with this page was evicted lately. This only explains a miss."""
        size = self.tree.page_bytes
        edge = key.marks.get(page, b"") + key.data[page * size : (page + 1) * size]
        return hash((key.namespace, page, edge)) in self._evictions

    def pin(self, node: Node) -> None:
        """Keep `node` and its ancestors on the device."""
        while True:
            node.pins += 1
            if node.pins > 1:
                return
            self.device_cached -= node.end - node.start
            if node in self.device_leaves.members:
                self.device_leaves.remove(node)
            node = node.parent

    def unpin(self, node: Node) -> None:
        while True:
            node.pins -= 1
            if node.pins:
                return
            self.device_cached += node.end - node.start
            if not node.device_children or not node.alive:
                self.settle(node)
            node = node.parent

    def pin_host(self, tail: Node, start: int, change: int = 1) -> None:
        """Keep the host copies, present or to come, from page `start` through `tail`."""
        for node in reversed(path(tail, start)):
            if node.host is not None:
                self.host_cached += len(node.host) * ((node.host_pins + change == 0) - (node.host_pins == 0))
            node.host_pins += change
            self.settle(node)

    def unpin_host(self, tail: Node, start: int) -> None:
        self.pin_host(tail, start, -1)

    def pin_for(self, lease: Lease, tail: Node | None) -> None:
        """Move a lease's pin on the device to `tail`."""
        if tail is not lease.tail:
            if tail is not None:
                self.pin(tail)
            if lease.tail is not None:
                self.unpin(lease.tail)
            lease.tail = tail

    def hold_for(self, lease: Lease, held: tuple[Node, int] | None) -> None:
        """Move a lease's pin on the host to `held`, which is a tail and a start."""
        if held != lease.held:
            if held:
                self.pin_host(*held)
            if lease.held:
                self.unpin_host(*lease.held)
            lease.held = held

    def hold_more(self, lease: Lease, tail: Node) -> None:
        """Lengthen a lease's pin on the host, which starts at page 0."""
        end = lease.held[0].end if lease.held else 0
        if tail.end > end:
            self.pin_host(tail, end)
            lease.held = (tail, 0)

    def set_device(self, node: Node, pages: Pages) -> None:
        """Give `node` its device pages. The caller pins it, or a descendant, next."""
        node.device = pages
        node.parent.device_children += 1
        self._count(node, DEVICE, len(pages))
        self.device_cached += len(pages)
        if node.parent in self.device_leaves.members:
            self.device_leaves.remove(node.parent)
        if node.host is not None:
            self.settle(node)
        if self.changes is not None:
            self._tell("stored", "device", node)

    def set_host(self, node: Node, pages: Pages) -> None:
        node.host = pages
        self._count(node, HOST, len(pages))
        if not node.host_pins:
            self.host_cached += len(pages)
        self._tell("stored", "host", node)

    def _unset_device(self, node: Node) -> Pages:
        pages, node.device = node.device, None
        assert pages is not None
        node.parent.device_children -= 1
        self._count(node, DEVICE, -len(pages))
        self.device_cached -= len(pages)
        if self.changes is not None:
            self._tell("removed", "device", node)
        return pages

    def _unset_host(self, node: Node) -> Pages:
        pages, node.host = node.host, None
        assert pages is not None
        self.host_cached -= len(pages)
        self._count(node, HOST, -len(pages))
        self._tell("removed", "host", node)
        return pages

    def evict_device(self, node: Node) -> Pages:
        """Take a device leaf's pages. The caller frees them, or hands them to the job that reads them."""
        pages = self._unset_device(node)
        self.evicted_pages["device"] += len(pages)
        self.settle(node)
        if node.alive:
            self.settle(node.parent)
        return pages

    def would_displace_better(self, node: Node, count: int) -> bool:
        """Whether demoting `count` pages of this leaf would cost host pages that should outlast it."""
        if node.children or node.host_pins or node in self.unsaved:
            return False
        count -= len(self.host.free)
        for copy in self.duplicates:
            if count <= 0:
                break
            count -= copy.end - copy.start
        victim = self.host_leaves.first() if count > 0 else None
        if victim is None or victim.owner.tenant is not node.owner.tenant:
            return False
        return self.policy.rank(node) < self.policy.rank(victim)

    def take_host(self, count: int, spared: Container[Node] = ()) -> Pages:
        """Take up to `count` host pages: free ones, then copies of device pages, then the policy's choice."""
        while (lacking := count - len(self.host.free)) > 0:
            node = self.host_victim(spared)
            if self.neighbours and self.neighbours.lend(lacking, node):
                continue
            if node is None or node in spared:
                break
            self.evict_host(node, lacking)
        return self.host.take(count)

    def host_victim(self, spared: Container[Node]) -> Node | None:
        """Return the next node to leave the host. If that is `spared`, none can."""
        # The newest copy is of the page that is furthest from leaving the device.
        copies = (node for node in reversed(self.duplicates) if node not in spared)
        return next(copies, None) or self.host_leaves.first()

    def evict_host(self, node: Node, count: int) -> None:
        """Free the last `count` host pages of a `host_victim`, or all that it has."""
        if node.end - node.start > count:
            self.tree.cut(node, node.end - count)
        self.evicted_pages["host"] += node.end - node.start
        self.drop_host(node)

    def drop_host(self, node: Node) -> None:
        """Free a node's host pages, which nothing may hold."""
        self.host.give(self._unset_host(node))
        self.settle(node)

    def flush(self) -> None:
        """Empty the tree. Pages that are held are freed when their holders end."""
        for node in list(self.unsaved):
            self.unsaved.lose(node)
        self.untouched.clear()
        self.kept_above.clear()
        for node in self.tree.replace_root():
            self.settle(node)
        self._evictions.clear()
        self.device.kept.clear()
        self.policy.flushed()
        if self.changes is not None:
            self.changes.append(TierChange("cleared"))

    def remove(self, heads: list[Node]) -> Node:
        """Flush only these children of the root, and all below them. Returns the root that they now have."""
        root = self.tree.detach(heads)
        nodes = list(self.tree.nodes(root))
        for node in nodes:
            self._tell_tiers("removed", node)
            self.policy.evicted(node)
            self.unsaved.remove(node)
            self.untouched.pop(node, None)
            self.kept_above.discard(node)
        for node in (root, *nodes):
            node.alive = False
        for node in reversed(nodes):
            self.settle(node)
        for at in reversed(range(len(self.device.kept))):
            if not self.device.kept[at].after.alive:
                self.device.free.append(self.device.take_kept(at))
        return root

    def snapshot(self) -> None:
        """Start the list of changes afresh, with all that each tier holds."""
        self.changes = [TierChange("cleared")]
        for node in self.tree.nodes():
            self._tell_tiers("stored", node)

    def _tell_tiers(self, kind: Literal["stored", "removed"], node: Node) -> None:
        if node.device is not None:
            self._tell(kind, "device", node)
        if node.host is not None:
            self._tell(kind, "host", node)

    def _tell(self, kind: Literal["stored", "removed"], tier: Literal["device", "host"], node: Node) -> None:
        """Add a change to the list, if anyone has subscribed."""
        if self.changes is not None and node.alive and not node.checkpoint:
            self.tree.last_hash(node)
            parent_hash = self.tree.last_hash(node.parent) if node.start else None
            self.changes.append(TierChange(kind, tier, node.hashes, parent_hash, node.data, node.namespace))


def device_pages(nodes: list[Node]) -> Pages:
    pages = page_ids()
    for node in nodes:
        assert node.device is not None
        pages += node.device
    return pages


def host_pages(nodes: list[Node]) -> Pages:
    pages = page_ids()
    for node in nodes:
        assert node.host is not None
        pages += node.host
    return pages
