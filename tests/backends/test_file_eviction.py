from queue import SimpleQueue

import pytest

from kvtier.backends import BackendError, Context
from kvtier.backends.registry import open_backend
from kvtier.backends.slots import uses
from support.cluster import eventually
from support.stores import (
    LENGTH,
    Ancestry,
    assert_evicts_oldest_leaves,
    chain,
    disk_bytes,
    fetch,
    keys_of,
    use_at_random,
)

CAPACITY = 2_000_000  # Ten pages of two heads.


def pages_left(store, values):
    found = store.exists(keys_of(values))
    assert found[::2] == found[1::2], "a page's heads leave together"
    assert found == sorted(found, reverse=True), "a chain's tail leaves before its head"
    return sum(found) // 2


def test_the_oldest_chain_loses_its_tail_first(open_store, path):
    store, old, new = open_store(CAPACITY), chain("old", 5), chain("new", 5)
    store.put(old)
    store.put(new)
    for count in range(1, 8):
        assert all(store.put(chain(count, 1)))
        assert (pages_left(store, old), pages_left(store, new)) == (max(5 - count, 0), min(10 - count, 5))
        assert store.info()["used_bytes"] <= disk_bytes(path) <= CAPACITY


@pytest.mark.parametrize("reader", ["the writer", "one that closed", "one that is idle"])
def test_a_read_counts_as_a_use(open_store, reader, monkeypatch):
    monkeypatch.setattr(uses, "_SAVE_AFTER_S", 0.01 if reader == "one that is idle" else 60)
    store, first, second = open_store(CAPACITY), chain("first", 5), chain("second", 5)
    store.put(first)
    store.put(second)
    other = store if reader == "the writer" else open_store(CAPACITY)
    assert all(fetch(other, first))
    if reader == "one that closed":
        other.close()
    if reader == "one that is idle":
        eventually(lambda: not other._uses._uses)
        other._uses._saving.close()  # It waits for the save that has begun.
    store.put(chain("third", 5))
    assert (pages_left(store, first), pages_left(store, second)) == (5, 0)


def test_a_read_that_is_noted_late_does_not_hide_a_newer_one(open_store, monkeypatch):
    monkeypatch.setattr(uses, "_SAVE_AFTER_S", 60)
    store, late, first, second = open_store(CAPACITY), open_store(CAPACITY), chain("1", 5), chain("2", 5)
    assert all(store.put(first) + fetch(late, first) + store.put(second) + fetch(store, first))
    store.close()
    late.close()
    store = open_store(CAPACITY)
    store.put(chain("third", 5))
    assert (pages_left(store, first), pages_left(store, second)) == (5, 0)


def test_a_read_while_others_are_noted_is_noted_next(monkeypatch):
    def note(pages):
        if "first" in pages:
            recent.add(["second"])
        noted.put(list(pages))

    monkeypatch.setattr(uses, "_SAVE_AFTER_S", 0)
    recent, noted = uses.RecentUses(note), SimpleQueue()
    recent.add(["first"])
    assert noted.get(timeout=10) + noted.get(timeout=10) == ["first", "second"]


def test_the_oldest_leaves_of_any_tree_leave_first(open_store):
    assert_evicts_oldest_leaves(open_store(CAPACITY), 10)


def test_a_read_writes_nothing(open_store, path, monkeypatch):
    monkeypatch.setattr(uses, "_SAVE_AFTER_S", 60)
    store, values = open_store(), chain("a", 3)
    store.put(values)
    files = [each for each in path.rglob("*") if each.is_file() and not each.name.endswith("-shm")]
    before = [(each.stat().st_mtime_ns, each.stat().st_size) for each in files]
    assert all(fetch(store, values))
    assert [(each.stat().st_mtime_ns, each.stat().st_size) for each in files] == before


def test_a_prefix_outlives_its_descendants_without_being_read(open_store):
    store, prefix = open_store(CAPACITY), chain("prefix", 3)
    store.put(prefix)
    for turn in range(12):
        tail = chain(f"tail{turn}", 5, first=3)
        assert all(store.put(tail, keys_of(prefix)))
        store.put(chain(f"other{turn}", 2))
        assert pages_left(store, prefix + tail) == 5
    for turn in range(2):
        store.put(chain(f"flood{turn}", 5))
    assert pages_left(store, prefix) == 0


@pytest.mark.parametrize("order", [(0, 4, 8), (8, 0, 4), (8, 4, 0)])
def test_batches_of_a_chain_link_up_in_any_order(open_store, order):
    store, values = open_store(CAPACITY), chain("a", 6)
    for start in order:
        store.put(values[start : start + 4], keys_of(values[:start]))
    for count in range(1, 11):
        store.put(chain(count, 1))
        assert pages_left(store, values) == min(6, 10 - count)


def test_a_chain_longer_than_the_store_keeps_its_head(open_store):
    store, values = open_store(CAPACITY), chain("long", 24)
    for start in range(0, len(values), 8):
        assert all(store.put(values[start : start + 8], keys_of(values[:start])))
    assert pages_left(store, values) == 10


def test_a_page_larger_than_the_store_is_refused_and_evicts_nothing(open_store):
    store, values = open_store(CAPACITY), chain("a", 3)
    store.put(values)
    assert store.put(chain("huge", 1, length=CAPACITY // 2)) == [False, False]
    assert all(fetch(store, values))


def test_heads_from_different_ranks_leave_together(open_store):
    ranks, values = [open_store(CAPACITY), open_store(CAPACITY)], chain("a", 4)
    for head, store in enumerate(ranks):
        store.put(values[head::2])
    for count in range(1, 11):
        ranks[0].put(chain(count, 1))
        assert pages_left(ranks[1], values) == min(4, 10 - count)


def test_space_moves_between_record_sizes_in_lru_order(open_store, path):
    store = open_store(CAPACITY)
    small = [chain(f"s{index}", 1, length=LENGTH // 7) for index in range(70)]
    for values in small:
        store.put(values)
    for values in small[60:]:  # These lie in the last slots, so they have to move.
        assert all(fetch(store, values))
    large = chain("large", 8, model="other")
    assert all(store.put(large))
    assert all(fetch(store, large))
    kept = [all(fetch(store, values)) for values in small]
    assert kept == sorted(kept) and 10 <= sum(kept) < 30
    assert disk_bytes(path) <= CAPACITY


def test_one_put_may_have_two_record_sizes(open_store):
    store, values = open_store(CAPACITY), chain("small", 1) + chain("large", 4, length=2 * LENGTH)
    store.put(chain("old", 9))
    assert all(store.put(values) + fetch(store, values))


def test_files_grow_only_as_needed(open_store, path):
    open_store("1GiB").put(chain("a", 2))
    assert disk_bytes(path) < 4 * LENGTH + 200_000


def test_a_lower_capacity_shrinks_the_store_to_its_newest_pages(open_store, path):
    store, chains = open_store("8MB"), [chain(index, 2) for index in range(20)]
    for values in chains:
        store.put(values)
    store.close()
    store = open_store(CAPACITY)
    assert disk_bytes(path) <= CAPACITY
    assert [all(fetch(store, values)) for values in chains] == [False] * 15 + [True] * 5
    assert open_store(None).info()["capacity_bytes"] == CAPACITY


def test_random_use_by_several_instances_is_never_wrong_and_leaks_no_space(open_store, path):
    stores = [open_store(CAPACITY) for _ in range(3)]
    use_at_random(stores, [100, 9_000, LENGTH], calls=120)
    assert disk_bytes(path) <= CAPACITY
    assert stores[0].verify(lambda key, value: True) == (stores[0].info()["records"], 0)
    stores[0].put(last := chain("last", 10))
    assert all(fetch(stores[1], last))


@pytest.mark.parametrize(("capacity", "page_lengths"), [(500, ()), ("500", (64,)), ("1MB", (LENGTH,) * 16)])
def test_a_capacity_that_holds_no_page_is_refused_before_anything_changes(
    open_store, path, capacity, page_lengths
):
    store, values, context = open_store(CAPACITY), chain("a", 3), Context(page_lengths=page_lengths)
    store.put(values)
    for place in path, path / "new":
        with pytest.raises(BackendError, match=r"option 'capacity': [0-9,]+ bytes cannot hold one page.*GiB"):
            open_backend("file", {"path": place, "capacity": capacity}, context)
    assert all(fetch(store, values)) and store.info()["capacity_bytes"] == CAPACITY
    assert not (path / "new").exists()


def test_a_store_that_was_left_too_small_says_so(open_store, path, caplog):
    open_store(100_000).close()
    open_backend("file", {"path": path}, Context(page_lengths=(LENGTH,) * 2)).close()
    assert "100,000 bytes cannot hold one page" in caplog.text


def test_a_put_past_a_gap_spares_its_chain_and_names_few_of_its_ancestors(open_store):
    store, head = open_store(CAPACITY), chain("a", 4)
    store.put(head)
    store.put(chain("newer", 6))
    ancestors = Ancestry("a", 100_000)
    assert all(store.put(chain("a", 100_002, first=100_000), ancestors) + fetch(store, head))
    assert ancestors.named < 10
