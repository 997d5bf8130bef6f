"""A job is a transfer that the core has asked for and that has not yet ended."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING

from kvtier.runtime.core.allocator import Pages, page_ids
from kvtier.runtime.core.tree import Node
from kvtier.runtime.faults import HUNG_S as HUNG_S
from kvtier.runtime.faults import Fault as Fault

if TYPE_CHECKING:
    from kvtier.runtime.core.leases import Lease


class Kind(IntEnum):
    WRITE = 0  # device to host
    LOAD = 1  # host to device
    BACKUP = 2  # host to storage
    PREFETCH = 3  # storage to host
    PROBE = 4  # how many leading pages storage has
    CONTROL = 5  # attach or clear a store; the core knows nothing of these


@dataclass(slots=True, eq=False)
class Job:
    """Covers `count` pages of a chain from page `start`. Its result is how many leading ones are good.

    It holds its source and its target until its I/O has ended, even once it is cancelled.
    """

    id: int
    kind: Kind
    start: int
    count: int
    began_s: float
    tail: Node | None
    """Its last node, while it has any."""
    device: Pages = field(default_factory=page_ids)
    host: Pages = field(default_factory=page_ids)
    hashes: bytes = b""
    """Of its pages; for a backup, of the whole chain up to its end."""
    external: bool = False
    """Its device pages are an engine's own."""
    good: int = 0
    cancelled: bool = False
    ticket: int | None = None
    """A backup's place in the order that drains wait for."""
    leaving: Pages = field(default_factory=page_ids)
    """Evicted device pages that it may still be reading. It frees them."""
    waiters: dict[Lease, None] = field(default_factory=dict)
