"""The real cluster, on a tiny model."""

import contextlib
import os
import random
import time
from pathlib import Path

import httpx
import psutil

from kvtier.actors.supervisor.server_process import ServerProcess
from support.models import tiny_model

TESTS = Path(__file__).parents[1]


def prompt(length, seed=0):
    """Token ids for the tiny model. Prompts of one seed are prefixes of each other."""
    generator = random.Random(seed)
    return [generator.randrange(3, 256) for _ in range(length)]


def eventually(check, timeout_s=60):
    """Calls `check` until it returns something true, and returns that."""
    deadline = time.monotonic() + timeout_s
    while not (value := check()):
        assert time.monotonic() < deadline, f"not true within {timeout_s} s: {check}"
        time.sleep(0.02)
    return value


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Cluster(ServerProcess):
    """`with Cluster(tmp_path, tp_size=2) as cluster:`. Keywords are settings, and None unsets one.

    The model is `folder/model` and the store `folder/store`, so clusters on one folder share both.
    `store` adds options of the file store. Actors can import `support.*`.
    """

    def __init__(self, folder, *, store=None, env=None, **settings):
        self.folder = Path(folder)
        self.store = self.folder / "store"
        self.model = Path(settings.get("model_path") or self.folder / "model")
        if "model_path" not in settings and not self.model.exists():
            tiny_model(self.model)
        defaults = {
            "model_path": self.model,
            "tokenizer": "support.fake_tokenizer:FakeTokenizer",
            "device": "cpu",
            "page_size": 16,
            "max_total_tokens": 1024,
            "hicache_ratio": 2,
            "hicache_storage_prefetch_policy": "wait_complete",
        }
        if settings.get("hicache_storage_backend", "file") == "file":
            options = {"path": self.store, "capacity": "64MiB", "prefetch_threshold": 0}
            defaults["hicache_storage_backend_extra_config"] = options | (store or {})
        paths = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
        # One thread each: a tiny model gains nothing from more, and they would spin against other tests.
        env = {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"} | (env or {})
        super().__init__(env=env, **defaults | settings)
        self._http = httpx.Client(
            timeout=60, trust_env=False, verify=False, limits=httpx.Limits(max_keepalive_connections=0)
        )

    @property
    def headers(self):
        """Those of every `request`."""
        return self._http.headers

    def __exit__(self, kind, *_):
        self.stop()
        if kind:
            print(self.log)

    def request(self, method, path, body=None, **options):
        """An httpx response, whatever its status."""
        return self._http.request(method, self.url + path, json=body, **options)

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def post(self, path, body=None, **options):
        return self.request("POST", path, body, **options)

    def generate(self, prompt, max_new_tokens=4, sampling_params=None, **fields):
        """The greedy reply, with log-probs, to text or token ids. `fields` join the body.

        Only with `return_logprob=False` does it take the decode fast path, as ordinary traffic does.
        """
        sampling = {"max_new_tokens": max_new_tokens, "temperature": 0} | (sampling_params or {})
        body = {"text" if isinstance(prompt, str) else "input_ids": prompt, "sampling_params": sampling}
        return self.call("POST", "/generate", body | {"return_logprob": True} | fields)

    def stats(self):
        return self.call("GET", "/cache/stats")

    def drain(self):
        self.open("POST", "/cache/drain").close()

    def flush(self):
        self.open("POST", "/flush_cache").close()

    def pids(self, role):
        """In order of rank."""
        processes = sorted(self.get("/server_info").json()["processes"], key=lambda each: each["rank"])
        return [each["pid"] for each in processes if each["role"] == role]

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def traces(self):
        """Its processes and its run folder."""
        processes = self.descendants()
        return processes, next(
            Path(word) for word in processes[0].cmdline() if Path(word).name.startswith("kvtier-")
        )

    def fail_to_start(self):
        """The last line of a start that fails."""
        self.spawn()
        try:
            assert self.process.wait(120) == 1, self.log
        finally:
            self.stop()
        return self.log.splitlines()[-1]

    def wait_replaced(self, role, pid):
        """Waits until the cluster serves again, without the process `pid`."""

        def replaced():
            assert self.process.poll() is None, self.log
            with contextlib.suppress(httpx.TransportError):
                processes = self.get("/server_info").json().get("processes", [])
                pids = [each["pid"] for each in processes if each["role"] == role]
                return pids and pid not in pids and self.get("/health").status_code == 200

        eventually(replaced, 120)

    def restart(self, **settings):
        """Stops in good order, and starts again on the same store, perhaps with other settings."""
        assert self.stop() == 0, self.log
        self.settings |= settings
        return self.start()

    def assert_idle(self, timeout_s=30):
        """Soon nothing is held, no lease is open and no job is pending. Returns the stats."""
        deadline = time.monotonic() + timeout_s
        while True:
            stats = self.stats()
            pools = [stats[tier] for tier in ("device", "host") if stats.get(tier)]
            if not (stats["open_leases"] or stats["pending_jobs"] or any(pool["held"] for pool in pools)):
                assert all(pool["free"] + pool["cached"] == pool["capacity"] for pool in pools), stats
                return stats
            assert time.monotonic() < deadline, f"not idle: {stats}"
            time.sleep(0.02)


def tiers(reply):
    """The prompt tokens that came from the device, the host and storage."""
    details = reply["meta_info"]["cached_tokens_details"]
    return details["device"], details["host"], details["storage"]


def assert_same_output(reply, expected, tolerance=1e-3):
    """Two replies of `Cluster.generate` have equal tokens and log-probs."""
    assert reply["output_ids"] == expected["output_ids"]
    ours, theirs = (each["meta_info"]["output_token_logprobs"] for each in (reply, expected))
    assert all(abs(a[0] - b[0]) <= tolerance for a, b in zip(ours, theirs, strict=True)), (ours, theirs)
