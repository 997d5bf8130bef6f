"""`kvtier demo` asks about one long document: first cold, and then with its KV in each tier."""

from __future__ import annotations

import argparse
import json
import random
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvtier.actors.model.config import ModelError
from kvtier.actors.model.files import fetch
from kvtier.actors.settings.reader import read_settings
from kvtier.actors.settings.server import Settings
from kvtier.actors.supervisor.server_process import ServerError, ServerProcess
from kvtier.actors.tokenizer.text.vocabulary import Tokenizer, load_tokenizer
from kvtier.actors.wire.link import StartError, facts_of

_SETTINGS = {
    *("model_path", "revision", "trust_remote_code", "tokenizer", "load_format"),
    *("device", "dtype", "kv_cache_dtype", "tp_size"),
}
_TIERS = ("device", "host", "storage")
_PAGE_TOKENS = 64
_ANSWER_TOKENS = 8
_QUESTION = "\n\nQuestion: What is the name of the ship?\nAnswer: The ship is the"


class _Answer(NamedTuple):
    """A timed answer, with the tokens that it reused from each tier."""

    text: str
    first_token_s: float
    reused: dict[str, int]


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("kvtier demo", description="Time one long prompt from each tier.")
    parser.add_argument("--tokens", type=int, default=2048, help="The document's length. [default: 2048]")
    settings, arguments = read_settings(Settings, argv, parser, only=_SETTINGS)
    if arguments.tokens < 256:
        parser.error("--tokens must be at least 256")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server and its store go too
    try:
        with tempfile.TemporaryDirectory(prefix="kvtier-demo-") as store:
            answers = dict(_ask_each_tier(settings, arguments.tokens, store))
    except (ModelError, StartError, ServerError, OSError) as error:
        print(f"kvtier demo: {error}", file=sys.stderr)
        return 1
    Console().print(_table(answers))
    return 0


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _ask_each_tier(settings: Settings, length: int, store: str) -> Iterator[tuple[str, _Answer]]:
    """Run a server, and yield each step's name with its timed answer."""
    trusts = settings.trust_remote_code
    folder = fetch(settings.model_path, weights=False, progress=_say, revision=settings.revision, code=trusts)
    tokenizer = load_tokenizer(settings.tokenizer, folder, trusts)
    question = tokenizer.encode(_QUESTION, False)
    room = facts_of(folder, settings).context_length - len(question) - _ANSWER_TOKENS
    if length > room:
        raise ModelError(f"--tokens {length} does not fit this model's context; it can take {room}")
    document, other = (_logbook(tokenizer, ship, length) for ship in ("Northern Star", "Blue Heron"))
    prompt = document + question
    server = ServerProcess(
        **settings.model_dump(include=_SETTINGS),
        page_size=_PAGE_TOKENS,
        # The device holds one document, and the host has room for both.
        max_total_tokens=((len(prompt) + _ANSWER_TOKENS) // _PAGE_TOKENS + 1) * _PAGE_TOKENS,
        hicache_ratio=3,
        hicache_storage_backend_extra_config={"path": store, "prefetch_threshold": 0},
        hicache_storage_prefetch_policy="wait_complete",
    )
    try:
        _ask(server.start(_say), question)  # a process's first request is slower, whatever is cached
        _say(f"Asking about a document of {length:,} tokens, twice.")
        yield "cold", _ask(server, prompt)
        yield "again", _ask(server, prompt)
        _say("Asking about another, which pushes the first off the device.")
        _ask(server, other + question)
        yield "evicted", _ask(server, prompt)
        _say("Restarting the server.")
        server.stop()
        _ask(server.start(), question)
        yield "restarted", _ask(server, prompt)
    finally:
        server.stop()


def _logbook(tokenizer: Tokenizer, ship: str, length: int) -> list[int]:
    """Return the token ids of a made-up ship's log, `length` tokens long."""
    pick = random.Random(ship).choice
    days = [
        f"Day {day}. The {ship} made {pick(range(40, 200))} miles under a {pick(['clear', 'grey', 'low'])} "
        f"sky. The crew {pick(['mended sails', 'took on water', 'sighted land', 'sounded the channel'])}."
        for day in range(1, length // 10)
    ]
    return tokenizer.encode("\n".join([f"{ship}: the ship's log.", *days]), True)[:length]


def _ask(server: ServerProcess, prompt: list[int]) -> _Answer:
    server.call("POST", "/cache/drain")  # the last answer's writes are not part of this one's time
    sampling = {"max_new_tokens": _ANSWER_TOKENS, "temperature": 0}
    began = time.perf_counter()
    body = {"input_ids": prompt, "sampling_params": sampling, "stream": True}
    with server.open("POST", "/generate", body) as stream:
        events = [(time.perf_counter(), line[5:]) for line in stream if line.startswith(b"data: {")]
    last = json.loads(events[-1][1])
    if "error" in last:
        raise ServerError(last["error"]["message"])
    return _Answer(last["text"], events[0][0] - began, last["meta_info"]["cached_tokens_details"])


def _table(answers: dict[str, _Answer]) -> Table:
    table = Table("asked", box=None)
    for title in ("first token", "sooner", *(f"from\n{tier}" for tier in _TIERS)):
        table.add_column(title, justify="right", no_wrap=True)
    table.add_column("answer", no_wrap=True, max_width=24)
    for step, answer in answers.items():
        table.add_row(
            step,
            f"{answer.first_token_s * 1000:,.0f} ms",
            f"{answers['cold'].first_token_s / answer.first_token_s:.1f}x",
            *(f"{answer.reused[tier]:,}" for tier in _TIERS),
            Text(repr(answer.text.strip().split("\n")[0])),
        )
    return table
