"""The content of a model's weights, as a digest of each file."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import xxhash
from safetensors import SafetensorError

from kvtier.actors.model.config import ModelError
from kvtier.actors.model.files import weight_files


@contextmanager
def reading(folder: Path) -> Iterator[tuple[list[Path], Iterator[str]]]:
    """The files, and their digests, which threads work out meanwhile. Raises ModelError if one changes."""
    files = weight_files(folder)
    try:
        before = _versions(files)
        with ThreadPoolExecutor(4) as hashers:
            yield files, hashers.map(file_digest, files)
        if _versions(files) != before:
            raise ModelError(f"the weights in {folder} changed while they were read")
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot read the weights in {folder}: {error}") from error


def file_digest(file: Path) -> str:
    with file.open("rb", buffering=0) as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()


def _versions(files: list[Path]) -> list[tuple[int, int, int]]:
    return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, files)]
