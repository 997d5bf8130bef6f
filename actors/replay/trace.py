"""Reads traces in Mooncake's format, which has one JSON object on each line."""

from __future__ import annotations

import gzip
import io
import json
import math
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvtier.runtime.observe.trace import BLOCK_SIZE as BLOCK_SIZE
from kvtier.runtime.observe.trace import PAGE_HASH_CHARS

_LONGEST_TOKENS = 2**27  # the limit on a prompt, an output or a whole session
_LONGEST_S = 1e9  # later arrivals are clipped to this


class TraceError(ValueError):
    """A trace cannot be read. The message names the file, and the line if there is one."""


@dataclass(frozen=True, slots=True)
class TraceRequest:
    """One request of a trace, whose tokens are known only as numbered blocks."""

    prompt_tokens: int
    output_tokens: int
    named_tokens: int
    """The tokens that `blocks` cover: the prompt, and any output that a later prompt may reuse."""
    blocks: NDArray[np.int32]
    """Each block's number. Two requests share a number only if all blocks before it are equal too."""
    block_sizes: int | NDArray[np.int32]

    def block_ends(self) -> NDArray[np.int64]:
        sizes = np.broadcast_to(self.block_sizes, len(self.blocks))
        return np.minimum(np.cumsum(sizes, dtype=np.int64), self.named_tokens)


_Turn = tuple[int, list[object]]
"""A row of a session: the index of its request, and the names of its blocks."""


class Trace:
    """Requests in order, with their blocks numbered from 0 up to `blocks`."""

    def __init__(self, block_size: int = BLOCK_SIZE) -> None:
        self.block_size = block_size
        self.requests: list[TraceRequest] = []
        self.page_size: int | None = None
        """The page size of the last server that recorded into the trace, if one did."""
        self.joined_sessions = 0
        self._numbers: dict[tuple[int, object], int] = {}
        self._blocks_by_size = Counter[int]()
        self._arrivals_ms: list[float] = []
        self._sessions: dict[str, list[_Turn]] = {}  # the rows that have a `session_id`

    @property
    def blocks(self) -> int:
        return len(self._numbers)

    def pages_to_hold(self, page_size: int) -> int:
        """Return a pool size that holds every block of the trace at once."""
        return sum(count * -(-size // page_size) for size, count in self._blocks_by_size.items()) + 1

    def arrivals_s(self) -> list[float]:
        """Return each request's arrival time, rising from 0.

        Requests with one timestamp are spread evenly up to the next. If all have the same, they are 1 s
        apart.
        """
        times_ms, firsts = np.unique(np.maximum.accumulate(self._arrivals_ms), return_index=True)
        count = len(self.requests)
        if len(firsts) == 1:
            return list(map(float, range(count)))
        times_s = ((times_ms - times_ms[0]) / 1000).clip(max=_LONGEST_S)
        end_s = times_s[-1] * count / firsts[-1]
        spread: list[float] = np.interp(np.arange(count), [*firsts, count], [*times_s, end_s]).tolist()
        return spread

    def tokens(self, request: TraceRequest) -> bytes:
        """Return stand-in token ids for the request's named tokens. Each is the number of its block."""
        return request.blocks.repeat(request.block_sizes)[: request.named_tokens].tobytes()

    def add(self, record: object) -> None:
        """Append one line's request. Raises ValueError if it is not one."""
        if not isinstance(record, dict):
            raise ValueError("expected a JSON object, one for each request and line")
        session = record.get("session_id")
        in_session = session not in (None, "")
        tokens = _length(record, "input_length")
        output_tokens = 0 if record.get("output_length") is None else _length(record, "output_length")
        names, size, named_tokens = _read_blocks(record, tokens, output_tokens, self.block_size, in_session)
        if "page_hashes" in record:
            self.page_size = size
        turns = self._sessions.setdefault(str(session), []) if in_session else []
        self._arrivals_ms.append(self._arrival_ms(record, turns))
        turns.append((len(self.requests), names))
        blocks = self._number(names, size)
        self.requests.append(TraceRequest(tokens, output_tokens, named_tokens, blocks, size))

    def join_sessions(self) -> None:
        """Put each turn behind its session's history, and sort all requests by arrival. Call this last.

        That is how AIPerf sends them. Other tools write whole prompts beside a `session_id`. Most of their
        turns begin with the same block as the turn before, and such a trace is left as it is.
        """
        sessions = [turns for turns in self._sessions.values() if len(turns) > 1]
        repeats = [a[:1] == b[:1] for turns in sessions for (_, a), (_, b) in pairwise(turns)]
        if 2 * sum(repeats) < len(repeats):
            for turns in sessions:
                self._join(turns)
            self.joined_sessions = len(sessions)
            order = sorted(range(len(self.requests)), key=self._arrivals_ms.__getitem__)
            self.requests = [self.requests[at] for at in order]
            self._arrivals_ms.sort()
        self._sessions.clear()

    def _join(self, turns: list[_Turn]) -> None:
        blocks = sizes = np.empty(0, np.int32)
        history_tokens = 0
        for at, own_names in turns:
            row = self.requests[at]
            prompt_tokens = history_tokens + row.prompt_tokens
            history_tokens = prompt_tokens + row.output_tokens
            if history_tokens > _LONGEST_TOKENS:
                raise ValueError(f"a session's turns add up to more than {_LONGEST_TOKENS} tokens")
            for names, size, tokens in (
                (own_names, int(row.block_sizes), row.prompt_tokens),
                ([object()], row.output_tokens, row.output_tokens),
            ):
                if tokens:
                    lengths = np.minimum(size, np.arange(tokens, 0, -size, dtype=np.int32))
                    parent = int(blocks[-1]) if len(blocks) else -1
                    blocks = np.append(blocks, self._number(names[: len(lengths)], size, parent))
                    sizes = np.append(sizes, lengths)
            named_tokens = max(prompt_tokens, history_tokens - 1)  # an output's last token is never computed
            self.requests[at] = TraceRequest(prompt_tokens, row.output_tokens, named_tokens, blocks, sizes)

    def _arrival_ms(self, record: dict[str, Any], turns: list[_Turn]) -> float:
        """Return a row's time: its `timestamp`, its `delay` after the last turn, or the last row's."""
        earliest_ms = self._arrivals_ms[turns[-1][0]] if turns else -math.inf
        if (timestamp := _time(record, "timestamp")) is not None:
            return max(earliest_ms, timestamp)
        if turns and (delay := _time(record, "delay")) is not None:
            return earliest_ms + max(0, delay)
        return max(earliest_ms, self._arrivals_ms[-1] if self._arrivals_ms else 0)

    def _number(self, names: Sequence[object], block_size: int, number: int = -1) -> NDArray[np.int32]:
        """Return the numbers of the blocks with these names, which follow the block `number`."""
        numbers, known = self._numbers, len(self._numbers)
        blocks = [number := numbers.setdefault((number, name), len(numbers)) for name in names]
        self._blocks_by_size[block_size] += len(numbers) - known
        return np.array(blocks, np.int32)


def _read_blocks(
    record: dict[str, Any], tokens: int, output_tokens: int, block_size: int, in_session: bool
) -> tuple[list[object], int, int]:
    """Return the names of a row's blocks, their size, and the number of tokens that they cover."""
    names: list[object]
    if "page_hashes" in record:
        block_size, hashes = _length(record, "page_size", least=1), record["page_hashes"]
        if not isinstance(hashes, str) or len(hashes) % PAGE_HASH_CHARS:
            raise ValueError(f"`page_hashes` must be text, with {PAGE_HASH_CHARS} characters for each page")
        names = [hashes[at : at + PAGE_HASH_CHARS] for at in range(0, len(hashes), PAGE_HASH_CHARS)]
        if not tokens // block_size <= len(names) <= (tokens + output_tokens) // block_size:
            raise ValueError(f"`page_hashes` names {len(names)} pages, which does not fit the lengths")
        paged_tokens = len(names) * block_size  # a partial page after them took room too
        named_tokens = max(tokens, paged_tokens, min(tokens + output_tokens, paged_tokens + block_size) - 1)
    elif in_session and record.get("hash_ids") in (None, []):  # AIPerf makes up a text
        names, named_tokens, block_size = [], tokens, max(1, tokens)
    else:
        names, named_tokens = _field(record, "hash_ids"), tokens
        if not isinstance(names, list) or not set(map(type, names)) <= {int, str}:
            raise ValueError("`hash_ids` must be a list of integers or strings")
        if not tokens // block_size <= len(names) <= (needed := -(-tokens // block_size)):
            raise ValueError(
                f"{tokens} tokens make {needed} blocks of {block_size}, but `hash_ids` has {len(names)}; "
                "if the blocks have another size, give --block-size"
            )
    if len(names) * block_size < named_tokens:  # a last block without a name is like no other
        names = [*names, object()]
    return names, block_size, named_tokens


def _field(record: dict[str, Any], name: str) -> Any:
    if name not in record:
        raise ValueError(f"`{name}` is missing")
    return record[name]


def _time(record: dict[str, Any], name: str) -> float | None:
    """Return an optional time field in ms, or None if it is missing or is not a finite number."""
    with suppress(TypeError, ValueError):
        if math.isfinite(time_ms := float(record.get(name, "nan"))):
            return time_ms
    return None


def _length(record: dict[str, Any], name: str, least: int = 0) -> int:
    value = given = _field(record, name)
    if isinstance(value, str) and value.isdecimal():
        value = float(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or value % 1:
        raise ValueError(f"`{name}` must be a whole number, not {json.dumps(given):.40}")
    if not least <= value <= _LONGEST_TOKENS:
        raise ValueError(f"`{name}` must be from {least} to {_LONGEST_TOKENS}, not {json.dumps(given):.40}")
    return int(value)


def _lines(path: str) -> Iterator[str]:
    """Yield a file's lines. Its content, not its name, tells whether it is compressed and its encoding."""
    with ExitStack() as stack:
        source = sys.stdin.fileno() if path == "-" else Path(path).expanduser()
        file: io.BufferedReader | gzip.GzipFile = stack.enter_context(open(source, "rb", closefd=path != "-"))
        if file.peek(2).startswith(b"\x1f\x8b"):
            file = stack.enter_context(gzip.GzipFile(fileobj=file))
        # Only ASCII fields are read, so another encoding in an extra field does no harm.
        yield from io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "surrogateescape")


def read_trace(path: str, block_size: int = BLOCK_SIZE, advance: Callable[[], None] = lambda: None) -> Trace:
    """Read a trace from a file, or from standard input if `path` is `-`. Call `advance` for each request."""
    trace, number = Trace(block_size), 0
    try:
        for number, line in enumerate(_lines(path), 1):  # noqa: B007
            if line := line.strip().lstrip("\ufeff"):  # files that were joined have a mark each
                trace.add(json.loads(line))
                advance()
        trace.join_sessions()
    except json.JSONDecodeError as error:
        cause = f"{error.msg} at column {error.colno}; expected one JSON object a line"
        raise TraceError(f"{path}, line {number}: {cause}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise TraceError(f"{path} is damaged after line {number}: {error}") from None
    except (ValueError, OverflowError, RecursionError) as error:
        raise TraceError(f"{path}, line {number}: {error}") from None
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from None
    if not trace.requests:
        raise TraceError(f"{path} holds no requests")
    return trace
