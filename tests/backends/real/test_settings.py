"""What is particular to each backend."""

import os
import subprocess
from contextlib import closing

import pytest

from kvtier.backends import BackendError, Context
from kvtier.backends.registry import open_backend
from support.store_servers import MooncakeMaster, SeaweedFS, Valkey, client, free_ports, program
from support.stores import LENGTH, chain, fetch, keys_of, open_file


def opened(name, context=None, **options):
    return closing(open_backend(name, options, context or Context()))


def failure(name, **options):
    with pytest.raises(BackendError) as caught:
        open_backend(name, options, Context())
    assert "\n" not in str(caught.value) and "hunter2" not in str(caught.value)
    return str(caught.value)


def test_valkey_with_tls_and_a_password(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([program("openssl"), *request.split(), "-keyout", key, "-out", certificate], check=True)
    arguments = ["--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"]
    with Valkey(tmp_path, *arguments, "--requirepass", "hunter2/#", tls=True) as server:
        place = f"127.0.0.1:{server.port}"
        with opened("valkey", url=f"valkeys://:hunter2%2F%23@{place}?ssl_ca_certs={certificate}") as store:
            assert all(store.put(chain("a", 2)) + fetch(store, chain("a", 2)))
            assert store.info()["location"] == f"valkeys://{place}"
        assert "Authentication" in failure(
            "valkey", url=f"valkeys://:hunter2@{place}?ssl_ca_certs={certificate}"
        )
        assert "CERTIFICATE_VERIFY_FAILED" in failure("valkey", url=f"valkeys://:hunter2%2F%23@{place}")
        other_name = f"valkeys://:hunter2%2F%23@localhost:{server.port}?ssl_ca_certs={certificate}"
        assert "mismatch" in failure("valkey", url=other_name)


@pytest.mark.parametrize(
    "url",
    [
        "hunter2",
        "http://:hunter2@127.0.0.1:{}",
        "valkey://:hunter2/#@127.0.0.1:{}",
        "valkey://127.0.0.1:{}?hunter2=1",
    ],
)
def test_valkey_refuses_a_bad_url_without_quoting_it(url):
    client("valkey")
    assert "option 'url': expected" in failure("valkey", url=url.format(*free_ports(1)))


def test_valkey_names_a_server_that_is_not_there():
    client("valkey")
    assert "check the option 'url'" in failure(
        "valkey", url=f"valkey://:hunter2@127.0.0.1:{free_ports(1)[0]}"
    )


def test_s3_makes_no_client_without_keys(monkeypatch):
    client("obstore")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID", raising=False)
    monkeypatch.setattr("kvtier.backends.s3.store.Bucket", None)
    assert "'access_key_id'" in failure("s3", bucket="kvcache")


def test_s3_checks_its_keys_at_the_start_and_takes_them_from_variables(tmp_path, monkeypatch):
    with SeaweedFS(tmp_path) as server:
        options = dict(server.options)
        assert "and the keys" in failure("s3", **options | {"secret_access_key": "hunter2"})
        assert "'bucket'" in failure("s3", **options | {"bucket": "absent"})
        for name in ("access_key_id", "secret_access_key"):
            monkeypatch.setenv(f"AWS_{name.upper()}", options.pop(name))
        with opened("s3", **options) as store:
            assert all(store.put(chain("a", 1)) + fetch(store, chain("a", 1)))


def test_mooncake_waits_for_a_segment(tmp_path):
    with MooncakeMaster(tmp_path) as server:
        options = server.options | {"check_server": True, "global_segment_size": 0, "start_timeout_s": 0.5}
        assert "listed no segment" in failure("mooncake", **options)
        with (
            opened("mooncake", **options | {"global_segment_size": "16MiB"}),
            opened("mooncake", **options) as store,
        ):
            assert all(store.put(chain("a", 1)) + fetch(store, chain("a", 1)))
    assert "'master_server_address': cannot reach" in failure("mooncake", **options)


def test_nixl_moves_the_bytes_and_shares_the_file_stores_format(path, monkeypatch):
    client("nixl")
    values = chain("a", 6)
    with opened("nixl", path=path) as store, closing(open_file(path)) as plain:
        with monkeypatch.context() as patch:
            patch.delattr(os, "preadv")
            assert all(store.put(values) + fetch(store, values))
        assert all(fetch(plain, values))
        os.truncate(next(path.rglob("*-1.slots")), LENGTH + 9000)
        assert fetch(store, values) == [index != 9 for index in range(12)], (
            "a short file fails only its value"
        )


def test_nixl_changes_the_stamps_before_a_write_and_reads_them_after_a_read(path, monkeypatch):
    client("nixl")
    old, new = chain("old", 1, heads=1), chain("new", 1, heads=1)
    with opened("nixl", path=path, capacity=200_000) as store, closing(open_file(path, 200_000)) as plain:
        files, slots = store._index.files, []
        move = files._move

        def overtaken_read(transfers, read):
            if transfers[0][2][0].nbytes == LENGTH:
                plain.put(new)
            return move(transfers, read)

        def overtaken_write(transfers, read):
            if transfers[0][2][0].nbytes == LENGTH:
                slots.append(plain._index.files.read(slot, [memoryview(bytearray(LENGTH))]))
            return move(transfers, read)

        store.put(old)
        monkeypatch.setattr(files, "_move", overtaken_read)
        assert fetch(store, old) == [False]
        ((_, slot),) = plain._index.scan()
        monkeypatch.setattr(files, "_move", overtaken_write)
        assert store.put(old) == [True] and slots == [False]


def test_nixl_follows_slot_files_that_were_deleted_and_made_again(path, caplog):
    client("nixl")
    with opened("nixl", path=path) as store, closing(open_file(path)) as plain:
        for turn in range(3):
            assert all(store.put(values := chain(turn, 6)) + fetch(store, values) + fetch(plain, values))
            for each in path.rglob("*.slots"):
                each.unlink()
    assert not caplog.records, "plain calls had to step in"


def test_lmcache_evicts_around_a_value_that_is_being_read():
    client("lmcache")
    from kvtier.backends.lmcache.client import object_key

    with opened("lmcache", capacity="1MiB") as store:
        store.put(read := chain("read", 1, heads=1))
        with store._reader.fetched([object_key(read[0].key)], LENGTH):
            for turn in range(8):
                assert all(store.put(chain(turn, 2)))
        assert all(fetch(store, read)) and not any(fetch(store, chain(0, 2)))


def test_aibrix_forgets_the_keys_that_s3fifo_evicted():
    client("aibrix_kvcache")
    with opened("aibrix", capacity=1000, eviction_policy="S3FIFO") as store:
        assert all(store.put(values := chain("a", 200, length=100)))
        assert store.exists(keys_of(values)) == fetch(store, values) == [False] * 390 + [True] * 10
        assert len(store._cache._eviction_policy._hashmap) <= 21
