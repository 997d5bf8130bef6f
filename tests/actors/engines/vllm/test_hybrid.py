"""Models with windows and with recurrent state inside `vllm serve`, with its hybrid manager on."""

import pytest

from support.architectures import saved
from support.cluster import eventually, prompt
from support.engines.vllm import VLLM
from support.models import reference
from support.peers import need

need("vllm")

pytestmark = pytest.mark.timeout(900)

COLD = (0, 0, 0)
FLAGS = ("--enable-prefix-caching", "--max-num-batched-tokens", 128)
MODELS = {
    "gemma3_text": {"sliding_window": 72, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]},
    "qwen3_5_text": {"layer_types": ["linear_attention"] * 3 + ["full_attention"]},
}


@pytest.mark.parametrize("kind", MODELS)
def test_turns_and_shared_starts_hit_the_host_and_after_a_restart_storage(tmp_path, kind):
    model = saved(tmp_path / "model", kind, num_hidden_layers=4, **MODELS[kind])
    with VLLM(model, tmp_path, *FLAGS) as engine:
        assert "Turning off hybrid" not in engine.log and "pages of 32 tokens" in engine.log
        turn = prompt(60)
        assert engine.tiers(turn, 8) == COLD
        turn += reference(model, turn, 8)[0] + prompt(150, 1)
        assert engine.from_kvtier(turn) == (0, 64, 0)  # a boundary that decoding reached
        assert engine.from_kvtier(turn + prompt(3, 2)) == (0, 192, 0)

        shared = [turn[:170] + prompt(70, seed) for seed in (3, 4)]
        assert engine.from_kvtier(shared[0]) == (0, 64, 0)
        assert engine.from_kvtier(shared[1]) == (0, 160, 0)
        engine.generate(turn[:161], 1, prompt_logprobs=0)  # which vLLM computes, and so keeps
        assert engine.tiers(turn + prompt(3, 5)) == (160, 32, 0)

        engine.rpc("set_loads", "fail")
        engine.forget()
        engine.check(turn)
        engine.assert_idle()
        assert engine.metric("kvtier_failed_loads_total") == 1

        engine.rpc("write_a_weight")
        engine.generate(prompt(8), 1)
        eventually(lambda: "the weights have changed" in engine.log)

    with VLLM(model, tmp_path, *FLAGS) as engine:
        assert engine.tiers(turn + prompt(3, 6)) == (0, 0, 192)
        assert engine.from_kvtier(turn[:170] + prompt(9, 7)) == (0, 0, 160)
        engine.assert_idle()


def test_windows_alone_on_two_ranks_in_a_pool_that_preempts(tmp_path):
    model = saved(tmp_path / "model", "mistral", sliding_window=72, num_hidden_layers=2)
    flags = ("--tensor-parallel-size", 2, "--num-gpu-blocks-override", 12, "--max-model-len", 256)
    with VLLM(model, tmp_path, *FLAGS, *flags) as engine:
        prompts = [prompt(90, seed) for seed in range(4)]
        body = {"prompt": prompts, "max_tokens": 12, "temperature": 0, "return_token_ids": True}
        for ids, choice in zip(prompts, engine.call("/v1/completions", body)["choices"], strict=True):
            assert choice["token_ids"] == reference(model, ids, 12)[0]
        assert engine.metric("vllm:num_preemptions_total")
        for ids in prompts:
            assert engine.from_kvtier(ids + reference(model, ids, 12)[0]) == (0, 96, 0)
        engine.assert_idle()
