"""`adaptive` eviction: the leaf that promises the fewest hits for the time that it is kept goes first.

docs/eviction.md explains it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from kvtier.runtime.core.eviction.hazard import BIN_OF_AGE, Hazard
from kvtier.runtime.core.eviction.policy import Evictor, Leaves, Runs
from kvtier.runtime.core.eviction.shadow_lru import ShadowLRU
from kvtier.runtime.core.index.history import HORIZON, PrefixHistory
from kvtier.runtime.core.index.leases import REWRITTEN_TOKENS, Lease
from kvtier.runtime.core.index.tree import Node, Tree

# The kinds of span: before a busy fork, otherwise seen before, new prompt, output, and passed by.
_SHARED, _KNOWN, _NEW, _OUTPUT, _LEFT = range(5)
# Each other feature is a logarithm below one of these, or that number itself where it does not apply.
_USES, _GAP, _FRESH, _REPLY = 7, 9, 9, 12

_FIT_REQUESTS = 128
_RANKED_PER_REQUEST = 4
_PASSED_WEIGHT = 1 / 64


@dataclass(slots=True)
class Segment:
    """Pages that one request left behind and that share a fate. It is the `note` of their nodes.

    It counts as reused when a request covers more than half of the pages from `start` up to `end`.
    """

    start: int
    end: int
    uses: int
    began: int
    wait: int
    rows: tuple[int, ...]
    keep: float = 1.0
    """The share of its retention for which a full store should keep them. At 0 they are not written."""
    kept_pages: int = 0
    """Those that the store is taken to hold for this span's sake."""


@dataclass(slots=True)
class _Share:
    """The `note` of a checkpoint's nodes: the span that it ends in, and its worth beside that span's."""

    span: Segment
    weight: float
    keep: float = 1.0

    @property
    def rows(self) -> tuple[int, ...]:
        return self.span.rows


class Adaptive(Evictor):
    """Until its first fit all leaves are worth the same, and it is LRU."""

    def __init__(self, page_size: int) -> None:
        super().__init__(self._rank_by_worth)
        self._page_size = page_size
        self._history = PrefixHistory(page_size)
        self.hazard = Hazard((_LEFT + 1, _USES + 1, _GAP + 1, _FRESH + 1, _REPLY + 1))
        self._shadow = ShadowLRU()
        self._fit_at = _FIT_REQUESTS
        self._rank_at: dict[Leaves, int] = {}
        self.on_spans: Callable[[list[Node], list[Segment], Lease], None] = lambda *_: None
        """Hears of a request's nodes in the history, which still have their last spans, and of its own."""

    def order(self, *tiers: Leaves) -> None:
        self._rank_at = dict.fromkeys(tiers, 0)

    def _rank_by_worth(self, node: Node) -> tuple[float, int]:
        age = self.clock - node.used_at
        if age >= HORIZON:
            return 0.0, node.used_at
        at, tables = BIN_OF_AGE[age], self.hazard.worth
        if node.note is None:  # read from storage for a request that has yet to use it
            worth = tables[_KNOWN][_KNOWN][at]
        else:
            kind, uses, gap, fresh, reply = node.note.rows
            table = tables[kind]
            worth = table[kind][at] * table[uses][at] * table[gap][at] * table[fresh][at] * table[reply][at]
            if node.checkpoint:
                worth *= node.note.weight
        return worth / (age + 1) ** self._shadow.tilt, node.used_at

    def inserted(self, node: Node, lease: Lease) -> None:
        node.used_at = self.clock
        if not node.checkpoint:
            self._shadow.capacity_pages += node.end - node.start

    def evicted(self, node: Node) -> None:
        if not node.checkpoint:
            self._shadow.capacity_pages -= node.end - node.start

    def flushed(self) -> None:
        """What was learned stays, since the traffic does."""
        self._shadow = ShadowLRU()

    def closed(self, nodes: list[Node], lease: Lease, tree: Tree, checkpoints: Runs | None = None) -> None:
        if not (pages := nodes[-1].end if nodes else max(checkpoints or [0])):
            return
        self.clock = now = self.clock + 1
        runs, known = self._history.add(lease.key, pages, now)
        self._shadow.play(runs, sum([node.end - node.start for node in nodes if node.note is None]), now)
        spans = self._begin_spans(runs, known, lease)
        self._end_spans(runs, lease)
        self.on_spans(runs, spans, lease)
        _stamp(runs, spans, self._history.tree)
        _stamp(nodes, spans, tree)
        if checkpoints:
            self._weigh(checkpoints, runs, spans, lease)
        if now >= self._fit_at:
            self.hazard.fit(now)
            self._fit_at = now + min(_FIT_REQUESTS, now // 8)
        for leaves, due in self._rank_at.items():
            if now >= due:
                leaves.rank_anew()
                self._rank_at[leaves] = now + len(leaves.members) // _RANKED_PER_REQUEST

    def _weigh(self, checkpoints: Runs, runs: list[Node], spans: list[Segment], lease: Lease) -> None:
        """A checkpoint is hit about as often as its span. Its weight is the pages saved for each one kept.

        But one that the request has passed is hit only by another that parts there. So it is worth little,
        unless one has.
        """
        assert lease.resume is not None
        forks = {run.end for run in runs if len(run.children) > 1} | lease.resume.asked
        last, before = (lease.prompt_tokens - REWRITTEN_TOKENS) // self._page_size, 0
        for page, nodes in sorted(checkpoints.items()):
            kept = nodes[-1].end - min(before, nodes[0].start)
            weight = (page - before) / kept if page >= last or page in forks else _PASSED_WEIGHT
            before = page if page in forks else before
            share = _Share(next(span for span in spans if span.end >= page), weight)
            for node in nodes:
                node.used_at, node.note = self.clock, share

    def _begin_spans(self, runs: list[Node], known: int, lease: Lease) -> list[Segment]:
        """Divide a request's pages by their kind. Each part inherits from the last use of its end."""
        now, begin, size = self.clock, self.hazard.begin, self._page_size
        pages = runs[-1].end
        # Storage may have more than the history does: from another instance, or from before a restart.
        found = min(pages, lease.cached) if lease.fetch.read_to > known and not lease.resume else known
        fresh = min(_FRESH - 1, (max(0, lease.prompt_tokens - max(known, found) * size) // 512).bit_length())
        reply = min(_REPLY - 1, max(0, lease.committed_tokens - lease.prompt_tokens).bit_length())
        seen = runs if known == pages else runs[:-1]
        spans, start = [], 0
        for run in reversed(seen):
            if len(run.children) > 2:
                uses, level, gap = self._inherit(run, lease)
                wait, rows = begin((_SHARED, level, gap, _FRESH, _REPLY), run.end, now)
                spans.append(Segment(run.start, run.end, uses, now, wait, rows))
                start = run.end
                break
        uses = level = gap = 0
        if start < known:
            uses, level, gap = self._inherit(seen[-1], lease)
            wait, rows = begin((_KNOWN, level, gap, fresh, reply), known - start, now)
            spans.append(Segment(seen[-1].start, known, uses, now, wait, rows))
            start = known
        if start < found:
            uses, level, gap = uses + 1, max(1, level), gap or _GAP
            wait, rows = begin((_KNOWN, level, gap, fresh, reply), found - start, now)
            spans.append(Segment(start, found, uses, now, wait, rows))
            start = found
        for kind, end in (_NEW, min(pages, lease.prompt_tokens // size)), (_OUTPUT, pages):
            if start < end:
                wait, rows = begin((kind, level, gap, fresh, reply), end - start, now)
                spans.append(Segment(start, end, uses, now, wait, rows))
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
            self.hazard.end(span.wait, lease.admitted_at + 1 - span.began, not lease.options.resumed)
            if run.end < span.end:
                span.start, span.began = run.end, self.clock
                features = (_LEFT, _USES, _GAP, _FRESH, _REPLY)
                span.wait, span.rows = self.hazard.begin(features, span.end - run.end, self.clock)


def _stamp(nodes: list[Node], spans: list[Segment], tree: Tree) -> None:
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
