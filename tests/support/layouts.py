"""KV specs, and pools of random bits in kvtier's layout and in engines' layouts."""

from array import array

import pytest
import torch

from kvtier.runtime.pools.pool import Pool
from kvtier.runtime.spec import KVSpec

needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]

SPECS = {
    "mha-float32": KVSpec.mha(3, 2, 8, "float32"),
    "mha-bfloat16-later-layers": KVSpec.mha(2, 3, 6, "bfloat16", first_layer=5),
    "mha-float16-odd": KVSpec.mha(2, 2, 5, "float16"),
    "mha-e4m3": KVSpec.mha(2, 2, 16, "float8_e4m3fn"),
    "mla-e5m2-odd": KVSpec.mla(3, 9, "float8_e5m2"),
    "nsa-mixed": KVSpec.nsa(2, 12, 6, "bfloat16", index_dtype="uint8", first_layer=1),
}

# The order in memory of (l)ayer, (s)tacked K and V, (p)age, (h)ead, (t)oken and (d)im.
LAYOUTS = {
    "NHD": "pthd",
    "HND": "phtd",
    "head-first": "hptd",
    "dim-before-token": "phdt",
    "stacked-NHD": "spthd",
    "stacked-in-page": "pshtd",
    "all-layers": "plsthd",
}


def bits(tensor):
    """A copy on the CPU that compares equal only if every bit does."""
    return (
        tensor.cpu()
        .clone(memory_format=torch.contiguous_format)
        .view(-1)
        .view(torch.uint8)
        .view(len(tensor), -1)
    )


def randomize(layers, seed):
    generator = torch.Generator().manual_seed(seed)
    for views in layers:
        for view in views:
            noise = torch.randint(256, (view.nbytes,), dtype=torch.uint8, generator=generator)
            integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[view.element_size()]
            view.view(integer).copy_(noise.view(integer).view(view.shape))
    torch.get_device_module(view.device).synchronize(view.device)  # Copies run on other streams.
    return layers


def engine_layers(spec, page_size, pages, layout, device="cpu"):
    """For each layer, a view [pages, heads, page_size, dim] of each part."""
    order, tensors = LAYOUTS[layout], {}

    def view(layer, index, part):
        sizes = {
            "l": spec.layers,
            "s": len(spec.parts),
            "p": pages,
            "h": spec.heads,
            "t": page_size,
            "d": part.dim,
        }
        key = (None if "l" in order else layer, None if "s" in order else index, part.dim, part.dtype)
        if key not in tensors:
            shape = [sizes[axis] for axis in order]
            tensors[key] = torch.empty(shape, dtype=getattr(torch, part.dtype), device=device)
        tensor = tensors[key].permute([order.index(axis) for axis in "lsphtd" if axis in order])
        return tensor[tuple(at for axis, at in (("l", layer), ("s", index)) if axis in order)]

    layers = [tuple(view(layer, *part) for part in enumerate(spec.parts)) for layer in range(spec.layers)]
    return randomize(layers, seed=1)


def snapshot(layers):
    """Every bit of each page: [pages, bytes]."""
    return torch.cat([bits(view) for views in layers for view in views], dim=1)


def make_pools(spec=SPECS["mha-float32"], page_size=4, layout=None, device="cpu", pages=9):
    if layout:
        pool = Pool.adopt(spec, page_size, engine_layers(spec, page_size, pages, layout, device))
    else:
        pool = Pool.allocate(spec, page_size, pages, device)
        randomize(pool.layers, seed=1)
    host = Pool.allocate(spec, page_size, pages + 2, near=pool.device)
    randomize(host.layers, seed=2)
    return pool, host


def check_round_trip(copier, pool, host, saved, slots, loaded, on_layer=None):
    """Exactly the named pages change, and they get exactly the saved bits."""
    on_device, on_host = snapshot(pool.layers), snapshot(host.layers)
    copier.to_host(array("i", saved), slots)
    on_host[slots] = on_device[saved]
    assert torch.equal(snapshot(host.layers), on_host)
    copier.to_device(array("i", slots), loaded, on_layer)
    on_device[loaded] = on_host[slots]
    assert torch.equal(snapshot(pool.layers), on_device)
    assert torch.equal(snapshot(host.layers), on_host)
