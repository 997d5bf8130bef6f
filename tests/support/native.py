"""Each build of the C kernels that this CPU can run, and none."""

import functools
import os
import platform
import sys

import pytest
import torch

from kvtier.kernels import native

IS_X86_LINUX = (sys.platform, platform.machine()) == ("linux", "x86_64")
_RUNNABLE = {"AVX512": ("avx512", "avx2"), "AVX2": ("avx2",)}


@pytest.fixture(params=["avx512", "avx2", ""], ids=lambda name: name or "twin")
def instructions(request, monkeypatch):
    name = request.param
    if name and not (IS_X86_LINUX and name in _RUNNABLE.get(torch.backends.cpu.get_cpu_capability(), ())):
        pytest.skip(f"this machine has no {name}")
    if name and not native.library(name):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("the C kernels were not compiled")
    monkeypatch.setattr(native, "library", functools.partial(native.library, name) if name else lambda: None)
    return name
