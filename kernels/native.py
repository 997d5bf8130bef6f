"""The kernels in `c/`, which an install compiles for x86-64 Linux if it finds a C compiler.

Each has a fallback in torch or numpy, which runs where `library()` returns None.
"""

from __future__ import annotations

import ctypes
import functools
import logging
from ctypes import c_char_p, c_int64, c_void_p
from importlib.util import find_spec

import torch

log = logging.getLogger(__name__)

TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
"""The code of each dtype, as in `c/vectors.h`."""
LANES = 16
"""The widths that the kernels take are multiples of this."""
_ARGUMENTS = {  # `decode` and `prefill` take only bytes, which need no declaring
    "copy_pages": [c_void_p, c_int64, c_char_p, c_char_p, c_int64],
    "product": [c_void_p, c_int64, c_int64, c_void_p, c_int64, c_void_p, c_void_p],
}


@functools.cache
def library(instructions: str = "") -> ctypes.CDLL | None:
    """Load the kernels built for `avx512` or `avx2`, by default as torch chooses. None if there are none."""
    found = find_spec(f"{__package__}._{instructions or torch.backends.cpu.get_cpu_capability().lower()}")
    if not (found and found.origin):
        return None
    try:
        loaded = ctypes.CDLL(found.origin)  # after torch, so that both use one OpenMP and one team of threads
        for name, arguments in _ARGUMENTS.items():
            getattr(loaded, name).argtypes = arguments
    except (OSError, AttributeError) as error:
        log.warning("running slower, without the C kernels; installing kvtier anew may help: %s", error)
        return None
    return loaded
