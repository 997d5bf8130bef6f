"""The parts of a tokenizer worker that its routes work with."""

from __future__ import annotations

import time
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.fair.turns import FairThreads
from kvtier.actors.settings.server import Settings
from kvtier.actors.settings.tenants import TenantTable
from kvtier.actors.tokenizer import limits
from kvtier.actors.tokenizer.background import Background
from kvtier.actors.tokenizer.bodies import Namespaced
from kvtier.actors.tokenizer.chat.defaults import sampling_defaults
from kvtier.actors.tokenizer.intake import Intake
from kvtier.actors.tokenizer.names import NameResolver
from kvtier.actors.tokenizer.origin import ARRIVED_S, TENANT
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.tokenizer.scheduler_client import SchedulerClient
from kvtier.actors.tokenizer.text.control_tokens import encode_marked
from kvtier.actors.tokenizer.text_tools import TextTools
from kvtier.actors.wire.link import Link, facts_of
from kvtier.runtime.keys import Namespace
from kvtier.runtime.operations import Operation

T = TypeVar("T")

_TEXT_THREADS, _IMAGE_THREADS = 2, 8
_INLINE_CHARS = 1024
_USUAL_CHARS_PER_TOKEN = 8
_UNSETTLED_TOKENS = 256
"""Cutting a text changes only its last tokens, and far fewer than this."""


class Callee(Protocol):
    """What answers a route's calls."""

    def require_ready(self) -> object:
        """Raise a `Refusal` while no call can be answered."""

    async def call(self, operation: Operation) -> Any:
        """Return the operation's value, or raise its error as a `Refusal`."""


class Administered(Protocol):
    """What the routes that concern only the cache work with. `kvtier controller` serves those too."""

    settings: Settings
    tenants: TenantRegistry
    intake: Intake

    @property
    def scheduler(self) -> Callee: ...
    @property
    def tenant_table(self) -> TenantTable | None: ...
    @property
    def title(self) -> str: ...
    @property
    def prompt_body_bytes(self) -> int: ...


class Service:
    """Holds those parts, and turns a prompt into token ids that the model can take."""

    def __init__(self, link: Link) -> None:
        self.link, self.settings = link, link.settings
        self.started_unix_s = int(time.time())
        self.model = facts_of(link.model_folder, self.settings)
        self.tenants = tenants = TenantRegistry()
        self.intake = Intake()
        self.has_tokenizer = not self.settings.skip_tokenizer_init
        self._text = TextTools(link, self.model, tenants) if self.has_tokenizer else None
        self.end_ids = self._text.end_ids if self._text else set(self.model.eos_token_ids)
        self.sampling_defaults = sampling_defaults(link.model_folder, self.settings)
        self.scheduler = SchedulerClient(link, tenants)
        self.names = NameResolver(link, self.scheduler)
        self.background = Background(tenants)
        self.image_threads = FairThreads(tenants, _IMAGE_THREADS, spare=_IMAGE_THREADS)
        # Each thread competes with the loop for the GIL. With two, one huge reply does not hold up the rest.
        self._reply_threads = FairThreads(tenants, 2, spare=2)
        self._text_threads = FairThreads(tenants, _TEXT_THREADS, spare=_TEXT_THREADS)

    @property
    def tenant_table(self) -> TenantTable | None:
        return self.link.tenants

    @property
    def title(self) -> str:
        return self.names.model

    @property
    def prompt_body_bytes(self) -> int:
        return limits.PROMPT_BODY_BYTES if self.model.image_token_id is None else limits.IMAGE_BODY_BYTES

    def require_text(self) -> TextTools:
        if not self._text:
            raise Refusal("this server runs with --skip-tokenizer-init: it takes token ids, and no text")
        return self._text

    @property
    def text(self) -> TextTools:
        return self.require_text()

    def require_task(self, embeds: bool) -> None:
        if embeds and not self.settings.is_embedding:
            raise Refusal("this server generates text; embeddings need --is-embedding")
        if self.settings.is_embedding and not embeds:
            raise Refusal("this server runs with --is-embedding: it serves /encode and /v1/embeddings")

    def token_limit(self) -> tuple[int, str]:
        """Return the most tokens of prompt and output together, and the name of what sets that limit."""
        self.scheduler.require_ready()
        facts = self.link.cluster.facts
        if facts["pool_tokens"] < facts["context_length"]:
            return facts["pool_tokens"], "the KV pool (--max-total-tokens)"
        return facts["context_length"], "the context length"

    async def off_loop(self, chars: int, work: Callable[[], T]) -> T:
        """Do `work` on a thread, unless its text is so short that the hand-over would cost more."""
        return work() if chars <= _INLINE_CHARS else await self._text_threads.run(TENANT.get(), work)

    async def on_reply_thread(self, encode: Callable[[], bytes]) -> bytes:
        return await self._reply_threads.run(TENANT.get(), encode)

    async def tokens(
        self, prompt: str | list[int], owner: Namespaced, add_special_tokens: bool = True, most: int = 0
    ) -> array[int]:
        """Return a prompt's ids. Of a text far beyond `most` or `token_limit`, only enough to exceed that."""
        ids = (
            await self._encode(prompt, owner, add_special_tokens, most) if isinstance(prompt, str) else prompt
        )
        if not prompt or not ids:
            raise Refusal("the prompt is empty")
        self.check_vocabulary(ids, "the prompt")
        return array("i", ids)

    def check_vocabulary(self, ids: Sequence[int], what: str) -> None:
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self.model.vocab_size:
                raise Refusal(
                    f"{what} has the token id {token!s:.24}, "
                    f"which is outside the vocabulary (0 to {self.model.vocab_size - 1})"
                )

    async def _encode(self, text: str, owner: Namespaced, add_special_tokens: bool, most: int) -> list[int]:
        """Tokenize no more of the text than is needed, because megabytes of it cost seconds and gigabytes."""
        encode: Callable[[str, bool], list[int]] = self.text.tokenizer.encode
        if pieces := self.text.pieces:
            namespace = Namespace(owner.cache_salt, owner.extra_key, tenant=TENANT.get())
            encode = partial(pieces.encode, namespace, ARRIVED_S.get())
        encode = partial(encode_marked, encode)
        enough = (most or self.token_limit()[0]) + _UNSETTLED_TOKENS
        head = text[: enough * _USUAL_CHARS_PER_TOKEN]
        while True:
            ids = await self.off_loop(len(head), partial(encode, head, add_special_tokens))
            if len(head) == len(text) or len(ids) > enough:
                return ids
            head = text[: 2 * len(head)]
