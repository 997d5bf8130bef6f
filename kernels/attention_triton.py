"""KV writes and causal attention over a paged pool, in Triton. `attention` is the torch reference.

A launch depends on shapes alone and reads all lengths from tensors, so that a CUDA graph can replay it.
Numbers that change from step to step are not specialised on: nothing compiles after the warm-up.
"""

# A kernel's annotations are Triton's, not types.
# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

from __future__ import annotations

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtier.kernels.attention import PLAIN, Scoring, Sequences

_MAX_SPLITS = 64  # the most programs among which one context is split
_SHORTEST_SPLIT = 256  # the fewest context tokens that a program gets
_PROGRAMS_PER_SM = 4
_SHORT_QUERY_ROWS = 16  # the least that `tl.dot` takes


def write_kv(k: Tensor, v: Tensor, k_pool: Tensor, v_pool: Tensor, pages: Tensor, offsets: Tensor) -> None:
    tokens, kv_heads, dim = k.shape
    _check_vectors(k_pool, k, v)
    if (k_pool.shape, k_pool.stride()) != (v_pool.shape, v_pool.stride()):
        raise ValueError("one launch writes K and V only if they have the same shape and strides")
    limit = torch.finfo(k_pool.dtype).max
    if k_pool.dtype == torch.float8_e4m3fn:
        k_pool, v_pool = k_pool.view(torch.uint8), v_pool.view(torch.uint8)
    _write_kv[(tokens,)](
        *(k, v, k_pool, v_pool, pages, offsets),
        *(*k.stride()[:2], *v.stride()[:2], *k_pool.stride()[:3]),
        LIMIT=limit,
        HEADS=kv_heads,
        DIM=dim,
        BLOCK=triton.next_power_of_2(kv_heads * dim),
    )


def attend(
    q: Tensor, k_pool: Tensor, v_pool: Tensor, sequences: Sequences, out: Tensor, scoring: Scoring = PLAIN
) -> None:
    """Compute paged attention, with one kernel for both prefill and decode.

    A row of a tile is one query head of one token, so the heads that share a KV head read it once. When the
    tiles are too few to fill the GPU, as for a decode or a short question about a long cached prefix, the
    context is split among programs, as in flash decoding.
    """
    _check_vectors(k_pool, v_pool, q, out)
    (_, heads, dim), v_dim = q.shape, out.shape[2]
    _, kv_heads, page_size, _ = k_pool.shape
    count, longest = len(sequences.lengths), sequences.longest_query
    _, has_fp8 = _card(q.device)
    if k_pool.dtype == torch.float8_e4m3fn and not has_fp8:
        k_pool, v_pool = k_pool.view(torch.uint8), v_pool.view(torch.uint8)
    block_dim, block_v_dim = (max(16, triton.next_power_of_2(each)) for each in (dim, v_dim))
    # Tiles fit the 99 KB of shared memory that the smaller cards have. float32 is multiplied in registers.
    wide = max(block_dim, block_v_dim) > 128 or max(q.itemsize, k_pool.itemsize) > 2
    block_rows = _SHORT_QUERY_ROWS if longest == 1 else 32 if wide else 128
    tiles = triton.cdiv(longest * heads // kv_heads, block_rows)
    splits = min(_MAX_SPLITS, programs_to_fill(q.device) // (tiles * kv_heads * count))
    if longest == 1:
        splits = max(splits, 4)  # one long request among many short ones must not hold up the step
    split = splits > 1
    slots = count * longest * heads * splits if split else 1
    parts = torch.empty((slots, v_dim), dtype=torch.float32, device=q.device)
    weights = torch.empty(slots, dtype=torch.float32, device=q.device)
    _attend[(tiles * count, kv_heads, max(1, splits))](
        *(q, k_pool, v_pool, out, parts, weights, weights if scoring.sinks is None else scoring.sinks),
        *(sequences.query_starts, sequences.lengths, sequences.page_starts, sequences.pages),
        *(*q.stride()[:2], *out.stride()[:2], *k_pool.stride()[:3], *v_pool.stride()[:3], tiles, longest),
        LOG2_E=math.log2(math.e),
        SCALE=scoring.factor(dim),
        WINDOW=scoring.window,
        SOFT_CAP=scoring.soft_cap,
        SINKS=scoring.sinks is not None,
        ALIKE=k_pool.stride() == v_pool.stride(),
        GROUP=heads // kv_heads,
        DIM=dim,
        V_DIM=v_dim,
        PAGE_SIZE=page_size,
        SPLIT=split,
        SHORTEST_SPLIT=_SHORTEST_SPLIT,
        BLOCK_ROWS=block_rows,
        BLOCK_KEYS=32 if wide else 64,
        BLOCK_DIM=block_dim,
        BLOCK_V_DIM=block_v_dim,
        num_warps=4 if longest == 1 else 8,
        num_stages=2,
    )
    if split:
        _merge[(count * longest, heads)](
            *(out, parts, weights, sequences.query_starts, *out.stride()[:2], longest, splits),
            DIM=v_dim,
            BLOCK_SPLITS=_MAX_SPLITS,
            BLOCK_DIM=block_v_dim,
        )


def programs_to_fill(device: torch.device) -> int:
    """Return how many Triton programs it takes to keep all of the GPU's SMs busy."""
    return _PROGRAMS_PER_SM * _card(device)[0]


@functools.cache
def _card(device: torch.device) -> tuple[int, bool]:
    """Return the GPU's number of SMs, and whether it converts fp8 e4m3 in hardware."""
    card = torch.cuda.get_device_properties(device)
    return card.multi_processor_count, (card.major, card.minor) >= (8, 9)


def _check_vectors(*tensors: Tensor) -> None:
    if any(tensor.stride(-1) != 1 for tensor in tensors):
        raise ValueError("every vector must be contiguous")


@triton.jit
def _to_e4m3(x):
    """Convert float32 within ±448, or NaN, to e4m3 bits, rounding to even. GPUs before sm_89 cannot."""
    bits = x.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    normal = ((size + 0x7FFFF + ((size >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    # The last bit of 2^14 is worth 2^-9, the step between subnormals, so the addition rounds.
    subnormal = (tl.abs(x) + 16384.0).to(tl.int32, bitcast=True) & 0xF
    rounded = tl.where(size > 0x7F800000, 0x7F, tl.where(tl.abs(x) < 0.015625, subnormal, normal))
    return (rounded | ((bits >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def _store(pointers, x, mask, LIMIT: tl.constexpr):
    if pointers.dtype.element_ty != x.dtype:
        x = x.to(tl.float32)
        x = tl.where(x > LIMIT, LIMIT, tl.where(x < -LIMIT, -LIMIT, x))  # `tl.minimum` would hide a NaN
        if pointers.dtype.element_ty == tl.uint8:
            x = _to_e4m3(x)
    tl.store(pointers, x.to(pointers.dtype.element_ty), mask)


@triton.jit
def _load(pointers, mask, dtype: tl.constexpr):
    x = tl.load(pointers, mask, other=0.0)
    if pointers.dtype.element_ty == tl.uint8:
        # e4m3's bits, set in a float16, give its value over 2^8, subnormals too.
        bits = x.to(tl.uint16)
        x = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.float16, bitcast=True) * 256.0
        x = tl.where((bits & 0x7F) == 0x7F, float("nan"), x)
    elif pointers.dtype.element_ty == tl.float8e4nv:
        x = x.to(tl.float16)
    return x.to(dtype)


@triton.jit
def _write_kv(
    k, v, k_pool, v_pool, pages, offsets,
    k_token_stride, k_head_stride, v_token_stride, v_head_stride, page_stride, head_stride, token_stride,
    LIMIT: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    items = tl.arange(0, BLOCK)
    head, dim, mask = (items // DIM).to(tl.int64), items % DIM, items < HEADS * DIM
    page, offset = tl.load(pages + token).to(tl.int64), tl.load(offsets + token).to(tl.int64)
    target = page * page_stride + offset * token_stride + head * head_stride + dim
    key = tl.load(k + token * k_token_stride + head * k_head_stride + dim, mask)
    _store(k_pool + target, key, mask, LIMIT)
    value = tl.load(v + token * v_token_stride + head * v_head_stride + dim, mask)
    _store(v_pool + target, value, mask, LIMIT)


@triton.jit(do_not_specialize=["tiles", "longest"])
def _attend(
    q, k_pool, v_pool, out, parts, weights, sinks, query_starts, lengths, page_starts, pages,
    q_token_stride, q_head_stride, out_token_stride, out_head_stride, page_stride, head_stride, token_stride,
    v_page_stride, v_head_stride, v_token_stride, tiles, longest,
    LOG2_E: tl.constexpr, SCALE: tl.constexpr, WINDOW: tl.constexpr, SOFT_CAP: tl.constexpr,
    SINKS: tl.constexpr, ALIKE: tl.constexpr,
    GROUP: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr, PAGE_SIZE: tl.constexpr,
    SPLIT: tl.constexpr, SHORTEST_SPLIT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_KEYS: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_V_DIM: tl.constexpr,
):  # fmt: skip
    sequence, kv_head = tl.program_id(0) // tiles, tl.program_id(1)
    first_row = (tiles - 1 - tl.program_id(0) % tiles) * BLOCK_ROWS  # the longest tiles start first
    query_start = tl.load(query_starts + sequence)
    queries = tl.load(query_starts + sequence + 1) - query_start
    if first_row >= queries * GROUP:
        return
    prefix = tl.load(lengths + sequence) - queries
    table = pages + tl.load(page_starts + sequence)
    rows = first_row + tl.arange(0, BLOCK_ROWS)
    dims, v_dims = tl.arange(0, BLOCK_DIM), tl.arange(0, BLOCK_V_DIM)
    query, head = rows // GROUP, kv_head * GROUP + rows % GROUP
    token = (query_start + query).to(tl.int64)
    row_mask = (query < queries)[:, None] & (dims < DIM)[None, :]
    q_tile = tl.load(
        q + (token * q_token_stride + head * q_head_stride)[:, None] + dims[None, :], row_mask, other=0.0
    )

    first = 0
    end = prefix + tl.minimum(queries, (first_row + BLOCK_ROWS - 1) // GROUP + 1)
    if WINDOW:
        first = tl.maximum(0, prefix + first_row // GROUP - WINDOW + 1)
    if SPLIT:
        share = tl.maximum(tl.cdiv(end - first, tl.num_programs(2)), SHORTEST_SPLIT)
        share = tl.cdiv(share, BLOCK_KEYS) * BLOCK_KEYS
        first += tl.program_id(2) * share
        end = tl.minimum(end, first + share)

    # The peak starts finite, so that a row which sees no key of a split gives 0 and not NaN.
    peak = tl.full([BLOCK_ROWS], -1e30, tl.float32)
    total = tl.zeros([BLOCK_ROWS], tl.float32)
    if SINKS:  # the first split counts them
        peak = tl.where(tl.program_id(2) == 0, tl.load(sinks + head).to(tl.float32) * LOG2_E, peak)
        total += tl.where(tl.program_id(2) == 0, 1.0, 0.0)
    result = tl.zeros([BLOCK_ROWS, BLOCK_V_DIM], tl.float32)
    for start in range(first, end, BLOCK_KEYS):
        keys = start + tl.arange(0, BLOCK_KEYS)
        page = tl.load(table + keys // PAGE_SIZE, keys < end, other=0).to(tl.int64)
        vectors = page * page_stride + kv_head.to(tl.int64) * head_stride + (keys % PAGE_SIZE) * token_stride
        key_mask = (keys < end)[:, None] & (dims < DIM)[None, :]  # what lies beyond may be NaN
        k_tile = _load(k_pool + vectors[:, None] + dims[None, :], key_mask, q_tile.dtype)
        scores = tl.dot(q_tile, tl.trans(k_tile), input_precision="ieee")  # not TF32
        if SOFT_CAP > 0:
            scores = (1 - 2 / (1 + tl.exp(scores * (2 * SCALE / SOFT_CAP)))) * (SOFT_CAP * LOG2_E)  # tanh
        else:
            scores *= SCALE * LOG2_E
        seen = (keys < end)[None, :] & (keys[None, :] <= (prefix + query)[:, None])
        if WINDOW:
            seen &= keys[None, :] > (prefix + query - WINDOW)[:, None]
        scores = tl.where(seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        fade, shares = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
        if not ALIKE:
            vectors = page * v_page_stride + kv_head.to(tl.int64) * v_head_stride
            vectors += (keys % PAGE_SIZE) * v_token_stride
        value_mask = (keys < end)[:, None] & (v_dims < V_DIM)[None, :]
        v_tile = _load(v_pool + vectors[:, None] + v_dims[None, :], value_mask, q_tile.dtype)
        result = tl.dot(shares.to(q_tile.dtype), v_tile, result * fade[:, None], input_precision="ieee")
        total = total * fade + tl.sum(shares, 1)
        peak = new_peak

    found = total > 0
    row_mask = (query < queries)[:, None] & (v_dims < V_DIM)[None, :]
    total = tl.where(found, total, 1.0)
    result = result / total[:, None]
    if SPLIT:
        heads, splits = tl.num_programs(1) * GROUP, tl.num_programs(2)
        slot = ((sequence * longest + query).to(tl.int64) * heads + head) * splits + tl.program_id(2)
        tl.store(weights + slot, tl.where(found, peak + tl.log2(total), float("-inf")), query < queries)
        tl.store(parts + slot[:, None] * V_DIM + v_dims[None, :], result, row_mask & found[:, None])
    else:
        target = out + (token * out_token_stride + head * out_head_stride)[:, None] + v_dims[None, :]
        tl.store(target, result.to(out.dtype.element_ty), row_mask)


@triton.jit(do_not_specialize=["longest", "splits"])
def _merge(
    out, parts, weights, query_starts, token_stride, head_stride, longest, splits,
    DIM: tl.constexpr, BLOCK_SPLITS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """Merge the splits of one query head. `weights` holds log2 of each one's softmax denominator."""
    sequence, head = tl.program_id(0) // longest, tl.program_id(1)
    token = tl.load(query_starts + sequence) + tl.program_id(0) % longest
    if token >= tl.load(query_starts + sequence + 1):
        return
    split, dims = tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_DIM)
    slot = (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + head) * splits + split
    weight = tl.load(weights + slot, split < splits, other=float("-inf"))
    written = (weight > float("-inf"))[:, None] & (dims < DIM)[None, :]
    part = tl.load(parts + slot[:, None] * DIM + dims[None, :], written, other=0.0)
    share = tl.exp2(weight - tl.max(weight, 0))
    result = tl.sum(part * share[:, None], 0) / tl.sum(share, 0)
    target = out + token.to(tl.int64) * token_stride + head * head_stride + dims
    tl.store(target, result.to(out.dtype.element_ty), dims < DIM)
