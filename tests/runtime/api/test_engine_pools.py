"""Pools that an engine owns."""

import threading

import pytest
import torch

from kvtier.runtime import Cache, KVSpec
from support.cluster import prompt
from support.engine import PAGE, SPEC, assert_idle, config, forget, forward, serve, tiers_of

A = prompt(9)


def stacked_tensors(pages=16):
    """As vLLM has them: for each layer [K and V, pages, tokens, heads, dim]."""
    return [tuple(torch.zeros(2, pages, PAGE, SPEC.heads, 4).transpose(2, 3)) for _ in range(SPEC.layers)]


def held(cache, tokens):
    lease = cache.open(tokens)
    lease.admit()
    lease.wait()
    return lease


@pytest.mark.parametrize("io_backend", ["direct", "kernel"])
def test_adopted_tensors_are_the_device_tier(tmp_path, io_backend):
    tensors = stacked_tensors()
    with Cache(SPEC, config(tmp_path, hicache_io_backend=io_backend), model_id="m", tensors=tensors) as cache:
        assert cache.layers[1][0].data_ptr() == tensors[1][0].data_ptr()
        serve(cache, A)
        serve(cache, prompt(64, seed=1))
        assert serve(cache, A) == (0, 8, 0)
        forget(cache)
        assert serve(cache, A) == (0, 0, 8)
        assert_idle(cache)


def test_pages_that_the_engine_chose(make_cache):
    tensors = stacked_tensors()
    cache = make_cache(tensors=tensors)
    with held(cache, A) as lease:
        forward(cache, A, 0, [5, 2, 9])
        assert lease.save_from([5, 2, 9]).wait() == 8
        assert lease.save_from([5, 2, 9]).wait() == 0
    written = cache.stats()["transfers"]["write"]
    assert written["bytes"] == 8 * SPEC.token_bytes and written["seconds"] > 0
    for served_by in (0, 8, 0), (0, 0, 8):
        for layer in tensors:
            for part in layer:
                part.zero_()
        with held(cache, A) as lease:
            assert tiers_of(lease) == served_by
            transfer = lease.load_into([7, 3])
            for index in range(SPEC.layers):
                transfer.wait_layer(index)
                assert tensors[index][1][7].view(torch.uint8).any()
            assert transfer.wait() == 8
        forward(cache, A[:8], 8, [7, 3])
        others = [page for page in range(16) if page not in (7, 3)]
        assert not any(part[others].view(torch.uint8).any() for layer in tensors for part in layer)
        forget(cache)


def test_a_load_can_start_after_the_engines_own_hit_and_a_save_can_add_output(make_cache):
    cache, done = make_cache(tensors=stacked_tensors()), threading.Event()
    longer = prompt(17)
    with held(cache, A) as lease:
        saving = lease.save_from([0, 1, 2, 3], longer, after=done)
        forward(cache, longer, 0, range(5))
        done.set()
    assert saving.wait() == 16
    with held(cache, longer) as lease:
        assert lease.load_into([11, 10], start=4).wait() == 8
        forward(cache, longer, 16, [0, 11, 10, 3, 4])
        for misuse, message in [
            (lambda: lease.load_into([1, 2], start=12), "not whole pages of the 16 cached"),
            (lambda: lease.load_into([1], start=1), "not whole pages"),
            (lambda: lease.load_into([1, 1]), "distinct"),
            (lambda: lease.load_into([16]), "engine's 16"),
            (lambda: lease.save_from([1]), "17 tokens exceed"),
            (lambda: lease.commit(longer), "no device tier"),
        ]:
            with pytest.raises(ValueError, match=message):
                misuse()


def test_mla_on_the_activations_of_a_deepseek_model(tmp_path):
    """Its latents are computed, cached, brought back from storage, and attended over."""
    from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

    torch.manual_seed(0)
    sizes = {
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
        "q_lora_rank": 16,
    }
    model = DeepseekV3ForCausalLM(
        DeepseekV3Config(
            vocab_size=256, hidden_size=32, intermediate_size=32, num_hidden_layers=2,
            first_k_dense_replace=2, num_attention_heads=4, num_key_value_heads=4,
            initializer_range=0.3, **sizes,
        )
    ).eval()  # fmt: skip
    tokens = prompt(33)
    positions = torch.arange(len(tokens))

    def logits(cache, lease):
        """The cached tokens are blanked out, so the last position is right only if their latents are."""
        cached, page, slot = (
            lease.cached_tokens,
            torch.tensor(lease.pages)[positions // PAGE],
            positions % PAGE,
        )

        def through(pool):
            def hook(module, inputs, latents):
                pool[page[cached:], 0, slot[cached:]] = latents[0, cached:]
                return pool[page, 0, slot][None]

            return hook

        hooks = [
            layer.self_attn.kv_a_proj_with_mqa.register_forward_hook(through(pool))
            for layer, (pool,) in zip(model.model.layers, cache.layers, strict=True)
        ]
        result = model(torch.tensor([[0] * cached + tokens[cached:]])).logits[0, -1]
        for hook in hooks:
            hook.remove()
        return result

    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0, -1]
        assert not torch.allclose(
            model(torch.tensor([[0] * 32 + tokens[32:]])).logits[0, -1], expected, atol=0.1
        )
        for served_by in (0, 0, 0), (0, 0, 32):
            with Cache(KVSpec.mla(2, 24, "float32"), config(tmp_path), model_id="deepseek") as cache:
                with cache.open(tokens) as lease:
                    lease.admit(len(tokens))
                    lease.wait()
                    assert tiers_of(lease) == served_by
                    torch.testing.assert_close(logits(cache, lease), expected)
                    lease.commit(tokens)
                assert_idle(cache)
