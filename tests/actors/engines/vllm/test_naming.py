"""What vLLM's pages are stored under, for configs that vLLM itself has made."""

import time
from types import SimpleNamespace

import pytest
import torch

from support.engines.vllm_stand_in import configure  # isort: skip

import vllm
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl
from vllm.v1.kv_cache_interface import AttentionSpec

from kvtier.actors.engines.vllm import naming
from support.models import tiny_model
from support.runners import Rig

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 8,
    "long_factor": [2.0] * 8,
    "original_max_position_embeddings": 128,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


def named(model, model_id=None, block=naming._PLAIN, **arguments):
    layers = [naming.LayerKV(f"layers.{index}.attn", "HASH", block) for index in range(2)]
    return naming.name_pages(*configure(model, model / "unused", **arguments), layers, model_id)


def test_what_does_not_shape_kv_keeps_the_servers_identity(model, monkeypatch):
    expected = (Rig(model).runner.fingerprint, "")
    assert named(model) == named(model, max_model_len=100) == named(model, tensor_parallel_size=2) == expected
    monkeypatch.setattr(vllm, "__version__", "99")
    assert named(model, layout="LBHNC", load_format="safetensors") == expected


def test_pages_of_its_own_layout_outlast_the_same(model, monkeypatch):
    before, unknown = named(model, block="packed"), named(model, block=None)
    assert before.unshared == unknown.unshared == "KV layout"
    assert named(model, block=None, tensor_parallel_size=2) != unknown
    monkeypatch.setattr(vllm, "__version__", "99")
    assert named(model, block="packed", tensor_parallel_size=2, max_model_len=100) == before
    assert named(model, block=None) != unknown


def test_what_shapes_kv_makes_another_identity(model):
    longrope = {"hf_overrides": {"rope_parameters": LONGROPE}}
    variants = [
        {},
        {"dtype": "bfloat16"},
        {"hf_overrides": {"rms_norm_eps": 0.1}},
        {"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}},
        {"dtype": "bfloat16", "quantization": "fp8"},
        {"block": "packed"},
        {"block": "packed with other scales"},
        longrope | {"max_model_len": 128},
        longrope | {"max_model_len": 129},
    ]
    names = [named(model, **each) for each in variants]
    assert len(set(names)) == len(variants)
    assert named(model, **longrope, max_model_len=190) == names[-1]


@pytest.mark.parametrize(
    ("rope", "has_changed"),
    [
        ({"rope_type": "proportional"}, False),
        ({"rope_type": "proportional", "factor": 2.0}, True),
        ({"rope_type": "dynamic", "factor": 2.0}, False),
        ({"rope_type": "dynamic", "factor": 2.0, "max_trained_positions": 1 << 20}, True),
    ],
)
def test_pages_of_vllm_0_35_hit_unless_its_rope_was_another(model, monkeypatch, rope, has_changed):
    overrides = {"rope_parameters": {"rope_theta": 1e4} | rope}
    now = named(model, hf_overrides=overrides)
    monkeypatch.setattr(naming, "IS_0_35", True)
    assert (named(model, hf_overrides=overrides) != now) == has_changed


@pytest.mark.parametrize("model_id", [None, "given"])
def test_dummy_weights_share_nothing(model, model_id):
    assert len({named(model, model_id, load_format=each) for each in ("auto", "dummy", "dummy")}) == 3


@pytest.mark.parametrize("model_id", [None, "given"])
def test_heads_that_are_kept_once_have_other_records_than_one_for_each_rank(model, model_id):
    config, kv_config = configure(model, model / "unused", tensor_parallel_size=2)
    config.parallel_config.tensor_parallel_size = 4  # each of whose ranks has one of the two heads
    layers = [naming.LayerKV(f"layers.{index}.attn", "HASH", naming._PLAIN) for index in range(2)]
    each, once = (naming.name_pages(config, kv_config, layers, model_id, replicas) for replicas in (1, 2))
    assert each != once and (once == named(model)) == (model_id is None)


def test_unknown_weights_ask_for_an_id(model, tmp_path):
    with pytest.raises(ValueError, match=r"--load-format sharded_state .* needs a model_id"):
        named(model, load_format="sharded_state")
    assert (
        named(model, "given", load_format="sharded_state") == named(model, "given") != named(model, "other")
    )
    config, kv_config = configure(tiny_model(tmp_path), tmp_path)
    time.sleep(0.02)
    tiny_model(tmp_path, seed=1)
    with pytest.raises(ValueError, match=r"has changed since .* needs a model_id"):
        naming.name_pages(config, kv_config, [], None)


def test_an_identity_with_an_id_is_as_it_was_released(model, monkeypatch):
    """Changing this value orphans every such store."""
    config, kv_config = configure(model, model / "unused")
    monkeypatch.setattr(vllm, "__version__", "0.35.0")
    monkeypatch.setattr(config.model_config.hf_config, "to_dict", lambda: {"_name_or_path": "a", "field": 1})
    identity = naming.name_pages(config, kv_config, [naming.LayerKV("0", "HASH", naming._PLAIN)], "given")
    assert identity == ("vllm/8c49ce8a935f3fbb8dc1f6c609583a9de569ac9a93d15ada2b4456cb101a69bd", "model_id")


def layout(write, pool):
    impl = SimpleNamespace(
        attn_type="decoder",
        head_size=16,
        kv_cache_dtype="auto",
        _is_per_token_head_quant=False,
        _set_kv_ptr_range=False,
    )
    impl.do_kv_cache_update = lambda *arguments: write(impl, *arguments)
    attention = SimpleNamespace(
        get_attn_backend=lambda: SimpleNamespace(get_name=str), impl=impl, act_dtype=pool.dtype
    )
    attention._k_scale = attention._v_scale = torch.ones(())
    spec, before = AttentionSpec(block_size=16, num_kv_heads=2, head_size=16, dtype=pool.dtype), pool.clone()
    found = naming.examine("layer", attention, spec, pool).layout
    assert torch.equal(pool, before)
    return found


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_vllms_triton_backend_has_the_servers_layout(dtype, monkeypatch):
    """Its own kernel, interpreted. The other backends' are compiled."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    for pool in (torch.randn(3, 2, 16, 32), torch.randn(3, 16, 2, 32).transpose(1, 2)):
        assert layout(TritonAttentionImpl.do_kv_cache_update, pool.to(dtype)) == naming._PLAIN


def test_other_layouts_are_told_apart():
    def writing(arrange):
        return lambda impl, layer, key, value, pool, slots: pool[1].copy_(
            arrange(key, value).reshape(2, 16, 32)
        )

    pool = torch.randn(3, 2, 16, 32)
    swapped = layout(writing(lambda k, v: torch.cat([v, k], -1).transpose(0, 1)), pool)
    halves = layout(writing(lambda k, v: torch.cat([k, v]).transpose(0, 1)), pool)
    assert len({swapped, halves, naming._PLAIN, None}) == 4
    assert layout(writing(lambda k, v: torch.stack([k, v])), pool) is None  # a head is not in one place
    assert layout(lambda *_: None, pool) is layout(None, pool) is None
