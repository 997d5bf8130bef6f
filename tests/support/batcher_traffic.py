"""Endless random traffic for the batcher, on a real cache and a fake clock.

It stands in for the scheduler's loop, the model, the image encoder and the grammar engine. The model writes
a hash of each token's prefix as its KV, and checks all that it reads. Each client sends its next request as
soon as the last has ended, so the batcher never gets a quiet moment in which to catch up.
"""

import random
from array import array
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate

import torch

from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.model.batch import Outcome, Outline, PromptImage, Sampling
from kvtier.actors.scheduler.batching import Batcher
from kvtier.actors.scheduler.leases import Leases
from kvtier.actors.scheduler.request import Request
from kvtier.actors.scheduler.tenant_order import TenantOrder
from kvtier.actors.wire.messages import Finish, Generate
from kvtier.runtime import Cache, KVSpec
from kvtier.runtime.config import TenantLimits
from kvtier.runtime.keys import Namespace, digest
from kvtier.runtime.operations import LeaseOptions
from kvtier.runtime.spec import StateSpec
from support.cluster import prompt
from support.engine import PAGE, SPEC, assert_idle, config

STEP_S = 0.25
LONGEST_WAIT_S = 400
"""A request that has not ended after this long has starved."""
FEATURES = ("adapters", "images", "grammars", "checkpoints", "tenants", "small pool")
_CHUNK_TOKENS, _MOST_RUNNING = 12, 8
_HYBRID = KVSpec.hybrid([SPEC], [StateSpec("state", (2, 4), "float32")])


@dataclass
class Client:
    """The kind of request that it sends again and again."""

    tenant: str | None
    """With None, each request comes from a new tenant."""
    adapter: str
    is_large: bool
    has_image: bool
    has_grammar: bool
    request: Request | None = None


class Guide:
    """A grammar that takes some steps to compile, and whose masks are sometimes slow."""

    finish = allowed = None

    def __init__(self, traffic):
        self._traffic, self._ready_s = traffic, traffic.later(12)
        self.is_compiling = True

    @property
    def is_ready(self):
        return self._traffic.now_s >= self._ready_s

    def advance(self, token):
        self._ready_s = self._traffic.later(3)


class Traffic:
    def __init__(self, cache, seed, features):
        self.cache, self.features, self.draw, self.now_s = cache, features, random.Random(seed), 0.0
        self.most_adapters = self.draw.choice([1, 2])
        self.batcher = Batcher(PAGE, _CHUNK_TOKENS, _MOST_RUNNING, seed % 2, True, self.most_adapters)
        self.leases, self.turns = Leases(cache, self.batcher), TenantOrder(tenants := TenantRegistry())
        tenants.configure({"a": TenantLimits(memory_share=2)})
        self._busy_tenants = self.draw.choice([["a"], ["a", "b", "c"], [None]])
        self.clients = [self._client(is_rare=index >= 9) for index in range(11)]
        self.seen = Counter()
        self._kv = cache.layers[0][0].view(torch.int32).numpy()[:, 0, :, 0]  # by page and token
        self._hashes, self._slots, self._encoded_s = {}, {}, {}
        self._is_paused = False

    def _client(self, is_rare):
        """Most clients keep the step's adapters busy with small requests. Rare ones need others."""
        draw, features = self.draw, self.features
        adapter = draw.choice(["rare", "rarer"]) if is_rare else str(draw.randrange(self.most_adapters))
        return Client(
            (draw.choice("ab") if is_rare else draw.choice(self._busy_tenants))
            if "tenants" in features
            else "",
            adapter if "adapters" in features and (is_rare or draw.random() < 0.95) else "",
            is_large=is_rare and draw.random() < 0.7,
            has_image="images" in features and (is_rare or draw.random() < 0.2),
            has_grammar="grammars" in features and draw.random() < 0.4,
        )

    def later(self, most_steps):
        return self.now_s + STEP_S * self.draw.randint(0, most_steps)

    def run(self, steps):
        """Sends for so many steps, and then lets the last requests end."""
        for _ in range(steps):
            for client in self.clients:
                client.request = client.request or self._send(client)
            self._step()
        while any(client.request for client in self.clients):
            self._step()
        self._exchange()
        counts = self.batcher.counts()
        assert counts["running"] == counts["queued"] == 0
        assert_idle(self.cache)

    def _send(self, client):
        draw, self.seen["sent"] = self.draw, self.seen["sent"] + 1
        own = draw.randint(70, 150) if client.is_large else draw.randrange(10)
        tokens = prompt(draw.randint(1, 30), draw.randrange(3)) + prompt(own, f"own {self.seen['sent']}")
        pictures = []
        if client.has_image and len(tokens) > 3:
            start = draw.randrange(min(len(tokens) - 3, 20))
            end, content = (
                min(start + draw.choice([2, 15]), len(tokens) - 1),
                digest(b"%d" % draw.randrange(2)),
            )
            outline = Outline(content, "", end - start, {}, is_whole=draw.random() < 0.5)
            pictures.append(PromptImage(start, end, b"", content, outline))
        tenant = f"new{self.seen['sent']}" if client.tenant is None else client.tenant
        generate = Generate(
            *(0, "", array("i", tokens).tobytes(), self._output_tokens(client)),
            *(Sampling(), self.now_s),
            namespace=Namespace(adapter=client.adapter, tenant=tenant),
            options=LeaseOptions(checkpoints=(draw.randrange(len(tokens)),)),
            images=pictures,
        )
        request = Request(b"", generate, Guide(self) if client.has_grammar else None)
        if "tenants" in self.features:
            self.turns.arrived(request)
        self.batcher.arrived(request)
        return request

    def _output_tokens(self, client):
        return self.draw.choice([0, 1, 30] if client.is_large else [0, 1, *range(34, 70, 4)])

    def _exchange(self):
        self.leases.carry_out()
        if self.leases.answers.ready:
            self.leases.hear(self.leases.answers.wait(), self.now_s)

    def _step(self):
        batcher, draw = self.batcher, self.draw
        self.now_s += STEP_S
        if self._is_paused and batcher.is_quiet:
            batcher.resume()
            self._is_paused = False
        elif draw.random() < 0.001:
            batcher.pause()
            self._is_paused = True
        if batcher.is_blocked:
            batcher.try_again()
        self._exchange()
        self._compile_grammars()
        batcher.admit(self.now_s)
        self._exchange()
        self._encode_images()
        batch = batcher.plan()
        self._exchange()
        self.turns.served(request for request, _ in batch)
        if draw.random() < 0.03 and (request := draw.choice(self.clients[:-2]).request):
            batcher.end(request, Finish("abort"))
        assert len(batch) <= _MOST_RUNNING
        assert len({chunk.adapter for _, chunk in batch} - {""}) <= self.most_adapters, "too many adapters"
        batcher.stepped(batch, [self._forward(request, chunk) for request, chunk in batch])
        self._collect()

    def _compile_grammars(self):
        for request in filter(None, (client.request for client in self.clients)):
            if (guide := request.guide) and guide.is_compiling:
                assert not request.reserved, "a request took a place before its grammar was compiled"
                if guide.is_ready:
                    guide.is_compiling = False
                    self.batcher.mask_ready(request)

    def _encode_images(self):
        for request in self.batcher.take_needing_embeds():
            self._encoded_s[request] = self.later(8) + STEP_S * request.prompt_tokens / 2
        for request, ready_s in list(self._encoded_s.items()):
            if self.now_s >= ready_s:
                request.image_embeds = True
                del self._encoded_s[request]

    def _collect(self):
        for request in self.batcher.take_updated():
            assert request.finish.type in ("length", "abort"), request.finish
            self.turns.ended(request)
            self._hashes.pop(request, None)
            self.seen["hits"] += bool(request.reuse and request.reuse.tokens)
        for client in self.clients:
            if request := client.request:
                waited_s = self.now_s - request.generate.arrived_s
                assert waited_s < LONGEST_WAIT_S, f"a request starved: {client}"
                client.request = None if request.finish else request

    def _true_kv(self, request):
        """For each position, a hash of all that its KV depends on. Every drawn token is 7."""
        if request not in self._hashes:
            generate = request.generate
            inputs = [*request.tokens[: request.prompt_tokens], *[7] * generate.max_new_tokens]
            for picture in generate.images:
                inputs[picture.start] = inputs[picture.start], picture.span
            hashes = accumulate(inputs, lambda *pair: hash(pair) % 2**31, initial=generate.namespace)
            self._hashes[request] = list(hashes)[1:]
        return self._hashes[request]

    def _forward(self, request, chunk):
        truth, kv, start, end = self._true_kv(request), self._kv, chunk.start, chunk.start + len(chunk.tokens)
        assert list(chunk.tokens) == request.tokens[start:end].tolist() != []
        assert not request.guide or request.guide.is_ready, "a chunk ran before its mask was ready"
        for picture in request.generate.images:
            assert chunk.image_embeds, "a chunk ran before its images were encoded"
            assert not (start < picture.start < end or start < picture.end < end)
            assert not (picture.outline.is_whole and picture.start < start < picture.end)
        if chunk.copy_from is not None:
            kv[chunk.pages[start // PAGE]] = kv[chunk.copy_from]
        assert kv[list(chunk.pages)].ravel()[:start].tolist() == truth[:start], "a wrong page was served"
        for position in range(start, end):
            kv[chunk.pages[position // PAGE], position % PAGE] = truth[position]
        if state := chunk.state:
            assert state.slot < _MOST_RUNNING
            if len(state.resume_from):
                self._slots[state.slot] = kv[state.resume_from[0], 0]
                self.seen["resumed"] += 1
            assert not start or self._slots[state.slot] == truth[start - 1], "a wrong state was served"
            self._slots[state.slot] = truth[end - 1]
            if len(state.keep_in):
                kv[state.keep_in[0], 0] = truth[end - 1]
        return Outcome(7 if chunk.sample else None)


def run_traffic(folder, seed, features, steps=3000):
    """In the small pool, requests wait and are retracted. In the large one, the batch never empties."""
    pool_tokens = 224 if "small pool" in features else 1024
    settings = config(folder, max_total_tokens=pool_tokens, hicache_ratio=0, hicache_storage_backend="none")
    with Cache(_HYBRID if "checkpoints" in features else SPEC, settings, model_id="m") as cache:
        (traffic := Traffic(cache, seed, features)).run(steps)
    return traffic
