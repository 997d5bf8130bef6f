import contextlib
import tempfile

import pytest

from kvtier.actors import connect
from kvtier.actors.cli.controller import main
from kvtier.runtime import Cache
from support.engine import SPEC, assert_idle, config, processes


@pytest.fixture
def controller(tmp_path):
    """Starts `kvtier controller`. Returns its endpoint and its process."""
    with contextlib.ExitStack() as stack:

        def start(**settings):
            file = tmp_path / "controller.json"
            file.write_text(config(tmp_path, **settings).model_dump_json(exclude_unset=True))
            endpoint = f"ipc://{stack.enter_context(tempfile.TemporaryDirectory())}/cache"
            process = processes.Process(target=main, args=(["--endpoint", endpoint, "--config", str(file)],))
            process.start()
            stack.callback(process.join, 60)
            stack.callback(process.terminate)
            return endpoint, process

        yield start


@pytest.fixture(params=["in process", "connected"])
def make_cache(request, tmp_path, controller):
    """Makes caches on one store, in either way. At the end, those still open must hold nothing."""
    caches = []

    def make(spec=SPEC, model_id="model", tensors=None, **settings):
        if request.param == "connected":
            cache = connect(controller(**settings)[0], spec, model_id=model_id, tensors=tensors)
        else:
            own = {} if tensors is None else {"tensors": tensors, "device_tier": False}
            cache = Cache(spec, config(tmp_path, **settings), model_id=model_id, **own)
        caches.append(cache)
        return cache

    yield make
    for cache in caches:
        with cache:
            if cache.layers:
                assert_idle(cache)
