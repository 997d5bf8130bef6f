"""The collective operations of a model's ranks. With one rank they cost nothing."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import msgpack
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from kvtier.actors.model.config import ModelError

_T = TypeVar("_T")

_DEADLINE = timedelta(minutes=10)
_IDLE = timedelta(days=36500)
_TEXT_BYTES = 1024


class Ranks:
    """One rank's view of all ranks. Its number is `stage * tp_size + tp_rank`.

    The pipeline stages form a ring: the last hands its output to the first, which computes the logits.
    """

    def __init__(self, rank: int, tp_size: int, pp_size: int, device: torch.device) -> None:
        self.rank, self.tp_size, self.pp_size = rank, tp_size, pp_size
        self.stage, self.tp_rank = divmod(rank, tp_size)
        self.size = tp_size * pp_size
        self._device = device
        if self.size == 1:
            return
        backend = "nccl" if device.type == "cuda" else "gloo"
        self._control = dist.new_group(timeout=_DEADLINE, backend="gloo")
        # A follower's wait for the next call is the one wait without a deadline. It sleeps, and
        # ends with an error if rank 0 dies.
        self._wake = dist.new_group(timeout=_IDLE if rank else _DEADLINE, backend="gloo")
        grid = np.arange(self.size).reshape(pp_size, tp_size)  # a row for each stage
        if tp_size > 1:
            self._tensor = dist.new_subgroups_by_enumeration(grid.tolist(), _DEADLINE, backend)[0]
        if pp_size > 1:
            self._pipeline = dist.new_subgroups_by_enumeration(grid.T.tolist(), _DEADLINE, backend)[0]

    def share(self, total: int) -> slice:
        """Return this rank's part of a dimension that tensor parallelism splits, evenly or not."""
        return slice(total * self.tp_rank // self.tp_size, total * (self.tp_rank + 1) // self.tp_size)

    def send_call(self, method: str, *arguments: Any) -> None:
        """On rank 0, have the other ranks call a method of their runners. On those it does nothing."""
        if self.size > 1 and self.rank == 0:
            body = msgpack.packb([method, *arguments], default=list, unicode_errors="surrogatepass")
            dist.broadcast(torch.tensor([len(body)]), 0, self._wake)
            dist.broadcast(torch.frombuffer(bytearray(body), dtype=torch.uint8), 0, self._control)

    def receive_call(self) -> Any:
        """Wait for rank 0's next `send_call`, and return the method's name and its arguments, in a list."""
        dist.broadcast(length := torch.empty(1, dtype=torch.int64), 0, self._wake)
        dist.broadcast(body := torch.empty(int(length), dtype=torch.uint8), 0, self._control)
        return msgpack.unpackb(body.numpy(), unicode_errors="surrogatepass")

    def barrier(self, flags: Tensor | None = None) -> list[int]:
        """Wait until all work that any rank has begun has ended. Return the `flags` that any rank has set."""
        if flags is not None:
            flags = flags.to("cpu", torch.uint8)  # waits for the device
            if self.size > 1:
                dist.all_reduce(flags, dist.ReduceOp.MAX, self._control)
            return flags.nonzero()[:, 0].tolist()
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        if self.size > 1:
            dist.barrier(self._control)
        return []

    def all_or_none(self, what: str, work: Callable[[], _T]) -> _T:
        """Do `work` on this rank, as the others do. If it fails on any rank, all raise ModelError."""
        try:
            result = work()
        except BaseException as error:  # a panic in a library's Rust code is no Exception
            reason = str(error) if isinstance(error, ModelError) else f"cannot load {what}: {error!r:.600}"
            self.all_gather_text(f"!{reason}")  # the mark keeps an empty reason from passing for success
            raise ModelError(reason) from error
        for rank, report in enumerate(self.all_gather_text("")):
            if report:
                raise ModelError(f"rank {rank}: {report[1:]}")
        return result

    def all_gather_text(self, text: str) -> list[str]:
        """Return every rank's line of text, on every rank."""
        if self.size == 1:
            return [text]
        encoded = text.encode(errors="replace")[:_TEXT_BYTES].ljust(_TEXT_BYTES, b"\0")
        own = torch.tensor(list(encoded))
        parts = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(parts, own, self._control)
        return [bytes(part.tolist()).rstrip(b"\0").decode(errors="replace") for part in parts]

    def all_reduce(self, partial: Tensor) -> Tensor:
        """Sum a tensor over the ranks of this stage, in place."""
        if self.tp_size > 1:
            dist.all_reduce(partial, group=self._tensor)
        return partial

    def all_gather_columns(self, columns: Tensor, total: int) -> Tensor:
        """Join the `share`s that the ranks of this stage have of `total` columns."""
        if self.tp_size == 1:
            return columns
        widest = -(-total // self.tp_size)
        own = torch.nn.functional.pad(columns, (0, widest - columns.shape[1])).contiguous()
        parts = [torch.empty_like(own) for _ in range(self.tp_size)]
        dist.all_gather(parts, own, self._tensor)
        widths = np.diff(total * np.arange(self.tp_size + 1) // self.tp_size).tolist()
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)

    def send(self, hidden: Tensor) -> None:
        """Send hidden states to the next stage."""
        dist.send(hidden.contiguous(), (self.rank + self.tp_size) % self.size, self._pipeline)

    def receive(self, hidden: Tensor) -> Tensor:
        """Fill `hidden` with the previous stage's output, and return it."""
        dist.recv(hidden, (self.rank - self.tp_size) % self.size, self._pipeline)
        return hidden
