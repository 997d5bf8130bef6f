"""Follows a page of docs/walkthroughs/ as its reader would. A fenced block's first line says what to do.

sh             run the commands
console        run each command after a `$ `, and compare its output, in which `...` matches any text
sh server      stop the last server, and start this one in the background
sh controller  start this command in the background, and leave it running to the end
LANGUAGE FILE  append the block to that file
"""

import contextlib
import doctest
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx

from support.sources import ROOT

FOLDER = ROOT / "docs" / "walkthroughs"


def press_ctrl_c(process):
    """Interrupt a process's whole group, as a terminal does, and return its exit status."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGINT)
    return process.wait(90)


class Reader:
    """A user in the empty `folder`, with this interpreter's venv active and an empty default store.

    The page's `port` is replaced by a free one.
    """

    def __init__(self, folder, port=None):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.folder, self._documented_port = folder, port
        self.env = os.environ | {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "XDG_CACHE_HOME": str(folder / ".cache"),
            "KVTIER_PORT": str(self.port),
            "no_proxy": "127.0.0.1",
        }

    def follow(self, page):
        text = page.read_text()
        if self._documented_port:
            text = re.sub(rf"\b{self._documented_port}\b", str(self.port), text)
        blocks = re.findall(r"^```(.*?)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
        assert any(kind == "console" for kind, _ in blocks), "the page checks no output"
        with contextlib.ExitStack() as controller, contextlib.ExitStack() as server:
            for kind, body in blocks:
                match kind.split():
                    case ["sh"]:
                        self.run(body)
                    case ["console"]:
                        for command, expected in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", body, re.M):
                            self.check(command, expected)
                    case ["sh", "server"]:
                        server.close()
                        server.enter_context(self.serve(body.strip()))
                    case ["sh", "controller"]:
                        process = controller.enter_context(self._start(body.strip(), stdout=subprocess.PIPE))
                        assert b"is ready" in process.stdout.readline()
                    case [_, name]:
                        assert f"`{name}`" in text, f"the page does not tell its reader to save {name}"
                        with (self.folder / name).open("a") as file:
                            file.write(body)
                    case _:
                        raise AssertionError(f"a block of the kind {kind!r} would not be tested")

    def run(self, commands):
        shell = ["bash", "-e", "-o", "pipefail", "-c", commands]
        done = subprocess.run(shell, cwd=self.folder, env=self.env, capture_output=True, text=True)
        assert done.returncode == 0, f"{commands}\n{done.stdout}{done.stderr}"
        return done.stdout

    def check(self, command, expected):
        output = self.run(command)
        is_as_shown = doctest.OutputChecker().check_output(expected, output, doctest.ELLIPSIS)
        assert is_as_shown, f"`{command}` printed\n{output}but the page shows\n{expected}"

    @contextlib.contextmanager
    def serve(self, command):
        """Start a server and wait until it is healthy."""
        with self._start(command) as process:
            while not self._is_healthy():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    raise AssertionError(f"`{command}` ended with status {process.wait(0.2)}")
            yield

    @contextlib.contextmanager
    def _start(self, command, **options):
        """Run a command in the background. At the end, press Ctrl-C."""
        shell = ["bash", "-c", f"exec {command}"]
        with subprocess.Popen(
            shell, cwd=self.folder, env=self.env, start_new_session=True, **options
        ) as process:
            try:
                yield process
                assert press_ctrl_c(process) == 0
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def _is_healthy(self):
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{self.port}/health", trust_env=False).is_success
