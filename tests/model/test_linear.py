import pytest
import torch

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
