"""The file store, slowed to a given time for each record read."""

import time

from kvtier.backends.file.store import FileStore


class SlowStore(FileStore):
    def __init__(self, options, context):
        self._record_s = options["record_s"]
        super().__init__({"path": options["path"]}, context)

    def get_each(self, keys, targets):
        time.sleep(self._record_s * len(keys))
        return super().get_each(keys, targets)
