"""Which stored pages count as spoiled by an overflow."""

import pytest
import torch

from kvtier.runtime.config import StorageTuning
from kvtier.runtime.store.format import Format, Shape


def ends_in_nan(values):
    shape = Shape(1, [(len(values), str(values.dtype).removeprefix("torch."))])
    return Format(StorageTuning(), shape).ends_in_nan(memoryview(values.view(torch.uint8).numpy()))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"])
def test_a_page_that_ends_in_nan_is_spoiled(dtype):
    values = torch.randn(64, generator=torch.Generator().manual_seed(0)) * 100
    assert not ends_in_nan(values.to(getattr(torch, dtype)))
    values[-1] = torch.nan
    assert not ends_in_nan(values.to(getattr(torch, dtype))), "arbitrary bytes may look like one NaN"
    for nan in torch.nan, -torch.nan:
        values[-16:] = nan
        assert ends_in_nan(values.to(getattr(torch, dtype)))


def test_plain_bytes_are_never_spoiled():
    assert not ends_in_nan(torch.full((64,), 255, dtype=torch.uint8))
