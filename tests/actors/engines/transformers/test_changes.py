"""A model that is changed in memory gives its own output, and shares no page with the clean model."""

import copy
import functools
import gc
import json
import operator
import site
import sys
import types
import warnings
from itertools import chain

import numpy as np
import peft
import pytest
import torch
from torch import nn
from transformers import DynamicCache
from transformers.models.llama import modeling_llama

from kvtier.actors.engines.transformers import PrefixCache, foreign_code, pages
from kvtier.actors.engines.transformers.model import fingerprint
from support import architectures
from support.cluster import prompt
from support.models import oracle, tiny_model
from support.prefix_cache import cache_of, check, pool_tokens

TOKENS = [*prompt(9), 300, *prompt(30, seed=1)]
LORA = {"r": 4, "lora_alpha": 32, "target_modules": ["k_proj", "v_proj"], "init_lora_weights": False}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return oracle(tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=2))


@pytest.fixture
def cached(tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "kvtier")
        yield functools.partial(cache_of, folder=tmp_path, max_total_tokens=512)


def attention(model):
    return model.model.layers[0].self_attn


def merge_an_adapter(model, patch):
    peft.get_peft_model(model, peft.LoraConfig(**LORA)).merge_and_unload().eval()


def edit_one_embedding(model, patch):
    model.model.embed_tokens.weight.data[300].neg_()


def swap_two_embeddings(model, patch):
    weight = model.model.embed_tokens.weight.data
    weight[[300, 301]] = weight[[301, 300]]


def edit_rope(model, patch):
    model.model.rotary_emb.inv_freq.mul_(0.5)


def edit_a_scale(model, patch):
    attention(model).scaling = 1.0


def edit_the_config(model, patch):
    model.config.num_hidden_layers = 1


def swap_an_activation(model, patch):
    model.model.layers[0].mlp.act_fn = nn.Tanh().eval()


def use_a_function_as_activation(model, patch, function=torch.tanh):
    del model.model.layers[0].mlp.act_fn
    model.model.layers[0].mlp.act_fn = function


def use_a_partial_as_activation(model, patch):
    use_a_function_as_activation(model, patch, functools.partial(torch.mul, other=2))


def use_an_object_as_activation(model, patch):
    use_a_function_as_activation(model, patch, operator.methodcaller("tanh"))


def change_the_dtype(model, patch):
    model.half()


def hook_one_token(model, patch):
    model.model.embed_tokens.register_forward_hook(lambda _, ids, out: out + (ids[0] == 300)[..., None])


def hook_all_modules(model, patch):
    def shift(module, inputs, output):
        return output + 1 if isinstance(module, nn.Embedding) else None

    patch.setattr(nn.modules.module, "_global_forward_hooks", {0: shift})


def replace_a_forward(model, patch):
    model.model.layers[0].mlp.act_fn.forward = functools.partial(torch.mul, other=2)


def wrap_a_forward(model, patch):
    mlp = model.model.layers[0].mlp
    mlp.forward = functools.wraps(mlp.forward)(lambda states, forward=mlp.forward: -forward(states))


def patch_a_class(model, patch):
    patch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, states: states)


def patch_a_function(model, patch):
    patch.setattr(modeling_llama, "rotate_half", lambda states: states)


def patch_in_a_librarys_function(model, patch):
    patch.setattr(modeling_llama, "rotate_half", torch.neg)


def patch_torch_from_an_installed_package(model, patch):
    package = types.ModuleType("faster_attention")
    package.__file__ = f"{site.getsitepackages()[0]}/faster_attention.py"
    exec("def attend(query, *more, **options): return query", vars(package))
    patch.setitem(sys.modules, package.__name__, package)
    patch.setattr(nn.functional, "scaled_dot_product_attention", package.attend)


def set_an_adapter(model, patch):
    wrapped = peft.get_peft_model(model, peft.LoraConfig(**LORA))
    wrapped.add_adapter("other", peft.LoraConfig(**LORA))
    wrapped.set_adapter("other")
    model.eval()


def train_one_layer(model, patch):
    attention(model).train().attention_dropout = 0.5


NAMED = [merge_an_adapter, edit_one_embedding, swap_two_embeddings, edit_rope, edit_a_scale]
NAMED += [edit_the_config, swap_an_activation, use_a_function_as_activation, change_the_dtype]
NAMED += [use_a_partial_as_activation]
UNCACHED = [hook_one_token, hook_all_modules, replace_a_forward, wrap_a_forward, patch_a_class]
UNCACHED += [patch_a_function, patch_in_a_librarys_function, set_an_adapter, train_one_layer]
UNCACHED += [patch_torch_from_an_installed_package, use_an_object_as_activation]


@pytest.mark.parametrize("is_early", [False, True], ids=["after", "before"])
@pytest.mark.parametrize("change", NAMED + UNCACHED)
def test_a_changed_model_shares_nothing_with_the_clean_one(clean, cached, change, is_early):
    with cached(clean) as cache:
        check(cache, TOKENS[:20])
    model = copy.deepcopy(clean)
    with pytest.MonkeyPatch.context() as patch:
        if is_early:
            change(model, patch)
        with cached(model) as cache:
            if not is_early:
                check(cache, TOKENS[:20], storage=16)
                change(model, patch)
            for memory in (0, 32):
                if change in UNCACHED:
                    with pytest.warns(UserWarning, match="kvtier does not cache this call"):
                        check(cache, TOKENS)
                elif change is change_the_dtype:  # a reused prefix rounds differently
                    cache.generate(torch.tensor([TOKENS]), max_new_tokens=1)
                    assert cache.cached_tokens == {"memory": memory, "storage": 0}
                else:
                    check(cache, TOKENS, memory=memory)
    with cached(clean) as cache:
        check(cache, TOKENS, storage=16)


@pytest.mark.parametrize("number", [np.float32, torch.tensor])
def test_settings_that_are_not_python_numbers_are_told_apart_by_value(clean, cached, number):
    for scale, storage in (0.5, 0), (1.5, 0), (0.5, 32):
        model = copy.deepcopy(clean)
        model.model.rotary_emb.attention_scaling = number(scale)
        with cached(model) as cache:
            check(cache, TOKENS, storage=storage)


def test_the_probe_sees_a_change_that_nothing_else_shows(clean, cached, monkeypatch):
    with cached(clean) as cache:
        check(cache, TOKENS)
        with monkeypatch.context() as patch, pytest.warns(UserWarning, match="computes other KV"):
            patch.setattr(modeling_llama, "rotate_half", torch.neg)
            check(cache, TOKENS)
        check(cache, TOKENS, memory=32)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return oracle(tiny_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=6))


def test_the_probe_runs_only_the_first_layers_and_still_sees_shared_code(deep, cached, monkeypatch):
    model, calls = copy.deepcopy(deep), []
    with cached(model) as cache:
        model.generate = cache.generate
        check(cache, TOKENS)
        update = DynamicCache.update
        with monkeypatch.context() as patch:
            patch.setattr(foreign_code, "_is_foreign", lambda module, is_strict: False)
            patch.setattr(
                DynamicCache, "update", lambda *args, **kw: calls.append(args[3]) or update(*args, **kw)
            )
            cache.generate(torch.tensor([TOKENS]), max_new_tokens=0)
        assert calls == [0, 1]
        monkeypatch.setattr(nn.functional, "silu", torch.tanh)
        with pytest.warns(UserWarning, match="computes other KV"):
            check(cache, TOKENS)


def test_the_probe_reaches_a_late_layer_of_another_kind(deep, cached, monkeypatch):
    model = copy.deepcopy(deep)
    model.model.layers[3].mlp.act_fn = nn.ReLU().eval()
    with cached(model) as cache:
        check(cache, TOKENS)
        monkeypatch.setattr(nn.functional, "relu", nn.functional.silu)
        with pytest.warns(UserWarning, match="computes other KV"):
            check(cache, TOKENS)


@pytest.mark.parametrize("kind", ["object", "tensor"])
def test_an_attribute_of_a_late_layer_that_no_id_describes_is_seen(deep, cached, kind):
    model = copy.deepcopy(deep)
    mlp = model.model.layers[4].mlp
    weight = mlp.up_proj.weight.data
    del mlp.act_fn, mlp.up_proj.weight
    mlp.act_fn, mlp.up_proj.weight = functools.partial(torch.mul, other=2), weight
    with cached(model) as cache:
        check(cache, TOKENS)
        if kind == "object":
            mlp.act_fn = functools.partial(torch.mul, other=-2)
        else:
            weight.data.neg_()
        for _ in range(2):
            with pytest.warns(UserWarning, match="computes other KV"):
                check(cache, TOKENS)


def test_pages_hit_again_once_a_change_is_undone(clean, cached):
    model = copy.deepcopy(clean)
    hook = attention(model).k_proj.register_forward_hook(lambda _, inputs, output: -output)
    with cached(model) as cache:
        hook.remove()
        check(cache, TOKENS)
        for storage in (0, 32):
            edit_one_embedding(model, None)
            check(cache, TOKENS, storage=storage)
        with torch.autocast("cpu"), pytest.warns(UserWarning, match="autocast"):
            check(cache, TOKENS)
        check(cache, TOKENS, memory=32)


def test_a_change_during_a_call_stores_nothing(clean, cached):
    model = copy.deepcopy(clean)

    def edit(ids, scores):
        if ids.shape[1] == 20:
            attention(model).k_proj.weight.data.neg_()
        return scores

    with cached(model) as cache:
        turn = cache.generate(torch.tensor([TOKENS[:20]]), max_new_tokens=20, logits_processor=[edit])
    with cached(clean) as cache:
        check(cache, turn)


def test_a_callback_of_the_garbage_collector_is_no_patch(clean, cached):
    """Libraries such as Hypothesis install one."""
    thresholds, phases = gc.get_threshold(), []
    gc.callbacks.append(callback := lambda phase, info: phases.append(phase))
    gc.set_threshold(10, 10_000, 10_000)
    try:
        with cached(clean) as cache:
            assert cache._version.model_id == fingerprint(clean)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(callback)
    assert phases and gc.isenabled()


def test_what_leaves_kv_alone_keeps_the_released_identity(clean, cached):
    model = copy.deepcopy(clean)
    model(torch.tensor([TOKENS]), output_hidden_states=True)  # transformers leaves its hooks behind
    model.set_attn_implementation("eager")
    model.gradient_checkpointing_enable()
    model.disable_input_require_grads()
    model.forward = torch.compile(model.forward, backend="eager")
    with cached(model) as cache:
        assert cache._version.model_id == fingerprint(clean)


def test_kv_that_is_not_finite_is_not_kept(clean, cached):
    model = copy.deepcopy(clean)
    model.model.embed_tokens.weight.data[300] = torch.inf
    sound = prompt(40, seed=2)
    with cached(model) as cache:
        for options in ({"max_new_tokens": 0}, {"max_new_tokens": 1}):
            cache.generate(torch.tensor([[*sound, 300, *prompt(9)]]), **options)
        assert all(part.isfinite().all() for layer in cache._cache.layers for part in layer)
        check(cache, sound)


@pytest.mark.parametrize("kind", ["llama", "mistral"], ids=["pages", "checkpoints"])
def test_nan_that_a_release_stored_is_a_miss_and_is_written_anew(cached, kind, monkeypatch):
    model, save = architectures.tiny(kind), pages.save
    cached = functools.partial(cached, max_total_tokens=pool_tokens(model))

    def save_nan(cache, row, tokens, paged):
        for tensor in chain(paged, *row.states.values()):
            tensor.fill_(torch.nan)
        with monkeypatch.context() as release:
            release.setattr(torch.Tensor, "isfinite", lambda tensor: torch.ones_like(tensor, dtype=bool))
            save(cache, row, tokens, paged)

    with cached(model) as cache, monkeypatch.context() as patch:
        patch.setattr(pages, "save", save_nan)
        cache.generate(torch.tensor([prompt(40)]), max_new_tokens=0)
    for storage in (0, 32):
        with cached(model) as cache:
            check(cache, prompt(40), storage=storage)
            assert cache.miss_reason == (None if storage else "corrupt")


@pytest.mark.parametrize("by_file", [False, True])
def test_variables_set_what_keywords_do_not(clean, tmp_path, monkeypatch, by_file):
    given = {
        "hicache_storage_backend": "none",
        "page_size": 8,
        "hicache_size": "1MiB",
        "max_total_tokens": "?",
    }
    given |= {"port": "the server's", "device": "cuda"}
    if by_file:
        (tmp_path / "kvtier.json").write_text(json.dumps(given))
        given = {"config": tmp_path / "kvtier.json"}
    for name, value in given.items():
        monkeypatch.setenv(f"KVTIER_{name.upper()}", str(value))
    with PrefixCache(clean, max_total_tokens=512) as cache:
        stats = cache._cache.stats()
    assert (stats["storage"]["backend"], stats["page_size"], stats["device"]["capacity"]) == ("none", 8, 512)
    assert stats["host"]["capacity"] == 2**20 // cache._cache.spec.token_bytes
    with pytest.raises(ValueError, match=r"(?i)max_total_tokens"):
        PrefixCache(clean)
    monkeypatch.setenv("KVTIER_HICACHE_STORAGE_BACKEN", "none")
    with pytest.raises(ValueError, match="did you mean KVTIER_HICACHE_STORAGE_BACKEND"):
        PrefixCache(clean, max_total_tokens=512)
