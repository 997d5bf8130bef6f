"""What a running request of a hybrid model does about checkpoints: one to resume from, and more to take."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvtier.actors.model.batch import State


class Held(NamedTuple):
    """By a lease, as of its latest grant."""

    checkpoint_pages: Sequence[int]
    checkpoint_positions: Sequence[int]
    state_pages: Sequence[int]


@dataclass
class Checkpoints:
    page_size: int
    resume_from: Sequence[int]
    stops: list[int]
    """Where in the prompt to take one, in order."""
    pages: Sequence[int]
    """For the next. There are none between a commit and the grant that follows."""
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

    def state(self, end: int, decodes: bool) -> State:
        """Of the boundaries that decoding passes, each overwrites the one before."""
        assert self.slot is not None
        keeps = end in self.stops or (decodes and not end % self.page_size)
        return State(self.slot, self.resume_from, self.pages if keeps else ())

    def stepped(self, state: State, end: int) -> None:
        self.resume_from = ()
        if len(state.keep_in):
            self.kept = end

    def give_up_kept(self) -> int:
        """Its pages go to the cache."""
        kept, self.kept, self.pages, self.is_renewing = self.kept, 0, (), True
        return kept

    def answered(self, pages: Sequence[int] | None) -> None:
        """With None for a refusal. A grant without pages answers an ask from before the commit."""
        self.pages = pages or self.pages
        self.is_renewing &= pages is not None and not pages
