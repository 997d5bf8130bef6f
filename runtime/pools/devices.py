"""Which device a rank's pool lies on."""

from __future__ import annotations

import torch

from kvtier.runtime.config import CacheConfig
from kvtier.runtime.pools import cuda as driver


def choose(config: CacheConfig, local_rank: int, *, in_engine: bool) -> torch.device:
    """The settings decide. Only in an engine's own process does a card that it has chosen come first."""
    name = config.device
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(f"device {name!r} is not one of auto, cpu, cuda or another torch device") from None
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise ValueError(f"device is {name}, but torch {torch.__version__} sees no GPU")
    if name == "cuda":
        chosen = _engines_card() if in_engine and not config.base_gpu_id else None
        device = chosen or torch.device("cuda", config.base_gpu_id + local_rank)
    if device.index >= (count := torch.cuda.device_count()):
        raise ValueError(f"GPU {device.index} is needed, but torch sees {count} CUDA devices")
    if driver.drives(device):
        driver.claim(device)
    return device


def _engines_card() -> torch.device | None:
    """Any use of any card initialises CUDA, and leaves card 0 current. `set_device` also makes a context."""
    if not torch.cuda.is_initialized():
        return None
    current = torch.device("cuda", torch.cuda.current_device())
    return None if driver.drives(current) and not driver.has_context(current) else current
