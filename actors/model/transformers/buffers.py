"""Where a model's cached tensors lie while it runs: in the pool's pages, or in a request's state slot."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from kvtier.actors.model.interface import Pools
from kvtier.actors.model.transformers.layout import Layout
from kvtier.runtime.spec import StateSpec


class StateSlots:
    """The windows and recurrent state of the running requests, with one slot for each request.

    A window is a ring buffer with room for one more token, the one being decoded. Position `p` lies at
    `p % (window + 1)`.
    """

    def __init__(self, states: Sequence[StateSpec], count: int, device: torch.device) -> None:
        self._states, self.tensors = states, list[Tensor]()
        for state in states:
            shape = (state.shape[0], state.window + 1, state.shape[1]) if state.window else state.shape
            self.tensors.append(torch.empty(count, *shape, dtype=getattr(torch, state.dtype), device=device))

    def read(self, slot: int, position: int) -> list[Tensor]:
        """Return a slot's tensors, as a checkpoint after so many tokens holds them."""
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


class KVBuffers:
    """The buffer that holds each field of a transformers cache: a pool, a ring or a recurrent state."""

    def __init__(self, layout: Layout, pools: Pools, slots: StateSlots) -> None:
        self.layout, self.pools, self.slots = layout, pools, slots
        self.paged = dict(zip(layout.paged, chain(*pools), strict=True))
        kept = list(zip(layout.states, layout.spec.states, slots.tensors, strict=True))
        self.rings = {field: tensor for field, state, tensor in kept if state.window}
        self.recurrent = {field: tensor for field, state, tensor in kept if not state.window}


def _places(state: StateSpec, position: int, device: torch.device) -> Tensor:
    """Return where the window that ends at `position` lies in its ring, from its oldest token on."""
    return torch.arange(max(0, position - state.window), position, device=device) % (state.window + 1)
