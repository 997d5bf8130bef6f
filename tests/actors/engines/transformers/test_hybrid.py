"""Models with windows and with recurrent state. Their windows are 24 tokens, and pages 16."""

import copy
import functools

import pytest
import torch
import transformers

from kvtier.actors.engines.transformers.model import examine
from support import architectures
from support.cluster import prompt
from support.prefix_cache import cache_of, check, check_a_chat, pool_tokens

pytestmark = pytest.mark.filterwarnings("error:kvtier")

tiny = functools.cache(architectures.tiny)
KINDS = ["gemma3_text", "qwen3_5_text"]


@pytest.fixture(params=KINDS)
def cache(request, tmp_path):
    model = tiny(request.param)
    with cache_of(model, tmp_path, max_total_tokens=pool_tokens(model)) as cache:
        yield cache


@pytest.mark.parametrize("kind", [*KINDS, "gpt_oss", "qwen3_next", "qwen3_5", "gemma4_text", "mistral"])
def test_a_chat_resumes_from_memory_and_from_storage(kind, tmp_path):
    spec = check_a_chat(tiny(kind), tmp_path)
    assert spec.states and spec.paged == (kind != "mistral")


@pytest.mark.parametrize("window", [15, 16, 17, 18, 33])
def test_a_hit_below_at_and_above_the_window(window, tmp_path):
    with cache_of(tiny("gemma3_text", sliding_window=window), tmp_path, max_total_tokens=512) as cache:
        for length, memory in ((17, 0), (18, 16), (32, 16), (33, 32), (49, 32), (50, 48)):
            check(cache, prompt(length), memory=memory, max_new_tokens=1)


def test_a_window_as_long_as_the_context_is_kept_in_pages(tmp_path):
    model = tiny("gemma3_text", sliding_window=64, max_position_embeddings=64)
    with cache_of(model, tmp_path) as cache:
        assert not cache._cache.spec.states
        check(cache, prompt(40))
        check(cache, prompt(20), memory=16)
        for _ in range(2):  # beyond the context, its layers no longer have every token
            check(cache, prompt(80), memory=32)


def test_a_host_tier_serves_what_the_pool_has_lost(tmp_path):
    settings = {"max_total_tokens": 160, "hicache_ratio": 8, "radix_eviction_policy": "lru"}
    with cache_of(tiny("gemma3_text"), tmp_path, **settings) as cache:
        for seed in range(3):
            check(cache, prompt(60, seed))
        check(cache, prompt(60, 0), memory=48)
        assert cache._cache.stats()["requests"]["hit_tokens"]["host"] == 48


def test_the_third_request_on_a_shared_start_hits_it(cache):
    check(cache, prompt(50) + prompt(45, seed=1))
    check(cache, prompt(50) + prompt(45, seed=2))
    assert cache.miss_reason == "no_checkpoint"
    check(cache, prompt(50) + prompt(45, seed=3), memory=48)


def test_a_turn_hits_though_its_template_rewrites_the_end_of_the_last(cache):
    check(cache, prompt(50), max_new_tokens=20)
    check(cache, prompt(46) + prompt(30, seed=1), memory=32)


def test_a_call_can_only_warm(cache):
    ids = torch.tensor([prompt(48)])
    assert cache.generate(ids, max_new_tokens=0) is ids
    check(cache, prompt(48) + prompt(5, seed=1), memory=48)
    with pytest.raises(ValueError, match="cannot cache this call: it has position_ids"):
        cache.generate(ids, max_new_tokens=0, position_ids=ids)


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}])
def test_beams_and_samples(cache, options):
    turn = check(cache, prompt(30), **options)
    check(cache, prompt(30), memory=16, **options)
    check(cache, turn + prompt(5), memory=16 if "num_beams" in options else 32)


def test_a_row_that_ends_early_keeps_the_checkpoint_of_its_own_answer(cache):
    ids = torch.tensor([prompt(30), prompt(30, seed=1)])
    answer = cache._model.generate(ids[:1], max_new_tokens=5, do_sample=False)[0].tolist()
    check(cache, ids, max_new_tokens=24, eos_token_id=answer[-1], pad_token_id=0)
    check(cache, answer + prompt(20, seed=2), memory=32)


def test_a_row_that_a_criterion_ends_keeps_it_too(cache):
    def stop(ids, scores, **_):
        return torch.tensor([ids.shape[1] >= 35, False])

    ids = torch.tensor([prompt(30), prompt(30, seed=1)])
    turn = check(cache, ids, max_new_tokens=24, eos_token_id=319, pad_token_id=0, stopping_criteria=[stop])
    check(cache, turn[:35] + prompt(20, seed=2), memory=32)


def test_an_answer_longer_than_the_pool_is_cached_in_part(tmp_path):
    model = tiny("gemma3_text")
    pages = 2 + 2 * examine(model).layout.spec.checkpoint_pages(architectures.WINDOW, 16)
    with cache_of(model, tmp_path, max_total_tokens=16 * pages) as cache:
        check(cache, check(cache, prompt(10), max_new_tokens=45), memory=32)


def test_a_damaged_checkpoint_falls_back_to_an_earlier_one(tmp_path):
    model = tiny("qwen3_5_text")
    with cache_of(model, tmp_path, max_total_tokens=pool_tokens(model)) as cache:
        check(cache, prompt(20))
        check(cache, prompt(44), memory=16)
        with cache._cache.open(prompt(44)) as lease:
            lease.admit(44)
            lease.wait()
            needle = cache._cache.read_state(lease.checkpoint_pages, 32)[0].numpy().tobytes()[:64]
    for file in tmp_path.rglob("*.slots"):
        file.write_bytes(file.read_bytes().replace(needle, bytes(64)))
    with cache_of(model, tmp_path, max_total_tokens=pool_tokens(model)) as cache:
        check(cache, prompt(44), storage=16)
        assert cache.miss_reason == "corrupt"
    with cache_of(model, tmp_path, max_total_tokens=pool_tokens(model)) as cache:
        check(cache, prompt(44), storage=32)


def in_bfloat16(kind):
    """With transformers' own small weights, under which a lost state changes less than rounding may."""
    config = tiny(kind).config
    torch.manual_seed(1)
    return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=torch.bfloat16).eval()


@pytest.mark.parametrize("kind", ["jamba", "recurrent_gemma"])
def test_a_model_that_loses_its_state_is_refused_in_bfloat16_too(kind):
    with pytest.raises(ValueError, match="other results when it goes on from a copy"):
        examine(in_bfloat16(kind))


@pytest.mark.parametrize("kind", [*KINDS, "qwen3_next", "mamba2"])
def test_the_others_are_taken_in_bfloat16(kind):
    assert examine(in_bfloat16(kind)).takes_padding
