"""Where Mooncake puts a chain's records, and what is left when a lender dies."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from kvtier.backends import BackendError, Context
from kvtier.backends.registry import open_backend
from support.cluster import eventually
from support.store_servers import MooncakeLender, MooncakeMaster, free_ports
from support.stores import chain, fetch, keys_of

HEADS, LENGTH = 4, 1000


@pytest.fixture
def master(tmp_path):
    with MooncakeMaster(tmp_path, "--client_ttl=3") as master:
        yield master


@pytest.fixture
def open_store(master):
    with ExitStack() as stores:

        def open_store(**options):
            options = master.options | {"global_segment_size": 0, "local_buffer_size": 0} | options
            return stores.enter_context(closing(open_backend("mooncake", options, Context())))

        yield open_store


@pytest.fixture
def lenders(master, tmp_path):
    with ExitStack() as stack:
        yield [stack.enter_context(MooncakeLender(tmp_path, master)) for _ in range(4)]


def holders(store, values):
    """How many of the values lie on each lender."""
    described = store._client.batch_get_replica_desc(keys_of(values))
    return Counter(
        replica.get_memory_descriptor().buffer_descriptor.transport_endpoint
        for replicas in described.values()
        for replica in replicas
    )


def put(store, values, pages, heads=range(HEADS)):
    """Put some heads of some pages of a chain, as a rank does."""
    own = [value for index, value in enumerate(values) if index % HEADS in heads]
    start, stop = pages.start * len(heads), pages.stop * len(heads)
    assert all(store.put(own[start:stop], keys_of(own[:start])))


def usable_pages(store, values):
    return [*fetch(store, values), False].index(False) // HEADS


@pytest.mark.parametrize(("replica_num", "expected_pages"), [(1, 960), (2, 1280)])
def test_the_death_of_one_of_four_lenders_costs_only_its_own_chains(
    lenders, open_store, replica_num, expected_pages
):
    stores = [open_store(replica_num=replica_num) for _ in range(2)]
    chains = [chain(name, 64, HEADS, LENGTH) for name in range(20)]
    for turn, values in enumerate(chains):
        for start in range(0, 64, 16):
            put(stores[(turn + start // 16) % 2], values, range(start, start + 16))
    assert {sum(holders(stores[0], values).values()) for values in chains} == {64 * HEADS * replica_num}
    lenders[0].kill()
    everything = [value for values in chains for value in values]
    eventually(lambda: len(holders(stores[0], everything)) == 3)
    assert sum(usable_pages(stores[0], values) for values in chains) == expected_pages


def test_ranks_and_batches_that_begin_a_chain_at_once_agree(lenders, open_store):
    ranks = [(open_store(), range(rank * 2, rank * 2 + 2)) for rank in range(2)]
    with ThreadPoolExecutor(4) as threads:
        for name in range(12):
            values = chain(name, 8, HEADS, LENGTH)
            calls = [
                threads.submit(put, store, values, pages, heads)
                for store, heads in ranks
                for pages in (range(4, 8), range(4))
            ]
            for call in calls:
                call.result()
            assert list(holders(ranks[0][0], values).values()) == [len(values)]


@pytest.mark.parametrize("loses_marker", [False, True])
def test_a_chain_stays_together_after_a_restart_and_a_new_lender(open_store, loses_marker):
    for _ in range(3):
        open_store(global_segment_size="16MiB")
    values, first = chain("a", 8, HEADS, LENGTH), open_store()
    put(first, values, range(4))
    if loses_marker:
        assert first._client.remove("kvtier/v1/m/a.0/placement", force=True) == 0
    first.close()
    second = open_store(global_segment_size="16MiB")
    put(second, values, range(4, 8))
    assert list(holders(second, values).values()) == [len(values)]
    second.clear("kvtier/v1/m/")
    assert second.exists(["kvtier/v1/m/a.0/placement"]) == [False]


def test_a_chain_that_overflows_its_segment_goes_on_in_one_other(open_store):
    stores = [open_store(global_segment_size="16MiB") for _ in range(4)]
    values = chain("a", 24, HEADS, 250_000)
    for page in range(24):
        put(stores[page % 4], values, range(page, page + 1))
    assert len(holders(stores[0], values)) == 2 and all(fetch(stores[0], values))


@pytest.mark.parametrize("port", ["closed", "of another service"])
def test_without_the_masters_list_a_chain_goes_to_the_own_segment(master, open_store, port, caplog):
    for _ in range(3):
        open_store(global_segment_size="16MiB")
    wrong_port = free_ports(1)[0] if port == "closed" else master.port
    store = open_store(global_segment_size="16MiB", master_metrics_port=wrong_port)
    values = chain("a", 8, HEADS, LENGTH)
    for pages in range(4), range(4, 8):
        put(store, values, pages)
    assert list(holders(store, values).values()) == [len(values)]
    assert caplog.text.count("master_metrics_port") == 1


def test_more_replicas_than_segments_are_as_many_as_there_are(open_store):
    store = open_store(global_segment_size="16MiB", replica_num=3)
    values = chain("a", 2)
    assert all(store.put(values) + fetch(store, values))
    with pytest.raises(BackendError, match="option 'replica_num'"):
        open_store(replica_num=0)
