"""`KVSpec` describes what a page of KV and a checkpoint hold. Pools, copies and records work from it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch

    Dtype = str | torch.dtype

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1, "uint8": 1}
_STATE_ITEM_BYTES = ITEM_BYTES | {"float64": 8, "int64": 8, "int32": 4, "bool": 1}
STATE_ALIGNMENT = 16  # each state of a checkpoint is padded to a multiple of so many bytes
_UNPAGED_TOKENS = 1024
_ALIASES = {"bf16": "bfloat16", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}


def dtype_name(dtype: Dtype, known: dict[str, int] = ITEM_BYTES) -> str:
    """Return torch's name for a dtype, or raise if it is not one of `known`."""
    name = str(dtype).removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in known:
        raise ValueError(f"KV cannot have dtype {name!r}; use one of {', '.join(known)}")
    return name


class Part(NamedTuple):
    """One vector that each token has per layer and head, such as K or V."""

    name: str
    dim: int
    dtype: str

    @property
    def token_bytes(self) -> int:
        return self.dim * ITEM_BYTES[self.dtype]


class StateSpec(NamedTuple):
    """A tensor that a checkpoint holds. Its first axis is the one that tensor parallelism divides.

    With a `window`, it has another axis before its last, for up to so many of the latest tokens.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    window: int = 0

    def shape_at(self, position: int) -> tuple[int, ...]:
        return (*self.shape[:-1], min(position, self.window), self.shape[-1]) if self.window else self.shape

    def padded_bytes(self, position: int) -> int:
        return _aligned(math.prod(self.shape_at(position)) * _STATE_ITEM_BYTES[self.dtype])


@dataclass(frozen=True)
class KVSpec:
    """The KV of a range of layers by a range of KV heads: a whole model, or one rank's shard."""

    layers: int
    heads: int
    parts: tuple[Part, ...]
    first_layer: int = 0
    first_head: int = 0
    replica: int = 0
    """This rank's index among those that hold the same shard. Only replica 0 writes to a shared store."""
    bigram: bool = False
    """A position's KV depends on the next token too, as in an EAGLE draft model."""
    states: tuple[StateSpec, ...] = ()
    """What the model needs beside its pages to resume at a page boundary."""
    shapes: tuple[tuple[int, tuple[Part, ...]], ...] = ()
    """Each layer's heads and parts, if layers differ. The other fields then describe one layer and head."""
    paged: bool = True
    """Whether any layer has paged KV. If none has, pages hold only checkpoints."""
    ranks: tuple[KVSpec, ...] = field(default=(), repr=False)
    """If a page has the pages of a hybrid's ranks side by side, and those are alike, each rank's spec."""

    def __post_init__(self) -> None:
        parts = tuple(Part(name, dim, dtype_name(dtype)) for name, dim, dtype in self.parts)
        object.__setattr__(self, "parts", parts)
        if not parts or min(self.layers, self.heads, *(part.dim for part in parts)) < 1:
            raise ValueError(f"a KVSpec needs at least one layer, head, part and dimension: {self}")
        if min(self.first_layer, self.first_head, self.replica) < 0:
            raise ValueError(f"first_layer, first_head and replica cannot be negative: {self}")
        states = tuple(
            StateSpec(name, tuple(shape), dtype_name(dtype, _STATE_ITEM_BYTES), window)
            for name, shape, dtype, window in self.states
        )
        object.__setattr__(self, "states", states)
        for state in states:
            if min(state.shape, default=0) < 1 or state.window < 0:
                raise ValueError(f"a state needs a shape with no empty axis, and no negative window: {state}")
        if not (self.paged or states):
            raise ValueError("a KVSpec needs paged layers or states")

    @classmethod
    def mha(
        cls,
        layers: int,
        heads: int,
        head_dim: int,
        dtype: Dtype,
        *,
        first_layer: int = 0,
        bigram: bool = False,
    ) -> KVSpec:
        """Multi-head or grouped-query attention. `heads` counts KV heads."""
        parts = tuple(Part(name, head_dim, dtype_name(dtype)) for name in "kv")
        return cls(layers, heads, parts, first_layer, bigram=bigram)

    @classmethod
    def mla(
        cls, layers: int, latent_dim: int, dtype: Dtype, *, first_layer: int = 0, bigram: bool = False
    ) -> KVSpec:
        """Multi-head latent attention. `latent_dim` includes the RoPE dimensions."""
        return cls(layers, 1, (Part("latent", latent_dim, dtype_name(dtype)),), first_layer, bigram=bigram)

    @classmethod
    def nsa(
        cls,
        layers: int,
        latent_dim: int,
        index_dim: int,
        dtype: Dtype,
        *,
        index_dtype: Dtype | None = None,
        first_layer: int = 0,
        bigram: bool = False,
    ) -> KVSpec:
        """Sparse attention over a latent, with the indexer's keys beside it."""
        latent = Part("latent", latent_dim, dtype_name(dtype))
        index = Part("index", index_dim, dtype_name(index_dtype or dtype))
        return cls(layers, 1, (latent, index), first_layer, bigram=bigram)

    @classmethod
    def hybrid(cls, paged: Iterable[KVSpec], states: Iterable[StateSpec] = ()) -> KVSpec:
        """Join the layers of several specs, which may differ in shape, with the states of checkpoints.

        Without paged layers, a page is sized so that a checkpoint counts as its window, or 1,024 tokens.
        """
        specs = list(paged)
        if any(not spec.is_plain or spec.bigram != specs[0].bigram for spec in specs):
            raise ValueError("a hybrid is made of plain specs that agree in `bigram`")
        if not specs:
            spec = cls(1, 1, (Part("state", 1, "uint8"),), states=tuple(states), paged=False)
            tokens = max(_UNPAGED_TOKENS, spec.window)
            dim = _aligned(-(-sum(state.padded_bytes(tokens) for state in spec.states) // tokens))
            return replace(spec, parts=(Part("state", dim, "uint8"),))
        shapes = tuple((spec.heads, spec.parts) for spec in specs for _ in range(spec.layers))
        if len(set(shapes)) == 1:
            return replace(specs[0], layers=len(shapes), states=tuple(states))
        parts = tuple(part for heads, each in shapes for part in each for _ in range(heads))
        return replace(specs[0], layers=1, heads=1, parts=parts, states=tuple(states), shapes=shapes)

    @classmethod
    def join(cls, shards: Sequence[KVSpec]) -> KVSpec:
        """Return the spec of a page that holds every rank's share. For plain shards that is the model's."""
        if not shards or not all(isinstance(shard, KVSpec) for shard in shards):
            raise ValueError("the shards must be a KVSpec for each rank")
        first = shards[0]
        if not all(shard.is_plain for shard in shards):
            return first if len(shards) == 1 else _side_by_side(shards)
        layers = max(shard.first_layer + shard.layers for shard in shards) - first.first_layer
        heads = max(shard.first_head + shard.heads for shard in shards)
        whole = replace(first, layers=layers, heads=heads, first_head=0, replica=0)
        written = [cell for shard in shards if not shard.replica for cell in shard._cells()]
        if sorted(written) != whole._cells() or len({(shard.parts, shard.bigram) for shard in shards}) > 1:
            raise ValueError("the shards must be alike, and those of replica 0 must hold each head once")
        return whole

    def _cells(self) -> list[tuple[int, int]]:
        layers = range(self.first_layer, self.first_layer + self.layers)
        return [(layer, self.first_head + head) for layer in layers for head in range(self.heads)]

    def shard(self, rank: int, tp_size: int = 1, pp_size: int = 1) -> KVSpec:
        """Return the shard of `rank`, which is `pp_rank * tp_size + tp_rank`.

        Heads are split, or replicated where they are fewer than `tp_size`.
        """
        if not 0 <= rank < tp_size * pp_size:
            raise ValueError(f"rank {rank} is outside tp_size {tp_size} by pp_size {pp_size}")
        if not self.is_plain and pp_size > 1:
            raise ValueError("a hybrid cannot be divided into pipeline stages; give each stage its own spec")
        states = tuple(_shard_state(state, tp_size) for state in self.states)
        if self.shapes or not self.paged:
            layers = [
                KVSpec(1, _share(heads, tp_size), parts, bigram=self.bigram) for heads, parts in self.shapes
            ]
            return replace(KVSpec.hybrid(layers, states), first_head=rank)
        heads = _share(self.heads, tp_size)
        if pp_size > self.layers:
            raise ValueError(f"pp_size {pp_size} exceeds the {self.layers} layers")
        pp_rank, tp_rank = divmod(rank, tp_size)
        first, last = (self.layers * stage // pp_size for stage in (pp_rank, pp_rank + 1))
        return replace(
            self,
            layers=last - first,
            first_layer=self.first_layer + first,
            heads=heads,
            states=states,
            first_head=self.first_head + tp_rank * self.heads // tp_size,
            replica=tp_rank % max(1, tp_size // self.heads),
        )

    @property
    def token_bytes(self) -> int:
        """The size of one token's KV over all of these layers and heads."""
        return self.layers * self.heads * sum(part.token_bytes for part in self.parts)

    @property
    def is_plain(self) -> bool:
        """Whether it has no states and all layers are alike, so that a record is valid at any TP size."""
        return not (self.states or self.shapes)

    @property
    def window(self) -> int:
        """The largest sliding window among the states, in tokens. Beyond it a checkpoint stops growing."""
        return max((state.window for state in self.states), default=0)

    def checkpoint_pages(self, position: int, page_size: int) -> int:
        """Return how many pages the checkpoint after `position` tokens takes."""
        size_bytes = sum(state.padded_bytes(position) for state in self.states)
        return -(-size_bytes // (self.token_bytes * page_size))


def _side_by_side(shards: Sequence[KVSpec]) -> KVSpec:
    """Join a hybrid's shards. Its checkpoints take as many pages as the largest of theirs."""
    if len({replace(shard, first_layer=0, first_head=0, replica=0) for shard in shards}) == 1:
        first, count = shards[0], len(shards)
        return replace(first, heads=first.heads * count, states=first.states * count, ranks=tuple(shards))
    # Pipeline stages differ. A page is then raw bytes, and a multiple of one stage's page.
    most = max(shards, key=lambda each: sum(s.padded_bytes(s.window) for s in each.states) / each.token_bytes)
    count = -(-sum(shard.token_bytes for shard in shards) // most.token_bytes)
    parts = (Part(sha256(repr(list(shards)).encode()).hexdigest(), most.token_bytes, "uint8"),)
    paged, shapes = any(shard.paged for shard in shards), ((count, parts),)
    return KVSpec(1, count, parts, bigram=most.bigram, states=most.states * count, shapes=shapes, paged=paged)


def _aligned(size_bytes: int) -> int:
    return -(-size_bytes // STATE_ALIGNMENT) * STATE_ALIGNMENT


def _shard_state(state: StateSpec, tp_size: int) -> StateSpec:
    rows, *rest = state.shape
    return state._replace(shape=(_share(rows, tp_size, f"rows of {state.name!r}"), *rest))


def _share(count: int, tp_size: int, what: str = "KV heads") -> int:
    """Return how many of `count` heads or rows each TP rank holds: `max(1, count // tp_size)`."""
    if count % tp_size and tp_size % count:
        raise ValueError(f"tp_size {tp_size} must divide {count} {what} or be a multiple of them")
    return max(1, count // tp_size)
