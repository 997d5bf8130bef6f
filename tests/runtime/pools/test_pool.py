import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import msgpack
import pytest
import torch

from kvtier.runtime.pools import host as memory
from kvtier.runtime.pools.pool import Pool
from kvtier.runtime.spec import KVSpec
from support.layouts import DEVICES, SPECS, bits, engine_layers, needs_gpu, randomize, snapshot

SPEC = SPECS["mha-float32"]

BORROWER = """
import os, signal, sys
import msgpack, torch
from kvtier.runtime.pools.pool import Pool
from kvtier.runtime.spec import KVSpec

pool = Pool.attach(KVSpec.mha(3, 2, 8, "float32"), 4, *msgpack.unpackb(sys.stdin.buffer.read()))
pool.layers[2][1][3] += 1
torch.get_device_module(pool.device).synchronize()
os.kill(os.getpid(), signal.SIGKILL)
"""


def is_open(fd):
    with suppress(OSError):
        return bool(os.fstat(fd))
    return False


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_a_new_pool_is_zero_and_has_a_view_of_each_part(spec, device):
    pool = Pool.allocate(spec, 3, 5, device)
    wanted = [((5, spec.heads, 3, part.dim), getattr(torch, part.dtype), pool.device) for part in spec.parts]
    assert [[(v.shape, v.dtype, v.device) for v in views] for views in pool.layers] == [wanted] * spec.layers
    assert not snapshot(pool.layers).any()


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_a_record_is_one_head_by_layer_part_token_and_dim(spec, page_size):
    pool = Pool.allocate(spec, page_size, 3)
    randomize(pool.layers, seed=0)
    assert len(pool.buffer) == 3 * pool.page_bytes == 3 * page_size * spec.token_bytes
    for head in range(spec.heads):
        start = 2 * pool.page_bytes + head * pool.record_bytes
        record = b"".join(bits(view[2, head]).numpy().tobytes() for views in pool.layers for view in views)
        assert pool.buffer[start : start + pool.record_bytes] == record


def test_records_written_through_the_buffer_at_one_tp_size_are_read_at_another():
    whole, shard = Pool.allocate(SPEC, 4, 2), Pool.allocate(SPEC.shard(1, tp_size=2), 4, 2)
    randomize(whole.layers, seed=0)
    shard.buffer[: shard.record_bytes] = whole.buffer[whole.record_bytes : whole.page_bytes]
    second_head = [[view[:, 1:] for view in views] for views in whole.layers]
    assert torch.equal(snapshot(shard.layers)[0], snapshot(second_head)[0])


def test_misaligned_parts_are_refused_with_a_page_size_that_works():
    spec = KVSpec.nsa(2, 8, 3, "float32", index_dtype="uint8")
    with pytest.raises(ValueError, match=r"part 'latent' would not be aligned.*multiple of 4"):
        Pool.allocate(spec, 1, 4)
    assert Pool.allocate(spec, 4, 4).record_bytes == 2 * 4 * 35


@pytest.mark.parametrize(("page_size", "pages"), [(0, 4), (4, 0), (4, -1)])
def test_an_empty_pool_is_refused(page_size, pages):
    with pytest.raises(ValueError, match="at least one page"):
        Pool.allocate(SPEC, page_size, pages)


@pytest.mark.parametrize("shared", [False, True])
def test_a_pool_beyond_the_memory_is_refused_beforehand(shared, monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 2 << 20)
    with pytest.raises(MemoryError, match=r"^a pool of 8,192 tokens needs 3 MiB on cpu, but only 2 MiB are"):
        Pool.allocate(SPEC, 4, 2048, shared=shared)


@pytest.mark.parametrize("device", DEVICES)
def test_borrowers_are_killed_and_the_pool_keeps_what_they_wrote(device):
    pool = Pool.allocate(SPEC, 4, 5, device, shared=True)
    # Each costs an import of torch, and on a CPU the next test covers a second borrower.
    borrowers = 1 if device == "cpu" else 3
    for _ in range(borrowers):
        handle, fds = pool.export()
        command = [sys.executable, "-P", "-c", BORROWER]
        ended = subprocess.run(command, input=msgpack.packb([handle, fds]), pass_fds=fds, check=False)
        assert ended.returncode == -signal.SIGKILL
    assert (pool.layers[2][1][3] == borrowers).all()
    assert sum(view.sum() for views in pool.layers for view in views) == borrowers * 2 * 4 * 8


def test_borrowers_share_the_bytes_and_close_only_their_own_descriptors():
    pool = Pool.allocate(SPEC, 4, 5, shared=True)
    for seed in range(2):
        handle, [fd] = pool.export()
        randomize(pool.layers, seed)
        before = snapshot(pool.layers)
        borrowed = Pool.attach(SPEC, 4, handle, [passed := os.dup(fd)])
        assert not is_open(passed)
        assert torch.equal(snapshot(borrowed.layers), before)
        borrowed.buffer[:3] = b"abc"
        borrowed.close()
        assert pool.buffer[:3] == b"abc"
    pool.close()
    assert not is_open(fd)


def test_attaching_with_another_spec_or_descriptor_is_refused():
    pool, other = Pool.allocate(SPEC, 4, 5, shared=True), Pool.allocate(SPEC, 4, 2, shared=True)
    handle, [fd] = pool.export()
    with pytest.raises(ValueError, match=r"holds .* 8 float32\), not .* 16 float16"):
        Pool.attach(KVSpec.mha(3, 2, 16, "float16"), 4, handle, [passed := os.dup(fd)])
    assert not is_open(passed)
    with pytest.raises(ValueError, match="one descriptor of 7680 bytes"):
        Pool.attach(SPEC, 4, handle, [os.dup(other.export()[1][0])])


def test_only_shared_pools_export_and_only_allocated_ones_have_a_buffer():
    with pytest.raises(ValueError, match="shared=True"):
        Pool.allocate(SPEC, 4, 5).export()
    with pytest.raises(ValueError, match="that kvtier allocated"):
        len(Pool.adopt(SPEC, 4, engine_layers(SPEC, 4, 5, "NHD")).buffer)


@pytest.mark.parametrize("shared", [False, True])
def test_views_outlive_close(shared):
    pool = Pool.allocate(SPEC, 4, 5, shared=shared)
    view, record = pool.layers[0][0], pool.buffer[:4]
    pool.close()
    pool.close()
    assert pool.layers == []
    view[0, 0, 0, 0] = 1.5
    del view
    assert record.cast("f")[0] == 1.5


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_last_view_unmaps_a_closed_pool():
    pool = Pool.allocate(SPEC, 4, 5, shared=True)
    mapping = f" {os.fstat(pool.export()[1][0]).st_ino} "
    view = pool.buffer
    pool.close()
    assert mapping in Path("/proc/self/maps").read_text()
    del view
    assert mapping not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)])
def test_gpu_memory_is_checked_pinned_and_given_back(device):
    with pytest.raises(MemoryError, match="MiB are available"):
        Pool.allocate(SPEC, 4, 1 << 32, device)
    host = Pool.allocate(SPEC, 4, 5, near=torch.device(device))
    view = host.data
    assert view.is_pinned()
    host.close()
    assert not view.is_pinned()
    # Together these exceed the card.
    pages = torch.cuda.mem_get_info()[0] // 3 // host.page_bytes
    for _ in range(5):
        (pool := Pool.allocate(SPEC, 4, pages, device, shared=True)).close()
    assert pool.closed


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda v: v[:4], r"has shape \[4, 2, 4, 8\], but .* is \[5, 2, 4, 8\]"),
        (lambda v: v.transpose(1, 2), r"has shape \[5, 4, 2, 8\]"),
        (lambda v: v[0, 0, 0, 0], r"has shape \[\]"),
        (lambda v: v.half(), "has dtype torch.float16, but the spec says float32"),
        (lambda v: v.to("meta"), "is on meta, but the first tensor is on cpu"),
        (lambda v: v[:1].expand_as(v), "overlaps itself"),
        (lambda v: v.as_strided(v.shape, (63, 32, 8, 1)), "overlaps itself"),
        (lambda v: v.numpy(), "is a ndarray, not a tensor"),
    ],
)
def test_adopt_names_the_tensor_that_does_not_fit(spoil, message):
    layers = engine_layers(SPEC, 4, 5, "HND")
    layers[2] = (layers[2][0], spoil(layers[2][1]))
    with pytest.raises(ValueError, match=f"layer 2, part 'v' {message}"):
        Pool.adopt(SPEC, 4, layers)


def test_adopt_counts_layers_and_parts():
    layers = engine_layers(SPEC, 4, 5, "HND")
    with pytest.raises(ValueError, match="has 3 layers, but 2 were given"):
        Pool.adopt(SPEC, 4, layers[:2])
    with pytest.raises(ValueError, match=r"layer 1 needs one tensor for each of \(k, v\), not 1"):
        Pool.adopt(SPEC, 4, [layers[0], layers[1][:1], layers[2]])
