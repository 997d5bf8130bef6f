"""Bytes that are no KV, such as an encoded image, in the store."""

import random

from kvtier.runtime.operations import ClearStorage, GetBlob, Namespace, PutBlob, SetModelId


def put(cache, data, salt=""):
    return cache.submit(PutBlob(namespace=Namespace(salt), name=b"name", data=data)).wait(30)


def get(cache, salt="", name=b"name"):
    return cache.submit(GetBlob(namespace=Namespace(salt), name=name)).wait(30)


def test_a_blob_comes_back_whole_and_only_to_its_model_and_salt(make_cache):
    cache = make_cache()
    blobs = {str(size): random.Random(size).randbytes(size) for size in (0, 1, 488, 489, 100_000)}
    assert all(put(cache, data, salt) for salt, data in blobs.items())
    cache = make_cache()
    assert {salt: get(cache, salt) for salt in blobs} == blobs
    assert get(cache, "other") is get(cache, "1", b"other") is None
    cache.submit(SetModelId(model_id="other")).wait(30)
    assert get(cache, "1") is None


def test_two_writers_never_mix_and_a_damaged_blob_is_a_miss(make_cache, tmp_path):
    cache, versions = make_cache(), [bytes([value]) * 3000 for value in (1, 2)]
    assert all(put(cache, data) for data in versions)
    assert get(cache) in versions
    for file in tmp_path.rglob("*.slots"):
        file.write_bytes(
            file.read_bytes().replace(b"\1" * 250, b"\3" * 250).replace(b"\2" * 250, b"\3" * 250)
        )
    assert get(cache) is None
    for _ in range(2):  # a read gets to the damage in later pages only once the first is mended
        assert put(cache, versions[0])
        found = get(cache)
    assert found == versions[0]
    cache.submit(ClearStorage()).wait(30)
    assert get(cache) is None


def test_without_a_store_nothing_is_kept(make_cache):
    cache = make_cache(hicache_storage_backend="none", hicache_storage_backend_extra_config={})
    assert not put(cache, b"data") and get(cache) is None
