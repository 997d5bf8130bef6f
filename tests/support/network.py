"""Machines as network namespaces, each joined by a veth pair to a switch that can delay and drop frames.

The switch is a thread of the test, since many kernels lack netem. The namespaces have no name and no way
out, and end with their last process. The machine's own network is never changed.
"""

import contextlib
import ctypes
import os
import select
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections import deque

import psutil
import pytest

from support.cluster import Cluster

CLONE_NEWNET, ETH_P_ALL, SOL_PACKET, PACKET_VNET_HDR = 0x40000000, 3, 263, 15
OWN_NAMESPACE = "/proc/thread-self/ns/net"
IP = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")


def _libc(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


@contextlib.contextmanager
def _returning():
    with open(OWN_NAMESPACE) as home:
        _libc("setns", home.fileno(), CLONE_NEWNET)  # leaves only if it may come back
        try:
            yield
        finally:
            _libc("setns", home.fileno(), CLONE_NEWNET)


class Host:
    """While `is_cut`, its frames vanish in both directions, and nobody is told."""

    def __init__(self, address=None):
        self.address, self.is_cut = address, False
        with _returning():
            _libc("unshare", CLONE_NEWNET)
            self.fd = os.open(OWN_NAMESPACE, os.O_RDONLY)

    @contextlib.contextmanager
    def inside(self):
        """The sockets and the processes that this thread makes meanwhile are the host's."""
        with _returning():
            _libc("setns", self.fd, CLONE_NEWNET)
            yield

    def ip(self, *commands):
        with self.inside():
            subprocess.run([IP, "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def processes(self):
        """Those that the test has started here, and their orphans."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if os.path.samestat(os.stat(f"/proc/{process.pid}/ns/net"), os.fstat(self.fd)):
                    found.append(process)
        return [process for process in found if process.pid != os.getpid()]

    def close(self):
        while processes := self.processes():
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            time.sleep(0.05)
        os.close(self.fd)


@contextlib.contextmanager
def network(count, delay_s):
    """So many hosts. Whatever still runs on them at the end is killed."""
    if sys.platform != "linux" or not IP:
        pytest.skip("needs Linux, and `ip` from iproute2")
    ports, closed = {}, threading.Event()
    with contextlib.ExitStack() as stack:
        try:
            switch = stack.enter_context(contextlib.closing(Host()))
            for number in range(1, count + 1):
                host = stack.enter_context(contextlib.closing(Host(f"198.18.0.{number}")))
                ports[stack.enter_context(_plug(host, switch, f"port{number}"))] = host
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make network namespaces joined by veth: {error}")
        thread = threading.Thread(target=_forward, args=(ports, delay_s, closed), daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(closed.set)
        yield list(ports.values())


def _plug(host, switch, name):
    """A socket for the frames from and to `host`."""
    host.ip(
        f"link add name eth0 type veth peer name {name} netns /proc/{os.getpid()}/fd/{switch.fd}",
        f"address add {host.address}/24 dev eth0",
        "link set eth0 up",
        "link set lo up",
    )
    switch.ip(f"link set {name} up")
    with switch.inside():
        port = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    port.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)  # veth leaves checksums and segments to the receiver
    port.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 22)
    port.bind((name, ETH_P_ALL))
    return port


def _forward(ports, delay_s, closed):
    """Each frame goes to all other hosts, which ignore what is not theirs."""
    frames = deque()
    while not closed.is_set():
        wait_s = max(0, frames[0][0] - time.monotonic()) if frames else 0.1
        for port in select.select(list(ports), [], [], wait_s)[0]:
            frames.append((time.monotonic() + delay_s, port, port.recv(1 << 17)))
        while frames and frames[0][0] <= time.monotonic():
            _, source, frame = frames.popleft()
            for port, host in ports.items():
                if port is not source and not (host.is_cut or ports[source].is_cut):
                    with contextlib.suppress(OSError):  # a full queue drops it
                        port.send(frame)


class HostedCluster(Cluster):
    """It runs on `host`, and is called on that host's loopback, which no cut affects."""

    def __init__(self, host, folder, **settings):
        super().__init__(folder, **settings)
        self.host = host

    def spawn(self):
        with self.host.inside():
            super().spawn()

    def open(self, *arguments):
        with self.host.inside():
            return super().open(*arguments)

    def request(self, *arguments, **options):
        with self.host.inside():
            return super().request(*arguments, **options)
