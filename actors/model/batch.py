"""What the scheduler asks of the model in one step, and what it gets back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol


@dataclass(frozen=True)
class Sampling:
    """A draw depends only on `seed` and the position, so it is the same in any batch."""

    temperature: float = 0.0
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int = -1
    """Below 1 there is no limit."""
    seed: int = 0
    min_p: float = 0.0


@dataclass(frozen=True)
class Penalties:
    presence: float = 0.0
    frequency: float = 0.0
    """Both count the output's tokens."""
    repetition: float = 1.0
    """It counts the prompt's too."""
    bias: Sequence[tuple[int, float]] = ()
    min_new_tokens: int = 0


class State(NamedTuple):
    """Where a hybrid model has a request's windows and recurrent state."""

    slot: int
    """The request's own, among the model's `slots`."""
    resume_from: Sequence[int] = ()
    """The pages of a checkpoint at the chunk's start, to copy into the slot first."""
    keep_in: Sequence[int] = ()
    """Pages to copy the slot to afterwards."""


@dataclass(frozen=True)
class Outline:
    """What a prompt needs to know of an image."""

    digest: bytes
    """Of its content, and of how the model reads images."""
    text: str
    """What takes the place of its marker."""
    tokens: int
    """How many in that text are the model's image token."""
    shapes: dict[str, Any]
    """Its grid or size, by the processor's names."""
    is_whole: bool
    """Whether attention within it runs both ways, so that neither a chunk nor a hit may end inside it."""


@dataclass(frozen=True)
class Picture:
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
    """A prompt's images, as the model has encoded them."""

    def covers(self, position: int) -> bool:
        """Whether it lies in an image."""

    def shift(self, position: int) -> int:
        """What the model adds to the position of text, for the images before it."""

    def inputs(self, start: int, end: int) -> dict[str, Any]:
        """The model's arguments for these tokens of an image."""


@dataclass(slots=True)  # a frozen one takes five times as long to make
class Chunk:
    """One request's share of a step: a piece of its prompt, or the one token to decode."""

    tokens: Sequence[int]
    start: int
    """The position of `tokens[0]`. The KV of all earlier positions is in `pages`."""
    pages: Sequence[int]
    """The request's page table, which may be longer than this chunk needs."""
    sample: Sampling | None = None
    """How to draw the token that follows the chunk. None while more of the prompt follows."""
    logprobs: bool = False
    """Whether to score the drawn token."""
    top_logprobs: int = 0
    logprob_ids: Sequence[int] = ()
    targets: Sequence[int] = ()
    """Prompt tokens to score. They follow the chunk's last `len(targets)` positions, not counting
    the very last if `sample` is set."""
    adapter: str = ""
    """The digest of a loaded one."""
    state: State | None = None
    image_embeds: ImageEmbeds | None = None
    """A chunk lies wholly within one image, or outside all."""
    steer: Callable[[Any], None] | None = None
    """Changes the logits of its draw, in place."""

    @property
    def wanted_rows(self) -> int:
        return len(self.targets) + (self.sample is not None)


@dataclass(frozen=True)
class Scored:
    """Log-probs at one position, of the model's own distribution: before penalties and the temperature."""

    token: int
    logprob: float
    top: list[tuple[float, int]]
    chosen: list[tuple[float, int]]
    """Those of the chunk's `logprob_ids`."""


@dataclass(slots=True)
class Outcome:
    token: int | None = None
    scored: Scored | None = None
    inputs: Sequence[Scored] = ()
    """One for each of the chunk's `targets`."""
    embedding: bytes = b""
    """A model that embeds gives this in place of a token: float32, of length 1."""
    is_finite: bool = True
    """False if the chunk's output, a page that it filled or its checkpoint holds NaN or infinity.
    Then the other fields are empty, and nothing that the chunk wrote may be cached."""


@dataclass(frozen=True)
class Profiling:
    """Which steps to record, and what of them."""

    stem: str
    """The path of each rank's trace, but for its end."""
    skipped_steps: int
    steps: int
    activities: Sequence[str]
    with_stack: bool
    record_shapes: bool
