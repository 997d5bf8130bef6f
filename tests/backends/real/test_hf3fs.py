"""The index in Valkey, and the slot files on a shared mount."""

import errno
import json
import os
import shutil
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

import pytest

from kvtier.backends import BackendError, Context
from kvtier.backends.registry import open_backend
from kvtier.backends.slots.pages import Chain
from support.store_servers import Valkey
from support.stores import (
    LENGTH,
    Ancestry,
    assert_evicts_oldest_leaves,
    assert_tells_changed_tenants_once,
    chain,
    disk_bytes,
    fetch,
    keys_of,
    use_at_random,
)

FIXTURE = Path(__file__).parents[2] / "fixtures" / "hf3fs-v1"


def refuse(*arguments):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.fixture
def server(tmp_path, request):
    with Valkey(tmp_path, *vars(request).get("param", [])) as server:
        yield server


@pytest.fixture
def open_hf3fs(server, tmp_path):
    options = server.options | {"capacity": 1_500_000}  # Ten pages of two heads.
    with ExitStack() as stores:
        yield lambda path=tmp_path / "3fs", ranks=1: stores.enter_context(
            closing(open_backend("hf3fs", options | {"path": path}, Context(ranks=ranks)))
        )


def test_it_evicts_the_tail_of_the_least_recently_used_chain(open_hf3fs, tmp_path):
    store, first, second = open_hf3fs(), chain("first", 5), chain("second", 5)
    store.put(first)
    store.put(second[4:], keys_of(second[:4]))
    store.put(second[:4])
    store.close()
    (tmp_path / "elsewhere").symlink_to(tmp_path / "3fs")
    store = open_hf3fs(tmp_path / "elsewhere")
    assert all(fetch(store, first))
    store.close()
    store = open_hf3fs()
    for count in range(1, 6):
        assert all(store.put(chain(count, 1)))
        assert store.exists(keys_of(first + second)) == [True] * (20 - 2 * count) + [False] * 2 * count
    assert store.info()["used_bytes"] <= disk_bytes(tmp_path / "3fs") <= 1_500_000


def test_it_takes_back_the_slots_of_a_dead_writer(open_hf3fs, monkeypatch):
    store, dead = open_hf3fs(), Chain(chain("dead", 10), [])
    with monkeypatch.context() as patch:
        patch.setattr("kvtier.backends.hf3fs.index._RESERVATION_S", 0)
        stamp, slots, *_ = store._index.reserve(dead.pages, LENGTH)
    assert len(slots) == 20
    assert all(store.put(chain("a", 10)) + fetch(store, chain("a", 10)))
    assert not store._index.confirm(stamp, dead, LENGTH)


def test_it_keeps_no_write_that_was_in_flight_during_a_clear(open_hf3fs, monkeypatch):
    store, write = open_hf3fs(), os.pwritev
    monkeypatch.setattr(os, "pwritev", lambda *arguments: store.clear("kvtier/v1/m/") or write(*arguments))
    assert not any(store.put(chain("a", 2)) + store.exists(keys_of(chain("a", 2))))
    assert store.info()["used_bytes"] == 0


@pytest.mark.parametrize(("folder", "records"), [("3fs", 4), ("nfs", 0)])
def test_it_uses_usrbio_only_on_3fs(open_hf3fs, stand_ins, tmp_path, folder, records):
    from hf3fs_fuse import io

    with closing(open_hf3fs(tmp_path / folder)) as store:
        assert all(store.put(chain("a", 2)) + fetch(store, chain("a", 2)))
    # The stamps' blocks and the values are written, and then the values and the stamps are read.
    assert io.moved == [size for size in (4096, LENGTH, LENGTH, 8) for _ in range(records)]
    assert not io.registered


def test_usrbio_takes_more_values_than_its_ring_and_plain_calls_mend_its_errors(
    open_hf3fs, stand_ins, monkeypatch, caplog
):
    store, many, failed = open_hf3fs(), chain("many", 40, length=100), chain("failed", 2)
    assert all(store.put(many) + fetch(store, many)) and not caplog.records
    monkeypatch.setattr(os, "pwrite", refuse)
    assert all(store.put(failed) + fetch(store, failed)) and caplog.records


def test_it_evicts_the_oldest_leaves_of_any_tree(open_hf3fs, monkeypatch):
    monkeypatch.setattr("kvtier.backends.hf3fs.index._PAGES_PER_RUN", 2)
    store = open_hf3fs()
    assert_evicts_oldest_leaves(store, 10, after_read=store._uses.flush)


def test_heads_from_different_ranks_leave_together(open_hf3fs):
    ranks, values = [open_hf3fs(), open_hf3fs()], chain("a", 10)
    for head, store in enumerate(ranks):
        assert all(store.put(values[head::2]))
    ranks[0].put(chain("b", 3))
    assert fetch(ranks[1], values) == [True] * 14 + [False] * 6


@pytest.mark.parametrize("order", [(0, 8, 16, 24, 32), (8, 0, 24, 16, 32), (32, 24, 16, 8, 0)])
def test_a_chain_longer_than_the_store_keeps_its_head(open_hf3fs, order):
    store, values = open_hf3fs(), chain("long", 20)
    for start in order:
        batch = values[start : start + 8]
        assert store.put(batch, keys_of(values[:start])) == fetch(store, batch)
    assert fetch(store, values) == [True] * 20 + [False] * 20


def test_a_chain_that_is_too_long_only_with_all_ranks_keeps_its_head(open_hf3fs):
    store, values = open_hf3fs(ranks=4), chain("long", 10, heads=4)
    for place, value in enumerate(values):
        store.put([value], keys_of(values[place % 4 : place : 4]))
    assert all(fetch(store, values[:20]))


def test_a_rank_evicts_around_the_page_that_it_completes(open_hf3fs):
    store, values = open_hf3fs(), chain("a", 2)
    assert all(store.put(values[::2]) + store.put(chain("b", 9)))
    assert all(store.put(values[1::2]) + fetch(store, values))


def test_a_page_keeps_its_place_in_the_chain_when_one_head_is_replaced(open_hf3fs):
    store, values = open_hf3fs(), chain("a", 10)
    store.put(values)
    assert all(store.put([replace(values[10], replace=True)], keys_of(values[:10])))
    store.put(chain("b", 5))
    assert fetch(store, values) == [True] * 10 + [False] * 10


def test_each_record_size_has_the_capacity_to_itself(open_hf3fs):
    store, values = open_hf3fs(), chain("a", 10) + chain("b", 10, length=LENGTH + 1, model="n")
    assert all(store.put(values) + store.exists(keys_of(values)) + fetch(store, values))


def test_a_prefix_stays_while_the_pages_that_follow_it_are_written(open_hf3fs, monkeypatch):
    store, values, write = open_hf3fs(), chain("a", 4), os.pwritev
    store.put(values[:4])
    store.put(chain("newer", 8))

    def overtaken(*arguments):
        monkeypatch.undo()
        assert all(store.put(chain("b", 2)))
        return write(*arguments)

    monkeypatch.setattr(os, "pwritev", overtaken)
    assert all(store.put(values[4:], keys_of(values[:4])) + fetch(store, values))


def test_a_write_that_3fs_ends_late_spoils_no_other_value(open_hf3fs, stand_ins, monkeypatch):
    from hf3fs_fuse import io

    store, late, move = open_hf3fs(), [], io.make_ioring.wait

    def stall_on_values(ring, **arguments):
        if len(ring._prepared[0][0]) < LENGTH:
            return move(ring, **arguments)
        late.extend((os.dup(fd), bytes(memory), offset) for memory, fd, offset in ring._prepared)
        ring._prepared.clear()
        return []

    with monkeypatch.context() as patch, pytest.raises(BackendError, match="did not answer"):
        patch.setattr(io.make_ioring, "wait", stall_on_values)
        store.put(chain("late", 2))
    assert all(store.put(values := chain("a", 2)))
    for fd, value, offset in late:
        os.pwrite(fd, value, offset)
        os.close(fd)
    assert late and all(fetch(store, values))


@pytest.mark.parametrize("server", [["--appendonly", "yes"]], indirect=True)
def test_a_server_with_persistence_keeps_the_pages_and_their_order(open_hf3fs, server):
    store, first, second = open_hf3fs(), chain("first", 5), chain("second", 5)
    assert all(store.put(first) + store.put(second) + fetch(store, first))
    store._uses.flush()
    server.kill()
    server.start()
    assert all(store.put(new := chain("new", 2)))
    assert fetch(open_hf3fs(), new + first + second) == [True] * 20 + [False] * 4


@pytest.mark.parametrize("snapshot", [False, True], ids=["lost", "older than the files"])
def test_an_index_that_a_restart_set_back_costs_only_misses(open_hf3fs, server, snapshot):
    store, old, new = open_hf3fs(), chain("old", 10), chain("new", 4)
    store.put(old)
    if snapshot:
        store._server.client.save()
    store.put(new)
    server.kill()
    server.start()
    assert fetch(store, old + new) == [snapshot] * 12 + [False] * 16
    assert all(store.put([replace(value, replace=True) for value in old]) + fetch(store, old))


@pytest.mark.parametrize(
    "server", [["--maxmemory", "1gb", "--maxmemory-policy", "allkeys-lru"]], indirect=True
)
def test_a_server_that_may_evict_the_index_is_refused(open_hf3fs):
    with pytest.raises(BackendError, match="from allkeys-lru to noeviction"):
        open_hf3fs()


@pytest.mark.parametrize(
    "server", [["--user", "default", "on", "nopass", "~*", "+@all", "-info"]], indirect=True
)
def test_a_server_that_hides_its_policy_is_trusted(open_hf3fs):
    assert all(open_hf3fs().put(chain("a", 1)))


def test_a_server_out_of_memory_leaks_no_slot(open_hf3fs):
    store = open_hf3fs()
    store.put(chain("a", 8))
    store._server.client.config_set("maxmemory", 1)
    for call in (lambda: store.put(chain("b", 4)), lambda: store.clear("")):
        with suppress(BackendError):
            call()
    store._server.client.config_set("maxmemory", 0)
    assert all(store.put(values := chain("c", 10)) + fetch(store, values))


def test_a_batch_may_have_more_pages_than_lua_can_unpack(open_hf3fs):
    store, values = open_hf3fs(), chain("a", 9000, heads=1, length=8)
    assert all(store.put(values) + store.exists(keys_of(values)))
    store.clear("kvtier/v1/m/")
    assert store.info()["used_bytes"] == 0


def test_a_failed_write_gives_its_slots_back(open_hf3fs, monkeypatch):
    store = open_hf3fs()
    with monkeypatch.context() as patch, pytest.raises(BackendError, match="No space left"):
        patch.setattr(os, "pwritev", refuse)
        store.put(chain("a", 10))
    assert store.info()["used_bytes"] == 0


def test_a_clear_of_another_model_spares_a_write(open_hf3fs, monkeypatch):
    store, write = open_hf3fs(), os.pwritev
    monkeypatch.setattr(os, "pwritev", lambda *arguments: store.clear("kvtier/v1/n/") or write(*arguments))
    assert all(store.put(chain("a", 2)) + fetch(store, chain("a", 2)))


def test_leaves_whose_rows_are_lost_do_not_hang_the_server(open_hf3fs):
    store = open_hf3fs()
    store.put(chain("a", 10))
    store._server.client.delete(f"{store._index._root}pages:{LENGTH}")
    assert not any(store.put(chain("b", 1)))


def test_random_use_by_several_instances_is_never_wrong_and_leaks_no_slot(open_hf3fs):
    stores = [open_hf3fs() for _ in range(3)]
    use_at_random(stores, [40_000, LENGTH], calls=150)
    assert all(stores[0].put(last := chain("last", 10)) + fetch(stores[1], last))
    stores[0].clear("")
    assert stores[0].info()["used_bytes"] == 0
    left = {key.decode().split(":")[4] for key in stores[0]._server.client.scan_iter()}
    assert left == {"counts", "free"}


def test_a_store_of_format_1_can_be_read_and_written(open_hf3fs, tmp_path):
    """The fixture's commands fill a server as putting `old` in a store of five pages did."""
    old, folder = chain("old", 5, length=100), tmp_path / "3fs" / "kvtier-hf3fs-v1"
    shutil.copytree(FIXTURE, folder)
    (folder / "index-name").symlink_to("fixture")
    store = open_hf3fs()
    for command in json.loads((FIXTURE / "commands.json").read_text()):
        store._server.client.execute_command(*[word.encode("latin-1") for word in command])
    assert all(fetch(store, old))
    store._index._capacity_bytes = store.info()["used_bytes"]
    assert all(store.put(new := chain("new", 2, length=100)))
    assert fetch(store, new + old) == [True] * 10 + [False] * 4


def test_a_put_past_a_gap_spares_its_chain_and_names_few_of_its_ancestors(open_hf3fs):
    store, head = open_hf3fs(), chain("a", 4)
    store.put(head)
    store.put(chain("newer", 6))
    ancestors = Ancestry("a", 100_000)
    assert all(store.put(chain("a", 100_002, first=100_000), ancestors) + fetch(store, head))
    assert ancestors.named < 100


@pytest.mark.parametrize("folder", ["3fs", "nfs"])
def test_a_read_opens_no_file_for_writing(open_hf3fs, stand_ins, tmp_path, monkeypatch, folder):
    store, values, modes, open_file = open_hf3fs(tmp_path / folder), chain("a", 2), set(), os.open

    def noting(path, flags, *mode):
        if str(path).endswith(".slots"):
            modes.add(flags & os.O_ACCMODE)
        return open_file(path, flags, *mode)

    store.put(values)
    monkeypatch.setattr(os, "open", noting)
    assert all(fetch(store, values)) and modes == {os.O_RDONLY}
    store.close()


def test_a_tenants_clear_leaves_none_of_its_bytes_in_the_files(open_hf3fs, tmp_path, monkeypatch):
    def is_on_disk(value):
        return any(bytes(value.buffers[0][:500]) in file.read_bytes() for file in tmp_path.rglob("*.slots"))

    store, theirs = open_hf3fs(), chain("a", 2, model="tenant-b/m")
    store.batch_bytes = 3 * LENGTH
    stored, dropped, unconfirmed = (chain(name, 2, model="tenant-a/m") for name in "abc")
    short = chain("d", 1, length=600, model="tenant-a/other")
    assert all(store.put(stored) + store.put(theirs) + store.put(dropped) + store.put(short))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):  # Its writer dies.
        patch.setattr("kvtier.backends.hf3fs.index._RESERVATION_S", 0)
        patch.setattr(store._index, "confirm", refuse)
        store.put(unconfirmed)
    store._index.drop(keys_of(dropped))
    ours = stored + dropped + unconfirmed + short
    assert all(map(is_on_disk, ours))
    store.clear("kvtier/v1/tenant-a/")
    assert not any(map(is_on_disk, ours))
    assert all(store.put(chain("fills the rest", 8)) + fetch(store, theirs))


def test_changes_to_tenants_bytes_are_told_once(open_hf3fs):
    assert_tells_changed_tenants_once(open_hf3fs())
