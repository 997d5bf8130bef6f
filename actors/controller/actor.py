"""The controller of one rank of a cluster."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, ExitStack, closing, nullcontext
from functools import partial

import torch.distributed as dist

from kvtier.actors.controller.attached import AttachedController
from kvtier.actors.controller.caches import Caches
from kvtier.actors.controller.holdings import HoldingsReporter
from kvtier.actors.controller.protocol import Hello
from kvtier.actors.controller.server import ControllerServer
from kvtier.actors.wire.link import Link, StorageChanged
from kvtier.actors.wire.rendezvous import join_group
from kvtier.runtime.config import CacheConfig
from kvtier.runtime.controller import Controller
from kvtier.runtime.errors import CacheError, Misuse
from kvtier.runtime.observe.events import Publisher, publishing
from kvtier.runtime.peers.station import Station
from kvtier.runtime.ranks.build import Rank, build_rank
from kvtier.runtime.spec import KVSpec

_ATTACH_S = 10.0


async def serve(
    endpoint: str,
    config: CacheConfig,
    stopping: asyncio.Event,
    listening: Callable[[], None],
    events: Publisher | None,
    needs_store: bool = True,
    model_name: str = "",
    on_made: Callable[[Controller], None] = lambda _: None,
    is_private: bool = False,
    engines_need_store: bool = True,
    socket_group: int | None = None,
    beside: Callable[[Caches], AbstractAsyncContextManager[None]] | None = None,
    make: Callable[[Callable[..., Rank]], Controller] | None = None,
) -> None:
    """Run until `stopping`, then drain. The pools are made when the first client says what they hold.

    Unless `engines_need_store`, one that attaches in the background is not refused while the store is down.
    The users of `socket_group` may attach too. What `beside` makes lasts for as long as clients are served.
    A controller that `is_private` serves one rank of a server, and so only one spec. If `make` is given,
    it makes the one `Controller`, from a `build_rank` that has its arguments.
    """

    def make_controller(hello: Hello, first: Controller | None) -> Controller:
        if hello.spec is None or hello.model_id is None:
            raise Misuse("a controller's first client must give a spec and a model_id")
        if first and is_private:
            raise Misuse("this controller is a server's own, and takes no other spec and no tensors")
        # `events` has its sockets already, and a trace has one writer.
        changes: dict[str, object] = {"kv_events_config": {}} | ({"record_trace": None} if first else {})
        changes["page_size"] = hello.page_size
        build = partial(
            build_rank,
            hello.spec,
            config.model_copy(update=caches.storage | changes),
            model_id=hello.model_id,
            device_tier=not hello.has_tensors,
            group=dist.group.WORLD if dist.is_initialized() else None,
            shared=True,
            needs_store=needs_store
            and (engines_need_store or not (hello.seat and hello.seat.attaches_again)),
            model_name=model_name,
            lends_host=not is_private,
            station=station,
            host_of=first.shard.host if first and first.options.host_tier else None,
        )
        controller = make(build) if make else Controller(build(), first.lock if first else None)
        if events and not first:
            events.follow(controller.listen)
        on_made(controller)
        return controller

    caches = Caches(make_controller, config.page_size)
    with ExitStack() as stack:
        # A server's own controller opens its station with its ranks. All caches of a machine share this one.
        station = (
            stack.enter_context(closing(Station(config))) if config.has_peers and not is_private else None
        )
        server = ControllerServer(endpoint, caches, socket_group)
        try:
            async with beside(caches) if beside else nullcontext():
                listening()
                waits = [asyncio.create_task(event.wait()) for event in (stopping, caches.broken)]
                await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            for wait in waits:
                wait.cancel()
            if not stopping.is_set():
                failures = (each.failure for each in caches.controllers)
                raise CacheError(next(failure.result() for failure in failures if failure.done()))
        finally:
            await server.close()
        for controller in reversed(caches.controllers):  # the first owns the host memory
            await asyncio.to_thread(controller.close)


async def run(link: Link) -> None:
    """Run the controller actor of one rank, until the supervisor stops it."""
    os.environ.update(
        LOCAL_RANK=str(link.local_rank), LOCAL_WORLD_SIZE=str(link.local_ranks * link.settings.dp_size)
    )
    await asyncio.to_thread(join_group, link)
    # A store that cannot be opened ends the launch. After a restart, the cache runs without it until it can.
    first_start = not link.is_restart and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
    config = link.settings.model_copy(update={"record_trace": None})  # the scheduler knows requests better
    name = config.served_model_name or config.model_path
    reporter = HoldingsReporter(link) if link.rank == 0 and config.dp_size > 1 else None

    is_attached = bool(config.shares_host or config.controller) and not config.disable_radix_cache
    if config.controller:  # the device pool need leave no room for a host pool
        config = config.model_copy(update={"hicache_ratio": 0, "hicache_size": 0})
    config = config.model_copy(update={"controller": link.machine_endpoint if is_attached else None})

    def on_made(controller: Controller) -> None:
        if not link.settings.shares_host:  # or else the machine tells of the changes
            controller.on_storage = lambda storage: link.send(StorageChanged(storage.model_dump_json()))
        if reporter:
            reporter.follow(controller)

    sent = link.run_folder / f"events-sent{link.dp_rank}"
    with publishing(config.events if link.rank == 0 else None, sent, link.dp_rank) as events:
        await serve(
            link.controller_endpoint,
            config,
            link.stopping,
            link.ready,
            events,
            first_start,
            name,
            on_made,
            is_private=True,
            make=partial(_attach, link, name) if is_attached else None,
        )


def _attach(link: Link, model_name: str, build: Callable[..., Rank]) -> Controller:
    """Make a rank's controller, and wait a little if the machine's controller is about to take it.

    At their launch, replicas wait for their own until it has its pool and its store.
    """
    settings = link.settings
    rank = build(exclusive=settings.shares_host)
    if settings.shares_host and not link.shared_host_file.exists():
        page_bytes = KVSpec.join(rank.specs).token_bytes * settings.page_size
        draft = link.shared_host_file.with_suffix(f".{os.getpid()}")
        draft.write_text(str(rank.host_share_pages * page_bytes * settings.dp_size))
        draft.replace(link.shared_host_file)
    name = f"kvtier:{settings.port}" + f"/{link.dp_rank}" * (settings.dp_size > 1)
    group = f"{link.run_folder.name}/{link.dp_rank}/{link.incarnation}"
    controller = AttachedController(
        rank, link.machine_endpoint, name=name, model_name=model_name, group=group
    )
    if settings.shares_host and not link.is_restart:
        controller.attacher.wait(None)  # if that never comes, the supervisor ends the launch
    else:
        controller.attacher.wait_for_first_try(_ATTACH_S)
    return controller
