"""`kvtier controller` as a process, which a test can end, freeze and start again at the same endpoint."""

import contextlib
import shutil
import signal
import subprocess
import sys
import tempfile


class MachineController:
    """A context manager, which ends the process. Only `start` starts it. By default it has no store."""

    def __init__(self, *flags):
        self._folder = tempfile.mkdtemp(prefix="rig-")  # short, as Unix sockets go there
        self.endpoint, self.process = f"ipc://{self._folder}/controller", None
        self._flags = ["--hicache-size=16MiB", "--hicache-storage-backend=none", *flags]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self._folder)

    def start(self):
        command = [sys.executable, "-P", "-m", "kvtier.actors.cli", "controller", "--endpoint", self.endpoint]
        self.process = subprocess.Popen([*command, *self._flags], stdout=subprocess.PIPE, text=True)
        assert "is ready" in self.process.stdout.readline()
        return self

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
