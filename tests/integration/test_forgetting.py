"""A clear and a time limit reach all that a real server keeps of a tenant, with one replica or several."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.cluster import Cluster, eventually, prompt
from support.vision import data_url, marker, picture, tiny_seeing_model

TEXT = f"See {marker('gemma3')}?"


def call(cluster, key, path, body=None, method="POST"):
    return cluster.request(method, path, body, headers={"Authorization": f"Bearer {key}"})


def generate(cluster, key, new_tokens=2, **fields):
    sampling = {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
    return call(cluster, key, "/generate", fields | {"sampling_params": sampling})


def admin(cluster, path):
    return call(cluster, "admin", path, method="GET").json()


def clear(cluster, tenant):
    assert call(cluster, "admin", f"/tenants/{tenant}/cache", method="DELETE").is_success


def set_ttl(folder, ttl_s):
    limit = f", ttl_s: {ttl_s}" if ttl_s else ""
    text = f"tenants:\n  alice: {{api_keys: [alice]{limit}}}\n  bob: {{api_keys: [bob]}}\n"
    (folder / "tenants.yaml").write_text(text)
    return {"tenants_config": folder / "tenants.yaml", "admin_api_key": "admin"}


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=pytest.mark.slow)])
def cluster(request, tmp_path_factory):
    tiny_seeing_model((folder := tmp_path_factory.mktemp("forgetting")) / "model", "gemma3")
    settings = {"tokenizer": None, "page_size": 8, "max_total_tokens": 4096, "dp_size": request.param}
    with Cluster(folder, **settings, **set_ttl(folder, None)) as cluster:
        yield cluster
    assert "Traceback" not in cluster.log, cluster.log


def leave_traces(cluster, key, name):
    """Returns a function that says whether the session, the response and the image are still there."""
    image = {"text": TEXT, "image_data": data_url(picture(len(name)))}
    call(cluster, key, "/open_session", {"session_id": name})
    assert generate(cluster, key, **image, session_params={"id": name}, rid="one").is_success
    response = call(cluster, key, "/v1/responses", {"input": "Hi", "max_output_tokens": 1}).json()

    def remaining():
        later = {"input": "More", "previous_response_id": response["id"], "max_output_tokens": 1}
        call(cluster, "admin", "/cache/drain")
        before = admin(cluster, "/cache/stats")["encoder"]
        assert generate(cluster, key, **image | {"text": f"{time.time_ns()}"[::-1] + TEXT}).is_success
        after = admin(cluster, "/cache/stats")["encoder"]
        return [
            generate(cluster, key, text="And?", session_params={"id": name, "rid": "one"}).is_success,
            call(cluster, key, "/v1/responses", later).is_success,
            any(after[work] == before[work] for work in ("preprocessed", "encoded")),
        ]

    return remaining


@pytest.mark.parametrize("end", ["clear", "time limit"])
def test_sessions_responses_and_images_end_with_their_tenant_alone(cluster, end):
    alices, bobs = leave_traces(cluster, "alice", end), leave_traces(cluster, "bob", end)
    assert alices() == [True] * 3
    if end == "clear":
        clear(cluster, "alice")
    else:
        set_ttl(cluster.folder, 1)
        assert call(cluster, "admin", "/tenants/reload").is_success
        time.sleep(1.1)
    try:
        assert (alices(), bobs()) == ([False] * 3, [True] * 3)
    finally:
        set_ttl(cluster.folder, None)
        call(cluster, "admin", "/tenants/reload")


def test_a_time_limit_outlasts_its_tenants_place_in_the_file(cluster):
    def reload():
        assert call(cluster, "admin", "/tenants/reload").is_success

    def pooled_tokens():
        row = admin(cluster, "/cache/stats")["tenants"].get("alice", {})
        return row.get("device_tokens", 0) + row.get("host_tokens", 0)

    set_ttl(cluster.folder, 8)
    reload()
    try:
        alices, made_s = leave_traces(cluster, "alice", "departed"), time.monotonic()
        (cluster.folder / "tenants.yaml").write_text("tenants:\n  bob: {api_keys: [bob]}\n")
        reload()
        reload()
        time.sleep(max(0, made_s + 12 - time.monotonic()))  # the store's sweep may come a little late
        eventually(lambda: not pooled_tokens())
    finally:
        set_ttl(cluster.folder, None)
        reload()
    assert alices() == [False] * 3


def test_a_sessions_images_reach_a_scheduler_that_has_restarted(cluster):
    if cluster.settings["dp_size"] == 1:
        pytest.skip("sessions outlive a scheduler only where a router keeps them")
    call(cluster, "bob", "/open_session", {"session_id": "kept"})
    first = {"text": TEXT, "image_data": data_url(picture(99)), "store": False}
    generate(cluster, "bob", **first, session_params={"id": "kept"}, rid="one")
    later = {"text": "And?", "session_params": {"id": "kept", "rid": "one"}}
    expected = generate(cluster, "bob", **later).json()["output_ids"]
    for process in admin(cluster, "/server_info")["processes"]:
        if process["role"] in ("controller", "machine"):
            os.kill(process["pid"], signal.SIGKILL)
    eventually(lambda: "recovered" in cluster.log, 240)
    reply = eventually(lambda: (each := generate(cluster, "bob", **later)).is_success and each.json(), 240)
    assert (reply["output_ids"], reply["meta_info"]["cached_tokens"]) == (expected, 0)


def test_a_request_from_before_a_clear_caches_nothing_when_it_begins_again(tmp_path):
    """Two begin again after a retraction, and one waits through a weight update."""

    def counts():
        return admin(cluster, "/dashboard.json")

    def cached_tokens(tokens):
        return call(cluster, "alice", "/cache/lookup", {"input_ids": tokens}).json()["cached_tokens"]

    prompts = [prompt(100, seed) for seed in range(3)]
    settings = set_ttl(tmp_path, None) | {"max_running_requests": 2}
    with Cluster(tmp_path, **settings) as cluster, ThreadPoolExecutor(3) as pool:
        replies = [pool.submit(generate, cluster, "alice", 900, input_ids=each) for each in prompts[:2]]
        eventually(lambda: counts()["running"] == 2)
        clear(cluster, "alice")
        assert all(reply.result().is_success for reply in replies) and counts()["retractions"]
        assert not any(map(cached_tokens, prompts))

        replies = [pool.submit(generate, cluster, "bob", 480, input_ids=[token]) for token in (5, 6)]
        eventually(lambda: counts()["running"] == 2)
        replies.append(pool.submit(generate, cluster, "alice", input_ids=prompts[2]))
        eventually(lambda: counts()["queued"] or replies[2].done())
        clear(cluster, "alice")
        call(cluster, "admin", "/update_weights_from_disk", {"model_path": str(cluster.model)})
        assert all(reply.result().is_success for reply in replies) and not cached_tokens(prompts[2])
