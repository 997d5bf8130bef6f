"""A job as the ranks see it, and their word on it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvtier.runtime.core.jobs import Kind
from kvtier.runtime.faults import Fault


@dataclass
class Order:
    id: int
    kind: Kind
    device: bytes = b""
    host: bytes = b""
    hashes: bytes = b""
    start: int = 0
    model: str = ""
    control: Any = None
    """For `Kind.CONTROL`: the name of one of `Shard`'s storage operations, and its argument."""
    cancelled: bool = False


class Report(NamedTuple):
    id: int
    good: int
    ended: bool = True
    fault: Fault = Fault.NONE
    """Before the end, it says that no more pages will be good."""
    error: str = ""
    """Why a control job failed."""


Reporter = Callable[[Report], None]
