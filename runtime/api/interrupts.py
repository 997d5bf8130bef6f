"""Keeps signal handlers and finalizers out of the middle of a change to a cache.

Python runs both between any two lines of other code. A call changes a cache in a short *step* that never
waits for an answer, and on an embedded cache that step runs the core. Code that interrupted a step would
find locks held and the tree half changed, and an exception from it would leave them so.

- A signal that arrives during a step is held, and its handler runs when the step ends. For that, the Python
  handlers of the usual signals are wrapped until the cache closes. Blocking the signals would not do, since
  Python runs a handler on the main thread whichever thread received the signal.
- A finalizer cannot be held. If it interrupts a step, or one of the cache's own threads, its call is put
  off until the cache is free, or else refused.
"""

from __future__ import annotations

import ctypes
import logging
import os
import signal
import sys
import threading
from _signal import getsignal  # the public one takes 20 times as long
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import CodeType, FrameType
from typing import Any, TypeVar

from kvtier.runtime.errors import CacheError, Misuse

log = logging.getLogger(__name__)

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_SIGNALS = tuple(
    int(signal.Signals[f"SIG{name}"])
    for name in ("INT", "TERM", "HUP", "QUIT", "ALRM", "USR1", "USR2", "CHLD")
)
_SIGACTION_BYTES = 256  # more than a `struct sigaction` takes on any system


class _ThisThread(threading.local):
    is_main = is_worker = is_busy = False

    def __init__(self) -> None:
        thread = threading.current_thread()
        self.is_main = thread is threading.main_thread()
        # The cache's own threads never call it. So a call on one comes from a finalizer, at any point.
        self.is_worker = self.is_busy = thread.daemon and thread.name.startswith("kvtier-")


_this_thread = _ThisThread()
_handlers: tuple[object, ...] = ()  # those of `_SIGNALS`, when they were last wrapped
_held: dict[int, Callable[[], object]] = {}  # by signal, the calls of handlers that wait for a step to end
_postponed: deque[Callable[[], object]] = deque()
_catching_up = threading.Lock()
_step_entries: set[CodeType] = set()


def leads_to_step(function: F) -> F:
    """Mark a function that begins a step at once, so that a signal at its very entry is held too.

    Otherwise a `KeyboardInterrupt` there would leave a `with` block without closing anything.
    """
    _step_entries.add(function.__code__)
    return function


def is_interrupting() -> bool:
    """Whether the running code has interrupted a step or a thread of a cache, and so must not wait for it."""
    return _this_thread.is_busy or sys.is_finalizing()


class Steps:
    """Runs the steps of one client. `abort` is told if an exception has cut one short all the same."""

    def __init__(self, abort: Callable[[Exception], None]) -> None:
        self._abort = abort
        self._holds_signals = True

    @leads_to_step
    def run(self, step: Callable[..., T], *arguments: Any) -> T:
        """Run `step` without interruption. Raises `CacheError` if the caller has itself interrupted one."""
        thread = _this_thread
        if thread.is_busy:
            raise CacheError("a finalizer has interrupted the cache, and can only close, commit or submit")
        try:
            thread.is_busy = True
            if thread.is_main and tuple(map(getsignal, _SIGNALS)) != _handlers and self._holds_signals:
                _wrap_handlers()
            if _postponed:
                _catch_up()
            result = self._guarded(step, arguments)
            if _postponed:
                _catch_up()
            thread.is_busy = False
        except BaseException:
            thread.is_busy = False
            if _postponed:
                _catch_up_on_a_thread()
            raise
        finally:
            if _held and thread.is_main:
                _run_held_handlers()
        return result

    @leads_to_step
    def run_soon(self, step: Callable[..., object], *arguments: Any) -> None:
        """Like `run`, but a caller that has interrupted a step leaves its own for when the cache is free."""
        if _this_thread.is_busy:
            _postponed.append(partial(self._guarded, step, arguments))
            if _this_thread.is_worker and len(_postponed) == 1:
                _catch_up_on_a_thread()
            return
        try:
            self.run(step, *arguments)
        except CacheError:
            if not sys.is_finalizing():  # by then nothing is left to close
                raise

    def release_signals(self) -> None:
        """Put the program's own handlers back. Another cache that is open wraps them at its next step."""
        self._holds_signals = False
        if _this_thread.is_main:
            for number in _SIGNALS:
                if isinstance(wrapper := getsignal(number), _HoldingHandler):
                    _set_handler(number, wrapper.handler)

    def _guarded(self, step: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        if sys.is_finalizing():  # the cache's threads have been stopped, perhaps with its locks held
            raise CacheError("Python is exiting")
        try:
            return step(*arguments)
        except (Misuse, CacheError):
            raise
        except BaseException as error:
            self._abort(CacheError(f"the cache has failed: a call was cut short by {error!r}"))
            raise


@dataclass(eq=False)
class _HoldingHandler:
    """Calls a signal's handler: at once, or at the end of the step that the main thread is in."""

    handler: Callable[[int, FrameType | None], object]

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _this_thread.is_busy or (frame is not None and _is_about_to_step(frame)):
            _held[number] = partial(self.handler, number, frame)
        else:
            self.handler(number, frame)


def _is_about_to_step(frame: FrameType) -> bool:
    return frame.f_code in _step_entries and frame.f_lineno == frame.f_code.co_firstlineno


def _wrap_handlers() -> None:
    global _handlers
    for number in _SIGNALS:
        if callable(handler := getsignal(number)) and not isinstance(handler, _HoldingHandler):
            _set_handler(number, _HoldingHandler(handler))
    _handlers = tuple(map(getsignal, _SIGNALS))


def _set_handler(number: int, handler: Callable[[int, FrameType | None], object]) -> None:
    """Change only Python's handler. The kernel's stays, with its flags, since a C library may have set it."""
    sigaction, saved = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(_SIGACTION_BYTES)
    sigaction(number, None, saved)
    signal.signal(number, handler)
    sigaction(number, saved, None)


def _run_held_handlers() -> None:
    try:
        _held.pop(next(iter(_held), 0), lambda: None)()
    finally:  # one that raises must not cost the others their turn
        if _held:
            _run_held_handlers()


def _catch_up() -> None:
    """Run the postponed steps in order. Each stays queued until it is done, so that no call overtakes it."""
    with _catching_up:
        while _postponed:
            try:
                _postponed[0]()
            except Exception:
                log.exception("a call from a finalizer has failed")
            finally:
                _postponed.popleft()


def _catch_up_on_a_thread() -> None:
    def work() -> None:
        _this_thread.is_busy = True
        _catch_up()

    start_thread("kvtier-postponed", work)  # if that fails, the next step catches up


def start_thread(name: str, work: Callable[[], None]) -> bool:
    """Start a thread that Python waits for at its exit. Returns False if it is too late for that."""
    if not sys.is_finalizing():
        with suppress(RuntimeError):
            threading.Thread(target=work, name=name, daemon=False).start()
            return True
    return False


def _reset_after_fork() -> None:
    global _catching_up
    _this_thread.is_main, _catching_up = True, threading.Lock()
    _held.clear()
    _postponed.clear()


os.register_at_fork(after_in_child=_reset_after_fork)
