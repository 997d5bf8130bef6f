"""What large requests cost an HTTP worker: memory while they wait, and its other clients' time.

The model is the tests' tiny one, since only the worker is measured.
"""

from __future__ import annotations

import contextlib
import http.client
import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import psutil
from report import Row, show

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.cluster import Cluster, prompt
from support.models import tiny_model

CONTEXT = 32768
WAITING = 200
# Each has nearly the most log-probs that a reply may have.
LARGEST = {
    "/generate": {
        "input_ids": prompt(3600, 0),
        "sampling_params": {"max_new_tokens": 1},
        "return_logprob": True,
        "return_text_in_logprobs": True,
        "logprob_start_len": 0,
        "top_logprobs_num": 128,
        "token_ids_logprob": list(range(1024)),
    },
    "/v1/completions": {"prompt": [prompt(1000, 0)] * 32, "max_tokens": 1, "echo": True, "logprobs": 128},
}


def _waiting_memory(cluster: Cluster) -> Row:
    worker = psutil.Process(*cluster.pids("tokenizer"))
    body = json.dumps({"messages": [{"role": "user", "content": "Hello"}] * 1000})
    with contextlib.ExitStack() as clients:

        def resident_bytes_with(bodies: list[str], queued: int) -> int:
            for each in bodies:
                client = http.client.HTTPConnection(urlsplit(cluster.url).netloc)
                clients.enter_context(contextlib.closing(client))
                client.request("POST", "/v1/chat/completions", each)
            while cluster.call("GET", "/dashboard.json")["queued"] < queued:
                time.sleep(0.1)
            return worker.memory_info().rss

        before = resident_bytes_with([body] * 11, queued=10)  # the first runs until the context is full
        each = (resident_bytes_with([body] * WAITING, queued=10 + WAITING) - before) / WAITING
    detail = f"{each / 1e3:.0f} kB against {len(body) / 1e3:.0f} kB, over {WAITING} chats"
    return Row("a waiting request's memory, over its body", each / len(body), detail, at_most=4)


def _largest_reply(cluster: Cluster, path: str) -> Row:
    def fetch() -> int:
        with cluster.open("POST", path, LARGEST[path]) as reply:
            return sum(map(len, iter(lambda: reply.read(1 << 20), b"")))

    longest_s, began_s = 0.0, time.perf_counter()
    with ThreadPoolExecutor(1) as thread:
        size = thread.submit(fetch)
        while not size.done():
            asked_s = time.perf_counter()
            cluster.call("GET", "/health")
            longest_s = max(longest_s, time.perf_counter() - asked_s)
            time.sleep(0.02)
    whole_s = time.perf_counter() - began_s
    detail = f"{longest_s:.2f} s against {whole_s:.1f} s, for {size.result() / 1e6:.0f} MB"
    return Row(
        f"the slowest /health, over the largest reply of {path}", longest_s / whole_s, detail, at_most=0.1
    )


def run() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        tiny_model(Path(folder, "model"), vocab_size=2048, max_position_embeddings=CONTEXT)
        with Cluster(folder, max_total_tokens=CONTEXT, max_running_requests=1) as cluster:
            return [_waiting_memory(cluster), *(_largest_reply(cluster, path) for path in LARGEST)]


if __name__ == "__main__":
    show(run())
