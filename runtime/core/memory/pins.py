"""Pins keep prefixes in memory for a time, whatever the eviction policy says."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from kvtier.runtime.core.index import Node, Owner, Tenant, locate, path
from kvtier.runtime.core.memory.transfers import Transfers
from kvtier.runtime.errors import Misuse

_MAX_AWAITED = 256


class PinEntry(NamedTuple):
    """A pin on the path from the root to `tail`."""

    tail: Node
    until_s: float
    pages: int
    """The pages of tokens that it keeps. If `tail` is a checkpoint's, that is the checkpoint's boundary."""
    prompt_tokens: int


class AwaitedPin(NamedTuple):
    """A pin that waits for some request to take the checkpoint at the end of its prefix."""

    owner: Owner
    until_s: float
    pages: int
    prompt_tokens: int
    prefix_hash: bytes


class Pins:
    """All pins, by name, within a budget of `pin_fraction` of their pool.

    A pin holds host pages, so that it takes no room from running requests. Only where there is no host tier
    does it hold device pages.
    """

    def __init__(self, transfers: Transfers) -> None:
        self._transfers, self._tiers, self._context = transfers, transfers.tiers, transfers.context
        self._options = transfers.options
        self.on_host = self._options.host_tier
        self.entries: dict[Hashable, PinEntry] = {}
        self.awaited: dict[Hashable, AwaitedPin] = {}
        self.pages = 0

    def add(self, name: Hashable, tail: Node, until_s: float, prompt_tokens: int, boundary: int = 0) -> int:
        """Pin the path to `tail`, in place of any pin of that name. Returns the token pages that it keeps.

        A checkpoint comes with its `boundary`. Raises `Misuse` if the budget has no room.
        """
        tiers, options = self._tiers, self._options
        if not self.on_host:
            tail = locate(tail)[0]
        if not tail.alive or not tail.end:
            return 0
        growth = tail.end - (self.entries[name].tail.end if name in self.entries else 0)
        budget = int((options.host_pages if self.on_host else options.device_pages) * options.pin_fraction)
        lacking = self.pages + growth - budget + (tiers.neighbours.pinned_pages if tiers.neighbours else 0)
        if lacking > 0 and not self._take_share(tail.owner.tenant, growth, lacking):
            asked, left = tail.end * options.page_size, max(0, tail.end - lacking) * options.page_size
            room = "its share" if tiers.shared else f"the {left} left"  # which would tell of others' pins
            raise Misuse(f"a pin of {asked} tokens exceeds {room} of the budget (pin_fraction)")
        if self.on_host:
            tiers.pin_host(tail, 0)
            for node in path(tail):
                if node.host is None and node.device is not None and not node.job:
                    if host := tiers.take_host(node.end - node.start, tiers.unsaved):
                        self._transfers.write(tiers.tree.cut(node, node.start + len(host)), host)
        else:
            tiers.pin(tail)
        self.remove(name)
        self.entries[name] = PinEntry(tail, until_s, boundary or tail.end, prompt_tokens)
        self._count(tail.owner.tenant, tail.end)
        self._context.wake_at(until_s)
        return boundary or tail.end

    def _count(self, tenant: Tenant, pages: int) -> None:
        self.pages += pages
        tenant.pinned_pages += pages
        self._tiers.changed_tenants[tenant] = None

    def _take_share(self, own: Tenant, growth: int, lacking: int) -> bool:
        """Free `lacking` pages of the budget by ending other tenants' pins. Returns whether it could.

        A tenant loses pins only while its pinned pages, divided by its weight, exceed those of `own`.
        """
        if not self._tiers.shared:
            return False
        names: dict[Tenant, list[Hashable]] = {}  # the pin that would end first is last
        for name, pin in sorted(self.entries.items(), key=lambda entry: -entry[1].until_s):
            names.setdefault(pin.tail.owner.tenant, []).append(name)
        pages = {tenant: tenant.pinned_pages for tenant in names} | {own: own.pinned_pages + growth}
        ended = []
        while lacking > 0:
            fullest = max([own, *names], key=lambda tenant: pages[tenant] / tenant.weight)
            if fullest is own:
                return False
            ended.append(names[fullest].pop())
            pages[fullest] -= (count := self.entries[ended[-1]].tail.end)
            lacking -= count
        for name in ended:
            self.remove(name)
        return True

    def await_checkpoint(self, name: Hashable, pin: AwaitedPin) -> None:
        """Queue a pin. If too many are queued, the tenant with the most loses its oldest."""
        self.awaited[name] = pin
        if len(self.awaited) > _MAX_AWAITED:
            [(fullest, _)] = Counter(each.owner.tenant for each in self.awaited.values()).most_common(1)
            del self.awaited[
                next(name for name, each in self.awaited.items() if each.owner.tenant is fullest)
            ]
        self._context.wake_at(pin.until_s)

    def remove(self, name: Hashable) -> int:
        """End a pin, and return the pages of tokens that it kept."""
        self.awaited.pop(name, None)
        if not (pin := self.entries.pop(name, None)):
            return 0
        self._count(pin.tail.owner.tenant, -pin.tail.end)
        if self.on_host:
            self._tiers.unpin_host(pin.tail, 0)
        else:
            self._tiers.unpin(pin.tail)
        return pin.pages

    def expire(self) -> None:
        pins: dict[Hashable, AwaitedPin | PinEntry] = {**self.awaited, **self.entries}
        for name, pin in pins.items():
            if pin.until_s <= self._context.now_s:
                self.remove(name)
            else:
                self._context.wake_at(pin.until_s)
