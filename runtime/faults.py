"""How a transfer falls short, in the words that the core and the record store share."""

from enum import IntEnum

HUNG_S = 5.0
"""After so long, stats count a job as hung, and so does the circuit breaker a call to the store."""


class Fault(IntEnum):
    """Why a job stopped short. Where ranks differ, the lowest is reported."""

    CORRUPT = 0
    FAILED = 1
    MISSING = 2
    NONE = 3
