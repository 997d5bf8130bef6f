"""`kvtier serve` as a subprocess, for the demo, the benchmarks and the tests."""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from http.client import HTTPResponse
from typing import Any, Self

_READY = re.compile(r"^kvtier is ready at (\S+)", re.MULTILINE)
_START_DEADLINE_S = 1800.0
_STOP_DEADLINE_S = 80.0
_REQUEST_DEADLINE_S = 600.0


class ServerError(Exception):
    """The server did not start, or refused a request."""


def _as_text(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value)


class ServerProcess:
    """A server on a free port. `settings` are fields of `Settings`; the caller's own are not inherited.

    with ServerProcess(model_path="...", page_size=16) as server:
        server.call("POST", "/generate", {"text": "Hello"})
    """

    command: Sequence[str] = (sys.executable, "-P", "-m", "kvtier.actors.cli", "serve")
    process: subprocess.Popen[bytes]
    """The supervisor's process, once the server has been started."""

    def __init__(self, *, env: Mapping[str, str] | None = None, **settings: Any) -> None:
        self.settings = {"port": 0} | settings
        self.env = dict(env or {})
        self.url = ""
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (the log outlives the process)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def log(self) -> str:
        """All that the server has printed since it was last started."""
        fd = self._output.fileno()
        return os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="replace")

    def spawn(self) -> None:
        """Start the server, and do not wait for it."""
        flags = [
            f"--{name.replace('_', '-')}={_as_text(each)}"
            for name, value in self.settings.items()
            for each in (value if isinstance(value, list) else [value])
            if each is not None
        ]
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("KVTIER_", "SGLANG_HICACHE_"))}
        self._output.truncate(0)
        self.process = subprocess.Popen(
            [*self.command, *flags],
            env=inherited | self.env,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
        )

    def start(self, progress: Callable[[str], None] = lambda line: None) -> Self:
        self.spawn()
        return self.wait_ready(progress)

    def wait_ready(self, progress: Callable[[str], None] = lambda line: None) -> Self:
        """Wait until the server is ready. `progress` is given each line that it prints meanwhile."""
        deadline, shown = time.monotonic() + _START_DEADLINE_S, 0
        try:
            while not (ready := _READY.search(log := self.log)):
                if self.process.poll() is not None or time.monotonic() > deadline:
                    raise ServerError(f"the server did not start:\n{self.log.strip()}")
                for line in log.split("\n")[shown:-1]:
                    progress(line)
                    shown += 1
                time.sleep(0.02)
        except BaseException:
            self.stop()
            raise
        self.url = ready[1]
        return self

    def stop(self) -> int:
        """Let the server store its queued writes and end, and return its exit status."""
        self.process.send_signal(signal.SIGTERM)
        try:
            return self.process.wait(_STOP_DEADLINE_S)
        finally:
            self.process.kill()

    def open(self, method: str, path: str, body: object = None) -> HTTPResponse:
        """Send a request, and return a reply that can be read as it streams. An error status raises."""
        headers = {"Content-Type": "application/json"}
        if key := self.settings.get("admin_api_key") or self.settings.get("api_key"):
            headers["Authorization"] = f"Bearer {key}"
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        no_proxy = urllib.request.OpenerDirector()
        no_proxy.add_handler(urllib.request.HTTPHandler())
        reply: HTTPResponse = no_proxy.open(request, timeout=_REQUEST_DEADLINE_S)
        if reply.status >= 400:
            with reply:
                raise ServerError(f"{method} {path}: {reply.status} {reply.read().decode(errors='replace')}")
        return reply

    def call(self, method: str, path: str, body: object = None) -> Any:
        """Send a request, and return the reply's JSON."""
        with self.open(method, path, body) as reply:
            return json.loads(reply.read() or "null")
