"""The numbers and policies that the core works with."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Options:
    page_size: int
    device_pages: int
    """0 where an engine owns the device pages."""
    host_pages: int = 0
    staging: bool = False
    """The host pool is no tier, only a buffer between the device and storage."""
    reuse: bool = True
    eviction_policy: str = "lru"
    load_back_threshold: int = 0
    prefetch_fraction: float = 0.8
    pin_fraction: float = 0.25

    # These can change while the core runs.
    storage: bool = False
    write_policy: str = "write_through"
    prefetch_policy: str = "wait_complete"
    prefetch_threshold: int = 256
    prefetch_timeout_base_s: float = 1.0
    prefetch_timeout_per_ki_token_s: float = 0.25
