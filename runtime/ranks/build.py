"""Makes one rank's pools and opens its store. Each stage runs on every rank, and fails on all or on none."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import astuple, replace
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from kvtier.backends.base import BackendError
from kvtier.backends.sizes import format_size
from kvtier.runtime.config import CacheConfig
from kvtier.runtime.core.options import STAGING_READ_FRACTION, CoreOptions
from kvtier.runtime.errors import CacheError
from kvtier.runtime.keys import ModelIdentity, digest
from kvtier.runtime.pools import devices, sizing
from kvtier.runtime.pools.host import usable_cores
from kvtier.runtime.pools.pool import Pool
from kvtier.runtime.ranks.group import Group
from kvtier.runtime.ranks.shard import Shard
from kvtier.runtime.spec import KVSpec

if TYPE_CHECKING:
    from kvtier.runtime.peers.station import Station

log = logging.getLogger(__name__)

T = TypeVar("T")

_MOST_LENT_PAGES = 1 << 22  # a tiny model uses only a part of a machine's memory, to keep its lists short


class Rank(NamedTuple):
    """What a controller works with on one rank."""

    spec: KVSpec
    config: CacheConfig
    model: ModelIdentity
    options: CoreOptions
    shard: Shard
    group: Group | None
    """None if the cache has only this rank."""
    specs: Sequence[KVSpec] = ()
    """Those of all ranks."""
    host_share_pages: int = 0
    """With a machine's controller, the size that the settings give for a host pool."""


def build_rank(
    spec: KVSpec,
    config: CacheConfig,
    *,
    model_id: str,
    model_name: str = "",
    tensors: Sequence[Sequence[torch.Tensor]] | None = None,
    device_tier: bool = True,
    group: dist.ProcessGroup | None = None,
    shared: bool = False,
    needs_store: bool = True,
    lends_host: bool = False,
    host_of: Pool | None = None,
    exclusive: bool = False,
    station: Station | None = None,
) -> Rank:
    """Make this rank's pools and open its store. The arguments up to `group` are those of `Cache`.

    Other processes can map a `shared` device pool, and the host pool if it `lends_host`. Unless it
    `needs_store`, the cache starts without a store that cannot be opened, and keeps trying. With `host_of`,
    its host pool lies in that pool's memory. With `config.controller` it is only a staging buffer, and no
    store is opened. `exclusive` is as in `CoreOptions`. If it has peers and no `station`, it opens its own.
    """
    size, others = config.page_size, Group(group) if group is not None and group.size() > 1 else None
    model = ModelIdentity(model_id, spec.parts if spec.is_plain else (), size, spec.bigram)
    rank, ranks = local_rank, local_ranks = (others.rank, others.size) if others else (0, 1)
    if others:
        local_rank = int(os.environ.get("LOCAL_RANK", rank))
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))

    def plan() -> tuple[Pool | None, torch.device, sizing.Sizes]:
        adopted = None if tensors is None else Pool.adopt(spec, size, tensors)
        device = adopted.device if adopted else devices.choose(config, local_rank, in_engine=not shared)
        pages, least = adopted.pages if adopted else None, 4 * max(checkpoint_pages, default=0)
        page_bytes = spec.token_bytes * size
        own = config.model_copy(update={"hicache_size": page_bytes}) if host_of else config
        sizes = sizing.fit(own, page_bytes, device, pages, device_tier, local_ranks, least)
        if host_of:
            if not (host_pages := host_of.size_bytes // page_bytes):
                raise ValueError(f"the host memory is less than one page of {format_size(page_bytes)}")
            sizes = sizes._replace(host_pages=host_pages)
        return adopted, device, sizes

    def allocate() -> Shard:
        pool, host = adopted, None
        if pool is None and sizes.device_pages:
            # One more page, which no lease gets: a batch's padding can point at it.
            pool = Pool.allocate(spec, size, sizes.device_pages + 1, device, shared=shared)
            undo.callback(pool.close)
        if host_of:
            host = host_of.viewed_as(spec, size)
        elif sizes.host_pages:
            lend, numa = lends_host or (shared and pool is None), not config.disable_hicache_numa_detect
            host = Pool.allocate(spec, size, sizes.host_pages, shared=lend, near=device, bind_numa=numa)
            undo.callback(host.close)
        threads = max(1, min(8, usable_cores() // local_ranks))
        shard = Shard(pool, host, config.hicache_io_backend, rank, ranks, threads, model_name)
        undo.callback(shard.close)
        return shard

    def open_peers() -> tuple[str, int, str]:
        from kvtier.runtime.peers.level import PeerLevel  # only now, as it loads ZeroMQ
        from kvtier.runtime.peers.station import Station

        assert shard.host is not None
        shard.peers = PeerLevel(station or Station(config, rank), not station, shard.host, specs, rank)
        return shard.peers.address()

    def open_store() -> None:
        try:
            shard.prepare(config)
        except BackendError as error:
            raise CacheError(str(error)) from None

    with ExitStack() as undo:
        specs = [spec]
        if others:
            undo.callback(others.close)
            peering = bool(config.peers), bool(config.peer_endpoint)
            specs = others.gather_specs(spec, repr((model, device_tier, spec.paged, *peering)))
        if not spec.is_plain:
            texts = (json.dumps(astuple(each)[:-1]) for each in spec.ranks or specs)  # but for `ranks`
            model = replace(model, shards=digest(*(text.encode() for text in texts)).hex())
        checkpoint_pages = _checkpoint_pages(specs, size)
        adopted, device, sizes = _on_all_ranks(others, plan)
        if others:
            sizes = sizing.Sizes(*others.agree(list(sizes), ""))
        share = sizes.host_pages
        if config.controller:
            staging = sizing.staging_pages(max(each.token_bytes for each in specs) * size, sizes.device_pages)
            sizes = sizes._replace(host_pages=staging)
            # To the core, the machine's controller is a store that is always attached, and has an index.
            config = config.model_copy(update={"hicache_storage_backend": "file"})
        has_store = sizes.host_pages > 0 and config.hicache_storage_backend != "none"
        has_peers = config.has_peers and not config.controller
        options = CoreOptions(
            size,
            sizes.device_pages,
            min(sizes.host_pages, _MOST_LENT_PAGES) if lends_host else sizes.host_pages,
            staging=sizing.is_staging(config) or bool(config.controller),
            reuse=not config.disable_radix_cache,
            eviction_policy=config.radix_eviction_policy,
            load_back_threshold=config.hicache_load_back_threshold,
            prefetch_fraction=STAGING_READ_FRACTION
            if config.controller
            else config.hicache_prefetch_fraction,
            pin_fraction=config.pin_fraction,
            tracing=bool(config.record_trace),
            checkpoint_pages=checkpoint_pages,
            paged=spec.paged,
            storage=has_store,
            machine=bool(config.controller),
            exclusive=exclusive,
            peers=has_peers and bool(config.peers),
            lends=has_peers and bool(config.peer_endpoint),
        )
        shard = _on_all_ranks(others, allocate)
        if has_peers:
            address = _on_all_ranks(others, open_peers)
            assert shard.peers is not None
            shard.peers.meet(others.gather_json(address) if others else [address])
        try:
            _on_all_ranks(others, open_store if has_store and not config.controller else lambda: None)
            shard.swap()
        except CacheError as error:
            if needs_store:
                raise
            log.warning("going on without the store, until it can be opened: %s", error)
            shard.discard()
        undo.pop_all()
    options.tune(config)
    return Rank(spec, config, model, options, shard, others, specs, share)


def _checkpoint_pages(specs: list[KVSpec], size: int) -> tuple[int, ...]:
    """Return the most pages of any rank's checkpoint, at each page boundary until the windows fill."""
    if not any(spec.states for spec in specs):
        return ()
    positions = range(size, max(1, *(spec.window for spec in specs)) + size, size)
    distinct = {replace(spec, first_layer=0, first_head=0, replica=0) for spec in specs}
    return tuple(max(spec.checkpoint_pages(position, size) for spec in distinct) for position in positions)


def _on_all_ranks(group: Group | None, stage: Callable[[], T]) -> T:
    """Run a stage on this rank, and raise on every rank if it failed on any."""
    if group is None:
        return stage()
    try:
        result = stage()
    except Exception as error:
        group.agree([], str(error) or repr(error))
        raise
    group.agree([], "")
    return result
