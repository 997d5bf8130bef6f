"""Keeps the files of recent images, so that after the first time a tokenizer need send only their digests."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

from kvtier.actors.conversations.sessions import Sessions
from kvtier.actors.fair.store import TenantStore
from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.wire.messages import Generate, MissingImage, OutlineImage, RememberTurn
from kvtier.actors.wire.transport import MAX_FRAME_BYTES

M = TypeVar("M", Generate, RememberTurn, OutlineImage)

CAPACITY_BYTES = 256 << 20
_ENTRY_BYTES = 1024
_PROMPT_BYTES = MAX_FRAME_BYTES // 2  # A router may have to send all of a prompt's files on, in one frame.


class ImageFiles:
    """Finds a file by its digest: in the request's session, or among those sent lately."""

    def __init__(self, tenants: TenantRegistry, sessions: Sessions) -> None:
        self._store, self._sessions = TenantStore[bytes](tenants, CAPACITY_BYTES), sessions

    def filled_in(self, message: M) -> M:
        """Return the message with all its files, which then outlast an eviction. Raises `MissingImage`."""
        namespace = message.namespace.private

        def file(content: bytes, sent: bytes) -> bytes:
            if known := self._store.get(namespace, content):
                return known
            if not sent:
                raise MissingImage("an earlier turn's image is gone, because its session has ended")
            self._store.put(namespace, content, sent, _ENTRY_BYTES + len(sent), message.arrived_s)
            return sent

        if isinstance(message, OutlineImage):
            return replace(message, data=file(message.content, message.data))
        if not message.pictures:
            return message
        kept = self._sessions.image_files(namespace, message.session)
        pictures = [replace(p, data=kept.get(p.content) or file(p.content, p.data)) for p in message.pictures]
        if sum(len(picture.data) for picture in pictures) > _PROMPT_BYTES:
            raise ValueError(f"the images together exceed the limit of {_PROMPT_BYTES} bytes")
        return replace(message, pictures=pictures)
