"""Reading traces in Mooncake's format: one JSON object a line."""

from __future__ import annotations

import gzip
import io
import json
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

BLOCK_SIZE = 512
_LONGEST_TOKENS = 2**27


class TraceError(ValueError):
    """The message names the file, and the line if there is one."""


@dataclass(frozen=True, slots=True)
class Request:
    prompt_tokens: int
    output_tokens: int
    blocks: NDArray[np.int32]
    """Cover the prompt. Two requests have the same number only where all before it is equal too."""


class Trace:
    """Requests in order, with their blocks numbered from 0 up to `blocks`."""

    def __init__(self, block_size: int = BLOCK_SIZE) -> None:
        self.block_size = block_size
        self.requests: list[Request] = []
        self._numbers: dict[tuple[int, object], int] = {}

    @property
    def blocks(self) -> int:
        return len(self._numbers)

    def add(self, record: object) -> None:
        """Append one line's request. Raises ValueError if it is not one."""
        if not isinstance(record, dict):
            raise ValueError("expected a JSON object, one for each request and line")
        for name in ("input_length", "hash_ids"):
            if name not in record:
                raise ValueError(f"`{name}` is missing")
        tokens, ids = _length(record, "input_length"), record["hash_ids"]
        output_tokens = 0 if record.get("output_length") is None else _length(record, "output_length")
        if not isinstance(ids, list) or not set(map(type, ids)) <= {int, str}:
            raise ValueError("`hash_ids` must be a list of integers or strings")
        needed = -(-tokens // self.block_size)
        if not tokens // self.block_size <= len(ids) <= needed:
            raise ValueError(
                f"{tokens} tokens make {needed} blocks of {self.block_size}, but `hash_ids` has {len(ids)}; "
                "if the blocks have another size, give --block-size"
            )
        if len(ids) < needed:  # a last, partial block without an id is like no other
            ids = [*ids, object()]
        numbers, number = self._numbers, -1
        blocks = [number := numbers.setdefault((number, name), len(numbers)) for name in ids]
        self.requests.append(Request(tokens, output_tokens, np.array(blocks, np.int32)))

    def tokens(self, request: Request) -> bytes:
        """A prompt that stands for the request: each token is the number of its block."""
        return request.blocks.repeat(self.block_size)[: request.prompt_tokens].tobytes()


def _length(record: dict[str, object], name: str) -> int:
    value = record[name]
    if isinstance(value, str) and value.isdecimal():
        value = float(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or value % 1:
        raise ValueError(f"`{name}` must be a whole number, not {json.dumps(record[name]):.40}")
    if not 0 <= value <= _LONGEST_TOKENS:
        raise ValueError(f"`{name}` must be from 0 to {_LONGEST_TOKENS}, not {json.dumps(record[name]):.40}")
    return int(value)


def _lines(path: str) -> Iterator[str]:
    """The content, not the name, tells whether a file is compressed and how it is encoded."""
    with ExitStack() as stack:
        source = sys.stdin.fileno() if path == "-" else Path(path).expanduser()
        file: io.BufferedReader | gzip.GzipFile = stack.enter_context(open(source, "rb", closefd=path != "-"))
        if file.peek(2).startswith(b"\x1f\x8b"):
            file = stack.enter_context(gzip.GzipFile(fileobj=file))
        # Only ASCII fields are read, so another encoding in an extra field does no harm.
        yield from io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "surrogateescape")


def read_trace(path: str, block_size: int = BLOCK_SIZE, advance: Callable[[], None] = lambda: None) -> Trace:
    """`path` may be `-`, for standard input. `advance` is called for each request."""
    trace, number = Trace(block_size), 0
    try:
        for number, line in enumerate(_lines(path), 1):  # noqa: B007
            if line := line.strip().lstrip("\ufeff"):  # files that were joined have a mark each
                trace.add(json.loads(line))
                advance()
    except json.JSONDecodeError as error:
        cause = f"{error.msg} at column {error.colno}; expected one JSON object a line"
        raise TraceError(f"{path}, line {number}: {cause}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise TraceError(f"{path} is damaged after line {number}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise TraceError(f"{path}, line {number}: {error}") from None
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from None
    if not trace.requests:
        raise TraceError(f"{path} holds no requests")
    return trace
