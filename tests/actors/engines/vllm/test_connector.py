# ruff: noqa: E402
"""The connector, under vLLM's own scheduler and worker hooks, on CPU tensors."""

import contextlib
import dataclasses
import random
import threading

import pytest
import torch

from support.peers import need

need("vllm")

import msgspec
from vllm.distributed.kv_events import KVEventBatch
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import KVQuantMode
from vllm.v1.request import RequestStatus

from kvtier.actors.engines.vllm import scheduler as vllm_scheduler
from kvtier.runtime.copy.copier import Copier
from kvtier.runtime.store.store import RecordStore
from support.cluster import eventually, prompt
from support.events import check_copies
from support.models import tiny_model
from support.vllm_engine import Engine, configure, expected_output

both_ways = pytest.mark.parametrize("overlap", [False, True])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), architectures=["HashForCausalLM"])


@pytest.fixture
def start(model, tmp_path):
    """Makes engines on one store."""
    return lambda **options: Engine(model, tmp_path, **options)


@contextlib.contextmanager
def held(direction):
    """Copies in this direction wait until the event is set."""
    thaw, copy = threading.Event(), getattr(Copier, direction)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Copier, direction, lambda *arguments: thaw.wait() and copy(*arguments))
        try:
            yield thaw
        finally:
            thaw.set()


@pytest.mark.parametrize(
    "options", [{}, {"overlap": True}, {"layout": "LBHNC"}, {"layout": "BLHNC"}, {"kernel_block": 4}], ids=str
)
def test_a_prefix_comes_from_the_host_and_then_from_storage(start, options):
    with start(**options) as engine:
        assert engine.generate(prompt(100)) == {}
        assert engine.generate(prompt(70) + prompt(20, seed=1)) == {"host": 64}
        assert engine.generate(prompt(96)) == {"host": 80}
    with start(**options) as engine:
        assert engine.generate(prompt(120)) == {"disk": 96}


def test_two_ranks_each_keep_their_own_heads(start):
    with start(tp=2) as engine:
        assert engine.generate(prompt(100)) == {}
        assert engine.generate(prompt(100)) == {"host": 96}
        engine.cache.flush()
        assert engine.generate(prompt(100)) == {"disk": 96}


def test_a_load_continues_vllms_own_hit(start):
    with start() as engine:
        engine.generate(prompt(100))
        engine.generate(prompt(40))
        engine.sources, request = {}, engine.add(prompt(100))
        engine.run()
        engine.check(request)
        assert engine.sources == {"host": 96 - 32}


@both_ways
@pytest.mark.parametrize(("length", "reused"), [(12, 16), (13, 32)])
def test_an_answer_is_saved_as_far_as_it_has_kv(start, overlap, length, reused):
    with start(overlap=overlap) as engine:
        engine.generate(prompt(20), length)
        assert engine.generate(prompt(20) + expected_output(prompt(20), length) + [5]) == {"host": reused}


def test_a_prefix_that_another_request_is_still_computing_is_not_saved(start):
    with start(overlap=True) as engine:
        first, second = engine.add(prompt(33), 8), engine.add(prompt(36), 8)
        engine.run(until=lambda: first.num_computed_tokens or second.num_computed_tokens)
        engine.scheduler.finish_requests(
            [first.request_id, second.request_id], RequestStatus.FINISHED_ABORTED
        )
        engine.run()
        assert engine.generate(prompt(36)) == {}


def test_a_failed_load_is_recomputed(start, monkeypatch):
    def fail(copier, *_):
        for tensor in engine.worker.tensors.values():
            tensor.fill_(-1)
        failures.append(copier)
        raise RuntimeError("the copy failed")

    failures = []
    with start() as engine:
        engine.generate(prompt(100))
        with monkeypatch.context() as patch:
            patch.setattr(Copier, "to_device", fail)
            engine.generate(prompt(100))
        assert len(failures) == 1
        assert engine.generate(prompt(100)) == {"host": 96}


def test_a_damaged_record_is_recomputed(start, tmp_path):
    with start() as engine:
        engine.generate(prompt(100))
    for file in tmp_path.rglob("*.slots"):
        data = bytearray(file.read_bytes())
        data[200] ^= 1
        file.write_bytes(data)
    with start() as engine:
        assert engine.generate(prompt(100)) == {}
        assert engine.cache.stats()["storage"]["corrupt"]


def test_a_slow_store_holds_up_only_a_bounded_number_of_requests(start, monkeypatch):
    monkeypatch.setattr(vllm_scheduler, "_MAX_UNANSWERED", 1)
    thaw, read = threading.Event(), RecordStore._read
    with start() as engine:
        for seed in range(2):
            engine.generate(prompt(100, seed))
    monkeypatch.setattr(RecordStore, "_read", lambda *arguments: thaw.wait(30) and read(*arguments))
    with start() as engine:
        waiting, computed = (engine.add(prompt(100, seed)) for seed in range(2))
        engine.run(until=computed.is_finished)
        assert waiting.status == RequestStatus.WAITING
        thaw.set()
        engine.run()
        for request in (waiting, computed):
            engine.check(request)
        assert engine.sources == {"disk": 96}


def test_a_request_aborted_while_it_loads_keeps_its_blocks_until_the_load_ends(start):
    with start() as engine:
        engine.generate(prompt(100))
        engine.scheduler.reset_prefix_cache()
        with held("to_device"):
            request = engine.add(prompt(100))
            engine.run(until=lambda: request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
            engine.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
            other = engine.add(prompt(10, seed=1), 8)
            engine.run(until=other.is_finished)
            assert engine.scheduler.kv_cache_manager.usage > 0
        engine.run()
        engine.check(other)


def test_a_step_waits_for_the_saves_that_read_its_blocks(start, monkeypatch):
    with start(blocks=13) as engine, held("to_host") as thaw:
        first = engine.add(prompt(100), 1)
        engine.run(until=first.is_finished)
        for transfer, _ in engine.connector._requests._saves:
            monkeypatch.setattr(transfer, "wait", lambda s, wait=transfer.wait: thaw.set() or wait(s))
        second = engine.add(prompt(190, seed=1), 1)
        engine.run(until=second.is_finished)
        assert thaw.is_set()
        engine.run()
        assert engine.generate(prompt(100)) == {"host": 96}


def test_a_stuck_save_is_never_used(start, monkeypatch):
    monkeypatch.setattr(vllm_scheduler, "_SAVE_S", 0.05)
    with start(blocks=13) as engine:
        with held("to_host"):
            for request in (engine.add(prompt(100), 1), engine.add(prompt(190, seed=1), 1)):
                engine.run(until=request.is_finished)
        engine.run()
        assert engine.generate(prompt(100)) == {}


@both_ways
def test_a_preempted_request_resumes_from_the_host(start, overlap):
    with start(blocks=13, overlap=overlap) as engine:
        requests = [engine.add(prompt(70, seed), 110) for seed in range(2)]
        engine.run()
        for request in requests:
            engine.check(request)
        assert any(request.num_preemptions for request in requests)
        assert engine.cache.stats()["transfers"]["load"]["bytes"]


@both_ways
def test_crowded_traffic_with_aborts_and_small_pools(start, overlap):
    generator, requests = random.Random(0), []
    with start(blocks=20, overlap=overlap, extra={"hicache_size": "32KiB"}) as engine:
        for _ in range(60):
            tokens = prompt(generator.randrange(1, 120), generator.randrange(6))
            requests.append(engine.add(tokens, generator.randrange(1, 50)))
            for _ in range(generator.randrange(12)):
                if engine.scheduler.has_requests():
                    engine.step()
            if generator.random() < 0.2:
                victim = generator.choice(requests[-4:])
                engine.scheduler.finish_requests(victim.request_id, RequestStatus.FINISHED_ABORTED)
        engine.run()
        for request in requests:
            if request.status != RequestStatus.FINISHED_ABORTED:
                engine.check(request)
        assert engine.sources and any(request.num_preemptions for request in requests)


def test_after_a_reset_nothing_earlier_is_used_and_the_store_is_not_spoiled(start):
    with start() as engine:
        engine.generate(prompt(100))
        running = engine.add(prompt(60, seed=1), 30)
        engine.run(until=lambda: running.num_output_tokens)
        assert engine.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
        engine.worker.weights = 1
        engine.run()
        assert engine.generate(prompt(140)) == {}
        assert engine.generate(prompt(140)) == {"host": 128}
    with start() as engine:
        assert engine.generate(prompt(140)) == {"disk": 96}


def test_another_model_id_shares_nothing(start):
    for model_id in ("one", "two"):
        with start(extra={"model_id": model_id}) as engine:
            assert engine.generate(prompt(40)) == {}


def image(name):
    return {"mm_features": [MultiModalFeatureSpec(None, "image", name, PlaceholderRange(2, 20))]}


@pytest.mark.parametrize(
    "variant",
    [
        lambda name: {"cache_salt": name},
        lambda name: {"lora_request": LoRARequest(name, 1, "adapter")},
        image,
    ],
    ids=["salt", "lora", "image"],
)
def test_equal_tokens_with_other_content_share_nothing(start, variant, monkeypatch):
    with start() as engine:
        # The model has no encoder to schedule.
        monkeypatch.setattr("vllm.v1.request.Request.has_encoder_inputs", False)
        assert engine.generate(prompt(40)) == {}
        assert engine.generate(prompt(40), **variant("a")) == {}
        assert engine.generate(prompt(40), **variant("b")) == {}
        assert engine.generate(prompt(40), **variant("a")) == {"host": 32}


def test_prompts_given_as_embeddings_are_bypassed(start):
    with start() as engine:
        assert engine.generate(None, prompt_embeds=torch.ones(40, 8)) == {}
        assert engine.cache.stats()["host"]["cached"] == 0
        assert engine.generate([0] * 40) == {}
        assert engine.generate(None, prompt_embeds=torch.ones(40, 8)) == {}


def test_prompt_logprobs_load_nothing(start):
    with start() as engine:
        assert engine.generate(prompt(40), sampling={"prompt_logprobs": 1}) == {}
        assert engine.generate(prompt(40), sampling={"prompt_logprobs": 1}) == {}
        assert engine.generate(prompt(40)) == {"host": 32}


def test_a_salt_that_kvtier_refuses_costs_only_the_cache(start):
    with start() as engine:
        for _ in range(2):
            assert engine.generate(prompt(40), cache_salt="x" * 5000) == {}


def test_requests_go_on_when_the_cache_has_gone(start):
    with start() as engine:
        engine.generate(prompt(40))
        running = engine.add(prompt(100), 30)
        engine.run(until=lambda: running.num_computed_tokens)
        engine.worker.hooks.kv_connector.shutdown()
        eventually(lambda: engine.cache._unusable)
        engine.run()
        engine.check(running)
        assert engine.generate(prompt(40)) == {}


def changed(**fields):
    return lambda index, spec: FullAttentionManager.layer_config(dataclasses.replace(spec, **fields))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transfer": {"kv_load_failure_policy": "fail"}}, "recompute"),
        ({"transfer": {"kv_role": "kv_producer"}}, "kv_both"),
        ({"extra": {"page_size": 64}}, "page_size is vLLM's"),
        ({"extra": {"hicache_sise": 1}}, "hicache_sise"),
        (
            {"layer": lambda _, spec: SlidingWindowManager.layer_config(spec, sliding_window=32)},
            "SlidingWindow",
        ),
        ({"layer": changed(kv_quant_mode=KVQuantMode.NVFP4)}, "NVFP4"),
    ],
)
def test_what_is_unsafe_is_refused_by_name(model, tmp_path, options, message):
    config, kv_config = configure(model, tmp_path, **options)
    for role in KVConnectorRole:
        with pytest.raises(ValueError, match=message):
            KVConnectorFactory.create_connector(config, role, kv_config)


def test_kv_events_decode_with_vllms_types():
    check_copies(
        lambda payload: msgspec.to_builtins(msgspec.msgpack.decode(payload, type=KVEventBatch).events)
    )
