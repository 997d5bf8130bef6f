"""Tells the backend what happens in SGLang's radix tree: each request's tokens, its hits, and the end."""

from __future__ import annotations

import functools
import logging
import time
from array import array
from typing import Any

from kvtier.actors.engines.hooks import wrap

log = logging.getLogger(__name__)

TREE = "sglang.srt.mem_cache.unified_radix_cache.UnifiedRadixCache"
_DRAIN_S = 10.0  # SGLang kills a scheduler 15 s after it has asked it to end.


@functools.cache
def listen(backend_class: type) -> None:
    """Run each handler, on the scheduler's thread, before its method, while such a backend is attached."""

    def run_before(handler: Any, call: Any, /, self: Any, **arguments: Any) -> Any:
        backend = self.cache_controller and self.cache_controller.storage_backend
        if isinstance(backend, backend_class):
            handler(backend, self, **arguments)
        return call()

    wrap(f"{TREE}.prefetch_from_storage", functools.partial(run_before, _on_request))
    wrap(f"{TREE}.insert", functools.partial(run_before, _on_insert))
    wrap(f"{TREE}.release_host_resources", functools.partial(run_before, _on_exit))


def _on_request(backend: Any, tree: Any, /, new_input_tokens: array[int], **request: Any) -> None:
    if backend.names and request.get("extra_key") is None and request.get("cache_salt") is None:
        backend.names.learn(request.get("matched_prefix_tokens") or array("q"), new_input_tokens)
    node = request["last_host_node_id"]
    if not tree.is_root(node) and (last := tree.tree_core.get_hash_values(node)):
        backend.touch([*tree.get_prefix_hash_values(node), *last])


def _on_insert(backend: Any, tree: Any, /, params: Any) -> None:
    if backend.names and (key := params.key) is not None and key.extra_key is None and key.cache_salt is None:
        backend.names.learn(key.raw_token_ids())


def _on_exit(backend: Any, tree: Any, /) -> None:
    """Wait for the queued writes, which SGLang would drop."""
    left, deadline_s = tree.cache_controller.backup_queue, time.monotonic() + _DRAIN_S
    tree.writing_check(write_back=True)  # This queues the pages that are still on their way to the host.
    if writes := len(tree.ongoing_backup):
        log.info("kvtier: ending %d writes", writes)
    left.put(None)  # The queue's one thread skips this, and takes it only once the write before it has ended.
    while left.qsize() and time.monotonic() < deadline_s:
        time.sleep(0.01)
    if writes := left.qsize():
        log.warning("kvtier: %d writes are lost, as the store took over %g s for them", writes, _DRAIN_S)
