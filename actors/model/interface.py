"""What the runner asks of a model. `llama/` and `transformers/` each have one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from torch import Tensor

from kvtier.actors.model.adapters import Adapter, Factors
from kvtier.actors.model.batch import Chunk
from kvtier.actors.model.facts import ModelFacts
from kvtier.actors.model.placement import Placement
from kvtier.actors.model.ranks import Ranks
from kvtier.actors.model.step import Step
from kvtier.runtime.spec import KVSpec

Pools = Sequence[Sequence[Tensor]]
"""The parts, such as K and V, of each of this rank's layers: `[pages, kv_heads, page_size, dim]`."""


class Checkpoints(Protocol):
    """As a cache has them."""

    def read_state(self, pages: Sequence[int], position: int) -> list[Tensor]: ...

    def write_state(self, pages: Sequence[int], position: int, tensors: Sequence[Tensor]) -> None: ...


@dataclass(frozen=True)
class Options:
    """How the model is served, apart from where."""

    page_size: int
    max_batch: int = 128
    load_format: str = "auto"
    embeds: bool = False
    """Whether it gives last hidden states in place of logits."""
    graphs: bool = True
    trust_remote_code: bool = False


@dataclass(frozen=True)
class Setup:
    facts: ModelFacts
    placement: Placement
    ranks: Ranks
    options: Options
    progress: Callable[[str], None]
    adapters: dict[str, Factors]
    """The loaded ones by digest, as `Model.fit` gave them."""
    before_layer: Callable[[], None]
    """For a model on a CPU to call, so that its threads can change within a step."""


class Model(Protocol):
    """One rank's share. All but `passes` is called on every rank, in the same order."""

    spec: KVSpec
    slots: int
    """How many requests can run at once."""

    def load(self, folder: Path, is_dummy: bool) -> tuple[Callable[[], None], str]:
        """Reads weights, or makes some up. Returns what puts them in use, and their fingerprint."""

    def bind(self, pools: Pools, checkpoints: Checkpoints | None, context_length: int) -> None:
        """Takes the pool and warms up. It may write only to the pool's last page, which no lease gets."""

    def passes(self, chunks: Sequence[Chunk]) -> list[list[int]]:
        """The chunks' places, in groups that can run as one `Step`."""

    def run(self, step: Step) -> Iterator[Tensor]:
        """Writes the step's KV. Rank 0 yields its wanted rows in float32, a block at a time."""

    def fit(self, adapter: Adapter) -> Factors:
        """Raises ModelError unless it can run this adapter."""

    def close(self) -> None: ...
