"""`kvtier store` shows, verifies or clears a store. Each action is safe beside a running server."""

from __future__ import annotations

import argparse
import sys
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Any

from kvtier.actors.settings.reader import read_settings
from kvtier.backends.base import Backend, BackendError, Context
from kvtier.backends.file.index import INDEX_NAME
from kvtier.backends.file.store import FileOptions, FileStore
from kvtier.backends.registry import open_backend
from kvtier.backends.sizes import format_size
from kvtier.backends.slots.folder import own_folder
from kvtier.runtime.config import StorageConfig, StorageTuning
from kvtier.runtime.store import inventory
from kvtier.runtime.store.records import HEADER_BYTES, KEY_ROOT, is_intact

_FILE_STORES = ("file", "nixl")  # They share one format.
_SETTINGS = ("hicache_storage_backend", "hicache_storage_backend_extra_config")


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="kvtier store", description="Show, verify or clear the store.")
    parser.add_argument(
        "action",
        choices=("info", "verify", "clear"),
        help="info: its place, its size and its models. "
        "verify: read every record of a file store and drop the bad ones; "
        "the exit status is 1 if there were any. "
        "clear: remove the records of every model, or of one.",
    )
    parser.add_argument("named", nargs="?", metavar="model", help="With clear: its id or name, from info.")
    parser.add_argument("--model", help="The same, as a flag.")
    parser.add_argument("--level", choices=("shared", "local"), help="With a `local` store: only this one.")
    parser.add_argument("--all", action="store_true", help="With clear: also delete their bytes from disk.")
    config, arguments = read_settings(StorageConfig, argv, parser, only=_SETTINGS)
    name = config.hicache_storage_backend
    if arguments.named is not None:
        if arguments.model is not None:
            parser.error("give one model")
        arguments.model = arguments.named
    if arguments.all and arguments.action != "clear":
        parser.error("--all goes with clear")
    if arguments.model is not None and (arguments.action != "clear" or arguments.all):
        parser.error("a model goes with clear, and without --all")
    if name == "none":
        parser.error("--hicache-storage-backend is none, so there is no store")

    extra = config.hicache_storage_backend_extra_config
    tuning = StorageTuning.model_validate(extra)
    levels = {"shared": (name, {key: extra[key] for key in extra.keys() - StorageTuning.model_fields.keys()})}
    if tuning.local is not None:
        levels = {"local": ("file", tuning.local)} | levels
    elif arguments.level == "local":
        parser.error("--level local needs the option `local`")
    if arguments.level:
        levels = {arguments.level: levels[arguments.level]}
    if arguments.action == "verify":
        levels = {level: each for level, each in levels.items() if each[0] in _FILE_STORES}
    if not levels:
        parser.error("verify reads only the file store; any store's records are verified when they are used")

    statuses: list[int] = []
    for level, (backend, options) in levels.items():
        if tuning.local is not None:
            print("\n" * bool(statuses) + f"The {level} store:")
        try:
            statuses.append(_visit(arguments, backend, options, tuning.extra_backend_tag))
        except (BackendError, OSError) as error:
            print(f"kvtier store: {error}", file=sys.stderr)
            statuses.append(2)
    if arguments.model is not None:  # it is enough that one level had the model
        return 2 if 2 in statuses else min(statuses)
    return max(statuses)


def _visit(arguments: argparse.Namespace, name: str, options: dict[str, Any], tag: str) -> int:
    """Open one level of the store, run the action on it, and return the exit status."""
    if is_file := name in _FILE_STORES:
        if name == "nixl":
            options.pop("use_uring", None)
        path = FileOptions.parse(options).location()
        if not (path.exists() and _holds_a_store(own_folder(path, "file"))):
            print(f"There is no store at {str(path)!r}.")
            return int(arguments.model is not None)
        options = {"path": path}  # A `capacity` would resize the store.
    with closing(open_backend("file" if is_file else name, options, Context(tag=tag))) as store:
        return _act(arguments, name, store)


def _holds_a_store(folder: Path) -> bool:
    """Whether the folder has an index or slots. A start on a full disk leaves it with neither."""
    return (folder / INDEX_NAME).exists() or any(folder.glob("*.slots"))


def _act(arguments: argparse.Namespace, name: str, store: Backend) -> int:
    if arguments.action == "info":
        _show(name, store)
    elif arguments.model is not None:
        return _clear_model(store, arguments.model)
    elif arguments.action == "verify":
        assert isinstance(store, FileStore)
        good, bad = store.verify(lambda key, data: is_intact(key, data[:HEADER_BYTES], data[HEADER_BYTES:]))
        print(f"{good} records are intact. {bad} were corrupt" + (" and have been dropped." if bad else "."))
        return 1 if bad else 0
    elif arguments.all and isinstance(store, FileStore):
        store.erase()
        print("Removed every record, and deleted its bytes.")
    else:
        store.clear(KEY_ROOT)
        print("Removed every record.")
    return 0


def _clear_model(store: Backend, given: str) -> int:
    if not (found := inventory.find(store, given)):
        print(f"There is no model {given!r:.300}. `kvtier store info` lists their ids and names.")
        return 1
    if len(found) > 1:
        ids = ", ".join(model.id for model in found)
        raise BackendError(f"{len(found)} models are called {given!r:.300}; give one id of {ids}")
    inventory.clear_model(store, f"{KEY_ROOT}{found[0].id}/")
    print(f"Removed the records of the model {found[0].id}.")
    return 0


def _show(backend: str, store: Backend) -> None:
    """Print the store's own facts, and then a table of its models."""
    for name, value in {"backend": backend, **store.info()}.items():
        text = format_size(value) if name.endswith("_bytes") else str(value)
        print(f"{name.removesuffix('_bytes'):<10}{_printable(text)}")
    if (models := inventory.models_in(store)) is None:
        return print("\nThis backend cannot list its models.")
    if models:
        print(f"\n{'model id':<26}{'size':>10}  {'oldest use':<21}{'newest use':<21}name")
    for model in models:
        uses = "".join(f"{_time(each):<21}" for each in (model.oldest_s, model.newest_s))
        name = _printable(model.name or "(unnamed)")
        print(f"{_printable(model.id):<26}{format_size(model.size_bytes):>10}  {uses}{name}")


def _time(time_s: float) -> str:
    return f"{datetime.fromtimestamp(time_s):%Y-%m-%d %H:%M:%S}" if 0 < time_s < 1e11 else "unknown"


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)
