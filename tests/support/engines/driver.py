"""An engine's own HTTP server on a CPU, started by the launch line in its page of the docs.

`site/` is on the path of the engine's processes. It puts plain torch in place of compiled kernels.
"""

import contextlib
import json
import os
import re
import runpy
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from support.cluster import TESTS, assert_same_output
from support.models import reference

ROOT, SITE = TESTS.parent, Path(__file__).parent / "site"
DOCUMENTED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START_S, STOP_S = 280, 60
_PEERS = runpy.run_path(str(ROOT / "benchmarks" / "peers.py"))
_ENV = _PEERS["NO_TELEMETRY"] | {
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",  # empty, so that vLLM keeps Triton without a driver
    "TRITON_INTERPRET": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",
}


class EngineError(Exception):
    """The engine did not start. The message is its log."""


def _before(variable, *folders):
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))


class Engine:
    """A context manager. Engines on one `folder` share the store `folder/store`, as a `Cluster` does."""

    name: str
    """Of its environment in benchmarks/peers.py, and of its page in docs/."""
    example: str
    """The file in examples/ that the launch line reads."""

    def __init__(self, model, folder, *flags, env=None, **settings):
        """`flags` follow the launch line and the rig's own. `settings` go to `configure`."""
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.model, self.folder = Path(model).absolute(), Path(folder).absolute()
        self.store, self._log = self.folder / "store", self.folder / f"{self.name}-{self.port}.log"
        self._flags, self._env, self._settings = flags, env or {}, settings
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{self.port}", timeout=240, trust_env=False)

    def launch_line(self):
        page = (ROOT / "docs" / f"{self.name}.md").read_text()
        line = re.search(r"```bash\n(.*?)\n```", page, re.DOTALL)[1]
        assert DOCUMENTED_MODEL in line and f"examples/{self.example}" in line, line
        return line.replace(DOCUMENTED_MODEL, shlex.quote(str(self.model)))

    def configure(self, example, **settings):
        """The example's JSON, with this engine's store and `settings`."""
        raise NotImplementedError

    def flags(self):
        """What a CPU and a tiny model need."""
        raise NotImplementedError

    def environment(self):
        raise NotImplementedError

    def generate(self, ids, new=6):
        """The greedy reply, shaped as that of kvtier's `/generate`."""
        raise NotImplementedError

    def __enter__(self):
        python = _PEERS["python_of"](self.name)
        assert python, f"{self.name} could not be installed"
        self.venv = python.parents[1]
        self.temp = Path(tempfile.mkdtemp(prefix="rig-"))  # short, as Unix sockets go there
        self.folder.mkdir(parents=True, exist_ok=True)
        example = self.configure(json.loads((ROOT / "examples" / self.example).read_text()), **self._settings)
        (self.temp / "examples").mkdir()
        (self.temp / "examples" / self.example).write_text(json.dumps(example))
        env = {
            "PATH": _before("PATH", python.parent),
            "PYTHONPATH": _before("PYTHONPATH", SITE, TESTS),
            "TMPDIR": str(self.temp),
            "XDG_CACHE_HOME": str(self.venv / "cache"),
        }
        flags = ["--host", "127.0.0.1", "--port", self.port, *self.flags(), *self._flags]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                ["bash", "-c", f"exec {self.launch_line()} {shlex.join(map(str, flags))}"],
                cwd=self.temp,
                env=os.environ | _ENV | env | self.environment() | self._env,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            deadline = time.monotonic() + START_S
            while time.monotonic() < deadline and self.process.poll() is None:
                with contextlib.suppress(httpx.TransportError):
                    if self.http.get("/health").is_success:
                        return self
                time.sleep(0.2)
            raise EngineError(self.log)
        except BaseException:
            self.__exit__(None)
            raise

    def __exit__(self, kind, *_):
        self.stop()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        shutil.rmtree(self.temp, ignore_errors=True)
        self.http.close()
        if kind:
            print(self.log)

    def stop(self):
        """SIGTERM to the first process alone, as a container's stop sends it."""
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(STOP_S)

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def call(self, route, body=None, method=None):
        """The JSON or text of a reply that must be a success."""
        reply = self.http.request(method or ("GET" if body is None else "POST"), route, json=body)
        assert reply.is_success, f"{route}: {reply.status_code} {reply.text}"
        return reply.json() if "json" in reply.headers.get("content-type", "") else reply.text

    def metric(self, name, **labels):
        """The sum of the samples in `/metrics` with this name and these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics", follow_redirects=True).text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def check(self, ids, new=6, model=None, **options):
        """Generates, and compares with transformers on `model`. Returns the cached tokens."""
        reply = self.generate(ids, new, **options)
        tokens, logprobs = reference(model or self.model, ids, new)
        meta = {"output_token_logprobs": list(zip(logprobs, tokens, strict=True))}
        assert_same_output(reply, {"output_ids": tokens, "meta_info": meta})
        return reply["meta_info"]["cached_tokens"]

    def settle(self, quiet_s=2):
        """Waits until the store has been left alone for `quiet_s`."""
        before = None
        while before != (before := self._last_write()):
            time.sleep(quiet_s)

    def _last_write(self):
        latest = 0
        for path in self.store.rglob("*"):
            with contextlib.suppress(FileNotFoundError):
                latest = max(latest, path.stat().st_mtime_ns)
        return latest
