"""What a full store tells the core about its evictions."""

from typing import NamedTuple


class Retention(NamedTuple):
    """How long a store that is evicting keeps its pages."""

    seconds: float
    """The time from a page's last use to its eviction, for a page without credit."""
    takes_credit: bool
    """Whether the store can keep some pages for longer than others."""
