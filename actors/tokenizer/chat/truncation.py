"""Chooses which old turns to drop from a chat that is too long.

A cut that moved with every turn would make every turn a miss. So the possible cuts lie a fixed amount of
text apart, counted from the chat's start, and the first one that is enough is taken.
"""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import replace
from itertools import accumulate

from pydantic_core import to_json

from kvtier.actors.tokenizer.chat.repairs import FILLER, leading_systems
from kvtier.actors.tokenizer.chat.request import Chat, Message, images_of, message, unsourced

_IMAGE_BYTES = 1024
"""What an image counts for, in bytes of text."""


class Cuts:
    """The places at which one chat can be cut. Each is the index of the first message that stays.

    The leading system messages always stay. A cut is at the start of a turn or, since one turn of an agent
    can outgrow the context, before one of the newest turn's later calls. That turn's question then stays too,
    and so does the last that the user said since.
    """

    def __init__(self, chat: Chat) -> None:
        self._chat, history = chat, chat.messages
        self._first = first = leading_systems(history)
        self._offsets = [0] * first + [0, *accumulate(map(_size_bytes, history[first:]))]
        ends = [at for at, each in enumerate(history) if each["role"] == "assistant"]
        rounds = [
            (start, end)
            for start, end in zip([first, *(at + 1 for at in ends)], [*ends, len(history)], strict=True)
        ]
        turns = [(start, end) for start, end in rounds if _is_question(history[start:end])]
        self._question = range(*turns[-1]) if turns else range(first, first)
        self._places = [start for start, _ in turns if start > first]
        self._places += [end for start, end in rounds if self._question.stop < start < end < len(history)]

    def head(self, size_bytes: int) -> tuple[Chat, int]:
        """Return a chat of the system prompt and about so much of the oldest turns, and their exact size."""
        history, end = self._chat.messages, bisect_left(self._offsets, size_bytes, lo=self._first)
        oldest = [each | {"content": each["content"][:size_bytes]} for each in history[self._first : end]]
        options = self._chat.options | {"continue_final_message": False}
        head = [*history[: self._first], *oldest, message("user", FILLER)]
        return replace(self._chat, messages=head, options=options), sum(map(_size_bytes, oldest))

    def spaced(self, step_bytes: int) -> list[int]:
        """Return the first cut after each multiple of the step, and the last cut of all."""
        steps = [self._offsets[at] // step_bytes for at in self._places]
        firsts = {self._places[bisect_left(steps, step)] for step in steps if step}
        return sorted({*firsts, *self._places[-1:]})

    def after(self, cut: int) -> Chat:
        """Return the chat without the turns before the cut."""
        history, asked = self._chat.messages, []
        if cut > self._question.start:
            asked = [at for at in range(self._question.stop, cut) if history[at]["role"] == "user"]
            asked = [*self._question, *asked[-1:]]
        return _only(self._chat, [*range(self._first), *asked, *range(cut, len(history))])


def _size_bytes(each: Message) -> int:
    return len(to_json(unsourced([each]))) + _IMAGE_BYTES * len(images_of([each]))


def _is_question(heard: list[Message]) -> bool:
    roles = {each["role"] for each in heard}
    return "user" in roles and "tool" not in roles


def _only(chat: Chat, kept: list[int]) -> Chat:
    breakpoints = chat.breakpoints
    if breakpoints and breakpoints.marked:
        breakpoints = replace(breakpoints, marked=_only(breakpoints.marked, kept))
    messages, places = [chat.messages[at] for at in kept], [chat.places[at] for at in kept]
    return replace(chat, messages=messages, places=places, breakpoints=breakpoints)
