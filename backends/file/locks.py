"""Locks between the processes of one file store. The kernel frees a dead process's locks."""

from __future__ import annotations

import fcntl
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvtier.backends.base import BackendError
from kvtier.backends.waiting import attempts


@contextmanager
def _try_lock(path: Path | str) -> Iterator[bool]:
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        yield False
    else:
        yield True
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # Closing is not enough if the process forked meanwhile.
        os.close(fd)


@contextmanager
def held(path: Path, timeout_s: float) -> Iterator[None]:
    """Hold the lock at `path`, after waiting up to `timeout_s` for it."""
    for _ in attempts(timeout_s, 0.005):
        with _try_lock(path) as locked:
            if locked:
                yield
                return
    raise BackendError(f"another process has held {str(path)!r} for {timeout_s:g} s")


@contextmanager
def writer_number(folder: Path) -> Iterator[int]:
    """Hold a number that no other put has. Slots reserved under it stay reserved while it is held."""
    for number in itertools.count():
        with _try_lock(f"{folder}/writer-{number}.lock") as locked:
            if locked:
                yield number
                return


def is_writing(folder: Path, number: int) -> bool:
    """Return whether a put of any process holds this writer number."""
    with _try_lock(f"{folder}/writer-{number}.lock") as locked:
        return not locked
