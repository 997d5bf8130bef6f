"""Finds a backend by name and opens it. A backend's module is imported only when it is chosen."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any

from kvtier.backends.base import Backend, BackendError, Context
from kvtier.backends.options import describe

_GROUP = "kvtier.backends"
# By name: the module in this package, the class in it, and how to get its client.
_BUILT_IN = {
    "file": ("file.store", "FileStore", "use a Python that has sqlite3"),
    "valkey": ("valkey.store", "ValkeyStore", "install kvtier's extra 'valkey'"),
    "s3": ("s3.store", "S3Store", "install kvtier's extra 's3'"),
    "mooncake": ("mooncake.store", "MooncakeStore", "install kvtier's extra 'mooncake', and libibverbs"),
    "nixl": ("nixl", "NixlStore", "install kvtier's extra 'nixl'"),
    "hf3fs": ("hf3fs.store", "Hf3fsStore", "install kvtier's extra 'hf3fs'"),
    "aibrix": ("aibrix", "AibrixStore", "install kvtier's extra 'aibrix'"),
    "lmcache": ("lmcache.store", "LMCacheStore", "install kvtier's extra 'lmcache'"),
    "eic": ("eic", "EicStore", "install the 'eic' client from its vendor"),
}


def backend_names() -> list[str]:
    return list(dict.fromkeys([*_BUILT_IN, "dynamic", *sorted(entry_points(group=_GROUP).names)]))


def open_backend(name: str, options: Mapping[str, Any], context: Context) -> Backend:
    """Open a store, or raise a one-line `BackendError` that holds no secret.

    `dynamic` imports the module that its options name, so it must never be chosen by a request.
    """
    if name not in _BUILT_IN and name not in backend_names():
        raise BackendError(f"unknown storage backend {name[:60]!r}; choose from {', '.join(backend_names())}")
    options = dict(options)
    try:
        return _find_class(name, options)(options, context)
    except BackendError as error:
        reason = describe(error)
    except Exception as error:  # A client may raise anything, and may quote any option in it.
        reason = describe(error, _texts(options))
    raise BackendError(f"storage backend {name}: {reason}")


def _find_class(name: str, options: dict[str, Any]) -> type[Backend]:
    """Import the backend's class. For `dynamic`, this removes the options that name it from `options`."""
    if name in _BUILT_IN:
        module, class_name, remedy = _BUILT_IN[name]
        module = f"{__package__}.{module}"
    elif name == "dynamic":
        module, class_name = _take_text(options, "module_path"), _take_text(options, "class_name")
        remedy = "check the option 'module_path' and PYTHONPATH"
    else:
        entry = entry_points(group=_GROUP)[name]
        module, class_name, remedy = entry.module, entry.attr or "", "install what its package needs"
    try:
        found = getattr(import_module(module), class_name, None)
    except ImportError as error:
        raise BackendError(f"{remedy} ({describe(error)})") from None
    if not (isinstance(found, type) and issubclass(found, Backend)):
        source = "the option 'class_name'" if name == "dynamic" else "its entry point"
        raise BackendError(f"{source} must name a subclass of kvtier.backends.Backend")
    return found


def _take_text(options: dict[str, Any], field: str) -> str:
    value = options.pop(field, None)
    if not (isinstance(value, str) and value):
        raise BackendError(f"the option {field!r} is required, as text")
    return value


def _texts(value: object) -> Iterator[str]:
    """Yield every string in the options that is long enough to be a secret."""
    if isinstance(value, str) and len(value) > 3:
        yield value
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)
