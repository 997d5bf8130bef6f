"""Every benchmark that runs on a CPU, each in a fresh process, with one table last."""

from __future__ import annotations

import argparse
import importlib
import multiprocessing
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

from report import Row, show

NAMES = (
    "first_token",
    "busy",
    "against_llama_cpp",
    "conversations",
    "next_turn",
    "traffic",
    "http_worker",
    "streams",
    "controller",
    "against_lmcache",
    "transfers",
    "file_store",
    "store_sizes",
    "backends",
    "store_options",
    "index",
    "growth",
    "hit_rate",
    "fleet",
    "peer_pulls",
    "disaggregation",
    "hybrid",
    "model_checks",
    "models",
    "grammars",
    "call_formats",
    "vllm_plug_in",
    "vllm_against_lmcache",
)


def _run(name: str, *arguments: str | None) -> list[Row]:
    return importlib.import_module(name).run(*arguments)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"only these: {', '.join(NAMES)}")
    parser.add_argument("--conversation", metavar="TRACE", help="Mooncake's conversation trace")
    parser.add_argument("--coding", metavar="TRACE", help="a trace of coding agents")
    given = parser.parse_args()
    if unknown := set(given.names) - set(NAMES):
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}; choose from {', '.join(NAMES)}")
    arguments = {
        "index": [given.conversation],
        **dict.fromkeys(("hit_rate", "fleet"), (given.conversation, given.coding)),
    }
    rows, status = [], 0
    for name in given.names or NAMES:
        print(f"running {name}", flush=True)
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                found = process.submit(_run, name, *arguments.get(name, [])).result()
        except Exception as error:  # the others' figures are still worth having
            traceback.print_exc()
            found, status = [Row(name, None, f"failed: {error}")], 1
        show(found)
        rows += found
    print("\nAll targets")
    show(row for row in rows if row.target or row.value is None)
    return status


if __name__ == "__main__":
    sys.exit(main())
