"""Tells the backend what happens in SGLang's radix tree: requests' tokens, hits and hints, and the end."""

from __future__ import annotations

import functools
import logging
import time
from array import array
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName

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
    wrap(f"{TREE}.checkpoint_into_tree", functools.partial(run_before, _on_checkpoint))
    wrap(f"{TREE}.release_host_resources", functools.partial(run_before, _on_exit))


def _on_request(backend: Any, tree: Any, /, new_input_tokens: array[int], **request: Any) -> None:
    runs = [request.get("matched_prefix_tokens") or array("q"), new_input_tokens]
    backend.learn(runs, request.get("extra_key"), request.get("cache_salt"))
    node = request["last_host_node_id"]
    if not tree.is_root(node) and (last := tree.tree_core.get_hash_values(node)):
        chain = [*tree.get_prefix_hash_values(node), *last]
        if backend.controller and tree.pp_size == 1:
            _write_again(tree, node, chain, backend.controller.first_gap(chain))
        backend.touch(chain)


def _write_again(tree: Any, node: int, chain: list[str], gap: int) -> None:
    """Have SGLang write the chain, which ends at `node`, again from the page that the controller has lost.

    SGLang writes a page only once. After a controller's restart, all that follows a system prompt which stays
    in SGLang's memory would otherwise be of no use. All ranks must queue the same writes.
    """
    tree._all_reduce_attn_groups(least := torch.tensor(gap), torch.distributed.ReduceOp.MIN)
    if (gap := int(least)) == len(chain):
        return
    if tree.host_memory_mode == "buffer_only":
        for pool in PoolName.KV, PoolName.SWA, PoolName.MAMBA:
            tree.storage_existence_cache.pool(pool).invalidate_beyond(chain, gap)
        return
    tree.writing_check(write_back=True)  # A node counts as on the host while its pages are on their way.
    nodes, end = [], len(chain)
    while end > gap:
        nodes.append(node)
        end -= len(tree.tree_core.get_hash_values(node))
        node = tree.tree_core.get_parent_node_id(node)
    for node in reversed(nodes):
        tree.write_backup_storage(node)


def _on_insert(backend: Any, tree: Any, /, params: Any) -> None:
    if (key := params.key) is not None:
        backend.learn([key.raw_token_ids()], key.extra_key, key.cache_salt)


def _on_checkpoint(backend: Any, tree: Any, /, req: Any, up_to: int, **_: Any) -> None:
    if backend.controller and backend.names and req.kv_hints and req.finished():
        backend.controller.hint(req, req.full_untruncated_fill_ids[:up_to])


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
