"""What a plug-in checks and says when its engine starts."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError

from kvtier.backends.base import BackendError
from kvtier.backends.sizes import format_size

SUPPORTED = {"vllm": ("0.35", "0.36"), "sglang": ("1.0.1",)}
"""The releases of each engine that its plug-in knows, in order. The extras in setup.cfg allow the same."""


def require_supported(engine: str, version: str) -> None:
    """Raise ValueError unless `version` is a supported release, or a fix or a build of one.

    The plug-ins watch the code that changes an engine's weights. Another release may have a further way to
    do that, and its KV would then be stored under the old weights' identity.
    """
    if not any(re.match(rf"{re.escape(release)}(?!\d)", version) for release in SUPPORTED[engine]):
        raise ValueError(
            f"kvtier: {engine} {version} is not supported, since it may change weights in ways that kvtier "
            f"does not notice; install '{engine}=={SUPPORTED[engine][-1]}.*'"
        )


@contextmanager
def naming_kvtier() -> Iterator[None]:
    """Turn a bad setting into a one-line ValueError that names kvtier, to stand out in the engine's log."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"kvtier: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except (BackendError, ValueError) as error:
        raise ValueError(f"kvtier: {error}") from None


def describe_store(backend: str, info: Mapping[str, Any]) -> str:
    place = f" at {info['location']!r}" if info.get("location") else ""
    size = f" of {format_size(info['capacity_bytes'])}" if info.get("capacity_bytes") else ""
    return "no store" if backend == "none" else f"{backend} store{place}{size}"
