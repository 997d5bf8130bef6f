"""The tokenizer's side of a session, which `conversations/sessions.py` keeps."""

from __future__ import annotations

from array import array
from contextlib import suppress
from dataclasses import replace
from typing import Self

from pydantic import Field, TypeAdapter

from kvtier.actors.model.batch import PromptImage
from kvtier.actors.tokenizer.bodies import Body, Name, RequestFields, Rid
from kvtier.actors.tokenizer.generation import Generation
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.tokenizer.service import Service
from kvtier.actors.wire.messages import RecallTurn, RememberTurn, SessionHistory

_HISTORY = TypeAdapter(SessionHistory)


class SessionParams(Body):
    id: Rid
    rid: Name = ""
    offset: int = Field(default=0, ge=-(2**31), lt=2**31)
    replace: bool = False
    drop_previous_output: bool = False


class SessionTurn:
    """One request of a session: `after` fetches its history, and `remember` adds it once it has finished."""

    def __init__(self, service: Service, recall: RecallTurn, history: SessionHistory) -> None:
        self._service, self._recall, self.history = service, recall, history
        self._new = array("i")
        self._images: list[PromptImage] = []

    @classmethod
    async def after(cls, service: Service, owner: RequestFields, given: SessionParams) -> Self:
        """Recall the turn that `given` names. `owner` inherits its adapter and its other fields."""
        recall = RecallTurn(
            namespace=service.names.private(owner.cache_salt),
            session=given.id,
            rid=given.rid,
            offset=given.offset,
            replaces=given.replace,
            drops_output=given.drop_previous_output,
        )
        history = _HISTORY.validate_python(await service.scheduler.call(recall))
        owner.inherit(history.inherited)
        return cls(service, recall, history)

    def joined(self, new: array[int], images: list[PromptImage]) -> tuple[array[int], list[PromptImage]]:
        """Return the whole prompt, with its history, and all its images."""
        history, self.history = self.history, SessionHistory(self.history.parent, b"", [])
        past = array("i", history.tokens)
        self._new = new
        self._images = [
            replace(each, start=each.start + len(past), end=each.end + len(past)) for each in images
        ]
        return past + new, history.images + self._images

    async def remember(self, generation: Generation) -> None:
        """Add the turn with the tokens that the client gets, which may be fewer than the model made."""
        call = RememberTurn(
            namespace=self._recall.namespace,
            session=self._recall.session,
            rid=generation.ask.rid,
            parent=self.history.parent,
            kept=generation.prompt_tokens - len(self._new),
            tokens=(self._new + array("i", generation.tokens)).tobytes(),
            prompt_tokens=generation.prompt_tokens,
            images=self._images,
            arrived_s=generation.ask.arrived_s,
            inherited=generation.ask.fields.to_inherit(),
        )
        with suppress(Refusal):  # the session has ended meanwhile, which does not spoil this reply
            await self._service.scheduler.call(call)
