"""The write and load queues: a thread for each direction between device and host."""

from __future__ import annotations

import logging
import time
from array import array
from collections.abc import Callable

from kvtier.runtime.copy.copier import Copier
from kvtier.runtime.copy.cpu import OnLayer
from kvtier.runtime.errors import CacheError
from kvtier.runtime.pools.pool import Pool
from kvtier.runtime.store.lanes import Lane, OnError

log = logging.getLogger(__name__)

_MAX_FAILURES = 3  # so many failed copies in a row, in one direction, end the cache


class CopyQueues:
    """Runs copies in the background, in order within each direction."""

    def __init__(self, device: Pool, host: Pool, io_backend: str, threads: int, on_error: OnError) -> None:
        """`on_error` is called when copies keep failing, since a CUDA context does not recover."""
        self.copier = Copier(device, host, io_backend, threads)
        self._lanes = {False: Lane("write", 1, on_error), True: Lane("load", 1, on_error)}
        self._failures = {False: 0, True: 0}
        self.count_accepted: Callable[[array[int]], int] = len
        """Given the host pages that a write has filled, says how many of the first may be kept."""
        self._is_stopped = False

    def submit(
        self,
        to_device: bool,
        device: array[int],
        host: array[int],
        then: Callable[[int, float], None],
        on_layer: OnLayer | None = None,
    ) -> None:
        """Queue a copy. `then` is called with the number of leading good pages, and the seconds taken."""
        lane = self._lanes[to_device]

        def work() -> None:
            if self._is_stopped:
                return
            began_s, good = time.perf_counter(), len(host)
            try:
                if to_device:
                    self.copier.to_device(host, device, on_layer)
                else:
                    self.copier.to_host(device, host)
                    good = self.count_accepted(host)
            except Exception as error:
                if self._is_stopped:
                    return
                log.exception("a %s of %d pages failed", lane.name, len(host))
                self._failures[to_device] += 1
                then(0, 0.0)
                if self._failures[to_device] >= _MAX_FAILURES:
                    raise CacheError(f"{_MAX_FAILURES} {lane.name}s in a row have failed: {error}") from None
            else:
                self._failures[to_device] = 0
                then(good, time.perf_counter() - began_s)

        lane.submit(work)

    def stop(self) -> None:
        """Drop the queued copies unreported, and wait for the running ones. No page is touched afterwards."""
        self._is_stopped = True
        self.copier.close()

    def close(self, timeout_s: float) -> None:
        if all([lane.close(timeout_s / 2) for lane in self._lanes.values()]):  # noqa: C419
            self.copier.close()
