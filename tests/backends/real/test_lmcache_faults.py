"""LMCache's file tier with a slow disk, a full one, and a writer that is killed."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from kvtier.backends import BackendError, Context
from kvtier.backends.registry import open_backend
from support.cluster import eventually
from support.store_servers import client
from support.stores import LENGTH, chain, disk_bytes, fetch, keys_of

KILLED_WRITER = """
import os, signal, sys
import aiofiles.os
from kvtier.backends import Context
from kvtier.backends.registry import open_backend
from support.stores import chain
aiofiles.os.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL)
store = open_backend("lmcache", {"capacity": "4MiB", "path": sys.argv[1], "timeout_s": 60}, Context())
store.put(chain("a", 1, model="tenant-a/m"))
"""


def opened(path, **options):
    client("lmcache")
    options |= {"capacity": "4MiB", "path": path, "timeout_s": 30}
    return closing(open_backend("lmcache", options, Context()))


@pytest.fixture
def stalled(tmp_path, monkeypatch):
    """A store whose reads of the files of `values` time out, until `disk_answers` is set."""
    values, disk_answers = chain("a", 70), threading.Event()
    with opened(tmp_path) as store:
        for start in range(0, len(values), 4):
            assert all(store.put(values[start : start + 4]))
        store._forget(keys_of(values))
        ((_, adapter),) = store._manager.l2_adapters()
        load = adapter._execute_load

        async def slow_load(*arguments):
            while not disk_answers.is_set():
                await asyncio.sleep(0.01)
            await load(*arguments)

        monkeypatch.setattr(adapter, "_execute_load", slow_load)
        store._reader._timeout_s = 0.02
        yield store, values, disk_answers


def test_reads_that_timed_out_give_their_memory_back(stalled):
    store, values, disk_answers = stalled
    for start in range(0, len(values), 2):  # Together they are over twice the memory.
        with pytest.raises(BackendError) as caught:
            fetch(store, values[start : start + 2])
    assert "has not ended 64 earlier reads" in str(caught.value)
    disk_answers.set()
    eventually(lambda: store.info() and not store._reader._overdue)
    assert store._manager.get_l1_usage()[0] == 0
    store._reader._timeout_s = 30
    assert all(fetch(store, values[:8]) + store.put(chain("b", 4)))


def test_a_read_that_timed_out_does_not_block_a_clear(stalled, tmp_path):
    store, values, disk_answers = stalled
    in_memory = chain("b", 1)
    assert all(store.put(in_memory))
    with pytest.raises(BackendError, match="did not answer"):
        fetch(store, in_memory + values[:2])
    disk_answers.set()
    store.clear("kvtier/")
    assert not list(tmp_path.rglob("*.data"))
    eventually(lambda: store.info() and store._manager.get_l1_usage()[0] == 0)


def test_a_killed_writers_file_goes_with_a_clear_or_once_it_is_old(tmp_path):
    client("lmcache")
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    writer = subprocess.run([sys.executable, "-P", "-c", KILLED_WRITER, tmp_path], env=environment)
    assert writer.returncode == -signal.SIGKILL
    (unfinished,) = tmp_path.rglob("*.tmp")
    (foreign := unfinished.with_name("notes.tmp")).touch()
    with opened(tmp_path) as store:
        for prefix in "kvtier/v1/other/", "kvtier/v1/tenant-b/":
            store.clear(prefix)
        assert unfinished.exists()
        for prefix in "kvtier/v1/tenant-a/", "kvtier/v1/m/", "kvtier/":
            store.clear(prefix)
            assert not unfinished.exists()
            unfinished.touch()
    for file in unfinished, foreign:
        os.utime(file, (0, 0))
    with opened(tmp_path):
        eventually(lambda: not unfinished.exists())
    assert foreign.exists()


@pytest.mark.parametrize("is_default", [False, True])
def test_the_files_stay_within_their_capacity_and_lose_what_is_not_used(tmp_path, is_default, monkeypatch):
    capacity = 32 * LENGTH
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=2 * capacity))
    with opened(tmp_path, file_capacity=None if is_default else capacity) as store:
        eventually(lambda: store._files.capacity_bytes == capacity)
        hot, cold = chain("hot", 2), chain("cold", 2)
        assert all(store.put(hot) + store.put(cold))
        for name in range(24):
            assert all(store.touch(keys_of(hot)) + store.put(chain(name, 2)))
            eventually(lambda: len(list(store._files.keys())) <= 32)
        assert all(fetch(store, hot)) and not any(fetch(store, cold))
        assert disk_bytes(tmp_path) >= 24 * LENGTH


def test_a_folder_that_is_over_the_default_capacity_opens_whole(tmp_path, monkeypatch):
    values = chain("a", 4)
    with opened(tmp_path) as store:
        assert all(store.put(values))
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=0))
    with opened(tmp_path) as store:
        eventually(lambda: store._files.capacity_bytes)
        assert all(fetch(store, values))
    with opened(tmp_path, file_capacity=5 * LENGTH) as store:  # A chain loses its tail first.
        eventually(lambda: store.exists(keys_of(values)) == [True] * 4 + [False] * 4)
