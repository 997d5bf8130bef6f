"""Values for the tests of stores."""

import random
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from kvtier.backends import Context, Put
from kvtier.backends.registry import open_backend
from kvtier.runtime.store.records import make_header

LENGTH = 70_000


def open_file(path, capacity="64MiB"):
    return open_backend("file", {"path": path} | ({"capacity": capacity} if capacity else {}), Context())


def content(key, length=LENGTH):
    return (random.Random(key).randbytes(251) * (length // 251 + 1))[:length]


def chain(name, pages, heads=2, length=LENGTH, model="m", first=0):
    keys = [(f"kvtier/v1/{model}/{name}.{p}/0-1/{h}", p) for p in range(first, pages) for h in range(heads)]
    return [Put(key, [memoryview(content(key, length))], position) for key, position in keys]


class Ancestry(Sequence):
    """The keys of `chain(name, pages)`. It counts how many were named."""

    def __init__(self, name, pages):
        self._name, self._places, self.named = name, range(2 * pages), 0

    def __len__(self):
        return len(self._places)

    def __getitem__(self, index):
        if isinstance(index, slice):
            return [self[place] for place in self._places[index]]
        page, head = divmod(self._places[index], 2)
        self.named += 1
        return f"kvtier/v1/m/{self._name}.{page}/0-1/{head}"


def framed(values):
    return [
        Put(v.key, [memoryview(make_header(v.key, v.buffers[0]) + v.buffers[0])], v.position) for v in values
    ]


def keys_of(values):
    return [value.key for value in values]


def fetch(store, values):
    """Which of these values the store gives back. Fails if it gives other bytes."""
    targets = [[memoryview(bytearray(value.buffers[0].nbytes))] for value in values]
    found = store.get(keys_of(values), targets)
    for value, (target,), present in zip(values, targets, found, strict=True):
        assert not present or bytes(target) == bytes(value.buffers[0]), f"wrong bytes for {value.key}"
    return found


def disk_bytes(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def file_contents(path):
    """Yields each file's bytes, but for files that vanish meanwhile.

    Another process reads the indexes, as closing one here would drop the locks of this process's stores.
    """
    for file in list(path.rglob("*")):
        if file.name.startswith("index.sqlite"):
            yield subprocess.run(["cat", file], capture_output=True).stdout
        elif file.is_file():
            with suppress(FileNotFoundError):
                yield file.read_bytes()


def assert_evicts_oldest_leaves(store, capacity_pages, after_read=lambda: None):
    """Grows and reads a random forest in `store`, and beside it in a plain model that evicts page by page."""
    choose, values, parents, used = random.Random(0), {}, {}, {}

    def path_to(page):
        return [*path_to(parents[page]), page] if page else []

    for turn in range(300):
        parent = choose.choice([None, *used])
        earlier = [value for page in path_to(parent) for value in values[page]]
        if choose.random() < 0.3:
            assert all(fetch(store, earlier))
            after_read()
            used.update(dict.fromkeys(path_to(parent), turn))
            continue
        first = len(earlier) // 2
        new = chain(turn, min(capacity_pages, first + choose.randint(1, 5)), first=first)
        assert all(store.put(new, keys_of(earlier)))
        for position in range(len(new) // 2):
            page = (turn, position)
            values[page], parents[page], used[page] = new[2 * position : 2 * position + 2], parent, turn
            parent = page
        while len(used) > capacity_pages:
            del used[min(used.keys() - {parents[page] for page in used}, key=used.get)]
        recent = list(values)[-60:] + list(used)
        assert store.exists([values[page][0].key for page in recent]) == [page in used for page in recent]


def assert_tells_changed_tenants_once(store):
    store.changed_tenants_bytes()
    assert store.changed_tenants_bytes() == {}
    for name in ("alice", "bob"):
        tenant = f"kvtier/v1/tenant-{name}/"
        assert all(store.put(chain("a", 1, model=f"tenant-{name}/m")))
        assert store.changed_tenants_bytes() == {tenant: store.tenants_bytes()[tenant]}
    store.clear(tenant)
    assert store.changed_tenants_bytes() == {tenant: 0} and tenant not in store.tenants_bytes()
    assert store.changed_tenants_bytes() == {}


def use_at_random(stores, lengths, calls):
    """A thread for each store puts, replaces, reads and clears a few chains. Fails on wrong bytes."""

    def use(seed):
        store, choose = stores[seed], random.Random(seed)
        for _ in range(calls):
            length = choose.choice(lengths)
            values = chain(choose.randrange(12), choose.randint(1, 4), length=length, model=length)
            action = choose.random()
            if action < 0.55:
                store.put([replace(value, replace=action < 0.1) for value in values])
            elif action < 0.97:
                fetch(store, values)
            else:
                store.clear(f"kvtier/v1/{length}/")

    with ThreadPoolExecutor(len(stores)) as threads:
        list(threads.map(use, range(len(stores))))
