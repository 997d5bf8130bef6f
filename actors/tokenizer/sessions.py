"""A request in a session: the history that it goes on from, and its own place there once it has finished."""

from __future__ import annotations

from array import array
from contextlib import suppress
from dataclasses import replace
from typing import Self

from pydantic import Field, TypeAdapter

from kvtier.actors.model.batch import Picture
from kvtier.actors.tokenizer.bodies import Body, Name, RequestFields, Rid
from kvtier.actors.tokenizer.generation import Generation
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.tokenizer.service import Service
from kvtier.actors.wire.messages import History, Recall, Remember

_HISTORY = TypeAdapter(History)


class SessionParams(Body):
    id: Rid
    rid: Name = ""
    offset: int = Field(default=0, ge=-(2**31), lt=2**31)
    replace: bool = False
    drop_previous_output: bool = False


class Turn:
    def __init__(self, service: Service, recall: Recall, history: History) -> None:
        self._service, self._recall, self.history = service, recall, history
        self._new = array("i")
        self._pictures: list[Picture] = []

    @classmethod
    async def after(cls, service: Service, owner: RequestFields, given: SessionParams) -> Self:
        """Recalls the turn that `given` names. `owner` inherits its adapter and its other fields."""
        recall = Recall(
            circle=service.circle(owner.cache_salt),
            session=given.id,
            rid=given.rid,
            offset=given.offset,
            replaces=given.replace,
            drops_output=given.drop_previous_output,
        )
        history = _HISTORY.validate_python(await service.scheduler.call(recall))
        owner.inherit(history.inherited)
        return cls(service, recall, history)

    def joined(self, new: array[int], pictures: list[Picture]) -> tuple[array[int], list[Picture]]:
        """The whole prompt, and all its images."""
        history, self.history = self.history, History(self.history.parent, b"", [])
        past = array("i", history.tokens)
        self._new = new
        self._pictures = [
            replace(each, start=each.start + len(past), end=each.end + len(past)) for each in pictures
        ]
        return past + new, history.pictures + self._pictures

    async def remember(self, generation: Generation) -> None:
        """With the tokens that the client gets, which may be fewer than the model made."""
        call = Remember(
            circle=self._recall.circle,
            session=self._recall.session,
            rid=generation.ask.rid,
            parent=self.history.parent,
            kept=generation.prompt_tokens - len(self._new),
            tokens=(self._new + array("i", generation.tokens)).tobytes(),
            prompt_tokens=generation.prompt_tokens,
            pictures=self._pictures,
            inherited=generation.ask.fields.to_inherit(),
        )
        with suppress(Refusal):  # the session has ended meanwhile, which does not spoil this reply
            await self._service.scheduler.call(call)
