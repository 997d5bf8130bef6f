"""Incremental detokenization, with stop strings."""

from __future__ import annotations

from collections.abc import Callable, Sequence

REPLACEMENT = "\ufffd"
"""What the bytes of an unfinished character decode to."""
_TOKENS_PER_CHARACTER = 4
"""The most tokens that one character takes, since UTF-8 has at most four bytes for it."""


def overlap(text: str, marker: str) -> int:
    """The length of the longest end of `text` that could be the start of `marker`."""
    start = max(0, len(text) - len(marker) + 1)
    while (start := text.find(marker[0], start)) >= 0:
        if marker.startswith(text[start:]):
            return len(text) - start
        start += 1
    return 0


class Stops:
    """Passes a text on in pieces, up to its first stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.matched: str | None = None
        self._stops, self._held = stops, ""

    def find(self, new: str) -> tuple[int, str] | None:
        """Return the first stop string that `new` would complete, and its place in the unreleased text."""
        unsent = self._held + new
        return min(((start, stop) for stop in self._stops if (start := unsent.find(stop)) >= 0), default=None)

    def add(self, new: str) -> str:
        """Return the text that is now known to stand before any stop string."""
        if not self._stops:
            return new
        unsent = self._held + new
        if found := self.find(new):
            self.matched, self._held = found[1], ""
            return unsent[: found[0]]
        safe = len(unsent) - max(overlap(unsent, stop) for stop in self._stops)
        self._held = unsent[safe:]
        return unsent[:safe]

    def release(self) -> str:
        """Return the text that was held back as the possible start of a stop string."""
        held, self._held = self._held, ""
        return held


class Detokenizer:
    """Turns tokens into `text`, which only grows and never shows half a character or part of a stop string.

    A token's text depends on its neighbours, so new tokens are decoded after the last few, whose text is then
    cut off. That takes constant time for each token.
    """

    def __init__(
        self, decode: Callable[[Sequence[int]], str], stops: Sequence[str], before: Sequence[int] = ()
    ) -> None:
        """`before` is the end of the prompt, if the text is to continue it."""
        self.text = ""
        self._decode = decode
        self._stops = Stops(stops)
        self._pending: list[int] = []
        self._context = [] if decode(before).endswith(REPLACEMENT) else list(before)
        self._context_chars = len(decode(self._context))

    @property
    def matched(self) -> str | None:
        return self._stops.matched

    def add(self, token: int) -> None:
        """Add a token. The caller must add no more once a stop string has `matched`."""
        self._pending.append(token)
        new = self._decode_new(self._pending)
        if new and not new.endswith(REPLACEMENT):
            self._advance(len(self._pending), new)
        elif new and self._stops.find(whole := new.rstrip(REPLACEMENT)):
            self.text += self._stops.add(whole)
        elif len(self._pending) > 2 * _TOKENS_PER_CHARACTER:
            # A run of invalid bytes or of skipped tokens must not be decoded again and again.
            earlier, alone = self._decode_new(self._pending[:-1]), self._decode([token])
            if earlier == new and not alone:
                self._pending.pop()
            elif earlier + alone == new:
                self._advance(len(self._pending) - 1, earlier)

    def finish(self) -> None:
        """Release the text that was held back as the possible start of a character or a stop string."""
        if self.matched is None:
            self.text += self._stops.add(self._decode_new(self._pending)) + self._stops.release()

    def _decode_new(self, tokens: list[int]) -> str:
        return self._decode(self._context + tokens)[self._context_chars :]

    def _advance(self, tokens: int, new: str) -> None:
        """Make the first `tokens` pending tokens the context, and release their text, which is `new`."""
        self._context, self._pending = self._pending[:tokens], self._pending[tokens:]
        self._context_chars = len(self._decode(self._context))
        self.text += self._stops.add(new)
