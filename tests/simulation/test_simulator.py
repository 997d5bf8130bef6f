"""A short run of each simulator."""

import pytest
from simulation.kinds import GROUPS, KINDS, WITH_PEERS
from simulation.simulator import simulate

STEPS = 400


@pytest.mark.parametrize("kind", KINDS)
def test_no_hit_is_wrong_no_lease_is_stuck_and_nothing_leaks(kind):
    hits = [simulate(seed, STEPS, kind).hits for seed in range(40)]
    assert all(sum(tier) > 100 for tier in zip(*hits, strict=True))


def test_engines_that_join_leave_and_freeze_in_groups_harm_no_other():
    _, host, storage = map(
        sum, zip(*(simulate(seed, STEPS, *GROUPS).hits for seed in range(40)), strict=True)
    )
    assert host > 1000 and storage > 20


@pytest.mark.parametrize("kind", WITH_PEERS)
def test_peers_get_what_they_may_have_and_nothing_else(kind):
    runs = [simulate(seed, STEPS, kind) for seed in range(50)]
    assert sum(run.served_pages for run in runs) > 30 and sum(run.pulled_pages for run in runs) > 30


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS + GROUPS + WITH_PEERS[:1])
def test_more_seeds(kind):
    for seed in range(40, 240):
        simulate(seed, STEPS, kind, focus="audit" if seed % 2 and kind in KINDS else None)


def test_a_seed_replays():
    def jobs(seed):
        return [
            (job.kind, job.device, job.host, job.good, job.began_s) for job in simulate(seed, STEPS).history
        ]

    assert jobs(1) == jobs(1) != jobs(2)
