"""What routes work with: the model's facts, its tokenizer and the scheduler."""

from __future__ import annotations

import asyncio
import os
import re
import time
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache, cached_property, partial
from typing import TypeVar

from kvtier.actors.settings.server import Settings
from kvtier.actors.settings.tenants import TenantTable, share_tenants
from kvtier.actors.tokenizer.bodies import Namespaced
from kvtier.actors.tokenizer.chat.defaults import sampling_defaults
from kvtier.actors.tokenizer.chat.formats import Formats
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.tokenizer.scheduler_client import SchedulerClient
from kvtier.actors.tokenizer.text.chat_template import ChatTemplate
from kvtier.actors.tokenizer.text.spelling import Speller, vocabulary_of
from kvtier.actors.tokenizer.text.vocabulary import ModelTokenizer, Tokenizer, load_tokenizer
from kvtier.actors.wire.link import Link, Signal, StartError, facts_of
from kvtier.runtime.keys import Namespace
from kvtier.runtime.operations import Stats

T = TypeVar("T")

TENANT = ContextVar("tenant", default="")
"""That of the request in hand. Only its key sets it."""

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_POLL_S = 0.005
_RELOAD_S = 30
_INLINE_CHARS = 1024
_USUAL_CHARS_PER_TOKEN = 8
_UNSETTLED_TOKENS = 256
"""Cutting a text changes only its last tokens, and far fewer than this."""


class Service:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.settings = link.settings
        self.started_unix_s = int(time.time())
        self.model = facts_of(link.model_folder, self.settings)
        self.end_ids = set(self.model.eos_token_ids)
        self.has_tokenizer = not self.settings.skip_tokenizer_init
        if self.has_tokenizer:
            self._tokenizer = load_tokenizer(
                self.settings.tokenizer, link.model_folder, self.settings.trust_remote_code
            )
            self.chat_template = ChatTemplate(self._tokenizer.chat_templates, self._tokenizer.special_tokens)
            if isinstance(self._tokenizer, ModelTokenizer):
                self.end_ids.update(self._tokenizer.end_ids)  # a fine-tune's config often names its base's
            self._formats = _formats(self._tokenizer, self.settings)
            self._skipped_name = cache(self._name_if_special)
        self.sampling_defaults = sampling_defaults(link.model_folder, self.settings)
        self._vocabulary_left: asyncio.Future[None] | None = None
        self.scheduler = SchedulerClient(link)
        self._threads = ThreadPoolExecutor(2, "tokenize")

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    @property
    def model_name(self) -> str:
        """By default the model's path. Tenants are not shown paths, so for them a folder goes by its name."""
        path = self.link.cluster.model_path or self.settings.model_path
        if self.settings.tenants_config and not _HUB_ID.fullmatch(path):
            path = os.path.basename(os.path.abspath(path))
        return self.settings.served_model_name or path

    def namespace(self, owner: Namespaced) -> Namespace:
        adapter = self.link.cluster.adapters.loaded.get(owner.lora_path)
        if owner.lora_path and not adapter:
            self.scheduler.require_ready()
            raise Refusal(f"no adapter named {owner.lora_path!r:.100} is loaded")
        return Namespace(owner.cache_salt, owner.extra_key, adapter.digest if adapter else "", TENANT.get())

    def circle(self, salt: str) -> str:
        return Namespace(salt, tenant=TENANT.get()).circle

    def require_tenants(self) -> TenantTable:
        if not (tenants := self.link.tenants):
            raise Refusal("this server has no tenants: it was started without --tenants-config", 404)
        return tenants

    async def reload_tenants(self) -> int:
        """Returns their number, once every worker has been told. After a refusal all is as it was."""
        self.require_tenants()
        backend = (await self.scheduler.call(Stats(tenant="")))["storage"]["backend"]
        try:
            tenants = await asyncio.to_thread(share_tenants, self.settings, backend, self.link.run_folder)
        except ValueError as error:
            raise Refusal(f"nothing was changed: {error}") from None
        before = self.link.tenants
        self.link.send(Signal("tenants_changed"))
        deadline_s = time.monotonic() + _RELOAD_S
        while self.link.tenants is before:
            if time.monotonic() > deadline_s:
                raise Refusal(f"the supervisor gave no answer in {_RELOAD_S} s, and may yet reload them", 503)
            await asyncio.sleep(_POLL_S)
        return len(tenants.limits)

    def forget_text(self) -> None:
        if self.has_tokenizer and isinstance(self._tokenizer, ModelTokenizer) and self._tokenizer.pieces:
            self._tokenizer.pieces.forget()

    def choose_adapter(self, owner: Namespaced, model: str) -> None:
        """Sets `owner.lora_path` to the adapter that the request's `model` names, if it names one."""
        adapter = self.adapter_in(model)
        if adapter and owner.lora_path not in ("", adapter):
            raise Refusal("model and lora_path name different adapters")
        owner.lora_path = adapter or owner.lora_path

    def adapter_in(self, model: str) -> str:
        """The adapter that `model` names, as `NAME` or `BASE:NAME`, or "" for the base model.

        Many clients send a fixed name, so a server that never had an adapter takes any name without a colon.
        Any other unknown name may be meant for an adapter, and must not get the base model's output.
        """
        if model in ("", self.model_name):
            return ""
        adapters = self.link.cluster.adapters
        for name in model, model.removeprefix(f"{self.model_name}:"), model.partition(":")[2]:
            if name in adapters.loaded:
                return name
        paths = self.settings.model_path, self.link.cluster.model_path
        if model in ("default", *paths) and model not in adapters.unloaded:
            return ""
        self.scheduler.require_ready()  # Until then, the adapters may still be loading.
        if ":" in model or adapters.loaded or adapters.unloaded:
            why = f"it is neither {self.model_name!r} nor a loaded adapter"
            raise Refusal(f"the model {model!r:.100} does not exist: {why}", 404, "model_not_found")
        return ""

    def require_task(self, embeds: bool) -> None:
        if embeds and not self.settings.is_embedding:
            raise Refusal("this server generates text; embeddings need --is-embedding")
        if self.settings.is_embedding and not embeds:
            raise Refusal("this server runs with --is-embedding: it serves /encode and /v1/embeddings")

    @cached_property
    def speller(self) -> Speller:
        return Speller(self.require_tokenizer())

    @property
    def formats(self) -> Formats:
        self.require_tokenizer()
        return self._formats

    @cached_property
    def chat_end_ids(self) -> set[int]:
        """With the token by which the model hands over to a tool, which not every config lists."""
        calls = self.formats.calls
        token = self.token_of(calls.end) if calls and calls.end else None
        return self.end_ids | ({token} if token is not None and token < self.model.vocab_size else set())

    def token_of(self, marker: str) -> int | None:
        """If it is an added or a special one."""
        if isinstance(self._tokenizer, ModelTokenizer):
            return self._tokenizer.added_ids.get(marker)
        ids = self._tokenizer.encode(marker, False)
        return ids[0] if len(ids) == 1 and self._skipped_name(ids[0]) else None

    def decode_keeping(self, markers: str, ids: Sequence[int]) -> str:
        """Without the special tokens, but for those that occur in `markers`."""
        return self._tokenizer.decode([token for token in ids if self._skipped_name(token) in markers], False)

    def _name_if_special(self, token: int) -> str:
        return "" if self._tokenizer.decode([token], True) else self._tokenizer.decode([token], False).strip()

    async def leave_vocabulary(self) -> None:
        """For the scheduler's grammars."""

        def leave() -> None:
            vocabulary_of(self.speller, self.model.vocab_size, self.chat_end_ids).leave_in(
                self.link.run_folder
            )

        if not self._vocabulary_left or (self._vocabulary_left.done() and self._vocabulary_left.exception()):
            self._vocabulary_left = asyncio.get_running_loop().run_in_executor(self._threads, leave)
        await asyncio.shield(self._vocabulary_left)

    def require_tokenizer(self) -> Tokenizer:
        if not self.has_tokenizer:
            raise Refusal("this server runs with --skip-tokenizer-init: it takes token ids, and no text")
        return self._tokenizer

    def token_limit(self) -> tuple[int, str]:
        """The most tokens of prompt and output, and what sets that."""
        self.scheduler.require_ready()
        facts = self.link.cluster.facts
        if facts["pool_tokens"] < facts["context_length"]:
            return facts["pool_tokens"], "the KV pool (--max-total-tokens)"
        return facts["context_length"], "the context length"

    async def off_loop(self, chars: int, work: Callable[[], T]) -> T:
        """Do `work` on a thread, unless its text is so short that the hand-over would cost more."""
        if chars <= _INLINE_CHARS:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    async def tokens(
        self, prompt: str | list[int], owner: Namespaced, add_special_tokens: bool = True, most: int = 0
    ) -> array[int]:
        """A prompt's ids. Of a text far beyond `most` or `token_limit`, only enough to exceed that."""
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
        """Reads no more than it must, because megabytes of text cost seconds and gigabytes."""
        tokenizer = self.require_tokenizer()
        encode: Callable[[str, bool], list[int]] = tokenizer.encode
        if isinstance(tokenizer, ModelTokenizer) and tokenizer.pieces:
            encode = partial(tokenizer.pieces.encode, (self.circle(owner.cache_salt), owner.extra_key))
        enough = (most or self.token_limit()[0]) + _UNSETTLED_TOKENS
        head = text[: enough * _USUAL_CHARS_PER_TOKEN]
        while True:
            ids = await self.off_loop(len(head), partial(encode, head, add_special_tokens))
            if len(head) == len(text) or len(ids) > enough:
                return ids
            head = text[: 2 * len(head)]


def _formats(tokenizer: Tokenizer, settings: Settings) -> Formats:
    from transformers.utils.chat_parsing import ResponseParser

    own, source = getattr(tokenizer, "response_template", None), "".join(tokenizer.chat_templates.values())
    try:
        if own is not None:
            ResponseParser(own, prefix="")
    except ValueError as error:
        raise StartError(f"the model's response_template cannot be used: {error}") from None
    return Formats(source, own, settings.tool_call_parser, settings.reasoning_parser)
