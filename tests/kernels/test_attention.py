import pytest
import torch

from kvtier.kernels import attention
from support.attention import FP8, VARIANTS, Case
from support.runners import nan_pool

DECODES = [(1, 1), (1, 131), (1, 8)]
PREFILLS = [(5, 5), (1, 9), (270, 301), (2, 3)]
BOTH = pytest.mark.parametrize("shapes", [DECODES, PREFILLS], ids=["decode", "prefill"])


@BOTH
@pytest.mark.parametrize("page_size", [1, 3, 64])
@pytest.mark.parametrize("heads", [(6, 2), (2, 2), (4, 1)], ids=str)
def test_any_page_size_and_grouping(shapes, page_size, heads):
    Case(shapes, page_size, heads).check(attention.attend)


@BOTH
@pytest.mark.parametrize(
    ("dtype", "kv"),
    [
        (torch.bfloat16, None),
        (torch.float16, torch.float32),
        (torch.float32, torch.bfloat16),
        (torch.float32, FP8),
    ],
    ids=str,
)
def test_any_dtype(shapes, dtype, kv):
    Case(shapes, dtype=dtype, kv=kv).check(attention.attend)


@BOTH
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_products_that_a_gpu_without_triton_uses(shapes, dtype, monkeypatch):
    monkeypatch.setattr(attention, "_best_dense", lambda dtype: attention._by_products)
    Case(shapes, dtype=dtype, kv=torch.bfloat16).check(attention.attend)


def test_whichever_way_wins_the_probe_of_native_bfloat16_is_right(monkeypatch):
    monkeypatch.setattr(attention, "cpu_has_bfloat16", lambda: True)
    monkeypatch.setattr(attention, "_PROBE_KEYS", 256)
    dense = attention._best_dense.__wrapped__(torch.bfloat16)
    monkeypatch.setattr(attention, "_best_dense", lambda dtype: dense)
    Case([(9, 20)], dtype=torch.bfloat16).check(attention.attend)


@pytest.mark.parametrize(("kv", "limit"), [(FP8, 448), (torch.float16, 65504)], ids=str)
def test_a_write_saturates_and_touches_nothing_else(kv, limit):
    other, pools = nan_pool(3, 1, 2, 2, 2, kv)
    fresh = torch.tensor([[[1e6, -1e6]]])
    attention.write_kv(fresh, -fresh, *pools, torch.tensor([1]), torch.tensor([1]))
    assert [pool[1, 0, 1].tolist() for pool in pools] == [[limit, -limit], [-limit, limit]]
    assert sum(int((~pool.float().isnan()).sum()) for pool in (*other, *pools)) == 4


@BOTH
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_scales_windows_caps_sinks_and_widths(shapes, variant, dtype):
    Case(shapes, page_size=3, dtype=dtype, **variant).check(attention.attend)


def test_a_pool_of_broken_vectors_is_refused():
    case = Case(DECODES)
    case.pools = [torch.zeros(40, 2, 4, 32)[..., ::2]] * 2
    with pytest.raises(ValueError, match="not contiguous"):
        case.run(attention.attend)
