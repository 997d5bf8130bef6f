"""Adapters on a running server: their names, their identity, and loading them under traffic."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.adapters import adapted, tiny_adapter
from support.cluster import Cluster, assert_same_output, eventually, prompt, tiers
from support.models import OVERFLOWING_TOKEN, make_overflow, oracle, tiny_model

TOKENS = prompt(40)


def check(cluster, reference, name, served_by):
    reply = cluster.generate(TOKENS, 6, lora_path=name)
    with torch.no_grad():
        logits = reference(torch.tensor([TOKENS + reply["output_ids"][:-1]])).logits[0, -6:]
    logprobs, tokens = logits.log_softmax(-1).max(-1)
    assert reply["output_ids"] == tokens.tolist()
    found = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
    assert found == pytest.approx(logprobs.tolist(), abs=2e-3)
    assert tiers(reply) == served_by
    assert cluster.generate(TOKENS, 6, lora_path=name, return_logprob=False)["output_ids"] == tokens.tolist()
    cluster.assert_idle()
    return reply


def load(cluster, name, folder):
    return cluster.post("/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})


def unload(cluster, name):
    return cluster.post("/unload_lora_adapter", {"lora_name": name})


@pytest.fixture
def adapters(tmp_path):
    model = tiny_model(tmp_path / "model")
    folders = [
        tiny_adapter(model, tmp_path / "first"),
        tiny_adapter(model, tmp_path / "second", 1, target_modules=["k_proj", "lm_head"]),
    ]
    return [(folder, adapted(model, folder)) for folder in folders]


def test_an_adapter_hits_by_its_content_and_not_its_name(tmp_path, adapters):
    (first, of_first), (second, of_second) = adapters
    with Cluster(
        tmp_path, lora_paths=[f"a={first}"], tokenizer_worker_num=2, served_model_name="base"
    ) as cluster:
        check(cluster, oracle(cluster.model), None, (0, 0, 0))
        reply = check(cluster, of_first, "a", (0, 0, 0))
        assert [model["id"] for model in cluster.call("GET", "/v1/models")["data"]] == ["base", "a"]
        for name in "a", "base:a":
            body = {"model": name, "prompt": TOKENS, "temperature": 0, "max_tokens": 6}
            completion = cluster.call("POST", "/v1/completions", body)
            assert (completion["model"], completion["choices"][0]["text"]) == ("a", reply["text"])
        assert (
            cluster.call("POST", "/cache/lookup", {"input_ids": TOKENS, "lora_path": "a"})["cached_tokens"]
            == 39
        )

        for refusal, cause in [
            (load(cluster, "a", second), "loaded already"),
            (load(cluster, "b", tmp_path), "lacks adapter_config.json"),
            (load(cluster, "b", tmp_path / "nowhere"), "nowhere"),
            (unload(cluster, "b"), "no adapter named 'b'"),
            (cluster.post("/generate", {"input_ids": TOKENS, "lora_path": "b"}), "no adapter named 'b'"),
        ]:
            assert refusal.status_code == 400 and cause in refusal.text, refusal.text

        with ThreadPoolExecutor(1) as threads:
            long = threads.submit(cluster.generate, prompt(5, 1), 300, lora_path="a")
            eventually(lambda: cluster.stats()["open_leases"])
            assert unload(cluster, "a").json() == {"success": True, "loaded_adapters": {}}
            assert cluster.call("GET", "/dashboard.json")["running"] == 0
            assert len(long.result()["output_ids"]) == 300
        assert cluster.post("/v1/completions", body).status_code == 404

        assert load(cluster, "a", second).json()["loaded_adapters"] == {"a": str(second)}
        check(cluster, of_second, "a", (0, 0, 0))
        assert load(cluster, "b", first).status_code == 200
        check(cluster, of_first, "b", (39, 0, 0))


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{}, {"tp_size": 2}, {"pp_size": 2}], ids=str)
def test_adapters_outlive_a_scheduler_and_hit_after_a_restart(tmp_path, adapters, sizes):
    (first, of_first), (second, of_second) = adapters
    with Cluster(tmp_path, lora_paths=[f"a={first}"], **sizes) as cluster:
        assert load(cluster, "b", second).status_code == 200
        check(cluster, of_first, "a", (0, 0, 0))
        check(cluster, of_second, "b", (0, 0, 0))
        assert unload(cluster, "a").status_code == 200
        cluster.drain()
        os.kill(pid := cluster.pids("scheduler")[0], signal.SIGKILL)
        cluster.wait_replaced("scheduler", pid)
        check(cluster, of_second, "b", (39, 0, 0))
        assert cluster.post("/generate", {"input_ids": TOKENS, "lora_path": "a"}).status_code == 400
        for name in "a", "typo":
            assert cluster.post("/v1/completions", {"model": name, "prompt": TOKENS}).status_code == 404
        cluster.restart(lora_paths=[f"b={first}"])
        check(cluster, of_first, "b", (0, 0, 32))


@pytest.mark.slow
def test_an_overflow_and_an_odd_adapter_leave_two_ranks_serving(tmp_path):
    model = make_overflow(tiny_model(tmp_path / "model"), rows=slice(16, None))  # the second rank's head
    folder = tiny_adapter(model, tmp_path / "adapter", lora_alpha=1e9)
    with Cluster(tmp_path, tp_size=2, dtype="float16") as cluster:
        pids, expected = cluster.pids("scheduler"), cluster.generate(TOKENS, cache_salt="cold")
        refusal = load(cluster, "a", folder)
        assert refusal.status_code == 400 and "not finite in float16" in refusal.text, refusal.text
        failure = cluster.post("/generate", {"input_ids": [*TOKENS, OVERFLOWING_TOKEN, 7]})
        assert failure.status_code == 500 and "NaN or infinity" in failure.text, failure.text
        assert_same_output(reply := cluster.generate(TOKENS), expected)
        assert (reply["meta_info"]["miss_reason"], cluster.pids("scheduler")) == ("never_seen", pids)
        cluster.assert_idle()
