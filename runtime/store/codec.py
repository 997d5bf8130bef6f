"""The `int8` codec: a byte for each value, and a scale for each channel of a record.

A channel is one dimension of one layer's part, over the page's tokens. Its scale is its value of the
greatest magnitude, which -128 stands for. That value comes back exactly, and so a second coding finds the
same scale and the same bytes.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvtier.backends.base import BackendError
from kvtier.backends.spares import Spares

_FLOATS = ("bfloat16", "float16", "float32")
_RUN_VALUES = 1 << 18  # As float32, this many values stay in a core's cache.
_SERIAL_VALUES = 1 << 15  # torch would spread more over threads, which the model needs.
_LEAST_SCALE = 2.0**-100  # Below it, a quantization step could be subnormal.


class _Run(NamedTuple):
    """Consecutive parts of one kind: their shape, and their places in the payload and in the code."""

    shape: tuple[int, int, int]
    dtype: torch.dtype
    payload: slice
    scales: slice
    values: slice


class Int8:
    """Encodes and decodes the payloads of records of one shape."""

    def __init__(self, tokens: int, parts: Sequence[tuple[int, str]]) -> None:
        """`parts` are a record's, layer by layer, as dimension and dtype. Any but floats stay exact."""
        self._runs: list[_Run] = []
        self._exact: list[tuple[slice, slice]] = []
        payload = scales = 0
        code = sum(dim * getattr(torch, name).itemsize for dim, name in parts if name in _FLOATS)
        for (dim, name), alike in groupby(parts):
            dtype, left = getattr(torch, name), len(list(alike))
            while left:
                count = min(left, max(1, _RUN_VALUES // (tokens * dim)))
                left -= count
                size = count * tokens * dim
                source = slice(payload, payload := payload + size * dtype.itemsize)
                if name in _FLOATS:
                    places = slice(scales, scales := scales + count * dim * dtype.itemsize)
                    values = slice(code, code := code + size)
                    self._runs.append(_Run((count, tokens, dim), dtype, source, places, values))
                else:
                    self._exact.append((source, slice(code, code := code + size * dtype.itemsize)))
        if code >= payload:
            kinds = ", ".join(sorted({name for _, name in parts}))
            raise BackendError(
                f"option 'codec': int8 would save nothing on pages of {tokens} tokens of {kinds}; "
                "it needs KV of 16 or 32 bits, in pages of 4 tokens or more"
            )
        self.code_bytes = code
        most = max(run.values.stop - run.values.start for run in self._runs)
        self._floats = Spares(lambda: np.empty(most, np.float32))

    def encode(self, payload: memoryview, code: memoryview) -> bool:
        """Write the payload's code. Return False if a value is not finite."""
        with self._floats.borrow() as room:
            for run in self._runs:
                values = _shaped(room, run.shape)
                _convert(_tensor(payload[run.payload], run.dtype), torch.from_numpy(values))
                high, low = _fold(np.maximum, values), _fold(np.minimum, values)
                if not (np.isfinite(high).all() and np.isfinite(low).all()):
                    return False
                scales = np.where(high > -low, high, low)
                is_zero = abs(scales) < _LEAST_SCALE
                values *= np.float32(-128) / np.where(is_zero, np.float32(np.inf), scales)
                scales[is_zero] = 0
                np.minimum(np.rint(values, out=values), 127, out=values)
                np.copyto(_bytes(code[run.values], run.shape), values, "unsafe")
                _convert(torch.from_numpy(scales), _tensor(code[run.scales], run.dtype))
        for source, target in self._exact:
            code[target] = payload[source]
        return True

    def decode(self, code: memoryview, payload: memoryview) -> None:
        with self._floats.borrow() as room:
            for run in self._runs:
                values, (count, _, dim) = _shaped(room, run.shape), run.shape
                scales = np.empty((count, 1, dim), np.float32)
                _convert(_tensor(code[run.scales], run.dtype), torch.from_numpy(scales))
                np.copyto(values, _bytes(code[run.values], run.shape))
                values *= 0 - scales / 128
                _convert(torch.from_numpy(values), _tensor(payload[run.payload], run.dtype))
        for target, source in self._exact:
            payload[target] = code[source]


def _shaped(room: NDArray[np.float32], shape: tuple[int, int, int]) -> NDArray[np.float32]:
    return room[: shape[0] * shape[1] * shape[2]].reshape(shape)


def _bytes(buffer: memoryview, shape: tuple[int, int, int]) -> NDArray[np.int8]:
    return np.frombuffer(buffer, np.int8).reshape(shape)


def _tensor(buffer: memoryview, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=dtype)


def _convert(source: torch.Tensor, target: torch.Tensor) -> None:
    """Copy between dtypes with torch, since numpy has no bfloat16 and is slow with float16."""
    pieces = (tensor.view(-1).split(_SERIAL_VALUES) for tensor in (source, target))
    for piece, place in zip(*pieces, strict=True):
        place.copy_(piece)


def _fold(extreme: np.ufunc, values: NDArray[Any]) -> NDArray[Any]:
    """Reduce over the tokens by halving, which gives numpy longer inner loops than its own reduction."""
    while (tokens := values.shape[1]) > 1:
        values = extreme(values[:, : (tokens + 1) // 2], values[:, tokens // 2 :])
    return values
