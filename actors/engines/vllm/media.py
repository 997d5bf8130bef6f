"""Tells the media that vLLM names by content from those that a client has named by a `uuid`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_BY_CONTENT, _BY_UUID = "content:", "uuid:"  # These are vLLM's own tags.


def is_named_by_content(item: Any) -> bool:
    return bool((item.mm_hash or item.identifier).startswith(_BY_CONTENT))


def span(item: Any, epoch: str) -> tuple[int, int, bytes]:
    """Return an item's tokens and name. A client's name holds only in this epoch, as in vLLM's own cache."""
    name = item.identifier if is_named_by_content(item) else epoch + item.identifier
    return item.mm_position.offset, item.mm_position.offset + item.mm_position.length, name.encode()


def tag_uuids(call: Callable[[], Any], /, self: Any, **_: Any) -> Any:
    """A hook for `get_mm_hashes`, which hashes a uuid with the processor's options and tags it as content."""
    hashes = call()
    for modality, uuids in (self.mm_uuid_items or {}).items():
        for index, name in enumerate(hashes.get(modality, ())):
            if uuids[index] is not None and name.startswith(_BY_CONTENT):
                hashes[modality][index] = _BY_UUID + name
    return hashes
