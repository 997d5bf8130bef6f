"""The `kvtier replay` command."""

from __future__ import annotations

import argparse
import json
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from decimal import Decimal
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import BeforeValidator, Field, PlainSerializer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from kvtier.actors.model.config import ModelError
from kvtier.actors.replay.optimum import Optimum
from kvtier.actors.replay.player import ReplayResult, pages_to_hold, replay
from kvtier.actors.replay.trace import BLOCK_SIZE, Trace, TraceError, read_trace
from kvtier.actors.settings.reader import read_settings
from kvtier.actors.settings.server import KVDtype, Settings, WeightDtype
from kvtier.backends.base import BackendError
from kvtier.backends.sizes import parse_size
from kvtier.runtime.config import EvictionPolicy, JsonObject, StorageConfig, StorageTuning
from kvtier.runtime.core.options import CoreOptions
from kvtier.runtime.errors import Misuse
from kvtier.runtime.spec import KVSpec

_SERVER: dict[str, Any] = Settings.model_fields
_COUNT = re.compile(r"((?:[1-9][\d_]*|0(?=\.))(?:\.\d+)?(?:e\d\d?)?) ?([kmg]?)", re.IGNORECASE)
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}
_LOG_EVERY_S = 5.0


def _items(value: object) -> list[str]:
    """Split a comma-separated value, or take a list, without repeats."""
    items = value if isinstance(value, list) else str(value).split(",")
    return list(dict.fromkeys(str(item).strip() for item in items))


@dataclass(frozen=True)
class _Size:
    """A tier's size as the user gave it, in tokens or in bytes."""

    count: int
    is_bytes: bool = False

    def __str__(self) -> str:
        return f"{self.count}{'B' * self.is_bytes}"


def _sizes(value: object, least: int = 1) -> list[_Size] | None:
    """Parse a list of sizes. `least` is 0 for a tier that may be absent."""
    if value is None:
        return None
    sizes = []
    for item in _items(value):
        match = _COUNT.fullmatch(item)
        if item.lower().endswith("b"):
            sizes.append(_Size(parse_size(item), True))
        elif item == "0" and not least:
            sizes.append(_Size(0))
        elif match and (count := Decimal(match[1]) * _UNITS[match[2].lower()]) == int(count):
            sizes.append(_Size(int(count)))
        else:
            raise ValueError(
                "expected token counts such as 500000, 500k or 0.5M, or sizes such as 40GiB, "
                "with commas between them"
            )
    return sizes


_Sizes = Annotated[list[_Size] | None, PlainSerializer(lambda sizes: sizes and list(map(str, sizes)))]


class _Settings(StorageConfig):
    """A server's settings, of which some may be lists."""

    page_size: int = _SERVER["page_size"]
    max_total_tokens: Annotated[_Sizes, BeforeValidator(_sizes)] = Field(
        default=None,
        description="Tokens in the device pool, or several sizes: 500k,1M,2M. By default all fits.",
    )
    hicache_ratio: float = _SERVER["hicache_ratio"]
    hicache_size: int = _SERVER["hicache_size"]
    storage_tokens: Annotated[_Sizes, BeforeValidator(partial(_sizes, least=0))] = Field(
        default=None,
        description="Tokens in a storage tier, or several sizes: 0,2M,4M. By default it has none.",
    )
    hicache_storage_backend_extra_config: JsonObject = Field(
        default={}, repr=False, description="A store's options. Only `codec` and `prefetch_threshold` count."
    )
    model_path: str | None = Field(
        default=None,
        description="With a model, whose config is all that is read, sizes may be in bytes: 40GiB.",
    )
    revision: str | None = _SERVER["revision"]
    dtype: WeightDtype = _SERVER["dtype"]
    kv_cache_dtype: KVDtype = _SERVER["kv_cache_dtype"]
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


_OFFERED = _Settings.model_fields.keys() - {"hicache_storage_backend", "hicache_storage_prefetch_policy"}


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
    settings, arguments = read_settings(_Settings, argv, parser, only=_OFFERED)
    if settings.hicache_size and not settings.model_path and "--hicache-size" not in " ".join(argv):
        print(f"{parser.prog}: without --model-path, the host is sized by --hicache-ratio", file=sys.stderr)
        settings = settings.model_copy(update={"hicache_size": 0})  # it is from a server's file
    try:
        _check(settings, arguments)
        spec = _spec(settings)
        with _progress("Reading", None) as advance:
            trace = read_trace(arguments.trace, arguments.block_size, advance)
        if trace.page_size and "page_size" not in settings.model_fields_set:
            settings = settings.model_copy(update={"page_size": trace.page_size})
        runs = _runs(trace, settings, spec)
    except (TraceError, Misuse, ModelError, BackendError, argparse.ArgumentError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")

    if trace.joined_sessions:
        print(
            f"{parser.prog}: the rows of {trace.joined_sessions:,} sessions hold only what each turn adds. "
            "Each is joined to the turns and outputs before it, as AIPerf sends it.",
            file=sys.stderr,
        )
    with _progress("Replaying", len(runs) * len(trace.requests)) as advance:
        results = [replay(trace, options, advance, stored) for options, stored in runs]
    for tokens, count in {result.device_tokens: result.oversized_requests for result in results}.items():
        if count:
            print(
                f"{parser.prog}: {count:,} of {len(trace.requests):,} prompts exceed the device pool of "
                f"{tokens:,} tokens. A server would refuse them; here the excess counts as a miss.",
                file=sys.stderr,
            )
    if arguments.json:
        for result in results:
            print(json.dumps(asdict(result)))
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
    if meant := StorageTuning.meant_by(settings.hicache_storage_backend_extra_config):
        raise refusal(f"a store option is unknown; did you mean {meant!r}?")
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise refusal("--plot must name a .png, .svg or .pdf file")
    if plot and not plot.parent.is_dir():
        raise refusal(f"--plot: there is no folder {plot.parent}")
    if plot and not find_spec("matplotlib"):
        raise refusal("--plot needs matplotlib: pip install matplotlib")


def _spec(settings: _Settings) -> KVSpec | None:
    """Read the model's KV spec if a size in bytes needs it. A server's file may name a model regardless."""
    sizes = {"--max-total-tokens": settings.max_total_tokens, "--storage-tokens": settings.storage_tokens}
    in_bytes = [flag for flag, given in sizes.items() if any(size.is_bytes for size in given or ())]
    if not (in_bytes := in_bytes + ["--hicache-size"] * bool(settings.hicache_size)):
        return None
    if settings.model_path is None:
        raise argparse.ArgumentError(None, f"{in_bytes[0]} is in bytes, which needs --model-path")
    from kvtier.actors.replay.sizes import spec_of  # only now, as it loads torch

    return spec_of(settings.model_path, settings.revision, settings.dtype, settings.kv_cache_dtype)


def _runs(trace: Trace, settings: _Settings, spec: KVSpec | None) -> list[tuple[CoreOptions, int]]:
    """Return the core's options and the store's pages for each combination of sizes and policy."""
    size, ratio = settings.page_size, settings.hicache_ratio
    tuning = StorageTuning.model_validate(settings.hicache_storage_backend_extra_config)
    checkpoint = -(-settings.checkpoint_tokens // size)
    if spec and "checkpoint_tokens" not in settings.model_fields_set:
        checkpoint = spec.checkpoint_pages(max(1, spec.window), size)

    def pages(flag: str, given: _Size) -> int:
        count = given.count // size
        if given.is_bytes and spec:
            from kvtier.actors.replay.sizes import stored_pages

            count = given.count // (spec.token_bytes * size)
            if flag == "--storage-tokens":
                count = stored_pages(given.count, spec, size, tuning)
        if not count and (given.count or flag == "--max-total-tokens"):
            raise argparse.ArgumentError(None, f"{flag} must hold at least one page of {size} tokens")
        return count

    devices = {pages("--max-total-tokens", given) for given in settings.max_total_tokens or ()}
    stores = {pages("--storage-tokens", given) for given in settings.storage_tokens or ()}
    host = pages("--hicache-size", _Size(settings.hicache_size, True))

    def options(device: int, policy: EvictionPolicy) -> CoreOptions:
        return CoreOptions(
            size,
            device,
            host or (max(1, int(device * ratio)) if ratio else 0),
            eviction_policy=policy,
            write_policy=settings.hicache_write_policy,
            checkpoint_pages=(checkpoint,) if checkpoint else (),
            paged=spec is None or spec.paged,
            prefetch_threshold=tuning.prefetch_threshold,
        )

    return [
        (options(device, policy), stored)
        for device in sorted(devices or [pages_to_hold(trace, size, checkpoint)])
        for stored in sorted(stores or [0])
        for policy in settings.radix_eviction_policy
    ]


@contextmanager
def _progress(doing: str, requests: int | None) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each request. A terminal gets a bar, and a log a line now and then."""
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


def _show(results: list[ReplayResult], best: dict[int, float], unbounded: float) -> None:
    """Print the table of hit rates. `best` is the optimum's for each total capacity in tokens."""
    first = results[0]
    policies = dict.fromkeys(result.radix_eviction_policy for result in results)
    table, has_storage = Table(box=None, pad_edge=False), any(result.storage_tokens for result in results)
    tiers = ("device", "host", "storage")[: 2 + has_storage]
    written = [f"written by {policy}" for policy in policies if has_storage]
    for heading in (*(f"{tier} tokens" for tier in tiers), *policies, "optimum", *written):
        table.add_column(heading, justify="right")
    for at in range(0, len(results), len(policies)):
        row = results[at : at + len(policies)]
        rates = [*(result.hit_rate for result in row), best[row[0].tokens]]
        table.add_row(
            *(f"{tokens:,}" for tokens in row[0].sizes[: len(tiers)]),
            *(f"{rate:.2%}" for rate in rates),
            *(f"{result.stored_tokens:,}" for result in row if has_storage),
        )
    print(f"Hit rates for {first.requests:,} requests with {first.prompt_tokens:,} prompt tokens:\n")
    Console(width=400).print(table)
    print(f"\nA cache that never evicts would hit {unbounded:.2%}.")
