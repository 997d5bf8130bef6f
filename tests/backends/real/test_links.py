"""Replicas on one Valkey, each on a machine of its own, on links with delay that get cut."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.cluster import Cluster, assert_same_output, eventually, prompt, tiers
from support.network import HostedCluster, network
from support.store_servers import Valkey

pytestmark = pytest.mark.slow

DELAY_S = 0.01
COLD, STORED = (0, 0, 0), (0, 0, 192)
SEEDS = itertools.count()


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("links")
    with network(3, DELAY_S) as (center, *hosts), contextlib.ExitStack() as stack:
        with center.inside():
            valkey = stack.enter_context(Valkey(folder, address=center.address))
        settings = {
            "max_total_tokens": 1 << 15,  # nothing is evicted
            "hicache_storage_backend": "valkey",
            "hicache_storage_backend_extra_config": valkey.options | {"prefetch_threshold": 0},
        }
        replicas = [stack.enter_context(HostedCluster(host, folder, **settings)) for host in hosts]
        yield center, replicas, stack.enter_context(Cluster(folder, disable_radix_cache=True))


@pytest.fixture
def ask(running):
    """Checks a replica's output, and returns the tiers that served it."""
    center, replicas, plain = running

    def ask(replica, seed):
        reply = replica.generate(prompt(200, seed))
        assert_same_output(reply, plain.generate(prompt(200, seed)))
        return tiers(reply)

    yield ask
    center.is_cut = False
    for replica in replicas:
        replica.host.is_cut = False
        print(replica.log)
    for replica in replicas:
        assert replica.assert_idle()["storage"]["corrupt"] == 0


def shares(ask, writer, reader):
    """Whether a new prompt gets from one to the other."""
    seed = next(SEEDS)
    assert ask(writer, seed) == COLD
    writer.drain()
    return ask(reader, seed) == STORED


def test_replicas_hit_what_the_other_has_stored(running, ask):
    _, replicas, _ = running
    for writer, reader in itertools.permutations(replicas):
        assert shares(ask, writer, reader)
        assert reader.stats()["storage"]["errors"] == 0


def test_a_replica_that_is_cut_off_serves_on_and_then_shares_again(running, ask):
    _, (lonely, other), _ = running
    theirs, *own = itertools.islice(SEEDS, 4)
    lonely.host.is_cut = True
    assert ask(other, theirs) == COLD
    other.drain()
    other.flush()
    assert ask(other, theirs) == STORED
    for seed in (theirs, *own):
        assert ask(lonely, seed) == COLD
    assert ask(lonely, own[-1]) == (199, 0, 0)
    assert lonely.get("/health").status_code == 200
    assert not lonely.assert_idle()["storage"]["healthy"]

    lonely.host.is_cut = False
    eventually(lambda: shares(ask, other, lonely) and shares(ask, lonely, other))
    assert lonely.stats()["storage"]["healthy"]
    assert ask(lonely, own[-1]) == (199, 0, 0)
    lonely.drain()
    assert ask(other, own[-1]) == STORED, "what could not be written is written at its next use"


def test_the_store_is_cut_off_under_traffic(running, ask):
    center, replicas, _ = running
    seeds = list(itertools.islice(SEEDS, 24))

    def both(turn):
        """One replica writes a prompt, and the other reads an earlier one."""
        if turn == 14:
            center.is_cut = True
        ask(replicas[0], seeds[turn])
        ask(replicas[1], seeds[turn - 4])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(both, range(4, len(seeds))))
    for replica in replicas:
        assert replica.assert_idle()["storage"]["errors"]

    center.is_cut = False
    eventually(lambda: shares(ask, *replicas) and shares(ask, *replicas[::-1]))
