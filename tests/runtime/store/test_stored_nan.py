"""Which stored pages count as spoiled by an overflow."""

import pytest
import torch

from kvtier.runtime.config import StorageTuning
from kvtier.runtime.store.format import Format, Shape


def ends_in_nan(values, declared=None, states=None):
    """With the dtypes of `states`, the values are a checkpoint's."""
    shape = Shape(1, [(len(values), declared or str(values.dtype).removeprefix("torch."))], states or ())
    payload = memoryview(values.view(torch.uint8).numpy())
    return Format(StorageTuning(), shape).ends_in_nan(payload, exact=states is not None)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"])
def test_a_page_that_ends_in_nan_is_spoiled(dtype):
    values = torch.randn(128, generator=torch.Generator().manual_seed(0)) * 100
    assert not ends_in_nan(values.to(getattr(torch, dtype)))
    values[-1] = torch.nan
    assert not ends_in_nan(values.to(getattr(torch, dtype))), "arbitrary bytes may look like one NaN"
    for nan in torch.nan, -torch.nan:
        values[-64:] = nan
        assert ends_in_nan(values.to(getattr(torch, dtype)))


def test_plain_bytes_are_never_spoiled():
    assert not ends_in_nan(torch.full((64,), 255, dtype=torch.uint8))


def test_nan_is_found_in_a_page_that_is_declared_wider_than_its_values():
    assert ends_in_nan(torch.full((64,), torch.nan, dtype=torch.float16), "float32")


def test_a_checkpoint_is_checked_unless_it_may_hold_integers():
    assert ends_in_nan(torch.full((64,), torch.nan, dtype=torch.float16), "uint8", ["float32", "float16"])
    assert not ends_in_nan(torch.full((64,), -1), "float16", ["float32", "int64"])
