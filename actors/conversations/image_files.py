"""Keeps the files of recent images, so that after the first time a tokenizer need send only their digests."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

from kvtier.actors.conversations.sessions import Sessions
from kvtier.actors.fair.store import TenantStore
from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.model.batch import PromptImage
from kvtier.actors.wire.messages import Generate, MissingImage, OutlineImage, RememberTurn
from kvtier.actors.wire.transport import MAX_FRAME_BYTES

M = TypeVar("M", Generate, RememberTurn)

CAPACITY_BYTES = 256 << 20
_ENTRY_BYTES = 1024
_PROMPT_BYTES = MAX_FRAME_BYTES // 2  # A router may have to send all of a prompt's files on, in one frame.


class ImageFiles:
    """Finds a file by its digest: in the request's session, or among those sent lately."""

    def __init__(self, tenants: TenantRegistry, sessions: Sessions) -> None:
        self._store, self._sessions = TenantStore[bytes](tenants, CAPACITY_BYTES), sessions

    def filled_in(self, message: M) -> M:
        """Return the message with all its files, which then outlast an eviction. Raises `MissingImage`."""
        if not message.images:
            return message
        kept = self._sessions.image_files(message.namespace.private, message.session)
        images = [replace(p, data=kept.get(p.content) or self._file(message, p)) for p in message.images]
        if sum(len(each.data) for each in images) > _PROMPT_BYTES:
            raise ValueError(f"the images together exceed the limit of {_PROMPT_BYTES} bytes")
        return replace(message, images=images)

    def with_file(self, call: OutlineImage) -> OutlineImage:
        return replace(call, data=self._file(call, call))

    def _file(
        self, message: Generate | RememberTurn | OutlineImage, image: PromptImage | OutlineImage
    ) -> bytes:
        """Return the image's file, and keep it if it is new."""
        key = message.namespace.private, image.content
        if known := self._store.get(*key):
            return known
        if not image.data:
            raise MissingImage("an earlier turn's image is gone, because its session has ended")
        self._store.put(*key, image.data, _ENTRY_BYTES + len(image.data), message.arrived_s)
        return image.data
