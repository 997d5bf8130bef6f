"""What a backend hears from SGLang's radix tree: each request's tokens, its hits in memory, and the end."""

from __future__ import annotations

import functools
import logging
import time
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from typing import Any

from kvtier.actors.engines.sglang.hooks import wrap

log = logging.getLogger(__name__)

_TREE = "mem_cache.unified_radix_cache.UnifiedRadixCache"
_DRAIN_S = 10.0  # SGLang kills a scheduler 15 s after it has asked it to end


class Listener(ABC):
    """Called on the scheduler's thread, so none of these may block."""

    @abstractmethod
    def saw(self, *runs: array[int]) -> None:
        """The tokens of a sequence with no salt or adapter, before any of its pages is asked for."""

    @abstractmethod
    def hit(self, keys: Sequence[str]) -> None:
        """A request found these pages, from a chain's head, in SGLang's own memory."""


@functools.cache
def listen() -> None:
    wrap(f"{_TREE}.prefetch_from_storage", _on_request)
    wrap(f"{_TREE}.insert", _on_insert)
    wrap(f"{_TREE}.release_host_resources", _on_exit)


def _listener(tree: Any) -> Listener | None:
    backend = tree.cache_controller and tree.cache_controller.storage_backend
    return backend if isinstance(backend, Listener) else None


def _on_request(call: Callable[[], Any], /, self: Any, new_input_tokens: array[int], **request: Any) -> Any:
    if listener := _listener(self):
        if request.get("extra_key") is None and request.get("cache_salt") is None:
            listener.saw(request.get("matched_prefix_tokens") or array("q"), new_input_tokens)
        node = request["last_host_node_id"]
        if not self.is_root(node) and (last := self.tree_core.get_hash_values(node)):
            listener.hit([*self.get_prefix_hash_values(node), *last])
    return call()


def _on_insert(call: Callable[[], Any], /, self: Any, params: Any) -> Any:
    key, listener = params.key, _listener(self)
    if listener and key is not None and key.extra_key is None and key.cache_salt is None:
        listener.saw(key.raw_token_ids())
    return call()


def _on_exit(call: Callable[[], None], /, self: Any) -> None:
    """SGLang would drop the writes that it has queued."""
    if _listener(self):
        controller, deadline_s = self.cache_controller, time.monotonic() + _DRAIN_S
        self.writing_check(write_back=True)  # queues the pages that are still on their way to the host
        left = controller.backup_queue
        if writes := len(self.ongoing_backup):
            log.info("kvtier: ending %d writes", writes)
        left.put(None)  # which its one thread skips, and takes only once the write before it has ended
        while left.qsize() and time.monotonic() < deadline_s:
            time.sleep(0.01)
        if writes := left.qsize():
            log.warning("kvtier: %d writes are lost, as the store took over %g s for them", writes, _DRAIN_S)
    call()
