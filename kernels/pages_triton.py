"""Page gather and scatter in Triton, straight between an engine's tensors and pinned host memory.

`pages` describes the arguments and holds the torch reference.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtier.kernels import pages as reference
from kvtier.kernels.pages import INTEGERS, as_integers

# Bytes in flight fill the bus, so a few programs with large tiles do, and leave the other SMs to the model.
PROGRAMS = 8
WARPS = 16
TILE_WORDS = 4096
CHECK_PAGES = 3


class PageKernel:
    """Gathers or scatters one part of KV. One launch covers any range of layers.

    Each layer may be its own allocation, so the kernel finds them in a table of addresses and strides.
    """

    def __init__(
        self, views: Sequence[Tensor], packed: Tensor, *, scatter: bool, word_bytes: int = 0
    ) -> None:
        _, _, heads, page_size, dim = packed.shape
        item_bytes = packed.element_size()
        word_bytes = word_bytes or _word_bytes(views, packed)
        self._views = views  # The table holds only their addresses.

        def words(items: int) -> int:
            return items * item_bytes // word_bytes

        table = [[view.data_ptr(), *map(words, view.stride()[:3]), view.stride(3)] for view in views]
        self._table = torch.tensor(table, dtype=torch.int64, device=views[0].device)
        self._packed = packed[0, 0, 0, 0].view(INTEGERS[word_bytes])  # Only its address and type matter.
        self._packed_strides = [words(stride) for stride in packed.stride()[:3]]
        block = min(TILE_WORDS, triton.next_power_of_2(heads * page_size * words(dim)))
        self.constants = {
            "HEADS": heads,
            "PAGE_SIZE": page_size,
            "DIM": words(dim),
            "TILE_PAGES": TILE_WORDS // block,
            "BLOCK": block,
            "SCATTER": scatter,
        }

    def __call__(self, pages: Tensor, slots: Tensor, layers: range) -> None:
        """Launch on the current stream. `pages` and `slots` are int64, on the views' device."""
        move_pages[(PROGRAMS,)](
            self._table,
            pages,
            self._packed,
            slots,
            len(pages),
            layers.start,
            len(layers),
            *self._packed_strides,
            **self.constants,
            num_warps=WARPS,
        )

    def check(self, scratch: Tensor) -> None:
        """Raise unless the compiled kernel moves the same bits as the reference does on the CPU.

        A miscompiled one would store wrong KV under a good checksum. `scratch` is like `packed`, with
        CHECK_PAGES slots. The engine's tensors are not touched.
        """
        scatter, noise = bool(self.constants["SCATTER"]), torch.Generator().manual_seed(0)
        packed, like = as_integers(scratch[:2]), self._views[0]
        expected = torch.empty(2, *packed.shape, dtype=packed.dtype)
        expected.view(torch.uint8).random_(generator=noise)
        packed.copy_(expected[1])
        order = sorted(range(like.dim()), key=like.stride, reverse=True)
        views = [
            torch.empty_permuted(view.shape, order, dtype=view.dtype, device=like.device).copy_(view)
            for view in expected[0]
        ]
        pages, slots = torch.tensor([2, 0]), torch.tensor([1, 2])
        same = PageKernel(views, packed, scatter=scatter, word_bytes=self._packed.element_size())
        same(pages.to(like.device), slots.to(like.device), range(len(views)))
        reference.move(list(expected[0]), pages, expected[1], slots, scatter=scatter)
        on_card = torch.stack(views).cpu()  # waits for the kernel
        if not (torch.equal(on_card, expected[0]) and torch.equal(packed, expected[1])):
            raise RuntimeError(f"the page kernel, compiled by Triton {triton.__version__}, moves wrong bits")


def _word_bytes(views: Sequence[Tensor], packed: Tensor) -> int:
    """Return the size of the widest integer, up to 8 bytes, in which every vector can be moved."""
    item_bytes = packed.element_size()
    if any(view.stride(3) != 1 for view in views):
        return item_bytes
    tensors = [*views, packed]
    strides = (stride * item_bytes for tensor in tensors for stride in tensor.stride()[:-1])
    return math.gcd(8, packed.shape[-1] * item_bytes, *strides, *(tensor.data_ptr() for tensor in tensors))


# Nothing that differs between launches is specialized on, so the kernel compiles once.
@triton.jit(do_not_specialize=["pages", "slots", "count", "first_layer", "layers"])  # type: ignore[untyped-decorator]
def move_pages(  # type: ignore[no-untyped-def]
    table,
    pages,
    packed,
    slots,
    count,
    first_layer,
    layers,
    packed_layer_stride,
    packed_slot_stride,
    packed_head_stride,
    HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    TILE_PAGES: tl.constexpr,
    BLOCK: tl.constexpr,
    SCATTER: tl.constexpr,
):
    # A tile is BLOCK words of one layer of TILE_PAGES pages: a piece of a large page, or many small ones.
    head_words: tl.constexpr = PAGE_SIZE * DIM
    blocks: tl.constexpr = (HEADS * head_words + BLOCK - 1) // BLOCK
    tiles = (count + TILE_PAGES - 1) // TILE_PAGES * layers * blocks
    tile = tl.program_id(0)
    while tile < tiles:
        layer = (first_layer + tile // blocks % layers).to(tl.int64)
        index = tile // blocks // layers * TILE_PAGES + tl.arange(0, TILE_PAGES)[:, None]
        word = tile % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
        page = tl.load(pages + index, mask=index < count, other=0)
        slot = tl.load(slots + index, mask=index < count, other=0)
        head = (word // head_words).to(tl.int64)
        in_head = word % head_words

        row = table + layer * 5
        view = tl.load(row).to(packed.dtype) + page * tl.load(row + 1)
        view += head * tl.load(row + 2) + in_head // DIM * tl.load(row + 3) + in_head % DIM * tl.load(row + 4)
        record = packed + layer * packed_layer_stride + slot * packed_slot_stride
        record += head * packed_head_stride + in_head

        inside = (index < count) & (word < HEADS * head_words)
        if SCATTER:
            tl.store(view, tl.load(record, mask=inside), mask=inside)
        else:
            tl.store(record, tl.load(view, mask=inside), mask=inside)
        tile += tl.num_programs(0)
