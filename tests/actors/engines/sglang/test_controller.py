# ruff: noqa: E402
"""SGLang with its machine's controller. Every output of a server is compared with transformers."""

import contextlib
import itertools
import shutil
import threading
from array import array
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.peers import need

need("sglang")

from sglang.srt.mem_cache.hicache_storage import HiCacheStorageExtraInfo, PoolName, PoolTransfer

from kvtier.actors.engines.sglang import client
from kvtier.actors.engines.sglang.prompts import Prompts
from support.architectures import saved
from support.cluster import Cluster, eventually, prompt, tiers
from support.engines import sglang_pools
from support.engines.sglang import TWO_RANKS, SGLang, adapter
from support.engines.sglang_pools import PAGE, PAGES, host_pool, keys, rows
from support.machine_controller import MachineController
from support.models import tiny_model

MISS, FOUND = (0, 0, 0), (0, 0, 448)  # Of 500 tokens. SGLang counts all that a backend gives as storage's.


def hints(action, **payload):
    given = {"action_id": "a", "action_type": action, "action_version": "1.0", "payload": payload}
    return {"protocol_version": "0.1", "message_id": "m", "actions": [given]}


def tokens_in(controller):
    """Of the KV, whose pages are larger than those of states."""
    return sum(each["host"]["cached"] for each in controller.stats()["caches"] if each["page_size"] > 1)


def wait_until_attached(engine, times, ranks):
    eventually(lambda: engine.log.count("kvtier: attached to the controller") >= times * ranks)


def misses_then_hits(engine, ids, **options):
    for expected in MISS, FOUND:
        assert engine.tiers(ids, **options) == expected
        engine.flush()


@pytest.mark.timeout(900)
def test_either_side_may_end_and_any_engine_finds_the_pages(tmp_path):
    model, (lora, merged) = tiny_model(tmp_path / "model"), adapter(tmp_path, seed=0)
    prompts = (prompt(500, seed) for seed in itertools.count())
    ids = next(prompts)
    asks = [{}, {"cache_salt": "s"}, {"extra_key": "s"}, {"model": merged, "lora_path": "style"}]
    with MachineController() as controller:
        given = {"env": TWO_RANKS, "controller": controller.endpoint}
        with SGLang(model, tmp_path, "--tp-size", 2, *lora, **given) as engine:
            assert engine.tiers(ids) == MISS, "it computes before any controller has started"
            controller.start()
            wait_until_attached(engine, 1, 2)
            # SGLang has these pages in its own memory, and must be made to write them again.
            eventually(lambda: engine.generate(ids) and tokens_in(controller) == 448)
            engine.flush()
            assert engine.tiers(ids) == FOUND

            with controller.frozen():
                assert engine.tiers(next(prompts)) == MISS
                engine.flush()
            wait_until_attached(engine, 2, 2)
            assert engine.tiers(ids) == FOUND
            engine.flush()
            controller.kill()
            assert engine.tiers(ids) == MISS
            engine.flush()
            controller.start()
            wait_until_attached(engine, 3, 2)
            for ask in asks:
                misses_then_hits(engine, ids, **ask)

            engine.generate(next(prompts), 20, kv_hints=hints("cpu.retain", lease_id="chat"))
            eventually(lambda: controller.stats()["pinned_tokens"] == 512)
            engine.generate([1, 2], kv_hints=hints("cpu.release", lease_id="chat"))
            eventually(lambda: controller.stats()["pinned_tokens"] == 0)
        assert not engine.store.exists()
        with SGLang(model, tmp_path, "--pp-size", 2, *lora, **given) as engine:
            used = tokens_in(controller)
            assert [engine.tiers(ids, **ask) for ask in asks] == [FOUND] * len(asks)
            engine.flush()
            assert tokens_in(controller) == used
            misses_then_hits(engine, ours := next(prompts))
            with Cluster(tmp_path, page_size=64, controller=controller.endpoint) as cluster:
                eventually(lambda: cluster.stats()["controller"]["attached"])
                reply = cluster.generate(ours, 6)
                assert tiers(reply) == (0, 448, 0) and reply["output_ids"] == engine.last["output_ids"]
                assert tiers(cluster.generate(ids, 6, cache_salt="s")) == (0, 448, 0)
                cluster.generate(theirs := next(prompts))
                cluster.drain()
            assert engine.tiers(theirs) == FOUND
            controller.assert_idle()


@pytest.mark.timeout(900)
def test_a_hybrid_with_only_a_buffer_of_its_own(tmp_path):
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]}
    model = saved(tmp_path / "model", "gemma3_text", sliding_window=100, **layers)
    ids, flags = prompt(500), ["--hicache-host-memory-mode", "buffer_only"]
    with MachineController() as controller:
        controller.start()
        with SGLang(model, tmp_path, *flags, env={"KVTIER_CONTROLLER": controller.endpoint}) as engine:
            misses_then_hits(engine, ids)
            assert engine.tiers(ids) == FOUND
            controller.kill()
            controller.start()
            wait_until_attached(engine, 2, 2)  # once for the KV, and once for the windows
            eventually(lambda: engine.generate(ids) and tokens_in(controller) == 448)
            engine.flush()
            assert engine.tiers(ids) == FOUND
            engine.flush()
            engine.call("/hicache/storage-backend/clear", method="POST")
            misses_then_hits(engine, ids)
            weights = load_file(model / "model.safetensors")
            shutil.copytree(model, tuned := tmp_path / "tuned")
            save_file({name: each * 1.5 for name, each in weights.items()}, tuned / "model.safetensors")
            engine.update(tuned)
            misses_then_hits(engine, ids, model=tuned)
            assert engine.metric("kvtier_controller_attached") == 1
            controller.assert_idle()


# What a server on a CPU cannot show.


@pytest.fixture(scope="module")
def controller():
    with MachineController() as controller:
        yield controller.start()


@pytest.fixture
def attach(controller, tmp_path):
    def make(pool=None, **changes):
        given = {"model_id": tmp_path.name, "controller": controller.endpoint} | changes
        stack.callback((backend := sglang_pools.attach(tmp_path, pool, **given)).close)
        eventually(lambda: backend.controller.is_attached)
        return backend

    with contextlib.ExitStack() as stack:
        yield make


def content(backend):
    return [backend.mem_pool_host.get_data_page(page * PAGE).tolist() for page in range(PAGES)]


@pytest.mark.parametrize("kind", ["mha", "mla"])
def test_pages_of_unknown_tokens_and_layout_come_back_bit_for_bit(attach, kind, monkeypatch):
    monkeypatch.setattr(client, "STORAGE_BATCH_SIZE", 2)  # so that a call takes several turns of the buffer
    writer, reader = (attach(host_pool(kind)) for _ in range(2))
    chain, sources, targets, expected = keys(6), [7, 0, 3, 4, 11], [2, 9, 1, 10, 5], content(reader)
    later = HiCacheStorageExtraInfo(prefix_keys=chain[:2])
    assert all(writer.batch_set_v1(chain[:2], rows(sources[:2])))
    assert all(writer.batch_set_v1(chain[2:5], rows(sources[2:]), later))
    assert (reader.batch_exists(chain), reader.batch_exists(chain[2:], later)) == (5, 3)
    assert reader.batch_get_v1(chain, rows([*targets, 6])) == [True] * 5 + [False]
    for source, target in zip(sources, targets, strict=True):
        expected[target] = content(writer)[source]
    assert content(reader) == expected
    assert attach(host_pool(kind), model_id="other").batch_exists(chain) == 0
    assert attach(host_pool(kind), tp=(1, 2)).batch_exists(chain) == 5 * (kind == "mla")


def test_a_save_ends_before_a_page_that_is_not_finite(attach):
    backend = attach()
    backend.mem_pool_host.kv_buffer[1, 2 * PAGE + 5, -1, 0, 2] = torch.nan
    backend.batch_set_v1(keys(4), rows(range(4)))
    assert backend.batch_exists(keys(4)) == 2


def test_a_retain_follows_the_writes_until_its_own_salt_releases_it(attach):
    def hint(action, salt=None):
        given = {"session_id": "chat", "extra_key": None, "cache_salt": salt}
        backend.controller.hint(SimpleNamespace(kv_hints=hints(action), **given), tokens)

    def is_pinned(pages):
        backend.controller._later((done := threading.Event()).set)
        return (
            done.wait(30) and backend.controller._kv.attacher.client.stats()["pinned_tokens"] == pages * PAGE
        )

    backend, tokens = attach(), array("q", prompt(4 * PAGE + 3))
    chain = Prompts(PAGE, 4, b"").learn([tokens], None, None)
    backend.learn([tokens], None, None)
    backend.batch_set_v1(chain[:2], rows([0, 1]))
    hint("cpu.retain")
    assert is_pinned(2)
    backend.batch_set_v1(chain[2:3], rows([2]))
    hint("cpu.retain")
    backend.batch_set_v1(chain[3:], rows([3]))
    hint("cpu.release", "other")
    assert is_pinned(4)
    hint("cpu.retain")
    hint("cpu.release")
    backend.batch_set_v1(chain[3:], rows([3]))
    assert is_pinned(0)


def test_each_rank_has_its_own_recurrent_states(attach):
    pools = [host_pool(heads=5) for _ in range(3)]
    first, second, reader = (
        attach(host_pool("mla"), tp=(rank, 2), states=pool)
        for rank, pool in zip((0, 1, 1), pools, strict=True)
    )
    entry = [PoolTransfer(PoolName.MAMBA, rows([4]), keys=keys(1))]
    assert first.batch_set_v2(entry) == {"mamba": [True]} and reader.batch_get_v2(entry) == {"mamba": [False]}
    assert second.batch_set_v2(entry) == reader.batch_get_v2(entry) == {"mamba": [True]}
    assert torch.equal(*(pool.get_data_page(4 * PAGE) for pool in pools[1:]))


@pytest.mark.parametrize("size", [1, 16])
def test_a_chain_is_never_taken_for_other_pages(size):
    prompts, tokens = Prompts(size, 8, b""), array("q", prompt(4 * size))
    plain, salted = (prompts.learn([tokens], None, salt) for salt in (None, "s"))
    whole, pages = prompts.of(plain)
    assert (array("i", whole.tokens).tolist(), whole.spans, pages) == (tokens.tolist(), [], 4)
    assert prompts.of(plain[2:]) == (whole, 4), "a chain without its head keeps its position"
    assert prompts.of(salted)[0].namespace.salt == "s"
    mixed, pages = prompts.of([*plain[:2], *keys(2)])
    assert mixed.tokens[: 8 * size] == whole.tokens[: 8 * size] and pages == 4
    assert [span[0] for span in mixed.spans] == ([2, 3] if size == 1 else [2 * size])
    prompts.learn([array("q", prompt(8 * size, 1))], None, None)
    forgotten = prompts.of(plain)[0]
    assert forgotten.spans[0][0] == 0 and forgotten != prompts.of(salted)[0]
