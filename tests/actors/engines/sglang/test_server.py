"""One server of SGLang without a `model_id`. Every output is compared with transformers."""

import base64
import pickle
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from support.cluster import Cluster, assert_same_output, eventually, prompt, tiers
from support.engines.sglang import SGLang
from support.faulty_store import Faults
from support.models import reference, tiny_model
from support.peers import need

need("sglang")

MISS, STORED = (0, 0, 0), (0, 0, 448)  # of 500 tokens
PAGE_BYTES = 64 * 4 * 2 * 2 * 16 * 4
ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CONFIG = {"rope_scaling": ROPE | {"original_max_position_embeddings": 128}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sglang")
    model = tiny_model(folder / "model", **CONFIG)
    with SGLang(model, folder, "--schedule-conservativeness", 0.01) as server:
        yield server


@pytest.fixture
def engine(server):
    """Afterwards nothing is held, or SGLang would not flush."""
    yield server
    server.flush()


@pytest.fixture
def faults(engine):
    faults = Faults(engine.folder)
    engine.reattach(faults=faults)
    yield faults
    faults.set()
    engine.reattach()


@pytest.fixture
def tuned(engine, tmp_path):
    """Other weights. The first ones are back afterwards, without an id."""
    yield tiny_model(tmp_path / "tuned", seed=1, **CONFIG)
    engine.flush()
    engine.update(engine.model)
    engine.reattach()


def store(engine, seed, **options):
    """A new prompt, which is then in the store alone."""
    ids = prompt(500, seed)
    assert engine.tiers(ids, **options) == MISS
    engine.flush()
    return ids


def test_the_start_line_names_the_tiers(engine):
    line = next(line for line in engine.log.splitlines() if "kvtier: " in line)
    assert f"file store at {str(engine.store)!r} of 64.0 MiB" in line
    assert "1,024 tokens on the device and 4,160 on the host; pages of 64 tokens" in line
    assert line.endswith(", shared with other engines")


def test_each_tier_serves_a_prompt_and_the_metrics_show_it(engine):
    def counts():
        hits = [
            engine.metric("sglang:cached_tokens_total", cache_source=tier)
            for tier in ("device", "host", "storage")
        ]
        return [
            *hits,
            *(engine.metric("kvtier_transfer_bytes_total", queue=q) for q in ("backup", "prefetch")),
        ]

    time.sleep(1.5)  # for the counts of earlier tests
    ids, before = prompt(500, 1), counts()
    assert engine.tiers(ids) == MISS
    assert engine.tiers(ids) == (448, 0, 0)
    assert engine.tiers(prompt(700, 2)) == MISS
    assert engine.tiers(ids) == (0, 448, 0)
    engine.flush()
    assert engine.tiers(ids) == STORED
    expected = [448, 448, 448, (7 + 11) * PAGE_BYTES, 7 * PAGE_BYTES]
    eventually(lambda: [now - then for now, then in zip(counts(), before, strict=True)] == expected)
    engine.wait_for("kvtier_storage_used_bytes", lambda used: used >= 18 * PAGE_BYTES)
    assert engine.metric("kvtier_storage_capacity_bytes") == 64 << 20
    assert (engine.metric("kvtier_storage_healthy"), engine.metric("kvtier_storage_paused")) == (1, 0)
    assert engine.metric("sglang:prefetch_pgs_sum") >= 7


def test_pages_are_shared_with_kvtier_serve_both_ways(engine):
    """Also the pages of an answer, and a chain that each continues from the other."""
    first = prompt(180, 3)
    assert engine.tiers(first, 20) == MISS
    second = first + engine.last["output_ids"] + prompt(200, 4)
    engine.flush()
    with Cluster(engine.folder, page_size=64) as cluster:
        reply = cluster.generate(second, 6)
        assert tiers(reply) == (0, 0, 192)
        cluster.drain()
    assert engine.tiers(second) == (0, 0, 384)
    assert_same_output(reply, engine.last)


@pytest.mark.parametrize("field", ["cache_salt", "extra_key"])
def test_a_salt_has_pages_of_its_own(engine, field):
    ids = store(engine, field)
    for salt in ("a", "b"):
        assert engine.tiers(ids, **{field: salt}) == MISS
        engine.flush()
    assert engine.tiers(ids, **{field: "a"}) == STORED
    salted = store(engine, f"only {field}", **{field: "a"})
    assert engine.tiers(salted) == MISS


def test_a_preempted_request_comes_back_right(engine):
    """SGLang admits the second as it expects the first to end soon. Together they outgrow the pool."""
    prompts = [prompt(330, seed) for seed in (10, 11)]
    engine.generate(prompts, 1)
    engine.flush()
    with ThreadPoolExecutor() as threads:
        begun = engine.log.count("Prefill batch")
        first = threads.submit(engine.generate, prompts[0], 250)
        eventually(lambda: engine.log.count("Prefill batch") > begun)
        replies = [engine.generate(prompts[1], 190), first.result()][::-1]
    assert any(reply["meta_info"]["num_retractions"] for reply in replies)
    for ids, new, reply in zip(prompts, (250, 190), replies, strict=True):
        assert reply["meta_info"]["cached_tokens_details"]["storage"] == 320
        assert reply["output_ids"] == reference(engine.model, ids, new)[0]


def test_an_abort_during_a_load_holds_nothing(engine, faults):
    ids = store(engine, 20)
    faults.set({"call": "get", "action": "hold", "page": 3})
    with ThreadPoolExecutor() as threads:
        body = {"input_ids": ids, "rid": "gone", "sampling_params": {"max_new_tokens": 6}}
        request = threads.submit(engine.http.post, "/generate", json=body)
        eventually(faults.is_holding)
        engine.call("/abort_request", {"rid": "gone"})
        assert "abort" in request.result().text.lower()
    assert engine.tiers(prompt(60, 21)) == MISS
    faults.set()
    engine.flush()
    eventually(lambda: engine.flush() or engine.tiers(ids) == STORED)


def test_a_damaged_store_gives_misses_and_is_mended(engine, tmp_path):
    engine.reattach(store_options={"path": str(tmp_path), "capacity": "8MiB"})
    ids, before = store(engine, 30), engine.metric("kvtier_storage_corrupt_total")
    for file in tmp_path.rglob("*.slots"):
        with file.open("r+b") as stream:
            for at in range(1000, file.stat().st_size, 4096):
                stream.seek(at)
                stream.write(b"rot")
    assert engine.tiers(ids) == MISS
    engine.wait_for("kvtier_storage_corrupt_total", lambda count: count > before)
    engine.flush()
    assert engine.tiers(ids) == STORED
    engine.reattach()


def test_a_store_that_dies_gives_misses_until_it_is_back(engine, faults):
    ids, before = store(engine, 40), engine.metric("kvtier_storage_errors_total")
    faults.set(*({"call": call, "action": "fail"} for call in ("exists", "touch", "get", "put")))
    for _ in range(3):
        assert engine.tiers(ids) == MISS
        engine.flush()
    engine.wait_for("kvtier_storage_healthy", lambda healthy: not healthy)
    assert engine.metric("kvtier_storage_errors_total") >= before + 3
    faults.set()
    eventually(lambda: engine.flush() or engine.tiers(ids) == STORED)
    eventually(lambda: engine.generate(prompt(100, time.time())) and engine.metric("kvtier_storage_healthy"))


def test_a_read_that_hangs_is_given_up(engine, faults):
    ids = store(engine, 41)
    faults.set({"call": "get", "action": "hold", "page": 0})
    assert engine.tiers(ids) == MISS
    assert faults.is_holding()


def test_pages_that_hit_in_memory_stay_in_a_full_store(engine, tmp_path):
    engine.reattach(store_options={"path": str(tmp_path), "capacity": "3MiB"})  # about 44 pages
    hot, cold = prompt(260, 50), prompt(260, 51)
    for ids in (hot, cold, prompt(520, 52), prompt(520, 53)):
        engine.generate(ids, 1)
    engine.settle(0.5)
    assert sum(engine.tiers(hot)[:2]) == 256
    for seed in range(54, 58):
        engine.generate(prompt(520, seed), 1)
    engine.flush()
    assert (engine.tiers(hot), engine.tiers(cold)) == ((0, 0, 256), MISS)
    engine.reattach()


def test_the_store_follows_an_update_from_disk(engine, tuned):
    ids = store(engine, 60)
    engine.update(tuned)
    assert engine.tiers(ids, model=tuned) == MISS
    engine.flush()
    assert engine.tiers(ids, model=tuned) == STORED
    tiny_model(tuned, seed=2, **CONFIG)
    engine.flush()
    engine.update(tuned)
    assert engine.tiers(ids, model=tuned) == MISS, "other weights at the same path"
    engine.flush()
    engine.update(engine.model)
    assert engine.tiers(ids) == STORED


def test_an_update_that_finds_no_files_changes_nothing(engine, tmp_path):
    ids = store(engine, 61)
    assert engine.http.post("/update_weights_from_disk", json={"model_path": str(tmp_path)}).is_error
    engine.flush()
    assert engine.tiers(ids) == STORED


def test_kv_on_top_of_the_old_weights_kv_is_not_stored(engine, tuned):
    ids = prompt(500, 62)
    engine.generate(ids[:200])
    engine.update(tuned, flush_cache=False)
    assert engine.generate(ids)["meta_info"]["cached_tokens"] == 192, "as the caller asked"
    engine.wait_for("kvtier_storage_paused", bool)
    for expected in (MISS, STORED):
        engine.flush()
        assert engine.tiers(ids, model=tuned) == expected
    engine.flush()
    engine.update(engine.model)
    assert engine.tiers(ids) == (0, 0, 192)


def from_tensors(engine, tuned):
    tensors = base64.b64encode(pickle.dumps(list(load_file(tuned / "model.safetensors").items()))).decode()
    engine.call("/begin_weight_update", {})
    engine.call("/update_weights_from_tensor", {"serialized_named_tensors": [tensors]})
    engine.call("/end_weight_update", {})


def from_a_part(engine, tuned):
    """`tuned` becomes what SGLang then holds."""
    first, second = (load_file(model / "model.safetensors") for model in (engine.model, tuned))
    part = {name: tensor for name, tensor in second.items() if "k_proj" in name}
    shutil.copytree(tuned, tuned.with_name("part"))
    save_file(part, tuned.with_name("part") / "model.safetensors")
    save_file(first | part, tuned / "model.safetensors")
    engine.update(tuned.with_name("part"))


@pytest.mark.parametrize("update", [from_tensors, from_a_part])
def test_weights_that_are_in_no_files_pause_the_store_until_they_are_named(engine, tuned, update):
    ids = store(engine, update.__name__)
    update(engine, tuned)
    for _ in range(2):
        assert engine.tiers(ids, model=tuned) == MISS
        engine.flush()
    engine.wait_for("kvtier_storage_paused", bool)
    engine.detach()
    assert "'model_id' is required" in engine.attach().text
    assert engine.attach(model_id=update.__name__).is_success
    for expected in (MISS, STORED):
        assert engine.tiers(ids, model=tuned) == expected
        engine.flush()


def test_weights_that_were_reset_store_nothing(engine, tuned):
    ids = prompt(500, 63)
    engine.call("/weights_checker", {"action": "reset_tensors"})
    engine.flush()
    engine.generate(ids, 1)
    engine.flush()
    engine.update(engine.model)
    assert engine.tiers(ids) == MISS


def test_an_id_never_outlives_its_weights(engine, tuned):
    engine.reattach(model_id="first")
    ids = store(engine, 64)
    engine.update(engine.model)
    assert engine.tiers(ids) == STORED, "the same files again"
    engine.flush()
    engine.update(tuned)
    assert engine.tiers(ids, model=tuned) == MISS, "before the detach"
    engine.flush()
    engine.detach()
    assert "'first' named the weights before they changed" in engine.attach(model_id="first").text
    assert engine.attach(model_id="second").is_success
    for expected in (MISS, STORED):
        assert engine.tiers(ids, model=tuned) == expected
        engine.flush()
    engine.detach()
    engine.update(engine.model)
    assert engine.attach(model_id="first").is_success
    assert engine.tiers(ids) == STORED
