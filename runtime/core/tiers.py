"""Which nodes each pool holds, which are pinned, and which may go."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Container
from dataclasses import dataclass
from typing import Literal

from kvtier.runtime.core.allocator import Allocator, Pages, page_ids
from kvtier.runtime.core.eviction.policy import Policy
from kvtier.runtime.core.keys import Key
from kvtier.runtime.core.tree import Node, Tree, path

_REMEMBERED_EVICTIONS = 8192


@dataclass(frozen=True)
class Event:
    """Pages entered or left a tier. `cleared` empties every tier."""

    kind: Literal["stored", "removed", "cleared"]
    tier: Literal["device", "host"] = "device"
    hashes: bytes = b""
    parent_hash: bytes | None = None
    tokens: bytes = b""
    namespace: bytes = b""


class Tiers:
    """The tree and the two pools. Every change of a node's state ends with `settle`."""

    def __init__(self, page_size: int, device_pages: int, host_pages: int, policy: Policy) -> None:
        self.policy = policy
        self.tree = Tree(page_size, self._split)
        self.device = Allocator(device_pages)
        self.host = Allocator(host_pages)
        self.device_cached = 0  # pages in the tree and not pinned
        self.host_cached = 0
        self.device_leaves = policy.leaves()
        self.host_leaves = policy.leaves()
        self.duplicates: dict[Node, None] = {}  # unpinned host copies of nodes on the device
        self.unsaved: OrderedDict[Node, int] = OrderedDict()  # tickets of nodes that await their backup
        self.lost_pages = 0
        self.evicted_pages = {"device": 0, "host": 0}
        self.events: list[Event] | None = None  # set it to a list to have them
        self._evictions: dict[int, None] = {}

    def _split(self, upper: Node, lower: Node) -> None:
        if lower in self.duplicates:
            self.duplicates[upper] = None
        if lower in self.unsaved:
            self.unsaved[upper] = self.unsaved[lower]

    def mend(self, nodes: list[Node]) -> None:
        """Join the nodes of a pinned path that nothing tells apart any more.

        Turns and partial evictions cut a long chain ever finer, and each piece would cost a job.
        """
        first = 0
        for at, upper in enumerate(nodes, 1):
            if len(upper.children) == 1 and at < len(nodes) and self._alike(upper, nodes[at]):
                self.duplicates.pop(upper, None)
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
            and len(lower.edge) == self.tree.page_bytes
            and self.policy.rank(upper) == self.policy.rank(lower)
        )

    def settle(self, node: Node) -> None:
        """Enter `node` among those that may go, or not. Remove it, and so on upwards, if it is empty."""
        while node.end:
            if not node.alive:
                self._release_flushed(node)
            on_device = node.device is not None
            leaves = self.device_leaves
            if on_device and node.alive and not node.pins and not node.device_children:
                if node not in leaves.members:
                    leaves.add(node)
            elif node in leaves.members:
                leaves.remove(node)

            if self.host.capacity:
                loose = node.host is not None and not node.host_pins
                if loose and on_device:
                    self.duplicates[node] = None
                else:
                    self.duplicates.pop(node, None)
                leaves = self.host_leaves
                if loose and not on_device and not node.children:
                    if node not in leaves.members:
                        leaves.add(node)
                elif node in leaves.members:
                    leaves.remove(node)

            if on_device or node.host is not None or node.job:
                return
            if node in self.unsaved:
                self.lose(node)
            node.stored = 0  # if it is ever recomputed, storage has failed to supply it
            if node.children or node.host_pins or node.parent.children.get(node.edge) is not node:
                return
            if node.alive:
                self.policy.evicted(node)
                self._evictions[hash((node.namespace, node.start, node.edge))] = None
                if len(self._evictions) > 2 * _REMEMBERED_EVICTIONS:
                    self._evictions = dict.fromkeys(list(self._evictions)[_REMEMBERED_EVICTIONS:])
            self.tree.remove(node)
            node = node.parent

    def lose(self, node: Node) -> None:
        """Give up on saving a queued node. Its next use queues it again."""
        del self.unsaved[node]
        self.lost_pages += node.end - node.start

    def _release_flushed(self, node: Node) -> None:
        """A flushed node gives up each copy as soon as nothing holds it."""
        if node.device is not None and not node.pins and not node.job:
            self.device.give(self._unset_device(node))
        if node.host is not None and not node.host_pins:
            self.host.give(self._unset_host(node))

    def was_evicted(self, key: Key, page: int) -> bool:
        """Whether a run that began with this page left lately. It explains a miss, and decides nothing."""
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

    def set_device(self, node: Node, pages: Pages) -> None:
        """The caller pins `node`, or a descendant, next."""
        node.device = pages
        node.parent.device_children += 1
        self.device_cached += len(pages)
        if node.parent in self.device_leaves.members:
            self.device_leaves.remove(node.parent)
        if node.host is not None:
            self.settle(node)
        if self.events is not None:
            self._tell("stored", "device", node)

    def set_host(self, node: Node, pages: Pages) -> None:
        node.host = pages
        if not node.host_pins:
            self.host_cached += len(pages)
        self._tell("stored", "host", node)

    def _unset_device(self, node: Node) -> Pages:
        pages, node.device = node.device, None
        assert pages is not None
        node.parent.device_children -= 1
        self.device_cached -= len(pages)
        if self.events is not None:
            self._tell("removed", "device", node)
        return pages

    def _unset_host(self, node: Node) -> Pages:
        pages, node.host = node.host, None
        assert pages is not None
        self.host_cached -= len(pages)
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
        rival = self.host_leaves.first() if count > 0 else None
        return rival is not None and self.policy.rank(node) < self.policy.rank(rival)

    def take_host(self, count: int, spared: Container[Node] = ()) -> Pages:
        """Up to `count` host pages: free ones, then copies of device pages, then the policy's choice."""
        while (lacking := count - len(self.host.free)) > 0:
            # The newest copy is of the page that is furthest from leaving the device.
            copies = (node for node in reversed(self.duplicates) if node not in spared)
            node = next(copies, None) or self.host_leaves.first()
            if node is None or node in spared:
                break
            if node.end - node.start > lacking:
                self.tree.cut(node, node.end - lacking)
            self.evicted_pages["host"] += node.end - node.start
            self.host.give(self._unset_host(node))
            self.settle(node)
        return self.host.take(count)

    def flush(self) -> None:
        for node in list(self.unsaved):
            self.lose(node)
        for node in self.tree.replace_root():
            self.settle(node)
        self._evictions.clear()
        self.policy.flushed()
        if self.events is not None:
            self.events.append(Event("cleared"))

    def restate(self) -> None:
        """Begin the events anew, with all that each tier holds."""
        self.events = [Event("cleared")]
        for node in self.tree.nodes():
            if node.device is not None:
                self._tell("stored", "device", node)
            if node.host is not None:
                self._tell("stored", "host", node)

    def _tell(self, kind: Literal["stored", "removed"], tier: Literal["device", "host"], node: Node) -> None:
        if self.events is not None and node.alive:
            self.tree.last_hash(node)
            parent_hash = self.tree.last_hash(node.parent) if node.start else None
            self.events.append(Event(kind, tier, node.hashes, parent_hash, node.data, node.namespace))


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
