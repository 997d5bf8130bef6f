"""The same loop on two tensor-parallel ranks of unequal speed.

torchrun --standalone --nproc-per-node 2 examples/two_ranks.py
"""

import tempfile
import time

import torch
import torch.distributed as dist
from scheduler_loop import SPEC, config, demonstrate, forward

from kvtier.runtime import Cache


def share(numbers: list[int]) -> list[int]:
    """Rank 0's numbers, on every rank."""
    count = torch.tensor(len(numbers))
    dist.broadcast(count, 0)
    data = torch.tensor(numbers or [0] * int(count), dtype=torch.int64)
    dist.broadcast(data, 0)
    return data.tolist()


def forward_on_all_ranks(cache: Cache, tokens: list[int], start: int, pages: list[int]) -> int:
    share([start, len(tokens), *tokens, *pages])  # page tables travel with the batch
    token = forward(cache, tokens, start, pages)
    dist.barrier()  # commit only what every rank has written
    return token


def follow(cache: Cache) -> None:
    """The other ranks hold no leases. Their cache moves their shard by itself."""
    while len(step := share([])) > 1:
        start, count, *rest = step
        time.sleep(0.01)
        forward(cache, rest[:count], start, rest[count:])
        dist.barrier()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    spec = SPEC.shard(dist.get_rank(), tp_size=dist.get_world_size())
    with (
        tempfile.TemporaryDirectory() as store,
        Cache(spec, config(store), model_id="toy@1", group=dist.group.WORLD) as cache,
    ):
        if dist.get_rank():
            follow(cache)
        else:
            demonstrate(cache, forward_on_all_ranks)
            share([0])
    dist.destroy_process_group()
