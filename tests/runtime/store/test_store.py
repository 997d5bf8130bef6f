"""The record store by itself, over plain keys and buffers."""

import subprocess
import sys
import threading
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from kvtier.backends import Backend, Context
from kvtier.backends.buffers import scatter
from kvtier.runtime.faults import HUNG_S, Fault
from kvtier.runtime.store import lanes
from kvtier.runtime.store.store import RecordStore
from kvtier.runtime.store.task import StoreTask

HEADS, RECORD_BYTES = 2, 8


class Memory(Backend):
    """Notes each call, and runs `before` ahead of it."""

    batch_keys = 20
    wants_ancestors = True

    def __init__(self, options, context):
        self.values, self.calls, self.before = {}, [], lambda call: None

    def _note(self, call, keys):
        self.calls.append((call, list(keys)))
        self.before(call)
        return [key in self.values for key in keys]

    def exists(self, keys):
        return self._note("exists", keys)

    def touch(self, keys):
        return self._note("touch", keys)

    def get(self, keys, targets):
        self._note("get", keys)
        return [scatter(self.values.get(key), buffers) for key, buffers in zip(keys, targets, strict=True)]

    def put(self, values, ancestors=()):
        self._note("put", [value.key for value in values])
        self.parent = ancestors[-HEADS:]
        self.values.update({value.key: b"".join(value.buffers) for value in values})
        return [True] * len(values)

    def clear(self, prefix):
        raise NotImplementedError


@pytest.fixture
def bugs():
    return []


@pytest.fixture
def store(bugs):
    options = {"module_path": __name__, "class_name": "Memory"}
    store = RecordStore(
        "dynamic", options, Context(page_lengths=(RECORD_BYTES,) * HEADS), on_error=bugs.append
    )
    yield store
    store.close(10)


def keys(pages):
    return [f"chain/{page}/0-0/{head}" for page in pages for head in range(HEADS)]


def start(action, pages, keys=keys):
    """A future of the task's good pages and its fault."""
    ended = Future()

    def payloads(some):
        return [memoryview(bytearray(RECORD_BYTES)) for _ in range(len(some) * HEADS)]

    action(
        StoreTask(pages, keys, payloads, lambda good, over, fault: over and ended.set_result((good, fault)))
    )
    return ended


def run(*arguments):
    return start(*arguments).result(30)


def sent(store, call):
    return [key for name, some in store.backend.calls if name == call for key in some]


@pytest.mark.parametrize("action", ["probe", "touch", "read"])
@pytest.mark.parametrize("gap", [0, 7, 8, 10, 34])
def test_good_pages_stop_at_the_first_that_lacks_a_record(store, action, gap):
    assert run(store.write, range(35)) == run(getattr(store, action), range(35)) == (35, Fault.NONE)
    del store.backend.values[keys([gap])[-1]]
    assert run(getattr(store, action), range(35)) == (gap, Fault.MISSING)
    assert max(len(some) for _, some in store.backend.calls) == Memory.batch_keys


@pytest.mark.parametrize("action", ["probe", "touch", "read", "write"])
def test_a_task_without_pages_ends(store, action):
    assert run(getattr(store, action), range(0)) == (0, Fault.NONE)


def test_a_write_uses_the_pages_that_it_skips(store):
    run(store.write, range(3))
    store.backend.calls.clear()
    assert run(store.write, range(5)) == (5, Fault.NONE)
    assert sent(store, "touch") == keys(range(5)) and sent(store, "put") == keys(range(3, 5))


def test_a_write_makes_no_keys_for_ancestors_that_the_store_does_not_read(store):
    asked = set()
    pages = range(1_000_000, 1_000_004)
    assert run(store.write, pages, lambda some: asked.update(some) or keys(some)) == (4, Fault.NONE)
    assert asked == {999_999, *pages} and store.backend.parent == keys([999_999])


def test_touches_that_hang_hold_up_nothing(store):
    run(store.write, range(3))
    thaw = threading.Event()
    store.backend.before = lambda call: call == "touch" and thaw.wait(30)
    touches = [start(store.touch, range(3)) for _ in range(20)]
    assert run(store.probe, range(3)) == run(store.read, range(3)) == (3, Fault.NONE)
    assert not any(touch.done() for touch in touches)
    thaw.set()
    assert {touch.result(30) for touch in touches} == {(3, Fault.NONE)}


def test_a_backends_exception_is_a_failure_and_ours_is_reported(store, bugs):
    store.backend.before = lambda call: 1 / 0
    assert run(store.touch, range(3)) == run(store.read, range(3)) == (0, Fault.FAILED)
    store.backend.exists = lambda keys: [True]
    assert run(store.probe, range(3)) == (0, Fault.FAILED)
    assert store.errors == 3 and not bugs
    assert run(store.write, range(3), lambda pages: {}["planted"]) == (0, Fault.FAILED)
    assert store.errors == 3 and [type(bug) for bug in bugs] == [KeyError]


def test_it_loads_neither_torch_nor_the_core():
    code = "import sys, kvtier.runtime.store.store; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, check=True)
    assert not {"torch", "kvtier.runtime.core", "kvtier.runtime.spec"} & set(loaded.stdout.split())


def test_each_call_of_a_long_probe_is_timed_by_itself(store, monkeypatch):
    run(store.write, range(100))
    clock = SimpleNamespace(now_s=0, monotonic=lambda: clock.now_s)
    monkeypatch.setattr(lanes, "time", clock)

    def almost_hang(call):
        clock.now_s += HUNG_S - 1
        store.sweep()

    store.backend.before = almost_hang
    assert run(store.probe, range(100)) == run(store.touch, range(100)) == (100, Fault.NONE)
    assert clock.now_s > 10 * HUNG_S and not store.errors


@pytest.mark.parametrize("stored", [0, 1, 2, 9, 100, 511, 999, 1000])
def test_a_store_that_is_asked_key_by_key_is_probed_in_few_calls(store, stored):
    store.backend.asks_key_by_key = True
    store.backend.values = dict.fromkeys(keys(range(stored)))
    assert run(store.probe, range(1000)) == (stored, Fault.MISSING if stored < 1000 else Fault.NONE)
    assert len(store.backend.calls) <= 4 and len(sent(store, "exists")) <= 62
