"""The scheduler of one rank: it loads the model and borrows the pool. Rank 0 decides, the others follow."""

from __future__ import annotations

import asyncio
import faulthandler
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from kvtier.actors.controller.client import connect
from kvtier.actors.model.batch import Chunk, Outcome
from kvtier.actors.model.config import ModelConfig
from kvtier.actors.model.placement import Placement, resolve
from kvtier.actors.model.runner import Runner
from kvtier.actors.scheduler.batching import Batcher
from kvtier.actors.scheduler.calls import Calls
from kvtier.actors.scheduler.ledger import Ledger
from kvtier.actors.scheduler.scheduler import Scheduler
from kvtier.actors.scheduler.watchdog import watched
from kvtier.actors.wire.link import Failed, Link, StartError
from kvtier.runtime.api.client import Client
from kvtier.runtime.errors import CacheError

_CONTROLLER_WAIT_S = (
    1800.0  # it listens once all ranks' controllers have met; its death is the supervisor's care
)


def _start(
    link: Link, config: ModelConfig, placement: Placement, context_length: int
) -> tuple[Runner, Client]:
    settings = link.settings
    torch.set_num_threads(link.threads)
    link.join_group()
    runner = Runner(
        link.model_folder,
        config,
        placement,
        page_size=settings.page_size,
        load_format=settings.load_format,
        rank=link.rank,
        tp_size=settings.tp_size,
        pp_size=settings.pp_size,
        progress=link.progress,
    )
    link.progress("allocating the pools")  # only now, so that they are fitted to what the weights leave
    spec = config.kv_spec(placement.kv_dtype).shard(link.rank, settings.tp_size, settings.pp_size)
    try:
        cache = connect(
            link.controller_endpoint, spec, model_id=runner.fingerprint, timeout_s=_CONTROLLER_WAIT_S
        )
    except (CacheError, ValueError) as error:
        raise StartError(str(error)) from None
    longest = min(context_length, cache.capacity_tokens)
    runner.bind(cache.layers, settings.max_running_requests, longest, graphs=not settings.disable_cuda_graph)
    return runner, cache


async def run(link: Link) -> None:
    settings = link.settings
    config = ModelConfig.left_in(link.run_folder)
    gpu = settings.base_gpu_id + link.local_rank
    placement = resolve(config, settings.device, settings.dtype, settings.kv_cache_dtype, gpu)
    context_length = settings.context_length or config.context_length
    try:
        ledger = Ledger(settings.page_size, None if link.rank else settings.record_trace)
    except OSError as error:
        raise StartError(f"cannot write the trace {settings.record_trace}: {error.strerror}") from None
    # The model lives on one thread, so the loop always answers, and torch keeps one team of threads.
    on_model_thread = partial(
        asyncio.get_running_loop().run_in_executor, ThreadPoolExecutor(1, "kvtier-model")
    )
    runner, cache = await on_model_thread(_start, link, config, placement, context_length)
    if link.rank:
        link.ready()
        await on_model_thread(runner.follow)
        await link.stopping.wait()
        return

    async def load_weights(folder: Path) -> str:
        await on_model_thread(runner.update_weights, folder)
        return runner.fingerprint

    def hung() -> None:
        faulthandler.dump_traceback()
        waited = f"{settings.watchdog_timeout:g} s"
        link.send(Failed(f"a forward pass has not returned in {waited}, which is the --watchdog-timeout"))

    def step(chunks: list[Chunk]) -> asyncio.Future[list[Outcome]]:
        """It ends only when every rank's share has, so this one watch serves them all."""
        return watched(on_model_thread(runner.step, chunks), settings.watchdog_timeout, hung)

    batcher = Batcher(
        settings.page_size,
        settings.chunked_prefill_size or (512 if placement.device.type == "cpu" else 8192),
        settings.max_running_requests,
        lpm=settings.schedule_policy == "lpm",
        reuse=not settings.disable_radix_cache,
    )
    scheduler = Scheduler(link, cache, batcher, ledger, step)
    scheduler.answer = Calls(link, cache, scheduler, load_weights).answer
    link.ready(
        context_length=context_length,
        pool_tokens=cache.capacity_tokens,
        device=str(placement.device),
        dtype=str(placement.dtype).removeprefix("torch."),
        kv_cache_dtype=placement.kv_dtype,
        stats=await asyncio.to_thread(cache.stats),
    )
    await scheduler.run()
    ledger.close()
    await asyncio.to_thread(cache.close)
    await on_model_thread(runner.stop)
