"""Things that one call at a time may use, such as a staging buffer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

T = TypeVar("T")


class Spares(Generic[T]):
    """Makes one more whenever all are in use, so there are at most as many as calling threads."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self.idle: list[T] = []

    @contextmanager
    def borrow(self) -> Iterator[T]:
        try:
            spare = self.idle.pop()
        except IndexError:
            spare = self._make()
        try:
            yield spare
        finally:
            self.idle.append(spare)
