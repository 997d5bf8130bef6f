import pytest

from support.models import tiny_model
from support.scripted import Scripted


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), eos_token_id=257)


@pytest.fixture(scope="session")
def shared_server(folder):
    with Scripted(folder) as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.all_heard()
    shared_server.reset()
    yield shared_server
    shared_server.reset()
