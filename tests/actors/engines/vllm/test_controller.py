"""The connector on a machine's controller, under vLLM's own scheduler and worker hooks."""

import contextlib
import random

import pytest
import torch

from support.engines.vllm_stand_in import (
    Engine,
    expected_output,
    held,
)  # first, as it sets vLLM's environment

# isort: split
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope
from vllm.v1.request import RequestStatus

from kvtier.actors import connect
from kvtier.actors.controller import attacher
from kvtier.actors.engines.vllm import links
from kvtier.actors.engines.vllm.worker import WorkerCache
from kvtier.runtime import KVSpec
from support.cluster import eventually, prompt
from support.machine_controller import MachineController
from support.models import tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), architectures=["HashForCausalLM"])


@pytest.fixture(scope="module")
def controller():
    with MachineController() as controller:
        yield controller.start()


@pytest.fixture
def start(model, tmp_path, controller, request):
    """Makes engines that share their pages with this test's others, and by default wait until attached."""

    def start(blocks=32, endpoint=controller.endpoint, **options):
        extra = {"model_id": request.node.name} | ({"controller": endpoint} if endpoint else {})
        options = {"async_scheduling": True, "num_gpu_blocks_override": blocks, "extra": extra} | options
        engine = Engine(model, tmp_path, **options)
        return attached(engine) if endpoint == controller.endpoint else engine

    return start


def attached(engine):
    eventually(lambda: engine.link.client)
    return engine


def thaw_when_the_worker_waits(monkeypatch, thaw):
    end = WorkerCache.end_attachment
    monkeypatch.setattr(WorkerCache, "end_attachment", lambda *given: thaw.set() or end(*given))


@pytest.mark.parametrize("options", [{}, {"layout": "BLHNC"}, {"kernel_block": 4}], ids=str)
def test_an_engine_that_restarts_finds_its_pages_in_memory(start, options):
    with start(**options) as engine:
        assert engine.generate(prompt(100)) == {}
        assert engine.generate(prompt(70) + prompt(20, seed=1)) == {"host": 64}
    with start(**options) as engine:
        assert engine.generate(prompt(120)) == {"host": 96}


def test_it_computes_while_the_controller_is_absent_or_dead_and_then_attaches(start, monkeypatch):
    monkeypatch.setattr(links, "_FIRST_ATTACHMENT_S", 0)
    with MachineController() as other, start(endpoint=other.endpoint) as engine:
        for _ in range(2):
            assert [engine.generate(prompt(40)) for _ in range(2)] == [{}, {}]
            early = engine.add(prompt(100, seed=1), 20)
            engine.run(until=lambda early=early: early.num_computed_tokens)
            other.start()
            attached(engine).run()
            assert [engine.generate(prompt(40)) for _ in range(2)] == [{}, {"host": 32}]

            requests = [early, engine.add(prompt(100), 20), engine.add(prompt(100, seed=2), 20)]
            engine.step()
            other.kill()
            eventually(lambda: not engine.link.client)
            engine.run()
            for request in requests:
                engine.check(request)


def test_a_controller_that_wakes_neither_loads_nor_saves_blocks_that_were_reused(
    start, controller, monkeypatch
):
    monkeypatch.setattr(attacher, "CONTROLLER_PATIENCE_S", 2.0)
    with start(blocks=20) as engine, contextlib.ExitStack() as freeze:
        engine.generate(prompt(100))
        engine.scheduler.reset_prefix_cache()
        unsaved = engine.add(prompt(40, seed=1), 1)
        engine.run(until=unsaved.is_finished)

        plan = engine.connector._requests.plan_load
        engine.connector._requests.plan_load = lambda *given: (
            freeze.enter_context(controller.frozen()) or plan(*given)
        )
        requests = [engine.add(prompt(100))]
        engine.run(until=lambda: requests[0].status == RequestStatus.WAITING_FOR_REMOTE_KVS)
        del engine.connector._requests.plan_load
        requests += [engine.add(prompt(150, seed), 40) for seed in (2, 3)]
        engine.run(until=lambda: requests[-1].num_output_tokens)
        assert not engine.link.client
        freeze.close()
        attached(engine).run()
        for request in requests:
            engine.check(request)
        assert engine.generate(prompt(100)) == {"host": 96}
        engine.generate(prompt(40, seed=1))  # Whether or not that save came in time, its KV is checked.


def test_no_step_writes_to_blocks_while_a_load_that_was_given_up_runs(start, monkeypatch):
    with start() as engine:
        engine.generate(prompt(100))
        engine.scheduler.reset_prefix_cache()
        with held("to_device") as thaw:
            thaw_when_the_worker_waits(monkeypatch, thaw)
            request = engine.add(prompt(100))
            engine.run(until=lambda: thaw.is_awaited)
            engine.link.give_up_saves()
            engine.run(until=lambda: request.status == RequestStatus.RUNNING)
            assert thaw.is_set()
        attached(engine).run()
        engine.check(request)


def test_a_stuck_save_ends_the_attachment_and_costs_no_other_page(start, monkeypatch):
    with start(blocks=13) as engine:
        engine.generate(prompt(40, seed=2))
        with held("to_host") as thaw, monkeypatch.context() as patch:
            patch.setattr(links.ControllerLink, "stuck_save_s", 0.05)
            thaw_when_the_worker_waits(patch, thaw)
            first = engine.add(prompt(100), 1)
            engine.run(until=lambda: first.is_finished() and thaw.is_awaited)
            second = engine.add(prompt(190, seed=1), 1)
            engine.run(until=second.is_finished)
            assert thaw.is_set()
        attached(engine).run()
        assert engine.generate(prompt(40, seed=2)) == {"host": 32}
        assert engine.generate(prompt(100)) == {}


def test_crowded_traffic_with_aborts_and_lost_attachments(start):
    generator, requests, epochs = random.Random(0), [], set()
    with start(blocks=20) as engine:
        for number in range(60):
            tokens = prompt(generator.randrange(1, 120), generator.randrange(6))
            requests.append(engine.add(tokens, generator.randrange(1, 50)))
            for _ in range(generator.randrange(12)):
                if engine.scheduler.has_requests():
                    engine.step()
            if generator.random() < 0.2:
                victim = generator.choice(requests[-4:])
                engine.scheduler.finish_requests(victim.request_id, RequestStatus.FINISHED_ABORTED)
            if number % 12 == 5:
                epochs.add(eventually(lambda: engine.link.client).epoch)
                engine.link.give_up_saves()
            elif number % 12 == 7:
                attached(engine)
        engine.run()
        for request in requests:
            if request.status != RequestStatus.FINISHED_ABORTED:
                engine.check(request)
        assert engine.sources and len(epochs) == 5


@pytest.mark.parametrize("route", ["reset", "update"])
def test_new_weights_concern_only_this_engines_pages(start, controller, route):
    spec, tensors = KVSpec.mha(1, 1, 4, "float32"), [[torch.ones(4, 1, 16, 4) for _ in "kv"]]
    with connect(controller.endpoint, spec, model_id=route, tensors=tensors, page_size=16) as neighbour:
        with neighbour.open(prompt(33)) as lease:
            lease.admit()
            lease.wait()
            assert lease.save_from([0, 1]).wait() == 32
        with start() as engine:
            engine.generate(prompt(100))
            if route == "reset":
                assert engine.scheduler.reset_prefix_cache(reset_connector=True)
                engine.worker.weights = 1
            else:
                engine.worker.update_weights()
            engine.generate(prompt(10), 1)  # with whose step the worker tells of it
            for ids in (prompt(100), prompt(100, seed=1)):
                assert [engine.generate(ids) for _ in range(2)] == [{}, {"host": 96}]
        with start() as engine:
            assert engine.generate(prompt(100, seed=1)) == {}
        assert neighbour.lookup(prompt(33))["host"] == 32


def test_a_save_ends_before_the_first_block_that_is_not_finite(start):
    with start(max_num_batched_tokens=128) as engine:
        engine.worker.overflows_from = 70
        engine.generate(prompt(100), 1)
    with start() as engine:
        assert engine.generate(prompt(100)) == {"host": 64}


def hints(*actions):
    listed = [KvHintAction(str(at), kind, "1.0", payload) for at, (kind, payload) in enumerate(actions)]
    return KvHintsEnvelope("0.1", "message", listed)


@pytest.mark.parametrize("options", [{}, {"endpoint": None}], ids=["controller", "own"])
def test_hints_pin_a_turn_with_its_answer_until_it_is_released(start, options):
    with start(**options) as engine:

        def pinned_after(ids, length, *actions):
            sources = engine.generate(ids, length, kv_hints=hints(*actions), session_id="chat")
            return sources, engine.cache.stats()["pinned_tokens"]

        assert pinned_after(prompt(40), 12, ("kv.fetch", {}), ("cpu.retain", {"ttl_s": 600})) == ({}, 48)
        turn = prompt(40) + expected_output(prompt(40), 12) + prompt(20, seed=1)
        assert pinned_after(turn, 1, ("cpu.retain", {})) == ({"host": 48}, 64)
        assert pinned_after(prompt(5), 1, ("cpu.release", {"lease_id": "another"})) == ({}, 64)
        assert pinned_after(prompt(20), 1, *[("cpu.release", {})] * 1000) == ({"host": 16}, 64)
        assert pinned_after(prompt(5), 1, ("cpu.release", {})) == ({}, 0)
