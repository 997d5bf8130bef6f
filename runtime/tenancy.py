"""What the core tells the store about a tenant."""

from typing import NamedTuple


class Tenancy(NamedTuple):
    """The tenant whose pages a job moves, with its limits."""

    name: str
    ttl_s: float
    capacity_bytes: int
    """Its most bytes in the store, or 0 for no limit."""
    age_s: float
    """For a backup, the time since its pages were computed."""
