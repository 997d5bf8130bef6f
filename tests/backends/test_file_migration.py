"""A file store of format 1 is migrated when it is opened."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from kvtier.backends.base import tenant_of
from kvtier.backends.file.rows import slot_cost, unpack
from kvtier.runtime.store.records import HEADER_BYTES, is_intact
from support import every_record
from support.stores import chain, disk_bytes, fetch, open_file

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
# Opens copies of a store, in a child for each, which is killed at its first, second, ... SQL statement.
KILLED_OPENERS = """
import itertools, os, shutil, signal, sqlite3, sys
from support.stores import open_file

def connect(*arguments, real=sqlite3.connect, **options):
    db = real(*arguments, **options)
    db.set_trace_callback(lambda _: next(countdown) or os.kill(os.getpid(), signal.SIGKILL))
    return db

sqlite3.connect = connect
for statement in itertools.count():
    shutil.copytree(sys.argv[1], path := f"{sys.argv[2]}/{statement}")
    if not (child := os.fork()):
        countdown = itertools.count(statement, -1)
        open_file(path, None)
        os._exit(0)
    if (status := os.waitpid(child, 0)[1]) != signal.SIGKILL:
        sys.exit(status != 0)
"""
# Writes chains until the store is refused, and prints the number of each that it has stored.
RELEASED_WRITER = """
import itertools, sys
import kvtier.backends
from kvtier.backends import BackendError, Context, Put
from kvtier.backends.registry import open_backend

assert kvtier.backends.__file__.startswith(sys.argv[2])
store = open_backend("file", {"path": sys.argv[1], "capacity": "1GiB"}, Context())
for number in itertools.count():
    keys = [f"kvtier/v1/m/{number}.{page}/0-1/0" for page in range(2)]
    try:
        if all(store.put([Put(key, [memoryview(key.encode().ljust(64))], i) for i, key in enumerate(keys)])):
            print(number, flush=True)
    except BackendError as error:
        if "upgrade kvtier" in str(error):
            break
store.close()
try:
    open_backend("file", {"path": sys.argv[1]}, Context())
except BackendError as error:
    sys.exit("upgrade kvtier" not in str(error))
sys.exit("it opened the migrated store")
"""


def query(path, statement):
    with closing(sqlite3.connect(next(path.rglob("index.sqlite")))) as db, db:
        return db.execute(statement).fetchall()


def layout(path):
    """Every table's columns, and the text of every index and trigger."""
    columns = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c ORDER BY 1, c.cid"
    others = "SELECT name, coalesce(sql, '') FROM sqlite_master WHERE type != 'table' ORDER BY 1"
    return query(path, columns), [(name, sql.split()) for name, sql in query(path, others)]


def expected_content(fixture, tmp_path):
    """Each value's size on the disk by key, as the index of format 1 has it."""
    shutil.copytree(fixture, copy := tmp_path / "unopened")
    pages = [unpack(blob) for (blob,) in query(copy, "SELECT records FROM pages")]
    return {key: slot_cost(slot[0]) for records in pages for key, slot in records.items()}


def assert_whole(path, expected):
    with closing(open_file(path, None)) as store:
        assert {value.key: value.size_bytes for value in store.list_values("")} == expected
        checked = store.verify(lambda key, value: is_intact(key, value[:HEADER_BYTES], value[HEADER_BYTES:]))
        assert checked == (len(expected), 0)
        assert store.tenants_bytes() == {
            tenant: sum(size for key, size in expected.items() if key.startswith(tenant))
            for tenant in set(map(tenant_of, expected)) - {""}
        }
    assert [folder.name for folder in path.glob("kvtier-*")] == ["kvtier-file-v2"]


@pytest.mark.parametrize("name", sorted(each.parent.name for each in FIXTURES.glob("*/kvtier-file-v1")))
def test_a_migrated_store_is_whole_and_has_the_tables_of_a_new_one(tmp_path, path, name):
    shutil.copytree(FIXTURES / name, path)
    assert_whole(path, expected_content(FIXTURES / name, tmp_path))
    open_file(tmp_path / "new").close()
    assert layout(path) == layout(tmp_path / "new")


def test_a_migration_keeps_the_order_of_eviction_and_the_true_last_uses(path):
    shutil.copytree(FIXTURES / "notes-v1", path)
    query(path, "INSERT INTO uses SELECT id, used + 1000 * position - 1 FROM pages WHERE id % 2")
    before = query(path, "SELECT id, used, max(used, coalesce(at, 0)) FROM pages LEFT JOIN uses USING (id)")
    assert any(used != true_use for _, used, true_use in before)
    open_file(path, None).close()
    assert sorted(query(path, "SELECT id, used, used - credit FROM pages")) == sorted(before)


def test_a_migrated_tenant_can_be_cleared(open_store, path):
    shutil.copytree(FIXTURES / "tenants-v1", path)
    store = open_store(None)
    assert all(store.put(later := chain("a", 4, length=320)))
    store.clear(*store.tenants_bytes())
    assert store.tenants_bytes() == {} and store.info()["records"] == len(later) and all(fetch(store, later))
    assert not any(b"KVTR" in file.read_bytes() for file in path.rglob("*.slots"))


def assert_no_kill_loses_anything(fixture, tmp_path):
    path = tmp_path / "killed"
    subprocess.run([sys.executable, "-c", KILLED_OPENERS, fixture, path], env=ENVIRONMENT, check=True)
    copies, expected = list(path.iterdir()), expected_content(fixture, tmp_path)
    assert {query(copy, "PRAGMA user_version")[0][0] for copy in copies} == {0, 2}
    for copy in copies:
        assert_whole(copy, expected)


@pytest.mark.slow
def test_a_kill_at_any_statement_of_the_migration_loses_nothing(tmp_path):
    assert_no_kill_loses_anything(FIXTURES / "tenants-v1", tmp_path)


def unpack_release(release, folder, *packages):
    """Put an earlier release's packages and `support` into a folder, and return the environment for it."""
    for prefix, paths in ("kvtier/", packages), ("", ["tests/support"]):
        command = ["git", "-C", ROOT, "archive", f"--prefix={prefix}", release, *paths]
        if not shutil.which("git") or (archive := subprocess.run(command, capture_output=True)).returncode:
            pytest.skip("this checkout has no history")
        subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
    (folder / "kvtier" / "__init__.py").touch()
    return os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{folder / 'tests'}"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "kinds"), [("83450e1", ["plain"]), ("6703418", list(every_record.KINDS))]
)
def test_all_that_a_release_stored_hits_and_that_release_then_leaves_it_alone(tmp_path, path, release, kinds):
    environment = unpack_release(release, tmp_path, "actors", "backends", "kernels", "runtime")
    command = [sys.executable, "-P", every_record.__file__, tmp_path, *kinds]
    written = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    assert written.stdout.split() == [str(tmp_path / "kvtier/runtime/__init__.py"), *["False"] * len(kinds)]
    assert_no_kill_loses_anything(path, tmp_path)
    open_file(path, None).close()
    size_bytes = disk_bytes(path)
    refused = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert refused.returncode and "upgrade kvtier" in refused.stderr and disk_bytes(path) == size_bytes
    assert [name for name in kinds if not every_record.KINDS[name](tmp_path)] == []


def test_processes_migrate_one_store_at_once(tmp_path, path):
    shutil.copytree(fixture := FIXTURES / "tenants-v1", path)
    script = "import sys; from support.stores import *; print(flush=True); input(); "
    script += "assert open_file(sys.argv[1], None).tenants_bytes()"
    openers = [
        subprocess.Popen([sys.executable, "-c", script, path], env=ENVIRONMENT, **PIPES) for _ in "abc"
    ]
    for opener in openers:
        opener.stdout.readline()
    for opener in openers:
        opener.stdin.write("\n")
    for opener in openers:
        opener.communicate(timeout=60)
        assert opener.returncode == 0
    assert_whole(path, expected_content(fixture, tmp_path))


@pytest.mark.parametrize("release", ["83450e1", "6703418"])
def test_an_earlier_release_that_is_writing_stops_and_leaves_the_store_whole(tmp_path, path, release):
    environment = unpack_release(release, tmp_path, "backends")
    command = [sys.executable, "-c", RELEASED_WRITER, path, tmp_path]
    with subprocess.Popen(command, env=environment, **PIPES) as writer:
        try:
            numbers = [int(writer.stdout.readline()) for _ in range(20)]
            with closing(open_file(path, None)) as store:
                assert all(store.put(own := chain("new", 2)))
                numbers += map(int, writer.stdout)
                assert writer.wait(60) == 0
        finally:
            writer.send_signal(signal.SIGKILL)
    with closing(open_file(path, None)) as store:
        keys = [f"kvtier/v1/m/{number}.{page}/0-1/0" for number in numbers for page in range(2)]
        targets = [[memoryview(bytearray(64))] for _ in keys]
        assert all(store.get(keys, targets) + fetch(store, own))
        assert [bytes(target).decode().strip() for (target,) in targets] == keys
