"""Installs the stores' servers and clients, and runs a command with them.

    python tests/support/store_clients.py ARGUMENTS...    runs the clients' Python with these arguments

Mooncake's clients listen on every interface, so the command gets a network of its own, with only
loopback, wherever the system allows that.
"""

import ctypes.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / "benchmarks"), str(ROOT / "tests")]

from own_network import isolated  # noqa: E402
from peers import NO_TELEMETRY, python_of  # noqa: E402

from support.store_servers import PROGRAMS, Missing, program  # noqa: E402


def install():
    """What cannot be installed is left out, and whatever needs it says so."""
    try:
        program("valkey-server", "redis-server")
        program("weed")
    except Missing:
        if conda := shutil.which("micromamba") or shutil.which("conda"):
            packages = ["valkey-server", "seaweedfs", "openssl"]
            command = [
                conda,
                "create",
                "--yes",
                "--quiet",
                "--prefix",
                PROGRAMS.parent,
                "--override-channels",
            ]
            subprocess.run([*command, "--channel", "conda-forge", *packages], stdout=sys.stderr)
    if not ctypes.util.find_library("ibverbs") and os.geteuid() == 0 and shutil.which("apt-get"):
        subprocess.run(["apt-get", "update", "-qq"], stdout=sys.stderr)
        subprocess.run(["apt-get", "install", "-qq", "--yes", "libibverbs1"], stdout=sys.stderr)
    return python_of("stores") or sys.executable


if __name__ == "__main__":
    command = [str(install()), *sys.argv[1:]]
    if not (whole := isolated(command)):
        print("No network namespace is allowed, so Mooncake listens on every interface.", file=sys.stderr)
    os.execvpe((whole or command)[0], whole or command, os.environ | NO_TELEMETRY)
