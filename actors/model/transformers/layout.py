"""Describes the tensors of a transformers cache: which are paged, which are state, and how to rebuild it.

It goes by the kind of each layer of the cache, and knows no model.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import DynamicCache, DynamicSlidingWindowLayer, LinearAttentionLayer

from kvtier.runtime.spec import KVSpec, Part, StateSpec


class Prefix(NamedTuple):
    """The cached tensors of one row's first `tokens` tokens, without the batch axis."""

    tokens: int = 0
    paged: Sequence[Tensor] = ()
    """Each is [heads, tokens, dim]."""
    states: Sequence[Tensor] = ()


class CacheField(NamedTuple):
    """Names one tensor of a transformers cache. `key` is for an attribute that holds several."""

    layer: int
    name: Literal["keys", "values", "compressed_states", "conv_states", "recurrent_states"]
    key: int | str | None = None

    @property
    def label(self) -> str:
        return ".".join(str(each) for each in self if each is not None)

    def of(self, kv: Any) -> Tensor:
        found = getattr(kv.layers[self.layer], self.name)
        tensor: Tensor = found if self.key is None else found[self.key]
        return tensor[:, None] if self.name == "compressed_states" else tensor


class Layout:
    """The fields of a model's cache, and the `KVSpec` that stores them. Windows count as state."""

    def __init__(self, config: Any, kv: Any, tokens: int) -> None:
        """Inspect `kv`, which holds one row of so many tokens. Raises ValueError if it cannot be stored."""
        self._config = config
        self.paged: list[CacheField] = []
        self.states: list[CacheField] = []
        layers, states = [], []
        context = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
        for index, layer in enumerate(kv.layers):
            window = layer.sliding_window if isinstance(layer, DynamicSlidingWindowLayer) else 0
            if context and window >= context:
                window = 0
            for group in _by_token(index, layer):
                tensors = {field: field.of(kv) for field in group}
                length = min(tokens, window - 1) if window else tokens
                if any(each.ndim != 4 or each.shape[2] != length for each in tensors.values()):
                    raise ValueError("it does not keep one key and one value for each token")
                if window:
                    self.states += group
                    for field, each in tensors.items():
                        shape = each.shape[1], each.shape[3]
                        states.append(StateSpec(field.label, shape, str(each.dtype), window - 1))
                else:
                    self.paged += group
                    parts = (Part(field.name[0], x.shape[3], str(x.dtype)) for field, x in tensors.items())
                    layers.append(KVSpec(1, tensors[group[0]].shape[1], tuple(parts)))
            for field in _recurrent(index, layer):
                self.states.append(field)
                states.append(StateSpec(field.label, tuple(field.of(kv).shape[1:]), str(field.of(kv).dtype)))
        if not (layers or states):
            raise ValueError("it keeps nothing in transformers' cache")
        self.spec = KVSpec.hybrid(layers, states)
        self.paged_dtypes = [field.of(kv).dtype for field in self.paged]
        self._devices = {field: field.of(kv).device for field in (*self.paged, *self.states)}
        self._started = {
            index: dict(layer.has_previous_state)
            for index, layer in enumerate(kv.layers)
            if isinstance(layer, LinearAttentionLayer)
        }

    @property
    def attends(self) -> bool:
        """Whether the model has any attention layer."""
        return any(field.name == "keys" for field in self._devices)

    def firsts(self, prefix: Prefix) -> list[Tensor]:
        """Return the first tensor of each kind, on which earlier layers' rounding has the least effect."""
        pairs = zip((*self.paged, *self.states), (*prefix.paged, *prefix.states), strict=True)
        return list({field.name: tensor for field, tensor in reversed(list(pairs))}.values())

    def with_nan_states(self, prefix: Prefix) -> Prefix | None:
        """Return the prefix with NaN for each recurrent state, or None if the model has none."""
        recurs = [field.name == "recurrent_states" for field in self.states]
        states = [x * math.nan if does else x for x, does in zip(prefix.states, recurs, strict=True)]
        return prefix._replace(states=states) if any(recurs) else None

    def pages_of(self, kv: Any, row: int, pad: int, tokens: int) -> list[Tensor] | None:
        """Return a row's paged KV, or None if the row has outrun a window that was as long as the context."""
        starts = [0 if field.name == "compressed_states" else pad for field in self.paged]
        tensors = [field.of(kv)[row] for field in self.paged]
        if any(tensor.shape[1] < int(kv.get_seq_length()) for tensor in tensors):
            return None
        return [tensor[:, start : start + tokens] for tensor, start in zip(tensors, starts, strict=True)]

    def fresh_of(self, kv: Any, row: int, start: int, count: int) -> list[Tensor]:
        """Return the paged KV of a row's last `count` tokens, which follow `start` others."""
        own, last = slice(start, start + count), slice(-count, None)  # An indexer's keys have no padding.
        return [x.of(kv)[row, :, own if x.name == "compressed_states" else last] for x in self.paged]

    def states_of(self, kv: Any, row: int, tokens: int) -> list[Tensor]:
        """Return a row's states. They are copies, since a recurrent state changes in place."""
        return [
            (field.of(kv)[row, :, -tokens:] if kept.window else field.of(kv)[row]).clone()
            for field, kept in zip(self.states, self.spec.states, strict=True)
        ]

    def prefix_of(self, kv: Any, tokens: int) -> Prefix:
        """Return all that a cache of one row holds."""
        paged = [field.of(kv)[0] for field in self.paged] if tokens else []
        return Prefix(tokens, paged, self.states_of(kv, 0, tokens) if tokens else [])

    def build(self, rows: Sequence[Prefix], columns: int, copies: int = 1) -> DynamicCache:
        """Make the cache of a batch, padded on the left to so many columns, with `copies` of each row."""
        kv = DynamicCache(config=self._config)
        if not columns:
            return kv
        filled, tensors = [(*row.paged, *row.states) for row in rows], {}
        lengths = [columns] * len(self.paged) + [min(columns, kept.window) for kept in self.spec.states]
        for at, (field, length) in enumerate(zip((*self.paged, *self.states), lengths, strict=True)):
            stacked = _stack([each[at] if each else None for each in filled], length, field)
            stacked = stacked.to(self._devices[field])
            tensors[field] = stacked if copies == 1 else stacked.repeat_interleave(copies, 0)
        self.fill(kv, tensors, columns)
        return kv

    def fill(self, kv: Any, tensors: dict[CacheField, Tensor], columns: int) -> None:
        """Put a batch's tensors in an empty cache."""
        for field, tensor in tensors.items():
            layer = kv.layers[field.layer]
            if field.name == "keys":
                layer.update(tensor, tensors[field._replace(name="values")])
                if isinstance(layer, DynamicSlidingWindowLayer):
                    layer.cumulative_length = columns
            elif field.name == "compressed_states":
                layer.compressed_states[field.key] = tensor[:, 0].clone()
            elif field.name == "conv_states":
                layer.update_conv_state(tensor, field.key)
            elif field.name == "recurrent_states":
                layer.update_recurrent_state(tensor, field.key)
        for index, started in self._started.items():
            kv.layers[index].has_previous_state = dict(started)
            kv.layers[index].cumulative_length_linear.fill_(columns)


def _stack(rows: Sequence[Tensor | None], length: int, field: CacheField) -> Tensor:
    """Stack rows, with zeros for one that has nothing yet. `length` is 0 for a state with no token axis."""
    like = next(row for row in rows if row is not None)
    shape = (like.shape[0], length, like.shape[2]) if length else like.shape
    if len(rows) == 1 and like.shape == shape:
        return like[None]
    stacked = like.new_zeros(len(rows), *shape)
    for target, row in zip(stacked, rows, strict=True):
        if row is not None and not length:
            target.copy_(row)
        elif row is not None:  # an indexer's keys leave out the padding
            start = 0 if field.name == "compressed_states" else length - row.shape[1]
            target[:, start : start + row.shape[1]] = row
    return stacked


def _by_token(index: int, layer: Any) -> list[list[CacheField]]:
    """Return a layer's fields that have a token axis, grouped where they have the same heads."""
    if type(layer).__module__ != cache_utils.__name__:
        raise ValueError(f"its cache has a kind of layer of its own, {type(layer).__name__}")
    if not isinstance(layer, cache_utils.DynamicLayer) or not layer.is_initialized:
        return []  # as where it shares another's KV
    assert layer.keys is not None and layer.values is not None
    keys, values = CacheField(index, "keys"), CacheField(index, "values")
    groups = [[keys, values]] if layer.keys.shape[1] == layer.values.shape[1] else [[keys], [values]]
    if isinstance(layer, cache_utils.DynamicCompressedLayer):
        if layer.compression_tails or isinstance(layer, DynamicSlidingWindowLayer):
            raise ValueError("it compresses groups of tokens into one entry")
        groups += [[CacheField(index, "compressed_states", name)] for name in layer.compressed_states]
    return groups


def _recurrent(index: int, layer: Any) -> list[CacheField]:
    if not isinstance(layer, LinearAttentionLayer):
        return []
    conv = [CacheField(index, "conv_states", key) for key, x in layer.conv_states.items() if x is not None]
    keys = [key for key, state in layer.recurrent_states.items() if state is not None]
    return conv + [CacheField(index, "recurrent_states", key) for key in keys]


def with_kv_dtype(spec: KVSpec, kv_dtype: str) -> KVSpec:
    """Return the spec with its pages in another dtype. Checkpoints keep the model's own."""
    shapes = (spec.shapes or [(spec.heads, spec.parts)] * spec.layers) if spec.paged else []
    layers = [KVSpec(1, heads, tuple(x._replace(dtype=kv_dtype) for x in parts)) for heads, parts in shapes]
    return KVSpec.hybrid(layers, spec.states)
