"""Totals of what requests have reused, and of why they reused no more."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kvtier.runtime.core.index.fetch import Miss


class Hits:
    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._prompt_tokens = 0
        self._hit_tokens = {"device": 0, "host": 0, "storage": 0}
        self._local_hit_tokens = 0
        self._misses = {reason.value: 0 for reason in Miss}
        self._miss_tokens = {reason.value: 0 for reason in Miss}

    def add(self, prompt_tokens: int, reuse: Mapping[str, Any]) -> None:
        """`reuse` has the form of a lookup's result."""
        self._prompt_tokens += prompt_tokens
        missed = (prompt_tokens - 1) // self._page_size * self._page_size
        for tier in self._hit_tokens:
            self._hit_tokens[tier] += reuse[tier]
            missed -= reuse[tier]
        self._local_hit_tokens += reuse.get("local") or 0
        if reason := reuse["miss_reason"]:
            self._misses[reason] += 1
            self._miss_tokens[reason] += max(0, missed)

    def report(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "hit_tokens": dict(self._hit_tokens),
            "local_hit_tokens": self._local_hit_tokens,
            "misses": dict(self._misses),
            "miss_tokens": dict(self._miss_tokens),
        }
