"""A cache whose store has an `encryption_key_file`."""

import logging
import os
from contextlib import closing

import pytest

from kvtier.actors.cli.store import main as store_command
from kvtier.backends import Put
from kvtier.runtime import Cache, CacheError
from kvtier.runtime.operations import SetStorage
from kvtier.runtime.store.records import HEADER_BYTES, make_header
from support.cluster import prompt
from support.engine import SPEC, assert_idle, config, forget, serve, true_kv, with_options
from support.stores import open_file

A, KEY = prompt(33), "0123456789abcdef" * 4


def sealed(folder, key=KEY):
    (file := folder / "key").write_bytes(key if isinstance(key, bytes) else key.encode())
    return Cache(SPEC, with_options(folder, {"encryption_key_file": file}), model_id="m")


def records(folder):
    found = {}
    with closing(open_file(folder / "store")) as store:
        store.verify(lambda key, value: found.setdefault(key, bytes(value)))
    return found


def test_the_store_shows_neither_kv_nor_the_names_of_a_guessed_prompt(tmp_path):
    (plain := tmp_path / "plain").mkdir()
    with Cache(SPEC, config(plain), model_id="m") as clear, sealed(tmp_path) as cache:
        assert serve(clear, A) == serve(cache, A) == (0, 0, 0)
    with sealed(tmp_path) as cache:
        assert serve(cache, A) == (0, 0, 32)
        assert_idle(cache)

    def everything(folder):
        return b"".join(file.read_bytes() for file in (folder / "store").rglob("*") if file.is_file())

    secrets = [true_kv(SPEC, A)[0][0][0, 0].numpy().tobytes()]
    secrets += [part.encode() for key in records(plain) for part in key.split("/")[2:4]]
    assert all(secret in everything(plain) for secret in secrets)
    assert not any(secret in everything(tmp_path) for secret in [*secrets, KEY.encode(), bytes.fromhex(KEY)])
    assert len({value[-12:] for value in records(tmp_path).values()}) == 16, "a nonce was used twice"
    assert (
        store_command(["verify", f'--hicache-storage-backend-extra-config={{"path": "{tmp_path}/store"}}'])
        == 0
    )


def test_another_key_or_none_is_a_miss_and_destroys_nothing(tmp_path):
    with sealed(tmp_path) as cache:
        serve(cache, A)
    before = records(tmp_path)
    for make in (lambda: sealed(tmp_path, "f" * 64), lambda: Cache(SPEC, config(tmp_path), model_id="m")):
        with make() as cache:
            assert serve(cache, A, world="other") == (0, 0, 0)
            assert cache.drain() == assert_idle(cache)["storage"]["corrupt"] == 0
            cache.clear_storage()
    assert records(tmp_path) == before
    with sealed(tmp_path) as cache:
        assert serve(cache, A) == (0, 0, 32)


@pytest.mark.parametrize("forgery", ["ciphertext", "tag", "nonce", "another record"])
def test_a_record_that_is_replaced_with_a_valid_checksum_is_a_miss_and_is_mended(tmp_path, forgery):
    with sealed(tmp_path) as cache:
        serve(cache, prompt(5))
        forget(cache)
        (key, value), (_, other) = records(tmp_path).items()
        body = bytearray((other if forgery == "another record" else value)[HEADER_BYTES:])
        if forgery != "another record":
            body[{"ciphertext": 0, "tag": -13, "nonce": -1}[forgery]] ^= 1
        with closing(open_file(tmp_path / "store")) as store:
            assert store.put(
                [Put(key, [memoryview(make_header(key, memoryview(body)) + body)], replace=True)]
            )
        assert serve(cache, prompt(5)) == (0, 0, 0)
        forget(cache)
        assert serve(cache, prompt(5)) == (0, 0, 4)
        assert assert_idle(cache)["storage"]["corrupt"] == 1


@pytest.mark.parametrize(
    "content", [f"{KEY}\n", f" {KEY.upper()}\r\n\r\n", KEY.encode("utf-8-sig"), f"{KEY}\r\n".encode("utf-16")]
)
def test_a_key_file_may_be_saved_in_any_usual_way(tmp_path, content):
    with sealed(tmp_path) as cache:
        serve(cache, A)
    with sealed(tmp_path, content) as cache:
        assert serve(cache, A) == (0, 0, 32)


@pytest.mark.parametrize("content", ["", KEY[1:], KEY + "0", f"{KEY}\n{KEY}", b"\xff" * 32, KEY + " " * 5000])
def test_a_file_that_holds_no_key_is_refused_and_not_quoted(tmp_path, content, caplog):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(CacheError, match=r"encryption_key_file.*64 hex digits") as refusal:
        sealed(tmp_path, content)
    assert KEY[1:20] not in str(refusal.value) + caplog.text and not (tmp_path / "store").exists()


def test_a_name_that_is_no_file_is_refused_and_not_quoted(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in (KEY, "No such file"), (tmp_path, "regular file"), (tmp_path / "pipe", "regular file"):
        with pytest.raises(CacheError, match=f"encryption_key_file.*{cause}") as refusal:
            Cache(SPEC, with_options(tmp_path, {"encryption_key_file": name}), model_id="m")
        assert KEY not in str(refusal.value)


def test_the_key_follows_to_another_backend(tmp_path):
    with sealed(tmp_path) as cache:
        serve(cache, A)
        forget(cache)
        options = {"module_path": "kvtier.backends.file.store", "class_name": "FileStore"}
        options |= config(tmp_path).hicache_storage_backend_extra_config
        cache.submit(
            SetStorage(settings={"hicache_storage_backend": "dynamic"}, option_changes=options)
        ).wait(30)
        assert serve(cache, A) == (0, 0, 32)


def test_new_options_keep_the_key_unless_they_unset_it(tmp_path):
    with sealed(tmp_path) as cache:
        serve(cache, A)
        forget(cache)
        options = config(tmp_path).hicache_storage_backend_extra_config
        cache.set_storage(hicache_storage_backend_extra_config=options | {"capacity": "65MiB"})
        assert cache.lookup(A)["storage"] == 32
        cache.set_storage(hicache_storage_backend_extra_config=options | {"encryption_key_file": None})
        assert cache.lookup(A)["storage"] == 0


def test_a_misspelled_option_is_matched_with_its_name(tmp_path):
    with pytest.raises(CacheError, match="Did you mean 'encryption_key_file'"):
        Cache(SPEC, with_options(tmp_path, {"encryption_keyfile": "key"}), model_id="m")
