"""KV writes and causal attention over a paged pool, in plain torch.

These run the model on a CPU, and are the twins of the kernels in `attention_triton`. A pool is a view
`[pages, kv_heads, page_size, dim]` whose strides are whole vectors, the same for K and V. Whatever
lies beyond a sequence's length may be NaN, so it is never read.
"""

from __future__ import annotations

import functools
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

_Dense = Callable[[Tensor, Tensor, Tensor, Tensor], None]
"""Attends `[kv_heads, queries, group, dim]`, the last positions of K and V `[kv_heads, length, dim]`,
into the fourth argument."""

_FLASH_QUERIES = 256
_PRODUCT_QUERIES = 128
_PROBE_KEYS = 2048


@dataclass
class Sequences:
    """Whose queries these are. A sequence's queries are its last positions, and their KV is in the pool.

    One serves one step, over layers of equal strides: the first layer works out what all will read.
    """

    query_starts: Tensor
    """[sequences + 1] rows of the queries."""
    lengths: Tensor
    """[sequences] tokens, the queries included."""
    page_starts: Tensor
    """[sequences] where each page table begins in `pages`."""
    pages: Tensor
    longest_query: int
    _spans: list[tuple[slice, Tensor]] = field(default_factory=list, init=False)
    _pattern: Tensor | None = field(default=None, init=False)

    def spans(self, pool: Tensor) -> list[tuple[slice, Tensor]]:
        """Each sequence's rows of the queries, and its `[kv_heads, length]` rows of `_vectors(pool)`."""
        if not self._spans:
            _, kv_heads, page_size, dim = pool.shape
            page_stride, head_stride, token_stride = (stride // dim for stride in pool.stride()[:3])
            heads = torch.arange(kv_heads, device=pool.device)[:, None] * head_stride
            tokens = torch.arange(page_size, device=pool.device) * token_stride
            bounds = pairwise(self.query_starts.tolist())
            for (first, end), length, at in zip(
                bounds, self.lengths.tolist(), self.page_starts.tolist(), strict=True
            ):
                pages = self.pages[at : at - (-length // page_size), None].long()
                self._spans.append(
                    (slice(first, end), heads + (pages * page_stride + tokens).view(-1)[:length])
                )
        return self._spans

    def pattern(self, pool: Tensor, heads: int) -> Tensor:
        """A sparse matrix that marks, for each query head of each decode, its rows of `_vectors(pool)`."""
        if self._pattern is None:
            group = heads // pool.shape[1]
            columns = torch.cat([rows.repeat(1, group).view(-1) for _, rows in self.spans(pool)])
            bounds = F.pad(self.lengths.repeat_interleave(heads).cumsum(0), (1, 0))
            size = len(bounds) - 1, len(_vectors(pool))
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # "CSR is in beta"
                # The columns are not sorted, which sampled_addmm does not need.
                self._pattern = torch.sparse_csr_tensor(
                    bounds, columns, torch.zeros(len(columns)), size, check_invariants=False
                )
        return self._pattern


def write_kv(k: Tensor, v: Tensor, k_pool: Tensor, v_pool: Tensor, pages: Tensor, offsets: Tensor) -> None:
    """Stores `[tokens, kv_heads, dim]` at each token's page and offset. A narrower dtype saturates."""
    for fresh, pool in (k, k_pool), (v, v_pool):
        if fresh.dtype != pool.dtype:
            limit = torch.finfo(pool.dtype).max
            fresh = fresh.float().clamp(-limit, limit).to(pool.dtype)
        pool[pages, :, offsets] = fresh


def attend(q: Tensor, k_pool: Tensor, v_pool: Tensor, sequences: Sequences, out: Tensor) -> None:
    """Attention of the sequences' rows of `q`, which is `[tokens, heads, dim]`, into those of `out`."""
    _, kv_heads, _, dim = k_pool.shape
    if sequences.longest_query == 1 and q.is_cpu and q.dtype == k_pool.dtype == torch.float32:
        _decode_in_place(q, k_pool, v_pool, sequences, out)
        return
    dense = _best_dense(q.dtype) if q.is_cpu else _by_products
    keys, values = _vectors(k_pool), _vectors(v_pool)
    q, out = (x.unflatten(1, (kv_heads, -1)).transpose(0, 1) for x in (q, out))
    for span, rows in sequences.spans(k_pool):
        k, v = (x.index_select(0, rows.view(-1)).view(kv_heads, -1, dim).to(q.dtype) for x in (keys, values))
        dense(q[:, span], k, v, out[:, span])


def _vectors(pool: Tensor) -> Tensor:
    """The memory that a pool spans as a contiguous `[rows, dim]`. Most rows belong to other layers."""
    pages, kv_heads, page_size, dim = pool.shape
    page_stride, head_stride, token_stride, item_stride = pool.stride()
    if item_stride != 1 or page_stride % dim or head_stride % dim or token_stride % dim:
        raise ValueError(f"the strides {pool.stride()} are not whole vectors of {dim}")
    last = (pages - 1) * page_stride + (kv_heads - 1) * head_stride + (page_size - 1) * token_stride
    return pool.as_strided((last // dim + 1, dim), (dim, 1))


def _decode_in_place(q: Tensor, k_pool: Tensor, v_pool: Tensor, sequences: Sequences, out: Tensor) -> None:
    """Reads K and V where they lie, for the whole batch at once.

    A decode is bound by memory, and gathering the pages first would cost as much as attending. The
    scores are a sampled product with the pool, and the result is a weighted bag of its vectors.
    """
    _, heads, dim = q.shape
    spans, pattern = sequences.spans(k_pool), sequences.pattern(k_pool, heads)
    decodes = slice(spans[0][0].start, spans[-1][0].stop)
    queries = q[decodes].reshape(-1, dim)
    scores = torch.sparse.sampled_addmm(pattern, queries, _vectors(k_pool).t(), alpha=dim**-0.5).values()
    for own in scores.split_with_sizes([heads * rows.shape[1] for _, rows in spans]):
        by_head = own.view(heads, -1)
        torch.softmax(by_head, 1, out=by_head)
    out[decodes] = F.embedding_bag(
        pattern.col_indices(),
        _vectors(v_pool),
        pattern.crow_indices(),
        mode="sum",
        per_sample_weights=scores,
        include_last_offset=True,
    ).view(-1, heads, dim)


def _by_flash(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
    """torch's CPU flash attention aligns a causal mask at the top left, and is slow with any other.

    So a block of queries attends to itself with that mask, and to all before it with none. The two are
    merged by their log-sum-exps. Without a mask, a group's heads fold into the rows of one product.
    """
    flash = torch._scaled_dot_product_flash_attention_for_cpu
    prefix = k.shape[1] - q.shape[1]
    if q.shape[1] == 1:
        out[:, 0] = flash(q[None, :, 0], k[None], v[None])[0][0]
        return
    for first in range(0, q.shape[1], _FLASH_QUERIES):
        block = q[:, first : first + _FLASH_QUERIES].transpose(1, 2).contiguous()
        start, end = prefix + first, prefix + first + block.shape[2]
        own_k, own_v = (x[:, None, start:end].expand_as(block) for x in (k, v))
        result, own_weight = flash(block, own_k, own_v, is_causal=True)
        if start:
            past, past_weight = flash(block.flatten(1, 2)[None], k[None, :, :start], v[None, :, :start])
            share = (past_weight.reshape(own_weight.shape) - own_weight).sigmoid_()
            result = result.float().lerp_(past.reshape(block.shape).float(), share[..., None])
        out[:, first : first + _FLASH_QUERIES] = result.transpose(1, 2)


def _by_products(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
    """Two batched products for each block of queries, with a group's heads folded into the rows."""
    kv_heads, queries, group, dim = q.shape
    size = min(queries, _PRODUCT_QUERIES)
    future = torch.ones(size, size, dtype=torch.bool, device=q.device).triu_(1)[:, None]
    for first in range(0, queries, size):
        count = min(size, queries - first)
        end = k.shape[1] - queries + first + count
        block = (q[:, first : first + count] * dim**-0.5).reshape(kv_heads, -1, dim)
        scores = torch.bmm(block, k[:, :end].mT)
        own = scores.view(kv_heads, count, group, end)[..., end - count :]
        own.masked_fill_(future[:count, :, :count], -torch.inf)
        out[:, first : first + count] = torch.bmm(scores.softmax(-1), v[:, :end]).unflatten(1, (count, group))


@functools.cache
def _best_dense(dtype: torch.dtype) -> _Dense:
    """Products can win where the CPU multiplies bfloat16 itself, and are many times slower elsewhere."""
    if dtype != torch.bfloat16 or not cpu_has_bfloat16():
        return _by_flash
    q, kv = torch.ones(2, 256, 4, 64, dtype=dtype), torch.ones(2, _PROBE_KEYS, 64, dtype=dtype)

    def seconds(dense: _Dense) -> float:
        started = time.perf_counter()
        dense(q, kv, kv, torch.empty_like(q))
        return time.perf_counter() - started

    return min((_by_flash, _by_products), key=lambda dense: min(seconds(dense) for _ in range(4)))


def cpu_has_bfloat16() -> bool:
    """Whether the CPU multiplies bfloat16 itself. Emulating it is several times slower than float32."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
