"""What the scheduler asks of the model in one step, and what it gets back. This module needs no torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol


@dataclass(frozen=True)
class Sampling:
    """How to sample a token. The result depends on `seed` and the position, and not on the batch."""

    temperature: float = 0.0
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int = -1
    """Below 1 there is no limit."""
    seed: int = 0
    min_p: float = 0.0


@dataclass(frozen=True)
class Penalties:
    """The changes to a request's logits that its `LogitsProcessor` makes."""

    presence: float = 0.0
    frequency: float = 0.0
    """These two count the output's tokens."""
    repetition: float = 1.0
    """This counts the prompt's tokens too."""
    bias: Sequence[tuple[int, float]] = ()
    min_new_tokens: int = 0


class ChunkState(NamedTuple):
    """Where a hybrid model keeps a request's windows and recurrent state during one chunk."""

    slot: int
    """The request's own state slot, which is below the model's `slots`."""
    resume_from: Sequence[int] = ()
    """The pages of a checkpoint at the chunk's start, to copy into the slot first."""
    keep_in: Sequence[int] = ()
    """The pages to copy the slot to afterwards, as a checkpoint at the chunk's end."""


@dataclass(frozen=True)
class Outline:
    """What a tokenizer needs to know of an image in order to put it in a prompt."""

    digest: bytes
    """A digest of the image's content, and of how the model reads images."""
    text: str
    """The text that takes the place of the image's marker."""
    tokens: int
    """How many tokens of that text are the model's image token."""
    shapes: dict[str, Any]
    """The image's grid or size, under the processor's names."""
    is_whole: bool
    """Whether attention within it runs both ways, so that neither a chunk nor a hit may end inside it."""


@dataclass(frozen=True)
class PromptImage:
    """An image in a prompt, from its first image token to after its last."""

    start: int
    end: int
    data: bytes = field(repr=False)
    content: bytes
    """A digest of `data`."""
    outline: Outline

    @property
    def span(self) -> tuple[int, int, bytes]:
        return self.start, self.end, self.outline.digest


class ImageEmbeds(Protocol):
    """The embeddings of a prompt's images."""

    def covers(self, position: int) -> bool:
        """Return whether this position lies in an image."""

    def shift(self, position: int) -> int:
        """Return what the model adds to the position of a text token, because of the images before it."""

    def inputs(self, start: int, end: int) -> dict[str, Any]:
        """Return the model's arguments for these tokens of an image."""


@dataclass(slots=True)  # a frozen one takes five times as long to make
class Chunk:
    """One request's share of a step: a piece of its prompt, or the one token to decode."""

    tokens: Sequence[int]
    start: int
    """The position of `tokens[0]`. The KV of all earlier positions is in `pages`."""
    pages: Sequence[int]
    """The request's page table, which may be longer than this chunk needs."""
    sample: Sampling | None = None
    """How to sample the token that follows the chunk. It is None while more of the prompt follows."""
    logprobs: bool = False
    """Whether to return the log-probs of the sampled token."""
    top_logprobs: int = 0
    logprob_ids: Sequence[int] = ()
    targets: Sequence[int] = ()
    """Prompt tokens whose log-probs are wanted. They follow the chunk's last `len(targets)` positions,
    not counting the very last if `sample` is set."""
    adapter: str = ""
    """The digest of a loaded adapter."""
    state: ChunkState | None = None
    image_embeds: ImageEmbeds | None = None
    """The prompt's images. A chunk lies wholly within one image, or outside all."""
    logits_processor: Callable[[Any], None] | None = None
    """Changes the logits in place before the token is sampled."""
    copy_from: int | None = None
    """A page to copy first into the one that `start` lies in, since it has the tokens before `start`."""

    @property
    def wanted_rows(self) -> int:
        """The number of the chunk's last positions that need logits."""
        return len(self.targets) + (self.sample is not None)


@dataclass(frozen=True)
class Scored:
    """Log-probs at one position, of the model's own distribution: before penalties and the temperature."""

    token: int
    logprob: float
    top: list[tuple[float, int]]
    chosen: list[tuple[float, int]]
    """The log-probs of the chunk's `logprob_ids`."""


@dataclass(slots=True)
class Outcome:
    """The result of one chunk."""

    token: int | None = None
    scored: Scored | None = None
    inputs: Sequence[Scored] = ()
    """The log-probs of each of the chunk's `targets`."""
    embedding: bytes = b""
    """What an embedding model gives in place of a token: a float32 vector whose norm is 1."""
    is_finite: bool = True
    """False if the chunk's output, a page that it filled or its checkpoint holds NaN or infinity.
    Then the other fields are empty, and nothing that the chunk wrote may be cached."""


@dataclass(frozen=True)
class Profiling:
    """Which steps torch's profiler is to record, and in how much detail."""

    stem: str
    """The path of a trace, without the rank and the extension."""
    skipped_steps: int
    steps: int
    activities: Sequence[str]
    with_stack: bool
    record_shapes: bool
