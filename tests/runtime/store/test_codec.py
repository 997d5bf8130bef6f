"""The int8 codec on bytes."""

import pytest
import torch

from kvtier.backends import BackendError
from kvtier.runtime.store.codec import Int8


def raw(*tensors):
    return memoryview(bytearray(b"".join(each.contiguous().view(torch.uint8).numpy() for each in tensors)))


def through(codec, payload):
    """The code, and what it decodes to."""
    code, decoded = memoryview(bytearray(codec.code_bytes)), memoryview(bytearray(len(payload)))
    assert codec.encode(payload, code)
    codec.decode(code, decoded)
    return code, decoded


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(("tokens", "dim"), [(4, 3), (5, 16), (64, 64), (1024, 300)])
def test_each_value_is_near_and_a_second_pass_changes_nothing(name, tokens, dim):
    dtype, random = getattr(torch, name), torch.Generator().manual_seed(tokens)
    limits, codec = torch.finfo(dtype), Int8(tokens, [(dim, name)] * 3)
    for _ in range(max(1, 2000 // tokens // dim * 4)):
        least, most = (-26, 15) if name == "float16" else (-135, 127)
        scales = 2.0 ** torch.randint(least, most, (3, 1, dim), generator=random).double()
        values = (torch.randn(3, tokens, dim, generator=random) * scales).clamp(limits.min, limits.max)
        values[0, :, 0], values[1, 0, 0], values[1, 1, 0], values[2, 0] = (
            0,
            limits.max,
            limits.min,
            -values[2, 1],
        )
        values = values.to(dtype)
        code, decoded = through(codec, raw(values))
        found = torch.frombuffer(decoded, dtype=dtype).view(values.shape).double()
        step = values.double().abs().amax(1, keepdim=True) / 128
        assert ((found - values.double()).abs() <= 1.5 * step + max(limits.tiny * limits.eps, 2**-100)).all()
        again = through(codec, decoded)
        assert again[1] == decoded and (again[0] == code or name == "float16")  # whose subnormals are coarse


def test_the_mean_error_is_a_quarter_of_a_step_of_each_channel():
    values = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0)) * 1.3 ** torch.arange(64)
    decoded = through(Int8(64, [(64, "float32")] * 2), raw(values))[1]
    errors = (torch.frombuffer(decoded, dtype=torch.float32).view(values.shape) - values).abs()
    assert (errors / values.abs().amax(1, keepdim=True) * 128).mean() == pytest.approx(0.25, abs=0.01)


def test_parts_that_are_no_wide_floats_stay_exact():
    latent, index = torch.randn(8, 6).bfloat16(), torch.arange(8 * 40, dtype=torch.int32).to(torch.uint8)
    codec = Int8(8, [(6, "bfloat16"), (40, "float8_e4m3fn")] * 2)
    decoded = through(codec, raw(latent, index, latent, index.flip(0)))[1]
    assert decoded[96:416] == raw(index) and decoded[512:] == raw(index.flip(0))
    assert torch.allclose(
        torch.frombuffer(decoded[416:512], dtype=torch.bfloat16), latent.flatten(), atol=0.1
    )


@pytest.mark.parametrize("value", ["nan", "inf", "-inf"])
@pytest.mark.parametrize("token", range(5))
def test_a_value_that_is_not_finite_is_refused(value, token):
    codec, values = Int8(5, [(4, "bfloat16")] * 2), torch.ones(2, 5, 4, dtype=torch.bfloat16)
    values[1, token, 2] = float(value)
    assert not codec.encode(raw(values), memoryview(bytearray(codec.code_bytes)))


@pytest.mark.parametrize(
    ("tokens", "name"), [(64, "float8_e4m3fn"), (64, "uint8"), (1, "float32"), (2, "float16")]
)
def test_pages_on_which_it_saves_nothing_are_refused(tokens, name):
    with pytest.raises(BackendError, match=f"'codec'.*{tokens} tokens of {name}"):
        Int8(tokens, [(64, name)])
