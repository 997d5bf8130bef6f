"""Virtual environments for the peers and clients that cannot share kvtier's own.

    python benchmarks/peers.py NAME    makes `.venv-NAME` and prints its interpreter

Each runs from its published wheel, unedited. A script that runs there also sees kvtier and kvtier's
dependencies, after the peer's own, and calls `stub_imports(NAME)` before it imports the peer.
"""

from __future__ import annotations

import fcntl
import os
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

ROOT = Path(__file__).resolve().parent.parent
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "VLLM_NO_USAGE_STATS": "1", "LMCACHE_TRACK_USAGE": "false"}


@dataclass(frozen=True)
class Peer:
    wheels: str
    """Installed without their dependencies, which pull in CUDA."""
    needs: str
    """The light packages that it imports."""
    stubs: str = ""
    """Modules that it imports and that no benchmark calls."""


_ENGINES_NEED = (
    "aiohttp anthropic apache-tvm-ffi==0.1.11 blake3 einops fastapi==0.136.* jsonschema loguru msgspec "
    "ninja partial-json-parser pillow pybase64 python-multipart requests setproctitle tiktoken "
    "watchfiles"
)
PEERS = {
    "aiperf": Peer("aiperf==0.13.0", "aiperf==0.13.0"),
    "router": Peer("sglang-router==0.3.2 vllm-router==0.1.17", "aiohttp fastapi orjson setproctitle"),
    "sglang": Peer(
        "sglang==1.0.1 compressed-tensors==0.18.0 xgrammar==0.2.9",
        f"{_ENGINES_NEED} transformers==5.19.0 openai==2.8.0 openai-harmony==0.0.4 IPython dill gguf "
        "meteorjson==3.* scipy zstandard",
        "torchvision",
    ),
    "stores": Peer(
        "aibrix-kvcache==0.8.0 lmcache==0.5.7.post1 mooncake-transfer-engine-non-cuda==0.3.13.post1 "
        "nixl==1.5.2 nixl-cu12==1.5.2",
        "aiofile aiofiles aiohttp blake3 botocore cachetools cityhash cryptography libvalkey==4.2.1 "
        "fastapi==0.136.* grpcio more-itertools msgspec netifaces numba nvtx obstore==0.12.1 "
        "opentelemetry-exporter-otlp opentelemetry-exporter-prometheus opentelemetry-sdk py-cpuinfo "
        "redis==6.0.0 requests sortedcontainers validators valkey==6.2.0 zstandard",
    ),
    "vllm": Peer(
        "vllm==0.36.0 compressed-tensors==0.20.1 xgrammar==0.2.9 nixl==1.5.2 nixl-cu12==1.5.2",
        f"{_ENGINES_NEED} transformers==5.25.* cachetools cbor2 cloudpickle ijson "
        "llguidance==1.7.* meteorjson==3.* mistral_common model-hosting-container-standards orjson "
        "oss-harmony prometheus-fastapi-instrumentator py-cpuinfo python-json-logger",
    ),
}


def python_of(name: str) -> Path | None:
    """The interpreter of this peer's environment, made on first use. None if it cannot be installed."""
    peer, venv = PEERS[name], ROOT / f".venv-{name}"
    python, done = venv / "bin" / "python", venv / "installed"
    recipe = f"{peer.wheels}\n{peer.needs}\n{sys.version}\n"
    venv.mkdir(exist_ok=True)
    with open(venv / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if done.exists() and done.read_text() == recipe:
            return python
        print(f"Installing {peer.wheels} into {venv.name}", file=sys.stderr)
        install = [
            str(python),
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-compile",
            "--disable-pip-version-check",
        ]
        try:
            subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
            # Both sides of a comparison then run on the very same torch, and it is on the disk once.
            site = Path(sysconfig.get_path("purelib", vars={"base": str(venv)}))
            (site / "kvtier.pth").write_text(
                f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
            )
            subprocess.run(
                [*install, "--no-warn-conflicts", *peer.needs.split()], check=True, stdout=sys.stderr
            )
            subprocess.run([*install, "--no-deps", *peer.wheels.split()], check=True, stdout=sys.stderr)
        except subprocess.CalledProcessError:
            return None
        done.write_text(recipe)
    return python


def stub_imports(name: str) -> None:
    """Turn telemetry off, and let the peer import the heavy modules that are not installed."""
    os.environ.update(NO_TELEMETRY)
    stubs = PEERS[name].stubs.split()
    if "torchvision" in stubs:  # transformers must first see that it is missing.
        import_module("transformers.image_utils")
        import_module("transformers.processing_utils")
    sys.meta_path.append(_StubFinder(stubs))


class _Stub(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return MagicMock(name=f"{self.__name__}.{name}")


class _StubFinder(MetaPathFinder, Loader):
    def __init__(self, packages: list[str]) -> None:
        self._packages = packages

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        stubbed = fullname.partition(".")[0] in self._packages
        return ModuleSpec(fullname, self, is_package=True) if stubbed else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Stub(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """A stub has no code."""


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in PEERS:
        sys.exit(f"usage: peers.py {{{','.join(PEERS)}}}")
    print(python_of(sys.argv[1]) or sys.exit(f"{sys.argv[1]} could not be installed"))
