"""The write and load queues: a thread for each direction between device and host."""

from __future__ import annotations

import logging
import time
from array import array
from collections import Counter
from collections.abc import Callable

from kvtier.runtime.copy.copier import Copier
from kvtier.runtime.copy.cpu import OnLayer
from kvtier.runtime.pools.pool import Pool
from kvtier.runtime.store.lanes import Lane

log = logging.getLogger(__name__)


class CopyQueues:
    def __init__(self, device: Pool, host: Pool, io_backend: str, threads: int, counts: Counter[str]) -> None:
        self.copier = Copier(device, host, io_backend, threads)
        self._page_bytes = host.page_bytes
        self._counts = counts
        self._lanes = {False: Lane("write"), True: Lane("load")}

    def submit(
        self,
        to_device: bool,
        device: bytes,
        host: bytes,
        then: Callable[[int], None],
        on_layer: OnLayer | None = None,
    ) -> None:
        """`then` is given the number of good pages: all, or none if the copy failed at any point."""
        lane = self._lanes[to_device]

        def work() -> None:
            began_s = time.perf_counter()
            device_pages, host_pages = array("i", device), array("i", host)
            try:
                if to_device:
                    self.copier.to_device(host_pages, device_pages, on_layer)
                else:
                    self.copier.to_host(device_pages, host_pages)
            except Exception:
                log.exception("a %s of %d pages failed", lane.name, len(host_pages))
                return then(0)
            self._counts[f"{lane.name}_bytes"] += len(host_pages) * self._page_bytes
            self._counts[f"{lane.name}_us"] += int((time.perf_counter() - began_s) * 1e6)
            then(len(host_pages))

        lane.submit(work)

    def close(self, timeout_s: float) -> None:
        if all([lane.close(timeout_s / 2) for lane in self._lanes.values()]):  # noqa: C419
            self.copier.close()
