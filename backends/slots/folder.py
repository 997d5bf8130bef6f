"""A store's own folder: where it is, who may read it, and which format it has."""

from __future__ import annotations

import os
import re
import stat
from contextlib import suppress
from pathlib import Path

from kvtier.backends.base import BackendError

FORMAT_VERSIONS = {"file": 2, "hf3fs": 1, "lmcache": 1}
_TAG = (
    b"Signature: 8a477f597d28d172789f06886806bc55\n"
    b"# kvtier keeps a KV cache here. Backup tools may skip it: https://bford.info/cachedir/\n"
)


def default_path() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (cache if cache.is_absolute() else Path.home() / ".cache") / "kvtier"


def own_folder(path: Path, kind: str) -> Path:
    """Return the folder under `path` that holds, or would hold, the store of this kind.

    Its format may be an earlier one. A newer one is refused.
    """
    matches = [re.fullmatch(rf"kvtier-{kind}-v([1-9][0-9]*)", name) for name in os.listdir(path)]
    known = FORMAT_VERSIONS[kind]
    if (found := max((int(match[1]) for match in matches if match), default=known)) > known:
        raise BackendError(
            f"{str(path)!r} holds a store of format {found}, and this kvtier reads format "
            f"{known}: upgrade kvtier, or choose another 'path'"
        )
    return path / f"kvtier-{kind}-v{found}"


def claim_folder(path: Path, kind: str, makes_path: bool = True) -> Path:
    """Return the store's folder, after making it private and tagging it. The rest of `path` is left alone.

    A folder of an earlier format is renamed before its content is migrated. From then on earlier releases,
    also running ones, refuse the store as too new. They would otherwise take it for damaged, and empty it.
    """
    if makes_path:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    found, folder = own_folder(path, kind), path / f"kvtier-{kind}-v{FORMAT_VERSIONS[kind]}"
    if found != folder:
        with suppress(FileNotFoundError):  # Another process has just renamed it.
            _check_owner(found)
            found.rename(folder)
    was_empty = not os.listdir(path)
    folder.mkdir(mode=0o700, exist_ok=True)
    _check_owner(folder)
    if stat.S_IMODE(folder.stat().st_mode) & 0o077:
        folder.chmod(0o700)
    # A tag hides its whole folder from backups, so `path` gets one only if it holds nothing else.
    for place in (folder, path) if was_empty else (folder,):
        fd = os.open(place / "CACHEDIR.TAG", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        with open(fd, "r+b") as tag:
            if tag.read() != _TAG:
                tag.seek(0)
                tag.write(_TAG)
                tag.truncate()
    return folder


def _check_owner(folder: Path) -> None:
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        raise BackendError(f"{str(folder)!r} is a link or belongs to another user: choose another 'path'")
