"""The contract, against each maker's own client and server."""

import pytest

from kvtier.backends import BackendError, Context
from kvtier.backends.contract import BackendContract
from kvtier.backends.registry import open_backend
from support.store_servers import MooncakeMaster, SeaweedFS, Valkey, client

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
        return opener("aibrix", capacity=CAPACITY, eviction_policy=request.param)


class TestLMCacheInMemory(BackendContract):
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
