"""How a transfer falls short, in the words that the core and the record store share."""

from enum import IntEnum
from typing import NamedTuple

HUNG_S = 5.0
"""When stats call a job hung, and the circuit breaker a call to the store."""


class Fault(IntEnum):
    """Why a job stopped short. Where ranks differ, the lowest is reported."""

    CORRUPT = 0
    FAILED = 1
    MISSING = 2
    NONE = 3


class Retention(NamedTuple):
    """What a store says of itself while it evicts."""

    seconds: float
    """How long after its last use a page without credit goes."""
    takes_credit: bool


class Tenancy(NamedTuple):
    """What the store is told of the tenant whose pages a job moves."""

    name: str
    ttl_s: float
    capacity_bytes: int
    """0 for no limit."""
    age_s: float
    """Since a backup's pages were computed."""
