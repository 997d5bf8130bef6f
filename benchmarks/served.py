"""What the benchmarks of a running server share."""

from __future__ import annotations

import json
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvtier.actors.supervisor.server_process import ServerProcess

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def fresh_tokens(count: int, generator: random.Random = random.Random(0)) -> list[int]:  # noqa: B008
    """Each call gives other ids, and each run the same ones."""
    return [generator.randrange(100, 30000) for _ in range(count)]


def server(store: str, **settings: Any) -> ServerProcess:
    defaults = {"model_path": SMOLLM2, "hicache_storage_backend_extra_config": {"path": store}}
    return ServerProcess(**defaults | settings)


@dataclass
class Timing:
    first_s: float
    each_s: float
    """Per token after the first."""
    tiers: dict[str, int]
    output: list[int]


def timed(
    target: ServerProcess, tokens: list[int], new_tokens: int = 1, served_by: str | None = None
) -> Timing:
    """One streamed request. It is an error if `served_by` does not hold nearly all of the prompt."""
    sampling = {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
    began_s, events = time.perf_counter(), []
    with target.open(
        "POST", "/generate", {"input_ids": tokens, "sampling_params": sampling, "stream": True}
    ) as reply:
        events = [(time.perf_counter(), line) for line in reply if line.startswith(b"data: {")]
    first, last = (json.loads(events[index][1][6:]) for index in (0, -1))
    tiers = last["meta_info"]["cached_tokens_details"]
    if served_by and tiers[served_by] < len(tokens) - 64:
        raise RuntimeError(f"expected a {served_by} hit of {len(tokens)} tokens, but got {tiers}")
    later = max(1, len(last["output_ids"]) - len(first["output_ids"]))
    return Timing(events[0][0] - began_s, (events[-1][0] - events[0][0]) / later, tiers, last["output_ids"])


def settle(target: ServerProcess) -> None:
    """So that one measurement's writes do not run into the next."""
    target.call("POST", "/cache/drain")


def ratio(above: Sequence[float], below: Sequence[float]) -> tuple[float, str]:
    """The median ratio, and the medians as text. Equally many times are pairs, since machines drift."""
    top, bottom = statistics.median(above), statistics.median(below)
    pairs = zip(above, below, strict=True) if len(above) == len(below) else [(top, bottom)]
    return statistics.median(a / b for a, b in pairs), f"{_shown(top)} against {_shown(bottom)}"


def _shown(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"
