"""Wraps an engine's methods, since no engine tells a plug-in all that it must know, such as new weights."""

from __future__ import annotations

import functools
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any


def wrap(target: str, hook: Callable[..., Any]) -> None:
    """Run `hook(call, **arguments)` in place of the method of this full name. `call()` runs the method.

    A method that is gone raises AttributeError. SGLang's own registry of hooks would only log that, and
    would skip a method that another plug-in has taken.
    """
    path, _, name = target.rpartition(".")
    method = getattr(owner := pkgutil.resolve_name(path), name)
    signature = inspect.signature(method)

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(functools.partial(method, *args, **kwargs), **signature.bind(*args, **kwargs).arguments)

    setattr(owner, name, wrapper)
