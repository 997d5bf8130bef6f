"""Servers of SGLang that follow each other on one store. Every output is compared with transformers."""

import threading

from support.cluster import Cluster, eventually, prompt, tiers
from support.engines.sglang import TWO_RANKS, SGLang, adapter
from support.faulty_store import Faults
from support.models import tiny_model
from support.peers import need

need("sglang")

MISS, STORED = (0, 0, 0), (0, 0, 448)  # of 500 tokens


def test_dummy_weights_leave_the_real_ones_pages_alone(tmp_path):
    model, ids = tiny_model(tmp_path / "model"), prompt(500)
    with SGLang(model, tmp_path, "--load-format", "dummy", model_id="tiny") as engine:
        for cached in (0, 448):
            assert engine.generate(ids)["meta_info"]["cached_tokens"] == cached
            engine.flush()
        engine.detach()
        assert (
            "'model_id' is required, as the weights cannot be known: --load-format dummy"
            in engine.attach().text
        )
        engine.update(model, load_format="auto")
        assert engine.attach(model_id="tiny").is_success
        assert engine.tiers(ids) == MISS
        engine.flush()
    with SGLang(model, tmp_path, model_id="tiny") as engine:
        assert engine.tiers(ids) == STORED


def test_pages_outlive_sigterm_the_tp_size_and_the_context_length_but_not_their_adapter(tmp_path):
    model, faults, prompts = (
        tiny_model(tmp_path / "model"),
        Faults(tmp_path),
        [prompt(500, n) for n in range(5)],
    )
    lora, merged = adapter(tmp_path, seed=0)
    with SGLang(model, tmp_path, "--tp-size", 2, *lora, env=TWO_RANKS, faults=faults) as engine:
        for expected in (MISS, STORED):
            assert engine.tiers(prompts[0]) == expected
            assert engine.tiers(prompts[0], model=merged, lora_path="style") == expected
            engine.flush()
        tuned = tiny_model(tmp_path / "tuned", seed=1)
        for weights, expected in [(tuned, MISS), (model, STORED)]:
            engine.update(weights)
            assert engine.tiers(prompts[0], model=weights) == expected
            engine.flush()
        faults.set({"call": "get", "action": "flip", "rank": 1, "page": 4})
        assert engine.tiers(prompts[0]) == (0, 0, 256), "one rank's damage stops both"
        engine.flush()

        def release():
            eventually(lambda: "kvtier: ending" in engine.log)
            faults.set()

        faults.set({"call": "put", "action": "slow"})
        for ids in prompts[1:]:
            engine.generate(ids)
        threading.Thread(target=release).start()
        engine.stop()
        assert engine.process.returncode == 0 and not list(engine.temp.glob("kvtier*"))
    lora, merged = adapter(tmp_path, seed=1)
    with SGLang(model, tmp_path, "--context-length", 2048, *lora) as engine:
        assert [engine.tiers(ids) for ids in prompts] == [STORED] * 5
        assert engine.tiers(prompts[0], model=merged, lora_path="style") == MISS


def test_two_pipeline_stages_share_qwen3s_pages_with_kvtier_serve(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    model, theirs, ours = (
        tiny_model(tmp_path / "model", "qwen3", rope_scaling=rope),
        prompt(500),
        prompt(500, 1),
    )
    with Cluster(tmp_path, page_size=64, pp_size=2) as cluster:
        cluster.generate(theirs)
        cluster.drain()
        with SGLang(model, tmp_path, "--pp-size", 2, env=TWO_RANKS) as engine:
            assert (engine.tiers(theirs), engine.tiers(ours)) == (STORED, MISS)
        reply = cluster.generate(ours, 6)
        assert tiers(reply) == STORED and reply["output_ids"] == engine.last["output_ids"]
