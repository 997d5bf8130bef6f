"""Which device a rank's model and pool lie on."""

from __future__ import annotations

import torch

from kvtier.runtime.config import CacheConfig
from kvtier.runtime.pools import cuda as driver


def find(name: str, gpu_index: int) -> torch.device:
    """Return the device that a `device` setting names, where `cuda` is the card at `gpu_index`.

    It creates no CUDA context, and raises ValueError if there is no such device.
    """
    gpus = 0 if name == "cpu" else torch.cuda.device_count()  # asks NVML, unlike is_available
    try:
        device = torch.device(("cuda" if gpus else "cpu") if name == "auto" else name)
    except RuntimeError:
        raise ValueError(f"device {name!r} is not one of auto, cpu, cuda or another torch device") from None
    if device.type != "cuda":
        return device
    index = gpu_index if device.index is None else device.index
    if not 0 <= index < gpus:
        raise ValueError(f"GPU {index} is needed, but torch sees {gpus} CUDA devices")
    return torch.device("cuda", index)


def choose(config: CacheConfig, local_rank: int, *, in_engine: bool) -> torch.device:
    """Find and claim a pool's device. In an engine's own process, a card that it has chosen comes first."""
    name = "cpu" if config.device == "auto" and not torch.cuda.is_available() else config.device
    chosen = _engine_gpu() if in_engine and not config.base_gpu_id else None
    device = find(name, chosen.index if chosen else config.base_gpu_id + local_rank)
    if driver.drives(device):
        driver.claim(device)
    return device


def _engine_gpu() -> torch.device | None:
    """Return the GPU that an engine in this process has selected, or None if it has selected none.

    Any use of any GPU initialises CUDA and leaves GPU 0 current, so only a context proves a selection.
    """
    if not torch.cuda.is_initialized():
        return None
    current = torch.device("cuda", torch.cuda.current_device())
    return None if driver.drives(current) and not driver.has_context(current) else current
