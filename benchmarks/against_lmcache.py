"""`kvtier controller` against LMCache's server, and eight of its clients at once against one.

Both sides move 2,048 tokens of Llama 3 8B's shape, which is 268 MB, between the server's memory and random
blocks of 16 tokens in the same layout. They take turns, and each retrieve is checked. LMCache is driven by
its own benchmark's client, in `lmcache_driven` mode, which is its faster one. It is tuned for GPUs, and
these are its CPU paths.
"""

from __future__ import annotations

import json
import multiprocessing
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import TYPE_CHECKING

sys.path.insert(0, str(Path(__file__).parent))

from cache_servers import kvtier_controller, lmcache_server, print_rows, rows_in_own_network
from peers import python_of
from report import Row, show
from served import ratio

if TYPE_CHECKING:
    from kvtier.runtime.api.lease import Lease

_LAYERS, _HEADS, _DIM, _BLOCK, _TOKENS = 32, 8, 128, 16, 2048
_PAGES, _BYTES = _TOKENS // _BLOCK, _TOKENS * _LAYERS * _HEADS * _DIM * 4
_BLOCKS, _SIZE_GB = 512, 3
_ROUNDS, _CLIENTS, _REQUESTS = 9, 8, 16
_TARGETS = {"store": 12, "retrieve": 6, "lookup": 4}
_POLL_S = 0.05  # LMCache's client sleeps for so long if a lookup has no answer at once. Those are left out.

Times = dict[str, float]


def _pause() -> None:
    """Let torch's threads stop spinning, after they have filled or cleared the blocks."""
    time.sleep(0.05)


def _tokens(name: int) -> list[int]:
    return [name, *random.Random(name).choices(range(100_000), k=_TOKENS)]


class _Engine:
    """A client of the controller, with tensors that are laid out as vLLM's and LMCache's are."""

    def __init__(self, endpoint: str, blocks: int) -> None:
        import torch

        from kvtier.actors import connect
        from kvtier.runtime import KVSpec

        shape = 2, blocks, _BLOCK, _HEADS, _DIM
        self.layers = [torch.zeros(shape, dtype=torch.bfloat16) for _ in range(_LAYERS)]
        views = [tuple(part.transpose(1, 2) for part in layer) for layer in self.layers]
        spec = KVSpec.mha(_LAYERS, _HEADS, _DIM, "bfloat16")
        self.cache, self._blocks = connect(endpoint, spec, model_id="8b", tensors=views), blocks

    def pages(self) -> list[int]:
        return random.sample(range(self._blocks), _PAGES)

    def look_up(self, tokens: list[int]) -> Lease:
        """As LMCache's lookup does, this also holds the pages that it finds."""
        with self.cache.batch():
            lease = self.cache.open(tokens)
            lease.admit()
        lease.wait()
        return lease

    def round(self, name: int) -> Times:
        import torch

        tokens, sources, targets = _tokens(name), self.pages(), self.pages()
        kv = torch.randn(2, _PAGES, _BLOCK, _HEADS, _DIM, dtype=torch.bfloat16)
        times: Times = {}
        with self.look_up(tokens) as lease:
            for index, layer in enumerate(self.layers):
                layer[:, sources] = kv + index
            _pause()
            with _timed(times, "store"):
                assert lease.save_from(sources).wait() == _TOKENS
        _pause()
        with _timed(times, "lookup"):
            lease = self.look_up(tokens)
        with lease:
            for layer in self.layers:
                layer[:, targets] = 0
            _pause()
            with _timed(times, "retrieve"):
                assert lease.load_into(targets).wait() == _TOKENS
        assert all(torch.equal(layer[:, targets], kv + index) for index, layer in enumerate(self.layers))
        return times


@contextmanager
def _timed(times: Times, name: str) -> Iterator[None]:
    began_s = time.perf_counter()
    yield
    times[name] = time.perf_counter() - began_s


def _lmcache_client(port: int) -> None:
    """Runs in LMCache's environment. It makes a round for each line that it reads."""
    from lmcache.cli.commands.bench.server_bench.client import ServerBenchClient
    from lmcache.cli.commands.bench.server_bench.config import BenchConfig

    shape = f"(2,{_BLOCKS},{_BLOCK},{_HEADS},{_DIM}):bfloat16:{_LAYERS}"
    given = f"tcp://127.0.0.1:{port}", "", "cpu", "lmcache_driven", 1, False, _TOKENS, shape, _BLOCKS, _BLOCK
    client = ServerBenchClient(BenchConfig(*given, block_allocation="random", transfer_timeout_s=120), len)
    client.start()
    for name in map(int, sys.stdin):
        cold = client.create_request(name, f"cold{name}", "cold", token_ids=_tokens(name))
        assert client.lookup(cold).is_full_miss
        client.fill_deterministic_kv(cold)
        stored = client.compute_checksums(cold, 0, _TOKENS, operation="store")
        _pause()
        results = {"store": client.store(cold, 0, _TOKENS)}
        client.release_request(cold)
        warm = client.create_request(name, f"warm{name}", "warm", token_ids=_tokens(name))
        _pause()
        results["lookup"] = client.lookup(warm)
        client.zero_destination(warm, 0, _TOKENS)
        _pause()
        results["retrieve"] = client.retrieve(warm, 0, _TOKENS)
        assert stored == client.compute_checksums(warm, 0, _TOKENS, operation="retrieve")
        client.release_request(warm)
        print("\ntimes", json.dumps({what: it.latency_ms / 1e3 for what, it in results.items()}), flush=True)
    client.close()


def _memcpy_s() -> float:
    """Return the best time in which all cores copy as many bytes, in one piece and the same layout."""
    import torch

    from kvtier.runtime import KVSpec
    from kvtier.runtime.copy.copier import Copier
    from kvtier.runtime.pools.host import usable_cores
    from kvtier.runtime.pools.pool import Pool

    spec, times = KVSpec.mha(_LAYERS, _HEADS, _DIM, "bfloat16"), dict[str, float]()
    pools = (Pool.allocate(spec, _BLOCK, _PAGES, torch.device("cpu")) for _ in range(2))
    copier = Copier(*pools, threads=min(8, usable_cores()))
    for attempt in range(_ROUNDS):
        with _timed(times, str(attempt)):
            copier.to_host(range(_PAGES), range(_PAGES))
    copier.close()
    return min(times.values())


@contextmanager
def _echo() -> Iterator[Callable[[Times], None]]:
    """Yield a function that times a prompt's bytes to a Python process and back, after a lookup's pause."""
    import zmq

    command = [sys.executable, "-P", str(Path(__file__).with_name("controller.py"))]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([*command, f"ipc://{folder}/echo"]) as process,
        zmq.Context() as context,
        context.socket(zmq.DEALER) as socket,
    ):

        def echo(times: Times) -> None:
            _pause()
            with _timed(times, "echo"):
                socket.send(bytes(4 * _TOKENS))
                socket.recv()

        try:
            socket.connect(f"ipc://{folder}/echo")
            yield echo
        finally:
            process.terminate()


def _against_lmcache(python: Path) -> list[Row]:
    with (
        kvtier_controller(_SIZE_GB, f"--page-size={_BLOCK}") as endpoint,
        lmcache_server(python, _SIZE_GB) as port,
        _echo() as echo,
        subprocess.Popen(
            [python, "-P", __file__, "client", str(port)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        ) as client,
    ):
        assert client.stdin and client.stdout
        engine, rounds = _Engine(endpoint, _BLOCKS), []
        for name in range(_ROUNDS):
            print(name, file=client.stdin, flush=True)
            line = next(line for line in client.stdout if line.startswith("times"))
            rounds.append((json.loads(line.removeprefix("times")), engine.round(name)))
            echo(rounds[-1][1])
        engine.cache.close()
    rows = []
    for what, target in _TARGETS.items():
        pairs = [(theirs[what], ours[what]) for theirs, ours in rounds[1:]]
        pairs = [pair for pair in pairs if what != "lookup" or pair[0] < _POLL_S] or pairs
        title = f"{what} of 2,048 tokens: LMCache's server / kvtier controller"
        rows.append(Row(title, *ratio(*zip(*pairs, strict=True)), at_least=target))
    lookups, echoes = ([ours[what] for _, ours in rounds[1:]] for what in ("lookup", "echo"))
    rows.append(Row("kvtier's lookup / a bare ZeroMQ echo", *ratio(lookups, echoes)))
    plain = [_memcpy_s()]
    for what in "store", "retrieve":
        best = [min(ours[what] for _, ours in rounds)]
        rows.append(Row(f"kvtier's best {what} / a plain copy", *ratio(best, plain)))
    return rows


def _store_and_retrieve(endpoint: str, number: int, barrier: Barrier) -> None:
    """One of the clients. In every other turn, the first makes all the requests alone."""
    engine = _Engine(endpoint, _PAGES)
    for turn in range(2 * _ROUNDS):
        count = _REQUESTS // _CLIENTS if turn % 2 else _REQUESTS * (number == 0)
        prompts = [_tokens((turn * _CLIENTS + number) * _REQUESTS + at) for at in range(count)]
        barrier.wait()
        for tokens in prompts:
            with engine.look_up(tokens) as lease:
                assert lease.save_from(engine.pages()).wait() == _TOKENS
                with engine.look_up(tokens) as again:
                    assert again.load_into(engine.pages()).wait() == _TOKENS
        barrier.wait()
    engine.cache.close()


def _many_clients() -> Row:
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["kvtier.actors.controller.client"])
    barrier, times = processes.Barrier(_CLIENTS + 1, timeout=300), dict[str, float]()
    with kvtier_controller(_SIZE_GB, f"--page-size={_BLOCK}") as endpoint:
        clients = [
            processes.Process(target=_store_and_retrieve, args=(endpoint, number, barrier), daemon=True)
            for number in range(_CLIENTS)
        ]
        for client in clients:
            client.start()
        for turn in range(2 * _ROUNDS):
            barrier.wait()
            with _timed(times, str(turn)):
                barrier.wait()
        for client in clients:
            client.join()
    seconds = list(times.values())[2:]
    value, detail = ratio(seconds[::2], seconds[1::2])
    detail += f" for {2 * _REQUESTS * _BYTES / 1e9:.0f} GB"
    return Row(f"bytes a second: {_CLIENTS} clients at once / one", value, detail, at_least=0.9)


def run() -> list[Row]:
    title = "against LMCache's server"
    if not (python := python_of("stores")):
        return [Row(title, None, "LMCache could not be installed"), _many_clients()]
    return [
        *rows_in_own_network(title, [sys.executable, "-P", __file__, "both", str(python)]),
        _many_clients(),
    ]


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["client", port]:
            _lmcache_client(int(port))
        case ["both", python]:
            print_rows(_against_lmcache(Path(python)))
        case _:
            show(run())
