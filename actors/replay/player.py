"""Runs a trace through the cache's core, one request at a time and without any KV bytes."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from kvtier.actors.replay.store import Store
from kvtier.actors.replay.trace import Trace
from kvtier.runtime.core.context import NEVER
from kvtier.runtime.core.index.leases import Lease, Resume
from kvtier.runtime.core.index.owners import Owner
from kvtier.runtime.core.jobs import Job, Report
from kvtier.runtime.core.options import CoreOptions
from kvtier.runtime.core.state import CoreState
from kvtier.runtime.keys import TOKEN_BYTES, Key

_STAGING_TOKENS = 16384


@dataclass(frozen=True)
class ReplayResult:
    """The outcome of one replay. Its fields are those that `--json` prints."""

    radix_eviction_policy: str
    page_size: int
    device_tokens: int
    host_tokens: int
    requests: int
    oversized_requests: int
    """The prompts longer than the device pool. Only the part that fits is replayed; the rest is a miss."""
    prompt_tokens: int
    hit_tokens: int
    host_hit_tokens: int
    hit_rate: float
    us_per_request: float
    storage_tokens: int = 0
    storage_hit_tokens: int = 0
    stored_tokens: int = 0
    """The tokens that were written to storage, over the whole replay."""

    @property
    def tokens(self) -> int:
        return sum(self.sizes)

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.device_tokens, self.host_tokens, self.storage_tokens

    @property
    def shares(self) -> list[float]:
        """Each tier's part of the hit rate."""
        lower = [self.host_hit_tokens, self.storage_hit_tokens]
        return [tokens / max(1, self.prompt_tokens) for tokens in (self.hit_tokens - sum(lower), *lower)]


def serve(
    state: CoreState,
    prompt: bytes,
    output_tokens: int,
    later: bytes = b"",
    store: Store | None = None,
    tenant: str = "",
) -> Lease:
    """Take one request through its lease's life. Every job ends as soon as it has started.

    `later` is the part of the output that is committed.
    """
    count, more = len(prompt) // TOKEN_BYTES, len(later) // TOKEN_BYTES
    owner = Owner("", state.tenants.get(tenant)) if tenant else None
    lease = state.open(Key(prompt, tenant.encode(), state.options.page_size), None, owner=owner)
    state.admit(lease, count + more)
    if state.context.instructions:
        _end_jobs(state, store)
    state.commit(lease, count + more, later)
    if lease.resume:
        _take_checkpoints(state, lease, lease.resume, count + more, store)
    lease.committed_tokens += output_tokens - more  # `adaptive` learns from the output's whole length
    state.close(lease)
    if state.context.instructions:
        _end_jobs(state, store)
    state.context.answered.clear()
    return lease


def _take_checkpoints(
    state: CoreState, lease: Lease, resume: Resume, tokens: int, store: Store | None
) -> None:
    """Commit checkpoints where the lease asks for them and at the output's last boundary."""
    size = state.options.page_size
    for page in sorted({*resume.places, tokens // size} - {lease.cached}):
        if not resume.spare:
            state.checkpoints.renew(lease)
            state.admit(lease, tokens)
            _end_jobs(state, store)
        state.checkpoints.commit(lease, page * size)


def _end_jobs(state: CoreState, store: Store | None) -> None:
    """Report every job that the core has started as done. Storage jobs go through the simulated store."""
    for job in state.context.instructions:  # which grows meanwhile
        if not isinstance(job, Job):
            continue
        if store is None or "device" in (job.kind.source, job.kind.target):
            state.report(Report(job.id, job.count))
        else:
            state.report(store.carry_out(job, state.context.now_s))
    state.context.instructions.clear()


def _advance_clock(state: CoreState, store: Store, until_s: float) -> None:
    """Move the core's clock to `until_s`, and run the timers on the way, such as the rounds of touches."""
    context = state.context
    while context.wake_s <= until_s:
        context.now_s, context.wake_s = context.wake_s, NEVER
        state.expire()
        _end_jobs(state, store)
    context.now_s = until_s


def pages_to_hold(trace: Trace, page_size: int, checkpoint_pages: int) -> int:
    """Return a pool size at which the trace evicts nothing.

    For a hybrid model it adds room for five checkpoints a request, and doubles the pages for those that long
    requests take.
    """
    pages = trace.pages_to_hold(page_size)
    return pages + (pages + (5 * len(trace.requests) + 2) * checkpoint_pages if checkpoint_pages else 0)


def replay(
    trace: Trace, options: CoreOptions, advance: Callable[[], None] = lambda: None, storage_pages: int = 0
) -> ReplayResult:
    """Replay the trace with these pools and `storage_pages` of storage. Call `advance` after each request."""
    size = options.page_size
    # Pages that the trace could never fill change nothing, but listing them would take memory.
    most = 2 * pages_to_hold(trace, size, max(options.checkpoint_pages, default=0))
    if storage_pages and not options.host_pages:  # as on a server, a small buffer takes the host's place
        buffer_pages = max(8, min(_STAGING_TOKENS // size, options.device_pages // 8))
        options = replace(options, host_pages=buffer_pages, staging=True)
    device_pages, host_pages = min(options.device_pages, most), min(options.host_pages, most)
    store = Store(storage_pages) if storage_pages else None
    state = CoreState(replace(options, device_pages=device_pages, host_pages=host_pages, storage=bool(store)))
    longest = options.lease_pages * size
    hit_tokens = host_tokens = storage_tokens = 0
    spent_s = 0.0
    for request, arrival_s in zip(trace.requests, trace.arrivals_s(), strict=True):
        tokens = trace.tokens(request)[: longest * TOKEN_BYTES]
        end = request.prompt_tokens * TOKEN_BYTES
        prompt, later = tokens[:end], tokens[end:]
        began_s = time.perf_counter()
        if store:
            _advance_clock(state, store, arrival_s)
        lease = serve(state, prompt, request.output_tokens, later, store)
        spent_s += time.perf_counter() - began_s
        reuse = state.reuse(lease)
        hit_tokens += lease.cached * size
        host_tokens += reuse["host"]
        storage_tokens += reuse["storage"]
        advance()
    prompt_tokens = sum(request.prompt_tokens for request in trace.requests)
    return ReplayResult(
        radix_eviction_policy=options.eviction_policy,
        page_size=size,
        device_tokens=options.device_pages * size,
        host_tokens=options.host_pages * size * options.host_tier,
        storage_tokens=storage_pages * size,
        requests=len(trace.requests),
        oversized_requests=sum(request.prompt_tokens > longest for request in trace.requests),
        prompt_tokens=prompt_tokens,
        hit_tokens=hit_tokens,
        host_hit_tokens=host_tokens,
        storage_hit_tokens=storage_tokens,
        stored_tokens=store.written_pages * size if store else 0,
        hit_rate=hit_tokens / max(1, prompt_tokens),
        us_per_request=round(spent_s * 1e6 / len(trace.requests), 1),
    )
