"""Engines that share a controller in groups, and outlive it."""

import os
import select
import signal
import socket
import threading
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import msgpack
import pytest
import torch

from kvtier.actors import connect
from kvtier.actors.cli.controller import main
from kvtier.actors.controller import protocol
from kvtier.actors.controller.attacher import Attacher
from kvtier.actors.controller.client import greet
from kvtier.runtime import Cache, CacheError, KVSpec, Misuse
from kvtier.runtime.core.messages import Seat
from kvtier.runtime.operations import ListPins, SetStorage, SetTenants
from kvtier.runtime.pools import states
from kvtier.runtime.pools.pool import Pool
from kvtier.runtime.spec import StateSpec
from support import states as hybrid
from support.attached import PAGES, AttachedEngine, admitted, freeze_while_holding
from support.cluster import eventually, prompt
from support.engine import PAGE, SPEC, assert_idle, config, processes, serve
from support.ranks import Ranks

A, B = prompt(33), list(range(500, 533))
HYBRID = KVSpec.hybrid([SPEC], [StateSpec("ssm", (2, 50), "float32")])


@pytest.mark.parametrize("spec", [SPEC, KVSpec.mla(3, 8, "float32")], ids=["gqa", "mla"])
def test_engines_of_any_parallel_size_share_one_copy_with_each_other_and_the_store(
    controller, tmp_path, spec
):
    endpoint, _ = controller()
    for at, (tp, pp) in enumerate([(2, 2), (1, 1), (4, 1), (1, 2)]):
        with AttachedEngine(endpoint, spec, tp, pp, name=f"e{at}") as engine:
            assert engine.serve(A) == (32 * bool(at), 0)
            assert engine.cache.drain() == 0
            stats = assert_idle(engine.cache)
            assert stats["host"]["cached"] == 32
            assert stats["transfers"]["write"]["bytes"] == 32 * spec.token_bytes
            [row] = [row for row in stats["engines"] if row["is_own"]]
            assert (row["name"], row["ranks"], row["host_tokens"]) == (f"e{at}", tp * pp, 32)
            assert (row["prompt_tokens"], row["hit_tokens"]["host"]) == (33, 32 * bool(at))
    with Cache(spec, config(tmp_path), model_id="a") as cache:
        assert serve(cache, A, "a") == (0, 0, 32)


@pytest.mark.parametrize(
    "shards",
    [[HYBRID.shard(rank, 2) for rank in range(2)], [HYBRID, replace(HYBRID, layers=3, first_layer=2)]],
    ids=["alike", "stages that differ"],
)
def test_a_hybrids_ranks_resume_from_their_own_states(controller, shards):
    endpoint, _ = controller(max_total_tokens=128)
    kept = [[torch.randn(shard.states[0].shape)] for shard in shards]
    for source in None, "host", "storage":
        with AttachedEngine(endpoint, shards=shards) as engine, admitted(engine.cache, A) as lease:
            table, state = list(range(9)), list(range(20, 20 + engine.cache.spec.checkpoint_pages(32, PAGE)))
            if source is None:
                engine.compute(A, 0, table)
                for pool, tensors in zip(engine.pools, kept, strict=True):
                    states.write(pool, state, 32, tensors)
                assert (lease.save_from(table).wait(), lease.save_checkpoint(state, 32).wait()) == (32, 32)
                continue
            assert lease.cached_tokens_by_tier[source] == 32
            assert (lease.load_into(table[:8]).wait(), lease.load_checkpoint(state).wait()) == (32, 32)
            engine.compute(A, 32, table)
            for pool, tensors in zip(engine.pools, kept, strict=True):
                assert torch.equal(states.read(pool, state, 32)[0], tensors[0])
            assert engine.cache.drain() == 0
            engine.cache.flush()


@pytest.mark.parametrize("layers", [[SPEC], [SPEC, KVSpec.mha(1, 4, 2, "float32")]], ids=["alike", "mixed"])
def test_a_hybrid_finds_what_the_same_ranks_stored_without_a_controller(controller, tmp_path, layers):
    spec = KVSpec.hybrid(layers, HYBRID.states)
    with Ranks(tmp_path, spec, config(tmp_path), 2) as ranks:
        hybrid.serve(ranks.cache, A, ranks.everywhere)
    with AttachedEngine(controller()[0], spec, 2, model_id="m") as engine, admitted(engine.cache, A) as lease:
        pages = list(range(engine.cache.spec.checkpoint_pages(32, PAGE)))
        assert lease.cached_tokens_by_tier["storage"] == lease.load_checkpoint(pages).wait() == 32
        for rank, pool in enumerate(engine.pools):
            assert hybrid.same(states.read(pool, pages, 32), hybrid.states_at(pool.spec, A[:32], rank))


def test_a_save_ends_where_any_rank_rejects_a_page(controller):
    endpoint, _ = controller()
    with AttachedEngine(endpoint, tp=2, pp=2, is_good=lambda run: any(run)) as engine:
        with admitted(engine.cache, A) as lease:
            engine.compute(A, 0, list(range(9)))
            engine.pools[3].data[5] = 0
            assert lease.save_from(range(9)).wait() == 20
        assert engine.serve(A) == (20, 0)


def test_ranks_that_bring_their_own_pages_save_together_and_load_alone(controller):
    endpoint, _ = controller()
    with AttachedEngine(endpoint, tp=4, brings_pages=True) as engine:
        caches = [member.wait(30) for member in engine.members]
        tables = [list(range(rank, rank + 9)) for rank in range(4)]
        for start, end in (16, 32), (0, 16):  # the later pages first
            saves = []
            for rank, (cache, table) in enumerate(zip(caches, tables, strict=True)):
                engine.compute(A, 0, table, [rank])
                with admitted(cache, A[:end], limit=0) as lease:
                    saves.append(lease.save_from(table[start // PAGE : end // PAGE], start=start))
            assert [save.wait() for save in saves] == [16, 0, 16, 0]
        for rank, cache in enumerate(caches):
            with admitted(cache, A) as lease:
                assert lease.load_into(range(20, 28)).wait() == 32
                engine.compute(A, 32, list(range(20, 29)), [rank])
        assert_idle(caches[0])


def test_a_flush_and_new_weights_leave_other_engines_their_pages(controller):
    endpoint, _ = controller(hicache_storage_backend="none")
    with AttachedEngine(endpoint) as one, AttachedEngine(endpoint, tp=2) as other:
        one.serve(A), other.serve(A[:17]), other.serve(B)
        one.cache.flush()
        assert (other.serve(B), one.serve(A)) == ((32, 0), (16, 0))
        one.leader.set_model_id("b")
        one.world = "b"
        assert (one.serve(A), other.serve(A)) == ((0, 0), (32, 0))
        other.cache.flush()
        assert (one.serve(A), other.serve(A)) == ((32, 0), (0, 0))


@pytest.mark.parametrize("has_new_weights", [False, True])
def test_shared_pages_and_their_pins_go_once_all_their_users_have_dropped_them(controller, has_new_weights):
    endpoint, _ = controller(hicache_storage_backend="none")
    with (
        AttachedEngine(endpoint) as one,
        AttachedEngine(endpoint) as other,
        AttachedEngine(endpoint, model_id="c") as stranger,
    ):
        one.serve(A), other.serve(A), one.serve(B)
        assert one.cache.pin(A[:9], ttl_s=600) == 8
        assert [len(each.cache.submit(ListPins(salt="")).wait()) for each in (one, other, stranger)] == [
            1,
            1,
            0,
        ]
        for engine, left in (one, 8), (other, 0):
            engine.cache.set_model_id("b") if has_new_weights else engine.cache.flush()
            stats = stranger.cache.stats()
            assert stats["pinned_tokens"] == left
        assert stats["host"]["free"] == stats["host"]["capacity"]


def test_an_engines_pins_end_with_its_weights_though_another_keeps_those(controller):
    endpoint, _ = controller()
    with AttachedEngine(endpoint) as one, AttachedEngine(endpoint) as other:
        for engine, tokens in (one, A[:17]), (other, B[:9]):
            engine.serve(tokens), engine.cache.pin(tokens, ttl_s=600)
        one.cache.set_model_id("b")
        assert (other.cache.stats()["pinned_tokens"], other.serve(A)) == (8, (16, 0))


def test_a_tenant_of_two_servers_has_the_shorter_of_their_time_limits(controller):
    endpoint, _ = controller()
    with AttachedEngine(endpoint) as strict, AttachedEngine(endpoint) as lax:
        for engine, ttl_s in (strict, 1), (lax, None):
            engine.cache.submit(SetTenants(tenants={"t": {"ttl_s": ttl_s}}, keeps_others=True)).wait()
        with admitted(lax.cache, A, tenant="t") as lease:
            assert lease.save_from(range(9)).wait() == 32
        eventually(lambda: assert_idle(lax.cache)["host"]["cached"] == 0, 20)


def test_one_ranks_new_weights_do_not_rename_the_old_pages_that_another_brings(controller):
    with AttachedEngine(controller()[0], KVSpec.mla(3, 8, "float32"), tp=2, brings_pages=True) as engine:
        writer, ahead = (member.wait(30) for member in engine.members)
        ahead.set_model_id("b")
        engine.compute(A, 0, list(range(9)))
        with admitted(writer, A) as lease:
            assert lease.save_from(range(9)).wait() == 32
        with admitted(ahead, A) as lease:
            assert lease.cached_tokens == 0


def start_again(endpoint, tmp_path):
    arguments = ["--endpoint", endpoint, "--config", str(tmp_path / "controller.json")]
    (process := processes.Process(target=main, args=(arguments,))).start()
    return process


def mapped_pools():
    return Path("/proc/self/maps").read_text().count("memfd:kvtier-pool")


def test_an_engine_outlives_its_controller_and_keeps_none_of_its_memory(controller, tmp_path):
    endpoint, process = controller()
    before, changes = mapped_pools(), []
    with AttachedEngine(endpoint, tp=2, on_change=changes.append) as engine:
        engine.leader.set_model_id("b")
        engine.world = "b"
        engine.serve(A)
        first = engine.cache
        assert first.drain() == 0
        lease = admitted(first, A)
        process.kill()
        eventually(lambda: changes.count(None) == 3)
        assert engine.leader.client is None and mapped_pools() <= before
        with pytest.raises(CacheError):
            lease.load_into(range(8))
        lease.close()
        process = start_again(endpoint, tmp_path)
        try:
            assert engine.serve(A) == (0, 32)
            assert engine.cache.epoch == engine.members[0].wait(30).epoch != first.epoch
        finally:
            process.kill()


def test_pages_that_came_through_a_codec_cannot_reach_the_next_controllers_exact_store(controller, tmp_path):
    endpoint, process = controller()
    with AttachedEngine(endpoint) as engine, AttachedEngine(endpoint, drops_lossy_pages=True) as clean:
        engine.cache.submit(SetStorage(settings={}, option_changes={"codec": "int8"})).wait()
        eventually(lambda: all(each.wait(30).is_lossy for each in (*engine.members, *clean.members)))
        process.kill()
        process.join()
        process = start_again(endpoint, tmp_path)
        try:
            eventually(lambda: "through a codec; restart it" in engine.leader.error)
            assert engine.leader.client is None and clean.serve(A) == (0, 0)
        finally:
            process.kill()


def test_no_load_arrives_from_a_controller_that_wakes_after_it_was_given_up(controller, monkeypatch):
    endpoint, process = controller()
    with AttachedEngine(endpoint, tp=2) as engine:
        engine.serve(A)
        lease, epoch = admitted(cache := engine.cache, A), cache.epoch
        engine.pools[0].data.zero_()
        os.kill(process.pid, signal.SIGSTOP)
        try:
            load = lease.load_into(range(8))
            cache._patience_s = 0.5  # so the leader gives up long before its ranks would
            with pytest.raises(CacheError, match="has been silent"):
                load.wait()
            for member in engine.members:
                member.end(epoch)
        finally:
            os.kill(process.pid, signal.SIGCONT)
        assert assert_idle(engine.cache) and engine.cache.epoch != epoch
        assert not engine.pools[0].data.any()
        assert engine.serve(A) == (32, 0)


def test_a_frozen_engine_loses_its_leases_and_attaches_again_when_it_wakes(controller):
    endpoint, _ = controller()
    with AttachedEngine(endpoint) as other:
        (process := processes.Process(target=freeze_while_holding, args=(endpoint,))).start()
        try:
            eventually(lambda: "\tT" in Path(f"/proc/{process.pid}/status").read_text())
            assert len(assert_idle(other.cache)["engines"]) == 1
            os.kill(process.pid, signal.SIGCONT)
            process.join(30)
            assert process.exitcode == 0
        finally:
            process.kill()


def test_clients_that_are_stuck_in_their_greetings_delay_no_other(controller):
    endpoint, _ = controller()
    with AttachedEngine(endpoint) as first, ExitStack() as stack:
        first.serve(A)
        stuck = [stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(40)]
        for each in stuck:
            each.connect(protocol.control_path(endpoint))
        with AttachedEngine(endpoint) as engine:
            assert engine.serve(A) == (32, 0)
        assert not select.select(stuck, [], [], 0)[0], "it had to wait until they were given up"


def test_a_group_is_usable_only_while_it_is_whole(controller):
    endpoint, _ = controller()
    with AttachedEngine(endpoint, tp=2, group="g") as engine:
        engine.serve(A)
        engine.members[1].close()
        eventually(lambda: "not all" in engine.leader.error)
        assert engine.leader.client is None
        seat = {"group": "g", "rank": 1, "tensors": engine.pools[1].layers}
        with Attacher(endpoint, engine.shards, PAGE, model_id="a", name="test", **seat):
            assert engine.serve(A) == (32, 0)
            with admitted(engine.cache, A) as lease, pytest.raises(Misuse, match=f"engine's {PAGES}"):
                lease.load_into([PAGES])


def frame(*fields):
    return len(data := msgpack.packb(fields)).to_bytes(4) + data


@pytest.mark.parametrize("version", [1, protocol.VERSION + 1])
def test_a_client_of_another_version_can_read_why_it_is_refused(controller, version):
    endpoint, _ = controller()
    with connect(endpoint, SPEC, model_id="a"), socket.socket(socket.AF_UNIX) as control:
        control.connect(protocol.control_path(endpoint))
        control.sendall(frame(version, 0, [["Hello", {"spec": None, "model_id": "a", "has_tensors": False}]]))
        sent_as, _, [[kind, fields]] = msgpack.unpackb(control.makefile("rb").read()[4:])
    assert (sent_as, kind, fields["misuse"]) == (1, "Unwelcome", True)
    assert fields["reason"] == protocol.mismatch(version, protocol.VERSION)


@pytest.mark.parametrize("version", [1, protocol.VERSION + 1])
def test_a_controller_of_another_version_is_named_as_such(tmp_path_factory, version):
    endpoint = f"ipc://{tmp_path_factory.mktemp('c')}/c"

    def refuse():
        with listener.accept()[0] as control:
            protocol.receive_greeting(control)
            if version > 1:  # the first only hangs up
                control.sendall(
                    frame(1, 0, [["Unwelcome", {"reason": "", "misuse": True, "version": version}]])
                )

    with socket.create_server(protocol.control_path(endpoint), family=socket.AF_UNIX) as listener:
        threading.Thread(target=refuse).start()
        with pytest.raises(
            (Misuse, CacheError), match=f"the controller version {version}; run the same release"
        ):
            connect(endpoint, SPEC, model_id="a")


def test_an_impossible_seat_is_refused_and_harms_no_other_engine(controller):
    endpoint, _ = controller()
    with AttachedEngine(endpoint) as engine:
        engine.serve(A)
        object.__setattr__(seat := Seat("odd"), "rank", 7)
        with pytest.raises(Misuse, match="rank 7 is not one of 1"):
            greet(endpoint, protocol.Hello(SPEC, "a", True, seat=seat), 0)
        assert engine.serve(A) == (32, 0)


@pytest.mark.parametrize(
    "shards, options, complaint",
    [
        ([SPEC, SPEC], {"group": "g"}, "each head once"),
        ([SPEC.shard(1, 2)], {}, "each head once"),
        ([], {}, "a KVSpec for each rank"),
        ([SPEC], {"rank": 1}, "one of 1 ranks"),
        ([SPEC], {"rank": None, "tensors": None}, "need a group"),
        ([replace(SPEC, layers=3)], {}, "3 layers"),
    ],
)
def test_mistakes_are_refused_at_once(shards, options, complaint):
    options = {"tensors": Pool.allocate(SPEC, PAGE, 1).layers} | options
    with pytest.raises(ValueError, match=complaint):
        Attacher("ipc:///nowhere", shards, PAGE, model_id="a", name="test", **options)
