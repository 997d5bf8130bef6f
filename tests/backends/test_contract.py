import threading
from collections import OrderedDict
from types import SimpleNamespace

import pytest

from kvtier.backends import Backend, BackendError, Context
from kvtier.backends.buffers import scatter
from kvtier.backends.contract import BackendContract
from kvtier.backends.registry import open_backend
from support.stores import chain, fetch, keys_of


class TestFile(BackendContract):
    capacity_bytes = 4 << 20
    evicts_by_use = True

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


class Released(Backend):
    """All that the first release asked of a backend: it has no `touch`. Only reads count as uses."""

    is_shared = False

    def __init__(self, options, context):
        self._values, self._lock = OrderedDict(), threading.Lock()

    def exists(self, keys):
        return [key in self._values for key in keys]

    def get(self, keys, targets):
        with self._lock:
            for key in filter(self._values.__contains__, keys):
                self._values.move_to_end(key)
            return list(map(scatter, map(self._values.get, keys), targets))

    def put(self, values, ancestors=()):
        with self._lock:
            for value in values:
                if value.replace or value.key not in self._values:
                    self._values[value.key] = b"".join(value.buffers)
                if len(self._values) > 50:
                    self._values.popitem(last=False)
        return [True] * len(values)

    def clear(self, prefix):
        for key in [key for key in self._values if key.startswith(prefix)]:
            del self._values[key]


class TestABackendWrittenForTheFirstRelease(BackendContract):
    capacity_bytes = 4 << 20

    @pytest.fixture
    def open_store(self):
        return lambda context: Released({}, context)


@pytest.mark.parametrize("code", ["SUCCESS", "FAILED"])
def test_eic_believes_no_keys_code_if_the_call_failed(stand_ins, monkeypatch, code):
    import eic

    eic.clusters["stand-in"] = eic.Cluster()
    store = open_backend("eic", {"remote_url": "stand-in", "eic_instance_id": "test"}, Context())
    values, outcome = chain("a", 1), SimpleNamespace(status_codes=[eic.StatusCode[code]] * 2)
    for name, answer, call in [
        ("mset", [outcome], lambda: store.put(values)),
        ("mget", [None, outcome], lambda: fetch(store, values)),
        ("mexist", [outcome], lambda: store.exists(keys_of(values))),
    ]:
        monkeypatch.setattr(eic.Client, name, lambda *_, answer=answer: (eic.StatusCode.FAILED, *answer))
        with pytest.raises(BackendError, match="FAILED"):
            call()
