"""A served model on each backend: what one instance stored, another reuses, with the same output."""

from contextlib import ExitStack, closing

import pytest

from kvtier.backends import Context
from kvtier.backends.registry import open_backend
from support.cluster import Cluster, assert_same_output, prompt, tiers
from support.store_servers import MooncakeMaster, SeaweedFS, Valkey, client

PROMPT = prompt(200)
STORED_TOKENS = 192


@pytest.fixture
def options(name, tmp_path):
    with ExitStack() as servers:
        if name == "valkey":
            yield servers.enter_context(Valkey(tmp_path)).options
        elif name == "s3":
            yield servers.enter_context(SeaweedFS(tmp_path)).options
        elif name == "hf3fs":
            yield servers.enter_context(Valkey(tmp_path)).options | {
                "path": tmp_path / "mount",
                "capacity": "64MiB",
            }
        elif name == "mooncake":
            master = servers.enter_context(MooncakeMaster(tmp_path)).options
            servers.enter_context(
                closing(open_backend(name, master | {"global_segment_size": "64MiB"}, Context()))
            )
            yield master | {"global_segment_size": 0}
        elif name == "aibrix":
            client("aibrix_kvcache")
            yield {"capacity": "64MiB"}
        else:
            client(name)
            yield {"path": tmp_path / "store", "capacity": "64MiB"}


@pytest.mark.parametrize("name", ["valkey", "s3", "mooncake", "nixl", "hf3fs", "lmcache", "aibrix"])
def test_a_storage_hit_gives_the_cold_output(name, options, tmp_path):
    extra = options | {"prefetch_threshold": 0}
    with Cluster(
        tmp_path, hicache_storage_backend=name, hicache_storage_backend_extra_config=extra
    ) as cluster:
        cold = cluster.generate(PROMPT)
        assert tiers(cold) == (0, 0, 0)
        cluster.drain()
        if name == "aibrix":  # Its store ends with its process, so no second instance can see it.
            cluster.flush()
        else:
            cluster.restart()
        hit = cluster.generate(PROMPT)
        assert tiers(hit) == (0, 0, STORED_TOKENS)
        assert_same_output(hit, cold)
        storage = cluster.assert_idle()["storage"]
        assert (storage["backend"], storage["corrupt"], storage["errors"]) == (name, 0, 0)
