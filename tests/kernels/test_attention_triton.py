"""Each kernel against its twin: in Triton's interpreter, and on a card where there is one."""

import contextlib

import pytest
import torch

from kvtier.kernels import attention as reference
from support.attention import FP8, VARIANTS, Case
from support.mutants import plant
from support.runners import interpreted_attention, nan_pool

pytest.importorskip("triton")

from kvtier.kernels import attention_triton as kernels
from kvtier.kernels.attention_check import find_fault
from support.kernels import ARCHITECTURES, compile_launches

DECODE, SPLIT_PREFILL, PREFILL = [(1, 1), (1, 300)], [(9, 260)], [(50, 70), (1, 9), (3, 3)]
ALL = pytest.mark.parametrize("shapes", [DECODE, SPLIT_PREFILL, PREFILL], ids=["decode", "split", "prefill"])
SHARED_MEMORY_BYTES = 99 * 1024  # sm_86, sm_89 and sm_120


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    with interpreted_attention(monkeypatch) if request.param == "cpu" else contextlib.nullcontext():
        yield request.param


def check(case):
    case.check(kernels.attend, case.run(reference.attend))


@ALL
def test_attention_over_uneven_pages_groups_and_dimensions(shapes, device):
    check(Case(shapes, page_size=3, heads=(6, 2), dim=24, device=device))


@ALL
@pytest.mark.parametrize(
    "variant",
    [*(pytest.param(each, marks=pytest.mark.slow) for each in VARIANTS[:-1]), VARIANTS[-1]],
    ids=str,
)
def test_scales_windows_caps_sinks_and_widths(shapes, variant, device):
    check(Case(shapes, page_size=3, heads=(2, 1), device=device, **variant))


@pytest.mark.parametrize(
    ("dtype", "kv", "page_size"),
    [(torch.float16, None, 1), (torch.float32, torch.bfloat16, 16), (torch.float16, FP8, 64)],
    ids=str,
)
def test_attention_in_other_dtypes(dtype, kv, page_size, device):
    check(Case([(2, 70)], page_size, (1, 1), dtype=dtype, kv=kv, device=device))


@pytest.mark.parametrize("kv", [torch.float32, torch.float16, FP8], ids=str)
def test_a_write_leaves_the_same_bytes(kv, device):
    """The values are all of e4m3, the ties between them, their near neighbours, and some beyond its range."""
    exact = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (exact[1:] + exact[:-1]) / 2
    values = torch.cat(
        [exact, ties, ties * 1.0001, ties * 0.9999, torch.tensor([449, 470, 1e6, 1e-9, 1e-40])]
    )
    k = values.view(5, 3, 34).to(device)
    v = torch.cat([-k, k], dim=1)[:, :3]
    places = torch.tensor([[2, 0, 2, 3, 1], [0, 1, 2, 2, 0]], dtype=torch.int32, device=device)
    results = []
    for write in reference.write_kv, kernels.write_kv:
        layers = nan_pool(4, 3, 2, 3, 34, kv, device)
        write(k, v, *layers[1], *places)
        results.append(torch.stack([pool.view(torch.uint8) for layer in layers for pool in layer]))
    assert torch.equal(*results)


@pytest.mark.parametrize("kv", [torch.float16, FP8], ids=str)
def test_nan_is_neither_written_nor_read_as_a_number(kv, device):
    """Or the check of a page, and of the logits, would pass."""
    k_pool, v_pool = (pool.zero_() for pool in nan_pool(1, 1, 1, 1, 16, kv, device)[0])
    zero, one = torch.tensor([[0], [1]], dtype=torch.int32, device=device).split(1)
    k, out = torch.ones(1, 1, 16, device=device), torch.zeros(1, 1, 16, device=device)
    kernels.write_kv(k, k * torch.nan, k_pool, v_pool, zero[0], zero[0])
    assert v_pool.float().isnan().all() and k_pool.float().equal(k[None])
    sequences = reference.Sequences(torch.cat([zero[0], one[0]]), one[0], zero[0], zero[0], 1)
    kernels.attend(k, k_pool, v_pool, sequences, out)
    assert out.isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("page_size", [1, 64, 1024])
@pytest.mark.parametrize("kv", [None, FP8], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_warm_up_check_passes_at_real_sizes(dtype, kv, page_size):
    assert find_fault(32, dtype, nan_pool(2, 8, 2, page_size, 128, kv or dtype, "cuda")[1][0]) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "kv", "page_size"), [(torch.float16, FP8, 1), (torch.float32, torch.float32, 512)], ids=str
)
def test_the_warm_up_check_passes_and_leaves_the_pool_alone(dtype, kv, page_size, device):
    pool = nan_pool(1, 1, 2, page_size, 16, kv, device)[1][0]
    assert find_fault(2, dtype, pool) is None
    assert pool.float().isnan().all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launch", "old", "new", "fault"),
    [
        ("write_kv", "(k, v, k_pool, v_pool,", "(k, k, k_pool, v_pool,", "writes wrong KV"),
        ("write_kv", "[(tokens,)]", "[(tokens - 1,)]", "writes wrong KV"),
        ("attend", "longest, splits),", "longest, 1),", "attends wrongly in a decode"),
        ("attend", "[(count * longest, heads)]", "[(count, heads)]", "attends wrongly in a split prefill"),
        (
            "attend",
            "LOG2_E=math.log2(math.e)",
            "LOG2_E=(math.log2(math.e) if split else 1)",
            "attends wrongly in a prefill",
        ),
    ],
)
def test_the_warm_up_check_sees_a_fault_in_each_kernel(launch, old, new, fault, monkeypatch):
    plant(monkeypatch, getattr(kernels, launch), old, new)
    with interpreted_attention(monkeypatch):
        assert find_fault(2, torch.float16, nan_pool(1, 1, 2, 16, 16, torch.float16)[1][0]) == fault


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize(
    ("dtype", "kv"), [(torch.bfloat16, None), (torch.bfloat16, FP8), (torch.float32, None)], ids=str
)
@pytest.mark.parametrize(
    "shapes",
    [[(1, 20000)], [(1, n) for n in range(1, 900, 7)], [(32, 4128)], [(1100, 1500), (7, 7)]],
    ids=len,
)
def test_attention_at_real_sizes(shapes, dtype, kv, dim):
    Case(shapes, 64, (32, 8), dim, dtype, kv, "cuda").check(kernels.attend)


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    pool = torch.empty(2100, 1, 1024, 2, 4, 128, dtype=torch.bfloat16, device="cuda")
    pools = pool[:, :, -1, 0], pool[:, :, -1, 1]
    v = torch.randn(1, 1, 128, device="cuda").bfloat16()
    zero, one, page, bounds = (torch.tensor(x, device="cuda").int() for x in ([0], [1], [2099], [0, 1]))
    out = torch.empty_like(v)
    kernels.write_kv(v, v, *pools, page, zero)
    kernels.attend(v, *pools, reference.Sequences(bounds, one, zero, page, 1), out)
    assert torch.equal(pools[1][2099, 0, 0], v[0, 0])
    assert torch.equal(out, v)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    ("dtype", "kv"), [(torch.bfloat16, None), (torch.bfloat16, FP8), (torch.float32, None)], ids=str
)
def test_all_kernels_compile(architecture, dtype, kv, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(kernels, "_card", lambda device: (1, architecture >= 89))
    compiled = compile_launches(monkeypatch, architecture, kernels._write_kv, kernels._attend, kernels._merge)
    for shapes in DECODE, [(7, 20)], SPLIT_PREFILL, PREFILL, [(1, 5)] * 16:
        case = Case(shapes, 64, (8, 2), 128, dtype, kv)
        case.run(kernels.attend)
    kernels.write_kv(case.q[:, :2], case.q[:, 2:4], *case.pools, *torch.zeros(2, 20, dtype=torch.int32))
    # The check must run the very kernels that serve. None runs here, so its comparisons are made to pass.
    served = len(compiled)
    monkeypatch.setattr(kernels, "_card", lambda device: (132, architecture >= 89))
    for name in "equal", "allclose":
        monkeypatch.setattr(torch, name, lambda *_: True)
    find_fault(8, dtype, case.pools[0])
    assert {kernel.hash for kernel in compiled[served:]} == {kernel.hash for kernel in compiled[:served]}
    # The five that the warm-up compiles: the write, the merge, and attention for decodes, split and not.
    assert len({kernel.hash for kernel in compiled}) == 5
    for shapes in DECODE, PREFILL:
        Case(shapes, 64, (8, 2), 192, dtype, kv, **VARIANTS[-1] | {"v_dim": 128}).run(kernels.attend)
    for kernel in compiled:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_MEMORY_BYTES
        assert "tf32" not in kernel.asm["ptx"]
