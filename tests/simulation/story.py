"""What the simulator knows of a request from its own records, without asking the core."""

import math
from dataclasses import dataclass, field


@dataclass
class Story:
    arguments: dict
    tenant: str
    opened_s: float
    names: set
    """The hashes of all the pages that it could hit."""
    limit: int
    """The most pages that it may reuse."""

    # What each tier held when it was opened
    device_at_open: int
    on_device: set
    in_memory: set
    alone: bool
    """No other lease or job could have moved a page since."""

    # What has happened to those pages since
    kept: set
    """Those that have been in memory all along."""
    stored: set
    """Those that every rank's store could have supplied all along."""
    left_device: set = field(default_factory=set)
    """Those that have been evicted from the device since, even if they are back."""
    read: set = field(default_factory=set)
    """Those that storage has supplied."""

    # The reasons that it may have to get less than the tiers hold, or to store less than it computes
    is_outdated: bool = False
    """Its pages were flushed, cleared or expired, or its model has changed."""
    predates_clear: bool = False
    """It was retracted, and may have arrived before its tenant's last clear."""
    is_private: bool = False
    may_miss_host: bool = False
    may_miss_storage: bool = False
    asked_s: float | None = None
    """When its patience for storage began to run."""

    # Its progress
    first_ask: float = math.inf
    """The fewest tokens that it has asked for before its admission. Asking for `more` counts as 0."""
    position: int = 0
    committed: int = 0
    """In pages."""
    copy: object = None
    """Its load or save in flight, without a device tier."""
