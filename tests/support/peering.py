"""Caches and servers that are each other's peers, on loopback."""

import contextlib
import subprocess
import sys
from pathlib import Path

import httpx

from kvtier.runtime import Cache
from support.cluster import eventually
from support.engine import SPEC, serve
from support.store_servers import free_ports

ROOT = Path(__file__).parents[2]


def key_file(folder, digit="7"):
    (path := folder / f"key-{digit}").write_text(digit * 64 + "\n")
    return str(path)


def endpoints(count):
    return [f"tcp://127.0.0.1:{port}" for port in free_ports(count)]


def wait_reachable(stats, count=1):
    """`stats` is the method of a cache or a cluster."""
    eventually(lambda: stats()["peers"]["reachable"] == count)


def lend(settings, tokens, pipe):
    """A process that computes a prompt, and keeps its cache until it is killed."""
    with Cache(SPEC, settings, model_id="m") as cache:
        pipe.send(serve(cache, tokens))
        pipe.recv()


@contextlib.contextmanager
def router(name, prefill, decode):
    """A client of sglang_router or vllm_router, in its prefill/decode mode."""
    command = [sys.executable, ROOT / "benchmarks/peers.py", "router"]
    python, (own, metrics) = subprocess.check_output(command, text=True).strip(), free_ports(2)
    mode = "--pd-disaggregation" if name == "sglang_router" else "--vllm-pd-disaggregation"
    flags = f"""{mode} --prefill {prefill.url} --decode {decode.url} --host 127.0.0.1
        --port {own} --prometheus-host 127.0.0.1 --prometheus-port {metrics} --log-level error"""
    command = [python, "-m", f"{name}.launch_router", *flags.split()]
    with (
        subprocess.Popen(command, cwd=prefill.folder, stdout=subprocess.DEVNULL) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{own}", trust_env=False, timeout=60) as http,
    ):

        def is_ready():
            assert process.poll() is None, "the router has ended"
            with contextlib.suppress(httpx.TransportError):
                return http.get("/readiness").status_code == 200

        try:
            eventually(is_ready)
            yield http
        finally:
            process.kill()
