"""A local store in front of a shared one."""

import shutil
import threading

import pytest

from kvtier.backends.file.store import FileStore
from kvtier.runtime import Cache, CacheError
from kvtier.runtime.operations import ClearStorage, Drain
from kvtier.runtime.store import lanes, stack
from support.cluster import eventually, prompt
from support.engine import SPEC, assert_idle, config, forget, forward, with_options
from support.faulty_store import Faults

A = prompt(33)
CALLS = ("exists", "get", "put")


@pytest.fixture
def faults(tmp_path):
    return Faults(tmp_path)


@pytest.fixture
def machine(tmp_path, faults):
    """Makes caches on one shared store, each with the local store of that name."""
    caches = []

    def make(name="local", **local):
        settings = Faults(tmp_path, local={"path": str(tmp_path / name), "capacity": "8MiB"} | local).settings
        caches.append(Cache(SPEC, config(tmp_path, **settings), model_id="m"))
        return caches[-1]

    yield make
    faults.set()
    for cache in caches:
        with cache:
            assert_idle(cache)


def serve(cache, tokens):
    """Its tokens from the local store and from the shared one."""
    with cache.open(tokens) as lease:
        lease.admit(len(tokens))
        lease.wait()
        forward(cache, tokens, lease.cached_tokens, lease.pages)
        lease.commit(tokens)
        assert lease.cached_tokens == lease.cached_tokens_by_tier["storage"]
        return lease.local_tokens, lease.cached_tokens - lease.local_tokens


def stored(cache, tokens=A):
    serve(cache, tokens)
    forget(cache)
    return cache


def test_writes_go_to_both_and_a_shared_hit_is_kept(machine, faults):
    first, second = stored(machine()), machine("second")
    assert serve(second, prompt(41)) == (0, 32)
    forget(second)
    assert first.lookup(prompt(41)) == {
        "device": 0,
        "host": 0,
        "storage": 40,
        "local": 32,
        "miss_reason": None,
    }
    assert serve(first, prompt(41)) == (32, 8)
    forget(first)
    faults.set({"call": "get", "action": "fail"})
    assert serve(first, prompt(41)) == serve(second, prompt(41)) == (40, 0)
    stats = assert_idle(first)
    assert stats["requests"]["local_hit_tokens"] == 72 and stats["storage"]["errors"] == 0
    assert stats["storage"]["local"]["used_bytes"] == stats["storage"]["used_bytes"] > 0


def test_a_whole_local_hit_waits_for_no_call_to_the_shared_store(machine, faults, monkeypatch):
    monkeypatch.setattr(stack, "_SHARED_ANSWER_S", 3600)
    cache = stored(machine())
    faults.set(*({"call": call, "action": "hold"} for call in CALLS))
    assert serve(cache, A) == (32, 0)
    assert cache.stats()["storage"]["errors"] == 0


@pytest.mark.parametrize("action", ["fail", "hold"])
def test_a_sick_shared_store_leaves_the_disk_working(machine, faults, monkeypatch, action):
    monkeypatch.setattr(lanes, "HUNG_S", 0.5)
    monkeypatch.setattr(stack, "_SHARED_ANSWER_S", 0.05)
    cache = stored(machine())
    faults.set(*({"call": call, "action": action} for call in CALLS))
    assert serve(cache, prompt(41)) == (32, 0)
    for seed in (1, 2):
        assert serve(cache, prompt(17, seed)) == (0, 0)
    assert cache.drain() == 8 + 2 * 16  # which the shared store lacks
    cache.flush()
    assert [serve(cache, tokens) for tokens in (prompt(41), prompt(17, 2))] == [(40, 0), (16, 0)]
    storage = cache.stats()["storage"]
    assert storage["local"]["healthy"] and not storage["healthy"]


def test_a_lost_disk_leaves_the_shared_store_working_and_is_filled_again(machine, tmp_path):
    cache = stored(machine())
    shutil.rmtree(tmp_path / "local")
    for seed in range(1, 5):
        assert serve(stored(cache, prompt(17, seed)), prompt(17, seed)) == (0, 16)
    storage = cache.stats()["storage"]
    assert storage["healthy"] and not storage["local"]["healthy"]
    (tmp_path / "local").mkdir()
    eventually(lambda: forget(cache) or serve(cache, A) == (32, 0))


def test_a_hung_disk_leaves_the_shared_store_working(machine, monkeypatch):
    monkeypatch.setattr(lanes, "HUNG_S", 0.5)
    cache, thaw, real = stored(machine()), threading.Event(), FileStore._run

    def run(self, *arguments):
        assert type(self) is not FileStore or thaw.wait(60)
        return real(self, *arguments)

    monkeypatch.setattr(FileStore, "_run", run)
    try:
        assert serve(cache, prompt(41)) == (0, 32)
        forget(cache)
        assert serve(cache, prompt(41)) == (0, 40)
        assert not cache.stats()["storage"]["local"]["healthy"]
    finally:
        thaw.set()


def test_a_drain_waits_for_the_shared_store(machine, faults):
    cache = machine()
    serve(cache, prompt(1))
    faults.set({"call": "put", "action": "hold"})
    serve(cache, A)
    eventually(lambda: faults.is_holding() and cache.stats()["storage"]["local"]["used_bytes"])
    with pytest.raises(TimeoutError):
        cache.submit(Drain(timeout_s=0.1)).wait(30)
    faults.set()
    assert cache.drain() == 0 and serve(machine("second"), A) == (0, 32)


def test_a_damaged_local_record_comes_from_the_shared_store_and_is_mended(machine, tmp_path):
    cache = stored(machine())
    for file in (tmp_path / "local").rglob("*.slots"):
        file.write_bytes(file.read_bytes().replace(b"KVTR", b"kvtr"))
    assert serve(cache, A) == (0, 32)
    assert eventually(lambda: forget(cache) or serve(cache, A) == (32, 0))
    assert cache.stats()["storage"]["corrupt"] > 0


def test_a_damaged_shared_record_is_not_kept(machine, faults):
    stored(machine())
    second = machine("second")
    faults.set({"call": "get", "page": 2, "action": "flip"})
    with second.open(A) as lease:
        lease.admit(33)
        lease.wait()
    forget(second)
    faults.set({"call": "get", "action": "fail"})
    assert serve(second, A) == (8, 0) and second.stats()["storage"]["corrupt"] == 1


def test_a_local_hit_stores_again_what_the_shared_store_has_lost(machine, faults):
    cache = stored(machine())
    faults.lose(3)
    assert serve(cache, A) == (32, 0) and cache.drain() == 0
    assert serve(machine("second"), A) == (0, 32)


def test_a_small_disk_evicts_and_the_shared_store_does_not(machine):
    cache = machine(capacity="30kB")
    for seed in range(4):
        stored(cache, prompt(33, seed))
    assert serve(cache, prompt(33, 3)) == (32, 0) and serve(cache, A) == (0, 32)
    storage = cache.stats()["storage"]
    assert storage["local"]["evictions"] >= 32 and storage["evictions"] == storage["skipped_tokens"] == 0


def test_a_clear_empties_both(machine):
    cache = stored(machine())
    cache.clear_storage()
    assert serve(cache, A) == (0, 0)


@pytest.mark.parametrize(
    ("local", "cause"),
    [
        ({"path": "store/../store", "capacity": "1MiB"}, "path is that of the store behind it"),
        ({"path": "local", "capacity": "lots"}, "capacity"),
        ({"path": "local", "capacity": 10}, "capacity"),
        ({"path": "local", "codec": "int8"}, "only path and capacity"),
        ("/nvme", "dictionary"),
    ],
)
def test_a_bad_option_is_named(tmp_path, monkeypatch, local, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((CacheError, ValueError), match=f"(?s)local.*{cause}"):
        Cache(SPEC, with_options(tmp_path, {"local": local}), model_id="m")


def test_a_read_in_flight_brings_nothing_back_after_a_clear(machine, faults):
    stored(machine())
    second = machine("second")
    faults.set({"call": "get", "action": "hold"})
    with second.open(A) as lease:
        lease.admit(len(A))
        eventually(faults.is_holding)
        clearing = second.submit(ClearStorage())
        with pytest.raises(TimeoutError):
            clearing.wait(0.2)
        faults.set()
        clearing.wait(30)
    second.flush()
    assert serve(second, A) == (0, 0)


@pytest.mark.parametrize("local", [{"capacity": 500}, {"path": "/dev/null/kv"}])
def test_a_refused_local_store_leaves_the_shared_one_as_it_was(tmp_path, local):
    with Cache(SPEC, config(tmp_path), model_id="m") as cache:
        before = cache.stats()["storage"]["capacity_bytes"]
    options = {"capacity": "20kB", "local": {"path": tmp_path / "local"} | local}
    with pytest.raises(CacheError, match="option 'local'"):
        Cache(SPEC, with_options(tmp_path, options), model_id="m")
    with Cache(SPEC, with_options(tmp_path, {"capacity": None}), model_id="m") as cache:
        assert cache.stats()["storage"]["capacity_bytes"] == before
