"""Values for the tests of stores."""

import random

from kvtier.backends import Context, Put
from kvtier.backends.registry import open_backend

LENGTH = 70_000


def open_file(path, capacity="64MiB"):
    return open_backend("file", {"path": path} | ({"capacity": capacity} if capacity else {}), Context())


def content(key, length=LENGTH):
    return (random.Random(key).randbytes(251) * (length // 251 + 1))[:length]


def chain(name, pages, heads=2, length=LENGTH, model="m", first=0):
    keys = [(f"kvtier/v1/{model}/{name}.{p}/0-1/{h}", p) for p in range(first, pages) for h in range(heads)]
    return [Put(key, [memoryview(content(key, length))], position) for key, position in keys]


def keys_of(values):
    return [value.key for value in values]


def fetch(store, values):
    """Which of these values the store gives back. Fails if it gives other bytes."""
    targets = [[memoryview(bytearray(value.buffers[0].nbytes))] for value in values]
    found = store.get(keys_of(values), targets)
    for value, (target,), present in zip(values, targets, found, strict=True):
        assert not present or bytes(target) == bytes(value.buffers[0]), f"wrong bytes for {value.key}"
    return found


def disk_bytes(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
