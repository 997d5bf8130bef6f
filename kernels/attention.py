"""KV writes and causal attention over a paged pool, in plain torch.

These run the model on a CPU, and are the twins of the kernels in `attention_triton`. A pool is a
strided view `[pages, kv_heads, page_size, dim]`. Whatever lies beyond a sequence's length may be NaN,
so it is cut off, never multiplied by zero.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sequences:
    """Whose queries these are. A sequence's queries are its last positions, and their KV is in the pool."""

    query_starts: Tensor
    """[sequences + 1] rows of the queries."""
    lengths: Tensor
    """[sequences] tokens, the queries included."""
    page_starts: Tensor
    """[sequences] where each page table begins in `pages`."""
    pages: Tensor
    longest_query: int

    @cached_property
    def spans(self) -> list[tuple[int, int, int, int]]:
        """First row, end row, length and page start of each sequence, read once for all layers."""
        starts = self.query_starts.tolist()
        return list(zip(starts, starts[1:], self.lengths.tolist(), self.page_starts.tolist(), strict=False))


def write_kv(k: Tensor, v: Tensor, k_pool: Tensor, v_pool: Tensor, pages: Tensor, offsets: Tensor) -> None:
    """Stores `[tokens, kv_heads, dim]` at each token's page and offset. A narrower dtype saturates."""
    for fresh, pool in (k, k_pool), (v, v_pool):
        if fresh.dtype != pool.dtype:
            limit = torch.finfo(pool.dtype).max
            fresh = fresh.float().clamp(-limit, limit).to(pool.dtype)
        pool[pages, :, offsets] = fresh


def attend(q: Tensor, k_pool: Tensor, v_pool: Tensor, sequences: Sequences, out: Tensor) -> None:
    """Attention of `q`, which is `[tokens, heads, dim]`, into `out` of the same shape."""
    page_size = k_pool.shape[2]
    for first, end, length, page_start in sequences.spans:
        pages = sequences.pages[page_start : page_start - (-length // page_size)]
        k, v = (
            pool.index_select(0, pages).transpose(0, 1).flatten(1, 2)[:, :length].to(q.dtype)
            for pool in (k_pool, v_pool)
        )
        mask = torch.ones(end - first, length, dtype=torch.bool, device=q.device).tril(length - (end - first))
        out[first:end] = torch.nn.functional.scaled_dot_product_attention(
            q[first:end].transpose(0, 1)[None], k[None], v[None], mask, enable_gqa=True
        )[0].transpose(0, 1)
