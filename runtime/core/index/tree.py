"""The radix tree: which runs of pages exist, whichever tier holds them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from kvtier.runtime.core.allocator import Pages, page_ids
from kvtier.runtime.core.index.owners import NO_OWNER, Engine
from kvtier.runtime.core.jobs import Job
from kvtier.runtime.keys import HASH_BYTES, TOKEN_BYTES, Key, chain

# The bits of `Node.storable`. A node with neither is private, and never reaches storage.
MAY_STORE = 1  # a request that allows storage has used it
MUST_STORE = 2  # it was also warmed on purpose, so no policy may skip its write
MAY_SEND = 4  # every node has this where the machine's controller is the host tier, which takes private pages


class Node:
    """A run of pages of a prefix, from page `start` up to page `end`, that are all in the same state.

    A node is on the device only if its parent is. A node in neither pool is a *hole*, which stays for as long
    as it has children, pins, or a job that will fill it.
    """

    __slots__ = (
        "alive",
        "born_s",
        "checkpoint",
        "children",
        "data",
        "device",
        "device_children",
        "earlier_engines",
        "edge",
        "end",
        "engine",
        "hashes",
        "hits",
        "host",
        "host_pins",
        "job",
        "lost",
        "made_at",
        "namespace",
        "note",
        "owner",
        "parent",
        "pins",
        "priority",
        "start",
        "storable",
        "stored",
        "used_at",
    )  # fmt: skip

    def __init__(self, parent: Node | None, edge: bytes, data: bytes, start: int, end: int, namespace: bytes):
        self.parent: Node = parent or self
        self.children: dict[bytes, Node] = {}
        self.edge = edge  # its key among its parent's children: its mark, if any, and its first page
        self.data = data
        self.start = start
        self.end = end
        self.namespace, self.owner = namespace, NO_OWNER
        self.engine: Engine | None = None  # the last to use it
        self.earlier_engines: tuple[Engine, ...] = ()  # its other users that were still attached then
        self.born_s = 0.0  # no later than its KV was computed
        self.alive = True  # False once it is removed or flushed
        self.hashes = b""  # computed when first needed
        self.checkpoint = 0  # if it is part of a checkpoint, where that ends

        self.device: Pages | None = None
        self.host: Pages | None = None
        self.device_children = 0
        self.pins = 0  # holders of its device pages, each pinned child among them
        self.host_pins = 0
        self.job: Job | None = None  # the one job that is filling it, on the device or the host
        self.storable = 0
        self.stored = 0  # the storage epoch in which it was saved, or began to be
        self.lost = 0  # the count of losses in which it was last included

        self.made_at = self.used_at = self.hits = self.priority = 0
        self.note: Any = None  # the policy's own

    def concerns(self, engine: Engine | None) -> bool:
        """Whether this engine has used it. Without an engine, every node is meant."""
        return engine is None or engine is self.engine or engine in self.earlier_engines

    @property
    def users(self) -> list[Engine]:
        """The engines that have used it and are still attached, the latest first."""
        return [each for each in (self.engine, *self.earlier_engines) if each and each.is_attached]

    def is_only_for(self, engine: Engine) -> bool:
        """Whether this engine has used it, and no other that is still attached."""
        return self.users == [engine]


def path(tail: Node, start: int = 0) -> list[Node]:
    """Return the nodes from page `start` through `tail`.

    A node that is split keeps its end, so a tail and a start still name the same pages after a split.
    """
    nodes = []
    while tail.end > start:
        nodes.append(tail)
        tail = tail.parent
    nodes.reverse()
    return nodes


def locate(last: Node) -> tuple[Node, list[Node], Node | None]:
    """Divide a match: its last node on the device, the run on the host after it, and the first hole."""
    rest = []
    while last.device is None:
        rest.append(last)
        last = last.parent
    run: list[Node] = []
    for node in reversed(rest):
        if node.host is None:
            return last, run, node
        run.append(node)
    return last, run, None


class Tree:
    """A radix tree of pages. `on_split` is called with the upper and the lower half of each split node.

    If it `is_indexed`, every node is hashed when it is made, so that peers can `follow` a chain of hashes.
    """

    def __init__(
        self, page_size: int, on_split: Callable[[Node, Node], None], is_indexed: bool = False
    ) -> None:
        self.page_bytes = page_size * TOKEN_BYTES
        self._on_split, self._is_indexed = on_split, is_indexed
        self.by_hash: dict[bytes, Node] = {}
        """In an indexed tree, each living node by the hash of its first page."""
        self.root = self._new_root()

    @staticmethod
    def _new_root() -> Node:
        root = Node(None, b"", b"", 0, 0, b"")
        root.device = page_ids()
        root.pins = 1
        root.hashes = bytes(HASH_BYTES)
        return root

    def find(self, key: Key, limit: int, node: Node) -> tuple[Node, int]:
        """Follow `key` on from `node`. Returns the last node entered and the pages matched, up to `limit`."""
        data, marks, size = key.data, key.marks, self.page_bytes
        marked = len(marks) > 1
        while (page := node.end) < limit:
            at = page * size
            edge = bytes(data[at : at + size])
            child = node.children.get(marks[page] + edge if page in marks else edge)
            if child is None:
                break
            stop = key.next_mark(page, limit) if marked else limit
            if child.end > stop or not data.startswith(child.data, at):
                count = (min(child.end, stop) - page) * size // TOKEN_BYTES
                differs = np.frombuffer(data, np.int32, count, at) != np.frombuffer(
                    child.data, np.int32, count
                )
                first = int(differs.argmax())
                return child, page + (first if differs[first] else count) * TOKEN_BYTES // size
            node = child
        return node, node.end

    def follow(self, hashes: bytes) -> tuple[Node, int]:
        """Do as `find`, for the hashes of a chain from its first page on."""
        node = self.root
        while child := self.by_hash.get(hashes[(at := node.end * HASH_BYTES) : at + HASH_BYTES]):
            if child.parent is not node:
                break
            if not hashes.startswith(child.hashes, at):
                places = range(0, len(child.hashes), HASH_BYTES)
                differs = (
                    i for i in places if not hashes.startswith(child.hashes[i : i + HASH_BYTES], at + i)
                )
                return child, child.start + next(differs) // HASH_BYTES
            node = child
        return node, node.end

    def _index(self, *nodes: Node) -> None:
        for node in nodes:
            if node.alive and node.parent.alive:
                self.last_hash(node)
                self.by_hash[node.hashes[:HASH_BYTES]] = node

    def _unindex(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if self.by_hash.get(first := node.hashes[:HASH_BYTES]) is node:
                del self.by_hash[first]

    def match(self, key: Key, limit: int, node: Node) -> Node:
        """Follow `key` as `find` does, and split the last node so that the match ends with it."""
        node, pages = self.find(key, limit, node)
        return self.cut(node, pages)

    def grow(self, key: Key, limit: int, node: Node) -> Node:
        """Add a hole below `node`, where `key` has no match, up to `limit` or the next mark."""
        size, page = self.page_bytes, node.end
        end = key.next_mark(page, limit)
        data = bytes(key.data[page * size : end * size])
        child = Node(node, key.marks.get(page, b"") + data[:size], data, page, end, key.namespace)
        node.children[child.edge] = child
        if page in key.checkpoint:
            child.checkpoint = key.checkpoint.stop
        if self._is_indexed:
            self._index(child)
        return child

    def cut(self, node: Node, page: int) -> Node:
        """Split `node` at `page`, and return the part before it. `node` itself becomes the rest, if any."""
        if page >= node.end:
            return node
        count = page - node.start
        at = count * self.page_bytes
        upper = Node(node.parent, node.edge, node.data[:at], node.start, page, node.namespace)
        node.parent.children[node.edge] = upper
        node.parent, node.start, node.data = upper, page, node.data[at:]
        node.edge = node.data[: self.page_bytes]
        upper.children[node.edge] = node
        if node.hashes:
            upper.hashes, node.hashes = node.hashes[: count * HASH_BYTES], node.hashes[count * HASH_BYTES :]
        if node.device is not None:
            upper.device, node.device = node.device[:count], node.device[count:]
            upper.device_children = 1
        if node.host is not None:
            upper.host, node.host = node.host[:count], node.host[count:]
        upper.pins, upper.host_pins, upper.job = min(node.pins, 1), node.host_pins, node.job
        upper.alive, upper.storable, upper.stored, upper.lost = (
            node.alive,
            node.storable,
            node.stored,
            node.lost,
        )
        upper.made_at, upper.used_at, upper.checkpoint = node.made_at, node.used_at, node.checkpoint
        upper.hits, upper.priority, upper.note = node.hits, node.priority, node.note
        upper.owner, upper.born_s = node.owner, node.born_s
        upper.engine, upper.earlier_engines = node.engine, node.earlier_engines
        if self._is_indexed:
            self._index(upper, node)
        self._on_split(upper, node)
        return upper

    def node_ending_at(self, tail: Node, page: int) -> Node:
        """Return the node on the path to `tail` that ends at `page`. One that spans it is cut there."""
        while tail.start >= page:
            tail = tail.parent
        return self.cut(tail, page)

    def join(self, nodes: list[Node]) -> None:
        """Merge a run of nodes on the device into its last node. The run must have no fork and no mark."""
        first, last = nodes[0], nodes[-1]
        if self._is_indexed:
            self._unindex(nodes)
        last.parent, last.start, last.edge = first.parent, first.start, first.edge
        last.parent.children[last.edge] = last
        last.born_s = min([node.born_s for node in nodes])
        last.data = b"".join([node.data for node in nodes])
        last.hashes = b"".join([node.hashes for node in nodes])
        last.device = page_ids(b"".join([node.device or b"" for node in nodes]))
        last.host = last.host and page_ids(b"".join([node.host or b"" for node in nodes]))
        for node in nodes[:-1]:
            node.alive = False
            node.children.clear()
            node.data = node.edge = node.hashes = b""
        if self._is_indexed:
            self._index(last)

    def remove(self, node: Node) -> None:
        if self._is_indexed:
            self._unindex([node])
        del node.parent.children[node.edge]
        node.alive = False
        node.data = node.edge = node.hashes = b""  # a policy's queue may keep the node a while

    def replace_root(self) -> list[Node]:
        """Empty the tree. Returns the old nodes, children first, marked as no longer alive."""
        nodes = list(self.nodes())
        for node in (self.root, *nodes):
            node.alive = False
        self.root = self._new_root()
        self.by_hash.clear()
        return nodes[::-1]

    def detach(self, heads: list[Node]) -> Node:
        """Move these children of the root below a new root, and return that."""
        old, root = self.root, self._new_root()
        for head in heads:
            root.children[head.edge], head.parent = old.children.pop(head.edge), root
            root.pins += bool(head.pins)
            root.device_children += head.device is not None
        old.pins, old.device_children = old.pins - root.pins + 1, old.device_children - root.device_children
        if self._is_indexed:
            self._unindex(self.nodes(root))
        return root

    def nodes(self, root: Node | None = None) -> Iterator[Node]:
        """All nodes below a root, parents first."""
        stack = list((root or self.root).children.values())
        while stack:
            node = stack.pop()
            yield node
            stack += node.children.values()

    def last_hash(self, tail: Node) -> bytes:
        """Return the hash of `tail`'s last page, and fill in `hashes` along its path."""
        unhashed = []
        node = tail
        while not node.hashes:
            unhashed.append(node)
            node = node.parent
        for node in reversed(unhashed):
            mark = {node.start: node.edge[: -self.page_bytes]}
            node.hashes = chain(
                node.parent.hashes[-HASH_BYTES:], node.data, self.page_bytes, mark, node.start
            )
        return tail.hashes[-HASH_BYTES:]
