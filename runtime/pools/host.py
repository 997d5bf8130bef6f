"""Host memory and cores as the operating system grants them. All Linux-only calls are here."""

from __future__ import annotations

import ctypes
import logging
import math
import mmap
import os
import platform
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import psutil

logger = logging.getLogger(__name__)

_LINUX = sys.platform == "linux"
_PROC = Path("/proc")
_SYS = Path("/sys")
_MADV_HUGEPAGE = 14
_MADV_WIPEONFORK = 18
_MADV_POPULATE_WRITE = 23
_MPOL_PREFERRED = 1
_SYS_MBIND = {"x86_64": 237, "aarch64": 235}
_STREAMING_TUNABLE = "glibc.cpu.x86_non_temporal_threshold"
_STREAMING_BYTES = 256 << 10  # below most pages, and above the model's own copies, which it reads next
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
# A thread's heaps are of 64 MiB, and an empty one stays only if the pad is as large.
_HEAP_OPTIONS = {_M_TRIM_THRESHOLD: 256 << 20, _M_TOP_PAD: 64 << 20, _M_MMAP_THRESHOLD: 32 << 20}

_libc = ctypes.CDLL(None, use_errno=True)


def available_bytes() -> int:
    """Return the memory that this process can still fault in without swapping or passing a cgroup's limit."""
    available = psutil.virtual_memory().available
    for group in _cgroups("memory"):
        for limit_file, used_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            limit, used = _numbers(group / limit_file), _numbers(group / used_file)
            if limit and used:
                # The page cache counts as used, but the kernel drops it before it kills.
                stat = _counters(group / "memory.stat")
                cache = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
                available = min(available, limit[0] - used[0] + cache)
    return max(0, available)


def usable_cores(rounded: Callable[[float], int] = math.ceil) -> int:
    """Return how many cores this process may keep busy, given its affinity and its cgroups' quotas."""
    cores = len(os.sched_getaffinity(0)) if _LINUX else os.cpu_count() or 1
    for group in _cgroups("cpu"):
        in_version_1 = _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        match _numbers(group / "cpu.max") or in_version_1:
            case [quota, period]:
                cores = min(cores, rounded(quota / period))
    return cores


def streaming_copy_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """Return `environment` with the setting that makes a new process's page copies bypass the CPU's caches.

    glibc's memcpy reads each line of the target before overwriting it, unless the copy is about as
    large as the last-level cache. No page is, and the threshold can only be set at a process's start.
    """
    tunables = environment.get("GLIBC_TUNABLES", "")
    if _STREAMING_TUNABLE not in tunables:
        tunables = f"{tunables}:{_STREAMING_TUNABLE}={_STREAMING_BYTES:#x}".lstrip(":")
    return {**environment, "GLIBC_TUNABLES": tunables}


def keep_freed_memory() -> None:
    """Have glibc keep freed memory, unless the user has tuned malloc.

    Otherwise it returns a layer's activations to the kernel, and the next layer faults them in again.
    """
    is_tuned = "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "") or any(
        f"MALLOC_{name}_" in os.environ for name in ("TRIM_THRESHOLD", "TOP_PAD", "MMAP_THRESHOLD")
    )
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        for option, size_bytes in _HEAP_OPTIONS.items():
            _libc.mallopt(option, size_bytes)


def create_shared(size_bytes: int) -> int:
    """Return a descriptor of anonymous zeroed memory. It lives until its last descriptor and mapping go."""
    with open(os.memfd_create("kvtier-pool"), "wb") if _LINUX else tempfile.TemporaryFile() as file:
        file.truncate(size_bytes)
        return os.dup(file.fileno())


def map_resident(size_bytes: int, fd: int | None = None, numa_node: int | None = None) -> memoryview:
    """Map `fd`, or fresh private memory, and fault it in. It is unmapped with its last view."""
    mapping = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE) if fd is None else mmap.mmap(fd, size_bytes)
    data = np.frombuffer(mapping, np.uint8)
    span = ctypes.c_void_p(data.ctypes.data), ctypes.c_size_t(size_bytes)
    if _LINUX:
        _libc.madvise(*span, _MADV_HUGEPAGE)  # A hint, which a kernel without huge pages refuses.
        if fd is None:  # After a fork, copy-on-write would otherwise move pages away from a GPU's DMA.
            _libc.madvise(*span, _MADV_WIPEONFORK)
        if numa_node is not None:
            _prefer_node(span, numa_node)
    if not _LINUX or _libc.madvise(*span, _MADV_POPULATE_WRITE):  # Linux has had this since 5.14.
        if fd is None:
            data[:: mmap.PAGESIZE] = 0
        else:
            data[:: mmap.PAGESIZE].max()  # Only read: another process may be writing.
    return memoryview(mapping)


def numa_node_of(pci_address: str) -> int | None:
    """Return the NUMA node of a PCI device such as `0000:3b:00.0`, if the machine names one."""
    node = _numbers(_SYS / "bus/pci/devices" / pci_address / "numa_node")
    return node[0] if node else None


def _prefer_node(span: tuple[ctypes.c_void_p, ctypes.c_size_t], node: int) -> None:
    # A strict binding would get the process killed when the pool outgrows the node.
    mask = (ctypes.c_ulong * (node // 64 + 1))()
    mask[node // 64] = 1 << node % 64
    mbind = ctypes.c_long(_SYS_MBIND.get(platform.machine(), -1))
    policy, mask_bits, flags = map(ctypes.c_ulong, (_MPOL_PREFERRED, 64 * len(mask) + 1, 0))
    if _libc.syscall(mbind, *span, policy, mask, mask_bits, flags):
        logger.warning("cannot bind the host pool to NUMA node %d: %s", node, os.strerror(ctypes.get_errno()))


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroups and their ancestors, in versions 1 and 2.

    A container may have its own group mounted as the root, and yet be told the path from the host's.
    """
    for line in _read(_PROC / "self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, group = _SYS / "fs/cgroup" / (controllers and controller), Path(name.lstrip("/"))
            while group.parts and not (mount / group).is_dir():
                group = Path(*group.parts[1:])
            yield from (mount / folder for folder in (group, *group.parents))


def _numbers(path: Path) -> list[int]:
    """Return the numbers in a file, or none if it is missing or says `max` or -1, which mean "not set"."""
    words = _read(path).split()
    return [int(word) for word in words] if all(map(str.isdigit, words)) else []


def _counters(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, _read(path).splitlines())}


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
