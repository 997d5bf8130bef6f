import os
import shutil
import stat
from pathlib import Path

import pytest

from kvtier.backends import BackendError, Context
from kvtier.backends.registry import open_backend
from kvtier.runtime.store.records import HEADER_BYTES, is_intact, model_prefix, record_keys
from support.stores import chain, content, fetch


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_the_store_is_private_and_tagged_under_any_umask(open_store, path):
    umask = os.umask(0)
    try:
        open_store().put(chain("a", 2))
    finally:
        os.umask(umask)
    assert {mode(each) for each in [path, *path.rglob("*")] if each.is_dir()} == {0o700}
    assert {mode(each) for each in path.rglob("*") if each.is_file()} == {0o600}
    assert (path / "CACHEDIR.TAG").read_text().startswith("Signature: 8a477f597d28d172789f06886806bc55")


def test_the_default_is_in_the_cache_folder_and_outlives_a_cleaner(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    store = open_backend("file", {}, Context())
    assert store.info()["location"] == str(tmp_path / "kvtier")
    assert 0 < store.info()["capacity_bytes"] <= min(10 << 30, shutil.disk_usage(tmp_path).total // 10 + 1)
    shutil.rmtree(tmp_path / "kvtier")
    assert all(store.put(chain("a", 1)) + fetch(store, chain("a", 1)))
    store.close()


def test_other_files_in_the_folder_are_left_alone(open_store, path):
    path.mkdir()
    path.chmod(0o755)
    theirs = [path / name for name in ("notes.txt", "index.sqlite", "70000-0.slots")]
    for each in theirs:
        each.write_text("theirs")
    store = open_store()
    theirs.append(path / "kvtier-file-v2" / "notes.txt")
    theirs[-1].write_text("theirs")
    store.put(chain("a", 2))
    store.erase()
    assert [each.read_text() for each in theirs] == ["theirs"] * 4
    assert mode(path) == 0o755
    assert not (path / "CACHEDIR.TAG").exists(), "it would hide their files from backups"


def test_a_path_may_be_any_text(open_store, tmp_path):
    store = open_store(path=tmp_path / "a b?mode=ro#%41 é\n")
    assert all(store.put(chain("a", 1)) + fetch(store, chain("a", 1)))
    assert len(list(tmp_path.iterdir())) == 1


def test_a_newer_format_is_refused_and_left_whole(open_store, path):
    (path / "kvtier-file-v3").mkdir(parents=True)
    with pytest.raises(BackendError, match=r"format 3.*upgrade kvtier"):
        open_store()
    assert [each.name for each in path.rglob("*")] == ["kvtier-file-v3"]


def test_a_link_in_place_of_its_own_folder_is_refused(open_store, path, tmp_path):
    path.mkdir()
    (tmp_path / "elsewhere").mkdir()
    (path / "kvtier-file-v2").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(BackendError, match="is a link"):
        open_store()
    assert not list((tmp_path / "elsewhere").iterdir())


def test_an_unusable_path_is_named(open_store, path):
    path.write_text("a file")
    with pytest.raises(BackendError, match=r"store/below': Not a directory; choose another 'path'"):
        open_store(path=path / "below")


def test_a_store_of_format_1_can_be_read_and_written(open_store, path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "store-v1", path)
    store = open_store(None)
    keys = record_keys(model_prefix("fixture", "tag"), [bytes([p]) * 32 for p in (0, 1)], 0, 2, [0, 1])
    targets = [[memoryview(bytearray(HEADER_BYTES)), memoryview(bytearray(100))] for _ in keys]
    assert all(store.get(keys, targets))
    for key, (header, payload) in zip(keys, targets, strict=True):
        assert is_intact(key, header, payload) and payload == content(key, 100)
    assert all(store.put(chain("a", 1)) + fetch(store, chain("a", 1)))
