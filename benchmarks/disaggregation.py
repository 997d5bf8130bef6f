"""First tokens and pauses with peers, on SmolLM2 over HTTP. Each of two servers has a core of its own.

The router is sglang-router. The one server that a pair is compared with has one core for the first token,
since a prefill's speed is not in question there, and both cores for the pauses.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from cache_servers import print_rows, rows_in_own_network
from peers import python_of
from report import Row, show
from served import SMOLLM2, fresh_tokens, ratio, server, settle, timed

from kvtier.actors.model.files import fetch
from kvtier.actors.supervisor.server_process import ServerError, ServerProcess
from support.store_servers import Missing, Valkey

_PREFIX, _FRESH, _ROUNDS, _LONG_PROMPTS = 4096, 1, 3, 1
_CORES = sorted(os.sched_getaffinity(0))
_FIRST, _SECOND = _CORES[:1], _CORES[-1:]
_ENDPOINT = "tcp://127.0.0.1:8998"  # in a network of its own


@contextmanager
def _on(cores: Sequence[int]) -> Iterator[None]:
    """The processes that are started meanwhile have only these cores."""
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, _CORES)


def _start(stack: ExitStack, cores: Sequence[int], **settings: Any) -> ServerProcess:
    defaults = {"hicache_storage_backend": "none", "hicache_storage_backend_extra_config": None}
    with _on(cores):
        return stack.enter_context(server("", **defaults | {"max_total_tokens": 3 * _PREFIX} | settings))


def _router(stack: ExitStack, prefill: ServerProcess, decode: ServerProcess) -> ServerProcess:
    flags = f"""--pd-disaggregation --prefill {prefill.url} --decode {decode.url} --host 127.0.0.1
        --port 30000 --prometheus-host 127.0.0.1 --log-level error"""
    command = [python_of("router"), "-m", "sglang_router.launch_router", *flags.split()]
    stack.callback(stack.enter_context(subprocess.Popen(command, stdout=sys.stderr)).kill)
    (router := ServerProcess()).url = "http://127.0.0.1:30000"
    while True:
        with suppress(OSError, ServerError):
            timed(router, fresh_tokens(100))
            return router
        time.sleep(0.5)


def _against_valkey(folder: str, prefill: ServerProcess, decode: ServerProcess) -> Row:
    title = "first token of a 4,096-token hit: through Valkey / from a peer"
    with ExitStack() as stack:
        try:
            with _on(_FIRST):
                options = stack.enter_context(Valkey(folder)).options
        except Missing as error:
            return Row(title, None, str(error))
        settings = {"hicache_storage_backend": "valkey", "hicache_storage_backend_extra_config": options}
        stored, tokens = _start(stack, _SECOND, **settings), fresh_tokens(_PREFIX)
        for target in (prefill, stored):
            timed(target, [*tokens, 5])
            settle(target)
        times: dict[ServerProcess, list[float]] = {stored: [], decode: []}
        for _ in range(4 * _ROUNDS):
            for target, spent in times.items():
                target.open("POST", "/flush_cache").close()
                spent.append(timed(target, tokens + fresh_tokens(_FRESH), served_by="storage").first_s)
                settle(target)
    return Row(title, *ratio(*times.values()), at_least=1.5)


def _longest_pause_s(target: ServerProcess) -> float:
    """Of a running stream, while long prompts arrive one after the other."""
    sampling = {"max_new_tokens": 4000, "temperature": 0, "ignore_eos": True}
    body = {"input_ids": fresh_tokens(32), "sampling_params": sampling, "stream": True}
    arrivals = threading.Thread(
        target=lambda: [timed(target, fresh_tokens(_PREFIX + 32)) for _ in range(_LONG_PROMPTS)]
    )
    times = []
    with target.open("POST", "/generate", body) as stream:
        for _ in (line for line in stream if line.startswith(b"data: {")):
            times.append(time.perf_counter())
            if len(times) == 8:
                arrivals.start()
            elif len(times) > 8 and not arrivals.is_alive():
                break
    arrivals.join()
    return max(later - earlier for earlier, later in pairwise(times[7:]))


def _rows() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        (key := Path(folder) / "key").write_text(os.urandom(32).hex())
        prefill = _start(stack, _FIRST, disaggregation_mode="prefill", peer_key_file=key)
        decode = _start(stack, _SECOND, disaggregation_mode="decode", peer_key_file=key, peers=_ENDPOINT)
        rows, router = [_against_valkey(folder, prefill, decode)], _router(stack, prefill, decode)
        with ExitStack() as inner:
            one, apart, alone = _start(inner, _FIRST), [], []
            for _ in range(_ROUNDS):
                apart.append(timed(router, fresh_tokens(_PREFIX + 32), served_by="storage").first_s)
                alone.append(timed(one, fresh_tokens(_PREFIX + 32)).first_s)
        rows.append(Row("first token: a decoder's / one server's, cold", *ratio(apart, alone), at_most=1.1))
        both = _start(stack, _CORES)
        pauses = [(_longest_pause_s(router), _longest_pause_s(both)) for _ in range(3)]
    title = "a stream's longest pause: on a decoder / on one server with both cores"
    return [*rows, Row(title, *ratio(*zip(*pauses, strict=True)), at_most=0.2)]


def run() -> list[Row]:
    python = python_of("stores") or sys.executable  # It has Valkey's client.
    fetch(SMOLLM2, weights=True, progress=print)
    os.environ["HF_HUB_OFFLINE"] = "1"
    if not python_of("router"):
        return [Row("prefill and decode", None, "sglang-router could not be installed")]
    return rows_in_own_network("prefill and decode", [str(python), "-P", __file__, "rows"])


if __name__ == "__main__":
    print_rows(_rows()) if sys.argv[1:] == ["rows"] else show(run())
