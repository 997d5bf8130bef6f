"""Copies between the host pool and the device pages of an engine, such as vLLM, that owns those itself."""

from __future__ import annotations

from kvtier.runtime.core.allocator import Pages
from kvtier.runtime.core.index import Lease, Node, Purpose, path
from kvtier.runtime.core.jobs import Job, Kind
from kvtier.runtime.core.state import CoreState
from kvtier.runtime.errors import Misuse


def load_into(state: CoreState, lease: Lease, start: int, pages: Pages) -> Job | None:
    """Copy cached pages, from page `start` on, into the engine's. Returns None if there are none."""
    end = start + len(pages)
    if lease.purpose is not Purpose.HOLD or not lease.admitted or start < 0 or end > lease.cached:
        raise Misuse(f"pages {start} to {end} are not among the {lease.cached} cached")
    if not pages or not lease.held or lease.has_let_go:
        return None
    tree = state.tiers.tree
    if start:
        tree.node_ending_at(lease.held[0], start)
    # The job may outlive the lease. Only leaves are evicted, so the earlier pages are no room until it ends.
    return state.transfers.load_out(tree.node_ending_at(lease.held[0], end), start, pages, held_before=start)


def accept_save(state: CoreState, lease: Lease, tokens: int, more: bytes, start: int, pages: Pages) -> int:
    """Check a save of the first `tokens`, and give the lease those. Returns the pages that it had saved."""
    size, committed = state.options.page_size, lease.committed_tokens
    lacks_pages = start < 0 or (tokens // size > start + len(pages) and state.options.paged)
    if lease.purpose is not Purpose.HOLD or not lease.admitted or lacks_pages:
        raise Misuse(f"{tokens} tokens do not lie in {start + len(pages)} pages of an admitted lease")
    lease.extend(tokens, more)
    lease.committed_tokens = max(tokens, committed)
    return committed // size


def save_from(
    state: CoreState, lease: Lease, span: range, committed: int, pages: Pages, has_room: bool
) -> Job | None:
    """Copy what the host lacks of a `span` of the lease's pages, as far as it fits.

    `pages` begins with the span. Earlier pages that the host lacks become holes, as storage may have them.
    """
    tiers, transfers, start, limit = state.tiers, state.transfers, span.start, span.stop
    if not state.options.paged or (start and not span):
        return None
    # The pages that it holds need no second look, unless some write has failed since its last save.
    held = lease.held[0] if lease.held else tiers.tree.root
    known = held if lease.failed_writes == transfers.failed_writes else tiers.tree.root
    first, lease.failed_writes = known.end, transfers.failed_writes
    _cancel_stuck_saves(state, lease, limit, known)
    reach = tiers.reach_on_host(lease.key, limit, known)
    if has_gap := reach.end < start:
        reach = tiers.reach_on_host(lease.key, limit, tiers.bridge(lease, reach, start))
    tiers.hold_more(lease, reach)
    host = state.saving.take_host(max(0, limit - reach.end) * has_room)
    last, job = transfers.fill_host(Kind.WRITE, lease, lease.key, reach, host, pages[reach.end - start :])
    tiers.hold_more(lease, last)
    if has_gap or last.end < held.end:
        lease.failed_writes = -1  # there is still a gap
    nodes = path(last, first)
    tiers.used_by(lease.engine, nodes)
    for node in nodes:
        node.storable |= lease.storable
    state.saving.write_through(nodes)
    state.saving.count_unsaved(lease, limit - max(last.end, committed))
    if lease.engine and lease.held and not lease.resume:
        _let_go_if_crowded(state, lease, lease.held[0])
    return job


def _let_go_if_crowded(state: CoreState, lease: Lease, tail: Node) -> None:
    """Release a lease's host pages if over half of the memory is held. It has saved, so its engine has them.

    Otherwise one engine's running requests could hold all of the memory, and no other could save or prefetch.
    """
    tiers = state.tiers
    unheld = len(tiers.host.free) + len(tiers.host.aside) + tiers.host_cached
    if tail.end and 2 * unheld < tiers.host.capacity:
        lease.has_let_go = True
        lease.born_s = min(lease.born_s, path(tail)[0].born_s)  # so that it saves nothing once those expire
        tiers.hold_for(lease, None)


def _cancel_stuck_saves(state: CoreState, lease: Lease, limit: int, known: Node) -> None:
    """Take over the pages that another engine began to save, and may never finish."""
    transfers = state.transfers
    if lease.engine and transfers.pages_in_flight[Kind.WRITE]:
        nodes = path(state.tiers.tree.find(lease.key, limit, known)[0], known.end)
        for job in dict.fromkeys(node.job for node in nodes):
            if job and job.client not in (0, lease.client) and state.context.now_s >= transfers.stuck_s(job):
                transfers.cancel(job)
                state.context.wake_at(state.context.now_s)  # for the leases that waited for it
