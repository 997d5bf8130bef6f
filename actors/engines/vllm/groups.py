"""Maps vLLM's groups of layers to pages and checkpoints.

Each group has a block table of its own, but all draw on one pool of blocks. So for a hybrid model a page is
the raw bytes of a block, whichever group holds it. One group of full attention gives the pages of the tokens.
A checkpoint is the blocks that each other group needs at a boundary: its last window, or its state.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, TypeVar

import torch
import vllm
from torch import Tensor
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager

from kvtier.runtime.spec import KVSpec, Part, StateSpec

T = TypeVar("T")
Tables = Sequence[Sequence[int]]
"""A request's blocks in each group."""

IS_0_35 = vllm.__version__.startswith("0.35.")
_WORD = 4  # Copies move words of so many bytes, so a load never tears a number that another request reads.


def is_hybrid(kv_config: Any) -> bool:
    return [group.manager_cls for group in kv_config.kv_cache_groups] != [FullAttentionManager]


def distinct_specs(kv_config: Any) -> list[Any]:
    """Return the kinds of KV that the model's layers keep, over all pipeline stages."""
    if IS_0_35:
        specs = (group.distinct_specs for group in kv_config.kv_cache_groups)
    else:
        specs = (group.kv_cache_specs.values() for group in kv_config.global_kv_cache_groups)
    return list(dict.fromkeys(chain(*specs)))


class Groups:
    """Knows which of a request's blocks are its tokens' pages, and which make a checkpoint."""

    def __init__(self, vllm_config: Any, kv_config: Any) -> None:
        self._groups = groups = kv_config.kv_cache_groups
        self.block_sizes: list[int] = [group.block_size for group in groups]
        self.step = math.lcm(*self.block_sizes)
        """Checkpoints lie at multiples of this."""
        full = [at for at, group in enumerate(groups) if group.manager_cls is FullAttentionManager]
        self._paged = full[0] if full else None
        self.page_size = self.block_sizes[full[0]] if full else self.step
        self.recurrent_groups = [at for at, group in enumerate(groups) if group.manager_cls is MambaManager]
        self._kept: dict[int, int] = {}  # For each other group, the most blocks that a checkpoint has of it.
        for at, group in enumerate(groups):
            # A further group of full attention is a window that is as long as the context.
            reach = vllm_config.model_config.max_model_len if at in full else group.sliding_window_reach
            if at != self._paged:
                self._kept[at] = 1 if at in self.recurrent_groups else -(-reach // group.block_size)

    def token_blocks(self, tables: Sequence[Sequence[T]], start: int, end: int) -> list[T]:
        """Return the whole blocks of these tokens."""
        table = () if self._paged is None else tables[self._paged]
        return list(table[start // self.page_size : end // self.page_size])

    def checkpoint(self, tables: Tables, position: int) -> list[int] | None:
        """Return a checkpoint's blocks, or None if vLLM has freed any of them."""
        blocks: list[int] = []
        for at, count in self._kept.items():
            if position % self.step or len(tables[at]) < (end := position // self.block_sizes[at]):
                return None
            blocks += tables[at][max(0, end - count) : end]
        return None if 0 in blocks else blocks

    def recurrent(self, tables: Tables, position: int) -> list[int]:
        """Return those of a checkpoint's blocks that hold a recurrent state."""
        return [tables[at][position // self.block_sizes[at] - 1] for at in self.recurrent_groups]

    def adopt(self, tensors: dict[str, Tensor], blocks: int) -> tuple[KVSpec, list[tuple[Tensor]]]:
        """Return the spec of a block's bytes, and views of them."""
        names = [name for group in self._groups for name in group.layer_names]
        views = _regions([tensors[name] for name in names], blocks, self.page_size)
        page_bytes, states = sum(view[0].nbytes for view in views), []
        for at, count in self._kept.items():
            if page_bytes % (size := self.block_sizes[at]) or page_bytes % 16:
                raise ValueError("kvtier: the sizes of this model's blocks do not divide each other")
            window = 0 if at in self.recurrent_groups else count * size
            width = page_bytes // size if window else page_bytes
            states.append(StateSpec(str(at), (width,), "uint8", window))
        layers = [KVSpec(1, 1, (Part("block", view.shape[-1], "float32"),)) for view in views]
        spec = replace(KVSpec.hybrid(layers, states), paged=self._paged is not None)
        return spec, [(view,) for view in views]


def _regions(tensors: list[Tensor], blocks: int, page_size: int) -> list[Tensor]:
    """Return views [blocks, 1, page_size, words] that cover each byte of a block once. Groups overlap."""
    spans, strides, merged = [], set(), list[list[int]]()
    for tensor in tensors:
        first, start = tensor[: len(tensor) // blocks], int(tensor.storage_offset())  # A kernel may split it.
        end = int(first[(-1,) * first.ndim].storage_offset()) + 1
        spans.append([start * tensor.itemsize, end * tensor.itemsize])
        strides.add((len(first) * tensor.stride(0) * tensor.itemsize, tensor.untyped_storage().data_ptr()))
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    ((stride, _), *others), unit = strides, _WORD * page_size
    if others or any(end - start > stride or (end - start) % unit or start % _WORD for start, end in merged):
        raise ValueError("kvtier: this layout of a hybrid model's blocks is not supported")
    words = torch.empty(0, dtype=torch.float32, device=tensors[0].device).set_(tensors[0].untyped_storage())
    rows = (words.as_strided((blocks, (b - a) // _WORD), (stride // _WORD, 1), a // _WORD) for a, b in merged)
    return [each.unflatten(1, (1, page_size, -1)) for each in rows]
