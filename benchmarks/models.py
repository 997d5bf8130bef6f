"""transformers' modules in the server: their speed beside `generate` and the native path, and images.

Eight requests of 128 tokens that share nothing each get 64 more. A server takes them at once, and `generate`
in turn. All compute in float32, and take turns.
"""

from __future__ import annotations

import base64
import io
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

import numpy as np
import torch
from PIL import Image
from report import Row, show
from served import SMOLLM2, fresh_tokens, ratio, server, settle
from transformers import AutoModelForCausalLM

from kvtier.actors.supervisor.server_process import ServerProcess

_REQUESTS, _PROMPT, _NEW, _ROUNDS = 8, 128, 64, 3
_SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def _at_once_s(target: ServerProcess) -> float:
    sampling = {"max_new_tokens": _NEW, "temperature": 0, "ignore_eos": True}
    body = {"input_ids": [fresh_tokens(_PROMPT) for _ in range(_REQUESTS)], "sampling_params": sampling}
    began_s = time.perf_counter()
    target.call("POST", "/generate", body)
    took_s = time.perf_counter() - began_s
    settle(target)
    return took_s


def _in_turn_s(model: torch.nn.Module) -> float:
    began_s = time.perf_counter()
    for _ in range(_REQUESTS):
        ids = torch.tensor([fresh_tokens(_PROMPT)])
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=_NEW,
            min_new_tokens=_NEW,
            do_sample=False,
        )
    return time.perf_counter() - began_s


def _speed_rows(name: str, impls: list[str]) -> list[Row]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with ExitStack() as stack:
        store, settings = stack.enter_context(tempfile.TemporaryDirectory()), {"dtype": "float32"}
        servers = [
            stack.enter_context(server(store, model_path=name, model_impl=i, **settings)) for i in impls
        ]
        for target in servers:
            _at_once_s(target)
        rounds = [[_in_turn_s(model), *map(_at_once_s, servers)] for _ in range(_ROUNDS)]
    bare, own, *native = zip(*rounds, strict=True)
    what = f"{name.partition('/')[2]}: tokens a second with transformers' modules /"
    return [
        Row(f"{what} generate", *ratio(bare, own), at_least=2),
        *(Row(f"{what} the native path", *ratio(times, own), at_least=0.7) for times in native),
    ]


def _first_token_s(target: ServerProcess, image: str, question: str, lead: str = "") -> float:
    parts = [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": question}]
    messages = [{"role": "user", "content": [{"type": "text", "text": lead}] * bool(lead) + parts}]
    began_s = time.perf_counter()
    target.call("POST", "/v1/chat/completions", {"messages": messages, "max_tokens": 1})
    took_s = time.perf_counter() - began_s
    settle(target)
    return took_s


def _photo(seed: int) -> str:
    pixels = np.random.default_rng(seed).integers(256, size=(480, 640, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _image_rows() -> list[Row]:
    images = [_photo(seed) for seed in range(_ROUNDS)]
    first, second, moved = [], [], []
    with tempfile.TemporaryDirectory() as store:
        with server(store, model_path=_SMOLVLM) as target:
            for image in images:
                first.append(_first_token_s(target, image, "What does this show?"))
                second.append(_first_token_s(target, image, "Which colours does it have?"))
                moved.append(_first_token_s(target, image, "What is this?", lead="Answer briefly."))
        with server(store, model_path=_SMOLVLM) as target:
            restarted = [_first_token_s(target, image, "Is it a photograph?") for image in images]
    what = "SmolVLM-256M, 640 by 480: the first question's first token /"
    return [
        Row(f"{what} the second's", *ratio(first, second), at_least=10),
        Row(f"{what} the second's, after a restart", *ratio(first, restarted), at_least=10),
        Row(f"{what} the same image's after another prefix", *ratio(first, moved)),
    ]


def run() -> list[Row]:
    return [
        *_speed_rows(SMOLLM2, ["transformers", "native"]),
        *_speed_rows("openai-community/gpt2", ["transformers"]),
        *_image_rows(),
    ]


if __name__ == "__main__":
    show(run())
