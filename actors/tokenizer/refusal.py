"""The error that a client is shown."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_TYPES = {401: "authentication_error", 403: "permission_error", 500: "server_error", 503: "unavailable_error"}


class Refusal(Exception):
    """An HTTP error for the client.

    Its message names the cause, and quotes no value that could be a secret.
    """

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        """`code` is OpenAI's name for the error, where its clients look for one."""
        super().__init__(message)
        self.status = status
        self.code = code or status

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "code": self.code}}


class TooLong(Refusal):
    """A prompt and its output exceed `limit` tokens. `limiter` names what sets that limit."""

    def __init__(self, prompt_tokens: int, new_tokens: int, limit: int, limiter: str) -> None:
        both = f"{prompt_tokens} prompt and {new_tokens} new tokens exceed"
        super().__init__(
            f"{'the prompt exceeds' if prompt_tokens > limit else both} {limiter} of {limit} tokens"
        )
        self._facts = prompt_tokens, new_tokens, limit, limiter

    def in_anthropic_words(self) -> str:
        prompt_tokens, new_tokens, limit, limiter = self._facts
        return f"prompt is too long: {prompt_tokens} tokens > {limit - new_tokens} maximum, by {limiter}"

    def in_openai_words(self, part: str) -> Refusal:
        """Reword the error as OpenAI does, since agents match on its words to compact their history.

        `part` is the request's field, such as `messages` or `prompt`.
        """
        prompt_tokens, new_tokens, limit, limiter = self._facts
        if prompt_tokens <= limit // 2 or prompt_tokens < limit <= new_tokens:  # Compacting would not help.
            return Refusal(
                f"max_tokens is too large: {new_tokens}. After {prompt_tokens} tokens of the {part}, "
                f"{limiter} of {limit} tokens leaves room for {limit - prompt_tokens}.",
                code="invalid_value",
            )
        asked = (
            f"your {part} resulted in at least {prompt_tokens} tokens"  # Tokenizing stopped early.
            if prompt_tokens > limit
            else f"you requested {prompt_tokens + new_tokens} tokens "
            f"({prompt_tokens} in the {part}, {new_tokens} in the completion)"
        )
        return Refusal(
            f"This model's maximum context length is {limit} tokens. However, {asked}. "
            f"Please reduce the length of the {part}. The limit is {limiter}.",
            code="context_length_exceeded",
        )


@contextmanager
def openai_words(part: str) -> Iterator[None]:
    """Reword a `TooLong` that the block raises as OpenAI does."""
    try:
        yield
    except TooLong as refusal:
        raise refusal.in_openai_words(part) from None
