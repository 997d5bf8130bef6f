from contextlib import ExitStack, closing

import pytest

from support.stores import open_file


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def open_store(path):
    with ExitStack() as stores:
        yield lambda capacity="64MiB", path=path: stores.enter_context(closing(open_file(path, capacity)))
