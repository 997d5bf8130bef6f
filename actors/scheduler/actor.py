"""The scheduler of one rank: it loads the model and borrows the pool. Rank 0 decides, the others follow."""

from __future__ import annotations

import asyncio
import faulthandler
import logging
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from kvtier.actors.controller.client import connect
from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.model.batch import Chunk, Outcome
from kvtier.actors.model.cores import ThreadTuner
from kvtier.actors.model.facts import ModelFacts
from kvtier.actors.model.interface import ModelOptions
from kvtier.actors.model.placement import Placement, resolve
from kvtier.actors.model.runner import Runner
from kvtier.actors.scheduler.adapters import AdapterRegistry
from kvtier.actors.scheduler.batching import Batcher
from kvtier.actors.scheduler.calls import SchedulerCalls
from kvtier.actors.scheduler.journal import Journal
from kvtier.actors.scheduler.request_stats import RequestStats
from kvtier.actors.scheduler.scheduler import Scheduler
from kvtier.actors.scheduler.watchdog import watched
from kvtier.actors.wire.link import Failed, Link, StartError
from kvtier.actors.wire.rendezvous import join_group
from kvtier.runtime.api.client import Client
from kvtier.runtime.errors import CacheError
from kvtier.runtime.operations import SetModelId, Stats
from kvtier.runtime.pools.host import keep_freed_memory

if TYPE_CHECKING:
    from kvtier.actors.model.transformers.vision import Vision

log = logging.getLogger(__name__)

_CONTROLLER_WAIT_S = 1800.0
"""The controller listens only once all ranks' controllers have met. If it dies, the supervisor acts."""


def _start(link: Link, facts: ModelFacts, placement: Placement, context_length: int) -> tuple[Runner, Client]:
    """Load this rank's share of the model, and borrow the device pool from its controller."""
    settings = link.settings
    torch.set_num_threads(link.threads)
    join_group(link)
    options = ModelOptions(
        settings.page_size,
        settings.max_running_requests,
        settings.load_format,
        embeds=settings.is_embedding,
        graphs=not settings.disable_cuda_graph,
        trust_remote_code=settings.trust_remote_code,
    )
    runner = Runner(
        link.weights_folder,
        facts,
        placement,
        options,
        rank=link.rank,
        tp_size=settings.tp_size,
        pp_size=settings.pp_size,
        progress=link.progress,
    )
    link.progress("allocating the pools")  # only now, so that they are fitted to what the weights leave
    try:
        cache = connect(
            link.controller_endpoint,
            runner.model.spec,
            model_id=runner.fingerprint,
            timeout_s=_CONTROLLER_WAIT_S,
        )
    except (CacheError, ValueError) as error:
        raise StartError(str(error)) from None
    runner.bind(cache.layers, min(context_length, cache.capacity_tokens), cache)
    return runner, cache


def _load_vision(link: Link, facts: ModelFacts, runner: Runner) -> Vision | str:
    """Return the model's image processor and encoder, or else the reason that clients are given."""
    settings = link.settings
    if facts.image_token_id is None:
        return "this model takes only text"
    from kvtier.actors.model.transformers.vision import Vision

    try:
        if settings.tp_size > 1:
            raise ValueError("they are not served with --tp-size")
        return Vision(runner.model, link.model_folder, facts.image_token_id, settings.trust_remote_code)  # type: ignore[arg-type]
    except Exception as error:  # A model or its processor may raise anything.
        log.warning("serving text, but no images: %s", error)
        return "the server's log says why" if settings.tenants_config else str(error)


async def run(link: Link) -> None:
    settings = link.settings
    facts = ModelFacts.left_in(link.run_folder)
    gpu = settings.base_gpu_id + link.local_rank
    placement = resolve(facts, settings.device, settings.dtype, settings.kv_cache_dtype, gpu)
    context_length = settings.context_length or facts.context_length
    try:
        stats = RequestStats(
            settings.page_size, None if link.rank or settings.dp_size > 1 else settings.record_trace
        )
    except OSError as error:
        raise StartError(f"cannot write the trace {settings.record_trace}: {error.strerror}") from None
    # The model lives on one thread, so the loop always answers, and torch keeps one team of threads.
    on_model_thread = partial(
        asyncio.get_running_loop().run_in_executor, ThreadPoolExecutor(1, "kvtier-model")
    )
    cores = None
    may_adapt = sys.platform == "linux" and os.environ.get("OMP_DYNAMIC", "").lower() != "false"
    if placement.device.type == "cpu" and link.threads > 1 and may_adapt:
        ranks = link.local_ranks * settings.dp_size
        cores = ThreadTuner(link.threads, ranks, lambda: (each.pid for each in link.cluster.processes))
        cores.watch()
    runner, cache = await on_model_thread(_start, link, facts, placement, context_length)
    if placement.device.type == "cpu":
        keep_freed_memory()  # only now, so that what loading needed has gone back
    if cores:
        runner.around_step, runner.before_layer = cores.step, cores.check
    if link.rank:
        link.ready()
        await on_model_thread(runner.follow)
        await link.stopping.wait()
        return

    def hung() -> None:
        faulthandler.dump_traceback()
        waited = f"{settings.watchdog_timeout:g} s"
        link.send(Failed(f"a forward pass has not returned in {waited}, which is the --watchdog-timeout"))

    def step(chunks: list[Chunk]) -> asyncio.Future[list[Outcome]]:
        """Begin a step. It ends only when every rank's share has, so one watchdog serves all ranks."""
        return watched(
            on_model_thread(runner.step, chunks),
            settings.watchdog_timeout,
            hung,
            lambda: runner.profiler.is_writing,
        )

    batcher = Batcher(
        settings.page_size,
        settings.chunked_prefill_size or (512 if placement.device.type == "cpu" else 8192),
        runner.model.slots,
        lpm=settings.schedule_policy == "lpm",
        reuse=not settings.disable_radix_cache,
        max_adapters=settings.max_loras_per_batch,
        warming_tokens=64 if placement.device.type == "cpu" else 1024,
    )
    journal, tenants, images = Journal(link), TenantRegistry(), None
    if update := journal.changes.weights:
        await on_model_thread(runner.update_weights, Path(update.folder))
        await cache.submit(SetModelId(model_id=runner.fingerprint))
    if not isinstance(vision := await on_model_thread(_load_vision, link, facts, runner), str):
        from kvtier.actors.inputs.images import EncoderCache

        size = settings.encoder_cache_size
        images = EncoderCache(vision, cache, tenants, size, on_model_thread, batcher.is_stepping_others)
    adapters = AdapterRegistry(link, runner, journal, on_model_thread)
    await adapters.start()
    calls = SchedulerCalls(link, cache, runner, on_model_thread, adapters, images, journal)
    scheduler = Scheduler(link, cache, batcher, stats, step, tenants, adapters, images, calls.answer)
    link.ready(
        **({"no_images": vision} if isinstance(vision, str) else {"image_marker": vision.marker}),
        model_impl="native" if facts.native else "transformers",
        context_length=context_length,
        pool_tokens=cache.capacity_tokens,
        page_size=cache.page_size,
        reuses=not settings.disable_radix_cache,
        has_checkpoints=bool(cache.spec.states),
        device=str(placement.device),
        dtype=str(placement.dtype).removeprefix("torch."),
        kv_cache_dtype=placement.kv_dtype,
        storage=(await cache.submit(Stats(tenant="")))["storage"],
    )
    if update:
        link.send(update)  # only now, since the supervisor ends a scheduler that is starting on old weights
    await scheduler.run()
    stats.close()
    await asyncio.to_thread(cache.close)
    await on_model_thread(runner.stop)
