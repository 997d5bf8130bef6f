"""A hybrid model's blocks as pages, in the layouts and block sizes that only vLLM's GPU backends choose."""

import dataclasses
import math

import pytest
import torch

from support.engines.vllm_stand_in import configure  # first, as it sets vLLM's environment

# isort: split
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.worker.utils import allocate_kv_cache

from kvtier.actors.engines.vllm.groups import Groups
from kvtier.runtime.config import StorageTuning
from kvtier.runtime.store.format import Format, Shape
from support.models import tiny_model


def full(spec):
    return FullAttentionManager.layer_config(spec)


def window(spec):
    return SlidingWindowManager.layer_config(spec, sliding_window=40)


def wide_window(spec):
    return window(dataclasses.replace(spec, num_kv_heads=2 * spec.num_kv_heads))


def allocated(folder, layers, layout):
    model = tiny_model(folder, architectures=["HashForCausalLM"])
    config, kv_config = configure(model, folder, layout=layout, layer=layers)
    layout = config.cache_config.get_resolved_kv_cache_layout()
    sizes = [group.block_size for group in kv_config.kv_cache_groups]
    return (
        Groups(config, kv_config),
        allocate_kv_cache(kv_config, torch.device("cpu"), layout, sizes),
        kv_config,
    )


@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC", "BLHNC", "BLNHC"])
@pytest.mark.parametrize(
    "layers",
    [[window, window, full] * 2, [wide_window, full] * 2, [full, full, window] * 2],
    ids=["2:1", "wide", "full"],
)
def test_a_page_is_one_whole_block_of_any_group_and_no_other(tmp_path, layers, layout):
    groups, tensors, kv_config = allocated(tmp_path, layers, layout)
    assert len(groups.block_sizes) > 1
    spec, views = groups.adopt(tensors, kv_config.num_blocks)
    for tensor in tensors.values():
        tensor.normal_()
    expected = {name: tensor.clone() for name, tensor in tensors.items()}
    for (view,) in views:
        view[7] = view[3]
    for name, tensor in expected.items():
        tensor[7] = tensor[3]
        assert torch.equal(tensors[name], tensor)
    tables = [range(100 * group + 1, 100 * group + 99) for group in range(len(groups.block_sizes))]
    for position in range(groups.step, 192, groups.step):
        assert len(groups.checkpoint(tables, position)) == spec.checkpoint_pages(position, groups.page_size)


@pytest.mark.parametrize("layers", [[window] * 2, [window, full] * 2], ids=["windows", "both"])
def test_the_store_takes_a_float16_block_of_nan_for_damage(tmp_path, layers):
    groups, tensors, kv_config = allocated(tmp_path, layers, "LBNHC")
    spec, _ = groups.adopt(tensors, kv_config.num_blocks)
    form = Format(StorageTuning(), Shape.of(spec, groups.page_size))
    for is_checkpoint in (False, True):
        for value in (65504.0, torch.nan):
            block = torch.full([256], value, dtype=torch.float16).view(torch.uint8).numpy().data
            assert form.ends_in_nan(block, is_checkpoint) == math.isnan(value)


def test_a_layout_that_scatters_a_block_is_refused(tmp_path):
    groups, tensors, kv_config = allocated(tmp_path, [window] * 2, "LHBNC")
    with pytest.raises(ValueError, match="this layout"):
        groups.adopt(tensors, kv_config.num_blocks)
