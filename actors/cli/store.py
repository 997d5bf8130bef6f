"""`kvtier store info|verify|clear`. Each is safe beside a running server."""

from __future__ import annotations

import argparse
import sys
from contextlib import closing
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
from kvtier.runtime.store.records import HEADER_BYTES, KEY_ROOT, is_intact

_SETTINGS = ("hicache_storage_backend", "hicache_storage_backend_extra_config")


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="kvtier store", description="Show, verify or clear the store.")
    parser.add_argument(
        "action",
        choices=("info", "verify", "clear"),
        help="info: its place and size. verify: read every record of a file store and drop the bad ones; "
        "the exit status is 1 if there were any. clear: remove the records of every model.",
    )
    parser.add_argument(
        "--all", action="store_true", help="With clear: also delete their bytes from the disk."
    )
    config, arguments = read_settings(StorageConfig, argv, parser, only=_SETTINGS)
    name = config.hicache_storage_backend
    if arguments.all and arguments.action != "clear":
        parser.error("--all goes with clear")
    if name == "none":
        parser.error("--hicache-storage-backend is none, so there is no store")
    is_file = name in ("file", "nixl")  # They share one format.
    if arguments.action == "verify" and not is_file:
        parser.error("verify reads only the file store; any store's records are verified when they are used")

    extra = config.hicache_storage_backend_extra_config
    options = {key: value for key, value in extra.items() if key not in StorageTuning.model_fields}
    try:
        if is_file:
            if name == "nixl":
                options.pop("use_uring", None)
            path = FileOptions.parse(options).location()
            if not (path.exists() and _holds_a_store(own_folder(path, "file"))):
                print(f"There is no store at {str(path)!r}.")
                return 0
            options = {"path": path}  # A `capacity` would resize the store.
        context = Context(tag=StorageTuning.model_validate(extra).extra_backend_tag)
        with closing(open_backend("file" if is_file else name, options, context)) as store:
            return _act(arguments, name, store)
    except (BackendError, OSError) as error:
        print(f"kvtier store: {error}", file=sys.stderr)
        return 2


def _holds_a_store(folder: Path) -> bool:
    """A start on a full disk leaves the folder, with nothing in it to look after."""
    return (folder / INDEX_NAME).exists() or any(folder.glob("*.slots"))


def _act(arguments: argparse.Namespace, name: str, store: Backend) -> int:
    if arguments.action == "info":
        _show({"backend": name, **store.info()})
    elif arguments.action == "verify":
        assert isinstance(store, FileStore)
        good, bad = store.verify(
            lambda key, value: is_intact(key, value[:HEADER_BYTES], value[HEADER_BYTES:])
        )
        print(f"{good} records are intact. {bad} were corrupt" + (" and have been dropped." if bad else "."))
        return 1 if bad else 0
    elif arguments.all and isinstance(store, FileStore):
        store.erase()
        print("Removed every record, and deleted its bytes.")
    else:
        store.clear(KEY_ROOT)
        print("Removed every record.")
    return 0


def _show(facts: dict[str, Any]) -> None:
    for name, value in facts.items():
        text = format_size(value) if name.endswith("_bytes") else str(value)
        print(f"{name.removesuffix('_bytes'):<10}{text if text.isprintable() else repr(text)}")
