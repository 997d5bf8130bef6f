"""The `mooncake` backend."""


def __getattr__(name: str) -> type:
    """Import the store on first use, so that the options can be read without Mooncake's client."""
    if name != "MooncakeStore":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvtier.backends.mooncake.store import MooncakeStore

    return MooncakeStore
