"""A stack of more levels than the options make."""

from itertools import takewhile
from random import Random

import pytest

from kvtier.backends import Context
from kvtier.backends.base import Put
from kvtier.runtime.faults import Fault
from kvtier.runtime.store import stack as stack_module
from kvtier.runtime.store.stack import Stack
from kvtier.runtime.store.store import RecordStore
from kvtier.runtime.store.task import StoreTask
from support.cluster import eventually


@pytest.fixture
def stack(tmp_path, monkeypatch):
    monkeypatch.setattr(stack_module, "_SHARED_ANSWER_S", 3600)
    context = Context(page_lengths=(8,))
    levels = [RecordStore("file", {"path": tmp_path / name, "capacity": "1MiB"}, context) for name in "abc"]
    yield Stack(levels)
    Stack(levels).close(30)


def keys(pages):
    return [f"kvtier/v1/m/{page}/0-0/0" for page in pages]


def run(action, pages, buffers=None):
    """The task's good pages, its fault, and how many pages the front levels supplied."""
    ends = []
    buffers = buffers or [memoryview(bytearray([page] * 8)) for page in range(pages.stop)]
    task = StoreTask(pages, keys, lambda some: buffers[some.start : some.stop], lambda *end: ends.append(end))
    action(task)
    good, _, fault = eventually(lambda: next((end for end in ends if end[1]), None))
    return good, fault, task.front_pages


def held(stack):
    return [[page for page in range(9) if level.backend.exists(keys([page]))[0]] for level in stack.levels]


def test_each_level_goes_on_where_another_stopped_and_nearer_ones_get_copies(stack):
    for depth, pages in [
        (0, range(2)),
        (2, range(2, 4)),
        (1, range(4, 5)),
        (0, range(5, 6)),
        (1, range(7, 8)),
    ]:
        run(stack.levels[depth].write, pages)
    assert run(stack.probe, range(9)) == (6, Fault.MISSING, 4)
    assert run(stack.search, range(9))[:2] == (8, Fault.NONE)
    buffers = [memoryview(bytearray(8)) for _ in range(9)]
    assert run(stack.read, range(9), buffers) == (6, Fault.MISSING, 4)
    assert [bytes(buffer) for buffer in buffers[:6]] == [bytes([page] * 8) for page in range(6)]
    eventually(lambda: held(stack) == [[0, 1, 2, 3, 4, 5], [2, 3, 4, 7], [2, 3]])


def test_a_write_reaches_every_level_and_a_touch_finds_what_any_has_lost(stack):
    assert run(stack.write, range(3))[0] == 3 and held(stack) == [[0, 1, 2]] * 3
    stack.levels[1].backend.clear("kvtier/v1/m/1/")
    assert run(stack.touch, range(3))[:2] == (1, Fault.MISSING)


@pytest.mark.parametrize("seed", range(25))
def test_a_read_gets_every_leading_page_that_some_level_has_intact(stack, seed):
    random, found = Random(seed), {}
    for depth, level in enumerate(stack.levels):
        for page in range(9):
            if (draw := random.random()) < 0.55:
                run(level.write, range(page, page + 1))
                found.setdefault(page, set()).add(depth)
            elif draw < 0.7 and seed % 2:
                size = level.format.value_lengths((8,))[0]
                level.backend.put([Put(*keys([page]), [memoryview(random.randbytes(size))])])
    start = random.randrange(3)
    intact = list(takewhile(found.__contains__, range(start, 9)))
    probed = run(stack.probe, range(start, 9))[0]
    assert probed >= len(intact) if seed % 2 else probed == len(intact)  # a probe cannot see damage
    buffers = [memoryview(bytearray(8)) for _ in range(9)]
    good, _, from_fronts = run(stack.read, range(start, 9), buffers)
    assert good == len(intact)
    assert [bytes(buffers[page]) for page in intact] == [bytes([page] * 8) for page in intact]
    assert sum(2 not in found[page] for page in intact) <= from_fronts
    assert from_fronts <= sum(found[page] != {2} for page in intact)
