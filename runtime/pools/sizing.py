"""Chooses how many pages the device pool and the host pool get."""

from __future__ import annotations

import logging
from typing import NamedTuple

import torch

from kvtier.backends.sizes import format_size
from kvtier.runtime.config import CacheConfig
from kvtier.runtime.pools import host as memory

log = logging.getLogger(__name__)

_CPU_BYTES = 4 << 30  # the most that both pools take by default on a CPU, over all local ranks
_CPU_TOKENS = 1 << 18  # the largest default pool on a CPU; more would only slow a tiny model's start
_STAGING_BYTES = 128 << 20
_MACHINE_BYTES = 64 << 30  # the most by default, since each engine maps and pins all of it


class Sizes(NamedTuple):
    device_pages: int
    host_pages: int


def is_staging(config: CacheConfig) -> bool:
    """Whether there is no host tier, so that the host pool is only a buffer to and from storage."""
    return not config.hicache_ratio and not config.hicache_size


def staging_pages(page_bytes: int, device_pages: int) -> int:
    return max(8, min(_STAGING_BYTES // page_bytes, device_pages))


def machine_bytes(config: CacheConfig) -> int:
    """Return the host memory of a machine's controller, or 0 if the first model's tokens decide it."""
    available = memory.available_bytes()
    if config.hicache_size > available and not config.disable_radix_cache:
        size, left = format_size(config.hicache_size), format_size(available)
        raise ValueError(f"hicache_size is {size}, but {left} of memory is available")
    if config.hicache_size or config.max_total_tokens or config.hicache_ratio != CacheConfig().hicache_ratio:
        return config.hicache_size
    return min(available // 4, _MACHINE_BYTES)


def fit(
    config: CacheConfig,
    page_bytes: int,
    device: torch.device,
    adopted_pages: int | None,
    device_tier: bool,
    local_ranks: int,
    least_pages: int = 1,
) -> Sizes:
    """Return this rank's pool sizes, or raise if they do not fit its share of the machine's memory.

    A device pool on a CPU whose size is not given has at least `least_pages`. With a `controller`, the host
    pages are only what this rank would ask of it.
    """
    available = memory.available_bytes() // local_ranks
    on_cpu = device.type == "cpu"
    if config.max_total_tokens is not None:
        pages = config.max_total_tokens // config.page_size
        if not pages:
            raise ValueError(f"max_total_tokens {config.max_total_tokens} is less than one page")
        pages = min(pages, adopted_pages or pages)
    elif adopted_pages is not None:
        pages = adopted_pages
    elif on_cpu or not device_tier:
        budget = min(available // 4, _CPU_BYTES // local_ranks)
        share = max(budget // 4, budget - config.hicache_size)
        share = share if config.hicache_size else int(budget / (1 + config.hicache_ratio))
        pages = max(1, least_pages, min(share // page_bytes, _CPU_TOKENS // config.page_size))
    elif device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        pages = int(free - total * (1 - config.mem_fraction_static)) // page_bytes
        if pages < 1:
            raise MemoryError(
                f"mem_fraction_static leaves no room for KV: {device} has {format_size(free)} free"
            )
    else:
        raise ValueError(f"set max_total_tokens: a pool on {device} cannot be fitted")

    if config.disable_radix_cache:
        host_pages = 0
    elif is_staging(config):
        if not device_tier:
            raise ValueError(
                "a cache without a device tier needs a host tier; set hicache_ratio or hicache_size"
            )
        host_pages = staging_pages(page_bytes, pages)
    elif config.hicache_size:
        if not (host_pages := config.hicache_size // page_bytes):
            raise ValueError(f"hicache_size is less than one page of {format_size(page_bytes)}")
    else:
        host_pages = max(1, int(pages * config.hicache_ratio))
        by_default = config.max_total_tokens is None and config.hicache_ratio == CacheConfig().hicache_ratio
        if by_default and host_pages * page_bytes > available // 2:
            host_pages = max(1, available // 2 // page_bytes)
            size = format_size(host_pages * page_bytes)
            log.warning("the host pool is cut to %s, half of the memory", size)

    own_pages = staging_pages(page_bytes, pages) if config.controller else host_pages
    needed = (own_pages + (pages if on_cpu and device_tier and adopted_pages is None else 0)) * page_bytes
    if needed > available:
        raise MemoryError(
            f"the pools need {format_size(needed)} of memory, but {format_size(available)} is available; "
            "lower max_total_tokens, hicache_ratio or hicache_size"
        )
    return Sizes(pages if device_tier else 0, host_pages)
