import errno
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from kvtier.backends import BackendError
from kvtier.backends.file import store as file
from kvtier.backends.slots.batched import BatchedSlotFiles
from support.stores import LENGTH, chain, content, disk_bytes, fetch, keys_of, open_file

CAPACITY = 2_000_000
# Puts a chain, and kills itself in its n-th write to a slot file or n-th cut of one, half done.
DYING_WRITER = """
import os, signal, sys
from support.stores import chain, open_file

path, capacity, name, length, countdown = sys.argv[1:4] + [int(word) for word in sys.argv[4:]]

def dying(call, half_done):
    def wrapper(*arguments):
        global countdown
        countdown -= 1
        if countdown < 0:
            half_done(call, *arguments)
            os.kill(os.getpid(), signal.SIGKILL)
        return call(*arguments)
    return wrapper

store = open_file(path, capacity)
os.pwritev = dying(os.pwritev, lambda call, fd, buffers, at: call(fd, [buffers[0][:999]], at))
os.ftruncate = dying(os.ftruncate, lambda call, *arguments: call(*arguments))
store.put(chain(name, 3, length=length))
"""


def kill_a_writer(path, name, length=LENGTH, after_calls=3):
    command = [sys.executable, "-c", DYING_WRITER, *map(str, [path, CAPACITY, name, length, after_calls])]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    assert subprocess.run(command, env=environment, timeout=60).returncode == -signal.SIGKILL


class Pause:
    """Stops the first call of `os.<name>` for which `when` holds, until `resume` is set."""

    def __init__(self, monkeypatch, name, when=lambda *arguments: True, first=lambda *arguments: None):
        self.reached, self.resume, self.calls = threading.Event(), threading.Event(), []
        call = vars(os)[name]

        def paused(*arguments):
            self.calls.append(arguments)
            if when(*arguments) and not self.reached.is_set():
                arguments = first(call, *arguments) or arguments
                self.reached.set()
                assert self.resume.wait(30)
            return call(*arguments)

        monkeypatch.setattr(os, name, paused)

    def resume_when_a_put_waits(self, monkeypatch, paused_put):
        """The one that waits goes on once `paused_put` has ended, and never runs out of time."""
        clock = SimpleNamespace(monotonic=lambda: 0, sleep=lambda _: self.resume.set() or paused_put.result())
        clock.time_ns = file.time.time_ns
        monkeypatch.setattr(file, "time", clock)


@pytest.fixture
def threads():
    with ThreadPoolExecutor(2) as pool:
        yield pool


@pytest.mark.parametrize("damage", [lambda file: os.truncate(file, LENGTH // 2), os.unlink])
def test_a_cut_or_deleted_slot_file_is_a_miss_until_replaced(open_store, path, damage):
    store, values = open_store(), chain("a", 2)
    store.put(values)
    store.close()
    damage(next(path.rglob("*-1.slots")))
    store = open_store()
    assert fetch(store, values) == [True, False, True, True]
    assert all(store.exists(keys_of(values))), "so that the cache can tell damage from eviction"
    assert store.put([replace(values[1], replace=True)]) == [True]
    assert all(fetch(store, values))


def test_a_killed_writer_leaves_misses_that_the_next_put_repairs(open_store, path):
    store, values = open_store(CAPACITY), chain("a", 3)
    kill_a_writer(path, "a")
    assert not any(store.exists(keys_of(values)) + fetch(store, values))
    assert all(store.put(values))
    assert all(fetch(store, values))
    assert store.info()["records"] == len(values)


def test_five_crashes_keep_the_cap_and_the_order(open_store, path):
    store, old, new = open_store(CAPACITY), chain("old", 6), chain("new", 4)
    store.put(old)
    store.put(new)
    store.close()
    for crash, (length, calls) in enumerate([(LENGTH, 1), (66_000, 2), (66_000, 5), (LENGTH, 8), (9_000, 3)]):
        kill_a_writer(path, f"crash{crash}", length, calls)
        assert disk_bytes(path) <= CAPACITY
    store = open_store(CAPACITY)
    kept = store.exists(keys_of(old))
    assert kept == sorted(kept, reverse=True) and 0 < sum(kept) < len(old)
    assert all(store.exists(keys_of(new)))
    fetch(store, old)
    fetch(store, new)
    store.put(chain("more", 6))
    assert not any(store.exists(keys_of(old))) and all(store.exists(keys_of(new)))
    store.put(last := chain("last", 10))
    assert all(fetch(store, last)), "no slot was lost"


@pytest.mark.parametrize("meanwhile", ["evicted", "evicted and put again", "half overwritten"])
def test_a_slow_read_of_a_reused_slot_is_a_miss(open_store, monkeypatch, threads, meanwhile):
    reader, writer, (value,) = open_store(200_000), open_store(200_000), chain("a", 1, heads=1)
    writer.put([value])
    reading, whole_read = Pause(monkeypatch, "preadv"), threads.submit(fetch, reader, [value])
    assert reading.reached.wait(30)
    if meanwhile == "half overwritten":

        def write_half(call, fd, buffers, at):
            call(fd, [buffers[0][:999]], at)

        writing = Pause(monkeypatch, "pwritev", lambda fd, buffers, at: len(buffers) > 1, write_half)
        threads.submit(writer.put, chain("b", 1, heads=1))
        assert writing.reached.wait(30)
    else:
        writer.put(chain("b", 1, heads=1))
        writer.put([value] if meanwhile == "evicted and put again" else [])
    reading.resume.set()
    assert whole_read.result() == [False]
    if meanwhile == "half overwritten":
        writing.resume.set()


def test_processes_create_one_store_at_once(path, open_store):
    script = "import sys; from support.stores import *; print(flush=True); input(); "
    script += "assert all(open_file(sys.argv[1]).put(chain('a', 4)))"
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    processes = [
        subprocess.Popen([sys.executable, "-c", script, path], env=environment, **pipes) for _ in "abc"
    ]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.write(b"\n")
    for process in processes:
        process.communicate(timeout=60)
        assert process.returncode == 0
    store = open_store()
    assert all(fetch(store, chain("a", 4))) and store.info()["records"] == 8


def test_a_page_written_twice_at_once_is_one_physical_write(open_store, monkeypatch, threads):
    first, second, values = open_store(), open_store(), chain("a", 2)
    writing = Pause(monkeypatch, "pwritev")
    puts = [threads.submit(first.put, values)]
    assert writing.reached.wait(30)
    assert not any(second.exists(keys_of(values)))
    writing.resume_when_a_put_waits(monkeypatch, puts[0])
    puts.append(threads.submit(second.put, values))
    assert [put.result() for put in puts] == [[True] * 4] * 2
    assert all(first.put(values))
    assert sum(len(buffers) > 1 for _, buffers, _ in writing.calls) == len(values)


def test_a_frozen_writer_keeps_its_slots_and_holds_up_no_one(open_store, monkeypatch, threads):
    monkeypatch.setattr(file, "_WAIT_FOR_WRITER_S", 0.02)
    frozen, other, values = open_store(CAPACITY), open_store(CAPACITY), chain("a", 2)
    writing, put = Pause(monkeypatch, "pwritev"), threads.submit(frozen.put, values)
    assert writing.reached.wait(30)
    assert not any(other.put(values))
    for turn in range(4):
        assert all(other.put(flood := chain(turn, 4)))
    writing.resume.set()
    assert all(put.result())
    assert all(fetch(other, values + flood))


def test_the_head_of_a_chain_waits_for_the_room_that_its_tail_took(open_store, monkeypatch, threads):
    store, values = open_store(CAPACITY), chain("a", 16)
    writing, tail = (
        Pause(monkeypatch, "pwritev"),
        threads.submit(store.put, values[16:], keys_of(values[:16])),
    )
    assert writing.reached.wait(30)
    writing.resume_when_a_put_waits(monkeypatch, tail)
    stored = store.put(values[:16])
    writing.resume.set()
    assert all(stored + fetch(store, values[:16]))


@pytest.mark.parametrize("erase", [False, True])
def test_no_page_comes_back_after_a_clear_under_a_write(open_store, path, monkeypatch, threads, erase):
    writer, clearer, values = open_store(), open_store(), chain("a", 2)
    writing, put = Pause(monkeypatch, "pwritev"), threads.submit(writer.put, values)
    assert writing.reached.wait(30)
    clearer.erase() if erase else clearer.clear("kvtier/v1/m/")
    writing.resume.set()
    assert not any(put.result() + clearer.exists(keys_of(values)))
    assert clearer.info()["used_bytes"] == 0
    assert not any(content(values[0].key, 99) in each.read_bytes() for each in path.rglob("*.slots"))
    assert all(writer.put(values) + fetch(clearer, values))


def test_a_clear_gives_no_one_the_slots_that_are_being_written(open_store, monkeypatch, threads):
    store = open_store()
    writing, put = Pause(monkeypatch, "pwritev"), threads.submit(store.put, chain("a", 2))
    assert writing.reached.wait(30)
    store.clear("kvtier/v1/m/")
    stored = store.put(later := chain("b", 2))
    writing.resume.set()
    assert not any(put.result()) and all(stored + fetch(store, later))


def test_space_moves_between_sizes_only_once_its_last_slot_is_written(open_store, monkeypatch, threads):
    store, last, large = open_store(CAPACITY), chain("last", 1), chain("large", 4, length=2 * LENGTH)
    store.put(chain("old", 9))
    writing, put = Pause(monkeypatch, "pwritev"), threads.submit(store.put, last)
    assert writing.reached.wait(30)
    writing.resume_when_a_put_waits(monkeypatch, put)
    stored = store.put(large)
    writing.resume.set()
    assert all(stored + put.result() + fetch(store, last + large))


def test_a_batch_keeps_its_files_open_when_another_thread_lets_go_of_them(tmp_path):
    def move(transfers, read):
        files.close()
        call = os.preadv if read else os.pwritev
        return all(call(fd, buffers, offset) for fd, offset, buffers in transfers)

    files, slot, target = BatchedSlotFiles(tmp_path, move), (5, 0, 1), memoryview(bytearray(5))
    files.write([(slot, [memoryview(b"value")])])
    assert list(files.read_each([(slot, [target])])) == [True] and target == b"value"


def test_a_clear_of_another_model_spares_a_write(open_store, monkeypatch, threads):
    store, values = open_store(), chain("a", 2)
    writing, put = Pause(monkeypatch, "pwritev"), threads.submit(store.put, values)
    assert writing.reached.wait(30)
    store.clear("kvtier/v1/other/")
    writing.resume.set()
    assert all(put.result() + fetch(store, values))


@pytest.mark.parametrize("how", ["refused", "short"])
def test_a_full_disk_is_an_error_that_heals(open_store, monkeypatch, how):
    def full(fd, buffers, at):
        if how == "refused":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return 100

    store, before, during = open_store(CAPACITY), chain("before", 2), chain("during", 8)
    store.put(before)
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwritev", full)
        for _ in range(3):
            with pytest.raises(BackendError, match="No space left"):
                store.put(during)
        assert all(fetch(store, before)) and not any(fetch(store, during))
    assert all(store.put(during) + fetch(store, before + during))


def test_a_full_index_is_an_error_and_not_damage(open_store):
    store, values = open_store(), chain("a", 2)
    store.put(values)
    store._index._connections.writer.execute("PRAGMA max_page_count = 1")
    with pytest.raises(BackendError, match="full"):
        store.put(chain("b", 200, length=8))
    store._index._connections.writer.execute("PRAGMA max_page_count = 9999")
    assert all(store.put(chain("b", 200, length=8)) + fetch(store, values))


def test_a_deleted_folder_is_an_error_until_it_is_there_again(open_store, path):
    first, second, values = open_store(CAPACITY), open_store(CAPACITY), chain("a", 2)
    first.put(values)
    shutil.rmtree(path)
    for call in (lambda: first.put(values), lambda: fetch(second, values), first.info):
        with pytest.raises(BackendError, match="No such file"):
            call()
    path.mkdir()
    assert not any(fetch(first, values))
    assert all(second.put(values) + fetch(first, values))
    assert first.info()["capacity_bytes"] == CAPACITY


@pytest.mark.parametrize("pattern", ["index.sqlite", "*.slots", "*"])
def test_files_deleted_under_running_instances_cost_only_misses(open_store, path, pattern):
    first, second, values = open_store(), open_store(), chain("a", 4)
    assert all(first.put(values) + fetch(second, values))
    for each in (path / "kvtier-file-v2").glob(pattern):
        each.unlink()
    assert all(first.put(later := chain("b", 4)) + fetch(second, later))
    fetch(second, values)


def test_a_log_cut_short_under_running_instances_costs_only_misses(open_store, path):
    first, second = open_store(), open_store()
    assert all(first.put(chain("a", 4)))
    os.truncate(path / "kvtier-file-v2" / "index.sqlite-wal", 100)
    assert all(second.put(later := chain("b", 4)) + fetch(first, later))


@pytest.mark.parametrize("checked_at_start", [True, False])
def test_a_damaged_index_costs_misses_and_not_the_start(open_store, path, monkeypatch, checked_at_start):
    if not checked_at_start:
        monkeypatch.setattr("kvtier.backends.file.index._CHECKED_INDEX_BYTES", 0)
    store, values = open_store(400_000), chain("a", 20, length=3000)
    store.put(values)
    store.close()
    whole = {each: each.read_bytes() for each in path.rglob("*") if each.is_file()}
    index = path / "kvtier-file-v2" / "index.sqlite"
    places = [at for at, byte in enumerate(whole[index]) if byte]
    for seed in range(16):
        choose = random.Random(seed)
        damaged = bytearray(whole[index][: choose.randrange(len(places))] if seed % 8 == 0 else whole[index])
        for at in choose.sample(places, choose.choice([1, 3, 30])):
            damaged[at : at + 1] = choose.randbytes(1)
        for each, data in (whole | {index: damaged}).items():
            each.write_bytes(data)
        store = open_store(400_000)
        fetch(store, values)
        for turn in range(2):
            store.put(later := chain(turn, 25, length=3000))
        assert all(store.put(later[:4]) + fetch(store, later[:4])), seed
        store.close()
        assert disk_bytes(path) <= 400_000, seed


@pytest.mark.parametrize("checked_bytes", [0, 32 << 20], ids=["large", "small"])
@pytest.mark.parametrize("slots", [2, "x"])
def test_an_index_with_a_wrong_count_of_slots_starts_empty(tmp_path, monkeypatch, checked_bytes, slots):
    monkeypatch.setattr("kvtier.backends.file.index._CHECKED_INDEX_BYTES", checked_bytes)
    values = chain("a", 10)
    with closing(open_file(tmp_path)) as store:
        store.put(values)
    with closing(open_file(tmp_path)) as store:
        assert all(store.exists([value.key for value in values]))
    with closing(sqlite3.connect(next(tmp_path.rglob("index.sqlite")))) as db, db:
        db.execute("UPDATE lengths SET slots = ?", [slots])
    with closing(open_file(tmp_path)) as store:
        assert not any(store.exists([value.key for value in values]))
        assert all(store.put(values))
