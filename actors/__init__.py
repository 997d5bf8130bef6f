"""The processes of a kvtier cluster and what they say to each other."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvtier.actors.controller.attacher import Attacher
    from kvtier.actors.controller.client import connect

__all__ = ["Attacher", "connect"]


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the tokenizer and the supervisor never load torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvtier.actors.controller import attacher, client

    return client.connect if name == "connect" else attacher.Attacher
