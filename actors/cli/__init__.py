"""The `kvtier` command. It imports only the subcommand that was asked for."""

from __future__ import annotations

import importlib
import os
import sys

# Each module has `main(argv: list[str]) -> int`.
_COMMANDS = {
    "serve": ("kvtier.actors.cli.serve", "serve a model over HTTP"),
    "demo": ("kvtier.actors.cli.demo", "time one long prompt: cold, then from each tier"),
    "replay": ("kvtier.actors.cli.replay", "replay a trace and report its hit rate"),
    "controller": ("kvtier.actors.cli.controller", "run a cache alone, for other engines"),
    "store": ("kvtier.actors.cli.store", "show, verify or clear the store"),
}


def _usage() -> str:
    commands = "\n".join(f"  {name:<12}{summary}" for name, (_, summary) in _COMMANDS.items())
    return (
        "usage: kvtier COMMAND [OPTIONS]\n\nA tiered KV cache runtime for LLM inference.\n\n"
        f"{commands}\n\n`kvtier COMMAND --help` lists a command's options."
    )


def main(argv: list[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help", "help"):
        print(_usage())
        return 0
    if name == "--version":
        from importlib.metadata import version

        print("kvtier", version("kvtier"))
        return 0
    if name not in _COMMANDS:
        print(f"kvtier: the first argument must be a command: {', '.join(_COMMANDS)}", file=sys.stderr)
        return 2
    try:
        status: int = importlib.import_module(_COMMANDS[name][0]).main(rest)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `kvtier ... | head`; the flush at exit must not fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status
