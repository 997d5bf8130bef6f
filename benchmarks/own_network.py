"""A network namespace with only loopback, for peers that listen on every interface or on fixed ports.

python benchmarks/own_network.py COMMAND...    raises loopback, and runs the command without telemetry
"""

from __future__ import annotations

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

from peers import NO_TELEMETRY

_UNSHARE = ["unshare", "--net"] + ([] if os.geteuid() == 0 else ["--map-root-user"])
_SIOCSIFFLAGS, _IFF_UP_LOOPBACK_RUNNING = 0x8914, 0x49


def isolated(command: list[str]) -> list[str] | None:
    """Return a command that runs this one in a network of its own, or None if the system allows none."""
    if shutil.which("unshare") and subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode == 0:
        return [*_UNSHARE, sys.executable, "-P", __file__, *command]
    return None


if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP_LOOPBACK_RUNNING))
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | NO_TELEMETRY)
