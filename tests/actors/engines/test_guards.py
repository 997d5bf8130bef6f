"""The checks that the plug-ins share: of pages, of weights and of an engine's version."""

import configparser
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kvtier.actors.engines.checksum import checksum
from kvtier.actors.engines.finite import finite_check, kv_dtype
from kvtier.actors.engines.startup import SUPPORTED, require_supported

WIDE = [torch.float32, torch.bfloat16, torch.float16]


def page_of(*tensors):
    return torch.cat([tensor.view(torch.uint8) for tensor in tensors]).numpy().data


@pytest.mark.parametrize("dtype", WIDE)
def test_one_value_that_is_not_finite_is_found_anywhere(dtype):
    is_finite, limit = finite_check([dtype]), torch.finfo(dtype).max
    sound = torch.tensor([limit, -limit, 0, -0.0], dtype=dtype)
    assert is_finite(page_of(sound))
    for place in range(4):
        for value in (torch.nan, torch.inf, -torch.inf):
            assert not is_finite(page_of(sound.index_fill(0, torch.tensor(place), value)))


@pytest.mark.parametrize("dtype", [*WIDE, torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_vector_of_nan_is_found_among_other_dtypes(dtype):
    values, is_finite = torch.linspace(-300, 300, 4096), finite_check([dtype, torch.float32])
    assert is_finite(page_of(values, values.to(dtype)))
    assert not is_finite(page_of(values, torch.full([8], torch.nan).to(dtype)))


@pytest.mark.parametrize("name", ["float8_e4m3fnuz", "float8_e5m2fnuz"])
def test_amds_fp8_fails_exactly_where_torch_sees_nan(name):
    is_finite = finite_check([kv_dtype(torch.uint8, name)])
    pages = torch.arange(256, dtype=torch.uint8).diag().view(getattr(torch, name))
    assert [is_finite(page_of(page)) for page in pages] == pages.float().isfinite().all(1).tolist()


def test_bytes_are_checked_only_if_they_stand_for_fp8():
    page = page_of(torch.full([8], 0x7F, dtype=torch.uint8))
    passed = [finite_check([kv_dtype(torch.uint8, name)])(page) for name in ("fp8", "fp8_e5m2", "nvfp4")]
    assert passed == [False, False, True]


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("is_cpu", [True, False], ids=["cpu", "as on a gpu"])
def test_the_checksum_sees_one_bit_and_rows_that_trade_places(offset, is_cpu, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", is_cpu)
    weight = (
        torch.randn(300 * 128 + offset, generator=torch.manual_seed(0)).bfloat16()[offset:].view(300, 128)
    )
    found = [checksum([weight])]
    for row in (0, 150, 299):
        weight.view(torch.int16)[row, 5] ^= 1
        found.append(checksum([weight]))
        weight[[row, 7]] = weight[[7, row]]
        found.append(checksum([weight]))
    assert len(set(found)) == len(found) and checksum([weight.clone()]) == found[-1]


def test_the_checksum_sees_which_weights_are_tied_but_not_the_threads(monkeypatch):
    one, two = torch.randn(2, 100)
    found = [checksum(each) for each in ([one, two, one], [one, two, two], [two, one, one])]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    assert len(set(found)) == 3 and checksum([one, two, one]) == found[0]


def test_only_the_releases_in_the_extras_are_accepted():
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[3] / "setup.cfg")
    assert SUPPORTED == {"vllm": ("0.35", "0.36"), "sglang": ("1.0.1",)}
    extras = [setup["options.extras_require"][engine] for engine in SUPPORTED]
    assert extras == ["vllm>=0.35,<0.37", "sglang==1.0.1.*"]
    for engine, version in ("vllm", "0.35.1+cu129"), ("vllm", "0.36.0"), ("sglang", "1.0.1.post1"):
        require_supported(engine, version)
    for engine, version in ("vllm", "0.37.0"), ("vllm", "0.34.0"), ("sglang", "1.0.10"):
        with pytest.raises(ValueError, match=f"{engine} {version} is not supported"):
            require_supported(engine, version)


def test_a_thread_can_take_a_checksum_after_the_main_thread_has_ended():
    program = """
import threading, torch
from kvtier.actors.engines.checksum import checksum
threading.Thread(target=lambda: threading.main_thread().join() or print(checksum([torch.ones(3)]))).start()
"""
    run = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True)
    assert run.stdout == f"{checksum([torch.ones(3)])}\n", run.stderr
