"""The encoder cache: what the model made of each image, by namespace and content, in memory and the store.

A prompt needs only an image's outline. Its features are sought once the hit is known to end before the image.
"""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import astuple
from typing import Any

import msgpack
import safetensors.torch

from kvtier.actors.model.batch import ImageEmbeds, Outline, Picture
from kvtier.actors.model.transformers.vision import Features, Vision
from kvtier.actors.scheduler.recent import Recent
from kvtier.actors.wire.messages import Generate
from kvtier.runtime.api.client import Client
from kvtier.runtime.errors import CacheError
from kvtier.runtime.keys import Namespace, digest
from kvtier.runtime.operations import MAX_BLOB_BYTES, GetBlob, PutBlob

_Key = tuple[Namespace, bytes]

_OUTLINES_BYTES = 64 << 20
_PIXELS_BYTES = 512 << 20  # of images between their outline and their turn


class Images:
    """Its calls raise ValueError for an image that cannot be served."""

    def __init__(
        self,
        vision: Vision,
        cache: Client,
        capacity_bytes: int,
        on_model_thread: Callable[..., Awaitable[Any]],
    ) -> None:
        self._vision, self._cache, self._on_model_thread = vision, cache, on_model_thread
        self._capacity_bytes = capacity_bytes
        self._pixels = Recent[_Key, dict[str, Any]](_PIXELS_BYTES)
        self._thread = ThreadPoolExecutor(1, "kvtier-images")
        # One image at a time, so that steps get their turns, and an image that many send is handled once.
        self._preprocessing, self._encoding = asyncio.Lock(), asyncio.Lock()
        self._counts = Counter(dict.fromkeys(("preprocessed", "encoded", "memory_hits", "storage_hits"), 0))
        self._forgotten_s: dict[str, float] = {}
        self.forget()

    def forget(self) -> None:
        """Empties its memory. Reads that are under way fill the old one."""
        self._outlines = Recent[_Key, Outline](_OUTLINES_BYTES)
        self._features = Recent[_Key, Features](self._capacity_bytes)

    def forget_tenant(self, tenant: str) -> None:
        self._forgotten_s[tenant] = time.monotonic()
        for memory in self._outlines, self._features, self._pixels:
            memory.discard(lambda key: key[0].tenant == tenant)

    def stats(self) -> dict[str, int]:
        return {
            "capacity_bytes": self._capacity_bytes,
            "used_bytes": self._features.used_bytes,
            **self._counts,
        }

    @asynccontextmanager
    async def changing_weights(self) -> AsyncIterator[None]:
        async with self._encoding:
            try:
                yield
            finally:
                self.forget()

    async def outline(self, namespace: Namespace, content: bytes, data: bytes) -> Outline:
        key = namespace, content
        if not self._outlines.get(key):
            await self._read(key)
        if outline := self._outlines.get(key):
            return outline
        async with self._preprocessing:
            return self._outlines.get(key) or (await self._preprocess(key, data))[0]

    async def see(self, generate: Generate, computed: int) -> ImageEmbeds:
        features = {
            index: await self._features_of(generate, picture)
            for index, picture in enumerate(generate.pictures)
            if picture.end > computed
        }
        image_embeds: ImageEmbeds = await self._on_model_thread(
            self._vision.embeds, generate.tokens, generate.pictures, features
        )
        return image_embeds

    async def _features_of(self, generate: Generate, picture: Picture) -> Features:
        key = generate.namespace, picture.content
        if not (self._features.get(key) or self._pixels.get(key)) and (stored := await self._read(key)):
            return stored
        async with nullcontext() if self._features.get(key) else self._encoding:
            if features := self._features.get(key):
                self._counts["memory_hits"] += 1
                return features
            outline, inputs = self._outlines.get(key), self._pixels.get(key)
            if not (outline and inputs):
                async with self._preprocessing:
                    outline, inputs = await self._preprocess(key, picture.data)
            encoded: Features = await self._on_model_thread(
                self._vision.encode, inputs, outline.tokens, generate.namespace.adapter
            )
            self._counts["encoded"] += 1
            self._pixels.pop(key)
            if generate.arrived_s < self._forgotten_s.get(generate.namespace.tenant, 0):
                self._outlines.pop(key)
                return encoded
            self._features.put(key, encoded, encoded.rows.nbytes)
            if generate.options.store and encoded.rows.nbytes < MAX_BLOB_BYTES - _size_of(outline):
                self._write(key, outline, encoded, generate.arrived_s)
            return encoded

    async def _preprocess(self, key: _Key, data: bytes) -> tuple[Outline, dict[str, Any]]:
        loop = asyncio.get_running_loop()
        outline, inputs = await loop.run_in_executor(self._thread, self._vision.preprocess, data, key[1])
        self._counts["preprocessed"] += 1
        self._outlines.put(key, outline, _size_of(outline))
        self._pixels.put(key, inputs, sum(getattr(value, "nbytes", 0) for value in inputs.values()))
        return outline, inputs

    async def _read(self, key: _Key) -> Features | None:
        outlines, in_memory, blob = self._outlines, self._features, None
        with suppress(CacheError, TimeoutError):
            blob = await self._cache.submit(GetBlob(namespace=key[0], name=self._name(key)))
        if blob is None:
            return None
        fields, is_stacked, rows = msgpack.unpackb(blob)
        outline, features = Outline(*fields), Features(safetensors.torch.load(rows)["rows"], is_stacked)
        if not features.is_finite:  # an earlier release may have stored such
            return None
        self._counts["storage_hits"] += 1
        outlines.put(key, outline, _size_of(outline))
        in_memory.put(key, features, features.rows.nbytes)
        return features

    def _write(self, key: _Key, outline: Outline, features: Features, arrived_s: float) -> None:
        """Nobody waits for the answer. The cache's drains and clears wait for the write."""
        rows = safetensors.torch.save({"rows": features.rows})
        data = msgpack.packb([astuple(outline), features.is_stacked, rows])
        with suppress(CacheError):
            self._cache.submit(
                PutBlob(namespace=key[0], name=self._name(key), data=data, arrived_s=arrived_s)
            )

    def _name(self, key: _Key) -> bytes:
        return digest(b"image", self._vision.identity, key[1])


def _size_of(outline: Outline) -> int:
    return 1024 + len(outline.text)
