"""A hybrid model in vLLM: its groups of layers as pages and checkpoints.

Each group has a block table of its own, but all draw on one pool of blocks. So a page is the raw bytes of a
block, whichever group holds it. One group of full attention gives the pages of the tokens. A checkpoint is
the blocks that each other group needs at a boundary: its last window, or its state.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec

from kvtier.runtime.spec import KVSpec, Part, StateSpec

Tables = Sequence[Sequence[int]]
"""A request's blocks in each group."""

_WORD = 4  # bytes, so that a load into a block that another request reads never tears a number


class _Kept(NamedTuple):
    group: int
    block_size: int
    blocks: int
    """The most that a checkpoint has of it."""
    is_recurrent: bool


def is_hybrid(kv_config: Any) -> bool:
    return [group.manager_cls for group in kv_config.kv_cache_groups] != [FullAttentionManager]


def objection(vllm_config: Any, kv_config: Any) -> str | None:
    groups = kv_config.kv_cache_groups
    for group in groups:
        is_known = group.manager_cls in (FullAttentionManager, SlidingWindowManager, MambaManager)
        if not (is_known and group.prefix_cacheable and group.enable_kv_transfer):
            return f"layers that vLLM keeps by this {group.manager_cls.__name__} are not supported"
    if not any(isinstance(spec, AttentionSpec) for group in groups for spec in group.distinct_specs):
        return "a model with no attention is not supported, as a change of its weights would go unnoticed"
    if vllm_config.speculative_config or vllm_config.parallel_config.pipeline_parallel_size > 1:
        return "drafts and pipeline stages are not supported together with windows or recurrent state"
    if (kv_config.cache_hit_alignment_tokens or 0) % math.lcm(*(group.block_size for group in groups)):
        return "a prefix_match_unit within a block is not supported"
    return None


class Groups:
    def __init__(self, vllm_config: Any, kv_config: Any) -> None:
        self._groups = groups = kv_config.kv_cache_groups
        self.block_sizes: list[int] = [group.block_size for group in groups]
        self.step = math.lcm(*self.block_sizes)
        """Checkpoints lie at multiples of this."""
        full = [at for at, group in enumerate(groups) if group.manager_cls is FullAttentionManager]
        self.paged = full[0] if full else None
        self.page_size = self.step if self.paged is None else self.block_sizes[self.paged]
        self._kept = []
        for at, group in enumerate(groups):
            is_recurrent = group.manager_cls is MambaManager
            # A further group of full attention is a window that is as long as the context.
            reach = vllm_config.model_config.max_model_len if at in full else group.sliding_window_reach
            if at != self.paged:
                blocks = 1 if is_recurrent else -(-reach // group.block_size)
                self._kept.append(_Kept(at, group.block_size, blocks, is_recurrent))
        self.has_recurrent = any(kept.is_recurrent for kept in self._kept)

    def facts(self) -> list[Any]:
        """What decides the meaning of a block's bytes."""
        return [[group.block_size, repr(group.kv_cache_specs)] for group in self._groups]

    def checkpoint(self, tables: Tables, position: int) -> list[int] | None:
        """Its blocks, unless vLLM has let go of any."""
        blocks: list[int] = []
        for kept in self._kept:
            table, end = tables[kept.group], position // kept.block_size
            if position % self.step or len(table) < end:
                return None
            blocks += table[max(0, end - kept.blocks) : end]
        return None if 0 in blocks else blocks

    def recurrent(self, tables: Tables, position: int) -> list[int]:
        """Those of its blocks that hold a state."""
        return [
            tables[kept.group][position // kept.block_size - 1] for kept in self._kept if kept.is_recurrent
        ]

    def adopt(self, tensors: dict[str, Tensor], blocks: int) -> tuple[KVSpec, list[tuple[Tensor]]]:
        """The spec of a block's bytes, and views of them."""
        names = [name for group in self._groups for name in group.layer_names]
        views = [(view,) for view in _regions([tensors[name] for name in names], blocks, self.page_size)]
        page_bytes = sum(view[0].nbytes for (view,) in views)
        if any(page_bytes % kept.block_size for kept in self._kept) or page_bytes % 16:
            raise ValueError("kvtier: the sizes of this model's blocks do not divide each other")
        states = [
            StateSpec(str(kept.group), (page_bytes,), "uint8")
            if kept.is_recurrent
            else StateSpec(
                str(kept.group), (page_bytes // kept.block_size,), "uint8", kept.blocks * kept.block_size
            )
            for kept in self._kept
        ]
        layers = [KVSpec(1, 1, (Part("block", view.shape[-1], "float32"),)) for (view,) in views]
        return replace(KVSpec.hybrid(layers, states), paged=self.paged is not None), views


def _regions(tensors: list[Tensor], blocks: int, page_size: int) -> list[Tensor]:
    """Views [blocks, 1, page_size, words] that cover each byte of a block once, though the groups overlap."""
    spans = []
    for tensor in tensors:
        first = tensor[: len(tensor) // blocks]  # a kernel may split a block
        extent = 1 + sum(
            (size - 1) * stride for size, stride in zip(first.shape, first.stride(), strict=True)
        )
        sizes = (int(tensor.storage_offset()), extent, len(first) * tensor.stride(0))
        spans.append([each * tensor.itemsize for each in sizes])
    merged: list[list[int]] = []
    for start, extent, _ in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], start + extent)
        else:
            merged.append([start, start + extent])
    storage, stride, unit = tensors[0].untyped_storage(), spans[0][2], _WORD * page_size
    if (
        any(tensor.untyped_storage().data_ptr() != storage.data_ptr() for tensor in tensors)
        or any(span[2] != stride for span in spans)
        or any(end - start > stride or (end - start) % unit or start % _WORD for start, end in merged)
    ):
        raise ValueError("kvtier: this layout of a hybrid model's blocks is not supported")
    words = torch.empty(0, dtype=torch.float32, device=tensors[0].device).set_(storage)
    return [
        words.as_strided(
            (blocks, 1, page_size, (end - start) // unit),
            (stride // _WORD, (end - start) // _WORD, (end - start) // unit, 1),
            start // _WORD,
        )
        for start, end in merged
    ]
