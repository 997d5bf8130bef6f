"""Starts a machine's cache server for a benchmark: `kvtier controller`, or LMCache's."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from own_network import isolated
from peers import NO_TELEMETRY
from report import Row

LMCACHE_PORT = 5555
_START_S = 300


@contextmanager
def kvtier_controller(size_gb: float, *flags: str) -> Iterator[str]:
    """Yield the endpoint of a controller without a store."""
    command = [sys.executable, "-P", "-m", "kvtier.actors.cli", "controller", f"--hicache-size={size_gb}GiB"]
    command += ["--hicache-storage-backend=none", "--port=0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


@contextmanager
def lmcache_server(python: Path, size_gb: float, port: int = LMCACHE_PORT, *flags: str) -> Iterator[int]:
    """Yield the port of LMCache's server. Its ports are fixed, so call this only in `rows_in_own_network`."""
    command = [str(python), "-P", "-m", "lmcache.cli.main", "server", "--host=127.0.0.1"]
    command += ["--http-host=127.0.0.1", f"--l1-size-gb={size_gb}", "--no-l1-use-lazy"]
    command += ["--eviction-policy=LRU", "--supported-transfer-mode=auto", "--disable-observability"]
    command += [f"--port={port}", *flags]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | NO_TELEMETRY) as process,
    ):
        try:
            deadline_s = time.monotonic() + _START_S
            while not _is_listening(port):
                if process.poll() is not None or time.monotonic() > deadline_s:
                    log.seek(0)
                    raise RuntimeError(f"LMCache's server did not start:\n{log.read()[-2000:]}")
                time.sleep(0.2)
            yield port
        finally:
            process.terminate()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def rows_in_own_network(what: str, command: list[str]) -> list[Row]:
    """Run a command that ends with `print_rows`, where nothing that it starts can reach another machine."""
    if not (whole := isolated(command)):
        return [Row(what, None, "this system allows no network namespace")]
    return [Row(**fields) for fields in json.loads(subprocess.check_output(whole).splitlines()[-1])]


def print_rows(rows: list[Row]) -> None:
    print(json.dumps(list(map(asdict, rows))))
