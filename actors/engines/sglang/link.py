"""Blocking calls to a machine's controller. Each has a deadline, and finds nothing while that is away."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch

from kvtier.actors.controller.attacher import Attacher
from kvtier.actors.engines.finite import PageCheck, count_finite
from kvtier.actors.engines.sglang.client import DEADLINE_S, Copy
from kvtier.runtime.api.lease import Lease
from kvtier.runtime.errors import CacheError, Misuse
from kvtier.runtime.keys import TOKEN_BYTES
from kvtier.runtime.operations import ClearStorage, Flush, LeaseOptions, Lookup, Prompt
from kvtier.runtime.pools import host as memory
from kvtier.runtime.spec import KVSpec, Part

log = logging.getLogger(__name__)

_LOOKUPS_AT_ONCE = 128


class Link:
    """One rank's attachment. Positions and results are in pages."""

    def __init__(self, endpoint: str, shards: Sequence[KVSpec], page_size: int, **seat: Any) -> None:
        """The arguments are `Attacher`'s."""
        self.attacher = Attacher(endpoint, shards, page_size, brings_pages=True, **seat)
        self._size = page_size

    def found(self, prompts: Sequence[Prompt]) -> list[int]:
        """Return how many leading pages of each prompt the controller has, in memory or in its store."""
        counts: list[int] = []
        with self._failing_softly():
            while (client := self.attacher.client) and (some := prompts[len(counts) :][:_LOOKUPS_AT_ONCE]):
                with client.batch():
                    asked = [client.submit(_lookup(prompt)) for prompt in some]
                for tiers in [pending.wait() for pending in asked]:
                    counts.append((tiers["host"] + tiers["storage"]) // self._size)
        return counts + [0] * (len(prompts) - len(counts))

    def open(
        self, prompt: Prompt, options: LeaseOptions | None = None, limit: int | None = None
    ) -> Lease | None:
        """Open a lease and admit it, without waiting. Without `options`, it does not count as a request."""
        with self._failing_softly():
            if client := self.attacher.client:
                options = replace(options or LeaseOptions(resumed=True), arrived_s=time.monotonic())
                with client.batch():
                    lease = client.open_prompt(prompt, options, _tokens(prompt) if limit is None else limit)
                    lease.admit()
                return lease
        return None

    def finish(self, lease: Lease | None) -> None:
        """Close a lease once it holds its pages, so that they count as used, and can be pinned."""
        if lease:
            with self._failing_softly(), lease:
                lease.wait(DEADLINE_S)

    def move(self, writes: bool, prompt: Prompt, start: int, pages: Sequence[int]) -> int:
        """Save or load the prompt's pages from `start` on, which are these of the tensors.

        A save counts as whole even if the controller did not want it, so that all ranks go on alike.
        """
        size, client = self._size, self.attacher.client
        prompt = _head(prompt, (start + len(pages)) * size)
        if not (client and (lease := self.open(prompt, limit=0 if writes else None))):
            return 0
        with self._failing_softly(), lease:
            lease.wait(DEADLINE_S)
            if not (writes or (pages := pages[: max(0, lease.cached_tokens // size - start)])):
                return 0
            copy = (lease.save_from if writes else lease.load_into)(pages, start=start * size)
            try:
                tokens = copy.wait(DEADLINE_S)
            except TimeoutError:
                self.attacher.end(client.epoch)  # SGLang is about to reuse the pages.
                raise
            return len(pages) if writes else tokens // size
        return 0

    def clear(self) -> None:
        if not (client := self.attacher.client):
            raise CacheError(f"kvtier: the controller cannot be cleared: {self.attacher.error}")
        for operation in Flush(), ClearStorage():
            client.submit(operation).wait()

    @contextmanager
    def _failing_softly(self) -> Iterator[None]:
        try:
            with suppress(CacheError):  # The attacher has logged why.
                yield
        except (Misuse, TimeoutError) as error:
            log.warning("kvtier: a call to the controller failed: %s", error)


class BufferedLink(Link):
    """The attachment of one rank whose pages are raw bytes, which pass through a buffer."""

    def __init__(self, endpoint: str, page_bytes: int, page_size: int, room: int, **seat: Any) -> None:
        """The buffer has `room` pages for each direction."""
        self._page_bytes, self._room = page_bytes, room
        self._buffer = memory.map_resident(2 * room * page_bytes)
        self._locks = threading.Lock(), threading.Lock()
        pages = torch.frombuffer(self._buffer, dtype=torch.uint8).view(2 * room, 1, page_size, -1)
        spec = KVSpec(1, 1, (Part("page", pages.shape[-1], "uint8"),))
        super().__init__(endpoint, [spec], page_size, tensors=[[pages]], **seat)

    def stream(self, writes: bool, prompt: Prompt, pages: range, copy: Copy, is_finite: PageCheck) -> int:
        """Save or load these of the prompt's pages. A save ends before one that is not finite."""
        first, size, done = writes * self._room, self._page_bytes, 0
        half = self._buffer[first * size : (first + self._room) * size]
        with self._locks[writes]:
            while done < len(pages) and self.attacher.client:
                good = wanted = min(self._room, len(pages) - done)
                if writes:
                    copy(slice(done, done + wanted), half)
                    good = count_finite(is_finite, half, size, range(wanted))
                good = good and self.move(writes, prompt, pages[done], range(first, first + good))
                if good and not writes:
                    copy(slice(done, done + good), half)
                done += good
                if good < wanted:
                    break
        return done


def _tokens(prompt: Prompt) -> int:
    return len(prompt.tokens) // TOKEN_BYTES


def _lookup(prompt: Prompt) -> Lookup:
    return Lookup(prompt=prompt, limit=_tokens(prompt), timeout_s=Lookup.timeout_for(prompt))


def _head(prompt: Prompt, tokens: int) -> Prompt:
    spans = [span for span in prompt.spans if span[0] < tokens]
    return Prompt(prompt.tokens[: tokens * TOKEN_BYTES], prompt.namespace, spans)
