"""The connector inside `vllm serve`, with one worker.

A start is slow, so these tests share one. `kvtier serve` uses its store too, which can be made to fail.
"""

import base64
import io

import pytest
import torch
from safetensors.torch import load_file

from support.cluster import Cluster, assert_same_output, eventually, prompt, tiers
from support.engines.vllm import VLLM
from support.faulty_store import Faults
from support.models import reference, tiny_model
from support.peers import need

need("vllm")

pytestmark = pytest.mark.timeout(900)

COLD = (0, 0, 0)
SMALL = ("--num-gpu-blocks-override", 14, "--max-model-len", 400)  # 13 blocks, beside vLLM's null block


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("one")


@pytest.fixture(scope="module")
def faults(folder):
    return Faults(folder)


@pytest.fixture(scope="module")
def server(folder):
    with Cluster(folder, page_size=VLLM.page) as server:
        yield server


@pytest.fixture(scope="module")
def started(folder, faults, server):
    with VLLM(
        server.model, folder, *SMALL, "--enable-prompt-embeds", env={"RIG_FORKS": ""}, **faults.settings
    ) as engine:
        yield engine


@pytest.fixture
def engine(started, faults):
    started.forget()
    yield started
    faults.set()
    started.rpc("set_loads", "work")
    started.assert_idle()


def stored(server, seed):
    """A prompt that only the store has."""
    server.generate(ids := prompt(100, seed), 1)
    server.drain()
    return ids


def test_the_start_is_logged_and_leaves_no_folder(engine):
    (line,) = [line for line in engine.log.splitlines() if "kvtier: " in line]
    assert "16,384 tokens (16.0 MiB" in line and f"{str(engine.store)!r} of 64.0 MiB" in line
    assert line.endswith("pages of 32 tokens, shared with kvtier serve")
    assert not list(engine.temp.glob("kvtier*"))


def test_what_vllm_has_evicted_comes_from_the_host(engine):
    assert engine.tiers(prompt(200, "evicted")) == COLD
    assert engine.tiers(prompt(200, "evicted")) == (192, 0, 0)
    engine.generate(prompt(390, "evictor"), 1)
    assert engine.tiers(prompt(200, "evicted")) == (0, 192, 0)


def test_a_load_continues_vllms_own_hit_and_leaves_a_token_to_compute(engine):
    engine.generate(prompt(200, "own"), 1)
    engine.forget()
    assert engine.tiers(prompt(64, "own")) == (0, 32, 0)
    assert engine.tiers(prompt(150, "own") + prompt(20)) == (64, 64, 0)


@pytest.mark.parametrize(("new", "reused"), [(4, 32), (5, 64)])
def test_an_answer_is_saved_as_far_as_it_has_kv(engine, new, reused):
    answer = engine.generate(ids := prompt(60, f"answer {new}"), new)["output_ids"]
    engine.forget()
    assert engine.tiers([*ids, *answer, 5]) == (0, reused, 0)


def test_pages_pass_between_vllm_and_kvtier_serve(engine, server):
    assert engine.tiers(stored(server, "served")) == (0, 0, 96)
    computed = engine.generate(ids := prompt(150, "served"), 4)
    engine.assert_idle()
    server.flush()
    reply = server.generate(ids, 4)
    assert tiers(reply) == (0, 0, 128) and reply["output_ids"] == reference(server.model, ids, 4)[0]
    assert_same_output(reply, computed)
    server.assert_idle()


def test_the_metrics_count_hits_and_bytes(engine, server):
    def figures():
        hits = [engine.metric("kvtier_hit_tokens_total", tier=tier) for tier in ("host", "storage")]
        queues = ("prefetch", "load", "write", "backup")
        return hits + [engine.metric("kvtier_transfer_bytes_total", queue=each) / 1024 for each in queues]

    before, ids = figures(), stored(server, "counted")
    assert engine.tiers(ids) == (0, 0, 96)
    engine.forget()
    assert engine.tiers(prompt(130, "counted")) == (0, 96, 0)
    eventually(
        lambda: [now - was for now, was in zip(figures(), before, strict=True)] == [96, 96, 96, 192, 32, 32]
    )
    assert engine.metric("kvtier_storage_healthy") == 1
    eventually(lambda: "kvtier_storage_hit_tokens=" in engine.log)


def test_salts_share_nothing_with_each_other(engine, server):
    server.generate(ids := prompt(100, "salted"), 1, cache_salt="a")
    server.drain()
    assert engine.tiers(ids) == engine.tiers(ids, cache_salt="b") == COLD
    assert engine.tiers(ids, cache_salt="a") == (0, 0, 96)


def test_prompt_logprobs_load_nothing(engine, server):
    assert engine.tiers(stored(server, "scored"), prompt_logprobs=1) == COLD


def test_a_prompt_of_embeddings_bypasses_the_cache(engine):
    table = load_file(engine.model / "model.safetensors")["model.embed_tokens.weight"]
    torch.save(table[prompt(100, "embedded")], file := io.BytesIO())
    body = {"prompt_embeds": base64.b64encode(file.getvalue()).decode(), "max_tokens": 1}
    for _ in range(2):
        usage = engine.call("/v1/completions", body | {"return_token_ids": True})["usage"]
        assert not (usage["prompt_tokens_details"] or {}).get("cached_tokens")
        engine.forget()
    assert engine.tiers([0] * 100) == COLD


def test_a_preempted_request_resumes_from_the_host(engine):
    before = engine.metric("kvtier_hit_tokens_total", tier="host")
    prompts = [prompt(190, "first"), prompt(192, "second")]  # the first grows into the second's blocks
    body = {"prompt": prompts, "max_tokens": 37, "temperature": 0, "return_token_ids": True}
    for ids, choice in zip(prompts, engine.call("/v1/completions", body)["choices"], strict=True):
        assert choice["token_ids"] == reference(engine.model, ids, 37)[0]
    assert engine.metric("vllm:num_preemptions_total")
    eventually(lambda: engine.metric("kvtier_hit_tokens_total", tier="host") > before)


def test_a_request_aborted_while_it_loads_keeps_its_blocks_until_the_load_ends(engine, server):
    ids = stored(server, "aborted")
    engine.rpc("set_loads", "hold")
    with engine.http.stream("POST", "/v1/completions", json={"prompt": ids, "stream": True}):
        eventually(lambda: engine.rpc("is_loading") == [True])
    eventually(lambda: not engine.metric("vllm:num_requests_waiting"))
    assert engine.tiers(prompt(300, "beside the aborted")) == COLD  # in all the other blocks
    assert not engine.call("/reset_prefix_cache", {})["success"]
    engine.rpc("set_loads", "work")
    assert engine.tiers(prompt(300, "beside the aborted")) == (288, 0, 0)
    engine.forget()
    assert engine.tiers(ids) == (0, 96, 0)


def test_a_request_that_waits_for_the_store_holds_up_no_other_and_can_be_aborted(engine, server, faults):
    ids = stored(server, "slow")
    faults.set({"call": "get", "action": "hold"})
    with engine.http.stream("POST", "/v1/completions", json={"prompt": ids, "stream": True}):
        eventually(faults.is_holding)
        assert engine.tiers(prompt(20)) == COLD
    eventually(lambda: not engine.metric("vllm:num_requests_waiting"))
    faults.set()
    assert sum(engine.tiers(ids)) == 96


def test_a_failed_load_is_computed(engine, server):
    ids = stored(server, "failed")
    engine.rpc("set_loads", "fail")
    engine.check(ids)
    eventually(lambda: engine.metric("kvtier_failed_loads_total") == 1)
    engine.rpc("set_loads", "work")
    engine.forget()
    assert engine.tiers(ids) == (0, 96, 0)


def test_damaged_records_are_computed_and_written_anew(engine, server):
    ids = stored(server, "damaged")
    for path in engine.store.rglob("*.slots"):
        with path.open("r+b") as file:
            data = bytearray(file.read())
            data[1000::4096] = bytes(byte ^ 1 for byte in data[1000::4096])
            file.seek(0)
            file.write(data)
    assert engine.tiers(ids) == COLD
    eventually(lambda: engine.metric("kvtier_storage_corrupt_total"))
    engine.assert_idle()
    server.flush()
    assert tiers(server.generate(ids)) == (0, 0, 96)


def test_requests_go_on_while_the_store_is_dead_and_it_is_used_again(engine, server, faults):
    ids, seeds = stored(server, "dead"), iter(range(1000))

    def is_healthy():
        assert engine.tiers(prompt(40, f"dead {next(seeds)}"), 1) == COLD
        return engine.metric("kvtier_storage_healthy")

    faults.set(*({"call": call, "action": "fail"} for call in ("exists", "get", "put")))
    eventually(lambda: not is_healthy())
    assert engine.metric("kvtier_storage_errors_total")
    assert engine.tiers(ids) == COLD
    engine.forget()
    assert engine.tiers(ids) == (0, 96, 0)
    faults.set()
    eventually(is_healthy)
    assert engine.tiers(stored(server, "revived")) == (0, 0, 96)


def test_a_sleep_that_spares_the_connector_keeps_the_host_tier(engine):
    engine.generate(ids := prompt(100, "asleep"), 1)
    engine.call("/sleep?reset_connector=false", {})
    engine.call("/wake_up", {})
    assert engine.tiers(ids) == (0, 96, 0)
    assert not list(engine.temp.glob("kvtier*"))


def test_after_a_weight_update_nothing_earlier_is_used_and_the_store_is_not_spoiled(engine, server):
    """The last of this file. The connector is not told."""
    new, old = tiny_model(engine.folder / "new", seed=1), stored(server, "before the update")
    assert engine.tiers(old) == (0, 0, 96)
    engine.rpc("reload_weights", weights_path=str(new))
    engine.forget()
    engine.check(old, model=new)
    assert engine.tiers(fresh := prompt(100, "after the update"), 1, model=new) == COLD
    engine.generate(prompt(390, "evictor"), 1)
    assert engine.tiers(fresh, model=new) == (0, 96, 0)

    engine.rpc("reload_weights", weights_path=str(server.model))
    engine.generate(longer := prompt(200, "after the update"), 1)  # on vLLM's own outdated blocks
    engine.generate([*longer, *prompt(50)], 1)
    engine.forget()
    assert engine.tiers(longer) == COLD
    engine.call("/pause", {})
    engine.call("/resume", {})
    assert engine.tiers(longer) == COLD
    engine.assert_idle()
    assert tiers(server.generate(fresh)) == COLD
