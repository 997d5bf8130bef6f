"""Plants a fault in a function of kvtier, to show that a test can see it."""

import inspect
import textwrap


def plant(monkeypatch, function, old, new):
    """Replaces the text `old` in the function's source, behind any decorators, until the test ends."""
    function = inspect.unwrap(function)
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(old) == 1, f"{function.__qualname__} has changed, so plant this fault anew"
    mutant = compile("from __future__ import annotations\n" + source.replace(old, new), "<mutant>", "exec")
    (code,) = (item for item in mutant.co_consts if getattr(item, "co_name", "") == function.__name__)
    monkeypatch.setattr(function, "__code__", code)
