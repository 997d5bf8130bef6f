"""A stand-in for EIC's client, and for its cluster."""

import ctypes
from enum import Enum
from types import SimpleNamespace

StatusCode = Enum("StatusCode", "SUCCESS PARTIAL_FAILED KEY_NOT_EXIST FAILED")
InitOption = ExistOption = GetOption = SetOption = SimpleNamespace
LogLevel = TransportType = int
StringVector = list
CAPACITY = 4 << 20


class Cluster:
    def __init__(self):
        self.values, self.is_up = {}, True

    def kill(self):
        self.is_up = False

    def start(self):
        self.is_up = True

    freeze, thaw = kill, start


clusters = {}


class IOBuffers(list):
    def append(self, address, size, registered):
        assert not registered
        super().append((address, size))


class Client:
    def init(self, instance, endpoint, options):
        self._cluster = clusters.get(endpoint)
        return 0 if self._cluster else -1

    def mexist(self, keys, options):
        assert len(keys) <= 1024
        return self._each(lambda key: (options.ns, key) in self._cluster.values, keys)

    def mget(self, keys, options, buffers):
        def get(key, buffer):
            value = self._cluster.values.get((options.ns, key))
            return (
                value is not None and len(value) <= buffer[1] and ctypes.memmove(buffer[0], value, len(value))
            )

        status, outcome = self._each(get, keys, buffers)
        return status, buffers, outcome

    def mset(self, keys, buffers, options):
        def put(key, buffer):
            if sum(map(len, list(self._cluster.values.values()))) + buffer[1] > CAPACITY:
                return False
            self._cluster.values[options.ns, key] = ctypes.string_at(*buffer)
            return True

        return self._each(put, keys, buffers)

    def _each(self, call, *columns):
        if not self._cluster.is_up:
            return StatusCode.FAILED, SimpleNamespace(status_codes=[])
        codes = [StatusCode.SUCCESS if good else StatusCode.KEY_NOT_EXIST for good in map(call, *columns)]
        status = StatusCode.SUCCESS if set(codes) == {StatusCode.SUCCESS} else StatusCode.PARTIAL_FAILED
        return status, SimpleNamespace(status_codes=codes)
