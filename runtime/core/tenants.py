"""The tenants that a cache knows, and the removal of one owner's pages from among the others'."""

from __future__ import annotations

import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from kvtier.runtime.config import MAX_TENANTS, TenantLimits
from kvtier.runtime.core.admission import Admission
from kvtier.runtime.core.hits import Hits
from kvtier.runtime.core.jobs import Job, Kind
from kvtier.runtime.core.leases import Lease
from kvtier.runtime.core.owners import DEVICE, HOST, TTL_SHARE, Owner, Tenant
from kvtier.runtime.core.pins import Pins
from kvtier.runtime.core.transfers import Transfers
from kvtier.runtime.core.tree import Node, path
from kvtier.runtime.core.turn import NEVER
from kvtier.runtime.errors import Misuse

IDLE_S = 600.0
"""A tenant that has opened no lease for so long has no share any more."""
_UNLIMITED = TenantLimits()


class Tenants:
    def __init__(
        self, transfers: Transfers, admission: Admission, pins: Pins, leases: Iterable[Lease]
    ) -> None:
        self._transfers, self._admission, self._pins, self._leases = transfers, admission, pins, leases
        self._tiers, self._turn, self._page_size = (
            transfers.tiers,
            transfers.turn,
            transfers.options.page_size,
        )
        self.named = {"": Tenant("")}
        self.hits = defaultdict[str, Hits](lambda: Hits(self._page_size))
        self._active: OrderedDict[Tenant, float] = OrderedDict({self.named[""]: 0.0})
        self._sweep_s = NEVER

    def get(self, name: str) -> Tenant:
        if name not in self.named:
            if len(self.named) > MAX_TENANTS:
                raise Misuse(f"a cache can know at most {MAX_TENANTS} tenants")
            self.named[name] = Tenant(name)
            self._tiers.share()
        return self.named[name]

    def configure(self, limits: Mapping[str, TenantLimits]) -> None:
        """Tenants that it does not name have the defaults."""
        if len(self.named.keys() | limits.keys()) > MAX_TENANTS + 1:
            raise Misuse(f"a cache can know at most {MAX_TENANTS} tenants")
        for name in dict.fromkeys([*self.named, *limits]):
            tenant, given = self.get(name), limits.get(name, _UNLIMITED)
            tenant.weight, tenant.ttl_s = given.memory_share, given.ttl_s or math.inf
            tenant.capacity_bytes = given.storage_capacity or 0
            for leaves in self._tiers.shared:
                leaves.changed[tenant] = None
        self._sweep_s = self._turn.now_s
        self.expire()

    def opened(self, lease: Lease) -> None:
        """Before it matches. Only for a cache that has tenants."""
        tenant, now_s, active = lease.owner.tenant, self._turn.now_s, self._active
        active[tenant], tenant.is_idle = now_s, False
        active.move_to_end(tenant)
        while now_s - next(iter(active.values())) > IDLE_S:
            idle = active.popitem(last=False)[0]
            idle.is_idle = True
            for leaves in self._tiers.shared:
                leaves.idle[idle] = None
        self._sweep_s = min(self._sweep_s, now_s + tenant.ttl_s)
        self.expire()
        if tenant.clearing:
            lease.options, lease.may_fetch = replace(lease.options, store=False), False

    def read(self, job: Job, good: int, age_s: float) -> None:
        """Storage has supplied pages that were computed so long ago."""
        if good > job.good and (tail := self._transfers.tails.get(job)):
            nodes, born_s = path(tail), self._turn.now_s - age_s
            for node in (nodes[0], *(node for node in nodes if node.end > job.start)):
                node.born_s = min(node.born_s, born_s)
            self._sweep_s = min(self._sweep_s, born_s + tail.owner.tenant.ttl_s)
            self.expire()  # their time may have run out, or have been shortened, during the read

    def expire(self) -> None:
        """A prefix goes with its first page, which is no younger than any page after it."""
        now_s = self._turn.now_s
        if now_s >= self._sweep_s:
            self._sweep_s = NEVER

            def is_over(born_s: float, owner: Owner) -> bool:
                if now_s - born_s >= owner.tenant.ttl_s * TTL_SHARE:
                    return True
                self._sweep_s = min(self._sweep_s, born_s + owner.tenant.ttl_s)
                return False

            for lease in self._leases:
                if is_over(lease.opened_s, lease.owner):
                    lease.insert = lease.may_fetch = False
            if self._remove(lambda head: is_over(head.born_s, head.owner)):
                self._admission.look_again()
        self._turn.wake_at(self._sweep_s)

    def retire(self, is_gone: Callable[[Owner], bool]) -> None:
        """Remove these owners' pages and pins from memory, and end their dealings with storage."""
        self.outdate([lease for lease in self._leases if is_gone(lease.owner)], looks_again=False)
        self._remove(lambda head: is_gone(head.owner))
        for job, owner in self._transfers.owners.items():
            if job.kind.cancellable and job.kind is not Kind.TOUCH and is_gone(owner):
                self._transfers.cancel(job)
        self._admission.look_again()

    def outdate(self, leases: Iterable[Lease], looks_again: bool = True) -> None:
        """They cache nothing more, and unless they are admitted they reuse nothing."""
        for lease in leases:
            lease.insert = False
            if not lease.admitted:
                lease.reuse_at_most(0)
                lease.forget_findings()
                if lease.job and lease.job.kind.source == "storage":
                    self._transfers.wait(lease, None)
        if looks_again:
            self._admission.look_again()

    def _remove(self, is_gone: Callable[[Node], bool]) -> bool:
        """The prefixes with these heads. As after a flush, what leases and jobs hold goes when they end."""
        tiers, transfers, root = self._tiers, self._transfers, self._tiers.tree.root
        if not (heads := [head for head in root.children.values() if is_gone(head)]):
            return False
        jobs = [(job, tail) for job, tail in transfers.tails.items() if tail.alive]
        found = {lease: [node for node in _nodes_of(lease) if node.alive] for lease in self._leases}
        removed = tiers.remove(heads)
        for job, tail in jobs:
            if not tail.alive and job.kind is Kind.PREFETCH:
                transfers.cancel(job)
            elif not tail.alive and job.kind is Kind.LOAD and not (job.start or job.external):
                root.pins, removed.pins = root.pins - 1, removed.pins + 1
        for name in [name for name, (tail, _, _) in self._pins.entries.items() if not tail.alive]:
            self._pins.remove(name)
        for lease, nodes in found.items():
            if all(node.alive for node in nodes):  # what it had lost before, it lost to eviction or a flush
                continue
            if lease.admitted:
                lease.insert = False
            else:
                lease.forget_findings()
                lease.may_fetch = False
                if lease.job and lease.job.kind.source == "storage":
                    transfers.wait(lease, None)
        return True

    def stats(self, only: str | None = None) -> dict[str, Any]:
        pinned, size = self._pins.pages_by_tenant(), self._page_size
        return {
            name: {
                "device_tokens": tenant.pages[DEVICE] * size,
                "host_tokens": tenant.pages[HOST] * size * self._transfers.options.host_tier,
                "pinned_tokens": pinned[tenant] * size,
                **{key: self.hits[name].report()[key] for key in ("prompt_tokens", "hit_tokens")},
            }
            for name in (self.named if only is None else [only])
            if name and (tenant := self.named.get(name))
        }


def _nodes_of(lease: Lease) -> list[Node]:
    """The last node of each run that a lease holds, and of its match until it is admitted."""
    held = (lease.held, lease.resume.held if lease.resume else None)
    tails = (lease.tail, None if lease.admitted else lease.seen, *(each[0] for each in held if each))
    return [node for node in tails if node]
