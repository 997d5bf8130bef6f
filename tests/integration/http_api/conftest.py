import os

import httpx
import pytest

from support import indiscreet_store
from support.cluster import TESTS, Cluster


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("http")
    packages = tmp_path_factory.mktemp("packages")
    indiscreet_store.install(packages)
    paths = filter(None, [str(TESTS), str(packages), os.environ.get("PYTHONPATH")])
    with Cluster(
        folder,
        env={"PYTHONPATH": os.pathsep.join(paths)},
        tokenizer_worker_num=2,
        max_total_tokens=2048,
        max_running_requests=4,
        max_queued_requests=4,
        chunked_prefill_size=128,
        radix_eviction_policy="lru",
        record_trace=folder / "trace.jsonl",
        served_model_name="tiny",
        admin_api_key="admin-key",
    ) as cluster:
        yield cluster
    assert "Traceback" not in cluster.log, cluster.log


@pytest.fixture
def cluster(shared_cluster):
    """Every test leaves it with nothing held."""
    yield shared_cluster
    shared_cluster.assert_idle()


@pytest.fixture
def http(cluster):
    with httpx.Client(base_url=cluster.url, timeout=60, trust_env=False, verify=False) as client:
        yield client
