"""AIPerf plays multi-turn chats against kvtier and against llama.cpp's server, with equal memory for KV.

    python benchmarks/conversations.py [--plot FILE]

Each conversation has a context of its own and five turns, and all are open at once. The more there are, the
longer each pauses, so that about one turn comes each second. Only one at a time waits for its first token,
so a slow server builds no queue. The memory holds about six conversations: in kvtier's two pools, and in
llama.cpp's slots and prompt cache. Each point has a new server. The figure is the mean time to the first
token, over all turns but the first.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import mean

sys.path.insert(0, str(Path(__file__).parent))

import llama_cpp
from peers import python_of
from report import Row, show
from served import SMOLLM2, server

COUNTS = (2, 4, 8, 16)
TURNS, CONTEXT, QUESTION, REPLY = 5, 768, 24, 16
RUNNING_TOKENS, WAITING_TOKENS, TOKEN_BYTES = 2560, 4096, 23040
PEER, IN_MEMORY, WITH_STORE = "llama.cpp", "kvtier, memory alone", "kvtier, with its store on disk"


@contextmanager
def _kvtier(backend: str) -> Iterator[str]:
    pools = {"max_total_tokens": RUNNING_TOKENS, "hicache_ratio": WAITING_TOKENS / RUNNING_TOKENS}
    with (
        tempfile.TemporaryDirectory() as store,
        server(store, hicache_storage_backend=backend, **pools) as ours,
    ):
        yield ours.url


_PEER_FLAGS = (
    "--parallel",
    2,
    "--ctx-size",
    RUNNING_TOKENS,
    "--cache-ram",
    WAITING_TOKENS * TOKEN_BYTES >> 20,
)
SERVERS = {
    PEER: partial(llama_cpp.serving, *_PEER_FLAGS),
    IN_MEMORY: partial(_kvtier, "none"),
    WITH_STORE: partial(_kvtier, "file"),
}


def first_token_s(aiperf: Path, url: str, conversations: int) -> float:
    options = {
        "url": url,
        "model": SMOLLM2,
        "endpoint-type": "chat",
        **dict.fromkeys(("concurrency", "conversation-num", "num-dataset-entries"), conversations),
        "prefill-concurrency": 1,
        "conversation-turn-mean": TURNS,
        "conversation-turn-delay-mean": 1000 * conversations,
        "user-context-prompt-length": CONTEXT,
        "isl": QUESTION,
        "osl": REPLY,
        "extra-inputs": '{"ignore_eos": true, "temperature": 0}',
        "random-seed": 0,
        "workers-max": 1,
        "record-processors": 1,
        "ui": "none",
    }
    flags = [word for name, value in options.items() for word in (f"--{name}", str(value))]
    with tempfile.TemporaryDirectory() as folder:
        command = [aiperf, "profile", "--streaming", "--no-gpu-telemetry", "--no-server-metrics", *flags]
        ran = subprocess.run([*command, "--artifact-dir", folder], capture_output=True, text=True)
        assert not ran.returncode, ran.stdout + ran.stderr
        records = list(map(json.loads, Path(folder, "profile_export.jsonl").read_text().splitlines()))
    later = [each for each in records if each["metadata"]["turn_index"]]
    assert len(later) == conversations * (TURNS - 1) and not any(each.get("error") for each in records)
    return mean(each["metrics"]["time_to_first_token"]["value"] for each in later) / 1e3


def draw(curves: dict[str, list[float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, seconds in curves.items():
        axes.plot(COUNTS, seconds, "o-", label=name)
    fitting = (RUNNING_TOKENS + WAITING_TOKENS) / (CONTEXT + TURNS * (QUESTION + REPLY + 10))
    axes.axvline(fitting, color="gray", linestyle=":", label="what the memory holds")
    axes.set(xticks=COUNTS, xlabel="conversations", ylabel="mean seconds to a later turn's first token")
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    axes.legend(loc="center right", bbox_to_anchor=(1, 0.62))
    figure.savefig(path, dpi=120)


def run(plot: Path | None = None) -> list[Row]:
    if not ((python := python_of("aiperf")) and llama_cpp.build()):
        return [Row("multi-turn chats against llama.cpp", None, "AIPerf or llama.cpp could not be installed")]
    curves: dict[str, list[float]] = {name: [] for name in SERVERS}
    for count in COUNTS:
        for name, serving in SERVERS.items():
            with serving() as url:
                curves[name].append(first_token_s(python.with_name("aiperf"), url, count))
            print(f"{count} conversations, {name}: {curves[name][-1]:.3f} s", flush=True)
    if plot:
        draw(curves, plot)
    return [
        Row(
            f"{count} conversations, first token: {PEER} / {name}",
            theirs / ours,
            f"{theirs:.2f} / {ours:.3f} s",
        )
        for name in (IN_MEMORY, WITH_STORE)
        for count, theirs, ours in zip(COUNTS, curves[PEER], curves[name], strict=True)
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the curves, as PNG or SVG")
    show(run(parser.parse_args().plot))
