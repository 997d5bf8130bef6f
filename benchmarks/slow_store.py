"""The file store, slowed."""

import math
import threading
import time

from kvtier.backends.buffers import length_of
from kvtier.backends.file.store import FileStore


class SlowStore(FileStore):
    """Each record that is read takes `record_s` longer."""

    def __init__(self, options, context):
        self._record_s = options["record_s"]
        super().__init__({"path": options["path"]}, context)

    def get_each(self, keys, targets):
        time.sleep(self._record_s * len(keys))
        return super().get_each(keys, targets)


class FarStore(FileStore):
    """Each call takes `call_s` longer, and all reads share one link of `bits_per_s`."""

    def __init__(self, options, context):
        self._call_s, self._bits_per_s = options.get("call_s", 0), options.get("bits_per_s", math.inf)
        self._link, self._free_s = threading.Lock(), 0.0
        super().__init__({"path": options["path"]}, context)

    def exists(self, keys):
        time.sleep(self._call_s)
        return super().exists(keys)

    def put(self, values, ancestors=()):
        time.sleep(self._call_s)
        return super().put(values, ancestors)

    def get_each(self, keys, targets):
        with self._link:
            seconds = 8 * sum(map(length_of, targets)) / self._bits_per_s
            self._free_s = done_s = max(self._free_s, time.monotonic()) + seconds
        found = list(super().get_each(keys, targets))
        time.sleep(max(0, done_s - time.monotonic()) + self._call_s)
        return found
