"""Rewrites statements that llama.cpp's Jinja runs and transformers' refuses, into equal ones that it runs.

Kimi K2's templates have such statements for tool calls. The sandbox stays as strict as it is.
"""

from __future__ import annotations

import re

_SET = r"(?P<open>\{%-?) set (?P<name>\w+) = (?P<list>\w+\.\w+)"
_CLOSE = r" (?P<close>-?%\})"
_REWRITES = {
    # No list can be changed, but a namespace can be given another.
    rf"{_SET}\.append\((?P<item>\w+)\){_CLOSE}": r"\g<open> set \g<list> = \g<list> + [\g<item>] \g<close>",
    rf"{_SET}\.pop\(0\){_CLOSE}": (
        r"\g<open> set \g<name> = \g<list>[0] -%}{%- set \g<list> = \g<list>[1:] \g<close>"
    ),
    # `map` gives a generator, which has no JSON.
    r"(\{\{-? ?\w+ \| map\([^()]*\)) \| tojson": r"\1 | list | tojson",
}


def portable(source: str) -> str:
    """Return a template's source with those statements rewritten. Any other source stays as it is."""
    for pattern, replacement in _REWRITES.items():
        source = re.sub(pattern, replacement, source)
    return source
