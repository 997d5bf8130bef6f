"""What is particular to each backend."""

import os
import subprocess
from contextlib import closing

import pytest

from kvtier.backends import BackendError, Context, Put
from kvtier.backends.registry import open_backend
from support.store_servers import MooncakeMaster, SeaweedFS, Valkey, client, free_ports, program
from support.stores import LENGTH, chain, disk_bytes, fetch, keys_of, open_file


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
    monkeypatch.setattr("kvtier.backends.s3.Bucket", None)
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


def test_mooncake_moves_payloads_in_place_and_only_through_registered_memory(tmp_path, monkeypatch):
    """RDMA needs the registration and TCP does not, so only a look at the calls can show it."""
    with MooncakeMaster(tmp_path) as server:
        from kvtier.backends import mooncake
        from kvtier.backends.buffers import address_of

        registered, used = [], []

        class Watched(mooncake.MooncakeDistributedStore):
            def register_buffer(self, address, size):
                registered.append((address, address + size))
                return super().register_buffer(address, size)

            def batch_put_from_multi_buffers(self, keys, addresses, sizes):
                used.extend(zip(addresses[0], sizes[0], strict=True))
                return super().batch_put_from_multi_buffers(keys, addresses, sizes)

            def batch_get_into_multi_buffers(self, keys, addresses, sizes):
                used.extend(zip(addresses[0], sizes[0], strict=True))
                return super().batch_get_into_multi_buffers(keys, addresses, sizes)

        monkeypatch.setattr(mooncake, "MooncakeDistributedStore", Watched)
        pool, header = memoryview(bytearray(os.urandom(2 * LENGTH))), memoryview(bytearray(6))
        with opened("mooncake", Context(pool=pool), **server.options, global_segment_size="16MiB") as store:
            assert store.put([Put("key", [memoryview(b"header"), pool[:LENGTH]])]) == [True]
            assert store.get(["key"], [[header, pool[LENGTH:]]]) == [True]
    assert header == b"header" and pool[:LENGTH] == pool[LENGTH:]
    assert [address for address, _ in used[1::2]] == [address_of(pool), address_of(pool) + LENGTH]
    assert all(any(start <= at and at + size <= end for start, end in registered) for at, size in used)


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


@pytest.fixture
def open_hf3fs(tmp_path):
    with Valkey(tmp_path) as server:
        options = server.options | {"capacity": 1_500_000}  # Ten pages of two heads.
        yield lambda path=tmp_path / "3fs": open_backend("hf3fs", options | {"path": path}, Context())


def test_hf3fs_evicts_the_tail_of_the_least_recently_used_chain(open_hf3fs, tmp_path):
    store, first, second = open_hf3fs(), chain("first", 5), chain("second", 5)
    store.put(first)
    store.put(second[4:], keys_of(second[:4]))
    store.put(second[:4])
    store.close()
    (tmp_path / "elsewhere").symlink_to(tmp_path / "3fs")
    store = open_hf3fs(tmp_path / "elsewhere")
    assert all(fetch(store, first))
    for count in range(1, 6):
        assert all(store.put(chain(count, 1)))
        assert store.exists(keys_of(first + second)) == [True] * (20 - 2 * count) + [False] * 2 * count
    assert store.info()["used_bytes"] <= disk_bytes(tmp_path / "3fs") <= 1_500_000


def test_hf3fs_takes_back_the_slots_of_a_dead_writer(open_hf3fs, monkeypatch):
    from kvtier.backends.pages import group_by_page

    store = open_hf3fs()
    with monkeypatch.context() as patch:
        patch.setattr("kvtier.backends.hf3fs_index._RESERVATION_S", 0)
        stamp, slots, _ = store._index.reserve(group_by_page(chain("dead", 10), []))
    assert len(slots) == 20
    assert all(store.put(chain("a", 10)) + fetch(store, chain("a", 10)))
    assert not store._index.confirm(stamp)


def test_hf3fs_keeps_no_write_that_was_in_flight_during_a_clear(open_hf3fs, monkeypatch):
    store, write = open_hf3fs(), os.pwritev
    monkeypatch.setattr(os, "pwritev", lambda *arguments: store.clear("kvtier/v1/m/") or write(*arguments))
    assert not any(store.put(chain("a", 2)) + store.exists(keys_of(chain("a", 2))))
    assert store.info()["used_bytes"] == 0


@pytest.mark.parametrize(("folder", "records"), [("3fs", 8), ("nfs", 0)])
def test_hf3fs_uses_usrbio_only_on_3fs(open_hf3fs, stand_ins, tmp_path, folder, records):
    from hf3fs_fuse import io

    with closing(open_hf3fs(tmp_path / folder)) as store:
        assert all(store.put(chain("a", 2)) + fetch(store, chain("a", 2)))
    assert io.moved == [LENGTH] * records and not io.registered


def test_aibrix_forgets_the_keys_that_s3fifo_evicted():
    client("aibrix_kvcache")
    with opened("aibrix", capacity=1000, eviction_policy="S3FIFO") as store:
        assert all(store.put(values := chain("a", 200, length=100)))
        assert store.exists(keys_of(values)) == fetch(store, values) == [False] * 390 + [True] * 10
        assert len(store._cache._eviction_policy._hashmap) <= 21


def test_lmcache_evicts_around_a_value_that_is_being_read():
    client("lmcache")
    from kvtier.backends.lmcache_client import fetched, object_key

    with opened("lmcache", capacity="1MiB") as store:
        store.put(read := chain("read", 1, heads=1))
        with fetched(store._manager, [object_key(read[0].key)], LENGTH, 5):
            for turn in range(8):
                assert all(store.put(chain(turn, 2)))
        assert all(fetch(store, read)) and not any(fetch(store, chain(0, 2)))
