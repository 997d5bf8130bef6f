"""The pins that a lease leaves at its close: at `cache_control` breakpoints, or by a name."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import replace

from kvtier.runtime.core.down.handoffs import HOLD_S
from kvtier.runtime.core.down.saving import Saving
from kvtier.runtime.core.index import Lease, Node, path
from kvtier.runtime.core.memory.pins import PinEntry, Pins
from kvtier.runtime.core.memory.transfers import Transfers
from kvtier.runtime.core.up.resuming import Routes
from kvtier.runtime.errors import Misuse


class Breakpoints:
    """Pins a closed lease's breakpoints, and drops the pins that they supersede.

    An agent moves its breakpoint on with each turn. The pin moves with it, or it would fill the budget. Such
    a pin is named by the node at which it ends, so a later turn finds it on its own path. A model without
    paged layers has no such nodes, and there the name is the checkpoint's last node.
    """

    def __init__(self, transfers: Transfers, pins: Pins, saving: Saving) -> None:
        self._tree, self._options, self._context = transfers.tiers.tree, transfers.options, transfers.context
        self._pins, self._saving, self._routes = pins, saving, Routes(transfers)

    def pin(self, lease: Lease, last: Node) -> None:
        """Pin each of the lease's breakpoints that the budget has room for. Its pages end with `last`."""
        pins, size = self._pins, self._options.page_size
        checkpoints = self._checkpoints(lease, last)
        new: dict[Node, PinEntry] = {}
        for tokens, ttl_s in sorted(lease.options.pins):
            if lease.resume:
                page = max((page for page in checkpoints if page * size <= tokens), default=0)
            else:
                page = min(tokens // size, last.end)
            if page:
                name = self._tree.node_ending_at(last, page) if last.end else checkpoints[page]
                earlier = new.get(name) or pins.entries.get(name)
                until_s = max(self._context.now_s + ttl_s, earlier.until_s if earlier else 0)
                new[name] = PinEntry(checkpoints.get(page, name), until_s, page, page * size)
        for name in [*checkpoints.values(), *_on_path(last)]:
            if name not in new and (old := pins.entries.get(name)):
                if any(pin.pages > old.pages and pin.until_s >= old.until_s for pin in new.values()):
                    pins.remove(name)
        for name, pin in new.items():
            self._add(name, pin)

    def retain(self, lease: Lease, last: Node) -> None:
        """Pin the lease's pages up to `last`, or up to a hybrid's last checkpoint, under each name."""
        tails = self._checkpoints(lease, last) if lease.resume else {last.end: last}
        if page := max(tails, default=0):
            for name, ttl_s in lease.options.retains:
                earlier = self._pins.entries.get(scoped := _scoped(lease, name))
                until_s = max(self._context.now_s + ttl_s, earlier.until_s if earlier else 0)
                self._add(scoped, PinEntry(tails[page], until_s, page, lease.prompt_tokens))

    def hold_for_decoder(self, lease: Lease, last: Node) -> None:
        """Pin a prefill's pages as `retain` does, but leave it to the policies whether storage gets them."""
        tails = self._checkpoints(lease, last) if lease.resume else {last.end: last}
        ends = lease.prompt_tokens / self._options.page_size  # A decoder computes at least the last token.
        if page := max((page for page in tails if page < ends or not lease.resume), default=0):
            with suppress(Misuse):  # Without room in the budget, they are merely cached.
                until_s = self._context.now_s + HOLD_S
                self._pins.add(lease.options.handoff, tails[page], until_s, lease.prompt_tokens, page)

    def release(self, lease: Lease, others: Iterable[Lease]) -> None:
        """End the pins that a new lease releases, and those that the `others` would make at their close.

        The samples of one request all release a name and then retain it, so those spare each other.
        """
        names = {_scoped(lease, name) for name in lease.options.releases}
        for scoped in names:
            self._pins.remove(scoped)
        for other in others:
            if (options := other.options).retains and options != lease.options:
                kept = tuple(each for each in options.retains if _scoped(other, each[0]) not in names)
                other.options = replace(options, retains=kept)

    def _add(self, name: Hashable, pin: PinEntry) -> None:
        with suppress(Misuse):  # the budget has no room
            self._pins.add(name, pin.tail, pin.until_s, pin.prompt_tokens, pin.pages)
            self._saving.force_store(path(pin.tail))

    def _checkpoints(self, lease: Lease, last: Node) -> dict[int, Node]:
        """The last node of each whole checkpoint along the prompt that a pin could hold, by its boundary."""
        tails = {}
        ceiling = max(lease.limit, lease.committed_tokens // self._options.page_size)
        for page, node in self._routes.heads(lease.resume, last, ceiling) if lease.resume else ():
            while node.children:
                (node,) = node.children.values()
            if node.end == node.checkpoint and (node.device or (self._pins.on_host and node.host)):
                tails[page] = node
        return tails


def _scoped(lease: Lease, name: str) -> Hashable:
    return lease.owner.model, lease.owner.namespace.private, name


def _on_path(last: Node) -> list[Node]:
    """The nodes up to `last`, and those that leave that path for a single page.

    The last page of an earlier turn may hold the start of its reply, which a template then wrote otherwise.
    """
    nodes = path(last)
    return nodes + [child for node in nodes for child in node.children.values() if child.end == node.end + 1]
