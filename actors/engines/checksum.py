"""A checksum of a model's weights that is quick enough to take again and again."""

from __future__ import annotations

from collections.abc import Iterable
from threading import Thread

import torch
from torch import Tensor
from xxhash import xxh3_128_intdigest

_COLUMNS = 4093  # This is a prime, so that the rows of a weight begin in different columns.
_PIECE_BYTES = 8 << 20  # Threads share a large tensor in pieces of this size.


def checksum(tensors: Iterable[Tensor]) -> int:
    """Return a number that changes with any tensor's bytes, shape or dtype, and with their order.

    It reads each tensor once, where it lies, so the memory's bandwidth bounds it, as it does a dense model's
    decode step. It depends on the device, and so can show a change but cannot serve as an identity.
    """
    numbers: dict[object, int] = {}
    outline, pieces = [], list[Tensor]()
    for tensor in tensors:
        place = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if place not in numbers and tensor.numel():  # Tied weights are read once.
            data = tensor.detach().contiguous().view(-1).view(torch.uint8)
            pieces += data.split(_PIECE_BYTES) if data.is_cpu or len(data) < 8 * _COLUMNS else [_fold(data)]
        outline.append((numbers.setdefault(place, len(numbers)), place[1:]))
    # Only now does it wait for a GPU, which so has all its work queued.
    left, digests = enumerate([piece.cpu().numpy().data for piece in pieces]), {}

    def hash_pieces() -> None:
        for number, piece in left:
            digests[number] = xxh3_128_intdigest(piece, seed=number)

    # An executor would refuse work once the main thread has ended, though other threads may go on.
    threads = [Thread(target=hash_pieces, name="kvtier-checksum") for _ in range(torch.get_num_threads() - 1)]
    for thread in threads:
        thread.start()
    hash_pieces()
    for thread in threads:
        thread.join()
    return sum((digests[at] for at in range(len(pieces))), xxh3_128_intdigest(repr(outline).encode()))


def is_readable(tensor: Tensor) -> bool:
    """Whether `checksum` can take it. An offloaded, packed or sparse tensor has no plain bytes."""
    return type(tensor.data) is Tensor and tensor.layout == torch.strided and not tensor.is_meta


def _fold(data: Tensor) -> Tensor:
    """Shrink bytes on their own device: lay them out as a table of 64-bit words, and sum each column.

    Unlike a plain sum, the result also changes when values trade places.
    """
    whole = len(data) - len(data) % (8 * _COLUMNS)
    table = data[:whole].clone() if data.storage_offset() % 8 or data.data_ptr() % 8 else data[:whole]
    return torch.cat([table.view(torch.int64).view(-1, _COLUMNS).sum(0).view(torch.uint8), data[whole:]])
