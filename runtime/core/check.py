"""Every invariant of the core, worked out again from the leases, the jobs and the tree."""

from __future__ import annotations

from collections import Counter

from kvtier.runtime.core.context import NEVER
from kvtier.runtime.core.index import Engine, Node, Purpose, path
from kvtier.runtime.core.jobs import Kind
from kvtier.runtime.core.state import CoreState
from kvtier.runtime.keys import HASH_BYTES


def _require(holds: object, invariant: str) -> None:
    if not holds:
        raise AssertionError(f"broken invariant: {invariant}")


def check(state: CoreState) -> None:
    """Raise AssertionError if any invariant is broken. This walks the whole tree."""
    roots = _roots(state)
    nodes = [node for root in roots for node in state.tiers.tree.nodes(root)]
    _check_tree(state, nodes)
    _check_pages(state, nodes)
    _check_pins(state, roots, nodes)
    _check_candidates(state, nodes)
    _check_jobs(state, nodes)
    _check_leases(state)
    _check_tenants(state, nodes)
    _check_engines(nodes)
    _check_lending(state, nodes)


def _roots(state: CoreState) -> list[Node]:
    """The root, and those of the flushed trees that something still holds."""
    tails = list[Node | None](state.transfers.tails.values())
    for lease in state.leases:
        tails += (lease.tail, lease.held[0] if lease.held else None)
        tails += [lease.resume.held[0]] if lease.resume and lease.resume.held else []
    tails += [loan.tail for loan in state.lending.begun]
    flushed = (path(tail)[0].parent if tail.end else tail for tail in tails if tail and not tail.alive)
    return list(dict.fromkeys((state.tiers.tree.root, *flushed)))


def _check_tree(state: CoreState, nodes: list[Node]) -> None:
    size = state.tiers.tree.page_bytes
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
        if node.checkpoint or parent.checkpoint:
            _require(node.end <= node.checkpoint and not any(node.data), "a checkpoint has no tokens")
            is_marked = len(node.edge) > size
            _require(is_marked == (not parent.checkpoint), "a checkpoint is marked at its head alone")
            _require(is_marked or parent.checkpoint == node.checkpoint, "a checkpoint is a leaf")
        else:
            _require(state.options.paged, "only paged layers give tokens pages")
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


def _check_pages(state: CoreState, nodes: list[Node]) -> None:
    tiers = state.tiers
    device, host = list(tiers.device.free), list(tiers.host.free + tiers.host.aside)
    for node in nodes:
        device += node.device or ()
        host += node.host or ()
    for lease in state.leases:
        device += lease.pages[lease.tail.end :] if lease.tail else lease.pages
        device += lease.duplicates
        device += lease.resume.spare if lease.resume else ()
    for job in state.transfers.jobs.values():
        device += job.leaving
        if job.kind is Kind.LOAD and not job.external:
            device += job.device
        elif job.kind.target == "host":
            host += job.host[job.good :]
    _require(sorted(device) == list(range(tiers.device.capacity)), "each device page is in one place")
    _require(sorted(host) == list(range(tiers.host.capacity)), "each host page is in one place")
    cached = sum(len(node.device or ()) for node in nodes if not node.pins)
    _require(tiers.device_cached == cached, "cached device pages are counted")
    cached = sum(len(node.host or ()) for node in nodes if not node.host_pins)
    _require(tiers.host_cached == cached, "cached host pages are counted")


def _check_pins(state: CoreState, roots: list[Node], nodes: list[Node]) -> None:
    pinned = [pin.tail for pin in state.pins.entries.values()]
    _require(state.pins.pages == sum(tail.end for tail in pinned), "pinned pages are counted")
    _require(
        all(pin.until_s >= state.context.wake_s for pin in state.pins.entries.values()),
        "pins expire on time",
    )
    pins = Counter(roots + [node.parent for node in nodes if node.pins])
    pins.update(lease.tail for lease in state.leases if lease.tail)
    pins.update(lease.partial_source for lease in state.leases if lease.partial_source)
    held = [lease.held for lease in state.leases if lease.held]
    for lease in state.leases:
        if lease.resume and lease.resume.held:
            tail = lease.resume.held[0]
            _require(tail.end == tail.checkpoint, "a lease resumes from a whole checkpoint")
            if lease.purpose is Purpose.RUN:
                pins[tail] += 1
            else:
                held.append(lease.resume.held)
    if state.pins.on_host:
        held += [(tail, 0) for tail in pinned]
    else:
        pins.update(pinned)
    held += [(loan.tail, loan.asked.start) for loan in state.lending.begun if loan.tail]
    for job, tail in state.transfers.tails.items():
        if job.kind.source == "host":
            held.append((tail, job.start - job.held_before))
            if job.kind is Kind.LOAD and not job.external:
                pins[path(tail, job.start)[0].parent] += 1
    host_pins = Counter(node for tail, start in held for node in path(tail, start))
    _require(pins == {node: node.pins for node in roots + nodes if node.pins}, "pins equal their holders")
    _require(all(node.device is not None for node in pins), "a pinned node is on the device")
    counted = {node: node.host_pins for node in nodes if node.host_pins}
    _require(host_pins == counted, "host pins equal their holders")


def _check_candidates(state: CoreState, nodes: list[Node]) -> None:
    tiers = state.tiers
    alive = [node for node in nodes if node.alive]
    leaves = {node for node in alive if node.device is not None and not (node.pins or node.device_children)}
    _require(leaves == set(tiers.device_leaves.members), "the device's leaves are exact")
    loose = [node for node in alive if node.host is not None and not node.host_pins]
    duplicates = {node for node in loose if node.device is not None or node in tiers.kept_above}
    leaves = {node for node in loose if node not in duplicates and not node.children}
    _require(leaves == set(tiers.host_leaves.members), "the host's leaves are exact")
    _require(tiers.kept_above.issubset(alive), "only living nodes are kept above")
    _require(duplicates == set(tiers.duplicates), "the duplicates are exact")
    for node in tiers.unsaved:
        has_copy = node.device is not None or node.host is not None or node.job
        _require(node.alive and node.storable and has_copy, "a queued node can be saved")
        _require(state.options.storage and state.transfers.jobs, "a queued node has a job to move it on")
    on_host = {node for node in tiers.unsaved if node.host is not None}
    on_device = {node for node in tiers.unsaved if node.host is None and not node.job}
    _require(on_host == set(tiers.unsaved.on_host), "the queued nodes on the host are exact")
    _require(on_device == set(tiers.unsaved.on_device), "the queued nodes on the device are exact")
    for node in tiers.untouched:
        stored = node.alive and node.storable and node.stored == tiers.unsaved.epoch
        _require(stored, "only a stored node awaits a touch")
    kept_pages, counted_pages = state.write_admission.kept_pages()
    _require(kept_pages == counted_pages, "what the store is taken to hold is counted")
    touching = not tiers.untouched or state.touches.jobs or state.context.wake_s < NEVER
    _require(touching, "a use is told in time")


def _check_jobs(state: CoreState, nodes: list[Node]) -> None:
    transfers = state.transfers
    jobs = transfers.jobs.values()
    in_flight = dict.fromkeys(Kind, 0)
    filling = {}
    for job in jobs:
        in_flight[job.kind] += 0 if job.kind is Kind.BACKUP and job.cancelled else job.count
        _require(0 <= job.good <= job.count, "a job's result is within it")
        if job not in transfers.tails:
            continue
        run = path(transfers.tails[job], job.start + job.good)
        _require(
            (run[0].start, run[-1].end) == (job.start + job.good, job.start + job.count), "jobs end on cuts"
        )
        if job.kind.source == "host":
            _require(list(job.host) == [page for node in run for page in node.host or ()], "sources stay")
        else:
            _require(all(node.host is None for node in run), "a host copy is made only once")
        if job.kind not in (Kind.BACKUP, Kind.SERVE) and not (job.kind is Kind.LOAD and job.external):
            filling.update(dict.fromkeys(run, job))
        if job.kind is Kind.WRITE and not job.external:
            sources = {*job.leaving, *(page for node in run for page in node.device or ())}
            _require(sources.issuperset(job.device), "sources stay")
    _require(set(transfers.tails) <= set(jobs), "an ended job has no nodes")
    backups = [job for job in jobs if job.kind is Kind.BACKUP and not job.cancelled]
    _require(backups == list(transfers.backups), "the backups are exact")
    _require(filling == {node: node.job for node in nodes if node.job}, "nodes know the job that fills them")
    _require(in_flight == transfers.pages_in_flight, "pages in flight are counted")
    _require(transfers.leaving_pages == sum(len(job.leaving) for job in jobs), "leaving pages are counted")


def _check_leases(state: CoreState) -> None:
    admission, jobs = state.admission, state.transfers.jobs
    pending = {lease for lease in state.leases if lease.pending}
    _require(pending == set(admission.pending) and pending.issuperset(admission.short), "pending is exact")
    _require(admission.promised == sum(lease.promised for lease in state.leases), "promises are counted")
    waits = {lease: job for job, leases in state.transfers.waiters.items() for lease in leases}
    _require(waits == {lease: lease.job for lease in state.leases if lease.job}, "waiters wait")
    for lease in state.leases:
        job = lease.job
        _require(not lease.closed, "a closed lease is forgotten")
        _require(not job or (job.id in jobs and not job.cancelled), "waits can end")
        if lease.pending:
            _require(job or (jobs and lease in admission.short), "some job will wake a pending lease")
            _require(
                state.context.wake_s <= lease.deadline_s and lease.promised >= 0,
                "a pending lease has a deadline",
            )
            continue
        _require(not lease.promised, "only a pending lease has a promise")
        if not lease.admitted:
            _require(not (lease.tail or lease.held or lease.pages), "a queued lease holds nothing")
        elif lease.purpose is Purpose.RUN:
            cached = lease.cached if state.options.paged else 0
            _require(lease.tail and cached <= lease.tail.end <= len(lease.pages), "a hit stays pinned")
            _require(min(lease.tiers()) >= 0, "the tiers' shares make up a hit")


def _check_tenants(state: CoreState, nodes: list[Node]) -> None:
    counts = {tenant: [0, 0, 0, 0] for tenant in state.tenants.named.values()}
    for node in nodes:
        tenant = node.owner.tenant
        counts[tenant][0] += len(node.device or ())
        counts[tenant][1] += len(node.host or ())
        _require(not node.start or node.owner == node.parent.owner, "a prefix has one owner")
        _require(not node.alive or node.born_s + tenant.ttl_s >= state.context.wake_s, "pages expire on time")
    for lease in state.leases:
        counts[lease.owner.tenant][2] += lease.promised
    for pin in state.pins.entries.values():
        counts[pin.tail.owner.tenant][3] += pin.tail.end
    counted = {tenant: [*tenant.pages, tenant.promised, tenant.pinned_pages] for tenant in counts}
    _require(counts == counted, "each tenant's pages are counted")
    for leaves in state.tiers.shared:
        _require(bool(leaves.first()) == bool(leaves.members), "some tenant gives way")


def _check_lending(state: CoreState, nodes: list[Node]) -> None:
    lending, wake_s = state.lending, state.context.wake_s
    indexed = {node.hashes[:HASH_BYTES]: node for node in nodes if node.alive and state.options.lends}
    _require(indexed == state.tiers.tree.by_hash, "the index of hashes is exact")
    deadlines = [loan.deadline_s for loan in (*lending.queued, *lending.begun)]
    deadlines += [deadline_s for polls in lending.polls.values() for _, deadline_s in polls]
    _require(all(wake_s <= each for each in deadlines), "a peer is answered on time")


def _check_engines(nodes: list[Node]) -> None:
    pages = Counter[Engine]()
    for node in nodes:
        if node.engine:
            pages[node.engine] += len(node.host or ())
    _require(all(engine.host_pages == count for engine, count in pages.items()), "engines' pages are counted")
