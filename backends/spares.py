"""A pool of objects that only one call at a time may use, such as staging buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

T = TypeVar("T")


class Spares(Generic[T]):
    """Lends out objects, and makes one more when all are in use. There is at most one for each thread."""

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
