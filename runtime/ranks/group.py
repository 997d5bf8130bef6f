"""The collective operations between the ranks of one cache."""

from __future__ import annotations

import json
from datetime import timedelta
from itertools import product
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from pydantic import TypeAdapter

from kvtier.runtime.errors import CacheError
from kvtier.runtime.spec import KVSpec

_TIMEOUT = timedelta(minutes=10)  # a dead rank is noticed at once; this is for one that loads or hangs
_MAX_ERROR_BYTES = 512
_OTHERS = np.iinfo(np.int64).max  # what a rank puts in the others' slots, so that MIN gathers


def _words(data: bytes, count: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(data[: count * 8].ljust(count * 8, b"\0")), dtype=torch.int64)


class Group:
    """The cache's own gloo group, so that its collectives never interleave with the model's."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        members = dist.get_process_group_ranks(group)
        self.rank, self.size, self._leader = group.rank(), len(members), members[0]
        self._group = dist.new_group(members, _TIMEOUT, "gloo", use_local_synchronization=True)

    def agree(self, numbers: list[int], error: str) -> list[int]:
        """Return the minimum of each number over the ranks. If any rank has an `error`, all raise it."""
        *least, all_well = self.reduce([*numbers, not error], torch.zeros(1))[0]
        if not all_well:
            raise CacheError(self.errors(error)[0])
        return least

    def errors(self, error: str) -> list[str]:
        """Gather the errors of all ranks that have one."""
        texts = self._gather(error.encode(errors="backslashreplace")[:_MAX_ERROR_BYTES])
        return [f"rank {rank}: {text.decode(errors='ignore')}" for rank, text in enumerate(texts) if text]

    def gather_specs(self, spec: KVSpec, identity: str) -> list[KVSpec]:
        """Return every rank's spec.

        Refuse ranks that differ in `identity` or claim the same layer and head: they would mix up their KV.
        """
        codec = TypeAdapter(tuple[KVSpec, str])
        specs, identities = zip(
            *map(codec.validate_json, self._gather(codec.dump_json((spec, identity)))), strict=True
        )
        writers: dict[tuple[int, int], int] = {}
        for rank, each in enumerate(specs):
            if identities[rank] != identities[0]:
                raise ValueError(
                    f"ranks 0 and {rank} differ in model_id, page size, parts, device_tier or peers"
                )
            for layer, head in product(range(each.layers), range(each.heads)):
                cell = each.first_layer + layer, each.first_head + head
                if spec.is_plain and not each.replica and writers.setdefault(cell, rank) != rank:
                    raise ValueError(
                        f"ranks {writers[cell]} and {rank} both claim layer {cell[0]}, head {cell[1]}; "
                        "give each the whole model's spec.shard(rank, tp_size, pp_size)"
                    )
        return list(specs)

    def gather_json(self, value: object) -> list[Any]:
        return [json.loads(text) for text in self._gather(json.dumps(value).encode())]

    def _gather(self, text: bytes) -> list[bytes]:
        """Return every rank's text, without any NUL at its end."""
        (longest,) = self.reduce([-len(text) - 1], torch.zeros(1))[0]
        rows = self.reduce([], _words(text, -(longest // 8)))[1]
        return [words.numpy().tobytes().rstrip(b"\0") for words in rows]

    def reduce(self, numbers: list[int], own: torch.Tensor) -> tuple[list[int], torch.Tensor]:
        """In one all-reduce, get the minimum of each number, and every rank's `own` int64 words as rows."""
        words = torch.full((len(numbers) + self.size * len(own),), _OTHERS)
        words[: len(numbers)] = torch.tensor(numbers, dtype=torch.int64)
        rows = words[len(numbers) :].view(self.size, -1)
        rows[self.rank] = own
        dist.all_reduce(words, dist.ReduceOp.MIN, self._group)
        return words[: len(numbers)].tolist(), rows

    def broadcast(self, data: bytes) -> bytes:
        """Return rank 0's `data` on every rank."""
        size = torch.tensor([len(data)])
        dist.broadcast(size, self._leader, self._group)
        if not size:
            return b""
        words = _words(data, -(-int(size) // 8))
        dist.broadcast(words, self._leader, self._group)
        return words.numpy().tobytes()[: int(size)]

    def close(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group(self._group)
