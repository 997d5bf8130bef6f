"""`kvtier controller` as a process, which a test can end, freeze and start again at the same endpoint."""

import contextlib
import shutil
import signal
import subprocess
import sys
import tempfile

import httpx

from support.cluster import eventually


class MachineController:
    """A context manager, which ends the process. Only `start` starts it. By default it has no store."""

    def __init__(self, *flags):
        self._folder = tempfile.mkdtemp(prefix="rig-")  # short, as Unix sockets go there
        self.endpoint, self.process = f"ipc://{self._folder}/controller", None
        self._flags = ["--hicache-size=16MiB", "--hicache-storage-backend=none", "--port=0", *flags]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self._folder)

    def start(self):
        command = [sys.executable, "-P", "-m", "kvtier.actors.cli", "controller", "--endpoint", self.endpoint]
        self.process = subprocess.Popen([*command, *self._flags], stdout=subprocess.PIPE, text=True)
        assert "is ready" in self.process.stdout.readline()
        self.url = self.process.stdout.readline().split()[-1]
        return self

    def stats(self):
        return httpx.get(f"{self.url}/cache/stats", timeout=30, trust_env=False).json()

    def assert_idle(self):
        def idle():
            stats = self.stats()
            return not (stats["host"]["held"] or stats["open_leases"] or stats["pending_jobs"]) and stats

        return eventually(idle, 30)

    def kill(self):
        if self.process:
            with self.process:
                self.process.kill()

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)
