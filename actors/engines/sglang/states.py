"""SGLang's pools of windows and of recurrent state, beside its KV.

As a checkpoint does, each of their entries takes some ordinary pages, below the KV page that it belongs to.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache.hicache_storage import PoolName, l3_page_span
from torch import Tensor

from kvtier.actors.engines.finite import finite_check
from kvtier.actors.engines.sglang.identity import Identity
from kvtier.actors.engines.sglang.layouts import page_dtype
from kvtier.actors.engines.sglang.transfers import Transfers

SUPPORTED = (PoolName.SWA, PoolName.MAMBA)


class _Pages:
    """An entry's bytes, cut into pages. The indices that it is given count those."""

    def __init__(self, count: int, page_bytes: int) -> None:
        self.rows = np.zeros((count, page_bytes), np.uint8)

    def pack(self, indices: Tensor, buffer: memoryview) -> None:
        ours = self.rows[int(indices[0]) :][: len(indices)].reshape(-1)
        np.frombuffer(buffer, np.uint8, len(ours))[:] = ours

    def unpack(self, indices: Tensor, buffer: memoryview) -> None:
        ours = self.rows[int(indices[0]) :][: len(indices)].reshape(-1)
        ours[:] = np.frombuffer(buffer, np.uint8, len(ours))


class StatePool:
    """Its entries are raw bytes, and so are read only by the same rank of the same version of SGLang."""

    def __init__(self, name: str, pool: Any, config: Any, transfers: Transfers) -> None:
        self._pool, self._transfers = pool, transfers
        blank = pool.get_dummy_flat_data_page()
        self._dtype, self._bytes, self.span = blank.dtype, blank.nbytes, l3_page_span(pool)
        self._count = -(-self._bytes // transfers.page_bytes)
        dtypes = [str(value) for field, value in sorted(vars(pool).items()) if field.endswith("dtype")]
        rank = [config.tp_rank, config.tp_size, config.pp_rank, config.pp_size, config.attn_cp_rank]
        self._suffix = json.dumps(
            [str(name), version("sglang"), type(pool).__name__, pool.layout, dtypes, self._bytes, rank]
        )
        kinds = [page_dtype(pool, config), getattr(pool, "temporal_dtype", page_dtype(pool, config))]
        kinds += [state.dtype for state in getattr(pool, "slot_state_buffers", ())]
        self._is_finite = finite_check(kinds)
        self.trailing = 1
        """How many entries before its end a hit needs, as SGLang last said."""

    def pages_of(self, key: str) -> list[str]:
        return [f"{key}{self._suffix}{page}" for page in range(self._count)]

    def restorable(self, identity: Identity, keys: Sequence[str]) -> set[int]:
        """The lengths, in pages, at which it has all that a hit needs."""
        found = self._transfers.survey(identity, [f"{key}{self._suffix}{self._count - 1}" for key in keys])
        lengths, run = set(), 0
        for page in range(len(keys)):
            run = run + 1 if page in found else 0
            if run >= min(page + 1, self.trailing):
                lengths.add(page + 1)
        return lengths

    def move(self, writes: bool, identity: Identity, chain: Sequence[str], indices: Tensor) -> int:
        """The entries of the chain's last pages, as many as there are indices for. Returns the good ones."""
        starts, pages = indices[:: self.span].tolist(), _Pages(self._count, self._transfers.page_bytes)
        entry = torch.from_numpy(pages.rows).view(-1)[: self._bytes].view(self._dtype)
        move, rows = self._transfers.write if writes else self._transfers.read, torch.arange(self._count)
        for done, start in enumerate(starts):
            before = chain[: len(chain) - len(starts) + done + 1]
            if writes:
                entry.copy_(self._pool.get_data_page(start, flat=True))
                if not self._is_finite(pages.rows.data):
                    return done
            if move(identity, [*before, *self.pages_of(before[-1])], rows[:, None], pages) < self._count:
                return done
            if not writes:
                self._pool.set_from_flat_data_page(start, entry)
        return len(starts)
