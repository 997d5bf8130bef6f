"""Tenants in the file store: their totals, their expiry, and costs that other tenants do not raise."""

import random
import threading
import time
from collections import Counter
from dataclasses import replace

import pytest

from kvtier.backends import Put
from kvtier.backends.base import tenant_of
from kvtier.backends.file import store as file
from kvtier.backends.file import tenants
from kvtier.runtime.store.records import tenant_prefix
from kvtier.runtime.store.usage import TenantUsage
from support.cluster import eventually
from support.stores import assert_tells_changed_tenants_once, chain, fetch, file_contents, keys_of

NAMES = list("abcdefghijkl")


def prefix(tenant):
    return tenant_prefix(str(tenant), "")


def owned(tenant, name, pages=2, length=300, model="m", **fields):
    values = chain(name, pages, length=length, model=f"{prefix(tenant).split('/')[2]}/{model}")
    return [replace(value, **fields) for value in values]


def is_on_disk(path, values):
    return any(bytes(value.buffers[0]) in content for content in file_contents(path) for value in values)


@pytest.fixture
def quick_expiry(monkeypatch):
    monkeypatch.setattr(file, "_EXPIRY_INTERVAL_S", 0.01)


@pytest.mark.parametrize("kept_changes", [3, 1024])
def test_the_totals_follow_every_change_and_name_no_empty_tenant(open_store, monkeypatch, kept_changes):
    monkeypatch.setattr(tenants, "_KEPT_CHANGES", kept_changes)
    store, reader, choose = open_store(60_000), open_store(60_000), random.Random(0)
    usage, shown = TenantUsage(reader, ""), {}
    for _ in range(400):
        tenant, model, action = choose.choice(NAMES), choose.choice(["m", "n"]), choose.random()
        if action < 0.85:
            fields = {"replace": action < 0.2, "tenant_capacity_bytes": choose.choice([0, 100, 5000])}
            length = 300 if model == "m" else 700
            store.put(owned(tenant, choose.randrange(5), choose.randint(1, 4), length, model, **fields))
        elif action < 0.89:
            store.verify(lambda key, value: choose.random() < 0.8)
        elif action < 0.99:
            store.clear(choose.choice([prefix(tenant), f"{prefix(tenant)}{model}/", f"kvtier/v1/{model}/"]))
        else:
            store.erase()
        if choose.random() < 0.3:
            totals = Counter()
            for value in store.list_values(""):
                totals[tenant_of(value.key)] += value.size_bytes
            assert reader.tenants_bytes() == dict(totals)
            usage.refresh()
            changed = usage.take_changed()
            shown |= {name: usage.bytes_of(name) for name in (NAMES if changed is None else changed)}
            assert shown == {name: totals[prefix(name)] for name in NAMES}


def test_other_tenants_add_no_work_to_a_put_at_a_capacity_or_to_the_totals(open_store, tmp_path):
    def sqlite_steps(others):
        store, steps = open_store(path=tmp_path / str(others)), []
        for other in range(others):
            store.put([Put(f"{prefix(other)}m/page/0-1/0", [memoryview(b"value")])])
        for turn in range(6):
            store.put(owned("alice", turn, tenant_capacity_bytes=8000))
        (usage := TenantUsage(store, "")).refresh()
        for db in store._index._connections._dbs.values():
            db.set_progress_handler(lambda: steps.append(1), 1)
        assert all(store.put(owned("alice", "last", tenant_capacity_bytes=8000)))
        usage.refresh()
        assert 0 < usage.bytes_of("alice") <= 8000 and store.info()["records"] == others + 8
        return len(steps)

    assert sqlite_steps(300) < 1.2 * sqlite_steps(10)


@pytest.mark.usefixtures("quick_expiry")
def test_expiry_overwrites_only_what_is_older_than_its_tenants_ttl(open_store, path):
    writer, now_s = open_store(), time.time()
    old, renewed = owned("alice", "old", 600, born_unix_s=now_s - 900), owned("alice", "renewed")
    kept = [owned("alice", "new", born_unix_s=now_s - 100), owned("bob", "old", born_unix_s=now_s - 900)]
    writer.put([replace(value, born_unix_s=now_s - 900) for value in renewed])
    writer.put([replace(value, born_unix_s=now_s, replace=True) for value in renewed])
    for values in (old, *kept, plain := chain("a", 2, length=300)):
        writer.put(values)
    writer.put([replace(value, born_unix_s=now_s) for value in old[:2]])  # It is there, so it keeps its age.
    assert is_on_disk(path, old[:2])
    writer.set_tenant_ttls({prefix("alice"): 500, prefix("bob"): None})
    eventually(lambda: not any(writer.exists(keys_of(old))) and not is_on_disk(path, old))
    assert all(fetch(writer, [*kept[0], *kept[1], *renewed, *plain]))


def test_a_ttl_that_was_raised_or_lifted_spares_older_pages(open_store, monkeypatch):
    monkeypatch.setattr(file, "_EXPIRY_INTERVAL_S", 3600)
    store, ttls_s = open_store(), {"raised": 5000, "lifted": None, "same": 500}
    for turn in (dict.fromkeys(ttls_s, 500), ttls_s):
        store.set_tenant_ttls({prefix(tenant): ttl_s for tenant, ttl_s in turn.items()})
        for tenant in ttls_s:
            store.put(owned(tenant, "old", born_unix_s=time.time() - 900))
    store._index.erase_expired(threading.Event())
    assert set(store.tenants_bytes()) == {prefix("raised"), prefix("lifted")}


@pytest.mark.usefixtures("quick_expiry")
@pytest.mark.parametrize("how", ["its capacity", "a clear of the model"])
def test_bytes_that_a_tenant_lost_earlier_are_overwritten_too(open_store, path, how):
    store, lost = open_store(), owned("alice", "lost", 4)
    store.put(lost)
    store.put(last := chain("a", 1, length=300, model="other"))  # So that the files cannot just be cut.
    if how == "its capacity":
        store.put(owned("alice", "small", 1, tenant_capacity_bytes=2000))
    else:
        store.clear("kvtier/v1/m/")
    eventually(lambda: not is_on_disk(path, lost))
    assert all(fetch(store, last))


def test_changes_to_tenants_bytes_are_told_once(open_store):
    assert_tells_changed_tenants_once(open_store())
