"""What the ranks of one model say to each other. With one rank, nothing."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from kvtier.actors.model.config import ModelError
from kvtier.actors.model.step import Ints

_T = TypeVar("_T")

_DEADLINE = timedelta(minutes=10)
_IDLE = timedelta(days=36500)
_REPORT_BYTES = 1024


class Ranks:
    """Rank `stage * tp_size + tp_rank`. The stages form a ring: the last hands its output to the first."""

    def __init__(self, rank: int, tp_size: int, pp_size: int, device: torch.device) -> None:
        self.rank, self.tp_size, self.pp_size = rank, tp_size, pp_size
        self.stage, self.tp_rank = divmod(rank, tp_size)
        self.size = tp_size * pp_size
        self._device = device
        if self.size == 1:
            return
        backend = "nccl" if device.type == "cuda" else "gloo"

        def own_group(members: list[range]) -> Any:
            """Every rank must take part in making every group."""
            groups = [dist.new_group(list(ranks), _DEADLINE, backend) for ranks in members]
            return next(group for group, ranks in zip(groups, members, strict=True) if rank in ranks)

        self._control = dist.new_group(timeout=_DEADLINE, backend="gloo")
        # A follower's wait for the next command is the one wait without a deadline. It sleeps, and
        # ends with an error if rank 0 dies.
        self._wake = dist.new_group(timeout=_IDLE if rank else _DEADLINE, backend="gloo")
        if tp_size > 1:
            self._tensor = own_group([range(r, r + tp_size) for r in range(0, self.size, tp_size)])
        if pp_size > 1:
            self._pipeline = own_group([range(r, self.size, tp_size) for r in range(tp_size)])

    def share(self, total: int) -> slice:
        """This rank's part of a dimension that tensor parallelism splits, evenly or not."""
        return slice(total * self.tp_rank // self.tp_size, total * (self.tp_rank + 1) // self.tp_size)

    def command(self, kind: int, body: Ints) -> None:
        if self.size > 1:
            dist.broadcast(torch.tensor([kind, len(body)]), 0, self._wake)
            if len(body):
                dist.broadcast(torch.from_numpy(body), 0, self._control)

    def next_command(self) -> tuple[int, Ints]:
        header = torch.empty(2, dtype=torch.int64)
        dist.broadcast(header, 0, self._wake)
        kind, length = header.tolist()
        body = np.empty(length, np.int64)
        if length:
            dist.broadcast(torch.from_numpy(body), 0, self._control)
        return kind, body

    def fence(self) -> None:
        """Returns once all the work that any rank has begun has ended."""
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        if self.size > 1:
            dist.barrier(self._control)

    def fence_with(self, flags: Tensor) -> list[int]:
        """A `fence` that also returns the places of the flags that any rank has set."""
        flags = flags.to("cpu", torch.uint8)  # waits for the device
        if self.size > 1:
            dist.all_reduce(flags, dist.ReduceOp.MAX, self._control)
        return flags.nonzero()[:, 0].tolist()

    def all_or_none(self, what: str, work: Callable[[], _T]) -> _T:
        """Does `work` on this rank, as the others do. If it fails on any rank, all raise ModelError."""
        try:
            result = work()
        except BaseException as error:  # a panic in a library's Rust code is no Exception
            reason = str(error) if isinstance(error, ModelError) else f"cannot load {what}: {error!r:.600}"
            self.reports(f"!{reason}")
            raise ModelError(reason) from error
        for rank, report in enumerate(self.reports("")):
            if report:
                raise ModelError(f"rank {rank}: {report[1:]}")
        return result

    def reports(self, text: str) -> list[str]:
        """Every rank's line of text, on every rank."""
        if self.size == 1:
            return [text]
        encoded = text.encode(errors="replace")[:_REPORT_BYTES].ljust(_REPORT_BYTES, b"\0")
        own = torch.tensor(list(encoded))
        parts = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(parts, own, self._control)
        return [bytes(part.tolist()).rstrip(b"\0").decode(errors="replace") for part in parts]

    def add_up(self, partial: Tensor) -> Tensor:
        """The sum over this stage, in place."""
        if self.tp_size > 1:
            dist.all_reduce(partial, group=self._tensor)
        return partial

    def join(self, columns: Tensor, total: int) -> Tensor:
        """This stage's `share`s of `total` columns, side by side."""
        if self.tp_size == 1:
            return columns
        widest = -(-total // self.tp_size)
        own = torch.nn.functional.pad(columns, (0, widest - columns.shape[1])).contiguous()
        parts = [torch.empty_like(own) for _ in range(self.tp_size)]
        dist.all_gather(parts, own, self._tensor)
        widths = np.diff(total * np.arange(self.tp_size + 1) // self.tp_size).tolist()
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)

    def send(self, hidden: Tensor) -> None:
        dist.send(hidden.contiguous(), (self.rank + self.tp_size) % self.size, self._pipeline)

    def receive(self, hidden: Tensor) -> Tensor:
        dist.recv(hidden, (self.rank - self.tp_size) % self.size, self._pipeline)
        return hidden
