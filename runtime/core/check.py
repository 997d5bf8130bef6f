"""Every invariant of the core, worked out again from the leases, the jobs and the tree."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from kvtier.runtime.core.jobs import Kind
from kvtier.runtime.core.keys import HASH_BYTES
from kvtier.runtime.core.tree import Node, path

if TYPE_CHECKING:
    from kvtier.runtime.core.state import Core


def _require(holds: object, invariant: str) -> None:
    if not holds:
        raise AssertionError(f"broken invariant: {invariant}")


def check(core: Core) -> None:
    roots = _roots(core)
    nodes = [node for root in roots for node in core.tiers.tree.nodes(root)]
    _check_tree(core, nodes)
    _check_pages(core, nodes)
    _check_pins(core, roots, nodes)
    _check_candidates(core, nodes)
    _check_jobs(core, nodes)
    _check_leases(core)


def _roots(core: Core) -> list[Node]:
    """The root, and those of the flushed trees that something still holds."""
    tails = [job.tail for job in core.transfers.jobs.values()]
    for lease in core.leases:
        tails += (lease.tail, lease.held[0] if lease.held else None)
    flushed = (path(tail)[0].parent if tail.end else tail for tail in tails if tail and not tail.alive)
    return list(dict.fromkeys((core.tiers.tree.root, *flushed)))


def _check_tree(core: Core, nodes: list[Node]) -> None:
    size = core.tiers.tree.page_bytes
    for node in nodes:
        parent, count = node.parent, node.end - node.start
        _require(count > 0 and len(node.data) == count * size, "a node is a run of whole pages")
        _require(node.start == parent.end and node.alive == parent.alive, "a node continues its parent")
        _require(parent.children.get(node.edge) is node, "a node is its parent's child")
        _require(node.edge.endswith(node.data[:size]), "an edge is a node's first page")
        _require(
            not node.hashes or (len(node.hashes) == count * HASH_BYTES and parent.hashes),
            "hashes are whole, and known from the root on",
        )
        on_device = sum(child.device is not None for child in node.children.values())
        _require(node.device_children == on_device, "children on the device are counted")
        for pages in (node.device, node.host):
            _require(pages is None or len(pages) == count, "a copy covers its node")
        if node.device is None and node.host is None:
            _require(node.children or node.job or node.host_pins, "no hole is needless")
        if node.alive:
            _require(node.device is None or parent.device is not None, "the device holds whole prefixes")
        else:
            _require(node.device is None or node.pins or node.job, "flushed device pages go when unheld")
            _require(node.host is None or node.host_pins, "flushed host pages go when unheld")


def _check_pages(core: Core, nodes: list[Node]) -> None:
    tiers = core.tiers
    device, host = list(tiers.device.free), list(tiers.host.free)
    for node in nodes:
        device += node.device or ()
        host += node.host or ()
    for lease in core.leases:
        device += lease.pages[lease.tail.end :] if lease.tail else lease.pages
        device += lease.duplicates or ()
    for job in core.transfers.jobs.values():
        device += job.leaving
        if job.kind is Kind.LOAD and not job.external:
            device += job.device
        elif job.kind in (Kind.WRITE, Kind.PREFETCH):
            host += job.host[job.good :]
    _require(sorted(device) == list(range(tiers.device.capacity)), "each device page is in one place")
    _require(sorted(host) == list(range(tiers.host.capacity)), "each host page is in one place")
    cached = sum(len(node.device or ()) for node in nodes if not node.pins)
    _require(tiers.device_cached == cached, "cached device pages are counted")
    cached = sum(len(node.host or ()) for node in nodes if not node.host_pins)
    _require(tiers.host_cached == cached, "cached host pages are counted")


def _check_pins(core: Core, roots: list[Node], nodes: list[Node]) -> None:
    pinned = [tail for tail, _ in core.pins.entries.values()]
    _require(core.pins.pages == sum(tail.end for tail in pinned), "pinned pages are counted")
    _require(all(until_s >= core.wake_s for _, until_s in core.pins.entries.values()), "pins expire on time")
    pins = Counter(roots + [node.parent for node in nodes if node.pins])
    pins.update(lease.tail for lease in core.leases if lease.tail)
    held = [lease.held for lease in core.leases if lease.held]
    if core.pins.on_host:
        held += [(tail, 0) for tail in pinned]
    else:
        pins.update(pinned)
    for job in core.transfers.jobs.values():
        if job.tail and job.kind in (Kind.LOAD, Kind.BACKUP):
            held.append((job.tail, job.start))
            if job.kind is Kind.LOAD and not job.external:
                pins[path(job.tail, job.start)[0].parent] += 1
    host_pins = Counter(node for tail, start in held for node in path(tail, start))
    _require(pins == {node: node.pins for node in roots + nodes if node.pins}, "pins equal their holders")
    _require(all(node.device is not None for node in pins), "a pinned node is on the device")
    counted = {node: node.host_pins for node in nodes if node.host_pins}
    _require(host_pins == counted, "host pins equal their holders")


def _check_candidates(core: Core, nodes: list[Node]) -> None:
    tiers = core.tiers
    alive = [node for node in nodes if node.alive]
    leaves = {node for node in alive if node.device is not None and not (node.pins or node.device_children)}
    _require(leaves == set(tiers.device_leaves.members), "the device's leaves are exact")
    loose = [node for node in alive if node.host is not None and not node.host_pins]
    leaves = {node for node in loose if node.device is None and not node.children}
    _require(leaves == set(tiers.host_leaves.members), "the host's leaves are exact")
    duplicates = {node for node in loose if node.device is not None}
    _require(duplicates == set(tiers.duplicates), "the duplicates are exact")
    for node in tiers.unsaved:
        has_copy = node.device is not None or node.host is not None or node.job
        _require(node.alive and node.storable and has_copy, "a queued node can be saved")
        _require(core.options.storage and core.transfers.jobs, "a queued node has a job to move it on")


def _check_jobs(core: Core, nodes: list[Node]) -> None:
    transfers = core.transfers
    jobs = transfers.jobs.values()
    in_flight = dict.fromkeys(Kind, 0)
    filling = {}
    for job in jobs:
        in_flight[job.kind] += job.count
        _require(0 <= job.good <= job.count, "a job's result is within it")
        _require(all(lease.job is job and lease in core.leases for lease in job.waiters), "waiters wait")
        if job.tail is None:
            continue
        run = path(job.tail, job.start + job.good)
        _require(
            (run[0].start, run[-1].end) == (job.start + job.good, job.start + job.count), "jobs end on cuts"
        )
        if job.kind in (Kind.LOAD, Kind.BACKUP):
            _require(list(job.host) == [page for node in run for page in node.host or ()], "sources stay")
        else:
            _require(all(node.host is None for node in run), "a host copy is made only once")
        if job.kind is not Kind.BACKUP and not (job.kind is Kind.LOAD and job.external):
            filling.update(dict.fromkeys(run, job))
        if job.kind is Kind.WRITE and not job.external:
            sources = {*job.leaving, *(page for node in run for page in node.device or ())}
            _require(sources.issuperset(job.device), "sources stay")
    _require(filling == {node: node.job for node in nodes if node.job}, "nodes know the job that fills them")
    _require(in_flight == transfers.pages_in_flight, "pages in flight are counted")
    _require(transfers.leaving_pages == sum(len(job.leaving) for job in jobs), "leaving pages are counted")


def _check_leases(core: Core) -> None:
    admission, jobs = core.admission, core.transfers.jobs
    pending = {lease for lease in core.leases if lease.pending}
    _require(pending == set(admission.pending) and pending.issuperset(admission.short), "pending is exact")
    _require(admission.promised == sum(lease.promised for lease in core.leases), "promises are counted")
    for lease in core.leases:
        job = lease.job
        _require(not lease.closed, "a closed lease is forgotten")
        _require(not job or (job.id in jobs and lease in job.waiters and not job.cancelled), "waits can end")
        if lease.pending:
            _require(job or (jobs and lease in admission.short), "some job will wake a pending lease")
            _require(
                core.wake_s <= lease.deadline_s and lease.promised >= 0, "a pending lease has a deadline"
            )
            continue
        _require(not lease.promised, "only a pending lease has a promise")
        if not lease.admitted:
            _require(not (lease.tail or lease.held or lease.pages), "a queued lease holds nothing")
        elif lease.wanted is not None:
            _require(lease.tail and lease.cached <= lease.tail.end <= len(lease.pages), "a hit stays pinned")
            _require(min(lease.tiers()) >= 0, "the tiers' shares make up a hit")
