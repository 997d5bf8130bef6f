"""`vllm serve` on a machine's controller. That has no store, so a hit can come only from its memory."""

import pytest

from support.architectures import saved
from support.cluster import Cluster, assert_same_output, eventually, prompt, tiers
from support.engines.vllm import AttachedVLLM
from support.machine_controller import MachineController
from support.models import reference, tiny_model
from support.peers import need

need("vllm")

pytestmark = pytest.mark.timeout(900)

COLD = (0, 0, 0)


def assert_computes(engine, ids):
    engine.forget()
    assert engine.tiers(ids) == COLD


def test_engines_of_any_split_share_one_copy_and_outlast_the_controller(tmp_path):
    model = tiny_model(tmp_path / "model")
    with MachineController() as controller:
        # Each of the model's two heads is on two of the four ranks, as MLA's one is on all.
        with AttachedVLLM(model, tmp_path, "--tensor-parallel-size", 4, controller=controller) as engine:
            assert "without which it computes" in engine.log
            assert_computes(engine, prompt(40))
            controller.start()
            engine.wait_until_attached(times=1)
            assert engine.from_kvtier(prompt(100)) == COLD
            assert engine.from_kvtier(prompt(100)) == (0, 96, 0)

            with controller.frozen():
                assert_computes(engine, prompt(100))
                eventually(lambda: engine.metric("kvtier_controller_attached") == 0)
            engine.wait_until_attached(times=2)
            assert engine.from_kvtier(prompt(100)) == (0, 96, 0)

            controller.kill()
            assert_computes(engine, prompt(100))
            controller.start()
            engine.wait_until_attached(times=3)
            assert engine.from_kvtier(prompt(200)) == COLD
            engine.assert_idle()
            assert engine.metric("kvtier_hit_tokens_total", tier="host") == 2 * 96
            assert engine.metric("kvtier_controller_attached") == 1

        with (
            AttachedVLLM(model, tmp_path, "--pipeline-parallel-size", 2, controller=controller) as engine,
            Cluster(tmp_path, page_size=engine.page, controller=controller.endpoint) as server,
        ):
            assert engine.tiers(prompt(250)) == (0, 192, 0)
            expected = engine.generate(prompt(250), 2)
            engine.assert_idle()
            reply = server.generate(prompt(250), 2)
            assert tiers(reply) == (0, 224, 0)
            assert_same_output(reply, expected)

            server.generate(prompt(100, "served"), 1)
            server.drain()
            assert engine.tiers(prompt(100, "served")) == (0, 96, 0)
            engine.assert_idle()
            assert controller.stats()["host"]["cached"] == 224 + 96


def test_a_hybrid_on_two_ranks_resumes_from_the_controllers_checkpoints(tmp_path):
    layers = {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"]}
    model = saved(tmp_path / "model", "qwen3_5_text", **layers)
    flags = ("--enable-prefix-caching", "--max-num-batched-tokens", 128, "--tensor-parallel-size", 2)
    with (
        MachineController() as controller,
        AttachedVLLM(model, tmp_path, *flags, controller=controller.start()) as engine,
    ):
        engine.wait_until_attached(times=1)
        turn = prompt(60)
        assert engine.tiers(turn, 8) == COLD
        turn += reference(model, turn, 8)[0] + prompt(150, 1)
        assert engine.from_kvtier(turn) == (0, 64, 0)
        assert engine.from_kvtier(turn + prompt(3, 2)) == (0, 192, 0)
        engine.assert_idle()
