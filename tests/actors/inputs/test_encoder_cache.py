"""The encoder cache, before a model and a store that answer when the test lets them."""

import asyncio
import threading
import time
from types import SimpleNamespace

import pytest
import torch

from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.inputs.images import EncoderCache
from kvtier.actors.model.batch import Outline, PromptImage, Sampling
from kvtier.actors.model.transformers.vision import Features
from kvtier.actors.wire.messages import Generate, OutlineImage
from kvtier.runtime.keys import Namespace
from kvtier.runtime.operations import PutBlob
from support.tenancy import limits_of


class Rig:
    """`hooks` has what runs within "preprocess", "encode" and "read"."""

    def __init__(self, **limits):
        self.hooks, self.blobs, self.encoded, self.others_run = {}, {}, [], False
        self.tenants = TenantRegistry()
        self.tenants.configure(limits_of(**limits))
        vision = SimpleNamespace(identity=b"", preprocess=self._preprocess, encode=self._encode)
        vision.embeds = lambda *_: None
        cache = SimpleNamespace(submit=self._submit)
        self.images = EncoderCache(
            vision, cache, self.tenants, 1 << 20, asyncio.to_thread, lambda _: self.others_run
        )

    def _preprocess(self, data, content):
        self.hooks.get("preprocess", bool)()
        return Outline(content, "", 1, {}, False), {"content": content}

    def _encode(self, pixels, *_):
        self.hooks.get("encode", bool)()
        self.encoded.append((pixels["content"], time.monotonic()))
        return Features(torch.zeros(1, 1, 4), True)

    def _submit(self, call):
        if isinstance(call, PutBlob):
            self.blobs[call.namespace, call.name] = call.data
        elif (call.namespace, call.name) in self.blobs:
            self.hooks.get("read", bool)()
        (done := asyncio.Future()).set_result(self.blobs.get((call.namespace, call.name)))
        return done

    async def send(self, tenant, content=b"image"):
        namespace, now_s = Namespace(tenant=tenant), time.monotonic()
        call = OutlineImage(namespace=namespace, content=content, data=b"file", arrived_s=now_s)
        pictures = [PromptImage(0, 1, b"file", content, await self.images.outline(call))]
        await self.images.embeds(
            Generate(0, "", b"", 1, Sampling(), now_s, namespace=namespace, images=pictures), 0
        )

    @property
    def used_bytes(self):
        return sum(store.used_bytes for store in self.tenants.stores)


@pytest.mark.parametrize("stage", ["preprocess", "encode", "read"])
def test_a_clear_at_any_stage_leaves_nothing_and_the_request_ends_well(stage):
    rig = Rig()
    if stage == "read":
        asyncio.run(rig.send("alice"))
        rig.images.flush()
    rig.hooks[stage] = lambda: rig.hooks.clear() or rig.tenants.forget("alice")
    asyncio.run(rig.send("alice"))
    assert not rig.hooks and rig.used_bytes == 0


def test_a_read_from_storage_does_not_renew_the_ttl():
    rig = Rig(alice={"ttl_s": 100})
    asyncio.run(rig.send("alice"))
    rig.images.flush()
    time.sleep(0.3)
    asyncio.run(rig.send("alice"))
    assert rig.used_bytes and len(rig.encoded) == 1
    rig.tenants.configure(limits_of(alice={"ttl_s": 0.3}))
    assert rig.images._features.get(Namespace(tenant="alice"), b"image") is None


@pytest.mark.parametrize("stage", ["preprocess", "encode"])
def test_a_flood_of_images_delays_anothers_by_one(stage):
    async def run():
        flood = [asyncio.create_task(rig.send("alice", bytes([number]))) for number in range(10)]
        await asyncio.to_thread(began.wait, 30)
        await asyncio.sleep(0.1)
        bobs = asyncio.create_task(rig.send("bob", b"bob"))
        await asyncio.sleep(0.1)
        may_end.release(2)
        await asyncio.wait_for(bobs, 20)
        may_end.release(20)
        await asyncio.gather(*flood)

    rig, began, may_end = Rig(), threading.Event(), threading.Semaphore(0)
    rig.hooks[stage] = lambda: began.set() or may_end.acquire(timeout=30)
    asyncio.run(run())
    assert b"bob" in [content for content, _ in rig.encoded[:2]]


def test_other_tenants_steps_get_as_much_time_as_the_encoder():
    rig = Rig()
    rig.hooks["encode"], rig.others_run = lambda: time.sleep(0.1), True
    for content in b"first", b"second":
        asyncio.run(rig.send("alice", content))
    assert rig.encoded[1][1] - rig.encoded[0][1] >= 0.2
