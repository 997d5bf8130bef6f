"""`Intake`, which counts a tokenizer's running requests, so that a stop can wait for them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kvtier.actors.tokenizer.refusal import Refusal

SHUTTING_DOWN = "the server is shutting down"


class Intake:
    """Admits requests until it is closed. Those that it has admitted go on."""

    def __init__(self) -> None:
        self._running = 0
        self._on_empty: Callable[[], None] | None = None

    @property
    def is_closed(self) -> bool:
        return self._on_empty is not None

    def require_open(self) -> None:
        if self.is_closed:
            raise Refusal(SHUTTING_DOWN, 503)

    @contextmanager
    def admit(self) -> Iterator[None]:
        """Count the block as a running request, or refuse it."""
        self.require_open()
        self._running += 1
        try:
            yield
        finally:
            self._running -= 1
            if self._on_empty and not self._running:
                self._on_empty()

    def close(self, on_empty: Callable[[], None]) -> None:
        """Refuse new requests, and call `on_empty` once none runs."""
        self._on_empty = on_empty
        if not self._running:
            on_empty()
