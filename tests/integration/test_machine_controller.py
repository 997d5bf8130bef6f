"""`kvtier serve --controller`: the machine's controller is the host tier and the store."""

import json

import pytest

from support.adapters import tiny_adapter
from support.architectures import saved
from support.cluster import Cluster, assert_same_output, eventually, prompt, tiers
from support.machine_controller import MachineController
from support.models import reference, tiny_model
from support.vision import data_url, marker, picture, tiny_seeing_model

slow = pytest.mark.slow
ADMIN = {"Authorization": "Bearer admin"}


def with_store(folder):
    options = json.dumps({"path": str(folder / "store"), "capacity": "64MiB", "prefetch_threshold": 0})
    return MachineController(
        "--hicache-storage-backend=file", f"--hicache-storage-backend-extra-config={options}"
    )


def attached(cluster):
    return cluster.stats()["controller"]["attached"]


def push_off_the_device(cluster):
    """These miss storage, and the machine's memory has room for them."""
    for seed in range(3):
        cluster.generate(prompt(500, f"filler{seed}{cluster.stats()['requests']}"), 1, store=False)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The server starts first."""
    folder = tmp_path_factory.mktemp("attached")
    with with_store(folder) as machine:
        with Cluster(folder, controller=machine.endpoint, admin_api_key="admin") as cluster:
            cluster.headers.update(ADMIN)
            alone = cluster.generate(prompt(100, "alone"))
            assert alone["output_ids"] == reference(cluster.model, prompt(100, "alone"), 4)[0]
            assert (alone["meta_info"]["miss_reason"], attached(cluster)) == ("store_down", False)
            machine.start()
            eventually(lambda: attached(cluster))
            cluster.post("/cache/drain")
            yield machine, cluster
        assert "Traceback" not in cluster.log, cluster.log


@pytest.fixture
def cluster(pair):
    yield pair[1]
    pair[1].assert_idle()


def lookup(cluster, tokens):
    details = cluster.post("/cache/lookup", {"input_ids": tokens}).json()["cached_tokens_details"]
    return details["device"], details["host"], details["storage"]


def check(reply, expected_tiers, cold):
    assert tiers(reply) == expected_tiers
    assert_same_output(reply, cold)


def flush(cluster):
    assert cluster.post("/flush_cache").is_success


def test_a_hit_comes_from_the_device_then_the_machines_memory_then_its_store(cluster):
    tokens = prompt(300, "tiers")
    cold = cluster.generate(tokens)
    assert cold["output_ids"] == reference(cluster.model, tokens, 4)[0]
    steps = {(299, 0, 0): lambda _: None, (0, 288, 0): push_off_the_device, (0, 0, 288): flush}
    for expected, step in steps.items():
        step(cluster)
        assert lookup(cluster, tokens) == expected
        check(cluster.generate(tokens), expected, cold)
    stats = cluster.stats()
    assert stats["storage"]["location"] == str(cluster.store) and stats["host"]["cached"] >= 288
    assert 'kvtier_hit_tokens_total{tier="host"}' in cluster.get("/metrics").text


def test_private_pages_reach_the_machines_memory_but_not_its_store_and_salts_stay_apart(cluster):
    tokens = prompt(300, "private")
    cluster.generate(tokens, store=False)
    push_off_the_device(cluster)
    assert tiers(cluster.generate(tokens, store=False)) == (0, 288, 0)
    assert tiers(cluster.generate(tokens, cache_salt="other")) == (0, 0, 0)
    flush(cluster)
    assert lookup(cluster, tokens) == (0, 0, 0)


def test_pins_and_prefetches_are_the_machines(cluster):
    body = {"input_ids": prompt(100, "pinned")}
    cluster.generate(body["input_ids"])
    assert cluster.post("/cache/pin", body).json() == {"pinned_tokens": 96}
    stats = cluster.stats()
    assert (stats["pinned_tokens"], stats["host"]["held"], stats["device"]["held"]) == (96, 96, 0)
    assert [pin["pinned_tokens"] for pin in cluster.get("/cache/pins").json()["pins"]] == [96]
    assert cluster.post("/cache/unpin", body).json() == {"unpinned_tokens": 96}
    flush(cluster)
    found = cluster.post("/cache/prefetch", body).json()["cached_tokens_details"]
    assert (found["host"], found["storage"]) == (0, 96)
    assert lookup(cluster, body["input_ids"]) == (0, 96, 0)


def test_a_server_changes_its_own_policies_but_not_the_machines_store(cluster):
    route = "/hicache/storage-backend"
    for method, path in ("DELETE", route), ("POST", f"{route}/clear"):
        reply = cluster.request(method, path)
        assert reply.status_code == 400 and "that controller's port" in reply.text
    for policy in ("write_back", "write_through"):
        reply = cluster.request("PUT", route, {"hicache_write_policy": policy}).json()
        assert (reply["hicache_write_policy"], reply["hicache_storage_backend"]) == (policy, "file")


def test_the_server_computes_while_the_controller_is_dead_and_then_sends_its_pages_again(pair, cluster):
    machine, tokens = pair[0], prompt(300, "dead")
    machine.kill()
    eventually(lambda: not attached(cluster))
    cold = cluster.generate(tokens)
    assert cluster.post("/cache/drain").json()["lost_tokens"] == 288
    assert "is not attached" in cluster.post("/cache/pin", {"input_ids": tokens}).text
    machine.start()
    eventually(lambda: attached(cluster))
    assert tiers(cluster.generate(tokens)) == (299, 0, 0)
    flush(cluster)
    check(cluster.generate(tokens), (0, 0, 288), cold)


@slow
def test_the_server_computes_while_the_controller_is_frozen(pair, cluster):
    machine, tokens = pair[0], prompt(300, "frozen")
    cold = cluster.generate(tokens)
    push_off_the_device(cluster)
    with machine.frozen():
        for seed in range(4):
            other = prompt(400, f"frozen{seed}")
            assert cluster.generate(other)["output_ids"] == reference(cluster.model, other, 4)[0]
        assert not attached(cluster)
        cluster.assert_idle()
    eventually(lambda: attached(cluster))
    check(cluster.generate(tokens), (0, 288, 0), cold)


@slow
def test_servers_share_one_copy_at_any_parallel_size_and_do_not_harm_each_other(pair, cluster):
    machine, tokens = pair[0], prompt(300, "shared")
    cold = cluster.generate(tokens)
    cluster.post("/cache/drain")
    cached = cluster.stats()["host"]["cached"]
    with Cluster(cluster.folder, controller=machine.endpoint, tp_size=2, pp_size=2) as other:
        check(other.generate(tokens), (0, 288, 0), cold)
        assert other.assert_idle()["host"]["cached"] == cached
        theirs = other.generate(later := prompt(300, "later"))
        other.drain()
        check(cluster.generate(later), (0, 288, 0), theirs)

        cluster.generate(own := prompt(300, "own"))
        push_off_the_device(cluster)
        other.flush()
        new = tiny_model(cluster.folder / "new", seed=1)
        assert other.post("/update_weights_from_disk", {"model_path": str(new)}).is_success
        reply = other.generate(own)
        assert (tiers(reply), reply["output_ids"]) == ((0, 0, 0), reference(new, own, 4)[0])
        assert other.post("/cache/pin", {"input_ids": own}).json() == {"pinned_tokens": 288}
        other.post("/cache/unpin", {"input_ids": own})
        assert tiers(cluster.generate(own)) == (0, 288, 0)
    assert "Traceback" not in other.log, other.log


@slow
def test_a_killed_server_finds_its_hybrids_checkpoints_and_images_in_memory_and_in_the_store(tmp_path):
    tiny_seeing_model(tmp_path / "model", "qwen3_5")
    text, image = (
        f"Look at {marker('qwen3_5')} and say what it shows. " * 1 + "Well? " * 20,
        data_url(picture(1)),
    )
    with with_store(tmp_path) as machine:
        settings = {
            "tokenizer": None,
            "page_size": 8,
            "max_total_tokens": 4096,
            "controller": machine.start().endpoint,
        }
        with Cluster(tmp_path, **settings) as cluster:
            cold = cluster.generate(text, image_data=image)
            whole = (cold["meta_info"]["prompt_tokens"] - 1) // 8 * 8
            cluster.drain()
            cluster.process.kill()
        with Cluster(tmp_path, **settings) as cluster:
            check(cluster.generate(text, image_data=image), (0, whole, 0), cold)
            cluster.generate("Again: " + text, image_data=image)
            assert cluster.stats()["encoder"]["encoded"] == 0
            assert tiers(cluster.generate(text, image_data=data_url(picture(2))))[1:] == (0, 0)
            cluster.flush()
            check(cluster.generate(text, image_data=image), (0, 0, whole), cold)
            cluster.assert_idle()


@slow
def test_what_a_hybrids_own_store_has_still_hits_through_the_controller(tmp_path):
    saved(tmp_path / "model", "gemma3_text")
    tokens = prompt(300)
    with Cluster(tmp_path, max_total_tokens=4096, tp_size=2) as cluster:
        cold = cluster.generate(tokens)
    with with_store(tmp_path) as machine:
        machine.start()
        with Cluster(tmp_path, max_total_tokens=4096, tp_size=2, controller=machine.endpoint) as cluster:
            check(cluster.generate(tokens), (0, 0, 288), cold)


@slow
def test_tenants_and_adapters_stay_apart_and_a_clear_reaches_the_machine(pair, tmp_path):
    def hit(key, **fields):
        body = {"input_ids": prompt(300, "tenants"), "sampling_params": {"max_new_tokens": 1}} | fields
        return tiers(cluster.post("/generate", body, headers={"x-api-key": key}).json())

    (tmp_path / "tenants.yaml").write_text("tenants: {alice: {api_keys: [a]}, bob: {api_keys: [b]}}")
    adapter = tiny_adapter(pair[1].model, tmp_path / "adapter")
    settings = {
        "tenants_config": tmp_path / "tenants.yaml",
        "admin_api_key": "admin",
        "lora_paths": f"one={adapter}",
    }
    with Cluster(pair[1].folder, controller=pair[0].endpoint, **settings) as cluster:
        cluster.headers["x-api-key"] = "admin"
        assert [hit("a"), hit("b"), hit("b", lora_path="one")] == [(0, 0, 0)] * 3
        cluster.post("/cache/drain")
        assert [cluster.stats()["tenants"][name]["host_tokens"] for name in ("alice", "bob")] == [288, 576]
        assert cluster.request("DELETE", "/tenants/alice/cache").is_success
        row = cluster.stats()["tenants"]["alice"]
        assert (row["device_tokens"], row["host_tokens"], row["storage_bytes"]) == (0, 0, 0)
        flush(cluster)
        assert [hit("a"), hit("b"), hit("b", lora_path="one")] == [(0, 0, 0), (0, 0, 288), (0, 0, 288)]
