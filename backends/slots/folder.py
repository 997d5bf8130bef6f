"""A store's own folder: where it is, who may read it, and which format it has."""

from __future__ import annotations

import os
import re
import stat
from pathlib import Path

from kvtier.backends.base import BackendError

FORMAT_VERSION = 1
_TAG = (
    b"Signature: 8a477f597d28d172789f06886806bc55\n"
    b"# kvtier keeps a KV cache here. Backup tools may skip it: https://bford.info/cachedir/\n"
)


def default_path() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (cache if cache.is_absolute() else Path.home() / ".cache") / "kvtier"


def own_folder(path: Path, kind: str) -> Path:
    """The one folder under `path` in which a store of this kind writes. Refuses a newer format."""
    for name in os.listdir(path):
        if (match := re.fullmatch(rf"kvtier-{kind}-v([0-9]+)", name)) and int(match[1]) > FORMAT_VERSION:
            raise BackendError(
                f"{str(path)!r} holds a store of format {match[1]}, and this kvtier reads format "
                f"{FORMAT_VERSION}: upgrade kvtier, or choose another 'path'"
            )
    return path / f"kvtier-{kind}-v{FORMAT_VERSION}"


def claim_folder(path: Path, kind: str) -> Path:
    """Make `own_folder` private and tag it. `path` may hold other people's files, which stay as they are."""
    folder = own_folder(path, kind)
    was_empty = not os.listdir(path)
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        raise BackendError(f"{str(folder)!r} is a link or belongs to another user: choose another 'path'")
    if stat.S_IMODE(status.st_mode) & 0o077:
        folder.chmod(0o700)
    # A tag hides its whole folder from backups, so `path` gets one only if it holds nothing else.
    for place in (folder, path) if was_empty else (folder,):
        with open(
            os.open(place / "CACHEDIR.TAG", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b"
        ) as tag:
            if tag.read() != _TAG:
                tag.seek(0)
                tag.write(_TAG)
                tag.truncate()
    return folder
