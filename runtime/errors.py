"""What a cache raises, beside TimeoutError for a wait that ran out."""


class Misuse(ValueError):
    """A caller's mistake. It changed nothing."""


class CacheError(Exception):
    """The cache could not do what was asked. The message names the cause."""


class PoolFull(CacheError):
    """Other leases hold too much of the device pool. Ask again once one has closed."""


ERRORS: dict[str, type[Exception]] = {"misuse": Misuse, "timeout": TimeoutError, "failure": CacheError}
"""By the `kind` of the answer that reports each."""
