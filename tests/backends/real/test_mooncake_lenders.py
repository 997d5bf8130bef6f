"""Mooncake with its values in another process, which can be slow, frozen or dead."""

import contextlib
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest import mock

import pytest

from kvtier.backends import BackendError, Context
from kvtier.backends.registry import open_backend
from support.cluster import eventually
from support.store_servers import MooncakeLender, MooncakeMaster
from support.stores import chain, fetch


@pytest.fixture
def master(tmp_path):
    with MooncakeMaster(tmp_path) as master:
        yield master


@pytest.fixture
def lender(master, tmp_path):
    with MooncakeLender(tmp_path, master) as lender:
        yield lender


@pytest.fixture
def store(master, lender):
    options = master.options | {"global_segment_size": 0, "local_buffer_size": 0, "timeout_s": 2}
    others = {name: value for name, value in os.environ.items() if not name.startswith("MC_")}
    with (
        mock.patch.dict(os.environ, others, clear=True),
        closing(open_backend("mooncake", options, Context())) as store,
    ):
        yield store


@pytest.mark.parametrize("fault", ["freeze", "kill"])
def test_a_sick_lender_is_an_error_that_leaves_no_transfer_behind(store, lender, fault):
    values = chain("a", 256, length=1000)
    assert all(store.put(values))
    client = store._client
    getattr(lender, fault)()
    with pytest.raises(BackendError, match="lends a segment"):
        fetch(store, values)
    assert store._client is client, "every transfer ended before the client gave up on it"
    if fault == "freeze":
        lender.thaw()
        names = itertools.count()

        def works():
            """The lender first has to notice the connections that were dropped."""
            values = chain(f"b{next(names)}", 2)
            with contextlib.suppress(BackendError):
                return all(store.put(values) + fetch(store, values))

        eventually(works)


def test_eight_full_batches_at_once_are_all_read(store):
    values = chain("a", 512, length=1000)
    assert all(store.put(values))
    with ThreadPoolExecutor(8) as threads:
        assert all(map(all, threads.map(fetch, [store] * 8, [values] * 8)))


def test_an_overdue_call_lasts_until_its_client_is_closed(store, monkeypatch):
    values = chain("a", 2)
    assert all(store.put(values))
    first, is_overdue = store._client, threading.Event()
    monkeypatch.setattr("kvtier.backends.mooncake.store._GIVES_UP_S", 0)
    wait = store._changed.wait
    monkeypatch.setattr(store._changed, "wait", lambda *_: is_overdue.set() or wait())
    with ThreadPoolExecutor(1) as thread:
        with store._call():  # Another call is still in the client.
            overdue = thread.submit(fetch, store, values)
            assert is_overdue.wait(30) and not overdue.done()
            with pytest.raises(BackendError, match="being replaced"):
                store.exists(["any"])
            monkeypatch.setattr("kvtier.backends.mooncake.store._GIVES_UP_S", 60)
        overdue.result()
    assert store._client is None
    assert all(fetch(store, values)) and store._client is not first


def test_a_client_is_not_replaced_while_the_master_is_dead(store, master):
    """Its start would hold the GIL through all its retries."""
    store.close()
    master.kill()
    with pytest.raises(BackendError, match="cannot reach"):
        store.exists(["any"])


def test_the_location_holds_no_password(master, monkeypatch):
    client = mock.Mock(**{"setup.return_value": 0})
    monkeypatch.setattr("kvtier.backends.mooncake.store.MooncakeDistributedStore", lambda: client)
    store = open_backend("mooncake", {"master_server_address": "redis://:hunter2@127.0.0.1:1"}, Context())
    assert store.info() == {"location": "redis://***@127.0.0.1:1"}
