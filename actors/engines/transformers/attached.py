"""Keeps a `PrefixCache`'s pages in the machine's controller. This process has only a small buffer."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from kvtier.actors.controller.attacher import Attacher
from kvtier.actors.engines.transformers import pages
from kvtier.actors.engines.transformers.pages import BatchRow
from kvtier.actors.model.transformers.layout import Prefix
from kvtier.runtime import CacheError, KVSpec, Lease
from kvtier.runtime.api.checks import MAX_TOKENS
from kvtier.runtime.api.pending import Transfer
from kvtier.runtime.pools import states
from kvtier.runtime.pools.pool import Pool

_BUFFER_BYTES = 32 << 20
_START_S = 10.0  # a short program should not end before the controller has answered


class AttachedCache:
    """Has what `PrefixCache` needs of an `OwnCache`. While it is not attached, it caches nothing."""

    capacity_tokens = MAX_TOKENS

    def __init__(self, endpoint: str, spec: KVSpec, page_size: int, model_id: str, model_name: str) -> None:
        self.spec, self.page_size = spec, page_size
        fitting = _BUFFER_BYTES // (spec.token_bytes * page_size)
        self._buffer = Pool.allocate(
            spec, page_size, max(1, fitting, spec.checkpoint_pages(spec.window, page_size))
        )
        self._buffer_lock = threading.Lock()
        self.attacher = Attacher(
            endpoint,
            [spec],
            page_size,
            model_id=model_id,
            name=f"transformers:{os.getpid()}",
            model_name=model_name,
            tensors=self._buffer.model_layers or self._buffer.layers,
            drops_lossy_pages=True,  # it keeps none between calls
        )
        self.set_model_id = self.attacher.set_model_id
        self.attacher.wait_for_first_try(_START_S)

    @property
    def is_usable(self) -> bool:
        return self.attacher.client is not None

    def open(self, tokens: list[int], **options: Any) -> Lease:
        if not (client := self.attacher.client):
            raise CacheError("the controller has gone")
        return client.open(tokens, **options)

    def read(self, lease: Lease, row: BatchRow) -> None:
        lease.admit()
        lease.wait()
        if cached := lease.cached_tokens:
            with self._buffering():
                row.hit = Prefix(cached, self._read_pages(lease), self._read_states(lease))

    def _read_pages(self, lease: Lease) -> list[Tensor]:
        parts = [part for layer in self._buffer.model_layers for part in layer]
        paged = [part.new_empty(part.shape[1], lease.cached_tokens, part.shape[3]) for part in parts]
        for start, end, count in self._pieces(0, lease.cached_tokens) if parts else ():
            _expect(lease.load_into(range(count), start=start), end - start)
            for target, part in zip(paged, parts, strict=True):
                target[:, start:end].unflatten(1, (count, -1)).copy_(part[:count].transpose(0, 1))
        return paged

    def _read_states(self, lease: Lease) -> list[Tensor]:
        if not self.spec.states:
            return []
        ids = range(self.spec.checkpoint_pages(lease.cached_tokens, self.page_size))
        _expect(lease.load_checkpoint(ids), lease.cached_tokens)
        return states.read(self._buffer, ids, lease.cached_tokens)

    def write(
        self, lease: Lease, tokens: list[int], paged: Sequence[Tensor], kept: dict[int, list[Tensor]]
    ) -> None:
        lease.admit()
        lease.wait()
        with self._buffering():
            for start, end, count in self._pieces(lease.cached_tokens, len(tokens)):
                pages.scatter(self._buffer.model_layers, torch.arange(count), paged, start, end)
                lease.save_from(range(count), tokens[:end], start=start).wait()
            for position, tensors in kept.items():
                ids = range(self.spec.checkpoint_pages(position, self.page_size))
                states.write(self._buffer, ids, position, tensors)
                lease.save_checkpoint(ids, position).wait()

    def _pieces(self, start: int, end: int) -> Iterator[tuple[int, int, int]]:
        """Divide whole pages of tokens into pieces that fit the buffer: a start, an end and the pages."""
        for at in range(start, end, step := self._buffer.pages * self.page_size):
            yield at, min(at + step, end), min(step, end - at) // self.page_size

    @contextmanager
    def _buffering(self) -> Iterator[None]:
        """Have the buffer alone. If a wait is cut short, its copy must not meet the buffer's next use."""
        with self._buffer_lock:
            client = self.attacher.client
            try:
                yield
            except BaseException:
                if client:
                    self.attacher.end(client.epoch)
                raise

    def close(self) -> None:
        self.attacher.close()
        self._buffer.close()


def _expect(load: Transfer, tokens: int) -> None:
    if load.wait() != tokens:
        raise CacheError("a copy from the controller has failed")
