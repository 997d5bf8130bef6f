"""Compiles each new grammar in a small process first, which may die of it in the scheduler's place.

llguidance's own limits leave gaps: a long chain of references overflows its stack, and some patterns take
gigabytes. The process runs this file alone, and ends with its input.
"""

from __future__ import annotations

import ctypes
import re
import resource
import signal
import socket
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
from llguidance import LLMatcher, LLTokenizer

STACK_BYTES = 8 << 20
_MEMORY_BYTES = 512 << 20
_CPU_S = 3
_TICK_S, _IDLE_TICKS, _MOST_TICKS = 1.0, 4, 60
_PR_SET_PDEATHSIG = 1
_TOKEN = re.compile(r"<\[\d+\]>")


class GrammarTrial:
    """Tries grammars for one thread. Its process starts when it is needed, and is replaced if it ends."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def survives(self, grammar: str) -> bool:
        """Whether the grammar is safe to compile. Raises TimeoutError if two processes in a row freeze."""
        data = _TOKEN.sub("<[256]>", grammar).encode()  # a token that its tokenizer has
        for _ in range(2):
            if not self._process or self._process.poll() is not None:
                self._start()
            if answer := self._ask(b"%d\n%b" % (len(data), data)):
                return True
            self._end()
            self._process = None
            if answer is not None:
                return False
        raise TimeoutError("the process that checks new grammars does not answer")

    def _start(self) -> None:
        self._line, theirs = socket.socketpair()
        self._line.settimeout(_TICK_S)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
            )
        self._end = weakref.finalize(self, _kill, self._process, self._line)

    def _ask(self, request: bytes) -> bytes | None:
        """The process's answer, which is empty if it has died, or None if it is frozen.

        Time is counted in ticks, so a suspended machine loses only one. On a busy machine the process is
        slow, but it counts as frozen only once it has used no CPU for several ticks.
        """
        assert self._process
        unsent, cpu_s, idle_ticks = memoryview(request), 0.0, 0
        for _ in range(_MOST_TICKS):
            try:
                while unsent:
                    unsent = unsent[self._line.send(unsent) :]
                return self._line.recv(1)
            except ConnectionError:
                return b""
            except TimeoutError:
                before_s, cpu_s = cpu_s, sum(psutil.Process(self._process.pid).cpu_times()[:2])
                idle_ticks = 0 if cpu_s > before_s else idle_ticks + 1
            if idle_ticks == _IDLE_TICKS:
                break
        return None


def _kill(process: subprocess.Popen[bytes], line: socket.socket) -> None:
    line.close()
    process.kill()
    with suppress(subprocess.TimeoutExpired):  # It may be stuck in the kernel.
        process.wait(_TICK_S)


def _serve() -> None:
    if sys.platform == "linux":  # A stopped process would never see the end of its input.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)
    for kind, most in (resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, _MEMORY_BYTES):
        with suppress(ValueError):  # the limit is lower already, or the system has none
            resource.setrlimit(kind, (most, most))
    threading.stack_size(STACK_BYTES)
    tokenizer, thread = LLTokenizer("byte"), ThreadPoolExecutor(1, "kvtier-trial")

    def begin(grammar: str) -> None:
        LLMatcher(tokenizer, grammar, log_level=0).compute_logit_bias()

    while length := sys.stdin.buffer.readline():
        signal.setitimer(signal.ITIMER_PROF, _CPU_S)  # its signal ends the process
        thread.submit(begin, sys.stdin.buffer.read(int(length)).decode()).result()
        print(flush=True)


if __name__ == "__main__":
    _serve()
