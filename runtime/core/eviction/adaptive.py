"""`adaptive` eviction: the leaf that promises the fewest hits for the time that it is kept goes first.

docs/eviction.md explains it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from kvtier.runtime.core.eviction.hazard import BIN_OF_AGE, Hazard
from kvtier.runtime.core.eviction.policy import Evictor, Leaves, Runs, Value
from kvtier.runtime.core.eviction.shadow_lru import ShadowLRU
from kvtier.runtime.core.index import Lease, Node, Tree, path
from kvtier.runtime.core.index.history import HORIZON, PrefixHistory
from kvtier.runtime.core.index.leases import REWRITTEN_TOKENS
from kvtier.runtime.keys import Key

# The kinds of segment: before a busy fork, otherwise seen before, new prompt, output, and passed by.
_SHARED, _KNOWN, _NEW, _OUTPUT, _LEFT = range(5)
# Each other feature is a logarithm below one of these, or that number itself where it does not apply.
_USES, _GAP, _FRESH, _REPLY = 7, 9, 9, 12

_FIT_REQUESTS = 128
_RANKED_PER_REQUEST = 4
_PASSED_WEIGHT = 1 / 64
_USUAL_PROMISE = 0.05  # worth times age. What is not yet learned has about three times as much.


@dataclass(slots=True)
class Segment:
    """A run of pages that one request left behind, and that are likely to be reused together.

    It is the `note` of their nodes. It counts as reused when a request covers more than half of it.
    """

    start: int
    end: int
    uses: int
    """How often its prefix has been reused."""
    began: int
    wait: int
    """Its number among the `Hazard` model's waits. `rows` are its features there."""
    rows: tuple[int, ...]
    keep: float = 1.0
    """The share of its retention for which a full store should keep it. At 0 it is not written."""
    kept_pages: int = 0
    """The pages that the store is taken to hold for this segment's sake."""


@dataclass(slots=True)
class _CheckpointNote:
    """The `note` of a checkpoint's nodes: the segment that it ends in, and a factor on that one's worth."""

    segment: Segment
    weight: float
    keep: float = 1.0

    @property
    def rows(self) -> tuple[int, ...]:
        return self.segment.rows


class Adaptive(Evictor):
    """Ranks a leaf by its *worth*: the hits that it promises for each request that it is kept.

    Until the model's first fit, all leaves are worth the same, and the order is LRU's.
    """

    def __init__(self, page_size: int) -> None:
        super().__init__(self._rank_by_worth)
        self._page_size = page_size
        self._history = PrefixHistory(page_size)
        self.hazard = Hazard((_LEFT + 1, _USES + 1, _GAP + 1, _FRESH + 1, _REPLY + 1))
        self._shadow = ShadowLRU()
        self._fit_at = _FIT_REQUESTS
        self._rank_at: dict[Leaves, int] = {}
        self.on_segments: Callable[[list[Node], list[Segment], Lease], None] = lambda *_: None
        """Is called at each close, with the request's nodes in the history and with its new segments."""

    def order(self, *tiers: Leaves) -> None:
        self._rank_at = dict.fromkeys(tiers, 0)

    def _rank_by_worth(self, node: Node) -> tuple[float, int]:
        """Return `worth / (age + 1) ** bias`. The bias is 0 unless the shadow LRU is ahead."""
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
        return worth / (age + 1) ** self._shadow.bias, node.used_at

    def value(self, node: Node, unused_s: float, age_s: float) -> Value:
        """Return `promise / unused_s`, which is in proportion to the hits that it promises for each second.

        The promise is at most 1, which gives LRU's order. So a model that has learned that its pages are
        seldom hit yields sooner, but one that was once busy cannot keep out a new one.
        """
        worth, bias, promise = self.rank(node)[0], self._shadow.bias, 1.0
        if worth <= 0:
            return worth, -unused_s
        if self.hazard.is_fitted:
            promise = worth * (self.clock - node.used_at + 1) ** (1 + bias) / _USUAL_PROMISE
        return min(1.0, promise) ** (1 / (1 + bias)) / max(unused_s, 1e-6), -unused_s

    def inserted(self, node: Node, lease: Lease) -> None:
        node.used_at = self.clock
        if not node.checkpoint:
            self._shadow.capacity_pages += node.end - node.start

    def evicted(self, node: Node) -> None:
        if not node.checkpoint:
            self._shadow.capacity_pages -= node.end - node.start

    def recall(self, nodes: list[Node], key: Key, tree: Tree) -> None:
        if not (unknown := [node for node in nodes if node.note is None and not node.checkpoint]):
            return
        last, known = self._history.find(key, unknown[-1].end)
        runs = path(last, unknown[0].start)
        for node in unknown:
            for run in runs:
                if run.start <= node.start < min(run.end, known):
                    part = tree.cut(node, min(run.end, known))
                    part.note, part.used_at = run.note, run.used_at

    def flushed(self) -> None:
        """What was learned stays, since the traffic does."""
        self._shadow = ShadowLRU()

    def closed(self, nodes: list[Node], lease: Lease, tree: Tree, checkpoints: Runs | None = None) -> None:
        if not (pages := nodes[-1].end if nodes else max(checkpoints or [0])):
            return
        self.clock = now = self.clock + 1
        runs, known = self._history.add(lease.key, pages, now)
        self._shadow.play(runs, sum([node.end - node.start for node in nodes if node.note is None]), now)
        segments = self._begin_segments(runs, known, lease)
        self._end_segments(runs, lease)
        self.on_segments(runs, segments, lease)
        _stamp(runs, segments, self._history.tree)
        _stamp(nodes, segments, tree)
        if checkpoints:
            self._weigh(checkpoints, runs, segments, lease)
        if now >= self._fit_at:
            self.hazard.fit(now)
            self._fit_at = now + min(_FIT_REQUESTS, now // 8)
        for leaves, due in self._rank_at.items():
            if now >= due:
                leaves.rank_anew()
                self._rank_at[leaves] = now + len(leaves.members) // _RANKED_PER_REQUEST

    def _weigh(self, checkpoints: Runs, runs: list[Node], segments: list[Segment], lease: Lease) -> None:
        """Weigh each checkpoint by `pages that a hit saves / pages that it keeps`.

        A checkpoint is hit about as often as its segment. But one in the middle of a prompt is hit only by a
        request that forks there, so until one has, its weight is 1/64.
        """
        assert lease.resume is not None
        forks = {run.end for run in runs if len(run.children) > 1} | lease.resume.asked
        last, before = (lease.prompt_tokens - REWRITTEN_TOKENS) // self._page_size, 0
        for page, nodes in sorted(checkpoints.items()):
            kept = nodes[-1].end - min(before, nodes[0].start)
            weight = (page - before) / kept if page >= last or page in forks else _PASSED_WEIGHT
            before = page if page in forks else before
            share = _CheckpointNote(next(segment for segment in segments if segment.end >= page), weight)
            for node in nodes:
                node.used_at, node.note = self.clock, share

    def _begin_segments(self, runs: list[Node], known: int, lease: Lease) -> list[Segment]:
        """Divide a request's pages into segments by kind. Each inherits from the last use of its end."""
        now, begin, size = self.clock, self.hazard.begin, self._page_size
        pages = runs[-1].end
        # Storage may have more than the history does: from another instance, or from before a restart.
        found = min(pages, lease.cached) if lease.fetch.read_to > known and not lease.resume else known
        fresh = min(_FRESH - 1, (max(0, lease.prompt_tokens - max(known, found) * size) // 512).bit_length())
        reply = min(_REPLY - 1, max(0, lease.committed_tokens - lease.prompt_tokens).bit_length())
        seen = runs if known == pages else runs[:-1]
        segments, start = [], 0
        for run in reversed(seen):
            if len(run.children) > 2:
                uses, level, gap = self._inherit(run, lease)
                wait, rows = begin((_SHARED, level, gap, _FRESH, _REPLY), run.end, now)
                segments.append(Segment(run.start, run.end, uses, now, wait, rows))
                start = run.end
                break
        uses = level = gap = 0
        if start < known:
            uses, level, gap = self._inherit(seen[-1], lease)
            wait, rows = begin((_KNOWN, level, gap, fresh, reply), known - start, now)
            segments.append(Segment(seen[-1].start, known, uses, now, wait, rows))
            start = known
        if start < found:
            uses, level, gap = uses + 1, max(1, level), gap or _GAP
            wait, rows = begin((_KNOWN, level, gap, fresh, reply), found - start, now)
            segments.append(Segment(start, found, uses, now, wait, rows))
            start = found
        for kind, end in (_NEW, min(pages, lease.prompt_tokens // size)), (_OUTPUT, pages):
            if start < end:
                wait, rows = begin((kind, level, gap, fresh, reply), end - start, now)
                segments.append(Segment(start, end, uses, now, wait, rows))
                start = end
        return segments

    def _inherit(self, run: Node, lease: Lease) -> tuple[int, int, int]:
        """Return how often a node has now been reused, and the features for that and for the last gap."""
        uses = run.note.uses + (not lease.options.resumed)
        gap = max(0, lease.admitted_at - run.used_at) + 1
        return uses, min(_USES - 1, uses.bit_length()), min(_GAP - 1, 1 + gap.bit_length() // 2)

    def _end_segments(self, runs: list[Node], lease: Lease) -> None:
        """Tell the model which waits this request has ended. The rest of a branch that it left begins
        another.
        """
        segment = None
        for run in reversed(runs):
            if run.note is segment:
                continue
            segment = run.note
            if 2 * run.end <= segment.start + segment.end:
                segment.start = max(segment.start, run.end)
                continue
            self.hazard.end(segment.wait, lease.admitted_at + 1 - segment.began, not lease.options.resumed)
            if run.end < segment.end:
                segment.start, segment.began = run.end, self.clock
                features = (_LEFT, _USES, _GAP, _FRESH, _REPLY)
                segment.wait, segment.rows = self.hazard.begin(features, segment.end - run.end, self.clock)


def _stamp(nodes: list[Node], segments: list[Segment], tree: Tree) -> None:
    """Give each node its segment, and cut a node that lies in two."""
    at, segment, now = 0, segments[0], segments[0].began
    for node in nodes:
        node.used_at = now
        while node.end > segment.end:
            if node.start < segment.end:
                tree.cut(node, segment.end).note = segment
            at += 1
            segment = segments[at]
        node.note = segment
