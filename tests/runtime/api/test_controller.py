"""What only a controller in another process has: clients that come, go and disagree."""

import asyncio
import os
import runpy
import signal
import stat
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvtier.actors import connect
from kvtier.actors.controller import actor, client
from kvtier.actors.controller.protocol import CODEC
from kvtier.actors.wire.transport import BadMessage
from kvtier.runtime import CacheError, KVSpec
from kvtier.runtime.core.messages import Open
from kvtier.runtime.operations import LeaseOptions, Namespace, Prompt
from support.cluster import eventually, prompt
from support.engine import SPEC, assert_idle, config, hold_pages, processes, serve

A = prompt(33)


def test_clients_must_agree_with_the_controller(controller):
    endpoint, _ = controller()
    with pytest.raises(ValueError, match="first client must give a spec"):
        connect(endpoint)
    with connect(endpoint, SPEC, model_id="a") as first:
        serve(first, A)
        with pytest.raises(ValueError, match="spec differs"):
            connect(endpoint, KVSpec.mha(2, 2, 4, "float16"))
        with pytest.raises(ValueError, match="spec differs"):
            connect(endpoint, KVSpec.mha(2, 2, 4, "float16"), model_id="a")
        with connect(endpoint) as second:
            assert serve(second, A) == (32, 0, 0)
    path = endpoint.removeprefix("ipc://")
    assert {stat.S_IMODE(os.stat(name).st_mode) for name in (path, f"{path}.fd")} == {0o600}


def test_a_silent_clients_pages_are_freed_only_when_its_process_ends(tmp_path, tmp_path_factory, monkeypatch):
    """The controller runs in this process, so that a day can pass for it."""
    endpoint, real_time = f"ipc://{tmp_path_factory.mktemp('c')}/c", time.monotonic

    def freeze_a_client():
        with connect(endpoint, SPEC, model_id="a") as cache:
            holder = processes.Process(target=hold_pages, args=(endpoint,))
            holder.start()
            try:
                eventually(lambda: cache.stats()["device"]["held"] == 64)
                for days in 1, 2, 3:
                    monkeypatch.setattr(time, "monotonic", lambda days=days: real_time() + 86400 * days)
                    assert cache.stats()["device"]["held"] == 64
            finally:
                holder.kill()
            assert assert_idle(cache)["device"]["free"] == 64

    async def both():
        client = asyncio.ensure_future(asyncio.to_thread(freeze_a_client))
        client.add_done_callback(lambda _: stopping.set())
        await actor.serve(endpoint, config(tmp_path), stopping, lambda: None, None)
        await client

    stopping = asyncio.Event()
    asyncio.run(both())


def test_a_dead_controller_fails_every_wait(controller):
    endpoint, process = controller()
    with connect(endpoint, SPEC, model_id="a") as cache:
        os.kill(process.pid, signal.SIGSTOP)
        with cache.open(A) as lease:
            lease.admit(33)
            process.kill()
            for call in lease.wait, cache.stats:
                with pytest.raises(CacheError, match="controller has gone"):
                    call()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_no_folder_behind(number):
    command = [sys.executable, "-P", "-m", "kvtier.actors.cli", "controller"]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, env=os.environ | {"TMPDIR": folder}) as process,
    ):
        eventually(lambda: list(Path(folder).glob("kvtier-*")))
        process.send_signal(number)
        assert process.wait(60) == 0
        assert not list(Path(folder).glob("kvtier-*"))


def test_an_endpoint_that_is_wrong_or_silent(tmp_path):
    with pytest.raises(ValueError, match="ipc://PATH"):
        connect("tcp://127.0.0.1:1")
    with pytest.raises(CacheError, match="no controller is listening"):
        connect(f"ipc://{tmp_path}/none", timeout_s=0)


FRAME = CODEC.encode(7, [Open(1, Prompt(b"abcd", Namespace("s"), [(0, 1, b"x")]), 3, LeaseOptions())])


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.integers(0, len(FRAME)), st.binary(max_size=8), st.integers(0, 8))
def test_a_damaged_frame_is_refused_or_read_as_typed_messages(at, junk, cut):
    try:
        messages = CODEC.decode(7, FRAME[:at] + junk + FRAME[at + cut :])
    except BadMessage:
        return
    assert CODEC.decode(7, CODEC.encode(7, messages)) == messages


def test_a_frame_for_an_earlier_process_is_refused():
    with pytest.raises(BadMessage, match="earlier process"):
        CODEC.decode(8, FRAME)


def test_the_runtime_loads_no_web_stack():
    code = (
        "import sys; from kvtier.runtime import *; print({'starlette', 'uvicorn', 'zmq'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "set()\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "example"),
    [
        ([], "scheduler_loop.py"),
        (
            ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"],
            "two_ranks.py",
        ),
    ],
)
def test_example(launcher, example, tmp_path):
    script = Path(__file__).parents[3] / "examples" / example
    env = {name: value for name, value in os.environ.items() if name != "PYTHONSAFEPATH"}
    env["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    output = subprocess.check_output([sys.executable, *launcher, script], text=True, cwd=tmp_path, env=env)
    assert "'device': 256" in output and "'storage': 256" in output


def test_the_example_for_a_hybrid_model(capsys):
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "hybrid_loop.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert "'device': 256" in output and "'storage': 320" in output


def test_closing_frees_no_page_that_a_step_still_uses(controller, monkeypatch):
    monkeypatch.setattr(client, "_CLOSE_S", 0.05)
    endpoint, _ = controller()
    done = threading.Event()
    with connect(endpoint, SPEC, model_id="a") as other:
        with connect(endpoint) as cache:
            lease = cache.open(A)
            lease.admit(64)
            lease.wait()
            lease.close(after=done)
        assert other.stats()["device"]["held"] == 64
        done.set()
        assert_idle(other)
