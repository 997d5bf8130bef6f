"""Keeps other threads, signal handlers and finalizers out of the middle of a change to a cache.

A call changes a cache in one short *step*, which holds the client's lock and never waits for an answer. On
an embedded cache the step also runs the core. The lock keeps other threads out, but Python runs signal
handlers and finalizers between any two lines of the same thread. They would find the tree half changed, and
an exception from them would leave it so.

- A signal that arrives during a step is held, and its handler runs when the step ends. For that, the Python
  handlers of the usual signals are wrapped until the cache closes. Blocking the signals would not do, since
  Python runs a handler on the main thread whichever thread received the signal.
- A finalizer cannot be held. If it interrupts a step, or one of the cache's own threads, its call is
  postponed until the cache is free, or else refused.
"""

from __future__ import annotations

import ctypes
import logging
import os
import signal
import threading
from _signal import getsignal  # the public one takes 20 times as long
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from sys import is_finalizing
from types import CodeType, FrameType
from typing import Any, TypeVar, cast

from kvtier.runtime.errors import CacheError, Misuse

log = logging.getLogger(__name__)

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
Handler = Callable[[int, FrameType | None], object]

_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGALRM", "SIGUSR1", "SIGUSR2", "SIGCHLD")
_SIGNALS = [int(signal.Signals[name]) for name in _SIGNAL_NAMES]
_SIGACTION_BYTES = 256  # more than a `struct sigaction` takes on any system


class _ThisThread(threading.local):
    """What a call needs to know of the thread that it runs on."""

    def __init__(self) -> None:
        thread = threading.current_thread()
        self.is_main = thread is threading.main_thread()
        self.is_busy = thread.daemon and thread.name.startswith("kvtier:")
        """It is in a step, or is one of the cache's own threads, on which only a finalizer makes calls."""


this_thread = _ThisThread()
_handlers: list[object] = []  # those of `_SIGNALS`, when they were last wrapped
_held: dict[int, Callable[[], object]] = {}  # by signal, the calls of handlers that wait for a step to end
_guarded_entries: set[CodeType] = set()


def holds_signals_at_entry(function: F) -> F:
    """Mark a function that goes straight to a step or to `handle_held_signals`.

    Python looks for signals as it enters a function. A `KeyboardInterrupt` at the entry of `__enter__` or
    `__exit__` would leave a `with` block without closing anything.
    """
    _guarded_entries.add(function.__code__)
    return function


class Steps(ABC):
    """Runs one client's steps, one at a time."""

    def __init__(self, lock: threading.RLock) -> None:
        self.lock = lock
        """It is held in each step, and while a reply is delivered."""
        self.unusable: Exception | None = None
        """What every call raises, once the client has ended."""
        self.outbox: list[Any] = []
        """The commands that a batch has gathered."""
        self._postponed: deque[Callable[[], object]] = deque()
        self._has_helper = False  # a thread has been started to run the postponed steps

    @abstractmethod
    def flush(self) -> None:
        """Send what is in the outbox. This is a step."""

    @abstractmethod
    def end(self, error: Exception) -> None:
        """Fail everything that waits, and every later call."""

    @holds_signals_at_entry
    def run(self, step: Callable[..., T], *arguments: Any, may_postpone: bool = False) -> T:
        """Run a step, after any that were postponed.

        A caller that has itself interrupted a step gets `CacheError`. With `may_postpone`, for a step
        without a result, it leaves the step to the next call or to a helper thread.
        """
        thread = this_thread
        if thread.is_busy or is_finalizing():  # by then threads are stopped, perhaps with the lock held
            if not may_postpone:
                raise CacheError(
                    "a finalizer has interrupted the cache, and can only close, commit or submit"
                )
            self._postpone(partial(step, *arguments))
            return cast(T, None)
        try:
            thread.is_busy = True
            if thread.is_main and [*map(getsignal, _SIGNALS)] != _handlers and not self.unusable:
                _wrap_handlers()
            with self.lock:
                try:
                    if self._postponed:
                        self._run_postponed()
                    return step(*arguments)
                except (Misuse, CacheError):
                    raise
                except BaseException as error:
                    self.end(CacheError(f"the cache has failed: a call was cut short by {error!r}"))
                    raise
        finally:
            thread.is_busy = False
            if _held:
                handle_held_signals()

    def _postpone(self, step: Callable[[], object]) -> None:
        self._postponed.append(step)
        if not self._has_helper:
            self._has_helper = True
            work = partial(self.run, self._run_postponed)
            try_to_start(threading.Thread(target=work, name="kvtier:postponed", daemon=False))

    def prepare_to_wait(self) -> None:
        """Send what a wait may depend on. Raise `CacheError` if the caller has interrupted a step."""
        if self.outbox or this_thread.is_busy or is_finalizing():
            self.run(self.flush)

    def _run_postponed(self) -> None:
        self._has_helper = False
        while self._postponed:
            try:
                self._postponed.popleft()()
            except (Misuse, CacheError):
                log.exception("a call from a finalizer has failed")


def allow_calls() -> None:
    """Say that this thread makes calls of its own, though it may be a daemon whose name is `kvtier:*`."""
    this_thread.is_busy = False


def try_to_start(thread: threading.Thread) -> None:
    """Start a thread, unless Python's exit has gone too far for that."""
    if not is_finalizing():
        with suppress(RuntimeError):
            thread.start()


def handle_held_signals() -> None:
    """Run the handlers that have waited. One that raises does not cost the others their turn."""
    if _held and this_thread.is_main and not this_thread.is_busy:
        try:
            _held.pop(next(iter(_held), 0), lambda: None)()
        finally:
            handle_held_signals()


def _hold_or_handle(handler: Handler, number: int, frame: FrameType | None) -> None:
    """Call a signal's handler: at once, or at the end of the step that the main thread is in."""
    is_entry = frame and frame.f_code in _guarded_entries and frame.f_lineno == frame.f_code.co_firstlineno
    if this_thread.is_busy or is_entry:
        _held[number] = partial(handler, number, frame)
    else:
        handler(number, frame)


def _is_wrapped(handler: object) -> bool:
    return isinstance(handler, partial) and handler.func is _hold_or_handle


def _wrap_handlers() -> None:
    for number in _SIGNALS:
        if callable(handler := getsignal(number)) and not _is_wrapped(handler):
            _set_handler(number, partial(_hold_or_handle, handler))
    _handlers[:] = map(getsignal, _SIGNALS)


def unwrap_handlers() -> None:
    """Put the program's own handlers back. Another cache that is open wraps them at its next step."""
    for number in _SIGNALS:
        if this_thread.is_main and _is_wrapped(wrapper := getsignal(number)):
            _set_handler(number, wrapper.args[0])


def _set_handler(number: int, handler: Handler) -> None:
    """Change only Python's handler. The kernel's stays, with its flags, since a C library may have set it."""
    sigaction, saved = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(_SIGACTION_BYTES)
    sigaction(number, None, saved)
    signal.signal(number, handler)
    sigaction(number, saved, None)


def _reset_after_fork() -> None:
    this_thread.is_main = True
    _held.clear()


os.register_at_fork(after_in_child=_reset_after_fork)
