"""The pins that requests ask for with `cache_control`. A pin that the budget has no room for is left out."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from kvtier.actors.scheduler.request import Request
from kvtier.runtime.api.client import Client
from kvtier.runtime.errors import CacheError
from kvtier.runtime.keys import TOKEN_BYTES
from kvtier.runtime.operations import Pin, Prompt, Unpin

_MOST_PINS = 1024


class _Pinned(NamedTuple):
    prompt: Prompt
    until_s: float


class Retention:
    """An agent moves its breakpoint on with each turn. The pin moves with it, or it would fill the budget."""

    def __init__(self, cache: Client) -> None:
        self._cache = cache
        self._pinned: list[_Pinned] = []

    def retain(self, request: Request, now_s: float) -> None:
        """Once its prompt is committed."""
        generate, size = request.generate, self._cache.page_size
        ends: dict[int, float] = {}
        for tokens, ttl_s in generate.retained:
            if tokens := request.unbroken(min(tokens, request.prompt_tokens - 1)) // size * size:
                ends[tokens] = max(ends.get(tokens, 0), now_s + ttl_s)
        kept, passed = [], []
        for pinned in (each for each in self._pinned if each.until_s > now_s):
            tokens = len(pinned.prompt.tokens) // TOKEN_BYTES
            # Its last page may have the start of a reply, which a template writes otherwise once it is past.
            is_followed = (
                pinned.prompt.namespace == generate.namespace
                and generate.tokens.startswith(pinned.prompt.tokens[: -size * TOKEN_BYTES])
                and pinned.prompt.spans == request.spans(tokens)
                and (tokens > size or generate.tokens.startswith(pinned.prompt.tokens))
            )
            if is_followed and tokens in ends and generate.tokens.startswith(pinned.prompt.tokens):
                ends[tokens] = max(ends[tokens], pinned.until_s)
            elif is_followed and any(end > tokens and ends[end] >= pinned.until_s for end in ends):
                passed.append(pinned)
            else:
                kept.append(pinned)
        new = [
            _Pinned(
                Prompt(generate.tokens[: end * TOKEN_BYTES], generate.namespace, request.spans(end)), until_s
            )
            for end, until_s in sorted(ends.items())
        ]
        self._pinned = (kept + new)[-_MOST_PINS:]
        with suppress(CacheError), self._cache.batch():
            for pinned in passed:
                self._cache.submit(Unpin(prompt=pinned.prompt))
            for pinned in new:
                self._cache.submit(Pin(prompt=pinned.prompt, ttl_s=pinned.until_s - now_s))
