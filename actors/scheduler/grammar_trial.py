"""Compiles each new grammar in a small process first, which may die of it in the scheduler's place.

llguidance's own limits leave gaps: a long chain of references overflows its stack, and some patterns take
gigabytes. The process runs this file alone, and ends with its input.
"""

from __future__ import annotations

import re
import resource
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from llguidance import LLMatcher, LLTokenizer

STACK_BYTES = 8 << 20
_MEMORY_BYTES = 512 << 20
_CPU_S = 3
_TOKEN = re.compile(r"<\[\d+\]>")


class Trial:
    """For one thread. The process starts when it is first needed."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def survives(self, grammar: str) -> bool:
        if not self._process or self._process.poll() is not None:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
            self._end = weakref.finalize(self, self._process.communicate)
        assert self._process.stdin and self._process.stdout
        data = _TOKEN.sub("<[256]>", grammar).encode()  # a token that its tokenizer has
        with suppress(BrokenPipeError):
            self._process.stdin.write(b"%d\n%b" % (len(data), data))
            self._process.stdin.flush()
        if not (is_alive := bool(self._process.stdout.read(1))):
            self._end()
        return is_alive


def _serve() -> None:
    for kind, most in (resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, _MEMORY_BYTES):
        with suppress(ValueError):  # the limit is lower already, or the system has none
            resource.setrlimit(kind, (most, most))
    threading.stack_size(STACK_BYTES)
    tokenizer, thread = LLTokenizer("byte"), ThreadPoolExecutor(1)

    def begin(grammar: str) -> None:
        LLMatcher(tokenizer, grammar, log_level=0).compute_logit_bias()

    while length := sys.stdin.buffer.readline():
        signal.setitimer(signal.ITIMER_PROF, _CPU_S)  # its signal ends the process
        thread.submit(begin, sys.stdin.buffer.read(int(length)).decode()).result()
        print(flush=True)


if __name__ == "__main__":
    _serve()
