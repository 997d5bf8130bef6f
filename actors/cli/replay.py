"""`kvtier replay` reports a trace's hit rate, for each size of the tiers and each eviction policy."""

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
from itertools import product
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import BeforeValidator, Field
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from kvtier.actors.model.config import ModelError
from kvtier.actors.replay.optimum import Optimum
from kvtier.actors.replay.player import ReplayResult, pages_to_hold, replay
from kvtier.actors.replay.trace import BLOCK_SIZE, Trace, TraceError, read_trace
from kvtier.actors.settings.reader import SettingsError, read_settings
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


def _is_bytes(size: str) -> bool:
    return size.lower().endswith("b")


def _count(size: str) -> int:
    """Return the number of tokens or of bytes that a size such as `0.5M` or `40GiB` stands for."""
    if _is_bytes(size):
        return parse_size(size)
    match = _COUNT.fullmatch(size)
    if match and (count := Decimal(match[1]) * _UNITS[match[2].lower()]) == int(count):
        return int(count)
    counts = "token counts such as 500000, 500k or 0.5M"
    raise ValueError(f"expected {counts}, or sizes such as 40GiB, with commas between them")


def _sizes(value: object, may_be_zero: bool = False) -> list[str] | None:
    """Split a list of sizes, and check each. Only a tier that may be absent may have the size 0."""
    sizes = None if value is None else _items(value)
    for size in sizes or ():
        if not (may_be_zero and size == "0"):
            _count(size)
    return sizes


class _Settings(StorageConfig, use_attribute_docstrings=True):
    """The settings of a server that a replay heeds. Some may be lists. Each docstring is a help text."""

    page_size: int = _SERVER["page_size"]
    max_total_tokens: Annotated[list[str] | None, BeforeValidator(_sizes)] = None
    """Tokens in the device pool, or several sizes: 500k,1M,2M. By default all fits."""
    hicache_ratio: float = _SERVER["hicache_ratio"]
    hicache_size: int = _SERVER["hicache_size"]
    storage_tokens: Annotated[list[str] | None, BeforeValidator(partial(_sizes, may_be_zero=True))] = None
    """Tokens in a storage tier, or several sizes: 0,2M,4M. By default it has none."""
    hicache_storage_backend_extra_config: JsonObject = Field(default={}, repr=False)
    """A store's options. Only `codec` and `prefetch_threshold` count."""
    model_path: str | None = None
    """With a model, whose config is all that is read, sizes may be in bytes: 40GiB."""
    revision: str | None = _SERVER["revision"]
    dtype: WeightDtype = _SERVER["dtype"]
    kv_cache_dtype: KVDtype = _SERVER["kv_cache_dtype"]
    radix_eviction_policy: Annotated[list[EvictionPolicy], BeforeValidator(_items)] = Field(
        default=_SERVER["radix_eviction_policy"].default,
        validate_default=True,
        min_length=1,
        description=f"One or more of {', '.join(get_args(EvictionPolicy))}, with commas between them.",
    )
    checkpoint_tokens: int = Field(default=0, ge=0, le=2**24)
    """For a hybrid model: a checkpoint is as large as the pages of so many tokens."""


_OFFERED = _Settings.model_fields.keys() - {"hicache_storage_backend", "hicache_storage_prefetch_policy"}


def _notice(text: str) -> None:
    print(f"kvtier replay: {text}", file=sys.stderr)


def main(argv: list[str]) -> int:
    description = "Replay a trace through the cache's core, and report its hit rate."
    add = (parser := argparse.ArgumentParser("kvtier replay", description=description)).add_argument
    add("trace", help="Requests in Mooncake's format, plain or gzip. `-` is standard input.")
    add("--block-size", type=int, default=BLOCK_SIZE, metavar="N", help="Tokens for each hash id [512].")
    add("--json", action="store_true", help="Print a line of JSON for each size and policy.")
    add("--plot", type=Path, metavar="FILE", help="Draw the curves into a .png, .svg or .pdf.")
    settings, arguments = read_settings(_Settings, argv, parser, only=_OFFERED)
    if settings.hicache_size and not settings.model_path and "--hicache-size" not in " ".join(argv):
        _notice("without --model-path, the host is sized by --hicache-ratio")
        settings = settings.model_copy(update={"hicache_size": 0})  # it is from a server's file
    try:
        _check(settings, arguments)
        spec = _spec(settings)
        with _progress("Reading", None) as advance:
            trace = read_trace(arguments.trace, arguments.block_size, advance)
        if trace.page_size and "page_size" not in settings.model_fields_set:
            settings = settings.model_copy(update={"page_size": trace.page_size})
        runs = list(_runs(trace, settings, spec))
    except (TraceError, Misuse, ModelError, BackendError, SettingsError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")

    if trace.joined_sessions:
        _notice(
            f"the rows of {trace.joined_sessions:,} sessions hold only what each turn adds. "
            "Each is joined to the turns and outputs before it, as AIPerf sends it."
        )
    with _progress("Replaying", len(runs) * len(trace.requests)) as advance:
        results = [replay(trace, options, advance, stored) for options, stored in runs]
    for tokens, count in {result.device_tokens: result.oversized_requests for result in results}.items():
        if count:
            _notice(
                f"{count:,} of {len(trace.requests):,} prompts exceed the device pool of {tokens:,} tokens. "
                "A server would refuse them; here the excess counts as a miss."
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
    if not 1 <= arguments.block_size <= 2**20:
        raise SettingsError(f"--block-size must be from 1 to {2**20}")
    if settings.hicache_ratio > 1e6:
        raise SettingsError("--hicache-ratio is a multiple of the device pool, and must be at most 1000000")
    if meant := StorageTuning.meant_by(settings.hicache_storage_backend_extra_config):
        raise SettingsError(f"a store option is unknown; did you mean {meant!r}?")
    if (plot := arguments.plot) and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise SettingsError("--plot must name a .png, .svg or .pdf file")
    if plot and not plot.parent.is_dir():
        raise SettingsError(f"--plot: there is no folder {plot.parent}")
    if plot and not find_spec("matplotlib"):
        raise SettingsError("--plot needs matplotlib: pip install matplotlib")


def _spec(settings: _Settings) -> KVSpec | None:
    """Read the model's KV spec if a size in bytes needs it. A server's file may name a model regardless."""
    sizes = {"--max-total-tokens": settings.max_total_tokens, "--storage-tokens": settings.storage_tokens}
    in_bytes = [flag for flag, given in sizes.items() if any(map(_is_bytes, given or ()))]
    if not (in_bytes := in_bytes + ["--hicache-size"] * bool(settings.hicache_size)):
        return None
    if settings.model_path is None:
        raise SettingsError(f"{in_bytes[0]} is in bytes, which needs --model-path")
    from kvtier.actors.replay.sizes import spec_of  # only now, as it loads torch

    return spec_of(settings.model_path, settings.revision, settings.dtype, settings.kv_cache_dtype)


def _runs(trace: Trace, settings: _Settings, spec: KVSpec | None) -> Iterator[tuple[CoreOptions, int]]:
    """Yield the core's options and the store's pages for each combination of sizes and policy."""
    size, ratio = settings.page_size, settings.hicache_ratio
    tuning = StorageTuning.model_validate(settings.hicache_storage_backend_extra_config)
    checkpoint = -(-settings.checkpoint_tokens // size)
    if spec and "checkpoint_tokens" not in settings.model_fields_set:
        checkpoint = spec.checkpoint_pages(max(1, spec.window), size)

    def pages(flag: str, given: str) -> int:
        amount = 0 if given == "0" else _count(given)
        count = amount // (spec.token_bytes * size if spec and _is_bytes(given) else size)
        if spec and _is_bytes(given) and flag == "--storage-tokens":
            from kvtier.actors.replay.sizes import stored_pages

            count = stored_pages(amount, spec, size, tuning)
        if not count and (amount or flag == "--max-total-tokens"):
            raise SettingsError(f"{flag} must hold at least one page of {size} tokens")
        return count

    devices = {pages("--max-total-tokens", given) for given in settings.max_total_tokens or ()}
    stores = {pages("--storage-tokens", given) for given in settings.storage_tokens or ["0"]}
    host = pages("--hicache-size", f"{settings.hicache_size}B")
    for device in sorted(devices or [pages_to_hold(trace, size, checkpoint)]):
        for stored, policy in product(sorted(stores), settings.radix_eviction_policy):
            options = CoreOptions(
                size,
                device,
                host or (max(1, int(device * ratio)) if ratio else 0),
                eviction_policy=policy,
                write_policy=settings.hicache_write_policy,
                checkpoint_pages=(checkpoint,) if checkpoint else (),
                paged=spec is None or spec.paged,
                prefetch_threshold=tuning.prefetch_threshold,
            )
            yield options, stored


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
