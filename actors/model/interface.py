"""The interface between the runner and a model implementation. `llama/` and `transformers/` each have one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from torch import Tensor

from kvtier.actors.model.adapters import Adapter, AdapterBatch, Factors
from kvtier.actors.model.batch import Chunk
from kvtier.actors.model.config import ModelError
from kvtier.actors.model.facts import ModelFacts
from kvtier.actors.model.placement import Placement
from kvtier.actors.model.ranks import Ranks
from kvtier.actors.model.step import Ints, Step
from kvtier.runtime.spec import KVSpec

Pools = Sequence[Sequence[Tensor]]
"""The parts, such as K and V, of each of this rank's layers: `[pages, kv_heads, page_size, dim]`."""

_FIXED_FACTS = ("architecture", "vocab_size", "context_length", "image_token_id")  # across weight updates


class CheckpointAccess(Protocol):
    """The methods of a cache that read and write a checkpoint's tensors."""

    def read_state(self, pages: Sequence[int], position: int) -> list[Tensor]: ...

    def write_state(self, pages: Sequence[int], position: int, tensors: Sequence[Tensor]) -> None: ...


@dataclass(frozen=True)
class ModelOptions:
    """The server's settings that concern the model, apart from its `Placement`."""

    page_size: int
    max_batch: int = 128
    load_format: str = "auto"
    embeds: bool = False
    """Whether the model gives last hidden states in place of logits."""
    graphs: bool = True
    trust_remote_code: bool = False


@dataclass(frozen=True)
class ModelSetup:
    """Everything that an implementation is given by the runner."""

    facts: ModelFacts
    placement: Placement
    ranks: Ranks
    options: ModelOptions
    progress: Callable[[str], None]
    adapters: dict[str, Factors]
    """The loaded adapters by digest, as `prepare_adapter` returned them, but on the device."""
    before_layer: Callable[[], None]
    """A model on a CPU calls this before each layer, so that its thread count can change within a step."""

    def adapter_batch(self, digests: Sequence[str], counts: Ints | int) -> AdapterBatch | None:
        """Return the adapters of chunks with these digests and counts of rows, or None if none has one."""
        return AdapterBatch(digests, counts, self.adapters, self.placement.device) if any(digests) else None

    def check_same_kind(self, folder: Path) -> None:
        """Refuse the new weights in `folder` unless their config describes the model that is running."""
        old, embeds, trust = self.facts, self.options.embeds, self.options.trust_remote_code
        impl = "native" if old.native else "transformers"
        new = ModelFacts.read(folder, impl, needs_head=not embeds, trust_remote_code=trust)
        for name in vars(old.native) if old.native else _FIXED_FACTS:
            before, now = (getattr(facts.native or facts, name) for facts in (old, new))
            if now != before and name != "dtype" and not (embeds and name == "tied_embeddings"):
                raise ModelError(f"{folder} is another kind of model: its {name} is {now}, not {before}")


class ModelImpl(Protocol):
    """One rank's share of a model. All methods but `split` are called on every rank, in the same order."""

    spec: KVSpec
    slots: int
    """How many requests can run at once."""

    def load(self, folder: Path, is_dummy: bool) -> tuple[Callable[[], None], str]:
        """Read or make up weights. Return a function that puts them in use, and their fingerprint."""

    def bind(self, pools: Pools, checkpoints: CheckpointAccess | None, context_length: int) -> None:
        """Take the pool and warm up. This may write only to the pool's last page, which no lease gets."""

    def split(self, chunks: Sequence[Chunk]) -> list[list[int]]:
        """Return the chunks' indices, in groups that can each run as one forward pass."""

    def run(self, step: Step) -> Iterator[Tensor]:
        """Write the step's KV. On rank 0, yield its wanted rows in float32, a block at a time."""

    def prepare_adapter(self, adapter: Adapter) -> Factors:
        """Return this rank's factors of an adapter. Raises ModelError if it cannot run."""

    def close(self) -> None:
        """Release what must go before the ranks shut down."""
