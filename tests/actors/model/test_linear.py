import functools
from types import SimpleNamespace

import pytest
import torch

from kvtier.actors.model import linear as layouts
from kvtier.actors.model.linear import linear


@pytest.mark.parametrize("rows", [1, 8, 9, 70])
@pytest.mark.parametrize(
    ("saved", "scale"),
    [(torch.float32, 0.05), (torch.bfloat16, 0.05), (torch.bfloat16, 1e-7), (torch.bfloat16, 1e6)],
    ids=["float32", "fits float16", "too small for float16", "too large for float16"],
)
def test_every_layout_keeps_float32_precision(rows, saved, scale):
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(shape, generator=generator) for shape in [(rows, 131), (301, 131), (301,)])
    weight, bias = (weight * scale).to(saved).float(), bias * scale
    expected = x.double() @ weight.double().T + bias
    result = linear(weight, bias, may_copy=True)(x)
    torch.testing.assert_close(result.double(), expected, atol=1e-4 * scale, rtol=0)


@pytest.mark.parametrize("rows", [0, 1, 3, 4])
def test_a_bfloat16_product_is_the_same_on_either_side_of_the_decode_kernel(rows):
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randint(-1, 2, (count, 96), generator=generator).bfloat16() for count in (rows, 48))
    assert torch.equal(linear(weight, weight[:, 0], may_copy=True)(x), x @ weight.T + weight[:, 0])


@pytest.fixture
def untried(monkeypatch):
    monkeypatch.setattr(layouts, "_works", functools.cache(layouts._works.__wrapped__))
    monkeypatch.setattr(layouts.platform, "machine", lambda: "x86_64")


def check_products(dtype):
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randint(-2, 3, (rows, 40), generator=generator).to(dtype) for rows in (20, 50))
    for _ in range(2):
        product = linear(weight, None, may_copy=True)
        for rows in x[:1], x:
            assert torch.equal(product(rows), rows @ weight.T)


def test_bfloat16_works_whether_or_not_this_cpu_can_pack_it(untried, monkeypatch):
    monkeypatch.setattr(layouts, "cpu_has_bfloat16", lambda: True)
    check_products(torch.bfloat16)


@pytest.mark.parametrize("namespace", ["mkldnn", "quantized"])
def test_a_torch_without_the_private_operations_warns_once(untried, namespace, monkeypatch, caplog):
    monkeypatch.setattr(torch.ops, namespace, SimpleNamespace())
    check_products(torch.float32)
    assert caplog.text.count("cannot pack") == 1


def test_a_layout_that_gives_wrong_products_is_not_used(untried, monkeypatch, caplog):
    monkeypatch.setattr(layouts, "_by_onednn", lambda weight, bias: lambda x: x @ weight.T + 1)
    check_products(torch.float32)
    assert "its product is wrong" in caplog.text
