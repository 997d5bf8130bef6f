"""A finalizer must not wait for the cache on one of its own threads, which it knows by their names."""

import ast

from support.sources import ROOT


def starts_a_thread(node):
    name = ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""
    return name in ("Thread", "ThreadPoolExecutor") and (node.args or node.keywords)


def test_every_thread_is_named_as_ours():
    unnamed = [
        f"{path}:{node.lineno}"
        for folder in ("actors", "backends", "kernels", "runtime")
        for path in (ROOT / folder).rglob("*.py")
        if "Thread" in (source := path.read_text())
        for node in ast.walk(ast.parse(source))
        if starts_a_thread(node) and "'kvtier-" not in ast.unparse(node)
    ]
    assert not unnamed
