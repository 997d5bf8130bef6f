"""Finds NaN and infinity in the raw bytes of pages, so that one overflow does not reach later requests."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from itertools import takewhile

import numpy as np
import torch

# A value is not finite if its first byte, without the sign, is at least this. For float32 and bfloat16 the
# next bit counts too, so the numbers are aligned to 32 bits.
_LEAST_NON_FINITE = {
    torch.float32: 0x7F80_0000,
    torch.bfloat16: 0x7F80_0000,
    torch.float16: 0x7C00_0000,
    torch.float8_e4m3fn: 0x7F00_0000,
    torch.float8_e5m2: 0x7C00_0000,
}
_FNUZ = {torch.float8_e4m3fnuz, torch.float8_e5m2fnuz}
_FNUZ_NAN = 0x80  # AMD's fp8 has no infinity, and its only NaN takes the place of negative zero.

PageCheck = Callable[[memoryview], bool]


def kv_dtype(stored: torch.dtype, name: str) -> torch.dtype:
    """Return the dtype of KV's values. Engines keep fp8 as bytes, and their setting `name` says which."""
    if stored != torch.uint8 or not re.match("fp8|float8", name):
        return stored
    if "fnuz" in name:
        return torch.float8_e5m2fnuz if "e5m2" in name else torch.float8_e4m3fnuz
    return torch.float8_e5m2 if "e5m2" in name else torch.float8_e4m3fn


def finite_check(dtypes: Iterable[torch.dtype]) -> PageCheck:
    """Return a function that tells whether a page with values of these dtypes is finite.

    With one dtype of 16 or 32 bits it looks at every value. A page of mixed or 8-bit values may hold wider
    ones at places that are not known, so it looks at the value that ends each 32-bit word. That is enough
    for NaN, which fills a token's whole vector. Dtypes that have no NaN, such as integers, always pass.
    """
    kinds = set(dtypes)
    if kinds <= _FNUZ:
        return lambda page: _FNUZ_NAN not in np.frombuffer(page, np.uint8)
    if not kinds <= _LEAST_NON_FINITE.keys():
        return lambda page: True
    width = 2 if kinds in ({torch.float16}, {torch.bfloat16}) else 4
    limit, sign = min(_LEAST_NON_FINITE[kind] for kind in kinds) >> 8 * (4 - width), 1 << 8 * width - 1

    def is_finite(page: memoryview) -> bool:
        # Signed, the largest word is the most positive value. Unsigned, it is the most negative one.
        words = np.frombuffer(page, f"<i{width}", page.nbytes // width)
        return int(words.max()) < limit and int(words.view(f"<u{width}").max()) < sign + limit

    return is_finite


def count_finite(is_finite: PageCheck, buffer: memoryview, size: int, pages: Iterable[int]) -> int:
    """Count the pages before the first that is not finite. The buffer has pages of `size` bytes."""
    return sum(1 for _ in takewhile(is_finite, (buffer[page * size :][:size] for page in pages)))
