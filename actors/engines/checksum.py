"""A checksum of a model's weights that is quick enough to take again and again."""

from __future__ import annotations

from collections.abc import Mapping

import torch
import xxhash
from torch import Tensor

_WORD_BYTES = 8
_COLUMNS = 4093  # a prime, so that the rows of a weight begin in different columns


def checksum(tensors: Mapping[str, Tensor]) -> bytes:
    """Reads each tensor once, on its own device, and so costs about as much as a dense model's decode step.

    The bytes are laid out as a table of 64-bit words, and each column is summed. So unlike a plain sum, it
    also changes when values trade places. It is for noticing a change, and is not an identity.
    """
    digest, sums, seen = xxhash.xxh3_128(), [], set()
    for name, tensor in tensors.items():
        digest.update(f"{name} {tensor.dtype} {tensor.shape} {tensor.device}".encode())
        if not tensor.numel() or (place := (tensor.data_ptr(), tensor.shape, tensor.stride())) in seen:
            continue  # tied weights are read once
        seen.add(place)
        data = tensor.detach().contiguous().view(-1).view(torch.uint8)
        if data.storage_offset() % _WORD_BYTES or data.data_ptr() % _WORD_BYTES:
            data = data.clone()
        whole = len(data) - len(data) % (_COLUMNS * _WORD_BYTES)
        sums.append(data[whole:])
        if whole:
            sums.append(data[:whole].view(torch.int64).view(-1, _COLUMNS).sum(0).view(torch.uint8))
    for each in sums:  # only now, so that a GPU has all its work queued before the first wait
        digest.update(each.cpu().numpy().data)
    return digest.digest()
