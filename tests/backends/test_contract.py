import pytest

from kvtier.backends.contract import BackendContract
from kvtier.backends.registry import open_backend


class TestFile(BackendContract):
    capacity_bytes = 4 << 20

    @pytest.fixture
    def open_store(self, path):
        return lambda context: open_backend("file", {"path": path, "capacity": self.capacity_bytes}, context)


class TestEicOnAStandIn(BackendContract):
    capacity_bytes = 4 << 20
    can_clear = False

    @pytest.fixture
    def server(self, stand_ins):
        import eic

        return eic.clusters.setdefault("stand-in", eic.Cluster())

    @pytest.fixture
    def open_store(self, server):
        options = {"remote_url": "eic://stand-in", "eic_instance_id": "test"}
        return lambda context: open_backend("eic", options, context)
