"""A stand-in for 3FS's usrbio client, over plain files. Any folder named `3fs` counts as a mount."""

import errno
import os
from pathlib import Path
from types import SimpleNamespace

registered = set()
moved = []


def extract_mount_point(path):
    return next((str(each) for each in Path(path).parents if each.name == "3fs"), None)


def register_fd(fd):
    assert fd not in registered
    registered.add(fd)


def deregister_fd(fd):
    registered.remove(fd)


def make_iovec(shm, mount):
    assert os.path.exists(f"/dev/shm/{shm.name}")
    return shm.buf


class make_ioring:
    def __init__(self, mount, entries, for_read):
        self._entries, self._for_read, self._prepared = entries, for_read, []

    def prepare(self, memory, read, fd, offset):
        assert read == self._for_read and fd in registered and len(self._prepared) < self._entries
        self._prepared.append((memory, fd, offset))

    def submit(self):
        return self

    def wait(self, min_results, timeout):
        prepared, self._prepared = self._prepared, []
        assert min_results == len(prepared)
        return [SimpleNamespace(result=self._move(*each)) for each in reversed(prepared)]

    def _move(self, memory, fd, offset):
        moved.append(len(memory))
        try:
            return os.preadv(fd, [memory], offset) if self._for_read else os.pwrite(fd, memory, offset)
        except OSError:
            return -errno.EIO
