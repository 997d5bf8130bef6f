import pytest
import torch

from kvtier.kernels.product import MOST_ROWS, few_rows
from support.native import instructions  # noqa: F401


@pytest.mark.parametrize("shape", [(16, 32), (48, 96), (1040, 576)], ids=str)
def test_a_product_is_the_rounded_exact_one(shape, instructions):  # noqa: F811
    generator = torch.Generator().manual_seed(0)
    # Whole numbers, so that the sums are exact in float32 and only their rounding is at stake.
    weight, x = (
        torch.randint(-9, 10, size, generator=generator) for size in (shape, (MOST_ROWS, 2 * shape[1]))
    )
    for bias in None, weight[:, 0].bfloat16():
        product = few_rows(weight.bfloat16(), bias)
        assert bool(product) == bool(instructions)
        for rows in range(1, MOST_ROWS + 1) if product else ():
            exact = x[:rows, ::2] @ weight.T + (0 if bias is None else weight[:, 0])
            assert torch.equal(product(x.bfloat16()[:rows, ::2]), exact.bfloat16())


def test_what_the_kernel_cannot_take_never_reaches_it():
    for weight in torch.ones(16, 32), torch.ones(17, 32).bfloat16(), torch.ones(16, 48).bfloat16():
        assert few_rows(weight, None) is None
    if product := few_rows(torch.ones(16, 32).bfloat16(), None):
        for x in torch.ones(1, 32), torch.ones(1, 16).bfloat16(), torch.ones(MOST_ROWS + 1, 32).bfloat16():
            with pytest.raises(ValueError, match="cannot multiply"):
                product(x)
