import pytest
import torch

from kvtier.kernels import pages as reference
from kvtier.runtime.pools.pool import Pool, split_parts
from kvtier.runtime.spec import KVSpec
from support.layouts import DEVICES, LAYOUTS, SPECS, engine_layers, needs_gpu, randomize, snapshot

pytest.importorskip("triton")

from kvtier.kernels import pages_triton
from support.kernels import ARCHITECTURES, compile_launches, interpret


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    if request.param == "cpu":
        interpret(monkeypatch, pages_triton, "move_pages")
        monkeypatch.setattr(pages_triton, "PROGRAMS", 3)
    return torch.device(request.param)


def check_against_twin(spec, page_size, layout, device, pages=(5, 2), slots=(7, 3), layers=None):
    """Both directions, on the last part, comparing every bit of both pools."""
    layers, pages, slots = layers or range(spec.layers), torch.tensor(pages), torch.tensor(slots)
    span = slice(layers.start, layers.stop)
    for scatter in False, True:
        results = []
        for use_kernel in (False, True):
            engine = engine_layers(spec, page_size, 9, layout, device)
            host = Pool.allocate(spec, page_size, 9, near=device)
            randomize(host.layers, seed=2)
            before = snapshot(engine + host.layers)
            views, packed = [layer[-1] for layer in engine], split_parts(spec, page_size, host.data)[-1]
            if use_kernel:
                pages_triton.PageKernel(views, packed, scatter=scatter)(
                    pages.to(device), slots.to(device), layers
                )
            else:
                reference.move(views[span], pages.to(device), packed[span], slots, scatter=scatter)
            results.append(snapshot(engine + host.layers))
        assert torch.equal(*results)
        assert not torch.equal(results[0], before)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(layout, device):
    check_against_twin(SPECS["mha-bfloat16-later-layers"], 4, layout, device)


@pytest.mark.parametrize(
    ("spec", "page_size"), list(zip(SPECS.values(), [1, 3, 2, 16, 1, 5], strict=True)), ids=SPECS
)
def test_any_kind_of_kv(spec, page_size, device):
    check_against_twin(spec, page_size, "NHD", device)


@pytest.mark.parametrize("page_size", [1, 5], ids=["several pages a tile", "several tiles a page"])
def test_ragged_tiles_and_a_range_of_layers(page_size, device, monkeypatch):
    monkeypatch.setattr(pages_triton, "TILE_WORDS", 32)
    spec = KVSpec.mha(4, 3, 6, "float32")
    check_against_twin(spec, page_size, "stacked-NHD", device, (8, 0, 4), (1, 8, 2), range(1, 3))


def test_a_tensor_at_an_odd_address_moves_in_narrow_words(device):
    spec = KVSpec.mla(1, 8, "float16")
    view = torch.arange(17, dtype=torch.float16, device=device)[1:].view(2, 1, 1, 8)
    host = Pool.allocate(spec, 1, 2, near=device)
    kernel = pages_triton.PageKernel([view], split_parts(spec, 1, host.data)[0], scatter=False)
    kernel(torch.tensor([0, 1], device=device), torch.tensor([1, 0], device=device), range(1))
    assert torch.equal(view.cpu().flip(0), host.layers[0][0])
    assert kernel.constants["DIM"] == 8


@pytest.mark.parametrize("card", [pytest.param("cuda", marks=needs_gpu)])
def test_offsets_beyond_32_bits(card):
    spec, last = KVSpec.mla(1, 1023, "uint8"), torch.tensor([4200], device=card)
    view = torch.zeros(4201, 1, 1024, 1023, dtype=torch.uint8, device=card)
    view[-1] = 7
    host = Pool.allocate(spec, 1024, 4201, near=view.device)
    pages_triton.PageKernel([view], split_parts(spec, 1024, host.data)[0], scatter=False)(
        last, last, range(1)
    )
    torch.cuda.synchronize()
    assert (host.data[-1] == 7).all()
    assert not host.data[:-1].any()


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("scatter", [False, True], ids=["gather", "scatter"])
@pytest.mark.parametrize(
    ("spec", "page_size"),
    [
        pytest.param(KVSpec.mha(2, 8, 128, "bfloat16"), 64, id="llama"),
        pytest.param(KVSpec.mla(2, 9, "float8_e4m3fn"), 1, id="bytes"),
    ],
)
def test_compiles_once_for_all_launches(spec, page_size, scatter, architecture, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compiled = compile_launches(monkeypatch, architecture, pages_triton.move_pages)
    views = [layer[0] for layer in engine_layers(spec, page_size, 1, "NHD")]
    packed = split_parts(spec, page_size, Pool.allocate(spec, page_size, 1).data)[0]
    kernel, ids = pages_triton.PageKernel(views, packed, scatter=scatter), torch.zeros(17, dtype=torch.int64)
    kernel(ids[:1], ids[:1], range(0))
    kernel(ids[1:], ids[1:], range(1, 2))
    with pytest.raises(RuntimeError, match="wrong bits"):  # nothing runs here
        kernel.check(split_parts(spec, page_size, Pool.allocate(spec, page_size, 3).data)[0])
    assert compiled[0] is compiled[1] is compiled[2]
    assert f".target sm_{architecture}" in compiled[0].asm["ptx"]
    assert compiled[0].asm["cubin"]
