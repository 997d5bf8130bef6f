import json
import subprocess
import sys

import pytest
import torch
import transformers

from kvtier.actors.model import config, placement
from kvtier.actors.model.config import ARCHITECTURES, ModelError
from kvtier.actors.model.facts import ModelFacts, check_pooling
from kvtier.runtime.spec import KVSpec

LONGROPE = {"type": "longrope", "short_factor": [1.0] * 32, "long_factor": [2.0] * 32}
LIMIT_IN_BOTH_PLACES = {
    "original_max_position_embeddings": 99,
    "rope_scaling": LONGROPE | {"original_max_position_embeddings": 500},
}
LIMITS_BY_LAYER = {
    "full_attention": LONGROPE | {"rope_type": "longrope", "original_max_position_embeddings": 500},
    "sliding_attention": LONGROPE | {"rope_type": "longrope", "original_max_position_embeddings": 99},
}
SWITCHING_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 99}
SWITCHING_YARN |= {"short_mscale": 1.0, "long_mscale": 1.2}
YARN_BEYOND_WINDOW = {
    "model_type": "mistral",
    "sliding_window": 8192,
    "rope_scaling": {"type": "yarn", "factor": 4},
}
SMOLLM2 = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
}


@pytest.fixture
def load(tmp_path):
    def load(impl="native", **fields):
        (tmp_path / "config.json").write_text(json.dumps(SMOLLM2 | fields))
        return ModelFacts.read(tmp_path, impl)

    return load


def test_both_spellings_mean_the_same(load):
    old = load(torch_dtype="bfloat16", rope_theta=5e5, rope_scaling={"type": "linear", "factor": 2})
    new = load(dtype="bfloat16", rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5})
    assert old == new
    assert (new.dtype, new.native.rope.rope_theta, new.context_length) == ("bfloat16", 5e5, 8192)
    assert new.native.kv_spec("bf16") == KVSpec.mha(30, 3, 64, "bfloat16")


def test_yarn_stretches_the_context(load):
    assert load(rope_scaling={"type": "yarn", "factor": 4}).context_length == 4 * 8192


def test_both_files_name_end_tokens(load, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [9, 2]}')
    assert load(eos_token_id=0).eos_token_ids == (0, 2, 9)


@pytest.mark.parametrize(
    "fields",
    [
        {"model_type": "qwen2", "sliding_window": 128},
        {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 30},
        {"model_type": "mistral", "sliding_window": 8192},
    ],
    ids=str,
)
def test_a_window_that_never_applies_is_accepted(load, fields):
    assert load(**fields).context_length == 8192


def test_the_native_model_is_not_served_beyond_a_window(load):
    load(model_type="mistral", sliding_window=9000).check_sizes(1, 1, 9000)
    with pytest.raises(ModelError, match="exceeds the 9000 tokens"):
        load(model_type="mistral", sliding_window=9000).check_sizes(1, 1, 9001)


# What the published configs have beside the sizes.
COMMON = {
    "attention_dropout": 0.0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "hidden_act": "silu",
    "use_cache": True,
}
COMMON |= {"initializer_range": 0.04, "torch_dtype": "bfloat16", "transformers_version": "4.43.1"}
LLAMA = {"attention_bias": False, "mlp_bias": False, "pretraining_tp": 1, "tie_word_embeddings": True}
QWEN = {"max_window_layers": 21, "use_sliding_window": False, "rope_theta": 1e6, "rope_scaling": None}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 32.0, "high_freq_factor": 4.0, "low_freq_factor": 1.0}
PUBLISHED = {
    "SmolLM2": LLAMA
    | {"is_llama_config": True, "rope_interleaved": False, "pad_token_id": 2, "_name_or_path": "x"}
    | {"transformers.js_config": {"kv_cache_dtype": {"fp16": "float16"}}},
    "Llama 3": LLAMA | {"rope_scaling": LLAMA3_ROPE | {"original_max_position_embeddings": 2048}},
    "Qwen2.5": QWEN | {"model_type": "qwen2", "sliding_window": 4096, "use_mrope": False},
    "Qwen3": QWEN | {"model_type": "qwen3", "sliding_window": None, "attention_bias": False, "head_dim": 128},
    "Mistral": {"model_type": "mistral", "sliding_window": None, "head_dim": 128, "rope_theta": 1e6},
    "with settings for generation": {"temperature": 0.6, "do_sample": True, "max_length": 9, "unset": None},
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_configs_stay_native(load, name):
    assert load("auto", **COMMON | PUBLISHED[name]).native


# Fields that other programs have left in configs. The first is that of DeepSeek-R1-0528-Qwen3-8B.
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
STRAY_ROPE_KEYS = [{"attn_factor": 0.878}, {"finetuned": True}, {"mrope_section": [8, 12, 12]}]
STRAY_FIELDS = [
    {"_attn_implementation_autoset": True, "attn_implementation": "flash_attention_2"},
    {"rope_interleaved": True, "use_mrope": True, "use_flash_attn": False},
    {"speech_tokens": 6564, "mm_hidden_size": 1024, "vision_start_token_id": 7, "hidden_dropout": 0.1},
    {"torchscript": False, "use_bfloat16": True, "pruned_heads": {}, "chunk_size_feed_forward": 4},
]


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_field_that_transformers_ignores_changes_nothing(load, kind):
    """The fingerprint is made of the native config, so what was stored for the model still hits."""
    plain = {"model_type": kind, "sliding_window": None, "rope_scaling": YARN}
    for stray in *STRAY_FIELDS, *({"rope_scaling": YARN | keys} for keys in STRAY_ROPE_KEYS):
        assert load("auto", **plain | stray) == load(**plain)


def test_a_field_that_a_later_transformers_reads_is_refused(load, monkeypatch, tmp_path):
    novel = {"logit_cap": 30, "rope_scaling": YARN | {"skew": 2}}
    assert load(**novel).native
    later = tmp_path / "transformers"
    for module in "models/llama/modeling_llama.py", *config._SHARED_MODULES:
        (later / module).parent.mkdir(parents=True, exist_ok=True)
        (later / module).write_text('getattr(config, "logit_cap", 0) * rope_parameters_dict.get("skew")')
    monkeypatch.setattr(config, "files", lambda package: later)
    assert "does not know logit_cap, skew" in load("auto", **novel).not_native


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_the_search_finds_the_fields_that_transformers_reads_as_it_runs(kind, monkeypatch):
    sizes = {
        "hidden_size": 18,
        "head_dim": 2,
        "num_hidden_layers": 1,
        "vocab_size": 9,
        "sliding_window": None,
    }
    built = transformers.AutoConfig.for_model(**SMOLLM2 | sizes | {"model_type": kind, "rope_scaling": YARN})
    model = transformers.AutoModelForCausalLM.from_config(built)
    read, look_up = set(), type(built).__getattribute__
    with monkeypatch.context() as tracing:
        tracing.setattr(type(built), "__getattribute__", lambda it, name: read.add(name) or look_up(it, name))
        type(model.model.layers[0])(built, 0)
        type(model.model.rotary_emb)(built)
        model(torch.tensor([[1, 2]]), use_cache=True)
    fields = {name for name in read if not name.startswith("_") and not hasattr(type(built), name)}
    found = set(config._READ_FIELD.findall(config._model_source(kind)))
    assert {"hidden_size", "is_causal"} <= read
    missed = {
        name
        for name in fields - found - config._HANDLED_FIELDS
        if not name.startswith(("output_", "vision_"))
    }
    # These concern composite models, or choose what a model returns beside its logits.
    assert missed <= {"decoder", "generator", "text_config", "tie_last_hidden_states"}


def test_a_folders_own_model_code_is_not_passed_over_if_it_is_trusted(load, tmp_path):
    assert load("auto", auto_map={"AutoModelForCausalLM": "mine.Mine"}).native
    assert "auto_map" in ModelFacts.read(tmp_path, trust_remote_code=True).not_native


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"model_type": "gemma2"}, "gemma2"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"model_type": "mistral"}, "sliding_window 4096"),
        ({"model_type": "qwen3", "use_sliding_window": True}, "sliding_window"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "gelu"),
        (YARN_BEYOND_WINDOW, "sliding_window 8192"),
        ({"attention_chunk_size": 64}, "does not know attention_chunk_size"),
        ({"kv_sharing_modes": ["reuse"] * 30}, "does not know kv_sharing_modes"),
        ({"is_encoder_decoder": True}, "does not know is_encoder_decoder"),
        ({"model_type": "qwen3", "layer_types": ["chunked_attention"] * 30}, "chunked_attention"),
        ({"num_key_value_heads": 2}, "2 KV heads"),
        ({"head_dim": 7}, "head_dim"),
        ({"vocab_size": None}, "vocab_size"),
    ],
    ids=str,
)
def test_what_cannot_be_served_is_refused_by_name(load, fields, named):
    with pytest.raises(ModelError, match=named) as refusal:
        load(**fields)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("fields", "context_length"),
    [
        ({"model_type": "gpt2", "n_positions": 8192}, 8192),
        ({"model_type": "mistral"}, 8192),
        ({"quantization_config": {"quant_method": "awq"}}, 8192),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, 8192),
        ({"model_type": "qwen3_moe", "rope_scaling": {"type": "yarn", "factor": 4}}, 4 * 8192),
        ({"model_type": "phi3", "original_max_position_embeddings": 99, "rope_scaling": LONGROPE}, 99),
        ({"original_max_position_embeddings": 99, "rope_scaling": LONGROPE}, 99),
        (LIMIT_IN_BOTH_PLACES, 99),
        ({"model_type": "phimoe", "rope_scaling": SWITCHING_YARN}, 99),
        ({"model_type": "gemma3_text", "head_dim": 64, "rope_parameters": LIMITS_BY_LAYER}, 99),
        (YARN_BEYOND_WINDOW, 4 * 8192),
        ({"attention_chunk_size": 64}, 8192),
    ],
    ids=str,
)
def test_transformers_gets_the_rest_for_as_long_as_kv_does_not_depend_on_the_length(
    load, fields, context_length
):
    assert load("auto").native
    facts = load("auto", **fields)
    assert (facts.native, facts.context_length) == (None, context_length)
    facts.check_sizes(2, 1, context_length)
    with pytest.raises(ModelError, match=f"exceeds the {context_length} tokens"):
        facts.check_sizes(1, 1, context_length + 1)
    with pytest.raises(ModelError, match="--pp-size needs the native"):
        facts.check_sizes(1, 2)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"architectures": ["LlamaModel"]}, "LlamaModel"),
        ({"model_type": "t5"}, "not a causal language model"),
        ({"model_type": "mine", "auto_map": {"AutoModelForCausalLM": "mine.Mine"}}, "--trust-remote-code"),
        ({"is_causal": False}, "is_causal"),
    ],
    ids=str,
)
def test_what_neither_implementation_runs_is_refused(load, fields, named):
    with pytest.raises(ModelError, match=named):
        load("auto", **fields)


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("1_Pooling/config.json", {"pooling_mode_mean_tokens": True, "include_prompt": True}, "mean_tokens"),
        ("1_Pooling/config.json", {"pooling_mode": "cls"}, "cls"),
        ("modules.json", [{"type": "sentence_transformers.models.Dense"}], "Dense"),
    ],
)
def test_another_pooling_is_refused(tmp_path, name, content, named):
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text(
        '{"pooling_mode_lasttoken": true, "include_prompt": true}'
    )
    check_pooling(tmp_path)
    (tmp_path / name).write_text(json.dumps(content))
    with pytest.raises(ModelError, match=named):
        check_pooling(tmp_path)


@pytest.mark.parametrize("content", [b"{", b"[]", b"\xff\xfe\xfd"])
def test_a_broken_file_is_named(tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ModelError, match=r"config\.json"):
        ModelFacts.read(tmp_path)


def test_a_refused_size_comes_with_those_that_fit(load):
    load().check_sizes(9, 30)
    with pytest.raises(ModelError, match=r"can take 1, 3, 9$"):
        load().check_sizes(2, 1)
    with pytest.raises(ModelError, match=r"can take 1 to 30$"):
        load().check_sizes(1, 31)


@pytest.mark.parametrize(
    ("saved", "native", "gpus", "expected"),
    [
        ("bfloat16", False, 0, "cpu float32"),
        ("bfloat16", True, 0, "cpu bfloat16"),
        ("float16", True, 0, "cpu float32"),
        ("float16", False, 2, "cuda:1 float16"),
        ("float32", False, 2, "cuda:1 bfloat16"),
        (None, False, 2, "cuda:1 bfloat16"),
    ],
)
def test_auto_follows_the_machine(load, monkeypatch, saved, native, gpus, expected):
    monkeypatch.setattr(placement, "cpu_has_bfloat16", lambda: native)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    found = placement.resolve(load(dtype=saved), "auto", "auto", "auto", 1)
    assert f"{found.device} {found.kv_dtype}" == expected
    assert found.dtype == getattr(torch, found.kv_dtype)


def test_a_missing_gpu_is_refused(load):
    with pytest.raises(ModelError, match="GPU 99 is needed"):
        placement.resolve(load(), "cuda", "auto", "auto", 99)


def test_the_light_modules_import_no_torch():
    modules = ", ".join(f"kvtier.actors.model.{name}" for name in ("batch", "config", "facts", "files"))
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True
    )
