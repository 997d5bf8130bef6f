import pytest
import torch

from kvtier.kernels import attention, native
from support.attention import FP8, VARIANTS, Case
from support.native import instructions  # noqa: F401
from support.runners import nan_pool

DECODES = [(1, 1), (1, 131), (1, 8)]
PREFILLS = [(5, 5), (1, 9), (270, 301), (2, 3)]
BOTH = pytest.mark.parametrize("shapes", [DECODES, PREFILLS], ids=["decode", "prefill"])
WIDE_VARIANTS = pytest.mark.parametrize(
    "variant",
    [
        {"scale": 0.3},
        *VARIANTS[1:6],
        {"page_size": 1, "heads": (7, 1), "dim": 80},
        {"page_size": 64, "heads": (3, 3), "dim": 128, "kv": torch.bfloat16},
        {"v_dim": 48, "scale": 0.1, "window": 700, "soft_cap": 5.0, "sinks": True},
        {"v_dim": 48, "heads": (50, 1), "window": 70, "sinks": True},
    ],
    ids=str,
)


@pytest.mark.usefixtures("instructions")
@WIDE_VARIANTS
def test_a_prefill_in_c_and_its_twin(variant):
    shapes = [(2, 2), (1, 70), (16, 16), (17, 64), (65, 65), (33, 129), (3, 800), (130, 333)]
    Case(shapes, dtype=torch.bfloat16, **variant).check(attention.attend)


def test_a_prefill_in_c_is_close_and_the_same_however_it_is_cut():
    if not attention._prefills_in_c(native.library()):
        pytest.skip("this machine has no such kernel")
    case = Case([(200, 1000)], dim=64, dtype=torch.bfloat16)
    whole = case.run(attention.attend)
    assert (whole - case.expected).norm() < 2**-8 * case.expected.norm()
    case.columns[0][0] += 131
    assert torch.equal(case.run(attention.attend)[-69:], whole[-69:])


@pytest.mark.usefixtures("instructions")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@WIDE_VARIANTS
def test_a_decode_in_c_and_its_twin(variant, dtype):
    lengths = (1, 15, 16, 17, 64, 65, 512, 513, 1100)
    Case([(1, length) for length in lengths], dtype=dtype, **variant).check(attention.attend)


def test_a_decode_in_c_is_the_same_on_any_number_of_threads(instructions):  # noqa: F811
    if not instructions:
        pytest.skip("torch promises no such thing")
    case, threads, results = Case([(1, 2000), (1, 3)]), torch.get_num_threads(), []
    for count in 1, 3, threads:
        torch.set_num_threads(count)
        results.append(case.run(attention.attend))
    assert torch.equal(results[0], results[1])


@pytest.mark.usefixtures("instructions")
@pytest.mark.parametrize("part", [0, 1], ids=["K", "V"])
@pytest.mark.parametrize("queries", [1, 5])
def test_a_nan_in_the_context_shows(part, queries):
    case = Case([(queries, 600)], dtype=torch.bfloat16)
    case.pools[part][case.columns[3][140], :, 1, 3] = torch.nan
    assert case.run(attention.attend)[-1, :, 3].isnan().all()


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
    monkeypatch.setattr(attention, "_best_dense", lambda dtype: attention._by_matmul)
    monkeypatch.setattr(native, "library", lambda: None)
    Case(shapes, dtype=dtype, kv=torch.bfloat16).check(attention.attend)


def test_whichever_way_wins_the_probe_of_native_bfloat16_is_right(monkeypatch):
    monkeypatch.setattr(attention, "cpu_has_bfloat16", lambda: True)
    monkeypatch.setattr(attention, "_PROBE_KEYS", 256)
    monkeypatch.setattr(native, "library", lambda: None)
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
