"""Wraps methods of SGLang, which tells a backend nothing of weights, tokens, hits or its own end."""

from __future__ import annotations

import functools
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any


def wrap(target: str, hook: Callable[..., Any]) -> None:
    """`hook(call, **arguments)` runs in place of the method `target`, and `call()` runs the method.

    SGLang's own hook registry only logs a target that is gone, and skips one that another plug-in has taken.
    """
    path, _, name = target.rpartition(".")
    try:
        owner = pkgutil.resolve_name(f"sglang.srt.{path}")
        method = getattr(owner, name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"kvtier: this version of SGLang is not supported: {error}") from error
    signature = inspect.signature(method)

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        return hook(functools.partial(method, *args, **kwargs), **arguments)

    setattr(owner, name, wrapper)
