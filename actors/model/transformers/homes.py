"""Where a model's cached tensors lie while it runs: in the pool's pages, or in a request's slot."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from kvtier.actors.model.interface import Pools
from kvtier.actors.model.transformers.layout import Layout, Slot
from kvtier.runtime.spec import StateSpec


class Slots:
    """The windows and recurrent state of the running requests.

    A window is a ring with room for one more token, the one being decoded. Position `p` lies at `p % size`.
    """

    def __init__(self, states: Sequence[StateSpec], count: int, device: torch.device) -> None:
        self._states = states
        self.tensors = [
            torch.empty(count, *_shape(state), dtype=getattr(torch, state.dtype), device=device)
            for state in states
        ]

    @staticmethod
    def bytes_each(states: Sequence[StateSpec]) -> int:
        return sum(
            torch.Size(_shape(state)).numel() * getattr(torch, state.dtype).itemsize for state in states
        )

    def read(self, slot: int, position: int) -> list[Tensor]:
        """As a checkpoint after so many tokens holds them."""
        return [
            tensor[slot][:, _places(state, position, tensor.device)] if state.window else tensor[slot]
            for state, tensor in zip(self._states, self.tensors, strict=True)
        ]

    def write(self, slot: int, position: int, values: Sequence[Tensor]) -> None:
        for state, tensor, value in zip(self._states, self.tensors, values, strict=True):
            if state.window:
                tensor[slot][:, _places(state, position, tensor.device)] = value
            else:
                tensor[slot] = value


@dataclass
class Homes:
    layout: Layout
    pools: Pools
    slots: Slots

    def __post_init__(self) -> None:
        self.paged: dict[Slot, Tensor] = dict(zip(self.layout.paged, chain(*self.pools), strict=True))
        kept = list(zip(self.layout.states, self.layout.spec.states, self.slots.tensors, strict=True))
        self.rings = {slot: tensor for slot, state, tensor in kept if state.window}
        self.recurrent = {slot: tensor for slot, state, tensor in kept if not state.window}


def _shape(state: StateSpec) -> tuple[int, ...]:
    return (state.shape[0], state.window + 1, state.shape[1]) if state.window else state.shape


def _places(state: StateSpec, position: int, device: torch.device) -> Tensor:
    return torch.arange(max(0, position - state.window), position, device=device) % (state.window + 1)
