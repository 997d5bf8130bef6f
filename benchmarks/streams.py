"""What 256 streaming requests cost outside the model, for each step.

The first row is the time from one step to the next when the forward pass takes none. It has the scheduler's
loop, the change of thread, the runner's checks and greedy sampling, the cache's core, and the sending of
tokens. Contexts are of about 1,000 tokens.

The second is the CPU time of a real server's HTTP worker, which turns those tokens into chat events. That is
another process, so it works while the model does.
"""

from __future__ import annotations

import asyncio
import gc
import json
import sys
import tempfile
import time
from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

import psutil
import torch
import uvloop
import zmq

sys.path.insert(0, str(Path(__file__).parent))

from report import Row, show
from served import fresh_tokens, server

from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.model.batch import Chunk, Outcome, Sampling
from kvtier.actors.model.facts import ModelFacts
from kvtier.actors.model.interface import ModelOptions
from kvtier.actors.model.placement import resolve
from kvtier.actors.model.runner import Runner
from kvtier.actors.scheduler.batching import Batcher
from kvtier.actors.scheduler.request_stats import RequestStats
from kvtier.actors.scheduler.scheduler import Scheduler
from kvtier.actors.scheduler.watchdog import watched
from kvtier.actors.settings.server import Settings
from kvtier.actors.wire.link import ClusterState
from kvtier.actors.wire.messages import CODEC, Generate
from kvtier.actors.wire.transport import open_socket
from kvtier.runtime import Cache, CacheConfig

STREAMS, PAGE, PROMPT, STEPS, ROUNDS, SERVED_STEPS = 256, 64, 768, 512, 5, 48
_TINY = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 30000}
_TINY |= {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}


def _idle_runner(folder: Path) -> Runner:
    (folder / "config.json").write_text(json.dumps(_TINY))
    facts = ModelFacts.read(folder)
    return Runner(
        folder, facts, resolve(facts, "cpu", "float32", "auto", 0), ModelOptions(PAGE, STREAMS, "dummy")
    )


async def _step_s(folder: Path, runner: Runner, cache: Cache) -> float:
    """The mean, over the steps that have every request."""
    endpoint, loop = f"ipc://{folder}/scheduler", asyncio.get_running_loop()
    link: Any = SimpleNamespace(
        settings=Settings(max_running_requests=STREAMS),
        replica_endpoint=lambda _: endpoint,
        dp_rank=0,
        tenants=None,
        incarnation=1,
        stopping=asyncio.Event(),
        cluster=ClusterState(),
    )
    began_s, thread = [], ThreadPoolExecutor(1)

    def step(chunks: list[Chunk]) -> asyncio.Future[list[Outcome]]:
        if len(chunks) == STREAMS and len(chunks[-1].tokens) == 1:
            began_s.append(time.perf_counter())
            if len(began_s) > STEPS:
                link.stopping.set()
        return watched(loop.run_in_executor(thread, runner.step, chunks), 300, link.stopping.set)

    scheduler = Scheduler(
        link,
        cache,
        Batcher(PAGE, 8192, STREAMS, True, True),
        RequestStats(PAGE, None),
        step,
        TenantRegistry(),
        (),
        None,
        None,
    )
    with thread, open_socket(zmq.DEALER) as tokenizer:
        tokenizer.connect(endpoint)
        prompts = [array("i", fresh_tokens(PROMPT - i % PAGE)).tobytes() for i in range(STREAMS)]
        requests = [
            Generate(i, "r", each, 2 * STEPS, Sampling(), 0, [2], stream=True)
            for i, each in enumerate(prompts)
        ]
        tokenizer.send(CODEC.encode(1, requests))
        await scheduler.run()
    return (began_s[STEPS] - began_s[0]) / STEPS


def scheduler_row() -> Row:
    config = CacheConfig(
        device="cpu", page_size=PAGE, max_total_tokens=STREAMS * 2048, hicache_storage_backend="none"
    )
    with tempfile.TemporaryDirectory() as name:
        runner = _idle_runner(folder := Path(name))
        with Cache(runner.model.spec, config, model_id="bench") as cache:
            runner.bind(cache.layers, 2048)
            logits = torch.zeros(STREAMS, 1)
            runner.model.run = lambda step: iter([logits[: step.wanted.sum()]])
            gc.freeze()  # as an actor does once it is ready
            times = [uvloop.run(_step_s(folder, runner, cache)) * 1e3 for _ in range(ROUNDS)]
    detail = f"{min(times):.2f} to {max(times):.2f} in {ROUNDS} rounds"
    return Row(f"{STREAMS} streams: ms between forward passes", median(times), detail, at_most=1)


async def _worker_s(url: str, worker: psutil.Process) -> float:
    address, marks = urlsplit(url), {0: 0.0, SERVED_STEPS: 0.0}
    all_run = asyncio.Barrier(STREAMS)

    async def chat(number: int) -> None:
        messages = [{"role": "user", "content": f"Count from {number}."}]
        fields = {"stream": True, "temperature": 0, "ignore_eos": True, "max_tokens": 4 * SERVED_STEPS}
        body = json.dumps({"model": "any", "messages": messages, **fields})
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: {address.netloc}\r\ncontent-length: {len(body)}"
        writer.write(f"{head}\r\ncontent-type: application/json\r\n\r\n{body}".encode())
        await reader.readuntil(b"data: {")
        if await all_run.wait() == STREAMS - 1:  # the last to begin has no events waiting
            for event in range(SERVED_STEPS + 1):
                await reader.readuntil(b"data: {")
                if event in marks:
                    marks[event] = sum(worker.cpu_times()[:2])
        await all_run.wait()
        writer.close()

    await asyncio.gather(*map(chat, range(STREAMS)))
    return (marks[SERVED_STEPS] - marks[0]) / SERVED_STEPS


def worker_row() -> Row:
    settings = {"max_running_requests": STREAMS, "max_total_tokens": STREAMS * 256, "hicache_ratio": 0}
    with tempfile.TemporaryDirectory() as store, server(store, **settings) as ours:
        processes = ours.call("GET", "/server_info")["processes"]
        (pid,) = (each["pid"] for each in processes if each["role"] == "tokenizer")
        step_s = uvloop.run(_worker_s(ours.url, psutil.Process(pid)))
    detail = f"{step_s / STREAMS * 1e6:.0f} µs an event"
    return Row(f"{STREAMS} streams: ms of the HTTP worker's CPU for each step", step_s * 1e3, detail)


def run() -> list[Row]:
    return [scheduler_row(), worker_row()]


if __name__ == "__main__":
    show(run())
