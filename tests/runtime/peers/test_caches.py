"""Embedded caches that read each other's memory. Every reused byte is checked."""

import contextlib
import os
import signal
import socket
import time

import psutil
import pytest
import torch

from kvtier.runtime import Cache, CacheConfig, CacheError, KVSpec
from kvtier.runtime.peers import link, roster
from kvtier.runtime.spec import StateSpec
from support import states
from support.cluster import eventually
from support.engine import PAGE, SPEC, assert_idle, config, forward, processes, serve, with_options
from support.peering import endpoints, key_file, lend, wait_reachable
from support.ranks import Ranks

TOKENS = list(range(41))
WIDE = KVSpec.mha(4, 4, 4, "float32")


class Fleet(contextlib.ExitStack):
    """Makes caches with the same key. Each has no store, unless it is given `options` for one of its own."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.endpoints, self._count = folder, endpoints(3), 0

    def config(self, serves=None, asks=(), options=None, **settings):
        self._count += 1
        settings = {
            "peer_key_file": key_file(self.folder),
            "peer_endpoint": None if serves is None else self.endpoints[serves],
            "peers": [self.endpoints[each] for each in asks],
            "hicache_storage_backend": "none" if options is None else "file",
        } | settings
        return with_options(self.folder / str(self._count), options or {}, **settings)

    def lender(self, number=0, spec=SPEC, **settings):
        return self.enter_context(Cache(spec, self.config(number, **settings), model_id="m"))

    def reader(self, asks=(0,), spec=SPEC, reachable=None, model_id="m", **settings):
        cache = self.enter_context(Cache(spec, self.config(None, asks, **settings), model_id=model_id))
        wait_reachable(cache.stats, len(asks) if reachable is None else reachable)
        return cache


@pytest.fixture
def fleet(tmp_path):
    with Fleet(tmp_path) as fleet:
        yield fleet


@pytest.mark.parametrize(
    "settings", [{}, {"hicache_write_policy": "write_back"}, {"hicache_ratio": 0}], ids=str
)
def test_pages_come_from_a_peers_host_or_device(fleet, settings):
    lender, reader = fleet.lender(**settings), fleet.reader()
    serve(lender, TOKENS)
    assert reader.lookup(TOKENS)["peer"] == 40
    assert serve(reader, TOKENS) == (0, 0, 40)
    assert serve(reader, [*TOKENS[:20], 99]) == (20, 0, 0)
    size = 40 * SPEC.token_bytes
    assert (
        assert_idle(lender)["peers"]["served_bytes"] == size == assert_idle(reader)["peers"]["pulled_bytes"]
    )
    assert reader.stats()["requests"]["peer_hit_tokens"] == 40


def test_the_longest_prefix_wins_and_the_store_supplies_the_rest(fleet):
    short, long = fleet.lender(0), fleet.lender(1)
    reader = fleet.reader((0, 1, 2), reachable=2, options={})
    serve(reader, TOKENS)
    reader.drain()
    reader.flush()
    serve(short, TOKENS[:9])
    serve(long, TOKENS[:25])
    with reader.open(TOKENS) as lease:
        lease.admit(len(TOKENS))
        lease.wait()
        assert (lease.cached_tokens, lease.peer_tokens) == (40, 24)
    assert assert_idle(short)["peers"]["served_bytes"] == 0


def test_a_peers_pages_reach_the_readers_own_store(fleet):
    lender, reader = fleet.lender(), fleet.reader(options={})
    serve(lender, TOKENS)
    assert serve(reader, TOKENS) == (0, 0, 40)
    assert reader.drain() == 0
    lender.flush()
    reader.flush()
    assert serve(reader, TOKENS) == (0, 0, 40)
    assert reader.stats()["requests"]["peer_hit_tokens"] == 40


def test_private_pages_other_namespaces_models_and_tags_are_not_served(fleet):
    lender, reader = fleet.lender(), fleet.reader()
    serve(lender, TOKENS[:17])
    serve(lender, TOKENS, store=False)
    assert serve(fleet.reader(model_id="other"), TOKENS, "other") == (0, 0, 0)
    assert serve(fleet.reader(options={"extra_backend_tag": "other"}), TOKENS) == (0, 0, 0)
    assert serve(reader, TOKENS, "salted", salt="salt") == (0, 0, 0)
    assert serve(reader, TOKENS) == (0, 0, 16)


def test_only_a_reader_with_a_codec_gets_pages_from_a_peer_with_one(fleet):
    serve(fleet.lender(options={"codec": "int8"}), TOKENS)
    assert fleet.reader().lookup(TOKENS)["storage"] == 0
    assert fleet.reader(options={"codec": "int8"}).lookup(TOKENS)["peer"] == 40


def test_a_clear_on_either_side_keeps_a_tenants_pages_from_coming_back(fleet):
    lender, reader = fleet.lender(), fleet.reader()
    for cache in (lender, reader):
        serve(lender, TOKENS, tenant="alice")
        assert reader.lookup(TOKENS, tenant="alice")["peer"] == 40
        cache.clear_tenant("alice")
        assert reader.lookup(TOKENS, tenant="alice")["peer"] == 0


def test_a_prefix_from_between_two_clears_does_not_block_what_follows_it(fleet):
    lender, reader = fleet.lender(), fleet.reader()
    lender.clear_tenant("alice")
    serve(lender, TOKENS[:9], tenant="alice")
    time.sleep(0.05)
    reader.clear_tenant("alice")
    assert reader.lookup(TOKENS, tenant="alice")["peer"] == 0
    eventually(
        lambda: serve(lender, TOKENS, tenant="alice") and reader.lookup(TOKENS, tenant="alice")["peer"] == 40
    )


def test_prompts_with_a_common_start_are_each_read_from_their_own_peer(fleet):
    prompts = [[*TOKENS[:8], *[100 + number] * 17] for number in range(2)]
    for number, tokens in enumerate(prompts):
        serve(fleet.lender(number), tokens)
    reader = fleet.reader((0, 1))
    for _ in range(10):
        with reader.batch():
            leases = [reader.open(tokens) for tokens in prompts]
        for lease in leases:
            with lease:
                lease.admit(25)
                lease.wait()
                assert lease.cached_tokens == 24
        assert_idle(reader)
        reader.flush()


def test_a_pages_age_travels_with_it(fleet):
    lender, reader = fleet.lender(), fleet.reader()
    serve(lender, TOKENS, tenant="alice")
    time.sleep(1)
    assert serve(reader, TOKENS, tenant="alice") == (0, 0, 40)
    reader.set_tenants({"alice": {"ttl_s": 1}})
    assert serve(reader, TOKENS, tenant="alice") == (0, 0, 0)


def test_a_peer_with_another_key_gets_nothing_and_is_told(fleet, caplog):
    serve(lender := fleet.lender(), TOKENS)
    reader = fleet.reader(reachable=0, peer_key_file=key_file(fleet.folder, "8"))
    eventually(lambda: "has another key" in caplog.text)
    assert serve(reader, TOKENS) == (0, 0, 0)
    assert lender.stats()["peers"]["served_bytes"] == 0


def test_a_name_stands_for_its_addresses_as_they_change(fleet, monkeypatch):
    addresses, port = ["127.0.0.1"], fleet.endpoints[0].rpartition(":")[2]

    async def resolve(host):
        assert host == "pods.test"
        return list(addresses)

    monkeypatch.setattr(roster, "resolve", resolve)
    monkeypatch.setattr(roster, "RESOLVE_S", 0.02)
    fleet.lender()
    serve(fleet.lender(peer_endpoint=f"tcp://127.0.0.2:{port}"), TOKENS)
    reader = fleet.reader(peers=[f"tcp://pods.test:{port}"])
    assert reader.lookup(TOKENS)["peer"] == 0
    addresses.append("127.0.0.2")
    wait_reachable(reader.stats, 2)
    assert reader.lookup(TOKENS)["peer"] == 40
    addresses.pop()
    wait_reachable(reader.stats, 1)
    assert serve(reader, TOKENS) == (0, 0, 0)


def test_a_frozen_or_dead_peer_costs_a_recompute_and_is_used_again_when_it_returns(fleet, monkeypatch):
    monkeypatch.setattr(link, "SILENT_S", 0.5)
    reader = fleet.reader(reachable=0)
    for number in (signal.SIGSTOP, signal.SIGKILL):
        ours, theirs = processes.Pipe()
        (process := processes.Process(target=lend, args=(fleet.config(0), TOKENS, theirs))).start()
        try:
            ours.recv()
            wait_reachable(reader.stats)
            os.kill(process.pid, number)
            if number == signal.SIGSTOP:
                eventually(lambda pid=process.pid: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
            else:
                process.join()
            assert serve(reader, TOKENS) == (0, 0, 0)
            wait_reachable(reader.stats, 0)
            assert_idle(reader)
            reader.flush()
            if number == signal.SIGSTOP:
                os.kill(process.pid, signal.SIGCONT)
                eventually(lambda: reader.lookup(TOKENS)["peer"] == 40)
        finally:
            process.kill()
            process.join()


@pytest.mark.parametrize(
    ("spec", "tp_size", "pp_size"),
    [
        (WIDE, 2, 1),
        pytest.param(WIDE, 2, 2, marks=pytest.mark.slow),
        pytest.param(KVSpec.mla(2, 8, "float32"), 2, 1, marks=pytest.mark.slow),
    ],
)
def test_the_two_sides_may_be_split_differently(fleet, spec, tp_size, pp_size):
    whole, other = fleet.lender(0, spec, asks=[1]), [7, *TOKENS]
    with Ranks(fleet.folder, spec, fleet.config(1, [0]), tp_size, pp_size) as ranks:
        wait_reachable(whole.stats)
        wait_reachable(ranks.cache.stats)
        serve(whole, TOKENS)
        ranks.serve(other)
        assert ranks.serve(TOKENS) == serve(whole, other) == (0, 0, 40)
        assert_idle(ranks.cache)
    assert_idle(whole)


@pytest.mark.parametrize("paged", [[SPEC], []], ids=["paged", "unpaged"])
def test_a_hybrids_checkpoints_travel(fleet, paged):
    spec = KVSpec.hybrid(paged, [StateSpec("state", (4, 48), "float32")])
    settings = {"spec": spec, "max_total_tokens": 8192}
    lender, reader = fleet.lender(**settings), fleet.reader(**settings)
    states.serve(lender, TOKENS)
    assert states.serve(reader, TOKENS) == (0, 0, 40)
    assert_idle(lender)
    assert assert_idle(reader)["requests"]["peer_hit_tokens"] == 40


@pytest.mark.slow
def test_a_hybrids_ranks_get_their_own_states_from_a_cache_that_has_them_side_by_side(fleet):
    spec = KVSpec.hybrid([SPEC], [StateSpec("state", (4, 48), "float32")])
    whole = KVSpec.join([spec.shard(rank, 2) for rank in range(2)])
    between = fleet.lender(0, whole, asks=[1], max_total_tokens=1024)
    with Ranks(fleet.folder, spec, fleet.config(1, [0], max_total_tokens=1024), 2) as ranks:
        wait_reachable(between.stats)
        wait_reachable(ranks.cache.stats)
        states.serve(ranks.cache, TOKENS, ranks.everywhere)
        assert between.prefetch(TOKENS).wait()["peer"] == 40
        ranks.cache.flush()
        assert states.serve(ranks.cache, TOKENS, ranks.everywhere) == (0, 0, 40)
        assert_idle(ranks.cache)


def test_engines_with_their_own_pages_are_peers(fleet):
    def engine(settings):
        tensors = [[torch.zeros(16, 2, PAGE, 4) for _ in "kv"] for _ in range(SPEC.layers)]
        return fleet.enter_context(Cache(SPEC, settings, model_id="m", tensors=tensors, device_tier=False))

    lender, reader, pages = engine(fleet.config(0)), engine(fleet.config(None, [0])), list(range(11))
    wait_reachable(reader.stats)
    for cache, cached in ((lender, 0), (reader, 40)):
        with cache.open(TOKENS) as lease:
            lease.admit()
            lease.wait()
            assert lease.load_into(pages[: cached // PAGE]).wait() == lease.cached_tokens == cached
            forward(cache, TOKENS, cached, pages)
            lease.save_from(pages).wait()
        assert_idle(cache)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"peers": ["tcp://a:1"]}, "need a --peer-key-file"),
        ({"peer_endpoint": "127.0.0.1:1"}, "expected tcp://HOST:PORT"),
        ({"peers": "tcp://a:1, tcp://a:65536"}, "expected tcp://HOST:PORT"),
        ({"peers": ["tcp://*:1"]}, "each with a host"),
        ({"peers": ["tcp://a:1"] * 257}, "at most 256"),
        ({"peers": ["tcp://a:1"], "peer_key_file": "key", "controller": "ipc://a"}, "kvtier controller"),
    ],
)
def test_bad_settings_are_named(settings, complaint):
    with pytest.raises(ValueError, match=complaint):
        CacheConfig(**settings)


def test_a_bad_key_file_or_a_port_in_use_ends_the_start(tmp_path):
    (tmp_path / "short").write_text("77")
    with pytest.raises(CacheError, match="peer_key_file: the file must hold 64 hex digits"):
        Cache(SPEC, config(tmp_path, peers=endpoints(1), peer_key_file=tmp_path / "short"), model_id="m")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        endpoint = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(CacheError, match=r"cannot listen at .* in use"):
            Cache(
                SPEC, config(tmp_path, peer_endpoint=endpoint, peer_key_file=key_file(tmp_path)), model_id="m"
            )
