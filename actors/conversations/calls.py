"""Answers the tokenizers' calls about sessions, stored responses and chats."""

from __future__ import annotations

from kvtier.actors.conversations.chats import Chats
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
        self.turns = ChatTurns(tenants)

    def answer(self, call: messages.ConversationCall) -> object:
        match call:
            case messages.RememberTurn():
                return self._sessions.answer(self.image_files.filled_in(call))
            case messages.SessionCall():
                return self._sessions.answer(call)
            case messages.ResponseCall():
                return self._responses.answer(call)
            case messages.FindTurn():
                return self.turns.look_up(call.namespace, call.sketch, call.tokens)
            case messages.CompareChat():
                return self.chats.compare(call.namespace, call.sketch)
        return None
