"""What a page of KV holds. Pools, copies and records all work from this description."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch

    Dtype = str | torch.dtype

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1, "uint8": 1}
_ALIASES = {"bf16": "bfloat16", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}


def dtype_name(dtype: Dtype) -> str:
    """torch's name for a dtype that KV can have."""
    name = str(dtype).removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in ITEM_BYTES:
        raise ValueError(f"KV cannot have dtype {name!r}; use one of {', '.join(ITEM_BYTES)}")
    return name


class Part(NamedTuple):
    """One vector that each token has per layer and head, such as K or V."""

    name: str
    dim: int
    dtype: str

    @property
    def token_bytes(self) -> int:
        return self.dim * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class KVSpec:
    """The KV of a range of layers by a range of KV heads: a whole model, or one rank's shard."""

    layers: int
    heads: int
    parts: tuple[Part, ...]
    first_layer: int = 0
    first_head: int = 0
    replica: int = 0
    """Counts the ranks that hold this same shard. Only replica 0 writes it to a shared store."""
    bigram: bool = False
    """A position's KV depends on the next token too, as in an EAGLE draft model."""

    def __post_init__(self) -> None:
        parts = tuple(Part(name, dim, dtype_name(dtype)) for name, dim, dtype in self.parts)
        object.__setattr__(self, "parts", parts)
        if not parts or min(self.layers, self.heads, *(part.dim for part in parts)) < 1:
            raise ValueError(f"a KVSpec needs at least one layer, head, part and dimension: {self}")
        if min(self.first_layer, self.first_head, self.replica) < 0:
            raise ValueError(f"first_layer, first_head and replica cannot be negative: {self}")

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

    def shard(self, rank: int, tp_size: int = 1, pp_size: int = 1) -> KVSpec:
        """The share of `rank`, which is `pp_rank * tp_size + tp_rank`.

        Heads are split, or replicated where they are fewer than `tp_size`.
        """
        if not 0 <= rank < tp_size * pp_size:
            raise ValueError(f"rank {rank} is outside tp_size {tp_size} by pp_size {pp_size}")
        if self.heads % tp_size and tp_size % self.heads:
            raise ValueError(f"tp_size {tp_size} must divide {self.heads} KV heads or be a multiple of them")
        if pp_size > self.layers:
            raise ValueError(f"pp_size {pp_size} exceeds the {self.layers} layers")
        pp_rank, tp_rank = divmod(rank, tp_size)
        first, last = (self.layers * stage // pp_size for stage in (pp_rank, pp_rank + 1))
        return replace(
            self,
            layers=last - first,
            first_layer=self.first_layer + first,
            heads=max(1, self.heads // tp_size),
            first_head=self.first_head + tp_rank * self.heads // tp_size,
            replica=tp_rank % max(1, tp_size // self.heads),
        )

    @property
    def token_bytes(self) -> int:
        """The size of one token's KV over all of these layers and heads."""
        return self.layers * self.heads * sum(part.token_bytes for part in self.parts)
