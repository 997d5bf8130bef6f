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

log = logging.getLogger(__name__)

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_ALIASES = {"bf16": "bfloat16", "fp8_e4m3": "float8_e4m3fn"}


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    kv_dtype: str

    @property
    def has_triton(self) -> bool:
        return uses_triton(self.device)

    @property
    def kernels(self) -> ModuleType:
        """With `write_kv` and `attend`."""
        if not self.has_triton:
            return attention
        from kvtier.kernels import attention_triton

        return attention_triton


@functools.cache
def uses_triton(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # builds Triton's C module
    except Exception as error:  # its build lets errors of many kinds through
        log.warning(
            "the model runs much slower without Triton, which needs a C compiler and Python's headers: %s",
            error,
        )
        return False
    return True


def resolve(config: ModelFacts, device: str, dtype: str, kv_cache_dtype: str, gpu_index: int) -> Placement:
    """Creates no CUDA context."""
    if device not in ("auto", "cpu", "cuda"):
        raise ModelError(f"--device {device} is not one of auto, cpu, cuda")
    try:
        place = devices.find(device, gpu_index)
    except ValueError as error:
        raise ModelError(str(error)) from None
    dtype = _ALIASES.get(dtype, dtype)
    if dtype == "auto":
        if place.type == "cuda":  # float32 would halve the pool, and leave the tensor cores idle
            dtype = "float16" if config.dtype == "float16" else "bfloat16"
        else:
            dtype = "bfloat16" if config.dtype == "bfloat16" and cpu_has_bfloat16() else "float32"
    if dtype not in _DTYPES:
        raise ModelError(f"--dtype {dtype} is not one of auto, {', '.join(_DTYPES)}")
    kv_dtype = dtype if kv_cache_dtype == "auto" else _ALIASES.get(kv_cache_dtype, kv_cache_dtype)
    if kv_dtype not in (*_DTYPES, "float8_e4m3fn"):
        raise ModelError(f"--kv-cache-dtype {kv_dtype} is not one of auto, {', '.join(_DTYPES)}, fp8_e4m3")
    return Placement(place, _DTYPES[dtype], kv_dtype)
