"""The checkpoints of a hybrid model's running request: the one that it resumes from, and those it takes."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvtier.actors.model.batch import ChunkState


class CheckpointGrant(NamedTuple):
    """What a lease's latest grant says about checkpoints."""

    checkpoint_pages: Sequence[int]
    checkpoint_positions: Sequence[int]
    state_pages: Sequence[int]


@dataclass
class RequestCheckpoints:
    """It has pages for one checkpoint at a time, and asks for new ones when those are committed."""

    page_size: int
    resume_from: Sequence[int]
    stops: list[int]
    """The positions in the prompt at which to take one, in order."""
    pages: Sequence[int]
    """The pages for the next one. There are none between a commit and the grant that follows."""
    slot: int | None = None
    kept: int = 0
    """The position whose state is in `pages`, if any."""
    is_renewing: bool = False
    """Whether pages were asked for and not yet refused."""

    def next_stop(self, start: int, end: int) -> int:
        at = bisect_right(self.stops, start)
        return min([*self.stops[at : at + 1], end])

    def waits(self, end: int) -> bool:
        """Whether a chunk that ends there should wait for pages."""
        return self.is_renewing and end in self.stops

    def state(self, end: int, may_end: bool) -> ChunkState:
        """Return a chunk's state. If the request `may_end` at any step, each page boundary that it passes is
        kept, and overwrites the one before.
        """
        assert self.slot is not None
        keeps = end in self.stops or (may_end and not end % self.page_size)
        return ChunkState(self.slot, self.resume_from, self.pages if keeps else ())

    def stepped(self, state: ChunkState, end: int) -> None:
        self.resume_from = ()
        if len(state.keep_in):
            self.kept = end

    def give_up_kept(self) -> int:
        """Hand the kept checkpoint's pages to the cache, and return its position."""
        kept, self.kept, self.pages, self.is_renewing = self.kept, 0, (), True
        return kept

    def answered(self, pages: Sequence[int] | None) -> None:
        """Take an ask's answer, where None is a refusal. Empty pages answer an ask from before the commit."""
        self.pages = pages or self.pages
        self.is_renewing &= pages is not None and not pages
