import os
from contextlib import ExitStack, closing

import pytest

from kvtier.backends import Context
from kvtier.backends.registry import open_backend
from support.store_servers import Missing, MooncakeMaster, SeaweedFS, Valkey, client


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A missing server or client is a skip, unless `make test-backends` runs in CI."""
    report = yield
    if call.excinfo and call.excinfo.errisinstance(Missing) and not os.environ.get("REQUIRE_STORES"):
        report.outcome, report.longrepr = "skipped", (__file__, 1, f"Skipped: {call.excinfo.value}")
    return report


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
