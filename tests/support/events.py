"""A router's view of KV events, and a cache that publishes them."""

import contextlib
import random
import socket
import time
from unittest import mock

import msgpack
import zmq

from kvtier.runtime import Cache, CacheConfig, KVSpec
from kvtier.runtime.config import EventsConfig
from kvtier.runtime.observe.events import publishing

PAGE = 4


def free_endpoints():
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
        ports = {"endpoint": one.getsockname()[1], "replay_endpoint": two.getsockname()[1]}
    return {name: f"tcp://127.0.0.1:{port}" for name, port in ports.items()}


@contextlib.contextmanager
def published(events, **settings):
    """A small cache, and its publisher."""
    defaults = {"device": "cpu", "page_size": PAGE, "max_total_tokens": 64, "hicache_storage_backend": "none"}
    with (
        mock.patch("kvtier.runtime.observe.events._SNAPSHOT_EVERY_S", 0.01),
        publishing(EventsConfig(**events)) as publisher,
        Cache(KVSpec.mha(1, 1, 2, "float32"), CacheConfig(**defaults | settings), model_id="m") as cache,
    ):
        publisher.follow(cache._controller.listen)
        yield cache, publisher


def serve(cache, tokens, **options):
    with cache.open(tokens, **options) as lease:
        lease.admit(len(tokens))
        lease.wait()
        lease.commit(tokens)
    cache.drain()


def traffic(cache, seed, requests=60):
    """Prompts that share prefixes, and overflow both pools."""
    generator = random.Random(seed)
    for _ in range(requests):
        pages = [generator.randrange(3) for _ in range(generator.randrange(1, 9))]
        serve(cache, [token for page in pages for token in range(page, page + PAGE)] + [7])


def tree_of(cache):
    """Each cached page, as its tier and all tokens through it."""
    pages, prefixes = set(), {}
    with cache._controller.lock:
        for node in cache._controller._core.state.tiers.tree.nodes():
            prefix = prefixes[node] = prefixes.get(node.parent, ()) + tuple(memoryview(node.data).cast("i"))
            for medium, held in (("GPU", node.device), ("CPU", node.host)):
                pages |= {(medium, prefix[: (node.start + i + 1) * PAGE]) for i in range(len(held or ()))}
    return pages


class Subscriber(contextlib.ExitStack):
    """Keeps a copy of the index. `decode` turns a payload into its events, as dicts."""

    def __init__(self, events, decode=lambda payload: msgpack.unpackb(payload)[1], live=True):
        super().__init__()
        self.pages, self.last, self.heard = set(), -1, []
        self._events, self._decode, self._prefixes = events, decode, {None: ()}
        if live:
            self._live = self.connect(zmq.SUB, "endpoint")
            self._live.subscribe(events.get("topic", ""))

    def connect(self, kind, name):
        end = self.enter_context(zmq.Context.instance().socket(kind))
        end.linger, end.rcvtimeo = 0, 30_000
        end.connect(self._events[name])
        return end

    def wait_for(self, pages):
        """Listens until the copy equals `pages`."""
        while self.pages != pages or self.last < 0:
            self._apply(*self._live.recv_multipart())

    def replay(self):
        """Asks for all after the last batch heard. Returns the number of batches."""
        with self.connect(zmq.DEALER, "replay_endpoint") as dealer:
            dealer.send_multipart([b"", (self.last + 1).to_bytes(8)])
            batches = list(iter(dealer.recv_multipart, [b"", b"", b"\xff" * 8, b""]))
        for _, *frames in batches:
            assert int.from_bytes(frames[1]) == self.last + 1, "llm-d discards a replay with a gap"
            self._apply(*frames)
        return len(batches)

    def replay_until(self, pages):
        deadline = time.monotonic() + 30
        while self.pages != pages:
            assert time.monotonic() < deadline
            if not self.replay():
                time.sleep(0.02)

    def _apply(self, topic, sequence, payload):
        assert topic.decode() == self._events.get("topic", "")
        assert int.from_bytes(sequence) > self.last
        self.last = int.from_bytes(sequence)
        for event in self._decode(payload):
            self.heard.append(event)
            if event["type"] == "AllBlocksCleared":
                self.pages = set()
                continue
            if event["type"] == "BlockStored":
                prefix, size = self._prefixes.get(event["parent_block_hash"]), event["block_size"]
                for i, name in enumerate(event["block_hashes"] if prefix is not None else ()):
                    self._prefixes[name] = prefix + tuple(event["token_ids"][: (i + 1) * size])
            pages = {(event["medium"], self._prefixes.get(name)) for name in event["block_hashes"]}
            self.pages = self.pages | pages if event["type"] == "BlockStored" else self.pages - pages


def check_copies(decode):
    """One subscriber listens all along, and another only asks for replays."""
    events = free_endpoints() | {"topic": "kv"}
    with (
        published(events) as (cache, _),
        Subscriber(events, decode) as listener,
        Subscriber(events, decode, live=False) as asker,
    ):
        listener.wait_for(set())
        for seed in range(3):
            traffic(cache, seed)
            listener.wait_for(tree_of(cache))
            asker.replay_until(tree_of(cache))
            assert {medium for medium, _ in listener.pages} == {"GPU", "CPU"}
        cache.flush()
        listener.wait_for(set())
        asker.replay_until(set())
    assert {event["type"] for event in listener.heard} == {"BlockStored", "BlockRemoved", "AllBlocksCleared"}
