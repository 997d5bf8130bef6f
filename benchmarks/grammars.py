"""Constrained decoding on SmolLM2: what it costs other requests, and whether replies follow their schemas.

A batch of eight requests gets 64 tokens each. Its time with none constrained is set against its time with one
or four. Each of those has a schema that is new to the server, so compiling is included.
"""

from __future__ import annotations

import json
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent))

import jsonschema
from report import Row, show
from served import fresh_tokens, ratio, server, settle

from kvtier.actors.supervisor.server_process import ServerProcess

_REQUESTS, _PROMPT, _NEW, _ROUNDS = 8, 16, 64, 9
_FINISHED, _MOST_TOKENS = 200, 160
_NAMES = ["name", "age", "city", "tags", "größe", "is open", 'a"b', "total", "items", "東京"]


def _schema(generator: random.Random, depth: int = 0) -> dict[str, Any]:
    low = generator.randint(-20, 20)
    leaves: list[dict[str, Any]] = [
        {"type": "string"},
        {"type": "string", "minLength": 2, "maxLength": 12},
        {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
        {"type": "string", "format": "date"},
        {"type": "integer", "minimum": low, "maximum": low + 50},
        {"type": "number", "exclusiveMinimum": low, "maximum": low + 1.5},
        {"type": ["boolean", "null"]},
        {"enum": generator.sample([*_NAMES, 3, None], 3)},
    ]
    kind = generator.choice(["object", "array", "union", *["leaf"] * 3 * depth]) if depth else "object"
    inner = partial(_schema, generator, depth + 1)
    if kind == "object":
        names = generator.sample(_NAMES, generator.randint(1, 3))
        properties = {name: inner() for name in names}
        return {
            "type": "object",
            "properties": properties,
            "required": names[:2],
            "additionalProperties": False,
        }
    if kind == "array":
        return {"type": "array", "items": inner(), "minItems": 1, "maxItems": 3}
    return {"anyOf": [inner(), inner()]} if kind == "union" else generator.choice(leaves)


def _batch_s(target: ServerProcess, generator: random.Random, constrained: int) -> float:
    sampling: list[dict[str, Any]] = [{"max_new_tokens": _NEW, "ignore_eos": True} for _ in range(_REQUESTS)]
    for each in sampling[:constrained]:
        each["json_schema"] = {"type": "array", "items": _schema(generator), "minItems": _NEW}
    body = {"input_ids": [fresh_tokens(_PROMPT) for _ in sampling], "sampling_params": sampling}
    began_s = time.perf_counter()
    replies = target.call("POST", "/generate", body)
    took_s = time.perf_counter() - began_s
    assert all(len(reply["output_ids"]) == _NEW for reply in replies)
    settle(target)
    return took_s


def _follows(target: ServerProcess, seed: int) -> bool | None:
    """None if it did not finish."""
    schema = _schema(random.Random(seed))
    body = {
        "messages": [{"role": "user", "content": "Describe a shop in a short JSON object."}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "shop", "schema": schema}},
        "max_tokens": _MOST_TOKENS,
        "seed": seed,
    }
    [choice] = target.call("POST", "/v1/chat/completions", body)["choices"]
    if choice["finish_reason"] != "stop":
        return None
    try:
        # Exactly: 10.000000000000000001 is above 10, though no float is.
        jsonschema.validate(json.loads(choice["message"]["content"], parse_float=Decimal), schema)
    except (ValueError, jsonschema.ValidationError) as error:
        print(choice["message"]["content"], error, file=sys.stderr)
        return False
    return True


def run() -> list[Row]:
    generator, results = random.Random(0), list[bool | None]()
    with tempfile.TemporaryDirectory() as store, server(store) as target, ThreadPoolExecutor(16) as pool:
        _batch_s(target, generator, 1)
        rounds = [[_batch_s(target, generator, count) for count in (0, 1, 4)] for _ in range(_ROUNDS)]
        while missing := _FINISHED - sum(each is not None for each in results):
            results += pool.map(partial(_follows, target), range(len(results), len(results) + missing))
    plain, one, four = zip(*rounds, strict=True)
    note = f"{results.count(None)} more were cut off at {_MOST_TOKENS} tokens"
    return [
        Row("8 requests' speed with one constrained / with none", *ratio(plain, one), at_least=0.9),
        Row("8 requests' speed with four constrained / with none", *ratio(plain, four), at_least=0.9),
        Row(
            f"of {_FINISHED} finished replies, those that validate",
            results.count(True),
            note,
            at_least=_FINISHED,
        ),
    ]


if __name__ == "__main__":
    show(run())
