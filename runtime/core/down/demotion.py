"""Making room in the device pool. Evicted pages are *demoted* to the host, or else dropped."""

from __future__ import annotations

from kvtier.runtime.core.down.saving import Saving
from kvtier.runtime.core.index import Lease, Node, Tenant
from kvtier.runtime.core.index.owners import DEVICE
from kvtier.runtime.core.jobs import Kind
from kvtier.runtime.core.memory.transfers import Transfers

_LEAST_STEP_TOKENS = 8192


class Demotion:
    """Evicts the device's leaves in the policy's order, and copies those that the host should get."""

    def __init__(self, transfers: Transfers, saving: Saving) -> None:
        self._transfers, self._saving = transfers, saving
        self._tiers, self._options = transfers.tiers, transfers.options
        self.demotes = self._options.host_tier or self._options.exclusive
        self._ahead_pages = self._options.device_pages // 32 if self.demotes else 0

    def load_step(self, promised: int) -> int:
        """Return the most pages that one load may move.

        A load holds its pages in both pools, and the pages that it displaces need room on the host too. If
        the load goes in steps, they can take the host pages of the step before, so a full host loses less.
        """
        tiers, options = self._tiers, self._options
        if not self.demotes or promised <= len(tiers.device.free) + len(tiers.host.free):
            return options.device_pages
        return max(self._ahead_pages // 2, -(-_LEAST_STEP_TOKENS // options.page_size))

    def make_room(self, count: int) -> None:
        """Evict until `count` device pages are free or being demoted, or the host must catch up first."""
        tiers, transfers = self._tiers, self._transfers
        if tiers.device.kept:  # a 64th of the pool goes on holding partial pages, even when it is full
            count += min(len(tiers.device.kept), self._options.device_pages // 64)
        while (lacking := count - len(tiers.device.free)) > 0:
            if transfers.leaving_pages:
                lacking -= transfers.leaving_pages - sum(len(job.leaving) for job in transfers.stalled())
                if lacking <= 0:
                    return
            node = tiers.device_leaves.first()
            if node is None or not self._evict(node, lacking):
                return

    def make_fair_room(self, lease: Lease, count: int, promised: int) -> bool:
        """Whether a lease may have `count` more pages, beside all those `promised`. It applies without a host
        tier.

        Running requests cannot be evicted, so they could push other tenants' pages out for good. A tenant
        beyond its share therefore gets only its own pages, idle tenants' pages and others' excess, which this
        evicts. A tenant's only request is exempt, since that may need more than the share.
        """
        tiers, tenant = self._tiers, lease.owner.tenant
        is_alone = len(tenant.running) <= (lease in tenant.running) and tenant.promised == lease.promised
        if is_alone or promised + count <= len(tiers.device.free):
            return True
        if count + sum(map(_own_pages, tenant.running)) + self._excess(tenant) <= 0:
            return True
        while (lacking := promised + count - len(tiers.device.free) - self._transfers.leaving_pages) > 0:
            node = tiers.shared[DEVICE].first()
            if node and (other := node.owner.tenant) is not tenant and not other.is_idle:
                if (excess := self._excess(other)) > 0:
                    lacking = min(lacking, excess)
                else:
                    node = tiers.shared[DEVICE].first_or_idle(tenant)
            if node is None:
                return False
            if not self._evict(node, lacking):
                break  # the staging buffer must catch up first
        return True

    def _excess(self, tenant: Tenant) -> int:
        """Return its cached and promised pages less its share, `capacity * weight / active weight`."""
        share = self._options.device_pages * tenant.weight / max(tenant.weight, self._tiers.active_weight)
        return tenant.pages[DEVICE] + tenant.promised - round(share)

    def demote_ahead(self, promised: int) -> None:
        """Keep a 32nd of the pool free where freeing takes a copy, so that a request seldom waits for one."""
        tiers, transfers = self._tiers, self._transfers
        if len(tiers.device.free) + transfers.leaving_pages - promised >= self._ahead_pages // 2:
            return
        while (
            lacking := promised + self._ahead_pages - len(tiers.device.free) - transfers.leaving_pages
        ) > 0:
            node = tiers.device_leaves.first()
            if node is None or not self._needs_demotion(node) or not self._evict(node, lacking):
                return

    def _needs_demotion(self, node: Node) -> bool:
        options, unsaved = self._options, self._tiers.unsaved
        if not options.host_pages or node.host is not None or node.job:
            return False
        if not self.demotes:
            return node in unsaved or (options.write_policy == "write_back" and unsaved.is_due(node))
        if options.write_policy != "write_through_selective":
            return True
        return node.hits > 0 or node.host_pins > 0 or node in unsaved

    def _evict(self, node: Node, count: int) -> bool:
        """Evict up to `count` pages from the end of a leaf. Returns False if the host must catch up first."""
        tiers = self._tiers
        count = min(count, node.end - node.start)
        host = None
        if self._needs_demotion(node) and (
            self._options.exclusive
            or tiers.unsaved.is_due(node)
            or not tiers.would_displace_better(node, count)
        ):
            host = self._saving.take_host(count)
            if not host and self._saving.host_frees_soon():
                return False
            count = len(host) or count
        if count < node.end - node.start:
            tiers.tree.cut(node, node.end - count)
        if host:
            self._transfers.write(node, host)
        elif host is not None and tiers.unsaved.is_due(node):
            tiers.unsaved.add(node)  # so that it is counted as lost
        job = node.job
        if is_sent := self._options.exclusive and node.alive and (job or node.host is not None):
            self._saving.send_again([node])
        if job and job.kind is Kind.WRITE:
            job.leaving += tiers.evict_device(node)
            self._transfers.leaving_pages += count
        else:
            tiers.device.give(tiers.evict_device(node))
        if is_sent:
            self._saving.save()
        return True


def _own_pages(lease: Lease) -> int:
    """The device pages that a running lease holds outside the tree."""
    uncommitted = len(lease.pages) - (lease.tail.end if lease.tail else 0)
    return uncommitted + len(lease.duplicates) + (len(lease.resume.spare) if lease.resume else 0)
