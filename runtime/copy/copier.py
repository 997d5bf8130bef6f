"""Copies of pages between a device pool and the host pool."""

from __future__ import annotations

import logging
import threading
from collections.abc import Sequence

import numpy as np

from kvtier.runtime.copy.cpu import Ids, MemcpyMover, Mover, OnLayer, TorchMover, announce
from kvtier.runtime.copy.cuda import DirectMover, KernelMover, StagedMover
from kvtier.runtime.pools import cuda as driver
from kvtier.runtime.pools.pool import Pool

logger = logging.getLogger(__name__)

IO_BACKENDS = ("auto", "direct", "kernel")


class Copier:
    """Copies pages bit for bit. Any thread may call it, and the two directions run side by side.

    A call blocks until its bytes have landed, and leaves nothing running even when it raises.
    It does not wait for the model: the caller passes only pages that no step is using.
    """

    def __init__(self, device: Pool, host: Pool, io_backend: str = "auto", threads: int = 1) -> None:
        if io_backend not in IO_BACKENDS:
            raise ValueError(f"unknown I/O backend {io_backend!r}; use one of {', '.join(IO_BACKENDS)}")
        if threads < 1:
            raise ValueError(f"copies need at least one thread, not {threads}")
        if device.closed or host.records is None or host.device.type != "cpu":
            raise ValueError("copies need an open device pool, and an open CPU pool that kvtier allocated")
        if (device.spec, device.page_size) != (host.spec, host.page_size):
            raise ValueError(
                f"the pools differ: pages of {device.page_size} tokens of {device.spec} on the device, "
                f"and of {host.page_size} tokens of {host.spec} on the host"
            )
        self._device = device
        self._host = host
        self._locks = {to_device: threading.Lock() for to_device in (False, True)}
        self._movers = {way: _choose_mover(device, host, way, io_backend, threads) for way in self._locks}

    def to_host(self, device_pages: Sequence[int], host_pages: Sequence[int]) -> None:
        self._copy(False, device_pages, host_pages, None)

    def to_device(
        self, host_pages: Sequence[int], device_pages: Sequence[int], on_layer: OnLayer | None = None
    ) -> None:
        """Load pages to the device, and call `on_layer(layer, event)` for each local layer in order.

        The layer has landed if `event` is None. Otherwise it is queued, and a stream can wait for that
        `torch.cuda.Event`. An adopted pool is then copied layer by layer; any other, by whole pages.
        """
        self._copy(True, device_pages, host_pages, on_layer)

    def close(self) -> None:
        """Wait for the copies that are running, and release the pools' memory."""
        for to_device, lock in self._locks.items():
            with lock:
                if mover := self._movers.pop(to_device, None):
                    mover.close()

    def _copy(
        self,
        to_device: bool,
        device_pages: Sequence[int],
        host_pages: Sequence[int],
        on_layer: OnLayer | None,
    ) -> None:
        if len(device_pages) != len(host_pages):
            raise ValueError(
                f"cannot pair {len(device_pages)} device pages with {len(host_pages)} host pages"
            )
        device_ids = _checked(device_pages, self._device, "device", written=to_device)
        host_ids = _checked(host_pages, self._host, "host", written=not to_device)
        layers = range(self._host.spec.layers)
        by_layer = on_layer is not None and self._device.data is None
        steps = [range(layer, layer + 1) for layer in layers] if by_layer else [layers]
        with self._locks[to_device]:
            mover = self._movers.get(to_device)
            if mover is None or self._device.closed or self._host.closed:
                raise ValueError("the copier or one of its pools is closed")
            if len(host_ids):
                mover.move(device_ids, host_ids, steps, on_layer)
            elif on_layer:
                announce(on_layer, layers)


def _checked(pages: Sequence[int], pool: Pool, tier: str, *, written: bool) -> Ids:
    """Return the page ids as an array, if they are in range and no page is written twice.

    Nothing below checks them: a bad id would wrap around on a CPU, and reach other memory on a GPU.
    """
    ids = np.array(pages, np.int64)
    if len(ids):
        ordered = np.sort(ids)
        for page in (ordered[0], ordered[-1]):
            if not 0 <= page < pool.pages:
                raise ValueError(f"{tier} page {page} is outside the pool's {pool.pages} pages")
        if written and len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
            raise ValueError(f"{tier} page {repeated[0]} is the target of two copies")
    return ids


def _choose_mover(device: Pool, host: Pool, to_device: bool, io_backend: str, threads: int) -> Mover:
    if not driver.drives(device.device):
        if device.device.type == "cpu" and io_backend != "kernel":
            return MemcpyMover(device, host, to_device, threads)
        return TorchMover(device, host, to_device)
    adopted = device.data is None
    if io_backend == "kernel" or (io_backend == "auto" and adopted):
        try:
            return KernelMover(device, host, to_device)
        except Exception as error:  # Triton may be missing, lack the C compiler that it needs, or miscompile.
            if io_backend == "kernel":
                raise ValueError(f"the `kernel` I/O backend cannot run ({error}); use `direct`") from error
            logger.warning("using `direct` I/O, as `kernel` cannot run: %s", error)
    return (StagedMover if adopted or host.data is None else DirectMover)(device, host, to_device)
