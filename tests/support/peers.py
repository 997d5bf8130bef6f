"""For tests that run in an engine's own environment."""

import runpy
from importlib.util import find_spec
from pathlib import Path

import pytest


def need(name):
    """Call before importing the engine. pytest fails a run in which every module is skipped."""
    if find_spec(name) is None:
        pytest.skip(f"needs {name}, which `make test-engines` installs", allow_module_level=True)
    runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "peers.py"))["stub_imports"](name)
