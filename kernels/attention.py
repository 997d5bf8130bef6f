"""KV writes and causal attention over a paged pool, in plain torch.

These run the model on a CPU, and are the reference for the kernels in `attention_triton`. A pool is a view
`[pages, kv_heads, page_size, dim]` of contiguous vectors. K and V may differ in `dim` and in strides.
Whatever lies beyond a sequence's length may be NaN, so it is never read.
"""

from __future__ import annotations

import functools
import math
import struct
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kvtier.kernels import native

_FLASH_QUERIES = 256  # query tokens in one block of `_by_flash`
_MATMUL_QUERIES = 128  # query tokens in one block of `_by_matmul`
_PROBE_KEYS = 2048  # the context length, in tokens, at which `_best_dense` times the two
_ATTENTION = struct.Struct("P5q" * 4 + "4P5qP2d")  # as in c/attention.h


class Scoring(NamedTuple):
    """The options that turn a query and its keys into attention scores."""

    scale: float | None = None
    """The softmax scale. By default it is `1 / sqrt(dim)` of K."""
    window: int = 0
    """The sliding window: a query sees this many keys, its own included. 0 means all."""
    soft_cap: float = 0.0
    """If set, a score becomes `soft_cap * tanh(score / soft_cap)`."""
    sinks: Tensor | None = None
    """Attention sinks: for each head, the score of one extra key whose value is zero."""

    def factor(self, dim: int) -> float:
        return 1 / math.sqrt(dim) if self.scale is None else self.scale


PLAIN = Scoring()
_Dense = Callable[[Tensor, Tensor, Tensor, Tensor, Scoring], None]
"""Attention over gathered K and V, as `dense(q, k, v, out, scoring)`.

`q` is `[kv_heads, queries, group, dim]`. Its queries are the last positions of K and V, which are `[kv_heads,
length, dim]`.
"""


class _Rows(NamedTuple):
    """A pool's shape and strides, counted in rows of the matrix that `_vectors` returns."""

    total: int
    kv_heads: int
    page_size: int
    strides: tuple[int, ...]


@dataclass
class Sequences:
    """The attention metadata of one step: each sequence's queries, length and page table.

    A sequence's queries are its last positions, and their KV is already in the pool. Each tensor is
    contiguous int32. Indexes are computed for the first layer of each shape, and reused for the others.
    """

    query_starts: Tensor
    """[sequences + 1] rows of the queries."""
    lengths: Tensor
    """[sequences] tokens, the queries included."""
    page_starts: Tensor
    """[sequences] where each page table begins in `pages`."""
    pages: Tensor
    longest_query: int
    _spans: dict[object, list[tuple[slice, Tensor]]] = field(default_factory=dict, init=False)
    _patterns: dict[object, Tensor] = field(default_factory=dict, init=False)

    def spans(self, rows: _Rows, window: int) -> list[tuple[slice, Tensor]]:
        """Return each sequence's rows of the queries, and the `[kv_heads, length]` pool rows they see."""
        if (rows, window) not in self._spans:
            spans = self._spans[rows, window] = []
            size, (page_stride, head_stride, token_stride) = rows.page_size, rows.strides
            heads = torch.arange(rows.kv_heads, device=self.pages.device)[:, None] * head_stride
            tokens = torch.arange(size, device=self.pages.device) * token_stride
            bounds = pairwise(self.query_starts.tolist())
            for (first, end), length, at in zip(
                bounds, self.lengths.tolist(), self.page_starts.tolist(), strict=True
            ):
                pages = self.pages[at : at - (-length // size), None].long()
                unseen = max(0, length - (end - first) - window + 1) if window else 0
                seen = (pages * page_stride + tokens).view(-1)[unseen:length]
                spans.append((slice(first, end), heads + seen))
        return self._spans[rows, window]

    def pattern(self, rows: _Rows, window: int, heads: int) -> Tensor:
        """Return a sparse matrix that marks the pool rows that each query head of each decode sees."""
        if (key := (rows, window, heads)) not in self._patterns:
            group = heads // rows.kv_heads
            columns = torch.cat([seen.repeat(1, group).view(-1) for _, seen in self.spans(rows, window)])
            lengths = self.lengths.clamp(max=window) if window else self.lengths
            bounds = F.pad(lengths.repeat_interleave(heads).cumsum(0), (1, 0))
            size = len(bounds) - 1, rows.total
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # "CSR is in beta"
                # The columns are not sorted, which sampled_addmm does not need.
                self._patterns[key] = torch.sparse_csr_tensor(
                    bounds, columns, torch.zeros(len(columns)), size, check_invariants=False
                )
        return self._patterns[key]


def write_kv(k: Tensor, v: Tensor, k_pool: Tensor, v_pool: Tensor, pages: Tensor, offsets: Tensor) -> None:
    write(k, k_pool, pages, offsets)
    write(v, v_pool, pages, offsets)


def write(fresh: Tensor, pool: Tensor, pages: Tensor, offsets: Tensor) -> None:
    """Store `[tokens, kv_heads, dim]` at each token's page and offset. A narrower dtype saturates."""
    if fresh.dtype != pool.dtype:
        limit = torch.finfo(pool.dtype).max
        fresh = fresh.float().clamp(-limit, limit).to(pool.dtype)
    pool[pages, :, offsets] = fresh


def attend(
    q: Tensor, k_pool: Tensor, v_pool: Tensor, sequences: Sequences, out: Tensor, scoring: Scoring = PLAIN
) -> None:
    """Compute attention for the sequences' rows of `q`, which is `[tokens, heads, dim]`, into `out`."""
    if q.is_cpu and _attend_in_c(q, k_pool, v_pool, sequences, out, scoring):
        return None
    (keys, k_rows), (values, v_rows) = _vectors(k_pool), _vectors(v_pool)
    if (
        sequences.longest_query == 1
        and q.is_cpu
        and q.dtype == keys.dtype == values.dtype == torch.float32
        and keys.is_contiguous()
        and values.is_contiguous()
    ):
        return _decode_in_place(q, keys, values, k_rows, v_rows, sequences, out, scoring)
    is_plain = not (scoring.window or scoring.soft_cap) and scoring.sinks is None
    dense = _best_dense(q.dtype) if q.is_cpu and is_plain and q.shape[2] == out.shape[2] else _by_matmul
    q, out = (x.unflatten(1, (k_rows.kv_heads, -1)).transpose(0, 1) for x in (q, out))
    for (span, k_seen), (_, v_seen) in zip(
        sequences.spans(k_rows, scoring.window), sequences.spans(v_rows, scoring.window), strict=True
    ):
        k, v = _select(keys, k_seen).to(q.dtype), _select(values, v_seen).to(q.dtype)
        dense(q[:, span], k, v, out[:, span], scoring)


def gather(pool: Tensor, sequences: Sequences) -> list[Tensor]:
    """Return a copy of each sequence's K or V, as `[kv_heads, length, dim]`."""
    vectors, rows = _vectors(pool)
    return [_select(vectors, seen) for _, seen in sequences.spans(rows, 0)]


def _select(vectors: Tensor, seen: Tensor) -> Tensor:
    return vectors.index_select(0, seen.view(-1)).view(*seen.shape, -1)


def _vectors(pool: Tensor) -> tuple[Tensor, _Rows]:
    """View the memory that a pool spans as `[rows, dim]`. Most rows belong to other layers.

    Rows overlap where the strides are not whole vectors.
    """
    rows, step = _rows(pool.shape, pool.stride())
    return pool.as_strided((rows.total, pool.shape[3]), (step, 1)), rows


@functools.lru_cache(maxsize=256)
def _rows(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[_Rows, int]:
    if strides[3] != 1:
        raise ValueError(f"with the strides {strides}, a vector is not contiguous")
    step = math.gcd(shape[3], *strides[:3])
    in_rows = tuple(stride // step for stride in strides[:3])
    last = sum((size - 1) * stride for size, stride in zip(shape, in_rows, strict=False))
    return _Rows(last + 1, shape[1], shape[2], in_rows), step


def _attend_in_c(
    q: Tensor, k_pool: Tensor, v_pool: Tensor, sequences: Sequences, out: Tensor, scoring: Scoring
) -> bool:
    """Run a C kernel and return True, or return False if none is built or fits these tensors."""
    if not (library := native.library()) or k_pool.dtype != v_pool.dtype:
        return False
    if sequences.longest_query == 1:
        kernel = library.decode
    elif q.dtype == k_pool.dtype == torch.bfloat16 and not scoring.soft_cap and _prefills_in_c(library):
        kernel = library.prefill
    else:
        return False
    fields: list[float] = []
    for x in q, k_pool, v_pool, out:
        *strides, last_stride = x.stride()
        kind, dim = native.TYPES.get(x.dtype), x.size(-1)
        if kind is None or dim % native.LANES or last_stride != 1:
            return False
        fields += x.data_ptr(), kind, dim, *(*strides, 0)[:3]
    columns = sequences.query_starts, sequences.lengths, sequences.page_starts, sequences.pages
    sinks = None if scoring.sinks is None else scoring.sinks.float().contiguous()
    fields += [column.data_ptr() for column in columns]
    fields += sequences.lengths.numel(), q.size(1), k_pool.size(1), k_pool.size(2), scoring.window
    fields += 0 if sinks is None else sinks.data_ptr(), scoring.factor(q.size(2)), scoring.soft_cap
    if not kernel(_ATTENTION.pack(*fields)):
        raise MemoryError("no memory is left for attention")
    return True


@functools.cache
def _prefills_in_c(library: object) -> bool:
    """Whether to use the C prefill kernel. On a CPU with AMX, torch's kernels are kept, as they use it."""
    capabilities = torch.cpu.get_capabilities()
    is_suited = capabilities.get("avx512_bf16") and not capabilities.get("amx_bf16")
    return bool(is_suited) and hasattr(library, "prefill")


def _decode_in_place(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    k_rows: _Rows,
    v_rows: _Rows,
    sequences: Sequences,
    out: Tensor,
    scoring: Scoring,
) -> None:
    """Compute decode attention for the whole batch at once, reading K and V in place in the pool.

    A decode is bound by memory, and gathering the pages first would cost as much as attending. The
    scores are a sampled product with the pool, and the result is a weighted bag of its vectors.
    """
    _, heads, dim = q.shape
    spans = sequences.spans(k_rows, scoring.window)
    k_seen, v_seen = (sequences.pattern(rows, scoring.window, heads) for rows in (k_rows, v_rows))
    decodes = slice(spans[0][0].start, spans[-1][0].stop)
    queries = q[decodes].reshape(-1, dim)
    scores = torch.sparse.sampled_addmm(k_seen, queries, keys.t(), alpha=scoring.factor(dim)).values()
    _cap(scores, scoring)
    for own in scores.split_with_sizes([heads * seen.shape[1] for _, seen in spans]):
        _softmax(own.view(heads, -1), scoring.sinks)
    out[decodes] = F.embedding_bag(
        v_seen.col_indices(),
        values,
        v_seen.crow_indices(),
        mode="sum",
        per_sample_weights=scores,
        include_last_offset=True,
    ).view(len(spans), heads, -1)


def _cap(scores: Tensor, scoring: Scoring) -> None:
    if scoring.soft_cap:
        scores.div_(scoring.soft_cap).tanh_().mul_(scoring.soft_cap)


def _softmax(scores: Tensor, sinks: Tensor | None) -> None:
    """Apply softmax in place along the last axis. `sinks` broadcasts over the other axes."""
    if sinks is None:
        torch.softmax(scores, -1, out=scores)
    else:
        exact = scores.float()
        scores.copy_((exact - exact.logsumexp(-1).logaddexp(sinks.float())[..., None]).exp_())


def _by_flash(q: Tensor, k: Tensor, v: Tensor, out: Tensor, scoring: Scoring) -> None:
    """Compute dense attention with torch's CPU flash attention.

    That kernel aligns a causal mask at the top left, and is slow with any other mask. So a block of queries
    attends to itself with that mask, and to all earlier keys with none. The two results are merged by their
    log-sum-exps. Without a mask, a group's heads fold into the rows of one matmul.
    """
    flash = functools.partial(torch._scaled_dot_product_flash_attention_for_cpu, scale=scoring.scale)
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


def _by_matmul(q: Tensor, k: Tensor, v: Tensor, out: Tensor, scoring: Scoring) -> None:
    """Compute dense attention by two batched matmuls for each block of queries."""
    kv_heads, queries, group, dim = q.shape
    size, window = min(queries, _MATMUL_QUERIES), scoring.window
    future = torch.ones(size, size, dtype=torch.bool, device=q.device).triu_(1)[:, None]
    sinks = None if scoring.sinks is None else scoring.sinks.view(kv_heads, 1, group)
    for first in range(0, queries, size):
        count = min(size, queries - first)
        end = k.shape[1] - queries + first + count
        start = max(0, end - count - window + 1) if window else 0
        block = (q[:, first : first + count] * scoring.factor(dim)).reshape(kv_heads, -1, dim)
        scores = torch.bmm(block, k[:, start:end].mT)
        _cap(scores, scoring)
        by_query = scores.view(kv_heads, count, group, -1)
        by_query[..., -count:].masked_fill_(future[:count, :, :count], -torch.inf)
        if window and (passed := end - window - start) > 0:  # the keys that the last query cannot see
            by_query[..., :passed].masked_fill_(~future[:count, :, count - passed : count], -torch.inf)
        _softmax(by_query, sinks)
        out[:, first : first + count] = torch.bmm(scores, v[:, start:end]).unflatten(1, (count, group))


@functools.cache
def _best_dense(dtype: torch.dtype) -> _Dense:
    """Return the faster dense attention. Matmuls are timed only with native bfloat16, where they can win."""
    if dtype != torch.bfloat16 or not cpu_has_bfloat16():
        return _by_flash
    q, kv = torch.ones(2, 256, 4, 64, dtype=dtype), torch.ones(2, _PROBE_KEYS, 64, dtype=dtype)

    def seconds(dense: _Dense) -> float:
        started = time.perf_counter()
        dense(q, kv, kv, torch.empty_like(q), PLAIN)
        return time.perf_counter() - started

    return min((_by_flash, _by_matmul), key=lambda dense: min(seconds(dense) for _ in range(4)))


def cpu_has_bfloat16() -> bool:
    """Whether the CPU multiplies bfloat16 itself. Emulating it is several times slower than float32."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
