"""Real servers for the stores, on loopback, with made-up keys and no telemetry."""

import ctypes.util
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

PROGRAMS = Path(__file__).parents[2] / "build" / "servers" / "bin"


class Missing(Exception):
    """A server or a client is not installed."""


def program(*names):
    for name in names:
        if found := shutil.which(name, path=f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"):
            return found
    raise Missing(f"{names[0]} is not installed; `make test-backends` installs it")


def client(name):
    if not (spec := find_spec(name)):
        raise Missing(f"the {name} client is not installed; `make test-backends` installs it")
    return spec


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


class Process:
    """A server that is ready once it listens on `port`."""

    def __init__(self, folder, port, command, env=None):
        self.folder, self.port, self._command, self._env = Path(folder), port, command, env or {}

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        with open(self.folder / "server.log", "ab") as log:
            self._process = subprocess.Popen(
                list(map(str, self._command)),
                cwd=self.folder,
                env=os.environ | self._env,
                stdout=log,
                stderr=log,
            )
        deadline = time.monotonic() + 90
        while not self.is_ready():
            assert self._process.poll() is None and time.monotonic() < deadline, self.log()
            time.sleep(0.05)

    def is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def log(self):
        return (self.folder / "server.log").read_text(errors="replace")[-3000:]

    def kill(self):
        self._process.kill()
        self._process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)


class Valkey(Process):
    def __init__(self, folder, *arguments, tls=False, address=None):
        """`address` is for a host of `support.network`. It then listens there as well as on loopback."""
        client("valkey")
        (port,) = free_ports(1)
        ports = ["--port", 0, "--tls-port", port] if tls else ["--port", port]
        command = [program("valkey-server", "redis-server"), "--bind", "127.0.0.1", *ports, "--save", ""]
        if address:
            command += ["--bind", "127.0.0.1", address, "--protected-mode", "no"]
        super().__init__(folder, port, [*command, *arguments])
        self.options = {"url": f"valkey://{address or '127.0.0.1'}:{port}"}


class SeaweedFS(Process):
    def __init__(self, folder):
        client("obstore")
        ports = iter(free_ports(8))
        listeners = {name: (next(ports), next(ports)) for name in ("master", "volume", "filer", "s3")}
        port = listeners["s3"][0]
        command = [program("weed"), "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
        command += ["-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=1024"]
        command += ["-volume.max=16", "-volume.preStopSeconds=0", "-s3.port.iceberg=0", "-s3.config=s3.json"]
        for name, (http, grpc) in listeners.items():
            command += [f"-{name}.port={http}", f"-{name}.port.grpc={grpc}"]
        credentials = [{"accessKey": "test-access-key", "secretKey": "test-secret-key"}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        (Path(folder) / "s3.json").write_text(json.dumps({"identities": [identity]}))
        super().__init__(folder, port, command, {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"})
        self.options = {
            "bucket": "kvcache",
            "endpoint": f"http://127.0.0.1:{port}",
            "access_key_id": "test-access-key",
            "secret_access_key": "test-secret-key",
        }

    def is_ready(self):
        """Once puts succeed. The first ones make the bucket and its volume."""
        from obstore.exceptions import BaseError
        from obstore.store import S3Store

        if not super().is_ready():
            return False
        settings = {
            "client_options": {"allow_http": True, "timeout": "5s"},
            "retry_config": {"max_retries": 0},
        }
        try:
            for key in ("bucket", "volume"):
                S3Store(**self.options, **settings).put(key, bytes(1 << 20))
        except (BaseError, OSError):
            return False
        return True


class MooncakeMaster(Process):
    def __init__(self, folder, *arguments):
        master = Path(client("mooncake").submodule_search_locations[0]) / "mooncake_master"
        if not ctypes.util.find_library("ibverbs"):
            raise Missing("Mooncake needs the system's libibverbs")
        master.chmod(0o755)  # Its wheel leaves that to its own launcher.
        port, metrics_port = free_ports(2)
        command = [master, "--rpc_address=127.0.0.1", f"--rpc_port={port}", "--metrics_host=127.0.0.1"]
        super().__init__(folder, port, [*command, f"--metrics_port={metrics_port}", *arguments])
        self.options = {
            "master_server_address": f"127.0.0.1:{port}",
            "master_metrics_port": metrics_port,
            "local_hostname": "127.0.0.1",
        }


class MooncakeLender(Process):
    """A client that only lends a segment."""

    SCRIPT = """
import signal, socket
from kvtier.backends import Context
from kvtier.backends.registry import open_backend
store = open_backend("mooncake", {options!r}, Context())
ready = socket.create_server(("127.0.0.1", {port}))
signal.pause()
"""

    def __init__(self, folder, master):
        (port,) = free_ports(1)
        script = self.SCRIPT.format(options=master.options | {"global_segment_size": "64MiB"}, port=port)
        super().__init__(folder, port, [sys.executable, "-P", "-c", script])


class DelayingProxy(Process):
    """`server` at a distance. It is a process, as some clients wait for an answer while they hold the GIL."""

    def __init__(self, folder, server, delay_s):
        (port,) = free_ports(1)
        Path(folder).mkdir()
        script = Path(__file__).with_name("delaying_proxy.py")
        super().__init__(folder, port, [sys.executable, "-P", script, port, server.port, delay_s])
        self.options = {
            name: value.replace(f":{server.port}", f":{port}") if isinstance(value, str) else value
            for name, value in server.options.items()
        }

    def count(self, start):
        """How many of the clients' pieces began with this text."""
        return (self.folder / "server.log").read_text().count(f"b'{start}")
