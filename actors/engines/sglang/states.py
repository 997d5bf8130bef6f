"""`StatePool`, which stores one of SGLang's pools of windows or of recurrent state beside its KV."""

from __future__ import annotations

import json
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache.hicache_storage import l3_page_span

from kvtier.actors.engines.finite import finite_check, kv_dtype
from kvtier.actors.engines.sglang.client import StoreClient
from kvtier.actors.engines.sglang.layouts import dtype_label
from kvtier.actors.engines.sglang.machine import ControllerClient
from kvtier.actors.engines.sglang.names import Chain, PageNames


class StatePool:
    """Entries are raw bytes, and so are read only by the same rank of the same version of SGLang."""

    def __init__(self, name: str, pool: Any, config: Any, client: StoreClient | ControllerClient) -> None:
        self._pool, blank = pool, pool.get_dummy_flat_data_page()
        self._dtype, self._bytes, self.span = blank.dtype, blank.nbytes, l3_page_span(pool)
        dtypes = [str(value) for field, value in sorted(vars(pool).items()) if field.endswith("dtype")]
        rank = [config.tp_rank, config.tp_size, config.pp_rank, config.pp_size, config.attn_cp_rank]
        facts = [str(name), version("sglang"), type(pool).__name__, pool.layout, dtypes, self._bytes, rank]
        self._entries = client.states(json.dumps(facts), self._bytes)
        dtype, buffers = kv_dtype(pool.dtype, dtype_label(config)), getattr(pool, "slot_state_buffers", ())
        others = getattr(pool, "temporal_dtype", dtype), *(buffer.dtype for buffer in buffers)
        self._is_finite = finite_check([dtype, *others])
        self.trailing = 1
        """How many entries before its end a hit needs, as SGLang last said."""

    def touch(self, names: PageNames, chain: Chain) -> None:
        self._entries.touch(names, chain[-self.trailing :])

    def restorable(self, names: PageNames, keys: Chain) -> set[int]:
        """Return the lengths, in pages, at which the store has all the entries that a hit needs."""
        found = self._entries.survey(names, keys)
        lengths, run = set(), 0
        for page in range(len(keys)):
            run = run + 1 if page in found else 0
            if run >= min(page + 1, self.trailing):
                lengths.add(page + 1)
        return lengths

    def move(self, writes: bool, names: PageNames, chain: Chain, indices: torch.Tensor) -> int:
        """Read or write the entries of the chain's last pages, and return the number of leading good ones."""
        starts = indices[:: self.span].tolist()
        pages = np.zeros(self._entries.shape, np.uint8)
        entry = torch.from_numpy(pages).view(-1)[: self._bytes].view(self._dtype)

        def copy(some: slice, buffer: memoryview) -> None:
            ours = np.frombuffer(buffer, np.uint8, pages[some].size).reshape(pages[some].shape)
            np.copyto(ours if writes else pages[some], pages[some] if writes else ours)

        for done, start in enumerate(starts):
            before = chain[: len(chain) - len(starts) + done + 1]
            if writes:
                entry.copy_(self._pool.get_data_page(start, flat=True))
                if not self._is_finite(pages.data):
                    return done
            if not self._entries.move(writes, names, before, copy):
                return done
            if not writes:
                self._pool.set_from_flat_data_page(start, entry)
        return len(starts)
