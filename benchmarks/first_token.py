"""Time to first token from each tier over HTTP, and the model's speed against transformers.

SmolLM2, with a 4,096-token prefix and 32 fresh tokens. The device pool holds one such prompt, so two
prefixes push each other to the host. Each round restarts the server.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent))

from report import Row, show
from served import SMOLLM2, fresh_tokens, ratio, server, settle, timed

FRESH, DECODED = 32, 17


class Transformers:
    """`generate` under its defaults, or with a dtype. A streamer takes the time of each token."""

    def __init__(self, **options: Any) -> None:
        from transformers import AutoModelForCausalLM

        self.model = AutoModelForCausalLM.from_pretrained(SMOLLM2, **options)
        self._tokens, self._cache, self._times = [], None, []
        self.generate(fresh_tokens(8), 2)

    def generate(self, tokens: list[int] | None, new_tokens: int) -> tuple[float, float]:
        """The seconds to the first token and for each later one. Without `tokens`, it carries on."""
        import torch

        if tokens:
            self._tokens, self._cache = torch.tensor([tokens]), None
        self._times, began_s = [], time.perf_counter()
        output = self.model.generate(
            self._tokens,
            attention_mask=torch.ones_like(self._tokens),
            past_key_values=self._cache,
            min_new_tokens=new_tokens,
            max_new_tokens=new_tokens,
            do_sample=False,
            streamer=self,
            return_dict_in_generate=True,
        )
        self._tokens, self._cache = output.sequences, output.past_key_values
        first_s, last_s = self._times[1], self._times[-1]  # the prompt is put first
        return first_s - began_s, (last_s - first_s) / max(1, new_tokens - 1)

    def put(self, tokens: object) -> None:
        self._times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _set_page_cache(store: str, warm: bool) -> None:
    for path in (path for path in Path(store).rglob("*") if path.is_file()):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            if not warm:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while warm and file.read(1 << 24):
                pass


def run(rounds: int = 5, prefix: int = 4096, transformers: bool = True) -> list[Row]:
    times: dict[str, list[float]] = defaultdict(list)
    peers = {"its defaults": Transformers(), "float32": Transformers(dtype="float32")} if transformers else {}
    prefixes = [fresh_tokens(prefix) for _ in range(2)]
    with (
        tempfile.TemporaryDirectory() as store,
        server(store, max_total_tokens=prefix + 64, hicache_ratio=3) as ours,
    ):

        def ask(which: int, served_by: str | None, name: str | None = None) -> None:
            times[name or served_by].append(
                timed(ours, prefixes[which] + fresh_tokens(FRESH), 1, served_by).first_s
            )
            settle(ours)

        for which, name in enumerate(peers or (None, None)):
            ask(which, None, "cold")
            if name:
                times[f"cold before {name}"] = times["cold"][-1:]
                times[f"cold {name}"].append(
                    peers[name].generate(prefixes[which] + fresh_tokens(FRESH), 1)[0]
                )
        for index in range(2 * rounds):
            ours.stop()
            _set_page_cache(store, warm=index % 2 == 0)
            ours.start()
            name = "dropped" if index % 2 else "storage"
            ask(0, "storage", name)
            ask(0, "device", f"device after {name}")
            if index % 2 == 0:
                ask(1, "storage", "unused")
                for which in 0, 1:
                    ask(which, "host")
                    ask(which, "device", "device after host")
                times["decode"].append(
                    timed(ours, prefixes[1] + fresh_tokens(FRESH), DECODED, "device").each_s
                )
                for name, peer in peers.items():
                    times[f"decode {name}"].append(peer.generate(None, DECODED)[1])

    def row(what: str, above: str, below: str, **target: float) -> Row:
        return Row(what, *ratio(times[above], times[below]), **target)

    rows = [
        row("first token: recomputed / storage hit", "cold", "storage", at_least=20),
        row("first token: storage hit / device hit", "storage", "device after storage", at_most=1.08),
        row("first token: host hit / device hit", "host", "device after host", at_most=1.15),
        row("first token: recomputed / storage hit, page cache dropped", "cold", "dropped"),
        row("first token: storage hit, page cache dropped / device hit", "dropped", "device after dropped"),
    ]
    for name in peers:
        judged = name == "its defaults"
        for what, theirs, own, least in [
            ("cold prefill", f"cold {name}", f"cold before {name}", 1),
            ("decode", f"decode {name}", "decode", 2),
        ]:
            target = {"at_least": least} if judged else {}
            rows.append(row(f"{what}: transformers ({name}) / kvtier", theirs, own, **target))
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prefix", type=int, default=4096)
    parser.add_argument("--no-transformers", dest="transformers", action="store_false")
    show(run(**vars(parser.parse_args())))
