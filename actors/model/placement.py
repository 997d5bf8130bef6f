"""Turns the `auto` settings into a device and dtypes.

The answer depends only on the machine, never on a timing: several processes ask, and the store's
namespace follows from it.
"""

from __future__ import annotations

import functools
import logging
from dataclasses import dataclass
from types import ModuleType

import torch

from kvtier.actors.model.config import ModelError
from kvtier.actors.model.facts import ModelFacts
from kvtier.kernels import attention
from kvtier.kernels.attention import cpu_has_bfloat16
from kvtier.runtime.pools import devices
from kvtier.runtime.spec import dtype_name

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placement:
    """The device that a model runs on, and the dtypes of its weights and its KV."""

    device: torch.device
    dtype: torch.dtype
    kv_dtype: str

    @property
    def has_triton(self) -> bool:
        return uses_triton(self.device)

    @property
    def kernels(self) -> ModuleType:
        """The module whose `write_kv` and `attend` suit the device."""
        if not self.has_triton:
            return attention
        from kvtier.kernels import attention_triton

        return attention_triton


@functools.cache
def uses_triton(device: torch.device) -> bool:
    """Return whether this device is a card on which Triton works."""
    if device.type != "cuda":
        return False
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # builds Triton's C module
    except Exception as error:  # its build lets errors of many kinds through
        needs = "a C compiler and Python's headers"
        log.warning("the model runs much slower without Triton, which needs %s: %s", needs, error)
        return False
    return True


def resolve(facts: ModelFacts, device: str, dtype: str, kv_cache_dtype: str, gpu_index: int) -> Placement:
    """Resolve the settings of these names, whose dtypes are valid. This creates no CUDA context."""
    if device not in ("auto", "cpu", "cuda"):
        raise ModelError(f"--device {device} is not one of auto, cpu, cuda")
    try:
        place = devices.find(device, gpu_index)
    except ValueError as error:
        raise ModelError(str(error)) from None
    if dtype == "auto" and place.type == "cuda":  # float32 would halve the pool, and idle the tensor cores
        dtype = "float16" if facts.dtype == "float16" else "bfloat16"
    elif dtype == "auto":
        dtype = "bfloat16" if facts.dtype == "bfloat16" and cpu_has_bfloat16() else "float32"
    kv_dtype = dtype_name(dtype if kv_cache_dtype == "auto" else kv_cache_dtype)
    return Placement(place, getattr(torch, dtype_name(dtype)), kv_dtype)
