"""`adaptive` eviction: the leaf that promises the fewest hits for the time that it is kept goes first.

docs/eviction.md explains it.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from dataclasses import dataclass
from hashlib import shake_128
from zlib import crc32

import numpy as np

from kvtier.runtime.core.eviction.hazard import BIN_OF_AGE, HALF_LIFE, HORIZON, Hazard
from kvtier.runtime.core.eviction.policy import Leaves, Policy
from kvtier.runtime.core.leases import Lease
from kvtier.runtime.core.tree import Node, Tree, path
from kvtier.runtime.keys import TOKEN_BYTES, Key

# The kinds of span: before a busy fork, otherwise seen before, new prompt, output, and passed by.
_SHARED, _KNOWN, _NEW, _OUTPUT, _LEFT = range(5)
# Each other feature is a logarithm below one of these, or that number itself where it does not apply.
_USES, _GAP, _FRESH, _REPLY = 7, 9, 9, 12

_FIT_REQUESTS = 128
_RANKED_PER_REQUEST = 4
_HISTORY_PAGES = 2**23
_FADE = 0.5 ** (1 / HALF_LIFE)
_SLACK_REQUESTS = 4  # a lead of this many requests' pages, by LRU, makes the tilt 1


@dataclass(slots=True)
class _Span:
    """Pages that one request left behind and that share a fate. It is the `note` of their nodes.

    It counts as reused when a request covers more than half of the pages from `start` up to `end`.
    """

    start: int
    end: int
    uses: int
    began: int
    wait: int
    rows: tuple[int, ...]


class _History:
    """The prefixes of recent requests, cached or not, as a tree whose tokens are digests of pages."""

    def __init__(self, page_size: int) -> None:
        self.tree = Tree(1, lambda upper, lower: None)
        self._tails: deque[tuple[int, Node]] = deque()
        self._pages = 0
        self._multipliers = np.frombuffer(shake_128().digest(page_size * TOKEN_BYTES), np.uint32) | 1
        self._multipliers[0] += 1 - page_size % 2  # an odd sum tells apart pages of one repeated token

    def add(self, key: Key, pages: int, now: int) -> tuple[list[Node], int]:
        """The nodes of the key's first pages, and how many of these pages were there already."""
        size, tree = len(self._multipliers), self.tree
        digests = np.einsum(
            "pt,t", np.frombuffer(key.data, np.uint32, pages * size).reshape(pages, size), self._multipliers
        )
        for page, mark in key.marks.items():
            if page < pages:
                digests[page] ^= crc32(mark)
        key = Key(digests.tobytes(), b"", 1)
        self._forget(now)
        tail = tree.match(key, pages, tree.root)
        known = tail.end
        if known < pages:
            tail = tree.grow(key, pages, tail)
            self._pages += pages - known
        self._tails.append((now, tail))
        return path(tail), known

    def _forget(self, now: int) -> None:
        tails = self._tails
        while tails and (tails[0][0] <= now - HORIZON or self._pages > _HISTORY_PAGES):
            used_at, node = tails.popleft()
            while node.end and node.alive and not node.children and node.used_at <= used_at:
                self._pages -= node.end - node.start
                self.tree.remove(node)
                node = node.parent


class _Rival:
    """What LRU would have missed, with as many pages as the cache has."""

    def __init__(self) -> None:
        self.capacity_pages = 0
        self.tilt = 0.0
        """Worth is divided by age to this power. It is 0 unless LRU is ahead."""
        self._held: OrderedDict[int, int] = OrderedDict()  # pages, by the time of their last use
        self._held_pages = 0
        self._lead_pages = self._asked_pages = self._requests = 0.0

    def play(self, runs: list[Node], missed_pages: int, now: int) -> None:
        """A request used these nodes of the history, and the cache lacked some of their pages."""
        held, pages, hits = self._held, runs[-1].end, 0
        for run in runs:
            if run.used_at in held:
                if held[run.used_at] > run.end - run.start:
                    held[run.used_at] -= run.end - run.start
                    hits += run.end - run.start
                else:
                    hits += held.pop(run.used_at)
        held[now] = pages
        self._held_pages += pages - hits
        while (excess := self._held_pages - self.capacity_pages) > 0:
            oldest = next(iter(held))
            if held[oldest] > excess:
                held[oldest] -= excess
                self._held_pages -= excess
            else:
                self._held_pages -= held.pop(oldest)
        self._lead_pages = self._lead_pages * _FADE + hits - (pages - missed_pages)
        self._asked_pages = self._asked_pages * _FADE + pages
        self._requests = self._requests * _FADE + 1
        lead_requests = self._lead_pages * self._requests / self._asked_pages
        self.tilt = min(lead_requests / _SLACK_REQUESTS, 16.0) if lead_requests > 0 else 0.0


class Adaptive(Policy):
    """Until its first fit all leaves are worth the same, and it is LRU."""

    def __init__(self, page_size: int) -> None:
        super().__init__(self._rank_by_worth)
        self._page_size = page_size
        self._history = _History(page_size)
        self._hazard = Hazard((_LEFT + 1, _USES + 1, _GAP + 1, _FRESH + 1, _REPLY + 1))
        self._rival = _Rival()
        self._fit_at = _FIT_REQUESTS
        self._rank_at: dict[Leaves, int] = {}

    def leaves(self) -> Leaves:
        leaves = super().leaves()
        self._rank_at[leaves] = 0
        return leaves

    def _rank_by_worth(self, node: Node) -> tuple[float, int]:
        age = self.clock - node.used_at
        if age >= HORIZON:
            return 0.0, node.used_at
        at, tables = BIN_OF_AGE[age], self._hazard.worth
        if node.note is None:  # read from storage for a request that has yet to use it
            worth = tables[_KNOWN][_KNOWN][at]
        else:
            kind, uses, gap, fresh, reply = node.note.rows
            table = tables[kind]
            worth = table[kind][at] * table[uses][at] * table[gap][at] * table[fresh][at] * table[reply][at]
        return worth / (age + 1) ** self._rival.tilt, node.used_at

    def inserted(self, node: Node, lease: Lease) -> None:
        node.used_at = self.clock
        self._rival.capacity_pages += node.end - node.start

    def evicted(self, node: Node) -> None:
        self._rival.capacity_pages -= node.end - node.start

    def flushed(self) -> None:
        """What was learned stays, since the traffic does."""
        self._rival = _Rival()

    def closed(self, nodes: list[Node], lease: Lease, tree: Tree) -> None:
        if not nodes:
            return
        self.clock = now = self.clock + 1
        runs, known = self._history.add(lease.key, nodes[-1].end, now)
        self._rival.play(runs, sum([node.end - node.start for node in nodes if node.note is None]), now)
        spans = self._begin_spans(runs, known, lease)
        self._end_spans(runs, lease)
        _stamp(runs, spans, self._history.tree)
        _stamp(nodes, spans, tree)
        if now >= self._fit_at:
            self._hazard.fit(now)
            self._fit_at = now + min(_FIT_REQUESTS, now // 8)
        for leaves, due in self._rank_at.items():
            if now >= due:
                leaves.rank_anew()
                self._rank_at[leaves] = now + len(leaves.members) // _RANKED_PER_REQUEST

    def _begin_spans(self, runs: list[Node], known: int, lease: Lease) -> list[_Span]:
        """Divide a request's pages by their kind. Each part inherits from the last use of its end."""
        now, begin, size = self.clock, self._hazard.begin, self._page_size
        pages = runs[-1].end
        fresh = min(_FRESH - 1, (max(0, lease.prompt_tokens - known * size) // 512).bit_length())
        reply = min(_REPLY - 1, max(0, lease.committed_tokens - lease.prompt_tokens).bit_length())
        seen = runs if known == pages else runs[:-1]
        spans, start = [], 0
        for run in reversed(seen):
            if len(run.children) > 2:
                uses, level, gap = self._inherit(run, lease)
                wait, rows = begin((_SHARED, level, gap, _FRESH, _REPLY), run.end, now)
                spans.append(_Span(run.start, run.end, uses, now, wait, rows))
                start = run.end
                break
        uses = level = gap = 0
        if start < known:
            uses, level, gap = self._inherit(seen[-1], lease)
            wait, rows = begin((_KNOWN, level, gap, fresh, reply), known - start, now)
            spans.append(_Span(seen[-1].start, known, uses, now, wait, rows))
            start = known
        for kind, end in (_NEW, min(pages, lease.prompt_tokens // size)), (_OUTPUT, pages):
            if start < end:
                wait, rows = begin((kind, level, gap, fresh, reply), end - start, now)
                spans.append(_Span(start, end, uses, now, wait, rows))
                start = end
        return spans

    def _inherit(self, run: Node, lease: Lease) -> tuple[int, int, int]:
        """How often a node has now been reused, and the features for that count and for the last gap."""
        uses = run.note.uses + (not lease.options.resumed)
        gap = max(0, lease.admitted_at - run.used_at) + 1
        return uses, min(_USES - 1, uses.bit_length()), min(_GAP - 1, 1 + gap.bit_length() // 2)

    def _end_spans(self, runs: list[Node], lease: Lease) -> None:
        """Tell the model which waits this request has ended. What it passed by begins another."""
        span = None
        for run in reversed(runs):
            if run.note is span:
                continue
            span = run.note
            if 2 * run.end <= span.start + span.end:
                span.start = max(span.start, run.end)
                continue
            self._hazard.end(span.wait, lease.admitted_at + 1 - span.began, not lease.options.resumed)
            if run.end < span.end:
                span.start, span.began = run.end, self.clock
                features = (_LEFT, _USES, _GAP, _FRESH, _REPLY)
                span.wait, span.rows = self._hazard.begin(features, span.end - run.end, self.clock)


def _stamp(nodes: list[Node], spans: list[_Span], tree: Tree) -> None:
    """Give each node its span, and cut a node that lies in two."""
    at, span, now = 0, spans[0], spans[0].began
    for node in nodes:
        node.used_at = now
        while node.end > span.end:
            if node.start < span.end:
                tree.cut(node, span.end).note = span
            at += 1
            span = spans[at]
        node.note = span
