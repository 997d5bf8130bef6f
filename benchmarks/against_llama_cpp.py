"""A cold prefill, a hit and decoding against llama.cpp's server, over HTTP.

SmolLM2 with three 4,096-token prefixes and 32 fresh tokens. llama.cpp runs with its flash attention and
without, and the better time counts for each figure.
"""

from __future__ import annotations

import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parent))

import llama_cpp
from report import Row, show
from served import fresh_tokens, ratio, server, timed

PREFIX, FRESH, DECODED = 4096, 32, 33
TARGETS = {"cold prefill": 1.8, "first token of a hit": 2.3, "decode": 0.75}


def run(hits: int = 3) -> list[Row]:
    if not llama_cpp.build():
        return [Row(f"{what}: llama.cpp / kvtier", None, "it could not be built") for what in TARGETS]
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as store, ExitStack() as stack:
        sides = {"kvtier": partial(timed, stack.enter_context(server(store, max_total_tokens=2 * PREFIX)))}
        for flash in "on", "off":
            serving = llama_cpp.serving("--ctx-size", 2 * PREFIX, "--parallel", 1, "--flash-attn", flash)
            sides[flash] = partial(llama_cpp.timed, stack.enter_context(serving))
        for turn in range(3 * (hits + 1)):
            is_hit = turn % (hits + 1) > 0
            if not is_hit:
                prefix = fresh_tokens(PREFIX)
            tokens = prefix + fresh_tokens(FRESH)
            for side, ask in sides.items():
                time.sleep(0.05)  # the last side's threads spin on for a moment
                timing = ask(tokens, DECODED)
                assert timing.tiers["device"] == (PREFIX if is_hit else 0), (side, timing.tiers)
                times[side, "first token of a hit" if is_hit else "cold prefill"].append(timing.first_s)
                times[side, "decode"].append(timing.each_s)
    rows = []
    for what, least in TARGETS.items():
        flash = min("on", "off", key=lambda side: median(times[side, what]))
        value, detail = ratio(times[flash, what], times["kvtier", what])
        rows.append(Row(f"{what}: llama.cpp / kvtier", value, f"{detail}; flash attention {flash}", least))
    return rows


if __name__ == "__main__":
    show(run())
