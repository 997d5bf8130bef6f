"""Adapters give peft's output, alone and mixed in a batch."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvtier.actors.model.config import ModelError
from support.adapters import adapted, tiny_adapter
from support.architectures import saved
from support.cluster import prompt
from support.models import oracle, tiny_model
from support.served import Served, assert_equals, tiers

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
slow = pytest.mark.slow
PATTERNS = {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 1}}


@pytest.mark.parametrize(
    ("kind", "impl", "targets"),
    [
        ("llama", "native", ["q_proj", "v_proj", "up_proj"]),
        ("llama", "native", ["lm_head"]),
        ("llama", "transformers", ["q_proj", "v_proj", "lm_head"]),
        ("gpt2", "auto", ["c_attn"]),
        pytest.param("gemma3_text", "auto", ["q_proj", "v_proj"], marks=slow),
        pytest.param("qwen3_5_text", "auto", ["q_proj", "v_proj", "in_proj_qkv"], marks=slow),
        pytest.param("deepseek_v3", "auto", ["kv_b_proj", "o_proj"], marks=slow),
    ],
)
def test_a_mixed_batch_equals_peft(tmp_path, kind, impl, targets):
    model = tiny_model(tmp_path / "model") if kind == "llama" else saved(tmp_path / "model", kind)
    every = "all-linear" if kind != "deepseek_v3" else ["q_b_proj"]
    folders = [
        tiny_adapter(model, tmp_path / "every", target_modules=every),
        tiny_adapter(model, tmp_path / "some", 1, target_modules=targets, **PATTERNS),
    ]
    references = [oracle(model), *(adapted(model, folder) for folder in folders)]
    with Served(model, tmp_path / "store", impl) as served:
        digests = ["", *map(served.runner.load_adapter, folders)]
        for expected, most in ((0, 0, 0), 8), ((0, 0, 24), 1):
            served.start(chunk=40, max_adapters=most)
            for reference, output in zip(references, served.run([prompt(30)] * 3, 6, digests), strict=True):
                assert_equals(reference, prompt(30), output)
                assert tiers(output) == expected
            assert max(len({chunk.adapter for chunk in step} - {""}) for step in served.steps) == min(2, most)
        plain = served.start().run([prompt(30)] * 3, 6, digests, logprobs=False)
        for reference, output in zip(references, plain, strict=True):
            assert_equals(reference, prompt(30), output, logprobs=False)


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("qwen3_moe", {}),
        pytest.param("gpt_oss", {"target_parameters": ["gate_up_proj", "down_proj"]}, marks=slow),
    ],
)
def test_adapted_experts_equal_peft_and_leave_the_base_model_alone(tmp_path, kind, config):
    model = saved(tmp_path / "model", kind)
    folder = tiny_adapter(model, tmp_path / "adapter", **config)
    assert json.loads((folder / "adapter_config.json").read_text())["target_parameters"]
    with Served(model, tmp_path / "store") as served:
        digest = served.runner.load_adapter(folder)
        ours, plain = served.start(chunk=19).run([prompt(30)] * 2, 6, [digest, ""])
    assert_equals(adapted(model, folder), prompt(30), ours)
    assert_equals(oracle(model), prompt(30), plain)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    served = Served(tiny_model(folder / "model"), folder / "store")
    served.folder = folder / "model"
    return served


def changed(folder, **fields):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))
    return folder


def test_an_adapter_is_known_by_what_it_computes(served, tmp_path):
    first, load = tiny_adapter(served.folder, tmp_path / "first"), served.runner.load_adapter
    copy = changed(shutil.copytree(first, tmp_path / "copy"), lora_dropout=0.5, base_model_name_or_path="x")
    assert load(copy) == load(first) != load(changed(copy, lora_alpha=7))
    assert load(first) != load(tiny_adapter(served.folder, tmp_path / "other", 1))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_modules": ["embed_tokens"]}, "embed"),
        ({"lora_bias": True}, "lora_bias"),
    ],
)
def test_what_would_change_the_output_otherwise_is_refused(served, tmp_path, config, cause):
    with pytest.raises(ModelError, match=cause):
        served.runner.load_adapter(tiny_adapter(served.folder, tmp_path, **config))


def test_damaged_and_foreign_adapters_are_refused(served, tmp_path):
    def refused(folder, cause):
        with pytest.raises(ModelError, match=cause):
            served.runner.load_adapter(folder)

    refused(tmp_path, "lacks adapter_config.json")
    refused(
        tiny_adapter(tiny_model(tmp_path / "wide", hidden_size=128), tmp_path / "foreign"), "another model"
    )
    tuned = tiny_model(tmp_path / "tuned", seed=1)
    refused(tiny_adapter(tuned, tmp_path / "head", target_modules=["lm_head"]), "other weights for lm_head")
    folder = tiny_adapter(served.folder, tmp_path / "own")
    refused(changed(folder, r=5), "rank 5")
    refused(changed(folder, r=4, peft_type="IA3"), "only LORA")
    (changed(folder, peft_type="LORA") / "adapter_model.safetensors").write_bytes(b"cut")
    refused(folder, "weights")
    (folder / "adapter_config.json").write_text("{")
    refused(folder, "adapter_config.json")


def with_tensors(folder, ending, change):
    file = folder / "adapter_model.safetensors"
    tensors = {
        name: change(each) if name.endswith(ending) else each for name, each in load_file(file).items()
    }
    save_file({name: each.clone() for name, each in tensors.items()}, file)
    return folder


@pytest.mark.parametrize(
    ("ending", "change", "fields", "cause"),
    [
        ("base_layer.weight", lambda head: head.to(torch.int8), {}, "lm_head that is quantized"),
        ("base_layer.weight", lambda head: head[0], {}, "no matrix"),
        ("base_layer.weight", lambda head: head[:, :5], {}, "another model: its lm_head"),
        ("base_layer.weight", lambda head: head * torch.inf, {}, "other weights for lm_head"),
        ("lora_A.weight", lambda down: down.to(torch.int8), {}, "lora_A.weight is quantized"),
        ("lora_A.weight", lambda down: down * torch.nan, {}, "not finite"),
        ("lora_A.weight", lambda down: down.double() * 1e300, {}, "not finite in float32"),
        (("A.weight", "B.weight"), lambda factor: factor * 1e25, {}, "not finite in float32"),
        ((), None, {"lora_alpha": 1e300}, "scaled by 2.5e.299, is not finite"),
        ((), None, {"lora_alpha": float("nan")}, "not finite"),
        ((), None, {"lora_alpha": "8"}, "adapter_config.json"),
        ((), None, {"r": 0}, "adapter_config.json"),
        ((), None, {"rank_pattern": {"(": 2}}, "adapter_config.json"),
    ],
)
def test_an_odd_adapter_is_refused_with_the_cause(served, tmp_path, ending, change, fields, cause):
    folder = tiny_adapter(served.folder, tmp_path, target_modules=["v_proj", "lm_head"])
    with pytest.raises(ModelError, match=cause):
        served.runner.load_adapter(changed(with_tensors(folder, ending, change), **fields))


@pytest.mark.parametrize("impl", ["native", "transformers"])
def test_an_adapter_must_be_finite_in_the_models_dtype(served, tmp_path, impl):
    folder = tiny_adapter(served.folder, tmp_path / "adapter", target_modules=["v_proj"], lora_alpha=1e8)
    served.runner.load_adapter(folder)
    with pytest.raises(ModelError, match="not finite in float16"):
        Served(served.folder, tmp_path / "store", impl, "float16").runner.load_adapter(folder)
