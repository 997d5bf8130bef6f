"""The calls into NVIDIA's driver, against a C library that has the prototypes of NVIDIA's own cuda.h."""

import ctypes
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvtier.runtime.errors import CacheError
from kvtier.runtime.pools import cuda as driver
from kvtier.runtime.pools import pool as pools
from kvtier.runtime.pools.pool import Pool
from support.layouts import SPECS

CARD = torch.device("cuda", 0)

# cuda.h gives each function its versioned name. Host memory stands in for the card's.
SOURCE = """
#include <cuda.h>
#include <stdlib.h>
#include <string.h>

int version = 13000, refuses, held, depth, batches;
#define WIDE 0x7f0012345678
#define NEED(condition) if (refuses || !depth || !(condition)) return CUDA_ERROR_INVALID_VALUE

CUresult cuInit(unsigned flags) { return flags; }
CUresult cuDriverGetVersion(int *out) { *out = version; return 0; }
CUresult cuGetErrorString(CUresult error, const char **text) { *text = "invalid argument"; return 0; }
CUresult cuDeviceGet(CUdevice *card, int index) { *card = index; return 0; }
CUresult cuDeviceGetAttribute(int *out, CUdevice_attribute which, CUdevice card) {
    *out = which == CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM; return 0;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice card) { *out = (CUcontext)WIDE; return 0; }
CUresult cuCtxPushCurrent(CUcontext context) { depth++; return context != (CUcontext)WIDE; }
CUresult cuCtxPopCurrent(CUcontext *out) { depth--; return 0; }
CUresult cuCtxSynchronize(void) { NEED(1); return 0; }
CUresult cuMemHostRegister(void *at, size_t size, unsigned flags) {
    NEED(flags == (CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP));
    ((char *)at)[size - 1] = 1; held++; return 0;
}
CUresult cuMemHostUnregister(void *at) { NEED(1); held--; return 0; }
CUresult cuMemAlloc(CUdeviceptr *out, size_t size) {
    NEED(1); *out = (CUdeviceptr)malloc(size); held++; return 0;
}
CUresult cuMemFree(CUdeviceptr at) { NEED(1); free((void *)at); held--; return 0; }
CUresult cuIpcGetMemHandle(CUipcMemHandle *out, CUdeviceptr at) {
    NEED(1); memcpy(out->reserved + CU_IPC_HANDLE_SIZE - 8, &at, 8); return 0;
}
CUresult cuIpcOpenMemHandle(CUdeviceptr *out, CUipcMemHandle handle, unsigned flags) {
    NEED(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    memcpy(out, handle.reserved + CU_IPC_HANDLE_SIZE - 8, 8); held++; return 0;
}
CUresult cuIpcCloseMemHandle(CUdeviceptr at) { NEED(1); held--; return 0; }
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    NEED(stream == (CUstream)WIDE); memcpy((void *)to, (void *)from, size); return 0;
}
#undef cuMemcpyBatchAsync
#define BATCH CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count, \\
    CUmemcpyAttributes *how, size_t *firsts, size_t kinds
CUresult cuMemcpyBatchAsync_v2(BATCH, CUstream stream) {
    NEED(kinds == 1 && !*firsts && how->srcAccessOrder == CU_MEMCPY_SRC_ACCESS_ORDER_STREAM);
    NEED(how->flags == CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE && stream == (CUstream)WIDE);
    while (count--) cuMemcpyAsync(to[count], from[count], sizes[count], stream);
    batches++; return 0;
}
#if CUDA_VERSION >= 13000
#define cuMemcpyBatchAsync batch_of_cuda_12
CUresult cuMemcpyBatchAsync(BATCH, size_t *failed, CUstream stream) __asm__("cuMemcpyBatchAsync");
#endif
CUresult cuMemcpyBatchAsync(BATCH, size_t *failed, CUstream stream) {
    *failed = -1; return cuMemcpyBatchAsync_v2(to, from, sizes, count, how, firsts, kinds, stream);
}
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    if not (triton := find_spec("triton")) or not shutil.which("cc"):
        pytest.skip("needs a C compiler, and the cuda.h that comes with triton")
    library = tmp_path_factory.mktemp("driver") / "stand_in.so"
    headers = Path(triton.origin).parent / "backends/nvidia/include"
    command = ["cc", "-shared", "-fPIC", "-Wl,-Bsymbolic", f"-I{headers}", "-o", library, "-xc", "-"]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    return ctypes.CDLL(library)


@pytest.fixture
def variable(built, monkeypatch):
    """Gives one of the library's integers by name."""

    def find(name):
        return ctypes.c_int.in_dll(built, name)

    def as_tensor(allocation, device):
        interface = allocation.__cuda_array_interface__ | {"version": 3}
        return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface, owner=allocation)))

    for name in ("_context", "_can_batch", "_version"):
        monkeypatch.setattr(driver, name, getattr(driver, name).__wrapped__)
    monkeypatch.setattr(driver, "_library", lambda: built)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch, "as_tensor", as_tensor)
    monkeypatch.setattr(pools, "_gpu", lambda near: near)
    find("refuses").value = find("batches").value = 0
    yield find
    assert find("held").value == find("depth").value == 0


def test_a_handle_opens_the_same_bytes_and_the_last_view_frees_them(variable):
    data, handle = driver.allocate_shared(CARD, 100)
    view = driver.open_shared(CARD, handle, 100)[50:]
    assert view.data_ptr() == data.data_ptr() + 50
    assert variable("held").value == 2
    del view
    assert variable("held").value == 1


@pytest.mark.parametrize(("version", "batches"), [(12040, 0), (12080, 3), (13000, 3)])
def test_each_driver_version_copies(variable, version, batches):
    variable("version").value = version
    source, target = np.arange(2500), np.zeros(2500, np.int64)
    addresses = target.ctypes.data + 8 * source[::-1], source.ctypes.data + 8 * source
    driver.copy_async(SimpleNamespace(cuda_stream=0x7F0012345678, device=CARD), *addresses, np.full(2500, 8))
    assert np.array_equal(target, source[::-1])
    assert variable("batches").value == batches


@pytest.mark.parametrize("refuses", [False, True])
def test_a_host_pool_is_pinned_to_its_last_byte_or_warns(variable, refuses, caplog):
    variable("refuses").value = refuses
    host = Pool.allocate(SPECS["mha-float32"], 4, 5, near=CARD, bind_numa=False)
    assert host.pinned == host.buffer[-1] == (not refuses)
    assert ("cannot be pinned" in caplog.text) == refuses
    host.close()


def test_a_refusal_names_the_call(variable):
    variable("refuses").value = True
    with pytest.raises(CacheError, match="cuIpcOpenMemHandle_v2 failed: invalid argument"):
        driver.open_shared(CARD, bytes(64), 100)
