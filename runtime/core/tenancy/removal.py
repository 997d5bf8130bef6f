"""Removing one owner's pages from among the others': at a clear, a time limit or a change of model."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import replace

from kvtier.runtime.config import MAX_TENANTS
from kvtier.runtime.core.context import NEVER
from kvtier.runtime.core.index import Lease, Node, Owner, Tenant, path
from kvtier.runtime.core.index.owners import TTL_SHARE
from kvtier.runtime.core.jobs import Job, Kind
from kvtier.runtime.core.memory.pins import Pins
from kvtier.runtime.core.memory.transfers import Transfers
from kvtier.runtime.core.up.admission import Admission


class Removal:
    """Removes pages by owner or by age. Owners share no node, so it drops whole branches at the root."""

    def __init__(
        self, transfers: Transfers, admission: Admission, pins: Pins, leases: Iterable[Lease]
    ) -> None:
        self._transfers, self._admission, self._pins, self._leases = transfers, admission, pins, leases
        self._tiers, self._context = transfers.tiers, transfers.context
        self._sweep_s = NEVER  # when the next pages expire
        self._cleared_s: OrderedDict[str, float] = OrderedDict()  # by tenant's name; the latest clear is last

    def limits_changed(self) -> None:
        self._sweep_s = self._context.now_s
        self.expire()

    def opened(self, lease: Lease) -> None:
        """Apply its tenant's time limit and clears to a new lease, before it matches."""
        tenant, arrived_s = lease.owner.tenant, lease.options.arrived_s
        self._sweep_s = min(self._sweep_s, self._context.now_s + tenant.ttl_s)
        self.expire()
        if arrived_s is None:
            arrived_s = -math.inf if lease.options.resumed else math.inf
        if self.was_cleared_since(tenant, arrived_s):
            lease.insert = False
        if tenant.clearing:
            lease.options = replace(lease.options, store=False)
            lease.fetch.stop()

    def read(self, job: Job, good: int, age_s: float) -> None:
        """Backdate the pages that a prefetch has read, since they were computed `age_s` ago."""
        if good > job.good and (tail := self._transfers.tails.get(job)):
            nodes, born_s = path(tail), self._context.now_s - age_s
            for node in (nodes[0], *(node for node in nodes if node.end > job.start)):
                node.born_s = min(node.born_s, born_s)
            self._sweep_s = min(self._sweep_s, born_s + tail.owner.tenant.ttl_s)
            self.expire()  # their time may have run out, or have been shortened, during the read

    def expire(self) -> None:
        """Remove the prefixes whose time is over. A prefix goes with its first page, which is its oldest."""
        now_s = self._context.now_s
        if now_s >= self._sweep_s:
            self._sweep_s = NEVER

            def is_over(born_s: float, owner: Owner) -> bool:
                if now_s - born_s >= owner.tenant.ttl_s * TTL_SHARE:
                    return True
                self._sweep_s = min(self._sweep_s, born_s + owner.tenant.ttl_s)
                return False

            for lease in self._leases:
                if is_over(lease.born_s, lease.owner):
                    lease.insert = False
                    lease.fetch.stop()
            if self._remove(lambda head: is_over(head.born_s, head.owner)):
                self._admission.look_again()
        self._context.wake_at(self._sweep_s)

    def clear(self, tenant: Tenant) -> None:
        """Remove a tenant's pages from memory. Its earlier requests cache nothing, even in a new lease."""
        self._cleared_s[tenant.name] = self._context.now_s
        self._cleared_s.move_to_end(tenant.name)
        if len(self._cleared_s) > MAX_TENANTS:
            self._cleared_s.popitem(last=False)
        self.retire(lambda owner: owner.tenant is tenant)

    def drop_prefix(self, head: Node) -> None:
        """Remove a child of the root, with all below it."""
        self._remove(lambda each: each is head)
        self._admission.look_again()

    def cleared_s(self, tenant: Tenant) -> float:
        return self._cleared_s.get(tenant.name, -math.inf)

    def was_cleared_since(self, tenant: Tenant, arrived_s: float) -> bool:
        return tenant.name in self._cleared_s and arrived_s <= self._cleared_s[tenant.name]

    def retire(self, is_gone: Callable[[Owner], bool]) -> None:
        """Remove these owners' pages and pins from memory, and cancel their jobs with storage."""
        self.outdate([lease for lease in self._leases if is_gone(lease.owner)], looks_again=False)
        self._remove(lambda head: is_gone(head.owner))
        self._pins.awaited = {name: pin for name, pin in self._pins.awaited.items() if not is_gone(pin.owner)}
        for job, owner in self._transfers.owners.items():
            if job.kind.cancellable and job.kind is not Kind.TOUCH and is_gone(owner):
                self._transfers.cancel(job)
        self._admission.look_again()

    def flush(self, is_gone: Callable[[Node], bool]) -> None:
        """Remove these nodes, with their pins. One that is held stays if a node that stays lies above it."""
        tiers = self._tiers
        for node in [node for node in tiers.unsaved if is_gone(node)]:
            tiers.unsaved.lose(node)
        self._remove(is_gone)
        for name in [name for name, pin in self._pins.entries.items() if is_gone(pin.tail)]:
            self._pins.remove(name)
        for node in reversed(list(tiers.tree.nodes())):
            if node.host and not node.host_pins and is_gone(node):
                tiers.drop_host(node)
        self._admission.look_again()

    def outdate(self, leases: Iterable[Lease], looks_again: bool = True) -> None:
        """Have these leases cache nothing more. Those that are not yet admitted also reuse nothing."""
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
        """Remove the prefixes whose first nodes satisfy `is_gone`, and return whether there were any.

        As after a flush, the pages that leases and jobs hold are freed when those end.
        """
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
        for name in [name for name, pin in self._pins.entries.items() if not pin.tail.alive]:
            self._pins.remove(name)
        for lease, nodes in found.items():
            if all(node.alive for node in nodes):  # what it had lost before, it lost to eviction or a flush
                continue
            if lease.admitted:
                lease.insert = False
            else:
                lease.forget_findings()
                lease.fetch.stop()
                if lease.job and lease.job.kind.source == "storage":
                    transfers.wait(lease, None)
        return True


def _nodes_of(lease: Lease) -> list[Node]:
    """The last node of each run that a lease holds, and of its match until it is admitted."""
    held = (lease.held, lease.resume.held if lease.resume else None)
    tails = (lease.tail, None if lease.admitted else lease.seen, *(each[0] for each in held if each))
    return [node for node in tails if node]
