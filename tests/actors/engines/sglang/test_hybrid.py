# ruff: noqa: E402
"""SGLang's pools of windows and of recurrent state, in its server and by its calls."""

import pytest
import torch

from support.peers import need

need("sglang")

from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransfer

from support.architectures import saved
from support.cluster import prompt
from support.engines.sglang import SGLang
from support.engines.sglang_pools import attach, host_pool, keys, rows


@pytest.mark.timeout(900)
def test_gemma_3_hits_storage_below_and_beyond_its_window(tmp_path):
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]}
    model, ids = saved(tmp_path / "model", "gemma3_text", sliding_window=100, **layers), prompt(330)
    with SGLang(model, tmp_path) as engine:
        assert engine.tiers(ids[:70]) == (0, 0, 0)
        engine.flush()
        assert engine.tiers(ids) == (0, 0, 64)
        engine.flush()
    with SGLang(model, tmp_path) as engine:
        assert engine.tiers(prompt(90, 2)) == (0, 0, 0)
        assert engine.tiers(ids + prompt(9, 1)) == (0, 0, 320)
        engine.flush()


def rank(folder, tp_rank):
    """One of two that hold the same KV. A pool of MHA stands in for that of the states."""
    backend = attach(folder, host_pool("mla"), tp=(tp_rank, 2), model_id="m")
    backend.register_mem_host_pool_v2(states := host_pool(heads=5), PoolName.MAMBA)
    return backend, states


def entries(chain, pages):
    return [PoolTransfer(PoolName.MAMBA, rows(pages), keys=[chain[page] for page in pages])]


def restorable(backend, chain, trailing):
    asked = PoolTransfer(PoolName.MAMBA, keys=[""] * trailing, hit_policy=PoolHitPolicy.TRAILING_PAGES)
    found = backend.batch_exists_v2(chain, [asked])
    assert found.kv_hit_pages == max(found.restorable_prefix_pages, default=0)
    return found.restorable_prefix_pages


def test_a_state_of_nan_is_not_written_and_one_that_a_release_stored_is_a_miss(tmp_path, monkeypatch):
    (backend, states), chain = rank(tmp_path, 0), keys(1)
    states.kv_buffer.fill_(torch.nan)
    assert backend.batch_set_v2(entries(chain, [0])) == {"mamba": [False]}
    monkeypatch.setattr(backend._state_pools[PoolName.MAMBA], "_is_finite", lambda page: True)
    assert backend.batch_set_v2(entries(chain, [0])) == {"mamba": [True]}
    assert backend.batch_get_v2(entries(chain, [0])) == {"mamba": [False]}
    backend.close()


def test_each_rank_lists_and_reads_its_own_states(tmp_path):
    chain, ranks = keys(8), [rank(tmp_path, 0), rank(tmp_path, 1)]
    assert all(ranks[0][0].batch_set_v1(chain[:7], rows(range(7))))
    for (backend, _), pages in zip(ranks, ([0, 3, 4, 7], [4, 6]), strict=True):
        assert backend.batch_set_v2(entries(chain, pages)) == {"mamba": [True] * len(pages)}
    assert [restorable(backend, chain, 1) for backend, _ in ranks] == [[1, 4, 5], [5, 7]]
    assert [restorable(backend, chain, 2) for backend, _ in ranks] == [[1, 5], []]
    for tp_rank, (writer, written) in enumerate(ranks):
        reader, states = rank(tmp_path, tp_rank)
        before = states.get_data_page(int(rows([5])[0])).clone()
        assert reader.batch_get_v2(entries(chain, [4, 5])) == {"mamba": [True, False]}
        assert torch.equal(*(pool.get_data_page(int(rows([4])[0])) for pool in (states, written)))
        assert torch.equal(states.get_data_page(int(rows([5])[0])), before)
        reader.close()
        writer.close()
