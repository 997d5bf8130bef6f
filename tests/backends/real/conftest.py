import os

import pytest

from support.store_servers import Missing


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A missing server or client is a skip, unless `make test-backends` runs in CI."""
    report = yield
    if call.excinfo and call.excinfo.errisinstance(Missing) and not os.environ.get("REQUIRE_STORES"):
        report.outcome, report.longrepr = "skipped", (__file__, 1, f"Skipped: {call.excinfo.value}")
    return report
