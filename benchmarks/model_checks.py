"""What `PrefixCache` spends on each call to see whether the model has changed, in SmolLM2's decode steps."""

from __future__ import annotations

import sys
import time
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

from report import Row, show
from served import SMOLLM2, ratio
from transformers import AutoModelForCausalLM, DynamicCache

from kvtier.actors.engines.transformers import changes
from kvtier.actors.model.transformers.trial import advance

_CONTEXT, _ROUNDS = 256, 15


def _rows(dtype: str) -> list[Row]:
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype)
    version, kv = changes.current_version(model, None), DynamicCache(config=model.config)
    advance(model, kv, [[5] * _CONTEXT], _CONTEXT)
    actions = {
        "step": lambda: advance(model, kv, [[5] * (kv.get_seq_length() + 1)], 1),
        "before each call": lambda: changes.current_version(model, version),
        "before a save": lambda: changes.is_unchanged(model, version),
    }
    times = defaultdict[str, list[float]](list)
    for _ in range(_ROUNDS):
        for name, action in actions.items():
            began_s = time.perf_counter()
            action()
            times[name].append(time.perf_counter() - began_s)
    steps = times.pop("step")
    return [Row(f"{dtype}: checks {name} / a decode step", *ratio(times[name], steps)) for name in times]


def run() -> list[Row]:
    return _rows("float32") + _rows("bfloat16")


if __name__ == "__main__":
    show(run())
