"""Tenants on a real server."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvtier.actors.tokenizer.actor import ROUTES
from support.cluster import Cluster, assert_same_output, eventually, prompt, tiers

FILE = """\ufefftenants:\r
  alice: {api_keys: [alice-key], memory_share: 2, storage_capacity: 16MiB, ttl_s: 86400}\r
  bob:\r
    api_keys: [bob-key, 0123]\r
"""
ADMIN = "admin-key"


def call(cluster, key, path, body=None, method="POST"):
    return cluster.request(method, path, body, headers={"Authorization": f"Bearer {key}"})


def generate(cluster, key, tokens, count=4, **fields):
    sampling = {"max_new_tokens": count, "temperature": 0, "ignore_eos": True}
    body = {"input_ids": tokens, "sampling_params": sampling, "return_logprob": True}
    return call(cluster, key, "/generate", body | fields).json()


def use(cluster):
    return call(cluster, ADMIN, "/tenants", method="GET").json()["tenants"]


def scrape(cluster):
    return call(cluster, ADMIN, "/metrics", method="GET").text


def loads(cluster):
    return call(cluster, ADMIN, "/get_load", method="GET").json()[0]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tenants")
    (folder / "tenants.yaml").write_text(FILE)
    settings = {"admin_api_key": ADMIN, "max_running_requests": 1, "max_queued_requests": 7}
    with Cluster(
        folder, tenants_config=folder / "tenants.yaml", tokenizer_worker_num=2, **settings
    ) as cluster:
        yield cluster
        cluster.assert_idle()
    assert "Traceback" not in cluster.log and "-key" not in cluster.log, cluster.log


def test_the_key_is_the_tenant_and_a_clear_takes_only_its_own(cluster):
    tokens = prompt(100)
    cold = generate(cluster, "alice-key", tokens)
    assert tiers(generate(cluster, "bob-key", tokens)) == (0, 0, 0)
    assert tiers(generate(cluster, "0123", tokens)) == (99, 0, 0)
    cluster.drain()
    cluster.flush()
    assert call(cluster, ADMIN, "/cache/lookup", {"input_ids": tokens}).json()["cached_tokens"] == 0
    hit = generate(cluster, "alice-key", tokens)
    assert tiers(hit) == (0, 0, 96)
    assert_same_output(hit, cold)
    assert use(cluster)["alice"]["hit_tokens"]["storage"] == 96
    assert 'kvtier_tenant_hit_tokens_total{tenant="bob",tier="device"} 99' in scrape(cluster)

    call(cluster, "alice-key", "/open_session", {"session_id": "s"})
    assert call(cluster, ADMIN, "/tenants/alice/cache", method="DELETE").json() == {"success": True}
    assert use(cluster)["alice"]["storage_bytes"] == 0 < use(cluster)["bob"]["storage_bytes"]
    assert tiers(generate(cluster, "alice-key", tokens)) == (0, 0, 0)
    assert tiers(generate(cluster, "bob-key", tokens)) == (0, 0, 96)
    assert call(cluster, "alice-key", "/close_session", {"session_id": "s"}).status_code == 400
    assert call(cluster, ADMIN, "/tenants/carol/cache", method="DELETE").status_code == 404


def test_a_response_that_runs_during_a_clear_is_not_kept(cluster):
    body = {"input": "hello", "max_output_tokens": 400, "ignore_eos": True}
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(call, cluster, "alice-key", "/v1/responses", body)
        eventually(lambda: loads(cluster)["num_reqs"])
        call(cluster, ADMIN, "/tenants/alice/cache", method="DELETE")
        body = {
            "input": "more",
            "max_output_tokens": 1,
            "previous_response_id": running.result().json()["id"],
        }
    assert call(cluster, "alice-key", "/v1/responses", body).status_code == 404


def test_nothing_of_anothers_can_be_seen_or_continued(cluster):
    body = {"input_ids": prompt(40, 1)}
    generate(cluster, "alice-key", body["input_ids"])
    call(cluster, "alice-key", "/cache/pin", body)
    call(cluster, "alice-key", "/open_session", {"session_id": "s"})
    response = call(cluster, "alice-key", "/v1/responses", {"input": "Hi", "max_output_tokens": 1}).json()
    later = {"input": "More", "previous_response_id": response["id"], "max_output_tokens": 1}
    referring = {
        "input": [{"type": "item_reference", "id": response["output"][0]["id"]}],
        "max_output_tokens": 1,
    }
    for key, is_own in [("bob-key", False), ("alice-key", True)]:
        assert [
            bool(call(cluster, key, "/cache/lookup", body).json()["cached_tokens"]),
            bool(call(cluster, key, "/cache/pins", method="GET").json()["pins"]),
            bool(call(cluster, key, "/cache/unpin", body).json()["unpinned_tokens"]),
            call(cluster, key, "/v1/responses", later).is_success,
            call(cluster, key, "/v1/responses", referring).is_success,
            call(cluster, key, f"/v1/responses/{response['id']}", method="GET").is_success,
            call(cluster, key, f"/v1/responses/{response['id']}", method="DELETE").is_success,
            call(cluster, key, "/close_session", {"session_id": "s"}).is_success,
        ] == [is_own] * 8
    assert cluster.post("/generate", body).status_code == 401
    assert call(cluster, "bob-key", "/generate", body | {"tenant": "alice"}).status_code == 400
    assert call(cluster, "bob-key", "/tenants/alice/cache", method="DELETE").status_code == 401


def test_no_route_shows_a_tenant_the_others_or_the_servers_paths(cluster):
    def seen():
        paths = [route.path for route in ROUTES if "GET" in route.methods]
        return {path: call(cluster, "bob-key", path, method="GET").text for path in paths}

    generate(cluster, "bob-key", prompt(40, 2))
    cluster.drain()
    before = seen()
    generate(cluster, "alice-key", prompt(40, 3))
    cluster.drain()
    assert seen() == before
    completion = call(cluster, "bob-key", "/v1/completions", {"prompt": "Hi", "max_tokens": 1})
    shown = str(before) + completion.text
    info = call(cluster, ADMIN, "/server_info", method="GET").json()
    for private in "alice", str(cluster.folder), info["model_path"], '"pid"':
        assert private not in shown
    assert json.loads(before["/cache/stats"])["tenants"]["bob"]["prompt_tokens"] >= 40
    assert cluster.get("/metrics").status_code == 401
    for model in completion.json()["model"], info["model_path"]:
        assert call(cluster, "bob-key", "/v1/completions", {"model": model, "prompt": "Hi"}).is_success


def test_no_reply_or_error_of_any_route_names_another_tenant_or_a_path(cluster):
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    bodies = [
        *(None, [], {"unknown": 1}, chat, chat | {"max_tokens": 1}, chat | {"max_tokens": 1, "model": "a:b"}),
        *({"text": "Hi", "sampling_params": {"max_new_tokens": 1, "regex": each}} for each in ("a", "(")),
        *({"text": "Hi", name: "x"} for name in ("lora_path", "image_data")),
        *({"input_ids": prompt(length)} for length in (40, 5000)),
        *({"prompt": "Hi"}, {"tokens": [5]}, {"rid": "x"}, {"abort_all": True}, {"session_id": "other"}),
        *({"input": "Hi", "max_output_tokens": 1}, {"input": "Hi", "previous_response_id": "x"}),
    ]
    generate(cluster, "alice-key", prompt(40))
    replies = [
        call(cluster, key, route.path, body, method)
        for key in ("bob-key", "wrong")
        for route in ROUTES
        for method in route.methods.split()
        for body in (bodies if route.level == "user" and method == "POST" and key != "wrong" else [None])
    ]
    assert {reply.status_code for reply in replies} == {200, 400, 401, 404}
    for private in "alice", str(cluster.folder), str(cluster.traces()[1]), "site-packages":
        assert not [(reply.url, reply.text) for reply in replies if private in reply.text]
    call(cluster, ADMIN, "/tenants/bob/cache", method="DELETE")


def test_a_full_queue_makes_room_and_a_turn_for_another_tenant(cluster):
    with ThreadPoolExecutor(9) as pool:
        flood = [
            pool.submit(generate, cluster, "bob-key", prompt(20, seed), 900, rid="r") for seed in range(8)
        ]
        eventually(lambda: loads(cluster)["num_reqs"] == 8 or any(each.done() for each in flood))
        assert call(cluster, "alice-key", "/abort_request", {"rid": "r"}).json() == {"aborted": 0}
        assert len(generate(cluster, "alice-key", prompt(20, 9))["output_ids"]) == 4
        assert call(cluster, "bob-key", "/abort_request", {"rid": "r"}).json()["aborted"] >= 3


def test_the_file_is_read_again_and_a_bad_one_changes_nothing(cluster):
    def status(key):
        return call(cluster, key, "/v1/models", method="GET").status_code

    file = cluster.folder / "tenants.yaml"
    for text, cause in [
        (FILE + "  carol: {api_keys: [bob-key]}", "'bob' and 'carol' have a key in common"),
        (FILE + "  carol: {api_keys: [c], ttl: 5}", "tenants.carol.ttl"),
        (FILE + "  carol: {api_keys: one-key, two-key}", "tenants.carol.?: unknown; the fields are"),
        (FILE + "  c@x.org: {api_keys: [c], ttl_s: 0}", "tenants.c@x.org.ttl_s"),
        (FILE + "  a/b: {api_keys: [c]}", "the name 'a/b'"),
        ("", "tenants: Field required"),
    ]:
        file.write_text(text)
        assert cause in call(cluster, ADMIN, "/tenants/reload").json()["error"]["message"]
    cluster.process.send_signal(signal.SIGHUP)
    eventually(lambda: "nothing was changed" in cluster.log)
    assert status("bob-key") == 200

    file.write_text(FILE.replace("bob-key", "new-key"))
    cluster.process.send_signal(signal.SIGHUP)
    eventually(lambda: all(status("bob-key") == 401 for _ in range(6)))
    assert status("new-key") == 200
    file.write_text(FILE)
    assert call(cluster, ADMIN, "/tenants/reload").json() == {"success": True, "tenants": 2}


@pytest.mark.slow
def test_ten_thousand_tenants_start_reload_and_outlive_restarts(tmp_path):
    """Each has the longest name, every limit, and five keys of 100 characters."""

    def key(word, tenant, number):
        return f"{word}-{number}-{tenant:094}"

    def write(word):
        lines = [
            f"  tenant-{n:057}:\n    api_keys: [{', '.join(key(word, n, each) for each in range(5))}]\n"
            "    memory_share: 2\n    storage_capacity: 50GiB\n    ttl_s: 86400"
            for n in range(10_000)
        ]
        (tmp_path / "tenants.yaml").write_text("\n".join(["tenants:", *lines]))
        return key(word, 9999, 4)

    def statuses(key):
        return {call(cluster, key, "/generate", {"input_ids": [5]}).status_code for _ in range(8)}

    def pids():
        processes = call(cluster, ADMIN, "/server_info", method="GET").json()["processes"]
        return {(each["role"], each["rank"], each["dp_rank"]): each["pid"] for each in processes}

    old, settings = write("old"), {"admin_api_key": ADMIN, "dp_size": 2, "tokenizer_worker_num": 2}
    with Cluster(tmp_path, tenants_config=tmp_path / "tenants.yaml", **settings) as cluster:
        assert statuses(old) == {200}
        before, new = pids(), write("new")
        assert call(cluster, ADMIN, "/tenants/reload").json() == {"success": True, "tenants": 10_000}
        assert (statuses(old), statuses(new)) == ({401}, {200})
        assert len(use(cluster)) == 10_000
        assert f'kvtier_tenant_prompt_tokens_total{{tenant="tenant-{9999:057}"}} 16' in scrape(cluster)
        newest = write("sig")
        cluster.process.send_signal(signal.SIGHUP)
        eventually(lambda: statuses(newest) == {200})
        assert pids() == before
        os.kill(before["tokenizer", 0, 0], signal.SIGKILL)
        os.kill(before["scheduler", 0, 1], signal.SIGKILL)
        eventually(lambda: cluster.log.count("recovered") == 2)
        assert (statuses(new), statuses(newest)) == ({401}, {200})
    assert "Traceback" not in cluster.log, cluster.log


def test_a_capacity_needs_a_store_with_an_index(tmp_path):
    (tmp_path / "tenants.yaml").write_text(FILE)
    cluster = Cluster(tmp_path, tenants_config=tmp_path / "tenants.yaml", hicache_storage_backend="s3")
    assert "'alice' has a storage_capacity" in cluster.fail_to_start()
