"""Records requests for `kvtier replay`, with nothing that a user wrote."""

from __future__ import annotations

import base64
import hashlib
import json
import logging
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from kvtier.runtime.keys import TOKEN_BYTES, digest

BLOCK_SIZE = 512
"""The tokens that each of Mooncake's `hash_ids` stands for."""
PAGE_HASH_CHARS = 8
_PAGE_HASH_BYTES = 6

log = logging.getLogger(__name__)


class TraceWriter:
    """Appends lines in Mooncake's format, where equal ids mean an equal prefix in an equal namespace.

    That format names neither pages nor outputs, so each line also has `page_size` and `page_hashes`.
    Only opening raises OSError. After a failed write the log says so, and nothing more is recorded.
    """

    def __init__(self, path: str | Path, page_size: int) -> None:
        # With O_NONBLOCK a pipe that nobody reads ends the trace instead of stalling the caller.
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK
        self._fd: int | None = os.open(Path(path).expanduser(), flags, 0o600)
        self._page_size = page_size
        # The key is never written down, so a reader of the trace cannot test a guess at a prompt.
        self._key = secrets.token_bytes(32)
        self._timestamp_ms = 0

    def append(
        self,
        namespace: bytes,
        prompt: bytes,
        later: bytes,
        arrived_unix_s: float,
        output_tokens: int | None = None,
    ) -> None:
        """Record a request. `later` is what was committed after the `prompt`. Both are packed int32.

        `output_tokens` is by default the length of `later`. An engine makes one more than it commits.
        """
        if self._fd is None:
            return
        # Lines are written as requests end, but time in a trace must not run backwards.
        self._timestamp_ms = max(self._timestamp_ms, int(arrived_unix_s * 1000))
        tokens = prompt + later
        whole_pages = tokens[: len(tokens) - len(tokens) % (self._page_size * TOKEN_BYTES)]
        pages = b"".join(
            each[:_PAGE_HASH_BYTES] for each in self._chain(namespace, whole_pages, self._page_size)
        )
        record = {
            "timestamp": self._timestamp_ms,
            "input_length": len(prompt) // TOKEN_BYTES,
            "output_length": len(later) // TOKEN_BYTES if output_tokens is None else output_tokens,
            # 53 bits survive any JSON reader.
            "hash_ids": [int.from_bytes(each) >> 11 for each in self._chain(namespace, prompt, BLOCK_SIZE)],
            "page_size": self._page_size,
            "page_hashes": base64.b64encode(pages).decode(),
        }
        line = json.dumps(record).encode() + b"\n"
        try:
            if (written := os.write(self._fd, line)) < len(line):
                os.ftruncate(self._fd, os.fstat(self._fd).st_size - written)  # half a line spoils the file
                raise OSError(0, "there is no room for another line")
        except OSError as error:
            log.error("stopped recording the trace: %s", error.strerror)
            self.close()

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def _chain(self, namespace: bytes, tokens: bytes, step_tokens: int) -> Iterator[bytes]:
        chain = hashlib.blake2b(digest(namespace), key=self._key, digest_size=8)
        step = step_tokens * TOKEN_BYTES
        for start in range(0, len(tokens), step):
            chain.update(tokens[start : start + step])
            yield chain.digest()
