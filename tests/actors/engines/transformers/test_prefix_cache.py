import copy
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from kvtier.actors.engines.transformers.prefix_cache import PrefixCache
from support.cluster import prompt
from support.models import oracle, tiny_model
from support.prefix_cache import cache_of, check

EXAMPLE = Path(__file__).parents[4] / "examples" / "transformers_generate.py"
SMALL = {"vocab_size": 320, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL |= {"initializer_range": 0.3, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
LLAMA_LIKE = {"intermediate_size": 32, "num_key_value_heads": 2}


def build(kind, factory=transformers.AutoModelForCausalLM, **config):
    torch.manual_seed(0)
    return factory.from_config(transformers.AutoConfig.for_model(kind, **SMALL | config)).eval()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return oracle(tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=2))


@pytest.fixture
def cached(tmp_path):
    """Makes caches on one store."""

    def make(model, **settings):
        return cache_of(model, tmp_path, **{"max_total_tokens": 512} | settings)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "kvtier")
        yield make


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bloom"])
def test_a_prefix_comes_from_memory_and_then_from_storage(kind, llama, cached):
    model = llama if kind == "llama" else build(kind)
    with cached(model) as cache:
        check(cache, prompt(50))
        check(cache, prompt(40) + prompt(9, seed=1), memory=32)
        check(cache, prompt(48), memory=32)
    with cached(model) as cache:
        check(cache, prompt(70), storage=48)


def test_the_store_may_be_sealed_and_have_a_local_one(llama, tmp_path):
    (tmp_path / "key").write_text("ab" * 32)
    options = {"encryption_key_file": tmp_path / "key", "local": {"path": tmp_path / "local"}}
    for shared, stored in ("shared", 0), ("empty", 48):
        extra = options | {"path": tmp_path / shared, "prefetch_threshold": 0}
        with cache_of(
            llama, tmp_path, max_total_tokens=512, hicache_storage_backend_extra_config=extra
        ) as cache:
            check(cache, prompt(50), storage=stored)


def test_the_next_turn_reuses_the_answer(llama, cached):
    with cached(llama) as cache:
        turn = check(cache, prompt(27), max_new_tokens=6)
        check(cache, turn + prompt(5), memory=32)


def test_the_last_token_of_an_answer_has_no_kv(llama, cached):
    with cached(llama) as cache:
        turn = check(cache, prompt(28))
        check(cache, turn + prompt(5), memory=16)


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}])
def test_beams_and_samples(llama, cached, options):
    with cached(llama) as cache:
        turn = check(cache, prompt(30), **options)
        check(cache, prompt(30), memory=16, **options)
        check(cache, turn + prompt(5), memory=16 if "num_beams" in options else 32)


def test_a_padded_batch_shares_pages_with_single_prompts(llama, cached):
    ids = torch.tensor([prompt(60), [0] * 20 + prompt(40, seed=1)])
    with cached(llama) as cache:
        check(cache, ids, attention_mask=(ids != 0).long())
        check(cache, ids, memory=48 + 32, pad_token_id=0)
        check(cache, prompt(40, seed=1), memory=32)


def test_a_new_row_does_not_cut_the_reuse_of_the_others(llama, cached):
    ids = torch.tensor([prompt(70), prompt(70, seed=1), [0] * 65 + prompt(5, seed=2)])
    with cached(llama) as cache:
        check(cache, prompt(70))
        check(cache, ids, memory=64, pad_token_id=0)
        check(cache, ids, memory=128, pad_token_id=0, num_beams=2)


def test_it_says_why_it_missed(llama, cached):
    with cached(llama) as cache:
        reasons = []
        for memory in (0, 16):
            check(cache, prompt(20), memory=memory)
            reasons.append(cache.miss_reason)
        with pytest.warns(UserWarning):
            check(cache, prompt(20), use_cache=False)
        assert [*reasons, cache.miss_reason] == ["never_seen", None, "disabled"]


def test_it_can_take_the_place_of_the_models_generate(llama, cached):
    model, ids = copy.deepcopy(llama), torch.tensor([prompt(20)])
    for tier in ("memory", "storage"):
        with cached(model) as cache:
            model.generate = cache.generate
            for _ in range(1 + (tier == "memory")):
                output = model.generate(ids, transformers.GenerationConfig(max_new_tokens=3))
            assert cache.cached_tokens[tier] == 16
            assert output.tolist() == llama.generate(ids, max_new_tokens=3).tolist()


def test_it_can_take_the_place_of_a_pipelines_model(llama, cached):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(320)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer, text = (
        transformers.PreTrainedTokenizerFast(tokenizer_object=words),
        " ".join(map(str, prompt(40))),
    )

    def run(model):
        return transformers.pipeline("text-generation", model, tokenizer=tokenizer)(
            text, max_new_tokens=3, do_sample=False
        )

    with cached(llama) as cache:
        assert run(cache) == run(cache) == run(llama)
        assert cache.cached_tokens["memory"] == 32


def test_a_prompt_that_is_warmed_on_purpose_is_stored_under_any_policy(llama, cached):
    with cached(llama, hicache_write_policy="write_through_selective") as cache:
        cache.generate(torch.tensor([prompt(40)]), max_new_tokens=0)
        check(cache, prompt(40, seed=1))
    with cached(llama) as cache:
        check(cache, prompt(40), storage=32)
        check(cache, prompt(40, seed=1))


def test_salts_do_not_share(llama, cached):
    with cached(llama) as cache:
        check(cache, prompt(20), cache_salt="a")
        check(cache, prompt(20), cache_salt="b")
        check(cache, prompt(20), cache_salt="a", memory=16)


def test_a_prompt_longer_than_the_pool_is_cached_in_part(llama, cached):
    with cached(llama, max_total_tokens=32) as cache:
        check(cache, prompt(70))
        check(cache, prompt(70), memory=32)


def test_the_identity_is_the_weights_dtype_and_config_and_not_the_name(llama, cached):
    def hits(model):
        with cached(model) as cache:
            cache.generate(torch.tensor([prompt(20)]), max_new_tokens=1)
            return cache.cached_tokens["storage"]

    renamed, tuned, edited = (copy.deepcopy(llama) for _ in range(3))
    renamed.config._name_or_path = "elsewhere"
    tuned.model.layers[0].mlp.up_proj.weight.data[3, 5] += 0.001
    edited.config.rms_norm_eps = 0.1
    models = (llama, renamed, tuned, edited, copy.deepcopy(llama).bfloat16())
    assert [hits(model) for model in models] == [0, 16, 0, 0, 0]


def test_weights_that_change_in_place_are_noticed(llama, cached):
    model = copy.deepcopy(llama)
    with cached(model) as cache:
        check(cache, prompt(20))
        with torch.no_grad():
            model.model.layers[0].self_attn.k_proj.weight.neg_()
        check(cache, prompt(20))
        check(cache, prompt(20), memory=16)


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("position_ids", {"position_ids": torch.arange(20)[None] * 2}),
        ("inputs_embeds", {"inputs_embeds": torch.ones(1, 20, 64)}),
        ("attention_mask", {"attention_mask": (torch.arange(20) != 4).long()[None]}),
        ("attention_mask", {"pad_token_id": prompt(20)[4]}),
        ("cache_implementation", {"cache_implementation": "dynamic"}),
        ("output_hidden_states", {"output_hidden_states": True}),
        ("use_cache", {"use_cache": False}),
        ("assisted_generation", {"prompt_lookup_num_tokens": 2}),
    ],
)
def test_other_calls_neither_read_nor_write(llama, cached, reason, options):
    with cached(llama) as cache:
        for memory in (0, 16):
            with pytest.warns(UserWarning, match=reason):
                check(cache, prompt(20), **options)
            check(cache, prompt(20), memory=memory)


def test_dropout_is_not_cached(cached):
    model = build("gpt2").train()
    with cached(model) as cache, pytest.warns(UserWarning, match="training mode"):
        check(cache, prompt(20))


def test_a_failed_call_holds_nothing_and_a_closed_cache_says_so(llama, cached):
    with cached(llama) as cache:
        with pytest.raises(IndexError):
            cache.generate(torch.tensor([[*prompt(20), 9999]]), max_new_tokens=1)
        check(cache, prompt(20))
    with pytest.raises(ValueError, match="closed"):
        check(cache, prompt(20))


@pytest.mark.parametrize(
    ("kind", "config", "message"),
    [
        ("moshi", {"ffn_dim": 32, "head_dim": 8, "sliding_window": 8}, "its attention mask has none"),
        ("llama", LLAMA_LIKE | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic RoPE"),
        ("mamba", {}, "MambaForCausalLM: it computes other results when it goes on"),
        ("bert", {"intermediate_size": 32}, "BertLMHeadModel: it"),
        ("llama", LLAMA_LIKE | {"is_causal": False}, "not causal"),
        ("t5", {"factory": transformers.AutoModelForSeq2SeqLM, "d_ff": 32}, "T5ForConditionalGeneration: it"),
    ],
)
def test_other_models_are_refused_by_name(kind, config, message):
    with pytest.raises(ValueError, match=message):
        PrefixCache(build(kind, **config))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_new_process_hits_and_gives_the_same_tokens(name, tmp_path, monkeypatch):
    """The example, which never closes its cache, fills the default store."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    run = subprocess.run([sys.executable, EXAMPLE, name], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    cold, warm = (int(count) for count in re.findall(r"'memory': (\d+), 'storage': 0", run.stdout))
    assert cold == 0 and warm >= 256

    document = " ".join(f"Locker {number} holds {number * 7 % 23} keys." for number in range(48))
    ids = transformers.AutoTokenizer.from_pretrained(name)(f"{document}\nThe first locker").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    with PrefixCache(model, max_total_tokens=1024, hicache_storage_prefetch_policy="wait_complete") as cache:
        check(cache, ids, storage=warm, max_new_tokens=8)
