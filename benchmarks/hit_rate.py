"""Hit rates of `adaptive` beside LRU's, on two public traces and on made-up traffic.

    python benchmarks/hit_rate.py [CONVERSATION_TRACE [CODING_TRACE]] [--plots FOLDER] [--only memory|storage]

The first is Mooncake's conversation trace, and the second a trace of coding agents in its format.
Every figure is exact: a replay has no chance in it.
"""

from __future__ import annotations

import argparse
import sys
from functools import cache
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

from report import Row, show
from workloads import WORKLOADS, make_trace

from kvtier.actors.replay.optimum import Optimum
from kvtier.actors.replay.player import ReplayResult, replay
from kvtier.actors.replay.trace import Trace, read_trace
from kvtier.runtime.core.options import CoreOptions

MILLIONS = (0.5, 1, 2, 4, 8, 16)
POLICIES = ("lru", "adaptive")
GAINS = {"conversation": {1: 1.7, 2: 1.7, 4: 1.2}, "coding": {2: 1.7}}
AT_2M = {"conversation": 0.18, "coding": 0.46}
WITH_CHECKPOINTS = {"conversation": 0.125, "coding": 0.37}  # at 2M tokens
CHECKPOINT_TOKENS = 3072
MADE_UP_REQUESTS = 4000
MADE_UP_POOLS = ((0.1, 512), (0.25, 64), (0.5, 512), (1, 64))  # millions of tokens, and the page size
MEMORY_MILLIONS, STORED_MILLIONS, MADE_UP_STORES = 0.25, (1, 2, 4, 8), (0.2, 0.4, 0.8, 1.6)
WITH_STORAGE = {"conversation": {2: 0.16, 4: 0.22}, "coding": {2: 0.40}}
MOST_WRITTEN = {("conversation", 2): 50}


def play(
    trace: Trace,
    policy: str,
    millions: float,
    page_size: int,
    host_ratio: int = 0,
    hybrid: bool = False,
    stored: float = 0,
) -> ReplayResult:
    pages, sizes = int(millions * 1e6) // page_size, (CHECKPOINT_TOKENS // page_size,) if hybrid else ()
    options = CoreOptions(
        page_size, pages, pages * host_ratio, eviction_policy=policy, checkpoint_pages=sizes
    )
    return replay(trace, options, storage_pages=int(stored * 1e6) // page_size)


def trace_rows(name: str, path: str | None, plots: Path | None) -> list[Row]:
    if path is None:
        return [Row(f"hit rates, {name} trace", None, "needs the trace")]
    trace = read_trace(path)

    @cache
    def result(policy: str, millions: float, page_size: int = 512, host_ratio: int = 0) -> ReplayResult:
        return play(trace, policy, millions, page_size, host_ratio)

    def versus(
        what: str, one: ReplayResult, other: ReplayResult, at_least: float | None, ratio: bool = False
    ) -> Row:
        first, second = one.hit_rate, other.hit_rate
        value = first / second if ratio and second else first - second
        return Row(f"{name}: {what}", value, f"{first:.4f} and {second:.4f}", at_least)

    rows = [Row(f"{name}: adaptive, 2M tokens", result("adaptive", 2).hit_rate, "", AT_2M[name])]
    for size in MILLIONS:
        gain = GAINS[name].get(size)
        what = f"adaptive {'over' if gain else 'minus'} lru, {size}M tokens"
        rows.append(versus(what, result("adaptive", size), result("lru", size), gain or -0.005, bool(gain)))
    for size, gain in GAINS[name].items():
        what = f"adaptive over lru, {size}M tokens, page size 64"
        rows.append(versus(what, result("adaptive", size, 64), result("lru", size, 64), gain, True))
    tiered, single = result("adaptive", 1, 64, 2), result("adaptive", 3, 64)
    rows.append(versus("1M device + 2M host minus one 3M pool", tiered, single, -0.01))
    for size in (1, 2, 4, 8):
        ours, lru = (play(trace, policy, size, 512, hybrid=True).hit_rate for policy in ("adaptive", "lru"))
        target = WITH_CHECKPOINTS[name] if size == 2 else None
        rows.append(Row(f"{name}: adaptive with checkpoints, {size}M tokens", ours, f"lru {lru:.4f}", target))
    if plots:
        from kvtier.actors.replay.plot import draw

        curves = [result(policy, size) for policy in POLICIES for size in MILLIONS]
        optimum = Optimum(trace, 512)
        best = {point.tokens: optimum.hit_rate(point.tokens // 512) for point in curves}
        draw(curves, best, f"The {name} trace, in pages of 512 tokens", plots / f"hit-rate-{name}.png")
    return rows


def storage_rows(name: str, path: str | None, plots: Path | None) -> list[Row]:
    if path is None:
        return []
    trace, rows, results = read_trace(path), [], []
    for size in STORED_MILLIONS:
        lru, ours = (play(trace, policy, MEMORY_MILLIONS, 512, stored=size) for policy in POLICIES)
        least = WITH_STORAGE[name].get(size, round(lru.hit_rate - 0.005, 4))
        most = MOST_WRITTEN.get((name, size))
        rows += [
            Row(
                f"{name}: adaptive, storage of {size}M tokens",
                ours.hit_rate,
                f"lru {lru.hit_rate:.4f}",
                least,
            ),
            Row(
                "  millions written",
                ours.stored_tokens / 1e6,
                f"lru {lru.stored_tokens / 1e6:.0f}",
                None,
                most,
            ),
        ]
        results += [lru, ours]
    if plots and name == "conversation":
        from kvtier.actors.replay.plot import draw

        optimum = Optimum(trace, 512)
        best = {point.tokens: optimum.hit_rate(point.tokens // 512) for point in results}
        draw(results, best, "The conversation trace, with a storage tier", plots / "hit-rate-storage.png")
    return rows


def made_up_storage_rows(seed: int = 0) -> list[Row]:
    rows = []
    for workload in WORKLOADS:
        trace = make_trace(workload, MADE_UP_REQUESTS, seed)
        gains = [
            play(trace, "adaptive", 0.05, 512, stored=size).hit_rate
            - play(trace, "lru", 0.05, 512, stored=size).hit_rate
            for size in MADE_UP_STORES
        ]
        what = f"made-up {workload.__name__}, storage: adaptive minus lru, worst size"
        rows.append(Row(what, min(gains), " ".join(f"{gain:+.4f}" for gain in gains), at_least=-0.005))
    return rows


def made_up_rows() -> list[Row]:
    rows = []
    for workload in WORKLOADS:
        trace = make_trace(workload, MADE_UP_REQUESTS)
        for hybrid in (False, True):
            gains = [
                play(trace, "adaptive", *pool, hybrid=hybrid).hit_rate
                - play(trace, "lru", *pool, hybrid=hybrid).hit_rate
                for pool in MADE_UP_POOLS
            ]
            what = f"made-up {workload.__name__}{', checkpoints' * hybrid}: adaptive minus lru, worst size"
            rows.append(Row(what, min(gains), " ".join(f"{gain:+.4f}" for gain in gains), at_least=-0.005))
    return rows


def run(
    conversation: str | None = None, coding: str | None = None, plots: Path | None = None, only: str = ""
) -> list[Row]:
    traces, rows = {"conversation": conversation, "coding": coding}, []
    if only != "storage":
        rows += [row for trace in traces.items() for row in trace_rows(*trace, plots)] + made_up_rows()
    if only != "memory":
        rows += [row for trace in traces.items() for row in storage_rows(*trace, plots)]
        rows += made_up_storage_rows()
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("conversation", nargs="?")
    parser.add_argument("coding", nargs="?")
    parser.add_argument("--plots", type=Path, metavar="FOLDER", help="draw the curves there")
    parser.add_argument("--only", choices=("memory", "storage"), default="")
    show(run(**vars(parser.parse_args())))
