# ruff: noqa: E402
"""The connector, under vLLM's own scheduler and worker hooks, in what its server cannot show on a CPU."""

import contextlib
import dataclasses
import gc
import random
import threading
from unittest.mock import Mock

import pytest

from support.peers import need

need("vllm")

import msgspec
import PIL.Image
from vllm.distributed.kv_events import KVEventBatch
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.multimodal.parse import MultiModalDataParser
from vllm.multimodal.processing.inputs import ProcessorInputs
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_interface import KVQuantMode
from vllm.v1.request import RequestStatus

from kvtier.actors.engines.vllm import links, worker
from kvtier.actors.engines.vllm import scheduler as vllm_scheduler
from kvtier.runtime import Transfer
from kvtier.runtime.store.store import RecordStore
from support.cluster import eventually, prompt
from support.engines.vllm_stand_in import Engine, Worker, configure, expected_output, held
from support.events import check_copies
from support.models import tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), architectures=["HashForCausalLM"])


@pytest.fixture
def start(model, tmp_path):
    """Makes engines on one store."""
    return lambda blocks=32, **options: Engine(
        model, tmp_path, num_gpu_blocks_override=blocks, **{"async_scheduling": True} | options
    )


@pytest.mark.parametrize(
    "options", [{}, {"layout": "LBHNC"}, {"layout": "BLHNC"}, {"kernel_block": 4}], ids=str
)
def test_a_prefix_comes_from_the_host_and_then_from_storage(start, options):
    with start(**options) as engine:
        assert engine.generate(prompt(100)) == {}
        assert engine.generate(prompt(70) + prompt(20, seed=1)) == {"host": 64}
        assert engine.generate(prompt(96)) == {"host": 80}
    with start(**options) as engine:
        assert engine.generate(prompt(120)) == {"disk": 96}


@pytest.mark.parametrize(("length", "reused"), [(12, 16), (13, 32)])
def test_an_answer_is_saved_as_far_as_it_has_kv(start, length, reused):
    with start() as engine:
        engine.generate(prompt(20), length)
        assert engine.generate(prompt(20) + expected_output(prompt(20), length) + [5]) == {"host": reused}


@pytest.mark.parametrize("kernel_block", [16, 4])
def test_a_long_answer_is_saved_while_it_grows(start, monkeypatch, kernel_block):
    monkeypatch.setattr(vllm_scheduler, "_DECODED_TOKENS_PER_SAVE", 20)
    whole = prompt(20) + expected_output(prompt(20), 150)
    with start(kernel_block=kernel_block) as engine:
        request = engine.add(prompt(20), 150)
        engine.run(until=lambda: request.num_output_tokens == 140)
        eventually(lambda: engine.cache.lookup(whole)["host"] >= 128)
        engine.run()
        assert engine.generate(whole) == {"host": 160}


def test_a_prefix_that_another_request_is_still_computing_is_not_saved(start):
    with start() as engine:
        first, second = engine.add(prompt(33), 8), engine.add(prompt(36), 8)
        engine.run(until=lambda: first.num_computed_tokens or second.num_computed_tokens)
        engine.scheduler.finish_requests(
            [first.request_id, second.request_id], RequestStatus.FINISHED_ABORTED
        )
        engine.run()
        assert engine.generate(prompt(36)) == {}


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


def test_a_step_waits_for_the_saves_that_read_its_blocks(start, monkeypatch):
    with start(blocks=13) as engine, held("to_host") as thaw:
        first = engine.add(prompt(100), 1)
        engine.run(until=first.is_finished)
        monkeypatch.setattr(Transfer, "wait", lambda *given, wait=Transfer.wait: thaw.set() or wait(*given))
        second = engine.add(prompt(190, seed=1), 1)
        engine.run(until=second.is_finished)
        assert thaw.is_set()
        engine.run()
        assert engine.generate(prompt(100)) == {"host": 96}


def test_a_stuck_save_is_never_used(start, monkeypatch):
    monkeypatch.setattr(links.WorkersLink, "stuck_save_s", 0.05)
    with start(blocks=13) as engine:
        with held("to_host"):
            for request in (engine.add(prompt(100), 1), engine.add(prompt(190, seed=1), 1)):
                engine.run(until=request.is_finished)
        engine.run()
        assert engine.generate(prompt(100)) == {}


def test_a_preempted_request_resumes_from_the_host(start):
    with start(
        blocks=13,
    ) as engine:
        requests = [engine.add(prompt(70, seed), 110) for seed in range(2)]
        engine.run()
        for request in requests:
            engine.check(request)
        assert any(request.num_preemptions for request in requests)
        assert engine.cache.stats()["transfers"]["load"]["bytes"]


def test_crowded_traffic_with_aborts_and_small_pools(start):
    generator, requests = random.Random(0), []
    with start(blocks=20, extra={"hicache_size": "32KiB"}) as engine:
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
    with start(async_scheduling=False) as engine:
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


@pytest.mark.parametrize("steps", range(1, 5))
def test_a_load_that_a_weight_update_overtakes_is_computed(start, steps):
    with start() as engine:
        engine.generate(prompt(100))
        engine.scheduler.reset_prefix_cache()
        with held("to_device") if steps > 1 else contextlib.nullcontext():
            request = engine.add(prompt(100))
            for _ in range(steps):
                engine.step()
            engine.worker.update_weights()
        engine.run()
        engine.check(request)


def test_equal_tokens_for_other_images_share_nothing(start, monkeypatch):
    def image(name):
        return {"mm_features": [MultiModalFeatureSpec(None, "image", name, PlaceholderRange(2, 20))]}

    with start() as engine:
        # The model has no encoder to schedule.
        monkeypatch.setattr("vllm.v1.request.Request.has_encoder_inputs", False)
        assert engine.generate(prompt(40)) == {}
        assert engine.generate(prompt(40), **image("a")) == {}
        assert engine.generate(prompt(40), **image("b")) == {}
        assert engine.generate(prompt(40), **image("a")) == {"host": 32}


@pytest.mark.parametrize("uuid", [None, "cat"])
@pytest.mark.parametrize("options", [{}, {"do_resize": False}], ids=["plain", "options"])
def test_an_image_that_a_client_has_named_stays_out_of_storage(start, monkeypatch, uuid, options):
    items = MultiModalDataParser().parse_mm_data({"image": PIL.Image.new("RGB", (4, 4))})
    (name,) = ProcessorInputs([], items, {"image": [uuid]}, options).get_mm_hashes("model", "sha256")["image"]
    image = {"mm_features": [MultiModalFeatureSpec(None, "image", name, PlaceholderRange(2, 20), name)]}
    monkeypatch.setattr("vllm.v1.request.Request.has_encoder_inputs", False)
    with start() as engine:
        assert engine.generate(prompt(40), **image) == {}
        assert engine.generate(prompt(40), **image) == {"host": 32}
        assert bool(engine.cache.stats()["transfers"]["backup"]["bytes"]) == (uuid is None)
    with start() as engine:
        assert engine.generate(prompt(40), **image) == ({} if uuid else {"disk": 32})


@pytest.mark.parametrize("route", ["reset", "rpc"])
def test_weights_that_other_code_has_written_are_noticed(start, route):
    with start() as engine:
        engine.generate(prompt(100))
        engine.scheduler.reset_prefix_cache()
        engine.generate(prompt(10), 1)  # too short to leave a block in vLLM's own cache
        engine.worker.weights = 1
        if route == "rpc":
            EngineCore.collective_rpc(Mock(), "load_weights")
        else:
            engine.scheduler.reset_prefix_cache()
        requests = [engine.add(prompt(100)), engine.add(prompt(100, seed=1))]
        engine.run()
        for request in requests:
            engine.check(request)
    with start() as engine:
        assert engine.generate(prompt(100)) == {"disk": 96}
        assert engine.generate(prompt(100, seed=1)) == {}


def test_weights_are_watched_though_the_worker_has_frozen_the_heap(start, monkeypatch, request):
    """vLLM's GPU workers do that, and its CPU worker does not."""
    request.addfinalizer(gc.unfreeze)
    monkeypatch.setattr(Worker, "greet", lambda *given, greet=Worker.greet: gc.freeze() or greet(*given))
    with start() as engine:
        assert gc.get_freeze_count()
        engine.generate(prompt(100))
        engine.worker.weights = 1
        engine.generate(prompt(10), 1)
        assert engine.generate(prompt(100)) == {}


def test_a_save_ends_before_the_first_block_that_is_not_finite(start):
    with start(max_num_batched_tokens=128) as engine:
        engine.worker.overflows_from = 70
        engine.generate(prompt(100), 1)
    with start() as engine:
        assert engine.generate(prompt(100)) == {"disk": 64}


def test_nan_that_a_release_stored_is_a_miss_and_is_written_anew(start, monkeypatch):
    with monkeypatch.context() as release:
        release.setattr(worker, "count_finite", lambda check, buffer, size, pages: len(pages))
        with start(max_num_batched_tokens=128) as engine:
            engine.worker.overflows_from = 70
            engine.generate(prompt(100), 1)
    for stored in (64, 96):
        with start() as engine:
            assert engine.generate(prompt(100)) == {"disk": stored}


def test_variables_set_what_the_extra_config_does_not(start, monkeypatch):
    given = {
        "HICACHE_STORAGE_BACKEND": "none",
        "HICACHE_SIZE": "1B",
        "PAGE_SIZE": "7",
        "PORT": "the server's",
    }
    for name, value in given.items():
        monkeypatch.setenv(f"KVTIER_{name}", value)
    with start() as engine:
        assert [engine.generate(prompt(40)) for _ in range(2)] == [{}, {"host": 32}]
        assert engine.cache.stats()["storage"]["backend"] == "none"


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
        eventually(lambda: engine.cache._connection.unusable)
        engine.run()
        engine.check(running)
        assert engine.generate(prompt(40)) == {}


def changed(**fields):
    return lambda spec: FullAttentionManager.layer_config(dataclasses.replace(spec, **fields))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transfer": {"kv_load_failure_policy": "fail"}}, "recompute"),
        ({"transfer": {"kv_role": "kv_producer"}}, "kv_both"),
        ({"extra": {"model_id": ""}}, "model_id must be text"),
        ({"enable_prefix_caching": False}, "prefix caching"),
        ({"extra": {"page_size": 64}}, "page_size is vLLM's"),
        ({"extra": {"hicache_sise": 1}}, "hicache_sise"),
        (
            {
                "layer": lambda spec: SlidingWindowManager.layer_config(
                    spec, sliding_window=32, bounded_replay=True
                )
            },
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
