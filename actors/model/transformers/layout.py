"""Where a transformers cache keeps its tensors: which are pages, which are state, and how to put them back.

It goes by the kind of each layer of the cache, and knows no model.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import (
    DynamicCache,
    DynamicCompressedLayer,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
)

from kvtier.runtime.spec import KVSpec, Part, StateSpec, dtype_name


class Prefix(NamedTuple):
    """What one row has computed, without the axis of the batch."""

    tokens: int = 0
    paged: Sequence[Tensor] = ()
    """Each is [heads, tokens, dim]."""
    states: Sequence[Tensor] = ()


class Slot(NamedTuple):
    layer: int
    field: Literal["keys", "values", "compressed_states", "conv_states", "recurrent_states"]
    key: int | str | None = None

    def of(self, kv: Any) -> Tensor:
        found = getattr(kv.layers[self.layer], self.field)
        tensor: Tensor = found if self.key is None else found[self.key]
        return tensor[:, None] if self.field == "compressed_states" else tensor


class Layout:
    def __init__(self, config: Any, kv: Any, tokens: int) -> None:
        """`kv` holds one row of so many tokens. Raises ValueError if it has what cannot be kept."""
        self._config = config
        self.paged: list[Slot] = []
        self.states: list[Slot] = []
        layers, states = [], []
        context = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
        for index, layer in enumerate(kv.layers):
            window = layer.sliding_window if isinstance(layer, DynamicSlidingWindowLayer) else 0
            if context and window >= context:
                window = 0
            for group in _by_token(index, layer):
                tensors = [slot.of(kv) for slot in group]
                if any(
                    each.ndim != 4 or each.shape[2] != min(tokens, (window or tokens + 1) - 1)
                    for each in tensors
                ):
                    raise ValueError("it does not keep one key and one value for each token")
                if window:
                    self.states += group
                    states += [
                        StateSpec(_name(slot), (each.shape[1], each.shape[3]), str(each.dtype), window - 1)
                        for slot, each in zip(group, tensors, strict=True)
                    ]
                else:
                    self.paged += group
                    parts = (
                        Part(slot.field[0], each.shape[3], dtype_name(each.dtype))
                        for slot, each in zip(group, tensors, strict=True)
                    )
                    layers.append(KVSpec(1, tensors[0].shape[1], tuple(parts)))
            for slot in _recurrent(index, layer):
                self.states.append(slot)
                states.append(StateSpec(_name(slot), tuple(slot.of(kv).shape[1:]), str(slot.of(kv).dtype)))
        if not (layers or states):
            raise ValueError("it keeps nothing in transformers' cache")
        self.spec = KVSpec.hybrid(layers, states)
        self.paged_dtypes = [slot.of(kv).dtype for slot in self.paged]
        self._devices = {slot: slot.of(kv).device for slot in (*self.paged, *self.states)}
        self._started = {
            index: dict(layer.has_previous_state)
            for index, layer in enumerate(kv.layers)
            if isinstance(layer, LinearAttentionLayer)
        }

    @property
    def attends(self) -> bool:
        return any(slot.field == "keys" for slot in self._devices)

    def firsts(self, prefix: Prefix) -> list[Tensor]:
        """The first tensor of each kind, on which earlier layers' rounding has had the least effect."""
        pairs = zip((*self.paged, *self.states), (*prefix.paged, *prefix.states), strict=True)
        return list({slot.field: tensor for slot, tensor in reversed(list(pairs))}.values())

    def spoiled(self, prefix: Prefix) -> Prefix | None:
        """With NaN for each recurrent state, if it has any."""
        spoils = [slot.field == "recurrent_states" for slot in self.states]
        states = [
            state * math.nan if bad else state for state, bad in zip(prefix.states, spoils, strict=True)
        ]
        return prefix._replace(states=states) if any(spoils) else None

    def pages_of(self, kv: Any, row: int, pad: int, tokens: int) -> list[Tensor] | None:
        """None if the row has outrun a window that was as long as the context."""
        starts = [0 if slot.field == "compressed_states" else pad for slot in self.paged]
        tensors = [slot.of(kv)[row] for slot in self.paged]
        if any(tensor.shape[1] < int(kv.get_seq_length()) for tensor in tensors):
            return None
        return [tensor[:, start : start + tokens] for tensor, start in zip(tensors, starts, strict=True)]

    def fresh_of(self, kv: Any, row: int, start: int, count: int) -> list[Tensor]:
        """Of the pages, the last `count` tokens, which follow `start` others."""
        return [
            slot.of(kv)[row, :, start : start + count]
            if slot.field == "compressed_states"
            else slot.of(kv)[row, :, -count:]
            for slot in self.paged
        ]

    def states_of(self, kv: Any, row: int, tokens: int) -> list[Tensor]:
        """Copies, as a recurrent state changes in place."""
        return [
            (slot.of(kv)[row, :, -tokens:] if kept.window else slot.of(kv)[row]).clone()
            for slot, kept in zip(self.states, self.spec.states, strict=True)
        ]

    def prefix_of(self, kv: Any, tokens: int) -> Prefix:
        """Of a cache with one row."""
        paged = [slot.of(kv)[0] for slot in self.paged] if tokens else []
        return Prefix(tokens, paged, self.states_of(kv, 0, tokens) if tokens else [])

    def build(self, rows: Sequence[Prefix], columns: int, copies: int = 1) -> DynamicCache:
        """A cache of a batch that is padded on the left to so many columns."""
        kv: Any = DynamicCache(config=self._config)
        if not columns:
            return kv  # type: ignore[no-any-return]
        filled, tensors = [(*row.paged, *row.states) for row in rows], {}
        lengths = [columns] * len(self.paged) + [min(columns, kept.window) for kept in self.spec.states]
        for at, (slot, length) in enumerate(zip((*self.paged, *self.states), lengths, strict=True)):
            stacked = _stack([each[at] if each else None for each in filled], length, slot)
            stacked = stacked.to(self._devices[slot])
            tensors[slot] = stacked if copies == 1 else stacked.repeat_interleave(copies, 0)
        self.fill(kv, tensors, columns)
        return kv  # type: ignore[no-any-return]

    def fill(self, kv: Any, tensors: dict[Slot, Tensor], columns: int) -> None:
        """Put a batch's tensors in an empty cache."""
        for slot, tensor in tensors.items():
            layer = kv.layers[slot.layer]
            if slot.field == "keys":
                layer.update(tensor, tensors[slot._replace(field="values")])
                if isinstance(layer, DynamicSlidingWindowLayer):
                    layer.cumulative_length = columns
            elif slot.field == "compressed_states":
                layer.compressed_states[slot.key] = tensor[:, 0].clone()
            elif slot.field == "conv_states":
                layer.update_conv_state(tensor, slot.key)
            elif slot.field == "recurrent_states":
                layer.update_recurrent_state(tensor, slot.key)
        for index, started in self._started.items():
            kv.layers[index].has_previous_state = dict(started)
            kv.layers[index].cumulative_length_linear.fill_(columns)


def _stack(rows: Sequence[Tensor | None], length: int, slot: Slot) -> Tensor:
    """A row that has nothing yet is all zeros. `length` is 0 for a state with no axis of tokens."""
    like = next(row for row in rows if row is not None)
    shape = (like.shape[0], length, like.shape[2]) if length else like.shape
    if len(rows) == 1 and like.shape == shape:
        return like[None]
    stacked = like.new_zeros(len(rows), *shape)
    for target, row in zip(stacked, rows, strict=True):
        if row is not None and not length:
            target.copy_(row)
        elif row is not None:  # an indexer's keys leave out the padding
            start = 0 if slot.field == "compressed_states" else length - row.shape[1]
            target[:, start : start + row.shape[1]] = row
    return stacked


def _by_token(index: int, layer: Any) -> list[list[Slot]]:
    """Tensors with an axis of tokens, grouped where they have the same heads."""
    if type(layer).__module__ != cache_utils.__name__:
        raise ValueError(f"its cache has a kind of layer of its own, {type(layer).__name__}")
    if not isinstance(layer, DynamicLayer) or not layer.is_initialized:  # as where it shares another's KV
        return []
    assert layer.keys is not None and layer.values is not None
    keys, values = Slot(index, "keys"), Slot(index, "values")
    groups = [[keys, values]] if layer.keys.shape[1] == layer.values.shape[1] else [[keys], [values]]
    if isinstance(layer, DynamicCompressedLayer):
        if layer.compression_tails or isinstance(layer, DynamicSlidingWindowLayer):
            raise ValueError("it compresses groups of tokens into one entry")
        groups += [[Slot(index, "compressed_states", name)] for name in layer.compressed_states]
    return groups


def _recurrent(index: int, layer: Any) -> list[Slot]:
    if not isinstance(layer, LinearAttentionLayer):
        return []
    return [
        *(Slot(index, "conv_states", key) for key, state in layer.conv_states.items() if state is not None),
        *(
            Slot(index, "recurrent_states", key)
            for key, state in layer.recurrent_states.items()
            if state is not None
        ),
    ]


def _name(slot: Slot) -> str:
    return ".".join(str(each) for each in slot if each is not None)
