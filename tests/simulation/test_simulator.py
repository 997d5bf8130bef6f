"""A short run of the simulator, and proof that it notices faults."""

import pytest
from simulation.hybrid import HybridSimulator
from simulation.sharing import SharingHybridSimulator, SharingSimulator
from simulation.simulator import Simulator, simulate

from kvtier.runtime.core.admission import Admission
from kvtier.runtime.core.attachment import Attachment
from kvtier.runtime.core.backlog import Backlog
from kvtier.runtime.core.checkpoints import Checkpoints
from kvtier.runtime.core.jobs import Kind
from kvtier.runtime.core.leases import Lease
from kvtier.runtime.core.resuming import Resuming, Routes
from kvtier.runtime.core.saving import Saving
from kvtier.runtime.core.state import State
from kvtier.runtime.core.touches import Touches
from kvtier.runtime.core.transfers import Transfers

STEPS = 400
KINDS = [Simulator, HybridSimulator, SharingSimulator, SharingHybridSimulator]


@pytest.mark.parametrize("kind", KINDS)
def test_no_hit_is_wrong_no_lease_is_stuck_and_nothing_leaks(kind):
    hits = [simulate(seed, STEPS, kind).hits for seed in range(40)]
    least = 20 if kind is SharingHybridSimulator else 100  # few checkpoints outlast its ttls and clears
    assert all(sum(tier) > least for tier in zip(*hits, strict=True))


@pytest.mark.slow
def test_more_seeds():
    for seed in range(40, 240):
        for kind in KINDS:
            simulate(seed, STEPS, kind)


def test_a_seed_replays():
    def jobs(seed):
        return [
            (job.kind, job.device, job.host, job.good, job.began_s) for job in simulate(seed, STEPS).history
        ]

    assert jobs(1) == jobs(1) != jobs(2)


def believe_a_failed_transfer(real, self, job, good, ended):
    real(self, job, job.count if ended else good, ended)


def free_the_pages_of_a_cancelled_read_at_once(real, self, job):
    if job.kind is Kind.PREFETCH and not job.cancelled:
        self.tiers.host.give(job.host[job.good :])
    real(self, job)


def load_pages_in_the_wrong_order(real, self, nodes, device):
    job = real(self, nodes, device)
    job.host.reverse()
    return job


def ignore_the_tenant(real, self, key, *arguments, **options):
    key.marks[0] = b""
    return real(self, key, *arguments, **options)


def forget_duplicates_at_close(real, self, lease):
    del lease.duplicates[:]
    real(self, lease)


def forget_to_wake_leases_that_lack_pages(real, self, lease):
    pass


def credit_the_device_with_every_hit(real, self):
    return self.cached, 0, 0


def end_a_drain_while_pages_are_queued(real, self, ticket):
    return not self._transfers.pages_in_flight[Kind.BACKUP]


def lose_pages_without_counting(real, self, node):
    self.remove(node)


def tell_storage_of_no_hit(real, self, nodes, end):
    pass


def look_at_the_last_page_too(real, self, key, limit, *options, **purpose):
    return real(self, key, len(key.data) if purpose else limit, *options, **purpose)


def clear_with_writes_in_flight(real, self):
    self._swapped_at = float("inf")
    real(self)


def keep_lossy_pages_for_an_exact_store(real, self):
    return False


def give_a_full_store_nothing(real, self, node):
    return real(self, node) and not self.is_choosy


def take_the_state_of_the_boundary_before(real, self, resume, page):
    return real(self, resume, page if self._options.paged else max(1, page - 1))


def give_up_instead_of_falling_back(real, self, lease, resume, reached):
    real(self, lease, resume, 0)


def let_go_of_a_checkpoint_before_it_is_read(real, self, lease, resume):
    real(self, lease, resume)
    if self._options.device_pages:
        self.let_go(lease, resume)


@pytest.mark.parametrize(
    "owner, method, fault, complaint",
    [
        (Transfers, "report", believe_a_failed_transfer, "wrong page|source changed|untrue|not stored"),
        (Transfers, "cancel", free_the_pages_of_a_cancelled_read_at_once, "host page is in one place"),
        (Transfers, "load", load_pages_in_the_wrong_order, "sources stay"),
        (State, "open", ignore_the_tenant, "wrong page|untrue"),
        (State, "close", forget_duplicates_at_close, "device page is in one place"),
        (Admission, "_wait_for_pages", forget_to_wake_leases_that_lack_pages, "will wake"),
        (Lease, "tiers", credit_the_device_with_every_hit, "untrue"),
        (Saving, "drained", end_a_drain_while_pages_are_queued, "drain ended early|in use is not stored"),
        (Backlog, "lose", lose_pages_without_counting, "drain ended early"),
        (Touches, "used", tell_storage_of_no_hit, "in use is not stored"),
        (State, "open", look_at_the_last_page_too, "lookup disagrees"),
        (Attachment, "step", clear_with_writes_in_flight, "come back"),
        (Attachment, "_ends_lossiness", keep_lossy_pages_for_an_exact_store, "a lossy page"),
        (Backlog, "is_due", give_a_full_store_nothing, "in use is not stored"),
        (Routes, "hash_at", take_the_state_of_the_boundary_before, "wrong|untrue"),
        (Resuming, "fall_back", give_up_instead_of_falling_back, "too short"),
        (Checkpoints, "admitted", let_go_of_a_checkpoint_before_it_is_read, "wrong checkpoint"),
    ],
    ids=lambda value: value.__name__ if callable(value) else "",
)
def test_a_planted_fault_is_caught(monkeypatch, owner, method, fault, complaint):
    real = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments, **options: fault(real, *arguments, **options))
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(300):
            simulate(seed, STEPS, HybridSimulator if owner in (Routes, Resuming, Checkpoints) else Simulator)
