"""Copies between the host pool and the device pages of an engine, such as vLLM, that owns those itself."""

from __future__ import annotations

from kvtier.runtime.core.allocator import Pages
from kvtier.runtime.core.index import Lease, Purpose, path
from kvtier.runtime.core.jobs import Job, Kind
from kvtier.runtime.core.state import CoreState
from kvtier.runtime.errors import Misuse


def load_into(state: CoreState, lease: Lease, start: int, pages: Pages) -> Job | None:
    """Copy cached pages, from page `start` on, into the engine's. Returns None if there are none."""
    end = start + len(pages)
    if lease.purpose is not Purpose.HOLD or not lease.admitted or start < 0 or end > lease.cached:
        raise Misuse(f"pages {start} to {end} are not among the {lease.cached} cached")
    if not pages or not lease.held:
        return None
    tree = state.tiers.tree
    if start:
        tree.node_ending_at(lease.held[0], start)
    return state.transfers.load_out(tree.node_ending_at(lease.held[0], end), start, pages)


def save_from(state: CoreState, lease: Lease, tokens: int, more: bytes, pages: Pages) -> Job | None:
    """Copy what the host lacks of the first `tokens`, as far as it fits. `pages` starts at page 0."""
    options, tiers, transfers = state.options, state.tiers, state.transfers
    limit, committed = tokens // options.page_size, lease.committed_tokens // options.page_size
    if lease.purpose is not Purpose.HOLD or not lease.admitted or (limit > len(pages) and options.paged):
        raise Misuse(f"{tokens} tokens do not lie in {len(pages)} pages of an admitted lease")
    lease.extend(tokens, more)
    lease.committed_tokens = max(tokens, lease.committed_tokens)
    if not (lease.insert and options.paged):
        return None
    # The pages that it holds need no second look, unless some write has failed since its last save.
    held = lease.held[0] if lease.held else tiers.tree.root
    known = held if lease.failed_writes == transfers.failed_writes else tiers.tree.root
    first, lease.failed_writes = known.end, transfers.failed_writes
    reach = tiers.reach_on_host(lease.key, limit, known)
    tiers.hold_more(lease, reach)
    host = state.saving.take_host(max(0, limit - reach.end))
    last, job = transfers.fill_host(Kind.WRITE, lease, lease.key, reach, host, pages[reach.end : limit])
    tiers.hold_more(lease, last)
    if last.end < held.end:
        lease.failed_writes = -1  # there is still a gap
    nodes = path(last, first)
    for node in nodes:
        node.storable |= lease.storable
    state.saving.write_through(nodes)
    state.saving.count_unsaved(lease, limit - max(last.end, committed))
    return job
