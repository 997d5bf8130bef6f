"""Compares the attention kernels, as compiled for this card and model, with the reference on the CPU.

A miscompiled kernel would store wrong KV under a good checksum, where it outlives the process.
"""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from kvtier.kernels import attention as reference
from kvtier.kernels import attention_triton as kernels
from kvtier.kernels.pages import as_integers

_TOKENS = 300  # more than one split of a context, and a ragged last block
_QUERIES = 40


def find_fault(heads: int, dtype: torch.dtype, like: Tensor) -> str | None:
    """Describe how the kernels differ from the reference, or return None if they agree.

    The check runs on scratch pages that have the strides of the pool `like`.
    """
    _, kv_heads, page_size, dim = like.shape
    noise, card = torch.Generator().manual_seed(0), like.device
    qkv = torch.randn(_TOKENS, heads + 2 * kv_heads, dim, generator=noise).to(dtype)
    qkv[:, :heads] *= 2  # A few keys then dominate, so that a wrong one shows.
    (q, *kv), (card_q, *card_kv) = (x.split([heads, kv_heads, kv_heads], 1) for x in (qkv, qkv.to(card)))
    table = torch.randperm(-(-_TOKENS // page_size), generator=noise, dtype=torch.int32)
    shape = (len(table), kv_heads, page_size, dim)
    pools = [torch.zeros(shape, dtype=like.dtype) for _ in kv]
    card_pools = [like.new_empty_strided(shape, like.stride()).copy_(pool) for pool in pools]

    positions = torch.arange(_TOKENS, dtype=torch.int32)
    pages, offsets = table[positions // page_size], positions % page_size
    reference.write_kv(kv[0], kv[1], pools[0], pools[1], pages, offsets)
    kernels.write_kv(card_kv[0], card_kv[1], card_pools[0], card_pools[1], pages.to(card), offsets.to(card))
    for pool, card_pool in zip(pools, card_pools, strict=True):
        if not torch.equal(as_integers(pool), as_integers(card_pool).cpu()):
            return "writes wrong KV"

    # Sequences without queries do no work, but so many of them leave no context split.
    padding = [(0, 0)] * kernels.programs_to_fill(card)
    for name, shapes, idle in (
        ("decode", [(1, _TOKENS), (1, 5)], []),
        ("split prefill", [(3, _TOKENS)], []),
        ("prefill", [(_QUERIES, 100), (3, 3)], padding),
    ):
        expected, found = torch.zeros(_QUERIES + 3, heads, dim), card_q.new_zeros(_QUERIES + 3, heads, dim)
        reference.attend(q[: len(expected)].float(), pools[0], pools[1], _sequences(shapes, table), expected)
        kernels.attend(card_q, card_pools[0], card_pools[1], _sequences(shapes + idle, table.to(card)), found)
        if not torch.allclose(found.cpu().float(), expected, 0, max(1e-3, 8 * torch.finfo(dtype).eps)):
            return f"attends wrongly in a {name}"
    return None


def _sequences(shapes: list[tuple[int, int]], table: Tensor) -> reference.Sequences:
    """Build a batch from each sequence's (queries, length). All share one page table."""
    queries, lengths = zip(*shapes, strict=True)
    starts = table.new_tensor(list(itertools.accumulate(queries, initial=0)))
    page_starts = table.new_zeros(len(shapes))
    return reference.Sequences(starts, table.new_tensor(lengths), page_starts, table, max(queries))
