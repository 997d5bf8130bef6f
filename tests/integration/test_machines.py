"""Several machines, played by several process trees on loopback."""

import contextlib
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from support.adapters import tiny_adapter
from support.cluster import Cluster, alive, assert_same_output, eventually, prompt, tiers
from support.models import tiny_model
from support.store_servers import free_ports
from support.streams import streaming

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
# The stock torchrun, whose store would listen on every interface. It adopts one that is already there.
TORCHRUN = """
import socket, sys
import torch.distributed as dist
from torch.distributed.run import main
node, port, restarts, logs, *command = sys.argv[1:]
if node == "0":
    fd = socket.create_server(("127.0.0.1", int(port))).detach()
    store = dist.TCPStore("127.0.0.1", int(port), is_master=True, multi_tenant=True, master_listen_fd=fd)
main(["--nnodes=2", "--nproc-per-node=1", f"--node-rank={node}", "--master-addr=127.0.0.1",
      f"--master-port={port}", f"--max-restarts={restarts}", f"--log-dir={logs}", "--no-python", *command])
"""


@contextlib.contextmanager
def two_nodes(folder, restarts=0, second=None, **settings):
    """With `second`, settings of the second node alone, it does not wait for the start."""
    master_port, *ports = free_ports(3)
    nodes = [Cluster(folder, port=ports.pop(), **settings | own) for own in ({}, second or {})]
    with contextlib.ExitStack() as stack:
        for number, node in enumerate(nodes):
            launch = map(str, (number, master_port, restarts, folder / "torchrun"))
            node.command = [sys.executable, "-P", "-c", TORCHRUN, *launch, *Cluster.command]
            node.spawn()
            stack.push(node)
        for node in nodes:  # a torchrun that is not signalled waits minutes for one that was
            stack.callback(node.process.terminate)
        if not second:
            nodes[0].wait_ready()
        yield nodes


def actors(node):
    return {process.name(): process for process in node.descendants() if process.name().startswith("kv-")}


@pytest.fixture(scope="module")
def uncached(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("plain"), disable_radix_cache=True) as plain:
        return plain.generate(prompt(200))


@pytest.mark.parametrize("split", [{"tp_size": 2}, {"pp_size": 2}, {"tp_size": 2, "pp_size": 2}], ids=str)
def test_a_group_spans_two_machines_and_stops_as_one(tmp_path, uncached, split):
    with two_nodes(tmp_path, **split) as (head, other):
        ranks = (2, 3) if len(split) == 2 else (1,)
        assert set(actors(other)) == {
            f"kv-{role}{rank}" for role in ("scheduler", "controller") for rank in ranks
        }
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", other.settings["port"]))
        assert_same_output(head.generate(prompt(200)), uncached)
        head.drain()
        head.flush()
        warm = head.generate(prompt(200))
        assert tiers(warm) == (0, 0, 192)
        assert_same_output(warm, uncached)
        head.assert_idle()

        processes = head.descendants() + other.descendants()
        listeners = [c for process in processes for c in process.net_connections() if c.status == "LISTEN"]
        assert {listener.laddr.ip for listener in listeners} == {"127.0.0.1"}
        (supervisor,) = psutil.Process((other if "pp_size" in split else head).process.pid).children()
        supervisor.send_signal(signal.SIGTERM)
        assert (head.process.wait(90), other.process.wait(90)) == (0, 0)
        assert not any(map(alive, processes))


@pytest.mark.parametrize("signalled", [0, 1], ids=["the first", "the second"])
def test_sigterm_to_one_machine_lets_the_groups_requests_end(tmp_path, signalled):
    with two_nodes(tmp_path, pp_size=2, drain_timeout=600) as nodes:
        whole = nodes[0].generate(prompt(20), 900, {"ignore_eos": True})["output_ids"]
        with streaming(nodes[0], prompt(20), 900) as rest:
            (supervisor,) = psutil.Process(nodes[signalled].process.pid).children()
            supervisor.terminate()
            assert rest()["output_ids"] == whole
        assert [node.process.wait(90) for node in nodes] == [0, 0]


def test_a_crash_on_one_machine_restarts_both_and_storage_still_hits(tmp_path, uncached):
    with two_nodes(tmp_path, restarts=1, tp_size=2) as (head, other):
        head.generate(prompt(200))
        head.drain()
        pid = head.pids("scheduler")[0]
        actors(other)["kv-scheduler1"].kill()
        head.wait_replaced("scheduler", pid)
        assert "scheduler rank 1 was killed" in other.log
        warm = head.generate(prompt(200))
        assert tiers(warm) == (0, 0, 192)
        assert_same_output(warm, uncached)
        head.assert_idle()


def test_new_weights_and_adapters_outlive_a_restart_of_the_group(tmp_path, uncached):
    weights = tiny_model(tmp_path / "new", seed=1)
    adapter = str(tiny_adapter(weights, tmp_path / "adapter"))
    with two_nodes(tmp_path, restarts=1, tp_size=2, lora_paths=[f"old={adapter}"]) as (head, other):
        head.call("POST", "/update_weights_from_disk", {"model_path": str(weights)})
        head.call("POST", "/load_lora_adapter", {"lora_name": "new", "lora_path": adapter})
        head.call("POST", "/unload_lora_adapter", {"lora_name": "old"})
        before = {name: head.generate(prompt(200), lora_path=name) for name in ("", "new")}
        assert before[""]["output_ids"] != uncached["output_ids"]
        head.drain()
        pid = head.pids("scheduler")[0]
        actors(other)["kv-scheduler1"].kill()
        head.wait_replaced("scheduler", pid)
        for name, expected in before.items():
            assert_same_output(reply := head.generate(prompt(200), lora_path=name), expected)
            assert tiers(reply) == (0, 0, 192)
        assert [model["id"] for model in head.call("GET", "/v1/models")["data"]] == [str(weights), "new"]
        assert head.post("/v1/completions", {"model": "old", "prompt": "hi"}).status_code == 404
        head.assert_idle()


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ({"tp_size": 4}, "--tp-size is 2 on node 0, but 4 on node 1"),
        ({"hicache_storage_backend": "none"}, "--hicache-storage-backend is file on node 0, but none on"),
    ],
    ids=["ranks", "store"],
)
def test_machines_whose_settings_differ_both_end_and_name_the_setting(tmp_path, second, cause):
    with two_nodes(tmp_path, second=second, tp_size=2) as nodes:
        for node in nodes:
            assert node.process.wait(120) == 1
            assert cause in node.log
            assert "waiting for the other machines" in node.log


def test_machines_with_other_weights_both_end(tmp_path):
    second = {"model_path": tiny_model(tmp_path / "other", seed=1)}
    with two_nodes(tmp_path, second=second, tp_size=2) as nodes:
        for node in nodes:
            assert node.process.wait(120) == 1
            assert "read different weights" in node.log


def test_one_instance_prefills_and_another_decodes(tmp_path, uncached):
    with Cluster(tmp_path, tp_size=2) as prefill, Cluster(tmp_path) as decode:
        assert prefill.generate(prompt(200), 0)["output_ids"] == []
        prefill.drain()
        reply = decode.generate(prompt(200))
        assert tiers(reply) == (0, 0, 192)
        assert_same_output(reply, uncached)
        prefill.assert_idle()
        decode.assert_idle()


def test_the_stock_router_spreads_requests_and_outlives_a_replica(tmp_path):
    python = subprocess.check_output(
        [sys.executable, ROOT / "benchmarks/peers.py", "router"], text=True
    ).strip()
    first, second = (Cluster(tmp_path, max_total_tokens=4096) for _ in range(2))
    with first, second, contextlib.ExitStack() as stack:
        port, metrics_port = free_ports(2)
        flags = f"""--worker-urls {first.url} {second.url} --policy cache_aware --host 127.0.0.1 --port {port}
            --prometheus-host 127.0.0.1 --prometheus-port {metrics_port} --log-level warn
            --cb-failure-threshold 2"""
        router = subprocess.Popen([python, "-m", "sglang_router.launch_router", *flags.split()], cwd=tmp_path)
        stack.callback(router.wait)
        stack.callback(router.kill)
        http = stack.enter_context(
            httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)
        )

        def both_are_in():
            with contextlib.suppress(httpx.TransportError):
                return sum(worker["is_healthy"] for worker in http.get("/workers").json()["workers"]) == 2

        def ask(text):
            sampling = {"max_new_tokens": 4, "temperature": 0}
            reply = http.post(
                "/generate", json={"text": text, "sampling_params": sampling, "return_logprob": True}
            )
            assert reply.status_code == 200, reply.text
            return reply.json()

        eventually(both_are_in)
        text = "a" * 50
        endless = {"text": "b", "sampling_params": {"max_new_tokens": 4000}, "stream": True}
        with http.stream("POST", "/generate", json=endless) as stream:
            next(lines := stream.iter_lines())
            idle, busy = sorted([first, second], key=lambda replica: replica.stats()["open_leases"])
            cold = ask(text)
            lines.close()
        assert idle.stats()["device"]["cached"] == 48, "a new prompt goes to the less loaded replica"
        busy.assert_idle()
        assert tiers(ask(text)) == (49, 0, 0), "a repeat goes to the same replica"

        chat = {
            "model": str(first.model),
            "messages": [{"role": "user", "content": "Hello"}],
            "max_tokens": 2,
        }
        assert http.post("/v1/chat/completions", json=chat).json()["usage"]["completion_tokens"] == 2
        completion = {"model": str(first.model), "prompt": "Hello", "max_tokens": 2, "stream": True}
        assert http.post("/v1/completions", json=completion).text.rstrip().endswith("data: [DONE]")

        idle.stop()
        warm = ask(text)
        assert tiers(warm) == (0, 0, 48)
        assert_same_output(warm, cold)
        busy.assert_idle()
