"""Answers the tokenizers' calls about sessions, stored responses and chats."""

from __future__ import annotations

from dataclasses import replace

from kvtier.actors.conversations.chats import Chats
from kvtier.actors.conversations.continuations import Continuations
from kvtier.actors.conversations.image_files import ImageFiles
from kvtier.actors.conversations.responses import Responses
from kvtier.actors.conversations.sessions import Sessions
from kvtier.actors.conversations.turns import ChatTurns
from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.wire import messages


class Conversations:
    """Holds the stores of this package. Its calls raise ValueError for a client's mistake."""

    def __init__(self, tenants: TenantRegistry) -> None:
        self._sessions, self._responses, self.chats = Sessions(tenants), Responses(tenants), Chats(tenants)
        self.image_files = ImageFiles(tenants, self._sessions)
        self.turns, self.continuations = ChatTurns(tenants), Continuations(tenants)

    def with_last_turn(self, generate: messages.Generate, page_size: int) -> messages.Generate:
        """Return a request with what is known of the turn that it follows, if it follows one."""
        if generate.sketch:
            return self.turns.note(generate, page_size)
        seen_tokens = self.continuations.seen_tokens(generate.namespace, generate.tokens, page_size)
        if seen_tokens is None:
            return generate
        return replace(generate, options=replace(generate.options, seen_tokens=seen_tokens))

    def answer(self, call: messages.ConversationCall) -> object:
        match call:
            case messages.RememberTurn():
                return self._sessions.answer(self.image_files.filled_in(call))
            case messages.SessionCall():
                return self._sessions.answer(call)
            case messages.ResponseCall():
                return self._responses.answer(call)
            case messages.FindTurn() if call.sketch:
                return self.turns.look_up(call.namespace, call.sketch, call.tokens)
            case messages.FindTurn():
                return self.continuations.seen_tokens(call.namespace, call.tokens, call.page_size), False
            case messages.CompareChat():
                return self.chats.compare(call.namespace, call.sketch)
        return None
