"""A short run of each simulator."""

import pytest
from simulation.kinds import GROUPS, KINDS
from simulation.sharing import SharingHybridSimulator
from simulation.simulator import Simulator, simulate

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


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS + GROUPS)
def test_more_seeds(kind):
    for seed in range(40, 240):
        simulate(seed, STEPS, kind, focus="audit" if seed % 2 and kind in KINDS else None)


@pytest.mark.parametrize(
    "kind, seed, focus",
    [
        pytest.param(SharingHybridSimulator, 352, None, id="queued pages take each other's host pages"),
        pytest.param(Simulator, 940, "audit", id="a shared read goes on where the prompts differ"),
        pytest.param(Simulator, 666, "audit", id="a read without a good page counts for storage"),
    ],
)
def test_rare_coincidences(kind, seed, focus):
    simulate(seed, STEPS, kind, focus=focus)


def test_a_seed_replays():
    def jobs(seed):
        return [
            (job.kind, job.device, job.host, job.good, job.began_s) for job in simulate(seed, STEPS).history
        ]

    assert jobs(1) == jobs(1) != jobs(2)
