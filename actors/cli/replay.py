"""The `kvtier replay` command."""

from __future__ import annotations

import argparse
import json
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from decimal import Decimal
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import BaseModel, BeforeValidator, Field
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from kvtier.actors.replay.optimum import Optimum
from kvtier.actors.replay.player import Result, pages_to_hold, replay
from kvtier.actors.replay.trace import BLOCK_SIZE, Trace, TraceError, read_trace
from kvtier.actors.settings.reader import read_settings
from kvtier.runtime.config import CacheConfig, EvictionPolicy, WritePolicy
from kvtier.runtime.core.options import Options
from kvtier.runtime.errors import Misuse

_SERVER: dict[str, Any] = CacheConfig.model_fields
_COUNT = re.compile(r"((?:[1-9][\d_]*|0(?=\.))(?:\.\d+)?(?:e\d\d?)?) ?([kmg]?)", re.IGNORECASE)
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}
_LOG_EVERY_S = 5.0


def _items(value: object) -> list[str]:
    items = value if isinstance(value, list) else str(value).split(",")
    return list(dict.fromkeys(str(item).strip() for item in items))


def _token_counts(value: object) -> list[int] | None:
    if value is None:
        return None
    counts = set()
    for item in _items(value):
        match = _COUNT.fullmatch(item)
        if not match or (count := Decimal(match[1]) * _UNITS[match[2].lower()]) != int(count):
            raise ValueError("expected token counts such as 500000, 500k or 0.5M, with commas between them")
        counts.add(int(count))
    return sorted(counts)


class _Settings(BaseModel):
    """A server's settings, of which two may be lists."""

    page_size: int = _SERVER["page_size"]
    max_total_tokens: Annotated[list[int] | None, BeforeValidator(_token_counts)] = Field(
        default=None,
        description="Tokens in the device pool, or several sizes: 500k,1M,2M. By default all fits.",
    )
    hicache_ratio: float = _SERVER["hicache_ratio"]
    hicache_write_policy: WritePolicy = _SERVER["hicache_write_policy"]
    radix_eviction_policy: Annotated[list[EvictionPolicy], BeforeValidator(_items)] = Field(
        default=_SERVER["radix_eviction_policy"].default,
        validate_default=True,
        min_length=1,
        description=f"One or more of {', '.join(get_args(EvictionPolicy))}, with commas between them.",
    )
    checkpoint_tokens: int = Field(
        default=0,
        ge=0,
        le=2**24,
        description="For a hybrid model: a checkpoint is as large as the pages of so many tokens.",
    )

    model_config = CacheConfig.model_config


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kvtier replay", description="Replay a trace through the cache's core, and report its hit rate."
    )
    parser.add_argument("trace", help="Requests in Mooncake's format, plain or gzip. `-` is standard input.")
    parser.add_argument(
        "--block-size",
        type=int,
        default=BLOCK_SIZE,
        metavar="N",
        help="Tokens for each of the `hash_ids` [512].",
    )
    parser.add_argument("--json", action="store_true", help="Print a line of JSON for each size and policy.")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="Draw the curves into a .png, .svg or .pdf."
    )
    return parser


def main(argv: list[str]) -> int:
    parser = _parser()
    settings, arguments = read_settings(_Settings, argv, parser)
    try:
        _check(settings, arguments)
        with _progress("Reading", None) as advance:
            trace = read_trace(arguments.trace, arguments.block_size, advance)
        if trace.page_size and "page_size" not in settings.model_fields_set:
            settings = settings.model_copy(update={"page_size": trace.page_size})
        if any(tokens < settings.page_size for tokens in settings.max_total_tokens or ()):
            cause = f"--max-total-tokens must hold at least one page of {settings.page_size} tokens"
            raise argparse.ArgumentError(None, cause)
        runs = _runs(trace, settings)
    except (TraceError, Misuse, argparse.ArgumentError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")

    if trace.joined_sessions:
        print(
            f"{parser.prog}: the rows of {trace.joined_sessions:,} sessions hold only what each turn adds. "
            "Each is joined to the turns and outputs before it, as AIPerf sends it.",
            file=sys.stderr,
        )
    with _progress("Replaying", len(runs) * len(trace.requests)) as advance:
        results = [replay(trace, options, advance) for options in runs]
    for tokens, count in {result.device_tokens: result.oversized_requests for result in results}.items():
        if count:
            print(
                f"{parser.prog}: {count:,} of {len(trace.requests):,} prompts exceed the device pool of "
                f"{tokens:,} tokens. A server would refuse them; here the excess counts as a miss.",
                file=sys.stderr,
            )
    if arguments.json:
        print(*(json.dumps(asdict(result)) for result in results), sep="\n")
        if not arguments.plot:
            return 0
    optimum, size = Optimum(trace, settings.page_size), settings.page_size
    best = {tokens: optimum.hit_rate(tokens // size) for tokens in {result.tokens for result in results}}
    if not arguments.json:
        _show(results, best, optimum.hit_rate(trace.pages_to_hold(size)))
    if arguments.plot:
        from kvtier.actors.replay.plot import draw

        try:
            draw(results, best, Path(arguments.trace).name, arguments.plot)
        except OSError as error:
            parser.exit(1, f"{parser.prog}: cannot write {arguments.plot}: {error.strerror}\n")
    return 0


def _check(settings: _Settings, arguments: argparse.Namespace) -> None:
    """Refuse now what would otherwise fail after the replay."""
    refusal, plot = partial(argparse.ArgumentError, None), arguments.plot
    if not 1 <= arguments.block_size <= 2**20:
        raise refusal(f"--block-size must be from 1 to {2**20}")
    if settings.hicache_ratio > 1e6:
        raise refusal("--hicache-ratio is a multiple of the device pool, and must be at most 1000000")
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise refusal("--plot must name a .png, .svg or .pdf file")
    if plot and not plot.parent.is_dir():
        raise refusal(f"--plot: there is no folder {plot.parent}")
    if plot and not find_spec("matplotlib"):
        raise refusal("--plot needs matplotlib: pip install matplotlib")


def _runs(trace: Trace, settings: _Settings) -> list[Options]:
    size, ratio = settings.page_size, settings.hicache_ratio
    checkpoint = -(-settings.checkpoint_tokens // size)
    return [
        Options(
            size,
            tokens // size,
            max(1, int(tokens // size * ratio)) if ratio else 0,
            eviction_policy=policy,
            write_policy=settings.hicache_write_policy,
            checkpoint_pages=(checkpoint,) if checkpoint else (),
        )
        for tokens in settings.max_total_tokens or [pages_to_hold(trace, size, checkpoint) * size]
        for policy in settings.radix_eviction_policy
    ]


@contextmanager
def _progress(doing: str, requests: int | None) -> Iterator[Callable[[], None]]:
    """Yields what to call after each request. A terminal gets a bar, and a log a line now and then."""
    console = Console(stderr=True)
    if console.is_interactive:
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=console, transient=True, refresh_per_second=4) as bar:
            yield partial(bar.advance, bar.add_task(doing, total=requests))
        return
    done, due_s = 0, time.monotonic() + _LOG_EVERY_S

    def advance() -> None:
        nonlocal done, due_s
        done += 1
        if done == requests or time.monotonic() >= due_s:
            print(f"{doing}: {done:,}{f' of {requests:,}' if requests else ''} requests", file=sys.stderr)
            due_s = time.monotonic() + _LOG_EVERY_S

    yield advance


def _show(results: list[Result], best: dict[int, float], unbounded: float) -> None:
    first = results[0]
    policies = dict.fromkeys(result.radix_eviction_policy for result in results)
    table = Table(box=None, pad_edge=False)
    for heading in ("device tokens", "host tokens", *policies, "optimum"):
        table.add_column(heading, justify="right")
    for at in range(0, len(results), len(policies)):
        row = results[at : at + len(policies)]
        rates = [*(result.hit_rate for result in row), best[row[0].tokens]]
        table.add_row(
            f"{row[0].device_tokens:,}", f"{row[0].host_tokens:,}", *(f"{rate:.2%}" for rate in rates)
        )
    print(f"Hit rates for {first.requests:,} requests with {first.prompt_tokens:,} prompt tokens:\n")
    Console(width=200).print(table)
    print(f"\nA cache that never evicts would hit {unbounded:.2%}.")
