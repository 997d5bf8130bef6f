"""A finalizer must not wait for the cache on one of its own threads, which it knows by their names."""

import ast

from support.sources import ROOT


def starts_a_thread(node):
    name = ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""
    return name in ("Thread", "ThreadPoolExecutor") and (node.args or node.keywords)


def has_its_name(path, call):
    """The cache's own threads begin with `kvtier:`. Others of ours may begin with `kvtier-`."""
    is_the_caches = path.is_relative_to(ROOT / "actors/controller") or not (
        path.is_relative_to(ROOT / "actors") or path == ROOT / "backends/contract.py"
    )
    return "'kvtier:" in call or (not is_the_caches and "'kvtier-" in call)


def test_every_thread_is_named_as_ours():
    unnamed = [
        f"{path}:{node.lineno}"
        for folder in ("actors", "backends", "kernels", "runtime")
        for path in (ROOT / folder).rglob("*.py")
        if "Thread" in (source := path.read_text())
        for node in ast.walk(ast.parse(source))
        if starts_a_thread(node) and not has_its_name(path, ast.unparse(node))
    ]
    assert not unnamed
