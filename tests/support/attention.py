"""Scattered sequences in a pool full of NaN, and their attention worked out in float64."""

import itertools

import torch

from kvtier.kernels.attention import Sequences, write_kv
from support.runners import nan_pool

FP8 = torch.float8_e4m3fn
TOLERANCES = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}
OTHER_ROWS = 2


class Case:
    """`shapes` holds each sequence's queries and length. The first rows of `q` belong to no sequence."""

    def __init__(self, shapes, page_size=4, heads=(6, 2), dim=16, dtype=torch.float32, kv=None, device="cpu"):
        generator = torch.Generator().manual_seed(0)
        counts = [-(-length // page_size) for _, length in shapes]
        pages = torch.randperm(sum(counts) + 2, generator=generator)
        _, self.pools = nan_pool(len(pages), heads[1], 2, page_size, dim, kv or dtype, device)
        starts = list(itertools.accumulate([queries for queries, _ in shapes], initial=OTHER_ROWS))
        page_starts = list(itertools.accumulate(counts[:-1], initial=0))
        q = (2 * torch.randn(starts[-1], heads[0] + 1, dim, generator=generator)).to(dtype)
        self.q, self.expected = q.to(device)[:, 1:], torch.zeros(q[:, 1:].shape, dtype=torch.float64)
        for (queries, length), first, page_start in zip(shapes, starts, page_starts, strict=False):
            k, v = torch.randn(2, length, heads[1], dim, generator=generator).to(kv or dtype)
            at = torch.arange(length)
            places = pages[page_start + at // page_size].to(device), (at % page_size).to(device)
            write_kv(k.to(device), v.to(device), *self.pools, *places)
            k, v = (x.to(dtype).double().repeat_interleave(heads[0] // heads[1], 1) for x in (k, v))
            scores = torch.einsum("qhd,khd->hqk", q[first : first + queries, 1:].double(), k) / dim**0.5
            scores.masked_fill_(at > at[-queries:, None], -torch.inf)
            self.expected[first : first + queries] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)
        self.columns = [starts, [length for _, length in shapes], page_starts, pages.tolist()]
        self.longest_query = max(queries for queries, _ in shapes)

    def run(self, attend):
        columns = (torch.tensor(column, dtype=torch.int32, device=self.q.device) for column in self.columns)
        out = self.q.new_zeros(self.q.shape)
        attend(self.q, *self.pools, Sequences(*columns, self.longest_query), out)
        return out.cpu().double()

    def check(self, attend, expected=None):
        expected = self.expected if expected is None else expected
        torch.testing.assert_close(self.run(attend), expected, atol=TOLERANCES[self.q.dtype], rtol=0)
