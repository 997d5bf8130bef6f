"""Engines that attach to a controller. Their ranks are threads here, and their KV is known."""

import os
import secrets
import signal
from contextlib import ExitStack

import torch

from kvtier.actors.controller import attacher
from kvtier.actors.controller.attacher import Attacher
from kvtier.runtime.pools.pool import Pool
from support.cluster import eventually, prompt
from support.engine import PAGE, SPEC, true_kv

PAGES = 32


class AttachedEngine(ExitStack):
    """A leader without tensors, and a rank for each shard. With `brings_pages` there is no leader."""

    def __init__(self, endpoint, spec=SPEC, tp=1, pp=1, model_id="a", shards=None, **options):
        super().__init__()
        self.shards = shards or [spec.shard(rank, tp, pp) for rank in range(tp * pp)]
        self.pools = [Pool.allocate(shard, PAGE, PAGES) for shard in self.shards]
        self.world = model_id
        options = {"model_id": model_id, "name": "test", "group": secrets.token_hex(8)} | options
        seats = [{"rank": rank, "tensors": pool.model_layers} for rank, pool in enumerate(self.pools)]
        seats += [] if options.get("brings_pages") else [{"rank": None}]
        self.members = [
            self.enter_context(Attacher(endpoint, self.shards, PAGE, **options | seat)) for seat in seats
        ]
        self.leader = self.members[-1]

    @property
    def cache(self):
        cache = self.leader.wait(30)
        assert cache, self.leader.error
        return cache

    def compute(self, tokens, cached, pages, ranks=None):
        """Check each rank's KV of the first `cached` tokens, and write the rest."""
        positions = torch.arange(len(tokens))
        page, slot = torch.tensor(pages)[positions // PAGE], positions % PAGE
        for pool in self.pools if ranks is None else [self.pools[rank] for rank in ranks]:
            for views, truths in zip(pool.layers, true_kv(pool.spec, tokens, self.world), strict=True):
                for view, truth in zip(views, truths, strict=True):
                    raw = view.view(torch.uint8)
                    assert torch.equal(raw[page[:cached], :, slot[:cached]], truth[:cached]), "a wrong page"
                    raw[page[cached:], :, slot[cached:]] = truth[cached:]

    def serve(self, tokens):
        """One whole request. Returns its tokens from the host and from storage."""
        pages = list(range(PAGES))[::-1]
        for pool in self.pools:
            pool.data.zero_()
        with self.cache.open(tokens) as lease:
            lease.admit()
            lease.wait()
            cached = lease.cached_tokens
            assert lease.load_into(pages[: cached // PAGE]).wait() == cached
            self.compute(tokens, cached, pages)
            lease.save_from(pages).wait()
            return lease.cached_tokens_by_tier["host"], lease.cached_tokens_by_tier["storage"]


def admitted(cache, tokens, **options):
    lease = cache.open(tokens, **options)
    lease.admit()
    lease.wait()
    return lease


def freeze_while_holding(endpoint):
    attacher.ENGINE_PATIENCE_S = 1.0
    engine = AttachedEngine(endpoint)
    engine.serve(prompt(33))
    lease = admitted(engine.cache, prompt(33))
    os.kill(os.getpid(), signal.SIGSTOP)
    eventually(lambda: lease._source.unusable)
    assert engine.serve(prompt(33)) == (32, 0)
