"""What kvtier expects of any backend, as pytest tests. Subclass `BackendContract` in a test module:

class TestMyStore(BackendContract):
    @pytest.fixture
    def open_store(self, tmp_path):
        return lambda context: MyStore({"path": str(tmp_path)}, context)
"""

from __future__ import annotations

import random
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from typing import Any, Protocol

import pytest

from kvtier.backends.base import Backend, BackendError, Context, Put

__all__ = ["BackendContract", "Server"]

_PAYLOAD_BYTES = 70_000
_TIMEOUT_S = 60.0  # how long a test waits for a call to fail, or for a store to recover
_UNTOUCHED = 0xA5  # fills the pool before a read, so that a stray write shows


class Server(Protocol):
    """The process behind a store, for the tests of its failures."""

    def kill(self) -> None: ...

    def start(self) -> None:
        """Start again at the same address. Its values may be gone."""

    def freeze(self) -> None: ...

    def thaw(self) -> None: ...


class _Instance:
    """A backend with a host pool, used as the cache uses it: small buffers apart, payloads in the pool."""

    def __init__(self, open_store: Callable[[Context], Backend], prefix: str) -> None:
        self.pool = memoryview(bytearray(32 * _PAYLOAD_BYTES))
        self.store = open_store(Context(pool=self.pool))
        self.prefix = prefix

    def keys(self, count: int, name: str = "a") -> list[str]:
        return [f"{self.prefix}{name}{index // 2:04}/0-1/{index % 2}" for index in range(count)]

    def page(self, index: int, length: int = _PAYLOAD_BYTES) -> memoryview:
        return self.pool[index * _PAYLOAD_BYTES : index * _PAYLOAD_BYTES + length]

    def put(self, keys: Sequence[str], version: int = 0, **fields: Any) -> list[bool]:
        values = []
        for index, key in enumerate(keys):
            content, page = _content(key, version), self.page(2 * index + 1)
            page[:] = content[64:]
            values.append(Put(key, [memoryview(content[:64]), page], index // 2, **fields))
        return self.store.put(values)

    def read(self, keys: Sequence[str], version: int = 0) -> list[bool]:
        """Read into every other page, in reverse. Fail on wrong bytes, or if another page changed."""
        self.pool[:] = bytes([_UNTOUCHED]) * self.pool.nbytes
        pages = [30 - 2 * index for index in range(len(keys))]
        targets = [(memoryview(bytearray(64)), self.page(page)) for page in pages]
        found = list(self.store.get_each(keys, targets))
        for key, present, target in zip(keys, found, targets, strict=True):
            is_right = b"".join(target) == _content(key, version)
            assert is_right or not present, f"wrong bytes for {key}"
        for page in set(range(32)) - set(pages):
            assert bytes(self.page(page)).count(_UNTOUCHED) == _PAYLOAD_BYTES, "a neighbour was overwritten"
        return found

    def wait_until_it_works(self) -> None:
        deadline = time.monotonic() + _TIMEOUT_S
        while time.monotonic() < deadline:
            keys = self.keys(2, uuid.uuid4().hex)
            with suppress(BackendError):
                if all(self.put(keys) + self.read(keys)):
                    return
            time.sleep(0.2)
        pytest.fail("the store did not recover")


def _content(key: str, version: int) -> bytes:
    return random.Random(f"{key} {version}").randbytes(64 + _PAYLOAD_BYTES)


class BackendContract:
    """The tests that every backend must pass. Override `open_store`, and the attributes that apply."""

    can_clear = True
    capacity_bytes: int | None = None
    """The most that the store under test holds, if it is bounded. A few MB keep the test short."""
    evicts_by_use = False
    """Whether a full store makes room by dropping what was not used. Its `touch` must then count as a use."""

    @pytest.fixture
    def open_store(self) -> Callable[[Context], Backend]:
        """Override this. The tests close what it opens. Give the backend time-outs of a few seconds."""
        raise NotImplementedError

    @pytest.fixture
    def server(self) -> Server:
        """Override this if the store has a server."""
        pytest.skip("the store has no server")

    @pytest.fixture
    def open_instance(self, open_store: Callable[[Context], Backend]) -> Iterator[Callable[[], _Instance]]:
        prefix = f"kvtier/v1/{uuid.uuid4().hex[:24]}/"
        with ExitStack() as stores:

            def open_instance() -> _Instance:
                instance = _Instance(open_store, prefix)
                stores.enter_context(closing(instance.store))
                return instance

            yield open_instance

    @pytest.fixture
    def one(self, open_instance: Callable[[], _Instance]) -> _Instance:
        return open_instance()

    def test_round_trip_through_scattered_buffers(self, one: _Instance) -> None:
        keys = one.keys(6)
        assert one.store.exists(keys) == one.read(keys) == [False] * 6
        assert one.put(keys) == [True] * 6
        assert one.store.exists(keys) == one.read(keys) == [True] * 6
        pieces = [one.page(4, 1), one.page(0, 40_000), memoryview(bytearray(63)), one.page(2, 30_000)]
        assert one.store.get(keys[:1], [pieces]) == [True]
        assert b"".join(pieces) == _content(keys[0], 0)

    def test_empty_batches(self, one: _Instance) -> None:
        assert one.store.exists([]) == one.store.touch([]) == one.store.get([], []) == one.store.put([]) == []

    def test_holes_in_a_batch(self, one: _Instance) -> None:
        keys, present = one.keys(6), [False, True, False, False, True, True]
        one.put([key for key, there in zip(keys, present, strict=True) if there])
        assert one.store.exists(keys) == one.store.touch(keys) == one.read(keys) == present

    @pytest.mark.parametrize("more_bytes", [-1, 1])
    def test_a_value_of_another_length_is_a_miss(self, one: _Instance, more_bytes: int) -> None:
        keys = one.keys(2)
        one.put(keys)
        targets = [(memoryview(bytearray(64 + more)), one.page(i)) for i, more in enumerate([more_bytes, 0])]
        assert one.store.get(keys, targets) == [False, True]

    def test_only_replace_overwrites(self, one: _Instance) -> None:
        keys = one.keys(2)
        one.put(keys)
        assert one.put(keys, version=1) == one.read(keys) == [True, True]
        assert one.put(keys, version=1, replace=True) == one.read(keys, version=1) == [True, True]

    def test_replace_mends_a_short_value_and_adds_a_missing_one(self, one: _Instance) -> None:
        keys = one.keys(2)
        one.store.put([Put(keys[0], [memoryview(b"cut short")])])
        assert one.read(keys) == [False, False]
        assert one.put(keys, replace=True) == one.read(keys) == [True, True]

    def test_clear_stays_within_its_prefix(self, one: _Instance) -> None:
        ours = one.keys(4)
        theirs = [key.replace(one.prefix, one.prefix[:-1] + "0/") for key in ours]
        assert all(one.put(ours) + one.put(theirs) + one.read(ours))
        if not self.can_clear:
            with pytest.raises(BackendError):
                one.store.clear(one.prefix)
            return
        one.store.clear(one.prefix)
        assert not any(one.store.exists(ours) + one.read(ours))
        assert all(one.read(theirs) + one.put(ours) + one.read(ours))

    def test_a_clear_across_tenants_spares_other_models(self, one: _Instance) -> None:
        if not one.store.clears_across_tenants:
            pytest.skip("the store clears only by plain prefix")
        model, other = one.prefix.split("/")[2], uuid.uuid4().hex[:24]
        owners = [f"{tenant}{name}" for name in (model, other) for tenant in ("", "tenant-a/", "tenant-b/")]
        keys = [one.keys(1)[0].replace(model, owner) for owner in owners]
        assert all(one.put([key]) == [True] for key in keys)
        one.store.clear(f"kvtier/v1/tenant-a/{other}/")
        assert one.store.exists(keys) == [True, True, True, True, False, True]
        one.store.clear(one.prefix)
        assert one.store.exists(keys) == [False, False, False, True, False, True]

    def test_two_writers(self, open_instance: Callable[[], _Instance]) -> None:
        first = open_instance()
        second = open_instance() if first.store.is_shared else first
        batches = [first.keys(4, f"turn{turn}-") for turn in range(4)]

        def write(instance: _Instance) -> None:
            for keys in batches:
                instance.store.put([Put(key, [memoryview(_content(key, 0))]) for key in keys])

        with ThreadPoolExecutor(2, "kvtier-contract") as threads:
            list(threads.map(write, [first, second]))
        assert all(all(instance.read(keys)) for instance in (first, second) for keys in batches)

    def test_many_threads_at_once(self, one: _Instance) -> None:
        """As in the cache: two threads write, while eight probe and read the same keys."""
        batches = [one.keys(2, f"turn{turn}-") for turn in range(8)]
        contents = {key: _content(key, 0) for keys in batches for key in keys}

        def write() -> None:
            for keys in batches:
                one.store.put([Put(key, [memoryview(contents[key])]) for key in keys])

        def read(thread: int) -> None:
            targets = [(memoryview(bytearray(64)), one.page(2 * thread + index)) for index in range(2)]
            for keys in batches[thread:] + batches[:thread]:
                assert len(one.store.exists(keys)) == len(one.store.touch(keys)) == len(keys)
                found = one.store.get_each(keys, targets)
                for present, key, target in zip(found, keys, targets, strict=True):
                    is_right = b"".join(target) == contents[key]
                    assert is_right or not present, f"wrong bytes for {key}"

        with ThreadPoolExecutor(10, "kvtier-contract") as threads:
            for _ in range(2):  # The second time, every value is there.
                writes = [threads.submit(write) for _ in range(2)]
                for call in writes + [threads.submit(read, thread) for thread in range(8)]:
                    call.result()
        assert all(all(one.read(keys)) for keys in batches)

    def test_a_full_store_evicts_or_refuses(self, one: _Instance) -> None:
        if self.capacity_bytes is None:
            pytest.skip("the store has no bound")
        batches = [one.keys(4, f"fill{turn}-") for turn in range(self.capacity_bytes // (3 * _PAYLOAD_BYTES))]
        for keys in batches:
            assert len(one.put(keys)) == len(keys)
        assert 0 < sum(sum(one.read(keys)) for keys in batches) * _PAYLOAD_BYTES <= self.capacity_bytes
        if self.can_clear:
            one.store.clear(one.prefix)
            one.wait_until_it_works()

    def test_a_touched_chain_outlasts_a_flood(self, one: _Instance) -> None:
        if self.capacity_bytes is None or not self.evicts_by_use:
            pytest.skip("the store does not evict by use")
        hot, cold = one.keys(4, "hot"), one.keys(4, "cold")
        assert all(one.put(hot) + one.put(cold))
        for turn in range(self.capacity_bytes // (2 * _PAYLOAD_BYTES)):
            assert all(one.store.touch(hot))
            self.let_uses_count(one.store)
            one.put(one.keys(4, f"flood{turn}-"))
        assert all(one.read(hot)) and not all(one.store.exists(cold))

    def test_a_page_with_credit_goes_before_an_older_one(self, one: _Instance) -> None:
        if self.capacity_bytes is None or not one.store.takes_credit:
            pytest.skip("the store takes no credit")
        old, put, touched, renewed = (one.keys(2, name) for name in ("old", "put", "touched", "renewed"))
        assert all(one.put(old) + one.put(touched))
        assert all(one.put(put, credit_s=-3600) + one.put(renewed, credit_s=-3600))
        assert all(one.store.touch_with_credit(touched, -3600) + one.store.touch(renewed))
        self.let_uses_count(one.store)
        assert one.store.eviction_age_s is None
        for turn in range(self.capacity_bytes // _PAYLOAD_BYTES):
            one.put(one.keys(2, f"flood{turn}-"))
            if one.store.evicted_values >= 4:
                break
        assert one.store.exists(old + renewed + put + touched) == [True] * 4 + [False] * 4
        assert 3600 <= (one.store.eviction_age_s or 0) < 3600 + 10 * _TIMEOUT_S

    def test_notes_are_replaced_and_cleared_with_their_model(self, one: _Instance) -> None:
        ours, theirs = one.prefix + "name", one.prefix[:-1] + "0/name"
        assert one.store.get_note(ours) is None
        for key, note in (ours, b"first"), (theirs, b"other"), (ours, bytes(range(256)) * 128):
            one.store.put_note(key, note)
        if one.store.get_note(ours) is None:
            pytest.skip("the store keeps no notes")
        assert one.store.get_note(ours) == bytes(range(256)) * 128
        one.store.clear(one.prefix)
        assert (one.store.get_note(ours), one.store.get_note(theirs)) == (None, b"other")

    def test_a_listing_has_each_value_under_its_prefix(self, one: _Instance) -> None:
        ours = one.keys(4)
        theirs = [key.replace(one.prefix, one.prefix[:-1] + "0/") for key in ours]
        assert all(one.put(ours) + one.put(theirs))
        if (values := one.store.list_values(one.prefix)) is None:
            pytest.skip("the store cannot list its values")
        listed = sorted(values)
        assert [value.key for value in listed] == ours
        for _, size_bytes, used_s in listed:
            assert _PAYLOAD_BYTES < size_bytes < 2 * _PAYLOAD_BYTES
            assert used_s is None or abs(used_s - time.time()) < 10 * _TIMEOUT_S

    def let_uses_count(self, store: Backend) -> None:
        """Override this if the store's clock is coarse, or if uses reach it late."""

    @pytest.mark.parametrize("fault", ["dead", "frozen"])
    def test_a_sick_server_is_an_error_and_then_recovers(
        self, server: Server, one: _Instance, fault: str
    ) -> None:
        keys = one.keys(2)
        assert all(one.put(keys))
        harm, heal = (server.kill, server.start) if fault == "dead" else (server.freeze, server.thaw)
        calls: list[Callable[[], object]] = [
            lambda: one.store.exists(keys),
            lambda: one.store.touch(keys),
            lambda: one.read(keys),
            lambda: one.put(one.keys(2, "later")),
        ]
        harm()
        with ThreadPoolExecutor(1, "kvtier-contract") as thread:
            try:
                for call in calls:
                    with pytest.raises(BackendError):
                        thread.submit(call).result(_TIMEOUT_S)
            finally:
                heal()
        one.wait_until_it_works()
        one.read(keys)

    def test_info_holds_only_plain_facts(self, one: _Instance) -> None:
        for name, value in one.store.info().items():
            assert isinstance(value, int if name.endswith("_bytes") else str | int | float)
