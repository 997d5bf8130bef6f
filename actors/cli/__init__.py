"""The `kvtier` command. It imports only the subcommand that was asked for."""

from __future__ import annotations

import importlib
import os
import sys

_COMMANDS = {
    "serve": "serve a model over HTTP",
    "demo": "time one long prompt: cold, then from each tier",
    "replay": "replay a trace and report its hit rate",
    "controller": "run a cache alone, for other engines",
    "store": "show, verify or clear the store",
}
"""Each command is a module of this package, with a `main(argv: list[str]) -> int`."""


def main(argv: list[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help", "help"):
        print("usage: kvtier COMMAND [OPTIONS]\n\nA tiered KV cache runtime for LLM inference.\n")
        print(*(f"  {command:<12}{summary}" for command, summary in _COMMANDS.items()), sep="\n")
        print("\n`kvtier COMMAND --help` lists a command's options.")
        return 0
    if name == "--version":
        from importlib.metadata import version

        print("kvtier", version("kvtier"))
        return 0
    if name not in _COMMANDS:
        print(f"kvtier: the first argument must be a command: {', '.join(_COMMANDS)}", file=sys.stderr)
        return 2
    try:
        return int(importlib.import_module(f"{__name__}.{name}").main(rest))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `kvtier ... | head`; the flush at exit must not fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
