"""Answers the tokenizers' calls about sessions, stored responses and chats, and keeps the files of images."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeVar

from kvtier.actors.conversations.chats import Chats
from kvtier.actors.conversations.responses import Responses
from kvtier.actors.conversations.sessions import Sessions
from kvtier.actors.fair.store import TenantStore
from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.wire.messages import (
    ChatChange,
    CompareChat,
    ConversationCall,
    Generate,
    KeepResponse,
    MissingImage,
    OutlineImage,
    RecallResponse,
    RememberTurn,
    SessionCall,
)
from kvtier.actors.wire.transport import MAX_FRAME_BYTES

M = TypeVar("M", Generate, RememberTurn)

IMAGE_FILES_BYTES = 256 << 20
_FILE_ENTRY_BYTES = 1024
_PROMPT_IMAGE_BYTES = MAX_FRAME_BYTES // 2  # A router may have to send them all on, in one frame.


class Conversations:
    def __init__(self, tenants: TenantRegistry) -> None:
        self._sessions, self._responses, self._chats = Sessions(tenants), Responses(tenants), Chats(tenants)
        self._image_files = TenantStore[bytes](tenants, IMAGE_FILES_BYTES)

    def answer(self, call: ConversationCall) -> Any:
        match call:
            case RememberTurn():
                return self._sessions.answer(self.with_image_files(call))
            case SessionCall():
                return self._sessions.answer(call)
            case KeepResponse():
                return self._responses.keep(call)
            case RecallResponse():
                return self._responses.recall(call.namespace, call.name)
            case CompareChat():
                return self._chats.compare(call.namespace, call.sketch)

    def note_chat(self, generate: Generate) -> ChatChange | None:
        """Remember a request's chat, and return where it first differs from the most similar earlier one."""
        if not generate.sketch:
            return None
        change = self._chats.compare(generate.namespace, generate.sketch)
        self._chats.remember(generate.namespace, generate.sketch, generate.arrived_s)
        return change

    def with_image_file(self, call: OutlineImage) -> OutlineImage:
        return replace(call, data=self._image_file(call, call.content, call.data))

    def with_image_files(self, message: M) -> M:
        """Fill in the files that the sender left out, so that they outlast an eviction or a clear."""
        if not message.pictures:
            return message
        in_session = self._sessions.image_files(message.namespace.private, message.session)
        pictures = [
            replace(
                each, data=in_session.get(each.content) or self._image_file(message, each.content, each.data)
            )
            for each in message.pictures
        ]
        if sum(len(each.data) for each in pictures) > _PROMPT_IMAGE_BYTES:
            raise ValueError(f"the images together exceed the limit of {_PROMPT_IMAGE_BYTES} bytes")
        return replace(message, pictures=pictures)

    def _image_file(
        self, message: Generate | RememberTurn | OutlineImage, content: bytes, data: bytes
    ) -> bytes:
        """Return the file with this digest, and keep `data` if it is new. Raises `MissingImage`."""
        namespace = message.namespace.private
        if known := self._image_files.get(namespace, content):
            return known
        if not data:
            raise MissingImage("an earlier turn's image is gone, because its session has ended")
        self._image_files.put(namespace, content, data, _FILE_ENTRY_BYTES + len(data), message.arrived_s)
        return data
