"""What a cache tells the machine's controller, where that takes the place of its host tier and its store."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from kvtier.runtime.core.index import Lease, Node, Owner, path
from kvtier.runtime.core.pieces import Decoding, Prefilling, Used
from kvtier.runtime.keys import ExactKey, Key


class TellMachine(NamedTuple):
    """Has rank 0 send the machine's controller news of one of this client's leases."""

    client: int
    news: Used | Prefilling | Decoding


def exact_key(owner: Owner, key: Key, size_bytes: int | None = None) -> ExactKey:
    checkpoint = key.checkpoint.start, key.checkpoint.stop
    tokens, marks = bytes(key.data[:size_bytes]), tuple(key.marks.items())
    return ExactKey(owner.model, owner.namespace, tokens, marks, checkpoint)


def key_of(tail: Node, page_bytes: int) -> ExactKey:
    """Return the key that leads to this node."""
    nodes = path(tail)
    marks = tuple((node.start, node.edge[:-page_bytes]) for node in nodes if len(node.edge) > page_bytes)
    checkpoint = next((node.start for node in nodes if node.checkpoint), 0), tail.checkpoint
    tokens = b"".join([node.data for node in nodes])
    return ExactKey(tail.owner.model, tail.owner.namespace, tokens, marks, checkpoint)


def opened(lease: Lease) -> TellMachine:
    """Pass on the pins that a new lease releases."""
    return TellMachine(lease.client, Used(key=exact_key(lease.owner, lease.key, 0), options=lease.options))


def closed(lease: Lease, pages: int, checkpoints: tuple[int, ...], is_kept: bool) -> TellMachine:
    used = Used(
        key=exact_key(lease.owner, lease.key),
        count=pages,
        options=replace(lease.options, releases=()),
        prompt_tokens=lease.prompt_tokens,
        committed_tokens=lease.committed_tokens,
        tiers=lease.tiers_with_machine(),
        miss_reason=lease.miss_reason and lease.miss_reason.value,
        checkpoints=checkpoints,
        is_kept=is_kept,
    )
    return TellMachine(lease.client, used)
