"""The cluster's record of its requests: totals, the most recent ones and, if asked for, a trace.

Only the scheduler of rank 0 keeps one, so every tokenizer reports the same figures. It holds nothing
that a user wrote: no text, token, salt or `rid`. The totals of hits are the cache's own.
"""

from __future__ import annotations

import bisect
import time
from collections import Counter, deque
from typing import Any

from kvtier.actors.scheduler.batching import Batch
from kvtier.actors.wire.messages import Finish, Generate, Reuse
from kvtier.runtime.keys import TOKEN_BYTES
from kvtier.runtime.observe.trace import TraceWriter

_TTFT_BOUNDS_S = (0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0, 120.0)
_TOKEN_BOUNDS_S = (0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.06, 0.08, 0.1, 0.2, 0.4, 1.0, 2.0, 4.0, 8.0)
_REQUEST_BOUNDS_S = (0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0, 120.0, 300.0, 600.0, 1800.0)
_RECENT_REQUESTS = 40


class _Histogram:
    """Counts of durations, by Prometheus's buckets."""

    def __init__(self, bounds_s: tuple[float, ...]) -> None:
        self._bounds_s, self._counts, self._sum_s = bounds_s, [0] * (len(bounds_s) + 1), 0.0

    def add(self, seconds: float, times: int = 1) -> None:
        self._counts[bisect.bisect_left(self._bounds_s, seconds)] += times
        self._sum_s += seconds * times

    def report(self) -> dict[str, Any]:
        return {"bounds_s": list(self._bounds_s), "counts": list(self._counts), "sum_s": self._sum_s}


class RequestStats:
    """Times are `time.monotonic()`. A request without a `rid` is a health probe, and is left out."""

    def __init__(self, page_size: int, trace_path: str | None) -> None:
        self._trace = TraceWriter(trace_path, page_size) if trace_path else None
        self._finished = Counter(dict.fromkeys(("length", "stop", "abort", "error"), 0))
        self._output_tokens, self._stepped_s = 0, 0.0
        self._ttft, self._queue = _Histogram(_TTFT_BOUNDS_S), _Histogram(_TTFT_BOUNDS_S)
        self._between_tokens, self._whole = _Histogram(_TOKEN_BOUNDS_S), _Histogram(_REQUEST_BOUNDS_S)
        # Keyed by arrival too, as ids repeat across tokenizers. `finished` removes each entry.
        self._ttft_s: dict[tuple[int, float], float] = {}
        self._recent: deque[dict[str, Any]] = deque(maxlen=_RECENT_REQUESTS)

    def stepped(self, batch: Batch, began_s: float, now_s: float) -> None:
        """Count a step. The decodes that were also in the step before are counted together."""
        fast_decodes, earlier_s = 0, self._stepped_s
        for request, chunk in batch:
            if chunk is request.decode_chunk and request.stepped_s == earlier_s:
                fast_decodes, request.stepped_s = fast_decodes + 1, now_s
                continue
            generate, last_s = request.generate, request.stepped_s
            if last_s is None and generate.rid:
                self._queue.add(began_s - generate.arrived_s)
            drew = request.computed == len(request.tokens) - 1 and chunk.sample
            if drew and request.output_tokens == 1:
                self.first_token(generate, now_s)
            elif drew and last_s is not None:
                self._between_tokens.add(now_s - last_s)
            if drew or last_s is None:
                request.stepped_s = now_s
        self._between_tokens.add(now_s - earlier_s, fast_decodes)
        self._stepped_s = now_s

    def first_token(self, request: Generate, now_s: float) -> None:
        """Count the time to a request's first token. A second call, after a retraction, does nothing."""
        key = (request.id, request.arrived_s)
        if request.rid and key not in self._ttft_s:
            ttft_s = self._ttft_s[key] = now_s - request.arrived_s
            self._ttft.add(ttft_s)

    def finished(
        self,
        request: Generate,
        reuse: Reuse,
        output_tokens: int,
        finish: Finish,
        now_s: float,
        later: bytes = b"",
    ) -> None:
        """Count a request that has ended or was refused. `later` is the committed output."""
        if not request.rid:
            return
        self._finished[finish.type] += 1
        ttft_s = self._ttft_s.pop((request.id, request.arrived_s), None)
        if finish.type in ("abort", "error") and not output_tokens:
            return  # Its prompt may never have run, so it has no latency and no place in the trace.
        self._output_tokens += output_tokens
        self._whole.add(now_s - request.arrived_s)
        arrived_unix_s = time.time() - (now_s - request.arrived_s)
        self._recent.append(
            {
                "arrived_unix_s": arrived_unix_s,
                "prompt_tokens": len(request.tokens) // TOKEN_BYTES,
                "output_tokens": output_tokens,
                "hit_tokens": {"device": reuse.device, "host": reuse.host, "storage": reuse.storage},
                "miss_reason": reuse.miss_reason,
                "ttft_s": ttft_s,
            }
        )
        if self._trace:
            namespace = request.namespace.mark("")
            self._trace.append(namespace, request.tokens, later, arrived_unix_s, output_tokens)

    def report(self) -> dict[str, Any]:
        return {
            "finished": dict(self._finished),
            "output_tokens": self._output_tokens,
            "ttft": self._ttft.report(),
            "queue": self._queue.report(),
            "between_tokens": self._between_tokens.report(),
            "whole": self._whole.report(),
            "recent": list(self._recent),
        }

    def close(self) -> None:
        if self._trace:
            self._trace.close()
