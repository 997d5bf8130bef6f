"""Processes for the tests of `kvtier controller`, which may run as other users."""

import ctypes
import os
import sys

import httpx

from kvtier.actors.cli import controller as command
from kvtier.backends.file import store as file_store
from support.attached import AttachedEngine
from support.cluster import eventually, prompt

_PR_SET_KEEPCAPS, _CAPABILITY_VERSION, _READ_ANY_FILE = 8, 0x20080522, 1 << 2


def run_controller(output, arguments, environment, user):
    os.dup2(output.fileno(), 1)
    os.dup2(1, 2)
    os.environ.update(environment)
    file_store._EXPIRY_INTERVAL_S = 3600  # so that no test passes thanks to a sweep
    if user:
        become(*user)
    sys.exit(command.main(arguments))


def become(user, *groups):
    """It keeps root's right to read, since Python may lie in root's home. A socket needs that to write."""
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_KEEPCAPS, 1)
    os.setgroups(groups)
    os.setgid(user)
    os.setuid(user)
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION), (ctypes.c_uint32 * 6)(*[_READ_ANY_FILE] * 2)
    assert not libc.capset(header, sets)


def attach_as(endpoint, *user):
    """Exits with 0 if this user's engine gets a hit, and with 13 if it is refused."""
    become(*user)
    with AttachedEngine(endpoint) as engine:
        eventually(lambda: engine.leader.client or "may not attach" in engine.leader.error)
        if not engine.leader.client:
            sys.exit(13)
        assert [engine.serve(prompt(33)) for _ in range(2)][1] == (32, 0)


def flush_as(url, *user):
    """Exits with 0 if this user may flush, and with 13 if it may only read."""
    become(*user)
    with httpx.Client(base_url=url, trust_env=False) as http:
        assert http.get("/cache/stats").status_code == 200
        reply = http.post("/flush_cache")
    assert reply.status_code == 200 or (reply.status_code == 403 and "--admin-api-key" in reply.text)
    sys.exit(0 if reply.status_code == 200 else 13)
