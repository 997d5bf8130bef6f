import mmap
import os
import platform
import resource
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from kvtier.actors.supervisor.machine import Machine
from kvtier.runtime.pools import host as memory

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Stands in for /proc and /sys on a machine with 16 cores and 1,024,000 bytes available."""
    monkeypatch.setattr(memory, "_LINUX", True)
    monkeypatch.setattr(memory, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(memory, "_SYS", tmp_path / "sys")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1_024_000))

    def write(folder, files):
        for name, text in files.items():
            path = tmp_path / folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")

    return write


def test_without_cgroups_the_machine_is_the_limit(machine):
    assert (memory.available_bytes(), memory.usable_cores()) == (1_024_000, 16)


def test_the_tightest_v2_ancestor_counts_and_its_page_cache_is_free(machine):
    machine("proc", {"self/cgroup": "0::/pod/app"})
    machine("sys/fs/cgroup/pod/app", {"memory.max": "max", "memory.current": 10, "cpu.max": "max 100000"})
    machine("sys/fs/cgroup/pod", {"memory.max": 9000, "memory.current": 5000, "cpu.max": "250000 100000"})
    machine("sys/fs/cgroup/pod", {"memory.stat": "shmem 900\nactive_file 200\ninactive_file 30"})
    assert (memory.available_bytes(), memory.usable_cores()) == (4230, 3)


@pytest.mark.parametrize(
    ("limit", "quota", "wanted"), [(9000, 50000, (4030, 1)), (2**63 - 4096, -1, (1_024_000, 16))]
)
def test_a_v1_container_sees_its_group_as_the_root(machine, limit, quota, wanted):
    machine("proc", {"self/cgroup": "4:memory:/docker/a:b\n2:cpu,cpuacct:/docker/a:b\n0::/"})
    machine("sys/fs/cgroup/memory", {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": 5000})
    machine("sys/fs/cgroup/memory", {"memory.stat": "inactive_file 1\ntotal_inactive_file 30"})
    machine("sys/fs/cgroup/cpu", {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": 100000})
    assert (memory.available_bytes(), memory.usable_cores()) == wanted


@pytest.mark.parametrize("hidden", ["", "/docker/abc"])
def test_a_nested_group_bounds_memory_and_the_threads_of_ranks(machine, monkeypatch, hidden):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 16)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    machine("proc", {"self/cgroup": f"0::{hidden}/system.slice/kvtier.service"})
    limits = {"memory.max": 9000, "memory.current": 5000, "cpu.max": "550000 100000"}
    machine("sys/fs/cgroup/system.slice/kvtier.service", limits)
    assert (memory.available_bytes(), Machine.find(2).threads_per_rank) == (4000, 2)


def test_a_numa_node_is_read_from_sysfs(machine):
    machine("sys/bus/pci/devices", {"0000:3b:00.0/numa_node": 1, "0000:3c:00.0/numa_node": -1})
    assert [memory.numa_node_of(f"0000:{bus}:00.0") for bus in ("3b", "3c", "3d")] == [1, None, None]


@pytest.mark.parametrize("native", [True, False], ids=["native", "fallback"])
def test_mappings_of_shared_memory_see_each_other(native, monkeypatch):
    monkeypatch.setattr(memory, "_LINUX", native and memory._LINUX)
    assert memory.available_bytes() > 0 < memory.usable_cores()
    fd = memory.create_shared(10_000)
    first = memory.map_resident(10_000, fd)
    first[:2] = b"kv"
    second = memory.map_resident(10_000, fd)
    assert os.fstat(fd).st_nlink == 0
    os.close(fd)
    assert second == b"kv" + bytes(9_998)


@linux_only
@pytest.mark.parametrize("native", [True, False], ids=["native", "fallback"])
@pytest.mark.parametrize("shared", [False, True])
def test_mapped_memory_is_already_resident(shared, native, monkeypatch):
    fd = memory.create_shared(1024 * mmap.PAGESIZE) if shared else None
    monkeypatch.setattr(memory, "_LINUX", native)
    data = np.frombuffer(memory.map_resident(1024 * mmap.PAGESIZE, fd), np.uint8)
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    data[:] = 1
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < 32
    if shared:
        os.close(fd)


@linux_only
def test_memory_is_bound_to_a_node(caplog):
    data = np.frombuffer(memory.map_resident(1 << 16, numa_node=0), np.uint8)
    if "not permitted" in caplog.text or "not implemented" in caplog.text:
        pytest.skip("this kernel or container has no mbind")
    with open("/proc/self/numa_maps") as maps:
        assert f"{data.ctypes.data:x} prefer:0 " in maps.read()


@linux_only
def test_a_failed_binding_is_a_warning(caplog):
    assert memory.map_resident(4096, numa_node=1000) == bytes(4096)
    assert "cannot bind the host pool to NUMA node 1000" in caplog.text


FAULTS_OF_A_LAYER = """
import resource
from concurrent.futures import ThreadPoolExecutor
from kvtier.runtime.pools.host import keep_freed_memory

def layer():
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    [bytearray(1 << 20) for _ in range(100)]
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

keep_freed_memory()
with ThreadPoolExecutor(1) as thread:
    print([thread.submit(layer).result() for _ in range(3)][-1])
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the options are glibc's")
@pytest.mark.parametrize(
    "theirs", [{}, {"MALLOC_TOP_PAD_": "0"}, {"GLIBC_TUNABLES": "glibc.malloc.top_pad=0"}]
)
def test_freed_memory_is_used_again_without_faults_unless_the_user_tuned_malloc(theirs):
    faults = subprocess.check_output([sys.executable, "-P", "-c", FAULTS_OF_A_LAYER], env=os.environ | theirs)
    assert (int(faults) < 25) == (not theirs)


def test_streaming_copies_keep_the_users_tunables():
    ours = "glibc.cpu.x86_non_temporal_threshold=0x40000"
    assert memory.streaming_copy_environment({"A": "b"}) == {"A": "b", "GLIBC_TUNABLES": ours}
    for theirs, wanted in [("x=1", f"x=1:{ours}"), (f"{ours}00", f"{ours}00")]:
        assert memory.streaming_copy_environment({"GLIBC_TUNABLES": theirs}) == {"GLIBC_TUNABLES": wanted}
