"""The folder of LMCache's file tier, where LMCache never evicts, nor removes a killed writer's file."""

from __future__ import annotations

import logging
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from kvtier.backends.lmcache import client
from kvtier.backends.waiting import BackgroundWork

_ABANDONED_S = 600  # After this long, the writer of an unfinished file counts as dead.
_SWEEP_AFTER = 1 / 16  # The share of the capacity that this process writes between two sweeps.
_SWEEP_TO = 7 / 8  # The share of the capacity down to which a sweep evicts.


class FileTier:
    """Keeps the folder within a capacity, by sweeps on a thread. A file's modification time is its last use.

    Any number of processes may do so for one folder at once.
    """

    def __init__(self, folder: Path, capacity_bytes: int | None) -> None:
        """The default capacity is `max(used, (used + free on its disk) / 2)` bytes, at the first sweep."""
        self.folder, self.capacity_bytes = folder, capacity_bytes
        self._written_bytes = 0
        self.sweeping = BackgroundWork("lmcache-sweep", self._sweep, level=logging.WARNING)
        self.sweeping.request()

    def exists(self, keys: Sequence[str]) -> list[bool]:
        return [os.path.exists(self.folder / client.file_name(key)) for key in keys]

    def touch(self, keys: Sequence[str]) -> list[bool]:
        """Do as `exists`, and count a use. Earlier keys count as used later, so a chain's tail goes first."""
        now_ns, found = time.time_ns(), []
        for index, key in enumerate(keys):
            path, used_ns = self.folder / client.file_name(key), now_ns - 1000 * index
            try:
                os.utime(path, ns=(used_ns, used_ns))
                found.append(True)
            except OSError:  # A file on a read-only mount can still be read.
                found.append(os.path.exists(path))
        return found

    def keys(self) -> Iterator[str]:
        return filter(None, map(client.key_of_file, os.listdir(self.folder)))

    def count_write(self, size_bytes: int) -> None:
        self._written_bytes += size_bytes
        if self._written_bytes > _SWEEP_AFTER * (self.capacity_bytes or 0):
            self._written_bytes = 0
            self.sweeping.request()

    def remove_unfinished(self, is_chosen: Callable[[str], object]) -> None:
        """Delete the chosen keys' files that are being written, or whose writer was killed."""
        for name in os.listdir(self.folder):
            if (key := client.key_of_unfinished_file(name)) and is_chosen(key):
                (self.folder / name).unlink(missing_ok=True)

    def _sweep(self) -> None:
        """Delete abandoned files and, if the folder is over its capacity, the least recently used ones."""
        files, abandoned_s = [], time.time() - _ABANDONED_S
        for name in os.listdir(self.folder):
            path = self.folder / name
            with suppress(FileNotFoundError):
                if client.key_of_file(name):
                    facts = os.stat(path)
                    files.append((facts.st_mtime_ns, facts.st_size, name))
                elif client.key_of_unfinished_file(name) and os.stat(path).st_mtime < abandoned_s:
                    os.unlink(path)
        used_bytes = sum(size_bytes for _, size_bytes, _ in files)
        if self.capacity_bytes is None:
            self.capacity_bytes = max(used_bytes, (used_bytes + shutil.disk_usage(self.folder).free) // 2)
        if used_bytes > self.capacity_bytes:
            for _, size_bytes, name in sorted(files):
                if used_bytes <= _SWEEP_TO * self.capacity_bytes:
                    break
                (self.folder / name).unlink(missing_ok=True)
                used_bytes -= size_bytes
