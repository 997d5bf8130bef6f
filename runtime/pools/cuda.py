"""The few calls into NVIDIA's driver that torch does not offer in a usable form.

torch's own IPC counts references for exactly one borrower that ends cleanly, and depends on the
allocator's settings. Memory from `cuMemAlloc` can be opened by any number of processes in turn.
"""

from __future__ import annotations

import ctypes
import functools
import logging
import math
import mmap
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from kvtier.runtime.errors import CacheError

logger = logging.getLogger(__name__)

_T = TypeVar("_T", c_int, c_uint64, c_void_p, "_IpcHandle")

_OUT_OF_MEMORY = 2
_REGISTER_PORTABLE_AND_MAPPED = 0x1 | 0x2
_IPC_LAZY_PEER_ACCESS = 0x1
_SOURCE_IN_STREAM_ORDER = 0x1
_PREFER_OVERLAP_WITH_COMPUTE = 0x1
_COMPUTE_MODE, _CAN_USE_HOST_POINTERS = 20, 91
_EXCLUSIVE_PROCESS = 3
_IPC_BLOCK_BYTES = 2 << 20  # the granularity at which an IPC handle exposes memory
_BATCH_COPIES = 1024  # the most copies in one call to the driver
_PIN_CHUNK_BYTES = 64 << 30  # the most that one call pins
_RETURN_S = 10.0  # how long closing a lent pool waits for its borrowers to unmap it


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class _CopyAttributes(ctypes.Structure):
    _fields_ = (("source_order", c_int), ("location_hints", c_int * 4), ("flags", c_uint))


class _Allocation:
    """Device bytes as torch imports them. The tensor's storage keeps this object alive."""

    def __init__(self, address: int, size_bytes: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (size_bytes,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


def drives(device: torch.device) -> bool:
    """Whether this is an NVIDIA GPU. ROCm builds of torch also call their devices `cuda`."""
    return device.type == "cuda" and torch.version.hip is None


def claim(device: torch.device) -> None:
    """Create this process's CUDA context on the GPU, or raise a `CacheError` that says why it cannot."""
    try:
        _context(device.index)
    except CacheError as error:
        raise CacheError(f"cannot use {device}: {error}{mode_advice(device)}") from None


def mode_advice(device: torch.device) -> str:
    """Return advice to append to a failure to create a context, if the compute mode may be the cause."""
    with suppress(OSError, CacheError):
        if _attribute(device.index, _COMPUTE_MODE) == _EXCLUSIVE_PROCESS:
            return (
                "; the card is in Exclusive_Process mode, but a controller and its engine are two processes: "
                "set `nvidia-smi --compute-mode=DEFAULT`, or run MPS"
            )
    return ""


def has_context(device: torch.device) -> bool:
    active = c_int()
    _call("cuDevicePrimaryCtxGetState", _card(device.index), byref(c_uint()), byref(active))
    return bool(active.value)


def pci_address(device: torch.device) -> str:
    card: Any = torch.cuda.get_device_properties(device)  # Its stubs lack the PCI fields.
    return f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"


def uuid(device: torch.device) -> str:
    """Return a name for the GPU that is the same in every process, whatever CUDA_VISIBLE_DEVICES says."""
    return str(torch.cuda.get_device_properties(device).uuid)


def sees_host_addresses(device: torch.device) -> bool:
    """Whether pinned memory has the same addresses on the GPU. Under WSL 2 it does not."""
    return bool(_attribute(device.index, _CAN_USE_HOST_POINTERS))


@contextmanager
def pin(device: torch.device, data: torch.Tensor, page_bytes: int) -> Iterator[int]:
    """Page-lock host memory in place, and yield the size in bytes of the chunks in which it was locked.

    torch's `pin_memory` would copy it and round up to a power of two. One driver call fails from 512 GiB on,
    hence the chunks. Each is whole KV pages, as a copy must lie within one chunk, and whole memory pages, as
    no two chunks may share one.
    """
    unit = math.lcm(page_bytes, mmap.PAGESIZE)
    chunk_bytes = max(1, _PIN_CHUNK_BYTES // unit) * unit
    with ExitStack() as pinned:
        for chunk in data.split(chunk_bytes):
            address, flags = c_void_p(chunk.data_ptr()), c_uint(_REGISTER_PORTABLE_AND_MAPPED)
            with _current(device):
                _call("cuMemHostRegister_v2", address, c_size_t(chunk.nbytes), flags)
            pinned.callback(_release, device, "cuMemHostUnregister", address, wait=False)
        yield chunk_bytes


def allocate_shared(device: torch.device, size_bytes: int) -> tuple[torch.Tensor, bytes]:
    """Allocate device bytes, which are freed with their last view. Return them and their IPC handle."""
    with _current(device):
        # A handle exposes whole blocks, so leave no room in them for another allocation.
        address = _get(c_uint64, "cuMemAlloc_v2", c_size_t(size_bytes + -size_bytes % _IPC_BLOCK_BYTES))
        data = _as_tensor(device, address, size_bytes, "cuMemFree_v2", [])
        return data, bytes(_get(_IpcHandle, "cuIpcGetMemHandle", address))


@contextmanager
def lend(data: torch.Tensor) -> Iterator[int]:
    """Yield a descriptor for borrowers, and keep `data` alive while any process has it open.

    Freeing memory that another process has mapped is undefined, and the driver does not say who has. On exit
    this waits up to `_RETURN_S` for the borrowers.
    """
    watch, loan = os.pipe()

    def keep(data: torch.Tensor) -> None:
        os.read(watch, 1)
        os.close(watch)

    keeper = threading.Thread(target=keep, args=(data,), name="kvtier:loan", daemon=True)
    keeper.start()
    del data
    try:
        yield loan
    finally:
        os.close(loan)
        keeper.join(_RETURN_S)
        if keeper.is_alive():
            logger.warning("the device pool is not freed, as a client still maps it")


def open_shared(
    device: torch.device, handle: bytes, size_bytes: int, loans: Sequence[int] = ()
) -> torch.Tensor:
    """Map another process's device bytes until their last view goes. Copies of `loans` stay open as long."""
    with _current(device):
        by_value = _IpcHandle.from_buffer_copy(handle)
        address = _get(c_uint64, "cuIpcOpenMemHandle_v2", by_value, c_uint(_IPC_LAZY_PEER_ACCESS))
        return _as_tensor(device, address, size_bytes, "cuIpcCloseMemHandle", [os.dup(fd) for fd in loans])


def copy_async(
    stream: torch.cuda.Stream,
    targets: NDArray[np.int64],
    sources: NDArray[np.int64],
    sizes: NDArray[np.int64],
) -> None:
    """Queue copies between addresses for the copy engines, in batches where the driver can."""
    queue = c_void_p(stream.cuda_stream)
    with _current(stream.device):
        if not _can_batch(stream.device):
            for target, source, size in zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True):
                _call("cuMemcpyAsync", c_uint64(target), c_uint64(source), c_size_t(size), queue)
            return
        attributes = _CopyAttributes(source_order=_SOURCE_IN_STREAM_ORDER, flags=_PREFER_OVERLAP_WITH_COMPUTE)
        for_all = byref(attributes), byref(c_size_t(0)), c_size_t(1)
        table = np.stack([targets, sources, sizes])
        for at in range(0, len(sizes), _BATCH_COPIES):
            batch = table[:, at : at + _BATCH_COPIES]
            copies = (*(c_void_p(row.ctypes.data) for row in batch), c_size_t(batch.shape[1]))
            if _version() < 13000:
                _call("cuMemcpyBatchAsync", *copies, *for_all, byref(c_size_t()), queue)
            else:
                _call("cuMemcpyBatchAsync_v2", *copies, *for_all, queue)


def _as_tensor(
    device: torch.device, address: c_uint64, size_bytes: int, release: str, loans: list[int]
) -> torch.Tensor:
    """View driver memory as a tensor. When its last view goes, call the driver's function `release`."""
    allocation = _Allocation(address.value, size_bytes)
    weakref.finalize(allocation, _release, device, release, address, loans).atexit = False
    data = torch.as_tensor(allocation, device=device)
    if data.data_ptr() != address.value:
        raise CacheError(f"torch copied the shared pool on {device} instead of viewing it")
    return data


def _release(
    device: torch.device, name: str, address: object, loans: Sequence[int] = (), wait: bool = True
) -> None:
    try:
        with _current(device):
            if wait:
                _call("cuCtxSynchronize")  # Queued kernels may still use the memory.
            _call(name, address)
    except CacheError as error:  # The context has failed, and runs nothing more.
        logger.warning("%s keeps a pool until the process ends: %s", device, error)
    for fd in loans:
        os.close(fd)


@contextmanager
def _current(device: torch.device) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", _context(device.index))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


@functools.cache
def _context(index: int) -> c_void_p:
    """Return the device's primary context, which is the one that torch uses."""
    torch.cuda.init()
    return _get(c_void_p, "cuDevicePrimaryCtxRetain", _card(index))


@functools.cache
def _can_batch(device: torch.device) -> bool:
    """Whether batched copies work: they need CUDA 12.8, and pinned memory at the host's addresses."""
    return _version() >= 12080 and sees_host_addresses(device)


def _attribute(index: int, which: int) -> int:
    return _get(c_int, "cuDeviceGetAttribute", c_int(which), _card(index)).value


def _card(index: int) -> c_int:
    _call("cuInit", c_uint(0))
    return _get(c_int, "cuDeviceGet", c_int(index))


@functools.cache
def _version() -> int:
    return _get(c_int, "cuDriverGetVersion").value


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _get(kind: type[_T], name: str, *arguments: object) -> _T:
    """Call a function of the driver that returns a value of this kind through its first argument."""
    _call(name, byref(result := kind()), *arguments)
    return result


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, byref(text))
        error = MemoryError if status == _OUT_OF_MEMORY else CacheError
        raise error(f"{name} failed: {(text.value or b'unknown error').decode()} (CUDA error {status})")
