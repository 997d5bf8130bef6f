"""SmolLM2 under three kinds of traffic. In each, two servers take the same requests in turn."""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

from report import Row, show
from served import fresh_tokens, ratio, server, settle, timed

_RECORDS_PER_TOKEN = 3 / 64  # SmolLM2's KV heads, and the page size


def slow_store(store: str, rounds: int = 6, tokens: int = 1024) -> list[Row]:
    """Each prompt is stored, then asked again after a flush. Reading it takes three times its prefill."""
    with server(store, max_total_tokens=2 * tokens, hicache_storage_backend="none") as plain:
        record_s = 3 * timed(plain, fresh_tokens(tokens)).first_s / (tokens * _RECORDS_PER_TOKEN)
        options = {
            "module_path": "slow_store",
            "class_name": "SlowStore",
            "path": store,
            "record_s": record_s,
        }
        with server(
            store,
            env={"PYTHONPATH": str(Path(__file__).parent)},
            max_total_tokens=2 * tokens,
            hicache_storage_backend="dynamic",
            hicache_storage_backend_extra_config=options,
        ) as slow:
            prompt = fresh_tokens(tokens)
            timed(slow, prompt)
            times = {plain: [], slow: []}
            for _ in range(rounds):
                for target, taken in times.items():
                    target.call("POST", "/flush_cache")
                    taken.append(timed(target, prompt).first_s)
    means = [[statistics.mean(times[target])] for target in (slow, plain)]
    return [Row("mean first token: a store slower than recomputing / no store", *ratio(*means), at_most=1.1)]


def unique(store: str, rounds: int = 8, batch: int = 2, tokens: int = 512) -> list[Row]:
    """The pools are small enough to evict, and the cached server's time includes its writes."""
    size = {"max_total_tokens": 2 * batch * tokens}
    with server(store, **size) as cached, server(store, disable_radix_cache=True, **size) as uncached:
        times = {cached: [], uncached: []}
        for index in range(rounds + 1):
            sampling = {"max_new_tokens": 16, "temperature": 0, "ignore_eos": True}
            body = {"input_ids": [fresh_tokens(tokens) for _ in range(batch)], "sampling_params": sampling}
            for target in list(times)[:: 1 if index % 2 else -1]:
                began_s = time.perf_counter()
                target.call("POST", "/generate", body)
                settle(target)
                times[target].append(time.perf_counter() - began_s)
    measured = ratio(times[uncached][1:], times[cached][1:])
    return [Row("throughput on unique prompts: cache / no cache", *measured, at_least=0.97)]


def chat(store: str, users: int = 5, turns: int = 12, opening: int = 768, said: int = 16) -> list[Row]:
    """Users take turns. Each opens with a document, and each turn adds a question and its answer."""
    pool = users * (opening + turns * 2 * said) // 4
    alone = {"hicache_ratio": 0, "hicache_storage_backend": "none"}
    with (
        server(store, max_total_tokens=pool) as tiered,
        server(store, max_total_tokens=pool, **alone) as device,
    ):
        histories = [fresh_tokens(opening) for _ in range(users)]
        times = {device: [], tiered: []}
        for _ in range(turns):
            for history in histories:
                history += fresh_tokens(said)
                for target, taken in times.items():
                    taken.append((reply := timed(target, history, said)).first_s)
                    settle(target)
                history += reply.output
    every, later = ([[statistics.mean(taken[start:])] for taken in times.values()] for start in (0, users))
    return [
        Row("chat, mean first token: device pool alone / all tiers", *ratio(*every), at_least=5),
        Row("the same, without each user's first turn", *ratio(*later)),
    ]


KINDS = {"slow_store": slow_store, "unique": unique, "chat": chat}


def run(kinds: list[str] | None = None) -> list[Row]:
    rows = []
    for kind in kinds or KINDS:
        with tempfile.TemporaryDirectory() as store:
            rows += KINDS[kind](store)
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help=", ".join(KINDS))
    show(run(parser.parse_args().kinds))
