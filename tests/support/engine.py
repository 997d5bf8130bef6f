"""An engine whose KV is a known function of the prefix, so that every reused byte can be checked."""

import multiprocessing
import os
import signal
import sys
import zlib

import numpy as np
import torch

from kvtier.actors import connect
from kvtier.actors.cli.controller import main
from kvtier.runtime import CacheConfig, KVSpec
from kvtier.runtime.core.state import CoreState
from support.cluster import eventually

SPEC = KVSpec.mha(2, 2, 4, "float32")
PAGE = 4

# A process that imports torch once, and forks the tests' controllers and ranks in milliseconds.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["kvtier.actors.controller.actor", "kvtier.actors.cli.controller"])


def config(folder, **settings):
    store = {"path": str(folder / "store"), "capacity": "64MiB", "prefetch_threshold": 0}
    defaults = {
        "device": "cpu",
        "page_size": PAGE,
        "max_total_tokens": 64,
        "hicache_ratio": 2,
        "hicache_storage_prefetch_policy": "wait_complete",
        "hicache_storage_backend_extra_config": store,
    }
    return CacheConfig(**defaults | settings)


def with_options(folder, options, **settings):
    """`config`, with more options of the store."""
    extra = config(folder).hicache_storage_backend_extra_config | options
    return config(folder, hicache_storage_backend_extra_config=extra, **settings)


def true_kv(spec, tokens, world=""):
    """Bytes by layer and part, shaped [positions, heads, bytes]. `world` stands for weights and images."""
    state, seeds = zlib.crc32(world.encode()), []
    for token in tokens:
        seeds.append(state := zlib.crc32(b"%d," % token, state))
    seeds = np.array(seeds[spec.bigram :], np.uint64)[:, None, None]
    heads = np.arange(spec.first_head, spec.first_head + spec.heads, dtype=np.uint64)[:, None]

    def part_bytes(layer, index, part):
        mixed = (
            seeds * 31 + heads * 1009 + layer * 101 + index * 7 + np.arange(part.token_bytes, dtype=np.uint64)
        )
        return torch.from_numpy((mixed * 2654435761 >> 13).astype(np.uint8))

    layers = range(spec.first_layer, spec.first_layer + spec.layers)
    return [[part_bytes(layer, *item) for item in enumerate(spec.parts)] for layer in layers]


def forward(cache, tokens, cached, pages, world="", layers=None):
    """Checks the KV of the first `cached` positions, and writes the rest."""
    positions = torch.arange(len(tokens) - cache.spec.bigram)
    page, slot = torch.tensor(list(pages))[positions // cache.page_size], positions % cache.page_size
    for views, truths in zip(layers or cache.layers, true_kv(cache.spec, tokens, world), strict=True):
        for view, truth in zip(views, truths, strict=True):
            raw = view.view(torch.uint8)
            assert torch.equal(raw[page[:cached], :, slot[:cached]], truth[:cached]), (
                "a wrong page was served"
            )
            raw[page[cached:], :, slot[cached:]] = truth[cached:]


def tiers_of(lease):
    return tuple(lease.cached_tokens_by_tier.values())


def serve(cache, tokens, world="", **options):
    """One whole request. Returns its tokens from the device, the host and storage."""
    with cache.open(tokens, **options) as lease:
        lease.admit(len(tokens))
        lease.wait()
        forward(cache, tokens, lease.cached_tokens, lease.pages, world)
        lease.commit(tokens)
        return tiers_of(lease)


def forget(cache):
    """Leaves the pages in storage alone."""
    assert cache.drain() == 0
    cache.flush()


def assert_idle(cache):
    def idle():
        stats = cache.stats()
        held = stats["device"]["held"] + stats["host"]["held"]
        return not (held or stats["open_leases"] or stats["pending_jobs"]) and stats

    return eventually(idle, 30)


def hold_pages(endpoint):
    """A client that takes the whole pool and freezes."""
    lease = connect(endpoint).open([1])
    lease.admit(64)
    lease.wait()
    os.kill(os.getpid(), signal.SIGSTOP)


def buggy_controller(argv):
    CoreState.commit = lambda *_: 1 / 0
    sys.exit(main(argv))
