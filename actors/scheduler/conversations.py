"""What all tokenizers must share of their clients' conversations. With replicas, the router keeps it."""

from __future__ import annotations

import time
from typing import Any

from kvtier.actors.scheduler.chats import Chats
from kvtier.actors.scheduler.responses import Responses
from kvtier.actors.scheduler.sessions import Sessions
from kvtier.actors.wire.messages import (
    Change,
    CompareChat,
    Generate,
    KeepResponse,
    RecallResponse,
    SessionCall,
)


class Conversations:
    CALLS = SessionCall, RecallResponse, CompareChat

    def __init__(self) -> None:
        self._sessions, self._responses, self._chats = Sessions(), Responses(), Chats()

    def answer(self, call: SessionCall | RecallResponse | CompareChat) -> Any:
        match call:
            case SessionCall():
                return self._sessions.answer(call, time.monotonic())
            case KeepResponse():
                return self._responses.keep(call)
            case RecallResponse():
                return self._responses.recall(call.circle, call.name)
        return self._chats.compare(call.namespace, call.sketch)

    def note(self, generate: Generate) -> Change | None:
        """Where a chat parts from an earlier one."""
        if not generate.sketch:
            return None
        change = self._chats.compare(generate.namespace, generate.sketch)
        self._chats.remember(generate.namespace, generate.sketch)
        return change

    def forget(self, tenant: str) -> None:
        for memory in self._sessions, self._responses, self._chats:
            memory.forget(tenant)
