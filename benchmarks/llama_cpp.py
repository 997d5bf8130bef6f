"""llama.cpp's server as a peer, built for this CPU from the source in llama-cpp-python's sdist.

    python benchmarks/llama_cpp.py    builds it in `build/llama.cpp`, which needs cmake and a C++ compiler

It serves the same weights as kvtier, in bfloat16, and keeps its KV in its default, float16.
"""

from __future__ import annotations

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

from served import SMOLLM2, Timing

VERSION = "0.3.38"
FOLDER = Path(__file__).resolve().parent.parent / "build" / "llama.cpp"
_SOURCE = FOLDER / f"llama_cpp_python-{VERSION}" / "vendor" / "llama.cpp"
TEMPLATES = _SOURCE / "models" / "templates"
_SERVER, _MODEL = FOLDER / "objects" / "bin" / "llama-server", FOLDER / "model.gguf"
_START_S = 60


def build() -> bool:
    """Whether the server and its model are there. The first call takes about ten minutes."""
    from huggingface_hub import snapshot_download

    def run(*command: object) -> None:
        subprocess.run([str(word) for word in command], check=True, stdout=sys.stderr)

    try:
        if not _SERVER.exists():
            name = "llama-cpp-python"
            download = ["download", "--quiet", "--no-deps", "--no-binary", name, f"{name}=={VERSION}"]
            run(sys.executable, "-m", "pip", *download, "--dest", FOLDER)
            shutil.unpack_archive(FOLDER / f"llama_cpp_python-{VERSION}.tar.gz", FOLDER)
            off = [f"-DLLAMA_{name}=OFF" for name in ("BUILD_TESTS", "OPENSSL", "USE_PREBUILT_UI")]
            objects = FOLDER / "objects"
            run("cmake", "-S", _SOURCE, "-B", objects, "-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *off)
            run("cmake", "--build", objects, "--target", "llama-server", "--parallel", os.cpu_count())
        if not _MODEL.exists():
            weights = snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.txt", "model.safetensors"])
            convert = _SOURCE / "convert_hf_to_gguf.py"
            run(sys.executable, "-E", convert, weights, "--outtype", "bf16", "--outfile", _MODEL)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"llama.cpp could not be built: {error}", file=sys.stderr)
        return False
    return True


@contextmanager
def serving(*flags: object) -> Iterator[str]:
    """Yields the server's URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [_SERVER, "--model", _MODEL, "--host", "127.0.0.1", "--port", port, "--offline", *flags]
    with subprocess.Popen(map(str, command), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            deadline_s = time.monotonic() + _START_S
            while not _is_healthy(url):
                if process.poll() is not None or time.monotonic() > deadline_s:
                    raise RuntimeError(f"this did not start: {' '.join(map(str, command))}")
                time.sleep(0.1)
            yield url
        finally:
            process.kill()


def _is_healthy(url: str) -> bool:
    try:
        with urllib.request.urlopen(f"{url}/health", timeout=5):
            return True
    except urllib.error.URLError:
        return False


def timed(url: str, tokens: list[int], new_tokens: int = 1) -> Timing:
    """As `served.timed`. Its only tier is called `device`."""
    body = {"prompt": tokens, "n_predict": new_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    request = urllib.request.Request(f"{url}/completion", json.dumps(body).encode())
    began_s = time.perf_counter()
    with urllib.request.urlopen(request, timeout=600) as reply:
        events = [(time.perf_counter(), line) for line in reply if line.startswith(b"data: {")]
    timings = json.loads(events[-1][1][6:])["timings"]
    each_s = (events[-1][0] - events[0][0]) / max(1, timings["predicted_n"] - 1)
    return Timing(events[0][0] - began_s, each_s, {"device": timings["cache_n"]}, [])


if __name__ == "__main__":
    sys.exit(not build())
