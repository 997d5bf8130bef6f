"""The encoder cache: what the model made of each image, by namespace and content, in memory and in storage.

A prompt needs only an image's outline. Its features are sought only once the hit is known to end before it.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from dataclasses import astuple
from typing import Any

import msgpack
import safetensors.torch
import torch

from kvtier.actors.fair.store import TenantStore
from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.fair.turns import FairThreads, Turns
from kvtier.actors.model.batch import ImageEmbeds, Outline, PromptImage
from kvtier.actors.model.transformers.vision import ON_WHITE, Features, Vision, may_be_transparent
from kvtier.actors.wire.messages import Generate, OutlineImage
from kvtier.runtime.api.client import Client
from kvtier.runtime.errors import CacheError
from kvtier.runtime.keys import Namespace, digest
from kvtier.runtime.operations import MAX_BLOB_BYTES, GetBlob, PutBlob

_Key = tuple[Namespace, bytes]

_OUTLINES_BYTES = 64 << 20
_PIXELS_BYTES = 512 << 20  # for images that have been preprocessed, and wait to be encoded
_POLL_S = 0.01


class EncoderCache:
    """Its calls raise ValueError for an image that cannot be served.

    One image is preprocessed and one encoded at a time, and tenants take turns at both. So steps run between
    two images, and an image that many requests send is handled once.
    """

    def __init__(
        self,
        vision: Vision,
        cache: Client,
        tenants: TenantRegistry,
        capacity_bytes: int,
        on_model_thread: Callable[..., Awaitable[Any]],
        others_run: Callable[[str], bool],
    ) -> None:
        """`others_run` says whether the current step has a request of any tenant but the given one."""
        self._others_run, self._rest_until_s = others_run, 0.0
        self._vision, self._cache, self._on_model_thread = vision, cache, on_model_thread
        self._tenants = tenants
        self._outlines = TenantStore[Outline](tenants, _OUTLINES_BYTES)
        self._pixels = TenantStore[dict[str, Any]](tenants, _PIXELS_BYTES)
        self._features = TenantStore[Features](tenants, capacity_bytes)
        self._preprocessing, self._encoding = FairThreads(tenants, 1), Turns(tenants, 1)
        self._stats = dict.fromkeys(("preprocessed", "encoded", "memory_hits", "storage_hits"), 0)
        self._stats["capacity_bytes"] = capacity_bytes

    def flush(self) -> None:
        """Empty its memory. Reads from storage that are under way add nothing, so new weights get none."""
        self._outlines.empty()
        self._features.empty()

    def stats(self) -> dict[str, int]:
        return self._stats | {"used_bytes": self._features.used_bytes}

    async def outline(self, call: OutlineImage) -> Outline:
        key = call.namespace, call.content
        if outline := self._outlines.get(*key):
            return outline
        if stored := await self._read(key, call.data, call.arrived_s):
            return stored[0]

        def make() -> Outline:
            return self._outlines.get(*key) or self._preprocess(key, call.data, call.arrived_s)[0]

        return await self._preprocessing.run(call.namespace.tenant, make)

    async def embeds(self, generate: Generate, computed: int) -> ImageEmbeds:
        """Return the embeddings of a request's images that end after its first `computed` tokens."""
        features = {
            index: await self._features_of(generate, image)
            for index, image in enumerate(generate.images)
            if image.end > computed
        }
        embeds: ImageEmbeds = await self._on_model_thread(
            self._vision.embeds, generate.tokens, generate.images, features
        )
        return embeds

    async def _features_of(self, generate: Generate, image: PromptImage) -> Features:
        namespace, arrived_s = generate.namespace, generate.arrived_s
        key = namespace, image.content
        features = self._features.get(*key)
        if generate.options.warming:  # The encoder would hold up a request for longer than a short step.
            if not features:
                raise ValueError("it is not in memory")
            return features
        if not (features or self._pixels.get(*key)) and (
            stored := await self._read(key, image.data, arrived_s)
        ):
            return stored[1]
        async with nullcontext() if features else self._encoding.turn(namespace.tenant):
            if features := features or self._features.get(*key):
                self._stats["memory_hits"] += 1
                return features
            if not (pixels := self._pixels.get(*key)):
                preprocess = self._preprocess, key, image.data, arrived_s
                _, pixels = await self._preprocessing.run(namespace.tenant, *preprocess)
            encoded = await self._encode(namespace, pixels, image.outline.tokens)
            self._pixels.remove(*key)
            self._features.put(*key, encoded, encoded.rows.nbytes, arrived_s)
            if generate.options.store and encoded.rows.nbytes < MAX_BLOB_BYTES - _size_of(image.outline):
                self._write(key, image, encoded, arrived_s)
            return encoded

    async def _encode(self, namespace: Namespace, pixels: dict[str, Any], tokens: int) -> Features:
        """The encoder holds up steps. So after each image, other tenants' steps get as long as it took."""
        while time.monotonic() < self._rest_until_s and self._others_run(namespace.tenant):
            await asyncio.sleep(_POLL_S)
        began_s = time.monotonic()
        features: Features = await self._on_model_thread(
            self._vision.encode, pixels, tokens, namespace.adapter
        )
        self._rest_until_s = 2 * time.monotonic() - began_s
        self._stats["encoded"] += 1
        return features

    def _preprocess(self, key: _Key, data: bytes, arrived_s: float) -> tuple[Outline, dict[str, Any]]:
        outline, pixels = self._vision.preprocess(data, key[1])
        self._stats["preprocessed"] += 1
        self._outlines.put(*key, outline, _size_of(outline), arrived_s)
        self._pixels.put(
            *key, pixels, sum(getattr(value, "nbytes", 0) for value in pixels.values()), arrived_s
        )
        return outline, pixels

    async def _read(self, key: _Key, data: bytes, arrived_s: float) -> tuple[Outline, Features] | None:
        blob = None
        with suppress(CacheError, TimeoutError):
            blob = await self._cache.submit(GetBlob(namespace=key[0], name=self._name(key, data)))
        if blob is None:
            return None
        fields, is_stacked, packed = msgpack.unpackb(blob)
        tensors = safetensors.torch.load(packed)
        outline, features = Outline(*fields), Features(tensors["rows"], is_stacked)
        if not features.is_finite:  # An earlier release may have stored such.
            return None
        self._stats["storage_hits"] += 1
        # A read must not renew the tenant's `ttl_s`, so a blob that does not say its age counts as old.
        age_s = max(0.0, time.time() - float(tensors.get("unix_s", 0)))
        self._outlines.put(*key, outline, _size_of(outline), arrived_s, age_s)
        self._features.put(*key, features, features.rows.nbytes, arrived_s, age_s)
        return outline, features

    def _write(self, key: _Key, image: PromptImage, features: Features, arrived_s: float) -> None:
        """Send a blob to storage. Nobody waits for the answer, but the cache's drains and clears do."""
        tensors = {"rows": features.rows}
        if self._tenants.limits_of(key[0].tenant).ttl_s:
            tensors["unix_s"] = torch.tensor(time.time(), dtype=torch.float64)
        data = msgpack.packb([astuple(image.outline), features.is_stacked, safetensors.torch.save(tensors)])
        with suppress(CacheError):
            self._cache.submit(
                PutBlob(namespace=key[0], name=self._name(key, image.data), data=data, arrived_s=arrived_s)
            )

    def _name(self, key: _Key, data: bytes) -> bytes:
        return digest(b"image", self._vision.identity, key[1], *[ON_WHITE] * may_be_transparent(data))


def _size_of(outline: Outline) -> int:
    return 1024 + len(outline.text)
