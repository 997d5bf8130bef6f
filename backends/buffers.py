"""Copies between scattered buffers and the single ones that most clients want."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable

import numpy as np

from kvtier.backends.base import Buffers

_LARGE_BYTES = 1 << 16  # A copy of at least this size releases the GIL.


def length_of(buffers: Buffers) -> int:
    length = 0
    for buffer in buffers:  # Twice as fast as `sum`, and every record passes here.
        length += buffer.nbytes
    return length


def by_length(values: Iterable[Buffers]) -> dict[int, list[int]]:
    """Group the indexes of these values by the values' lengths in bytes."""
    groups: dict[int, list[int]] = {}
    for index, buffers in enumerate(values):
        groups.setdefault(length_of(buffers), []).append(index)
    return groups


def scatter(value: bytes | memoryview | None, buffers: Buffers) -> bool:
    """Fill `buffers` from `value`. False if there is none, or it has another length."""
    if value is None or len(value) != length_of(buffers):
        return False
    source, start = memoryview(value), 0
    for buffer in buffers:
        _copy(buffer, source[start : start + buffer.nbytes])
        start += buffer.nbytes
    return True


def gather(buffers: Buffers, target: memoryview) -> None:
    """Copy `buffers`, one after another, into `target`."""
    start = 0
    for buffer in buffers:
        _copy(target[start : start + buffer.nbytes], buffer)
        start += buffer.nbytes


def address_of(buffer: memoryview) -> int:
    if buffer.readonly or not buffer.nbytes:  # ctypes refuses these, and numpy is five times slower.
        return int(np.frombuffer(buffer, np.uint8).ctypes.data)
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def _copy(target: memoryview, source: memoryview) -> None:
    if source.nbytes < _LARGE_BYTES:
        target[:] = source
    else:
        np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))
