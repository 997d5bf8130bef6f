import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from support.stores import open_file

pytest.register_assert_rewrite("kvtier.backends.contract")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def open_store(path):
    with ExitStack() as stores:
        yield lambda capacity="64MiB", path=path: stores.enter_context(closing(open_file(path, capacity)))


@pytest.fixture
def stand_ins(monkeypatch):
    """Makes the stand-ins for the clients of EIC and 3FS importable."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "support" / "stand_ins")
    yield
    for name in ("eic", "hf3fs_fuse", "hf3fs_fuse.io", "kvtier.backends.eic", "kvtier.backends.hf3fs.usrbio"):
        sys.modules.pop(name, None)
