"""transformers' modules over the paged pool. `sweep.py` tries every architecture in the same way."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers

from kvtier.actors.model.config import ModelError
from kvtier.actors.model.files import fetch
from kvtier.actors.model.transformers import loading
from support.adapters import tiny_adapter
from support.architectures import saved, tiny
from support.cluster import prompt
from support.models import oracle, tiny_model
from support.served import Served, assert_equals, check_serving, tiers

slow = pytest.mark.slow
NAMED = ["qwen3_moe", "deepseek_v3", "gemma3_text", "gpt_oss", "qwen3_5_text"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", NAMED)
def test_a_model_reads_its_pages_in_place_and_gives_its_own_output(tmp_path, kind, device):
    with Served(saved(tmp_path / "model", kind), tmp_path / "store", device=device) as served:
        assert served.model.executor.copy_reason == ""
        check_serving(served, oracle(tmp_path / "model"))


@pytest.mark.parametrize(
    "kind", ["bloom", pytest.param("jamba", marks=slow), pytest.param("llama4_text", marks=slow)]
)
def test_a_model_with_an_attention_of_its_own_runs_on_copies(tmp_path, kind):
    with Served(saved(tmp_path / "model", kind), tmp_path / "store") as served:
        assert served.model.executor.copy_reason
        check_serving(served, oracle(tmp_path / "model"))


@slow
def test_the_real_gpt2(tmp_path):
    folder = fetch("openai-community/gpt2", weights=True, progress=print)
    with Served(folder, tmp_path) as served:
        assert served.model.executor.copy_reason == ""
        check_serving(served, oracle(folder))


@slow
@pytest.mark.parametrize("kind", NAMED)
@pytest.mark.parametrize(("dtype", "kv"), [("bfloat16", "auto"), ("float32", "fp8_e4m3")])
def test_fewer_bits_keep_the_fast_pass_and_a_hit_repeats_the_output(tmp_path, kind, dtype, kv):
    with Served(saved(tmp_path / "model", kind), tmp_path / "store", dtype=dtype, kv=kv) as served:
        assert served.model.executor.copy_reason == ""
        (cold,) = served.start(chunk=40).run([prompt(43)])
        (hit,) = served.start().run([prompt(43)])
        assert tiers(hit) == (0, 0, 40)
        assert hit.scored == cold.scored


def test_an_adapter_in_the_models_folder_shares_no_page_with_the_bare_model(tmp_path):
    folder = saved(tmp_path / "model", "gemma3_text")
    for has_adapter in (False, True):
        if has_adapter:
            tiny_adapter(folder, folder)
        with Served(folder, tmp_path / "store") as served:
            (output,) = served.start().run([prompt(30)])
            assert_equals(oracle(folder), prompt(30), output)
            assert tiers(output) == (0, 0, 0)


def test_new_weights_in_the_same_files_are_served_only_after_an_update(tmp_path):
    folder, old, new = tmp_path / "model", tiny("gemma3_text"), tiny("gemma3_text")
    with torch.no_grad():
        new.model.layers[0].self_attn.k_proj.weight.neg_()
    old.save_pretrained(folder)
    new.save_pretrained(tmp_path / "new")
    with Served(folder, tmp_path / "store") as served:
        shutil.copyfile(tmp_path / "new/model.safetensors", folder / "model.safetensors")
        assert_equals(old, prompt(30), *served.start().run([prompt(30)]))
        with pytest.raises(ModelError, match="another kind of model"):
            served.runner.update_weights(saved(tmp_path / "other", "gemma3_text", hidden_size=32))
        served.runner.update_weights(folder)
        (output,) = served.start().run([prompt(30)])
        assert_equals(new, prompt(30), output)
        assert tiers(output) == (0, 0, 0)


def test_dummy_weights_need_only_a_config_and_have_their_own_identity(tmp_path):
    folder = saved(tmp_path / "model", "gpt2")
    real = Served(folder, tmp_path / "store").runner.fingerprint
    (folder / "model.safetensors").unlink()
    with Served(folder, tmp_path / "store", load_format="dummy") as served:
        assert served.runner.fingerprint != real
        assert_equals(served.model.module, prompt(30), *served.start().run([prompt(30)]))


OWN_CODE = """
import transformers
class OwnConfig(transformers.LlamaConfig):
    model_type = "own"
class OwnForCausalLM(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def rewritten(folder, **fields):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))
    return folder


def test_a_folders_own_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = saved(tmp_path / "model", "llama")
    expected = oracle(folder)
    (folder / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    rewritten(folder, model_type="own", architectures=["OwnForCausalLM"], auto_map=classes)
    with pytest.raises(ModelError, match="--trust-remote-code"):
        Served(folder, tmp_path / "store")
    with Served(folder, tmp_path / "store", trust_remote_code=True) as served:
        assert_equals(expected, prompt(30), *served.start().run([prompt(30)]))


def test_what_cannot_be_served_is_refused_with_the_cause(tmp_path):
    def refused(folder, cause, impl="auto"):
        with pytest.raises(ModelError, match=cause):
            Served(folder, tmp_path / "store", impl)

    folder = saved(tmp_path / "model", "gpt2")
    refused(folder, "gpt2", "native")
    refused(rewritten(folder, n_layer=7), r"lack transformer\.h\.6")
    refused(rewritten(folder, n_layer=6, quantization_config={"quant_method": "gptq", "bits": 4}), "(?i)gptq")
    refused(saved(tmp_path / "rwkv", "rwkv"), "cache of its own")


def test_a_mistral_whose_yarn_reaches_beyond_its_window_keeps_the_window(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 8.0}
    sizes = {"num_hidden_layers": 2, "max_position_embeddings": 16, "sliding_window": 16}
    folder = tiny_model(tmp_path / "model", "mistral", rope_scaling=yarn, **sizes)
    with Served(folder, tmp_path / "store") as served:
        assert_equals(oracle(folder), prompt(60), *served.start().run([prompt(60)]))


@pytest.mark.parametrize("at_top_level", [True, False])
def test_only_a_config_that_hides_its_rope_limit_misses_pages_from_beyond_it(tmp_path, at_top_level):
    rope, limit = {"rope_type": "longrope", "factor": 8.0}, {"original_max_position_embeddings": 64}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [8.0] * 8}
    fields = {"rope_scaling": rope, **limit} if at_top_level else {"rope_scaling": rope | limit}
    served = Served(folder := tiny_model(tmp_path, num_hidden_layers=1, **fields), tmp_path / "store")
    assert served.facts.context_length == 64
    as_released = replace(served.model._setup, facts=replace(served.facts, rope_limit_moved=False))
    assert (served.runner.fingerprint != loading.load(folder, as_released, False)[1]) == at_top_level


def test_no_code_is_taken_from_the_hub(tmp_path, monkeypatch):
    asked = []
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr(
        transformers.PreTrainedModel, "set_use_kernels", lambda _, on, *rest: asked.append(on)
    )
    folder = tiny_model(tmp_path, num_hidden_layers=1, attn_implementation="someone/attention")
    served = Served(folder, tmp_path / "store", "transformers", trust_remote_code=True)
    assert (asked, served.model.module.config._attn_implementation) == ([False], "sdpa")
