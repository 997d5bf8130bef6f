"""What a full store is told to keep."""

from random import Random

import numpy as np
import pytest

from kvtier.actors.replay.player import serve
from kvtier.actors.replay.store import Store
from kvtier.runtime import operations as ops
from kvtier.runtime.core.eviction.adaptive import Adaptive
from kvtier.runtime.core.jobs import Kind
from kvtier.runtime.core.options import CoreOptions
from kvtier.runtime.core.state import CoreState
from kvtier.runtime.retention import Retention
from support.checkpoint_rig import CheckpointRig
from support.core_rig import Rig, pack, prompt


def scans(count, seed=0):
    """A third are of 30 prompts that return, and the others never do."""
    random = Random(seed)
    for turn in range(count):
        yield prompt(random.randrange(30) if turn % 3 == 0 else 1000 * (1 + seed) + turn, 5)


class Instance:
    def __init__(self, store, policy="adaptive"):
        options = CoreOptions(1, 10, 8, True, eviction_policy=policy, storage=True, prefetch_threshold=0)
        self.store, self.state = store, CoreState(options)

    def play(self, prompts):
        """The hit rate. A request takes a second."""
        hits = []
        for tokens in prompts:
            self.state.context.now_s += 1
            self.state.expire()
            hits.append(serve(self.state, pack(tokens), 0, store=self.store).cached / 4)
        return np.mean(hits)


def test_a_full_store_keeps_what_returns_and_is_written_less():
    lru, ours = Instance(Store(200), "lru"), Instance(Store(200))
    for instance in (lru, ours):
        instance.play(scans(900))
        instance.store.written_pages = 0
    assert lru.play(scans(300, 1)) < 0.2 and ours.play(scans(300, 1)) > 0.3
    assert ours.store.written_pages < lru.store.written_pages / 4
    assert ours.state.write_admission.skipped_pages > 900 and lru.state.write_admission.skipped_pages == 0


def test_a_store_with_room_takes_everything():
    ours = Instance(Store(10**6))
    ours.play(scans(900))
    assert ours.store.written_pages == 5 * len({tuple(tokens) for tokens in scans(900)})
    assert ours.state.write_admission.skipped_pages == 0


def test_where_nothing_returns_nothing_is_skipped():
    """Another instance may be the one that reads them."""
    ours = Instance(Store(200))
    ours.play(prompt(number, 5) for number in range(900))
    assert ours.store.written_pages == 4500


def test_it_writes_again_once_new_prompts_return():
    def pairs():
        return (prompt(10**5 + turn // 16 * 8 + turn % 8, 5) for turn in range(400))

    ours = Instance(Store(200))
    ours.play(scans(900))
    assert 0 < ours.play(pairs()) < 0.5
    later = [[token + 10**8 for token in tokens] for tokens in pairs()]
    assert ours.play(later) > 0.49


def learned():
    ours = Instance(Store(200))
    ours.play(scans(900))
    return ours.state.tiers.policy.hazard


def test_what_was_learned_comes_back_from_its_dump():
    old, new = learned(), Adaptive(1).hazard
    assert new.load(old.dump()) and new.dump() == old.dump() and len(old.dump()) < 32 << 10
    assert new.worth == old.worth and new.price(40) == pytest.approx(old.price(40))
    assert not old.load(old.dump())


def test_a_dump_that_is_damaged_is_passed_over_or_does_no_harm():
    dump, random = learned().dump(), Random(0)
    assert not any(Adaptive(1).hazard.load(bad) for bad in (b"", dump[:-1], dump * 9, b"\xff" * len(dump)))
    for _ in range(12):
        data, ours = bytearray(dump), Instance(Store(200))
        data[random.randrange(3, len(data), 4)] = random.randrange(256)
        ours.state.write_admission.load_policy(bytes(40) + data)
        with np.errstate(over="raise", invalid="raise"):
            assert 0 <= ours.play(scans(140)) < 1 / 3


def full(kind=Rig, keep=0.25, **options):
    """A rig that has heard that its store evicts after 100 s, and finds all pages worth `keep`."""
    rig = kind(device_pages=32, host_pages=32, storage=True, eviction_policy="adaptive", **options)
    rig.retention, rig.state.write_admission._keep = Retention(100, True), lambda rows, weight=1: keep
    rig.serve(prompt(9, 2))
    rig.history.clear()
    return rig


def credits(rig, kind):
    return {job.credit_s for job in rig.history if job.kind is kind}


def test_a_backup_waits_for_the_close_and_has_the_credit_and_so_has_a_touch():
    rig = full()
    request = rig.admit(rig.open(prompt(1, 4)))
    rig.wait(request)
    rig.commit(request)
    rig.run()
    assert credits(rig, Kind.BACKUP) == set()
    rig.close(request)
    assert rig.drain() == 0
    rig.flush()
    assert rig.serve(prompt(1, 4)) == (0, 0, 4) and rig.drain() == 0
    assert credits(rig, Kind.BACKUP) == credits(rig, Kind.TOUCH) == {-75}


def test_a_skipped_page_is_no_loss_and_is_written_once_there_is_room():
    rig = full(keep=0)
    rig.serve(prompt(1, 4))
    assert rig.drain() == 0 and not credits(rig, Kind.BACKUP) and rig.state.write_admission.skipped_pages == 4
    rig.retention = None
    rig.set_storage(False)
    rig.set_storage(True)
    rig.serve(prompt(1, 4))
    assert credits(rig, Kind.BACKUP) == {0}
    assert rig.restarted().serve(prompt(1, 4)) == (0, 0, 4)


def test_a_full_store_gets_a_requests_checkpoint_with_its_pages():
    rig = full(CheckpointRig, checkpoint_pages=(2,))
    rig.serve(prompt(1, 5))
    assert rig.drain() == 0 and credits(rig, Kind.BACKUP) == {-75}
    assert rig.restarted().serve(prompt(1, 6))[2] >= 4


def stored_pages(rig, tokens):
    return rig.restarted().operate(ops.Lookup, [*tokens, 0])["storage"]


def warm(rig, how, tokens, **options):
    """A request for the prompt, which is warmed by that request or by an operation after it."""
    rig.serve(tokens, always_store=how == "request", **options)
    if how == "hit":
        rig.serve(tokens, always_store=True, **options)
    elif how == "prefetch":
        rig.operate(ops.Prefetch, tokens)
    elif how == "pin":
        rig.operate(ops.Pin, tokens, ttl_s=60)


WARMINGS = pytest.mark.parametrize("how", ["request", "hit", "prefetch", "pin"])


@WARMINGS
@pytest.mark.parametrize("kind, options", [(Rig, {}), (CheckpointRig, {"checkpoint_pages": (2,)})])
def test_a_full_store_gets_what_is_warmed_on_purpose_without_a_credit(kind, options, how):
    rig = full(kind, keep=0, **options)
    warm(rig, how, prompt(1, 4))
    assert rig.drain() == 0 and credits(rig, Kind.BACKUP) == {0}
    assert stored_pages(rig, prompt(1, 4)) == 4


@WARMINGS
@pytest.mark.parametrize("write_policy", ["write_back", "write_through_selective"])
def test_no_write_policy_holds_back_what_is_warmed(write_policy, how):
    rig = Rig(device_pages=32, host_pages=32, storage=True, write_policy=write_policy)
    rig.serve(prompt(2, 4))
    warm(rig, how, prompt(1, 4))
    assert rig.drain() == 0
    assert [stored_pages(rig, prompt(name, 4)) for name in (1, 2)] == [4, 0]


@WARMINGS
def test_warming_keeps_a_private_prompt_out_of_the_store(how):
    rig = full(keep=0)
    warm(rig, how, prompt(1, 4), store=False)
    assert rig.drain() == 0 and stored_pages(rig, prompt(1, 4)) == 0


@WARMINGS
def test_warming_stores_again_what_the_store_has_dropped(how):
    rig = full(keep=0)
    rig.serve(prompt(1, 4), always_store=True)
    rig.drain()
    rig.stores[0].clear()
    warm(rig, how, prompt(1, 4))
    assert rig.drain() == 0 and stored_pages(rig, prompt(1, 4)) == 4


def test_each_skipped_token_is_reported_by_one_drain():
    rig = full(keep=0)
    rig.drain()
    rig.serve(prompt(1, 4))
    rig.serve(prompt(2, 3), always_store=True)
    drains = [ops.Drain(id=1001, tallies=False), *(ops.Drain(id=n, itemized=True) for n in (1002, 1003))]
    for drain in drains:
        rig.send(drain)
    assert [rig.result(drain.id) for drain in drains] == [
        0,
        {"lost_tokens": 0, "skipped_tokens": 4},
        {"lost_tokens": 0, "skipped_tokens": 0},
    ]
