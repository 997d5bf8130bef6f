"""A store that is slow, hung, full or damaged costs misses, and nothing else."""

import threading
import time

import pytest

from kvtier.backends.file.store import FileStore
from kvtier.runtime import Cache, CacheError, controller
from kvtier.runtime.operations import ClearStorage
from kvtier.runtime.ranks import shard
from kvtier.runtime.store import lanes
from support.cluster import eventually, prompt
from support.engine import SPEC, assert_idle, config, forget, forward, serve, tiers_of
from support.faulty_store import Faults, FaultyStore

A, B, FLOOD = prompt(33), prompt(33, seed=1), prompt(64, seed=2)


@pytest.fixture
def faults(tmp_path):
    return Faults(tmp_path)


@pytest.fixture
def cache(tmp_path, faults):
    with Cache(SPEC, config(tmp_path, **faults.settings), model_id="m") as cache:
        yield cache
        faults.set()
        assert_idle(cache)


@pytest.fixture
def stored(cache):
    serve(cache, A)
    forget(cache)


def impatient(cache, faults, policy="timeout"):
    options = {"prefetch_timeout_base": 0.05, "prefetch_timeout_per_ki_token": 0}
    cache.set_storage(
        hicache_storage_prefetch_policy=policy,
        hicache_storage_backend_extra_config=faults.settings["hicache_storage_backend_extra_config"]
        | options,
    )


def reason(cache, tokens):
    with cache.open(tokens) as lease:
        lease.admit(len(tokens))
        lease.wait()
        return lease.miss_reason


@pytest.mark.usefixtures("stored")
def test_a_page_that_loses_a_part_between_exists_and_get(cache, faults):
    faults.set({"call": "get", "page": 2, "action": "miss"})
    assert serve(cache, A) == (0, 0, 8)


@pytest.mark.parametrize("page", range(8))
def test_a_gap_that_a_sampling_probe_passes_over_heals(cache, faults, monkeypatch, page):
    monkeypatch.setattr(FaultyStore, "asks_key_by_key", True)
    monkeypatch.setattr(FaultyStore, "batch_keys", 2 * SPEC.heads)
    cache.set_storage(hicache_storage_backend="none")
    cache.set_storage(**faults.settings)
    serve(cache, A)
    forget(cache)
    faults.lose(page)
    assert serve(cache, A) == (0, 0, 4 * page)
    forget(cache)
    assert serve(cache, A) == (0, 0, 32)


@pytest.mark.usefixtures("stored")
def test_equal_prompts_that_share_a_failed_read_are_both_right(cache, faults):
    faults.set({"call": "get", "action": "hold"}, failing := {"call": "get", "page": 0, "action": "fail"})
    with cache.open(A[:29]) as first, cache.open(A[:29]) as second:
        for lease in first, second:
            lease.admit(29)
        eventually(faults.is_holding)
        assert cache.stats()["queues"]["prefetch"] == 1
        faults.set(failing)
        for lease in first, second:
            lease.wait()
            assert (lease.cached_tokens, lease.miss_reason) == (0, "store_down")
            forward(cache, A[:29], 0, lease.pages)
            lease.commit(A[:29])
    assert serve(cache, A[:29]) == (28, 0, 0)


@pytest.mark.usefixtures("stored")
def test_a_failed_load_is_recomputed(cache, monkeypatch):
    cache.prefetch(A).wait()
    monkeypatch.setattr(cache._connection.copies.copier, "to_device", lambda *_: 1 / 0)
    assert serve(cache, A) == (0, 0, 0)


def test_a_paused_write_whose_node_is_split_and_flooded(cache, faults):
    faults.set({"call": "put", "action": "hold"})
    serve(cache, A)
    eventually(faults.is_holding)
    assert serve(cache, A[:6] + B) == (4, 0, 0)
    serve(cache, FLOOD)
    faults.set()
    forget(cache)
    assert serve(cache, A) == (0, 0, 32)


@pytest.mark.usefixtures("stored")
@pytest.mark.parametrize("ending", ["timeout", "best_effort", "detach"])
def test_a_late_read_cannot_touch_pages_that_others_use(cache, faults, ending):
    faults.set({"call": "get", "action": "hold"})
    if ending != "detach":
        impatient(cache, faults, ending)
    with cache.open(A) as lease:
        eventually(faults.is_holding)
        lease.admit(33)
        if ending == "detach":
            cache.set_storage(hicache_storage_backend="none")
        lease.wait()
        assert lease.cached_tokens == 0
        assert ending == "detach" or lease.miss_reason == "timed_out"
    others = [prompt(33, seed) for seed in range(5, 11)]
    for tokens in others:
        serve(cache, tokens)
    assert cache.stats()["host"]["held"] >= 32
    faults.set()
    assert_idle(cache)
    assert all(sum(serve(cache, tokens)) == 32 for tokens in others[:-4:-1])


@pytest.mark.parametrize("damage", ["flip", "cut"])
def test_damage_on_disk_is_a_counted_miss_then_a_repair(cache, faults, damage):
    serve(cache, A)
    forget(cache)
    file = min(path for path in (faults.folder / "store").rglob("*") if b"KVTR" in _start_of(path))
    data = bytearray(file.read_bytes())
    at = data.index(b"KVTR")
    data[at + 100] ^= 1
    file.write_bytes(data[: at + 100] if damage == "cut" else data)
    assert sum(serve(cache, A)) < 32
    assert cache.stats()["storage"]["corrupt"] >= 1
    forget(cache)
    assert serve(cache, A) == (0, 0, 32)


def _start_of(path):
    return path.read_bytes()[:8192] if path.is_file() and "sqlite" not in path.name else b""


def test_a_write_that_meets_a_full_disk_is_made_up_for(cache, faults):
    faults.set({"call": "put", "nth": 3, "action": "fail"})
    serve(cache, A)
    assert cache.drain() > 0
    assert cache.stats()["storage"]["errors"] == 1
    serve(cache, B[:17])
    assert serve(cache, A) == (32, 0, 0)
    forget(cache)
    assert serve(cache, A) == (0, 0, 32)
    assert serve(cache, B[:17]) == (0, 0, 16)


@pytest.mark.usefixtures("stored")
def test_a_store_that_is_gone_opens_the_breaker_and_is_used_again(cache, faults, caplog):
    faults.set(*({"call": call, "action": "fail"} for call in ("exists", "get", "put")))
    assert [reason(cache, A) for _ in range(20)] == ["store_down"] * 20
    storage = cache.stats()["storage"]
    assert not storage["healthy"] and 3 <= storage["errors"] < 20
    assert "is paused" in caplog.text
    faults.set()
    eventually(lambda: reason(cache, A) is None)
    assert cache.stats()["storage"]["healthy"]


@pytest.mark.usefixtures("stored")
def test_a_store_that_hangs_for_good(cache, faults, monkeypatch):
    monkeypatch.setattr(lanes, "HUNG_S", 0.2)
    threads = set(threading.enumerate())
    faults.set(*({"call": call, "action": "hold"} for call in ("exists", "get", "put")))
    # Even `wait_complete` ends: each thread costs one request a short wait, and then nobody waits.
    for seed in range(10, 40):
        assert serve(cache, prompt(33, seed)) == (0, 0, 0)
    assert reason(cache, A) == "store_down"
    assert set(threading.enumerate()) <= threads
    stats = cache.stats()
    assert not stats["storage"]["healthy"] and stats["pending_jobs"] <= 6
    with pytest.raises(TimeoutError, match="drain did not finish"):
        cache.drain(0.05)
    cache.flush()
    faults.set()
    eventually(lambda: reason(cache, A) is None)


@pytest.mark.usefixtures("stored")
def test_hundreds_of_requests_end_while_reads_are_held(cache, faults):
    faults.set({"call": "get", "action": "hold"})
    for index in range(500):
        with cache.open(A) as lease:
            if index % 2:
                lease.admit(33)
    faults.set()
    assert_idle(cache)
    assert serve(cache, A) == (0, 0, 32)


def test_no_page_comes_back_after_a_clear_with_writes_in_flight(cache, faults):
    faults.set({"call": "put", "action": "hold"})
    serve(cache, A)
    eventually(faults.is_holding)
    clearing = cache.submit(ClearStorage())
    assert serve(cache, A) == (32, 0, 0) and not clearing.ready
    faults.set()
    clearing.wait()
    forget(cache)
    assert cache.stats()["storage"]["used_bytes"] == 0
    assert serve(cache, A) == (0, 0, 0)


def test_weights_change_with_writes_in_flight(cache, faults):
    faults.set({"call": "put", "action": "hold"})
    serve(cache, A)
    eventually(faults.is_holding)
    cache.set_model_id("new")
    faults.set()
    assert_idle(cache)
    assert serve(cache, A, "new") == (0, 0, 0)


@pytest.mark.usefixtures("stored")
def test_a_failed_change_of_store_changes_nothing(cache, faults):
    before = cache.stats()["storage"]
    for options in '{"password": "hunter2', {"path": "/proc/none", "password": "hunter2"}:
        with pytest.raises(ValueError) as error:
            cache.set_storage(
                hicache_storage_backend="file",
                hicache_storage_prefetch_policy="best_effort",
                hicache_storage_backend_extra_config=options,
            )
        assert "hunter2" not in str(error.value)
    faults.set({"call": "clear", "action": "fail"})
    with pytest.raises(CacheError, match="No space left"):
        cache.clear_storage()
    assert cache.stats()["storage"] == before
    with cache.open(A) as lease:
        lease.admit(33)
        lease.wait()
        assert tiers_of(lease) == (0, 0, 32)


def test_a_hung_store_can_be_replaced(cache, faults, tmp_path):
    faults.set(*({"call": call, "action": "hold"} for call in ("put", "clear")))
    with pytest.raises(TimeoutError):
        serve(cache, FLOOD)
        cache.submit(ClearStorage(timeout_s=0.05)).wait()
    options = {"path": tmp_path / "healthy", "prefetch_threshold": 0}
    cache.set_storage(hicache_storage_backend="file", hicache_storage_backend_extra_config=options)
    cache.clear_storage()
    serve(cache, A)
    cache.drain()
    cache.flush()
    assert serve(cache, A) == (0, 0, 32)


def test_a_hung_clear_stops_writes_and_not_a_detach(cache, faults):
    faults.set({"call": "clear", "action": "hold"})
    with pytest.raises(TimeoutError):
        cache.submit(ClearStorage(timeout_s=0.05)).wait()
    eventually(faults.is_holding)
    serve(cache, A)
    assert cache.drain() == 32
    cache.set_storage(hicache_storage_backend="none")
    assert cache.stats()["storage"]["backend"] == "none"


def test_a_change_of_policy_keeps_queued_writes_and_a_prefetch_waits_under_any(cache, faults):
    faults.set({"call": "put", "action": "hold"})
    serve(cache, FLOOD)
    cache.set_storage(hicache_storage_prefetch_policy="best_effort")
    faults.set({"call": "get", "action": "jitter"})
    forget(cache)
    assert cache.prefetch(FLOOD).wait()["storage"] == 64
    assert cache.pin(FLOOD[:8], 1e12) == cache.unpin(FLOOD[:8]) == 8
    assert cache._controller._thread.is_alive()


def test_a_close_waits_for_a_slow_store_as_long_as_it_makes_progress(tmp_path, monkeypatch):
    monkeypatch.setattr(controller, "DRAIN_S", 0.5)
    put = FileStore.put
    monkeypatch.setattr(FileStore, "batch_bytes", 1)
    monkeypatch.setattr(FileStore, "put", lambda *arguments: time.sleep(0.25) or put(*arguments))
    with Cache(SPEC, config(tmp_path), model_id="m") as cache:
        serve(cache, FLOOD)
    with Cache(SPEC, config(tmp_path), model_id="m") as cache:
        assert cache.lookup([*FLOOD, 0])["storage"] == 64


def test_a_close_gives_up_on_a_store_that_makes_no_progress(tmp_path, faults, monkeypatch, caplog):
    monkeypatch.setattr(controller, "DRAIN_S", 0.05)
    monkeypatch.setattr(shard, "_CLOSE_S", 0.05)
    faults.set({"call": "put", "action": "hold"})
    with Cache(SPEC, config(tmp_path, **faults.settings), model_id="m") as cache:
        serve(cache, A)
    faults.set()
    assert "closing with writes unfinished" in caplog.text
