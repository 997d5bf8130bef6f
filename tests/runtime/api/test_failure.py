"""A fault of the cache's own ends it, and everyone hears why."""

import pytest

from kvtier.actors import connect
from kvtier.runtime import Cache, CacheError, Misuse
from kvtier.runtime.copy.copier import Copier
from kvtier.runtime.core.state import CoreState
from kvtier.runtime.ranks.shard import Shard
from kvtier.runtime.store.task import BatchResults
from support.cluster import eventually, prompt
from support.engine import SPEC, buggy_controller, config, processes, serve
from support.faulty_store import Faults

A, B = prompt(33), prompt(17, seed=1)


def plant(*_):
    raise ValueError("planted")  # no Misuse, though that is a ValueError too


@pytest.mark.parametrize(
    "owner, method",
    [(CoreState, "commit"), (CoreState, "report"), (BatchResults, "end")],
    ids=["call", "report", "lane"],
)
def test_a_bug_fails_every_wait_and_every_later_call(tmp_path, monkeypatch, caplog, owner, method):
    faults = Faults(tmp_path)
    with Cache(SPEC, config(tmp_path, **faults.settings), model_id="m") as cache:
        running = cache.open(A)
        running.admit(33)
        running.wait()
        faults.set({"call": "exists", "nth": 2, "action": "hold"})
        waiting, members = cache.open(B), cache.wait_set()
        waiting.admit(17)
        eventually(faults.is_holding)
        monkeypatch.setattr(owner, method, plant)
        running.commit(A)
        for call in waiting.wait, members.wait, cache.stats, cache.drain, lambda: cache.open(A):
            with pytest.raises(CacheError, match="the cache has failed: ValueError: planted"):
                call()
        faults.set()
    assert "Traceback" in caplog.text
    with pytest.raises(Misuse, match="closed"):
        cache.stats()


def test_a_bug_in_the_watch_for_hung_calls_ends_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(Shard, "sweep", plant)
    with pytest.raises(CacheError, match="planted"), Cache(SPEC, config(tmp_path), model_id="m") as cache:
        eventually(lambda: not cache.stats(), 10)


def test_three_failed_copies_in_a_row_end_the_cache(tmp_path, monkeypatch):
    with Cache(SPEC, config(tmp_path, hicache_storage_backend="none"), model_id="m") as cache:
        for seed, fails in enumerate([True, True, False, True, True]):
            with monkeypatch.context() as patch:
                if fails:
                    patch.setattr(Copier, "to_host", plant)
                copy_a_page(cache, seed)
        monkeypatch.setattr(Copier, "to_host", plant)
        with pytest.raises(CacheError, match="3 writes in a row have failed: planted"):
            copy_a_page(cache, 9)
            eventually(lambda: not cache.stats())


def copy_a_page(cache, seed):
    """Its lease stays open, since a close would try the copy again."""
    lease = cache.open(tokens := prompt(4, seed))
    lease.admit(4)
    lease.wait()
    lease.commit(tokens)
    cache.drain()


def test_a_controller_with_a_bug_exits_and_its_clients_hear(tmp_path_factory, tmp_path):
    (file := tmp_path / "controller.json").write_text(config(tmp_path).model_dump_json(exclude_unset=True))
    endpoint = f"ipc://{tmp_path_factory.mktemp('c')}/c"
    process = processes.Process(
        target=buggy_controller, args=(["--endpoint", endpoint, "--config", str(file)],)
    )
    process.start()
    try:
        with connect(endpoint, SPEC, model_id="m") as cache, pytest.raises(CacheError):
            serve(cache, A)
            cache.drain()
        process.join(60)
        assert process.exitcode == 1
    finally:
        process.kill()
