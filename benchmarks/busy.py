"""Hits and decoding beside one busy process, against the same on a quiet machine, over HTTP.

SmolLM2 with a 4,096-token prefix and 32 fresh tokens, on two cores. Each round starts the other process anew.
The first quiet request comes the moment that it has ended, as an agent's does after a tool.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

from report import Row, show
from served import fresh_tokens, ratio, server, settle, timed

PREFIX, FRESH, DECODED = 4096, 32, 17
_BEGIN = "print(flush=True)\nwhile True: pass"


def run(rounds: int = 7) -> list[Row]:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    times: dict[str, list[float]] = defaultdict(list)
    prefix = fresh_tokens(PREFIX)
    with tempfile.TemporaryDirectory() as store, server(store, max_total_tokens=2 * PREFIX) as ours:

        def ask(name: str, served_by: str, new_tokens: int = 1) -> None:
            timing = timed(ours, prefix + fresh_tokens(FRESH), new_tokens, served_by)
            times[name].append(timing.each_s if new_tokens > 1 else timing.first_s)
            settle(ours)

        def measure(machine: str) -> None:
            ask(f"{machine} hit", "device")
            ask(f"{machine} decode", "device", DECODED)
            ours.call("POST", "/flush_cache")
            ask(f"{machine} storage", "storage")

        timed(ours, prefix + fresh_tokens(FRESH))
        for _ in range(rounds):
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
                try:
                    time.sleep(0.5)
                    measure("busy")
                finally:
                    spinner.kill()
            ask("afterwards", "device")
            measure("quiet")
            with subprocess.Popen([sys.executable, "-Sc", _BEGIN], stdout=subprocess.PIPE) as spinner:
                try:
                    spinner.stdout.read(1)
                    ask("onset", "device")
                finally:
                    spinner.kill()
            time.sleep(0.5)

    def row(what: str, above: str, below: str, most: float | None = None) -> Row:
        return Row(what, *ratio(times[above], times[below]), at_most=most)

    return [
        row("first token of a hit: busy / quiet", "busy hit", "quiet hit", 2.2),
        row("decode: busy / quiet", "busy decode", "quiet decode", 2.2),
        row("busy: storage hit / device hit", "busy storage", "busy hit", 1.3),
        row("quiet: storage hit after a flush / device hit", "quiet storage", "quiet hit"),
        row("a hit just as the other process begins / quiet", "onset", "quiet hit"),
        row("a hit just as the other process ends / quiet", "afterwards", "quiet hit"),
    ]


if __name__ == "__main__":
    show(run())
