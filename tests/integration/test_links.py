"""Two machines under the stock torchrun, on a link with delay that gets cut.

Replicas on such links need a Valkey, and are in tests/backends/real/test_links.py.
"""

import contextlib
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.cluster import Cluster, assert_same_output, eventually, prompt, tiers
from support.network import HostedCluster, network

pytestmark = pytest.mark.slow

DELAY_S = 0.005
LOST = "another machine has not answered for 12 s, which is the --node-timeout"


@contextlib.contextmanager
def two_nodes(folder, restarts, **split):
    """Each has a store of its own. No interface is named, and the host name leads to neither."""
    with network(2, DELAY_S) as hosts:
        nodes = [
            HostedCluster(host, folder, store={"path": folder / host.address}, port=30000, **split)
            for host in hosts
        ]
        try:
            for number, node in enumerate(nodes):
                flags = f"""--nnodes=2 --nproc-per-node=1 --node-rank={number} --max-restarts={restarts}
                    --master-addr={hosts[0].address} --master-port=29500 --no-python"""
                torchrun = [sys.executable, "-P", "-m", "torch.distributed.run", f"--log-dir={folder}/logs"]
                node.command = [*torchrun, *flags.split(), *Cluster.command, "--node-timeout=12"]
                node.spawn()
            nodes[0].wait_ready()
            yield nodes
        finally:
            print(*(node.log for node in nodes), sep="\n")


@pytest.fixture(scope="module")
def uncached(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("plain"), disable_radix_cache=True) as plain:
        return plain.generate(prompt(200))


def assert_stored(head, uncached):
    reply = head.generate(prompt(200))
    assert tiers(reply) == (0, 0, 192)
    assert_same_output(reply, uncached)
    head.assert_idle()


def test_a_group_waits_out_a_short_cut_and_starts_again_after_a_long_one(tmp_path, uncached):
    with two_nodes(tmp_path, restarts=1, tp_size=2) as (head, other), ThreadPoolExecutor() as pool:
        other.host.is_cut = True
        waiting = pool.submit(head.generate, prompt(200))
        time.sleep(1)
        assert not waiting.done()
        other.host.is_cut = False
        assert_same_output(waiting.result(), uncached)
        head.drain()
        head.flush()
        assert_stored(head, uncached)

        pid = head.pids("scheduler")[0]
        other.host.is_cut = True
        assert head.post("/generate", {"input_ids": prompt(50, seed=1)}).status_code == 503
        eventually(lambda: LOST in head.log and LOST in other.log)
        eventually(lambda: head.log.count("waiting for the other machines") == 2)
        other.host.is_cut = False
        head.wait_replaced("scheduler", pid)
        assert_stored(head, uncached)


def test_idle_machines_that_are_cut_off_both_end_and_say_why(tmp_path, uncached):
    with two_nodes(tmp_path, restarts=0, pp_size=2) as (head, other):
        assert_same_output(head.generate(prompt(200)), uncached)
        head.drain()
        head.flush()
        assert_stored(head, uncached)

        other.host.is_cut = True
        for node in (head, other):
            assert node.process.wait(60) == 1
            assert LOST in node.log
            eventually(lambda node=node: not node.host.processes())
