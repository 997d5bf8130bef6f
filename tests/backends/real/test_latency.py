"""A long chain in each remote store, with 20 ms added to every request."""

import random
from concurrent.futures import Future
from contextlib import ExitStack, closing

import pytest

from kvtier.backends import Context
from kvtier.backends.registry import open_backend
from kvtier.runtime.faults import Fault
from kvtier.runtime.store.store import RecordStore
from kvtier.runtime.store.task import StoreTask
from support.store_servers import DelayingProxy, MooncakeMaster, SeaweedFS, Valkey

PAGES, HEADS, RECORD_BYTES = 512, 8, 512  # 32,768 tokens in pages of 64
PAGE_BYTES = HEADS * RECORD_BYTES
SERVERS = {"valkey": Valkey, "hf3fs": Valkey, "s3": SeaweedFS, "mooncake": MooncakeMaster}


@pytest.mark.parametrize("name", SERVERS)
def test_a_long_chain_is_written_found_and_read_without_a_failure(name, tmp_path):
    pool = memoryview(bytearray(random.Random(0).randbytes(PAGES * PAGE_BYTES)))
    written = bytes(pool)

    def keys(pages):
        return [f"kvtier/v1/m/{page}/0-1/{head}" for page in pages for head in range(HEADS)]

    def payloads(pages):
        places = range(pages.start * PAGE_BYTES, pages.stop * PAGE_BYTES, RECORD_BYTES)
        return [pool[at : at + RECORD_BYTES] for at in places]

    def run(action, pages=PAGES):
        ended = Future()
        action(
            StoreTask(
                range(pages), keys, payloads, lambda *result: result[1] and ended.set_result(result[::2])
            )
        )
        while True:
            try:
                return ended.result(0.1)
            except TimeoutError:
                store.sweep()

    with ExitStack() as stack:
        server = stack.enter_context(SERVERS[name](tmp_path))
        proxy = stack.enter_context(DelayingProxy(tmp_path / "proxy", server, 0.02))
        options = proxy.options
        if name == "hf3fs":
            options |= {"path": tmp_path / "mount", "capacity": "64MiB"}
        if name == "mooncake":  # Only its master is behind the proxy.
            lender = open_backend(name, server.options | {"global_segment_size": "64MiB"}, Context())
            stack.enter_context(closing(lender))
            options |= {"global_segment_size": 0}
        store = RecordStore(
            name, options, Context(pool=pool, page_lengths=(RECORD_BYTES,) * HEADS), threads=8
        )
        stack.callback(store.close, 30)

        assert run(store.write) == run(store.touch) == (PAGES, Fault.NONE)
        heads = proxy.count("HEAD /")
        assert run(store.probe) == (PAGES, Fault.NONE)
        assert proxy.count("HEAD /") - heads <= 72
        assert run(store.probe, PAGES + 100) == (PAGES, Fault.MISSING)
        pool[:] = bytes(len(pool))
        assert run(store.read) == (PAGES, Fault.NONE) and pool == written
        assert store.healthy and not store.errors
