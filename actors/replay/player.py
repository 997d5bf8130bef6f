"""Running a trace through the core, one request at a time, with no KV bytes and no storage."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from kvtier.actors.replay.trace import Trace
from kvtier.runtime.core.jobs import Report
from kvtier.runtime.core.leases import Lease, Resume
from kvtier.runtime.core.options import Options
from kvtier.runtime.core.state import State
from kvtier.runtime.keys import TOKEN_BYTES, Key


@dataclass(frozen=True)
class Result:
    """Its fields are those that `--json` prints."""

    radix_eviction_policy: str
    page_size: int
    device_tokens: int
    host_tokens: int
    requests: int
    oversized_requests: int
    """Longer than the device pool. Only the part that fits was replayed, and the rest is a miss."""
    prompt_tokens: int
    hit_tokens: int
    host_hit_tokens: int
    hit_rate: float
    us_per_request: float

    @property
    def tokens(self) -> int:
        return self.device_tokens + self.host_tokens


def serve(state: State, prompt: bytes, output_tokens: int, later: bytes = b"") -> Lease:
    """Take one request through its lease's life. Every job ends as soon as it has started.

    `later` is the part of the output that is committed.
    """
    count, more = len(prompt) // TOKEN_BYTES, len(later) // TOKEN_BYTES
    lease = state.open(Key(prompt, b"", state.options.page_size), None)
    state.admit(lease, count + more)
    if state.turn.instructions:
        _end_jobs(state)
    if lease.resume:
        _take_checkpoints(state, lease, lease.resume, count + more, later)
    else:
        state.commit(lease, count + more, later)
    lease.committed_tokens += output_tokens - more  # `adaptive` learns from the output's whole length
    state.close(lease)
    if state.turn.instructions:
        _end_jobs(state)
    state.turn.answered.clear()
    return lease


def _take_checkpoints(state: State, lease: Lease, resume: Resume, tokens: int, later: bytes) -> None:
    """Where the lease names them, and at the output's last boundary."""
    size = state.options.page_size
    state.commit(lease, tokens, later)
    for page in sorted({*resume.places, tokens // size} - {lease.cached}):
        if not resume.spare:
            state.checkpoints.renew(lease)
            state.admit(lease, tokens)
            _end_jobs(state)
        state.checkpoints.commit(lease, page * size)


def _end_jobs(state: State) -> None:
    for job in state.turn.instructions:  # which grows meanwhile
        state.report(Report(job.id, job.count))
    state.turn.instructions.clear()


def pages_to_hold(trace: Trace, page_size: int, checkpoint_pages: int) -> int:
    """A pool of so many evicts nothing. A request takes up to five checkpoints, and more if it is long."""
    pages = trace.pages_to_hold(page_size)
    return pages + (pages + (5 * len(trace.requests) + 2) * checkpoint_pages if checkpoint_pages else 0)


def replay(trace: Trace, options: Options, advance: Callable[[], None] = lambda: None) -> Result:
    """`advance` is called after each request."""
    size = options.page_size
    # Pages that the trace could never fill change nothing, but listing them would take memory.
    most = 2 * pages_to_hold(trace, size, max(options.checkpoint_pages, default=0))
    state = State(
        replace(
            options, device_pages=min(options.device_pages, most), host_pages=min(options.host_pages, most)
        )
    )
    longest = options.lease_pages * size
    hit_pages = host_pages = 0
    spent_s = 0.0
    for request in trace.requests:
        tokens = trace.tokens(request)[: longest * TOKEN_BYTES]
        end = request.prompt_tokens * TOKEN_BYTES
        prompt, later = tokens[:end], tokens[end:]
        began_s = time.perf_counter()
        lease = serve(state, prompt, request.output_tokens, later)
        spent_s += time.perf_counter() - began_s
        hit_pages += lease.cached
        host_pages += lease.tiers()[1]
        advance()
    prompt_tokens = sum(request.prompt_tokens for request in trace.requests)
    return Result(
        radix_eviction_policy=options.eviction_policy,
        page_size=size,
        device_tokens=options.device_pages * size,
        host_tokens=options.host_pages * size,
        requests=len(trace.requests),
        oversized_requests=sum(request.prompt_tokens > longest for request in trace.requests),
        prompt_tokens=prompt_tokens,
        hit_tokens=hit_pages * size,
        host_hit_tokens=host_pages * size,
        hit_rate=hit_pages * size / max(1, prompt_tokens),
        us_per_request=round(spent_s * 1e6 / len(trace.requests), 1),
    )
