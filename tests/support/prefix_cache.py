"""The transformers plug-in, checked against the bare model."""

import torch

from kvtier.actors.engines.transformers import PrefixCache
from kvtier.actors.engines.transformers.model import examine
from support.cluster import prompt

PAGE = 16
GREEDY = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def cache_of(model, folder, **settings):
    store = {"path": folder, "capacity": "256MiB", "prefetch_threshold": 0}
    defaults = {"page_size": PAGE, "hicache_storage_backend_extra_config": store}
    return PrefixCache(model, hicache_storage_prefetch_policy="wait_complete", **defaults | settings)


def pool_tokens(model):
    """Enough for a few prompts and their checkpoints."""
    spec = examine(model).layout.spec
    return 1024 + 32 * PAGE * spec.checkpoint_pages(spec.window, PAGE)


def check(cache, ids, memory=0, storage=0, cache_salt="", **options):
    """The output is that of the bare model, these tiers served it, and nothing is held."""
    ids = torch.atleast_2d(torch.as_tensor(ids))
    torch.manual_seed(0)
    output = cache.generate(ids, cache_salt=cache_salt, **GREEDY | options)
    torch.manual_seed(0)
    expected = type(cache._model).generate(cache._model, ids, **GREEDY | options)
    assert output.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(output.logits, expected.logits, atol=2e-3, rtol=1e-3)
    assert cache.cached_tokens == {"memory": memory, "storage": storage}
    if cache._version:  # a model that has never been cacheable has no pool
        client = cache._cache.attacher.client if cache._config.controller else cache._cache
        if client:
            assert client.drain() == 0
            stats = client.stats()
            assert stats["open_leases"] == stats["device"]["held"] == stats["host"]["held"] == 0
    return output.sequences[0].tolist()


def check_a_chat(model, folder):
    """Turns from memory and from storage, with hits below and above a window of 24, and a padded batch."""
    size = {"max_total_tokens": pool_tokens(model)}
    with cache_of(model, folder, **size) as cache:
        turn = check(cache, prompt(19))
        turn = check(cache, turn + prompt(22, seed=1), memory=16, max_new_tokens=6)
        turn = check(cache, turn + prompt(20, seed=2), memory=48)
    with cache_of(model, folder, **size) as cache:
        check(cache, turn + prompt(3, seed=3), storage=64)
        if cache._version.findings.takes_padding:
            ids = torch.tensor([turn, [0] * 35 + prompt(len(turn) - 35, seed=4)])
            mask = (torch.arange(len(turn)) >= torch.tensor([[0], [35]])).long()
            check(cache, ids, memory=64, attention_mask=mask)
            check(cache, ids, memory=64 + 32, attention_mask=mask)
        return cache._cache.spec
