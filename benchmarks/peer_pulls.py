"""Pulls from a peer's memory, against a bare socket and LMCache's peer-to-peer mode, and what a miss costs.

Each pull moves 2,048 tokens of Llama 3 8B's shape, which is 268 MB, from one host pool to another over
loopback. Each side has a core of its own. The bare socket seals and opens the same bytes, a MiB at a time.
LMCache's pull is its lookup on a second server, which ends when the chunks have come. It goes by NIXL over
TCP, and is not sealed.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

sys.path.insert(0, str(Path(__file__).parent))

import psutil
from cache_servers import lmcache_server, print_rows, rows_in_own_network
from peers import python_of
from report import Row, show
from served import ratio

if TYPE_CHECKING:
    from kvtier.runtime import Cache

_LAYERS, _HEADS, _DIM, _TOKENS = 32, 8, 128, 2048
_BYTES, _PIECE_BYTES, _TAG_BYTES = _TOKENS * _LAYERS * _HEADS * _DIM * 4, 1 << 20, 16
_ROUNDS, _PEERS, _MISSES = 9, 16, 300
_PORT, _BARE_PORT = 7000, 6999  # in a network of its own
_CORES = sorted(os.sched_getaffinity(0))


def _tokens(name: int) -> list[int]:
    return [name, *random.Random(name).choices(range(100_000), k=_TOKENS)]


def _cache(key_file: str, is_tiny: bool = False, **settings: Any) -> Cache:
    from kvtier.runtime import Cache, CacheConfig, KVSpec

    spec = KVSpec.mha(1, 1, 1, "uint8") if is_tiny else KVSpec.mha(_LAYERS, _HEADS, _DIM, "bfloat16")
    settings |= {"device": "cpu", "max_total_tokens": _TOKENS + 64, "hicache_storage_backend": "none"}
    return Cache(spec, CacheConfig(peer_key_file=key_file, **settings), model_id="8b")


def _bare(connection: socket.socket, pool: memoryview, sends: bool) -> None:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    cipher, sealed = AESGCM(bytes(32)), memoryview(bytearray(_PIECE_BYTES + _TAG_BYTES))
    for at in range(0, _BYTES, _PIECE_BYTES):
        if sends:
            cipher.encrypt_into(at.to_bytes(12), pool[at : at + _PIECE_BYTES], None, sealed)
            connection.sendall(sealed)
        else:
            connection.recv_into(sealed, 0, socket.MSG_WAITALL)
            cipher.decrypt_into(at.to_bytes(12), sealed, None, pool[at : at + _PIECE_BYTES])


def _lender(key_file: str, pipe: Connection) -> None:
    """For each name that it is sent, it caches that prompt, and then serves the bare socket once."""
    os.sched_setaffinity(0, _CORES[:1])
    pool = memoryview(bytearray(b"k") * _BYTES)
    with (
        _cache(key_file, peer_endpoint=f"tcp://127.0.0.1:{_PORT}") as cache,
        socket.create_connection(("127.0.0.1", _BARE_PORT)) as connection,
    ):
        while name := pipe.recv():
            cache.flush()
            with cache.open(tokens := _tokens(name)) as lease:
                lease.admit(len(tokens))
                lease.wait()
                lease.commit(tokens)
            while cache.stats()["pending_jobs"]:
                time.sleep(0.01)
            pipe.send(None)
            connection.recv(1)
            _bare(connection, pool, sends=True)


def _idle_peers(key_file: str, pipe: Connection) -> None:
    os.sched_setaffinity(0, _CORES[:1])
    with ExitStack() as stack:
        for port in range(_PORT + 1, _PORT + 1 + _PEERS):
            stack.enter_context(_cache(key_file, True, peer_endpoint=f"tcp://127.0.0.1:{port}"))
        pipe.recv()


@contextmanager
def _process(target: Callable[[str, Connection], None], key_file: str) -> Iterator[Connection]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=target, args=(key_file, theirs), daemon=True
    )
    os.sched_setaffinity(0, _CORES)
    process.start()
    os.sched_setaffinity(0, _CORES[-1:])
    try:
        yield ours
    finally:
        ours.send(0)
        process.join()


def _wait_for_peers(cache: Cache, count: int) -> None:
    while cache.stats()["peers"]["reachable"] < count:
        time.sleep(0.05)


def _lmcache_client(ports: list[int]) -> None:
    """Runs in LMCache's environment. For each line, it stores on one server and pulls on the other."""
    from lmcache.cli.commands.bench.server_bench.client import ServerBenchClient
    from lmcache.cli.commands.bench.server_bench.config import BenchConfig

    shape, clients = f"(2,256,16,{_HEADS},{_DIM}):bfloat16:{_LAYERS}", []
    for port in ports:
        given = f"tcp://127.0.0.1:{port}", "", "cpu", "lmcache_driven", 1, False, _TOKENS, shape, 256, 16
        clients.append(ServerBenchClient(BenchConfig(*given, transfer_timeout_s=120), len))
        clients[-1].start()
    lender, reader = clients
    for number in map(int, sys.stdin):
        cold = lender.create_request(number, f"cold{number}", "cold", token_ids=_tokens(number))
        lender.lookup(cold)
        lender.fill_deterministic_kv(cold)
        lender.store(cold, 0, _TOKENS)
        lender.release_request(cold)
        warm = reader.create_request(number, f"warm{number}", "warm", token_ids=_tokens(number))
        found = reader.lookup(warm)
        reader.retrieve(warm, 0, _TOKENS)
        reader.release_request(warm)
        print("\ntook", json.dumps(None if found.is_full_miss else found.latency_ms / 1e3), flush=True)


@contextmanager
def _lmcache(python: Path) -> Iterator[Callable[[int], float | None]]:
    """Yield a function that makes one pull, and returns its seconds, or None if it missed."""
    ports, quiet = [5555, 5556], {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    os.environ |= {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"}
    with ExitStack() as stack:
        command = [python, "-P", "-m", "lmcache.cli.main", "coordinator", "--host=127.0.0.1", "--port=9300"]
        stack.callback(stack.enter_context(subprocess.Popen(command, **quiet)).terminate)
        for number, port in enumerate(ports):
            os.sched_setaffinity(0, [_CORES[-number]])
            flags = f"--http-port={8080 + number}", f"--p2p-advertise-url=127.0.0.1:{7600 + number}"
            stack.enter_context(
                lmcache_server(python, 3, port, "--coordinator-url=http://127.0.0.1:9300", *flags)
            )
        command = [python, "-P", __file__, "client", *map(str, ports)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        client = stack.enter_context(subprocess.Popen(command, text=True, **quiet | pipes))
        own = [each for each in psutil.Process().children() if each.cmdline()[:1] == [str(python)]]
        for process in own:
            stack.callback(process.resume)

        def pull(name: int) -> float | None:
            """Its processes are stopped between its turns, since they poll even when idle."""
            for process in own:
                process.resume()
            time.sleep(1)
            print(name, file=client.stdin, flush=True)
            line = next((each for each in client.stdout if each.startswith("took")), "took null")
            for process in own:
                process.suspend()
            return json.loads(line.removeprefix("took"))

        yield pull


def _pull_rows(key_file: str, lmcache_pull: Callable[[int], float | None]) -> list[Row]:
    pool, ours, bare, theirs = memoryview(bytearray(b"k") * _BYTES), [], [], []
    with (
        socket.create_server(("127.0.0.1", _BARE_PORT)) as listener,
        _process(_lender, key_file) as lender,
        listener.accept()[0] as connection,
        _cache(key_file, peers=[f"tcp://127.0.0.1:{_PORT}"]) as cache,
    ):
        _wait_for_peers(cache, 1)
        for name in range(1, _ROUNDS + 1):
            lender.send(name)
            lender.recv()
            cache.flush()
            tokens, began_s = _tokens(name), time.perf_counter()
            assert cache.prefetch(tokens).wait()["peer"] == _TOKENS
            ours.append(time.perf_counter() - began_s)
            began_s = time.perf_counter()
            connection.send(b".")
            _bare(connection, pool, sends=False)
            bare.append(time.perf_counter() - began_s)
            theirs.append(lmcache_pull(name))
    value, detail = ratio(bare[1:], ours[1:])
    detail += f", which is {_BYTES / median(ours[1:]) / 1e9:.2f} GB/s"
    rows = [Row("a pull of 268 MB: a bare socket with sealed bytes / kvtier", value, detail, at_least=0.8)]
    pairs = [pair for pair in zip(theirs[1:], ours[1:], strict=True) if pair[0]]
    measured = (
        ratio(*zip(*pairs, strict=True)) if pairs else (None, "LMCache's peers did not find each other")
    )
    return [*rows, Row("the same: LMCache's peer-to-peer mode / kvtier", *measured, at_least=2)]


def _miss_rows(key_file: str) -> list[Row]:
    peers = [f"tcp://127.0.0.1:{port}" for port in range(_PORT + 1, _PORT + 1 + _PEERS)]
    with (
        _process(_idle_peers, key_file),
        _cache(key_file, True, peers=peers) as listing,
        _cache(key_file, True) as alone,
    ):
        _wait_for_peers(listing, _PEERS)
        times: dict[Cache, list[float]] = {listing: [], alone: []}
        own: dict[Cache, list[float]] = {listing: [], alone: []}
        for name in range(_MISSES):
            for cache, spent in times.items():
                tokens = _tokens(name)
                time.sleep(0.005)
                began_s, used_s = time.perf_counter(), time.process_time()
                with cache.open(tokens) as lease:
                    lease.admit(len(tokens))
                    lease.wait()
                    spent.append(time.perf_counter() - began_s)
                    own[cache].append(time.process_time() - used_s)
    more_ms, own_ms = ((median(each[listing]) - median(each[alone])) * 1e3 for each in (times, own))
    title = "ms that 16 listed peers, all on one core, add to a miss"
    return [
        Row(title, more_ms, ratio(*times.values())[1], at_most=2),
        Row("ms of CPU time that they add on the asking side", own_ms),
    ]


def _rows() -> list[Row]:
    with tempfile.NamedTemporaryFile("w") as key, ExitStack() as stack:
        print(os.urandom(32).hex(), file=key, flush=True)
        miss, python = _miss_rows(key.name), python_of("stores")
        return [
            *_pull_rows(key.name, stack.enter_context(_lmcache(python)) if python else lambda _: None),
            *miss,
        ]


def run() -> list[Row]:
    return rows_in_own_network("pulls from a peer", [sys.executable, "-P", __file__, "rows"])


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["client", *ports]:
            _lmcache_client([*map(int, ports)])
        case ["rows"]:
            print_rows(_rows())
        case _:
            show(run())
