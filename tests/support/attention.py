"""Scattered sequences in a pool full of NaN, and their attention worked out in float64."""

import itertools

import torch

from kvtier.kernels.attention import Scoring, Sequences, write_kv
from support.runners import nan_pool

FP8 = torch.float8_e4m3fn
TOLERANCES = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}
OTHER_ROWS = 2
VARIANTS = [
    {"scale": 0.4},
    {"window": 1},
    {"window": 7},
    {"window": 290},
    {"soft_cap": 3.0},
    {"sinks": True},
    {"v_dim": 8},
    {"v_dim": 40, "scale": 0.1, "window": 100, "soft_cap": 5.0, "sinks": True},
]


class Case:
    """`shapes` holds each sequence's queries and length. The first rows of `q` belong to no sequence."""

    def __init__(
        self, shapes, page_size=4, heads=(6, 2), dim=16, dtype=torch.float32, kv=None, device="cpu", **more
    ):
        """`more` are `Scoring`'s, with `sinks=True`, and `v_dim`."""
        generator, v_dim = torch.Generator().manual_seed(0), more.pop("v_dim", dim)
        sinks = torch.linspace(-3, 9, heads[0]) if more.get("sinks") else None
        self.scoring = scoring = Scoring(**more | {"sinks": None if sinks is None else sinks.to(device)})
        counts = [-(-length // page_size) for _, length in shapes]
        pages = torch.randperm(sum(counts) + 2, generator=generator)
        _, self.pools = nan_pool(len(pages), heads[1], 2, page_size, dim, kv or dtype, device, v_dim)
        starts = list(itertools.accumulate([queries for queries, _ in shapes], initial=OTHER_ROWS))
        page_starts = list(itertools.accumulate(counts[:-1], initial=0))
        q = (2 * torch.randn(starts[-1], heads[0] + 1, dim, generator=generator)).to(dtype)
        self.q, self.expected = q.to(device)[:, 1:], torch.zeros(len(q), heads[0], v_dim, dtype=torch.float64)
        for (queries, length), first, page_start in zip(shapes, starts, page_starts, strict=False):
            k, v = (
                torch.randn(length, heads[1], n, generator=generator).to(kv or dtype) for n in (dim, v_dim)
            )
            at = torch.arange(length)
            places = pages[page_start + at // page_size].to(device), (at % page_size).to(device)
            write_kv(k.to(device), v.to(device), *self.pools, *places)
            k, v = (x.to(dtype).double().repeat_interleave(heads[0] // heads[1], 1) for x in (k, v))
            scores = torch.einsum("qhd,khd->hqk", q[first : first + queries, 1:].double(), k)
            scores *= scoring.scale or dim**-0.5
            if scoring.soft_cap:
                scores = scoring.soft_cap * (scores / scoring.soft_cap).tanh()
            behind = at[-queries:, None] - at
            scores.masked_fill_((behind < 0) | (behind >= (scoring.window or length)), -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks.double()[:, None, None].expand(-1, queries, 1)], -1)
            shares = scores.softmax(-1)[..., :length]
            self.expected[first : first + queries] = torch.einsum("hqk,khd->qhd", shares, v)
        self.columns = [starts, [length for _, length in shapes], page_starts, pages.tolist()]
        self.longest_query = max(queries for queries, _ in shapes)

    def run(self, attend):
        columns = (torch.tensor(column, dtype=torch.int32, device=self.q.device) for column in self.columns)
        out = self.q.new_zeros(self.expected.shape)
        attend(self.q, *self.pools, Sequences(*columns, self.longest_query), out, self.scoring)
        return out.cpu().double()

    def check(self, attend, expected=None):
        expected = self.expected if expected is None else expected
        torch.testing.assert_close(self.run(attend), expected, atol=TOLERANCES[self.q.dtype], rtol=0)
