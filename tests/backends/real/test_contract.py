"""The contract, against each maker's own client and server."""

import time
from contextlib import closing

import pytest

from kvtier.backends import BackendError, Context
from kvtier.backends.contract import BackendContract
from kvtier.backends.registry import open_backend
from support.store_servers import MooncakeMaster, SeaweedFS, Valkey, client, free_ports

CAPACITY = 4 << 20


def opener(name, **options):
    return lambda context: open_backend(name, options, context)


class TestValkey(BackendContract):
    capacity_bytes = 2 * CAPACITY
    policy = "allkeys-lru"

    @pytest.fixture
    def server(self, tmp_path):
        with Valkey(
            tmp_path, "--maxmemory", self.capacity_bytes, "--maxmemory-policy", self.policy
        ) as server:
            yield server

    @pytest.fixture
    def open_store(self, server):
        return opener("valkey", **server.options, timeout_s=1)


class TestValkeyThatRefusesWhenFull(TestValkey):
    policy = "noeviction"


@pytest.fixture(scope="class")
def seaweedfs(tmp_path_factory):
    with SeaweedFS(tmp_path_factory.mktemp("seaweedfs")) as server:
        yield server


class TestS3(BackendContract):
    @pytest.fixture
    def server(self, seaweedfs):
        return seaweedfs

    @pytest.fixture
    def open_store(self, server):
        return opener("s3", **server.options, timeout_s=3)


class TestMooncake(BackendContract):
    capacity_bytes = 16 << 20
    evicts_by_use = True

    def let_uses_count(self, store):
        time.sleep(0.02)  # Its master evicts in the background.

    @pytest.fixture
    def server(self, tmp_path):
        with MooncakeMaster(tmp_path) as server:
            yield server

    @pytest.fixture
    def open_store(self, server):
        """The values lie in another client's segment, so they cross TCP."""
        options = server.options | {"timeout_s": 2}
        lender = open_backend("mooncake", options | {"global_segment_size": self.capacity_bytes}, Context())
        yield opener("mooncake", **options, global_segment_size=0)
        lender.close()


class TestNixl(BackendContract):
    evicts_by_use = True
    capacity_bytes = CAPACITY

    @pytest.fixture(params=[False, True], ids=["aio", "uring"])
    def open_store(self, tmp_path, request):
        client("nixl")
        open_store = opener("nixl", path=tmp_path, capacity=CAPACITY, use_uring=request.param)
        if request.param:
            try:
                open_store(Context()).close()
            except BackendError:
                pytest.skip("this system forbids io_uring")
        return open_store


class TestHf3fs(BackendContract):
    capacity_bytes = CAPACITY
    evicts_by_use = True

    def let_uses_count(self, store):
        store._uses.flush()

    @pytest.fixture
    def server(self, tmp_path):
        with Valkey(tmp_path) as server:
            yield server

    @pytest.fixture
    def open_store(self, server, tmp_path):
        return opener("hf3fs", **server.options, path=tmp_path / "mount", capacity=CAPACITY, timeout_s=1)


class TestHf3fsOnAStandInForUsrbio(TestHf3fs):
    @pytest.fixture
    def open_store(self, server, tmp_path, stand_ins):
        options = {"path": tmp_path / "3fs", "capacity": CAPACITY, "timeout_s": 1, "usrbio": True}
        return opener("hf3fs", **server.options, **options)


class TestAibrix(BackendContract):
    capacity_bytes = CAPACITY

    @pytest.fixture(params=["LRU", "S3FIFO", "FIFO"])
    def open_store(self, request):
        client("aibrix_kvcache")
        self.evicts_by_use = request.param != "FIFO"
        return opener("aibrix", capacity=CAPACITY, eviction_policy=request.param)


class TestLMCacheInMemory(BackendContract):
    evicts_by_use = True
    capacity_bytes = CAPACITY

    @pytest.fixture
    def open_store(self):
        client("lmcache")
        return opener("lmcache", capacity=CAPACITY)


class TestLMCacheOnFiles(BackendContract):
    @pytest.fixture
    def open_store(self, tmp_path):
        client("lmcache")
        return opener("lmcache", capacity=CAPACITY, path=tmp_path)


@pytest.mark.parametrize("may_touch", [True, False])
def test_a_touch_is_a_use_to_valkey_where_the_user_may_send_one(tmp_path, may_touch):
    rights = ["--user", "default", "on", "nopass", "~*", "+@all", "+touch" if may_touch else "-touch"]
    with (
        Valkey(tmp_path, *rights) as server,
        closing(open_backend("valkey", server.options, Context())) as store,
    ):
        valkey = store._server.client
        valkey.set("model", "value")
        valkey.restore("old", 0, valkey.dump("model"), idletime=9000)
        assert store.exists(["old"]) == [True] and valkey.object("idletime", "old") >= 9000
        assert store.touch(["old", "absent"]) == [True, False]
        assert (valkey.object("idletime", "old") < 9000) == may_touch


@pytest.mark.parametrize(
    ("name", "package"),
    [
        *[(name, name) for name in ("nixl", "lmcache", "mooncake")],
        ("hf3fs", "valkey"),
        ("aibrix", "aibrix_kvcache"),
    ],
)
@pytest.mark.parametrize("size", [500, "1MB"])
def test_a_capacity_that_holds_no_page_is_refused_before_anything_changes(name, package, size, tmp_path):
    client(package)
    nowhere, path = f"127.0.0.1:{free_ports(1)[0]}", tmp_path / "store"
    options = {
        "aibrix": {"capacity": size},
        "hf3fs": {"capacity": size, "path": path, "url": f"valkey://{nowhere}"},
        "mooncake": {"global_segment_size": size, "master_server_address": nowhere},
    }.get(name, {"capacity": size, "path": path})
    with pytest.raises(BackendError, match=r"bytes cannot hold one page.*GiB"):
        open_backend(name, options, Context(page_lengths=(600_000, 600_000)))
    assert not path.exists()
