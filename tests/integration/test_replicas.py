"""Replicas behind one port."""

import contextlib
import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.cluster import Cluster, assert_same_output, eventually, prompt, tiers
from support.events import Subscriber
from support.models import reference, tiny_model

LONG = {"ignore_eos": True}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")
    settings = {"max_total_tokens": 2048, "max_running_requests": 2, "record_trace": folder / "trace.jsonl"}
    with Cluster(folder, dp_size=2, **settings) as cluster:
        yield cluster
    assert "Traceback" not in cluster.log, cluster.log


@pytest.fixture
def cluster(shared):
    eventually(lambda: len(loads(shared)) == 2)
    shared.flush()
    yield shared
    shared.assert_idle()


def loads(cluster):
    return [each["num_reqs"] for each in cluster.get("/get_load").json() if "error" not in each]


def replica(reply):
    return reply["meta_info"]["dp_rank"]


def pid(cluster, role, dp_rank):
    processes = cluster.get("/server_info").json()["processes"]
    return next(each["pid"] for each in processes if (each["role"], each["dp_rank"]) == (role, dp_rank))


@pytest.mark.parametrize("salt", ["", "private"])
def test_new_prompts_spread_and_each_returns_to_its_replica(cluster, salt):
    prompts = [prompt(200, f"{salt}{seed}") for seed in range(6)]
    cold = [cluster.generate(tokens, cache_salt=salt) for tokens in prompts]
    assert 2 <= sum(map(replica, cold)) <= 4
    for tokens, before in reversed(list(zip(prompts, cold, strict=True))):
        again = cluster.generate(tokens, cache_salt=salt)
        assert (replica(again), tiers(again)) == (replica(before), (199, 0, 0))
        assert_same_output(again, before)
    assert cluster.stats()["device"]["capacity"] == 4096
    assert 'kvtier_hit_tokens_total{tier="device"}' in cluster.get("/metrics").text
    assert len((cluster.folder / "trace.jsonl").read_text().splitlines()) >= 11


def test_a_hot_prefix_spreads_when_its_replica_is_busy(cluster):
    hot = prompt(400, "hot")
    cluster.generate(hot)
    cluster.drain()
    body = {"input_ids": [[*hot, end] for end in range(6)], "sampling_params": {"max_new_tokens": 8}}
    replies = cluster.post("/generate", body).json()
    assert set(map(replica, replies)) == {0, 1}
    assert all(sum(tiers(reply)) == 400 for reply in replies)


def test_the_replicas_share_one_host_tier_as_large_as_theirs_together(cluster):
    tokens = prompt(300, "shared")
    cold = cluster.generate(tokens, store=False)
    stats = cluster.assert_idle()
    assert (stats["host"]["capacity"], stats["host"]["cached"]) == (2 * 2 * 2048, 288)
    body = {
        "input_ids": [tokens] * 6,
        "sampling_params": {"max_new_tokens": 4, "temperature": 0},
        "store": False,
    }
    replies = cluster.post("/generate", body).json()
    assert (0, 288, 0) in [tiers(reply) for reply in replies if replica(reply) != replica(cold)]
    assert all(reply["output_ids"] == cold["output_ids"] for reply in replies)
    stats = cluster.assert_idle()
    assert (stats["device"]["cached"], stats["host"]["cached"]) == (2 * 288, 288)


def test_the_pools_add_up(cluster):
    """The prompts fill 85% of all pools, and exceed the host's 8,192 tokens by a quarter."""
    prompts = [prompt(401, f"sum{seed}") for seed in range(26)]
    hits = [sum(tiers(cluster.generate(tokens, 1, store=False))) for tokens in prompts * 2]
    assert hits[26:] == [400] * 26


def test_the_shared_controller_is_restarted_while_the_replicas_serve(cluster):
    tokens = prompt(300, "machine")
    cold = cluster.generate(tokens)
    cluster.drain()
    ranks = cluster.pids("controller") + cluster.pids("scheduler")
    os.kill(old := pid(cluster, "machine", 0), signal.SIGKILL)
    assert_same_output(cluster.generate(tokens), cold)
    cluster.wait_replaced("machine", old)
    eventually(lambda: cluster.stats()["controller"]["attached"])
    assert cluster.post("/flush_cache").is_success
    assert tiers(cluster.generate(tokens)) == (0, 0, 288)
    assert cluster.pids("controller") + cluster.pids("scheduler") == ranks
    cluster.post("/cache/drain")  # which reports what was lost meanwhile


def test_pins_and_conversations_reach_across_replicas(cluster):
    body = {"input_ids": prompt(100, "pinned")}
    cluster.generate(body["input_ids"])
    assert cluster.post("/cache/pin", body).json() == {"pinned_tokens": 96}
    assert [each["pinned_tokens"] for each in cluster.stats()["replicas"]] == [96, 96]
    assert cluster.stats()["pinned_tokens"] == 96
    assert len(cluster.get("/cache/pins").json()["pins"]) == 1
    assert cluster.post("/cache/unpin", body).json() == {"unpinned_tokens": 96}
    cluster.post("/open_session", {"session_id": "s"})
    cluster.generate(prompt(40, "session"), rid="one", session_params={"id": "s"})
    assert tiers(cluster.generate([5], session_params={"id": "s", "rid": "one"})) == (43, 0, 0)
    response = cluster.post("/v1/responses", {"input": "Hi", "max_output_tokens": 1}).json()
    assert cluster.get(path := f"/v1/responses/{response['id']}").json() == response
    assert cluster.post(
        "/v1/responses", {"input": [{"id": response["output"][0]["id"]}], "max_output_tokens": 1}
    ).is_success
    assert [cluster.request("DELETE", path).status_code for _ in range(2)] == [200, 404]


@pytest.mark.parametrize("role", ["scheduler", pytest.param("controller", marks=pytest.mark.slow)])
def test_a_dead_replicas_requests_move_and_hit_in_the_shared_host(cluster, role):
    tokens = prompt(300, role)
    cold = cluster.generate(tokens, 20)
    cluster.drain()
    os.kill(stopped := pid(cluster, "scheduler", replica(cold)), signal.SIGSTOP)
    victim = pid(cluster, role, replica(cold))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(cluster.generate, tokens, 20)
        eventually(lambda: cluster.get("/health").is_success)
        os.kill(victim, signal.SIGKILL)
        moved = waiting.result()
    assert (replica(moved), tiers(moved)) == (1 - replica(cold), (0, 288, 0))
    assert_same_output(moved, cold)
    eventually(lambda: stopped not in cluster.pids("scheduler") and len(loads(cluster)) == 2)


@pytest.mark.slow
def test_a_moved_request_does_not_count_its_own_pages_as_a_hit(cluster):
    def replicas():
        return cluster.stats()["replicas"]

    def read_bytes(rank):
        return replicas()[rank]["transfers"]["load"]["bytes"]

    tokens = prompt(300, "moved")
    cluster.generate(tokens[:40], 1)
    cluster.drain()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(cluster.generate, tokens, 1500, LONG)
        eventually(
            lambda: cluster.post("/cache/lookup", {"input_ids": tokens}).json()["cached_tokens"] == 288
        )
        cluster.drain()
        first = loads(cluster).index(1)
        before = read_bytes(1 - first)
        os.kill(victim := pid(cluster, "scheduler", first), signal.SIGKILL)
        moved = running.result()
    eventually(lambda: victim not in cluster.pids("scheduler") and len(loads(cluster)) == 2)
    assert replica(moved) == 1 - first and read_bytes(1 - first) > before
    assert (tiers(moved), moved["meta_info"]["miss_reason"]) == ((40, 0, 0), "never_seen")


@pytest.mark.slow
@pytest.mark.parametrize("has_prefilled", [False, True])
def test_a_moved_request_reuses_its_own_pages_and_no_other_tenants(tmp_path, has_prefilled):
    """Bob has the whole prompt on both devices and in the store. Alice has sent only its first 160 tokens."""

    def post(key, path, **body):
        return cluster.post(path, {"input_ids": tokens} | body, headers={"x-api-key": key}).json()

    def generate(key, count, **body):
        return post(key, "/generate", sampling_params={"max_new_tokens": count} | LONG, **body)

    def read_bytes():
        return [each["transfers"]["load"]["bytes"] for each in cluster.stats()["replicas"]]

    tokens = prompt(300)
    (tmp_path / "tenants.yaml").write_text("tenants: {alice: {api_keys: [a]}, bob: {api_keys: [b]}}")
    settings = {"tenants_config": tmp_path / "tenants.yaml", "admin_api_key": "admin"}
    with Cluster(tmp_path, dp_size=2, max_total_tokens=4096, **settings) as cluster:
        cluster.headers["x-api-key"] = "admin"
        generate("b", 1)
        cluster.drain()
        assert post("b", "/cache/pin") == {"pinned_tokens": 288}
        assert cluster.stats()["pinned_tokens"] == 288
        generate("b", 8, input_ids=[tokens] * 32)
        token_bytes = sum(read_bytes()) / 288  # One replica computed Bob's pages, and the other read them.
        assert token_bytes == 1024
        first = replica(generate("a", 1, input_ids=tokens[:161]))
        cluster.drain()
        before = read_bytes()[1 - first]
        victim = pid(cluster, "scheduler", first)
        if not has_prefilled:
            os.kill(victim, signal.SIGSTOP)
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(generate, "a", 1500 if has_prefilled else 1)
            if has_prefilled:
                eventually(lambda: post("a", "/cache/lookup")["cached_tokens"] == 288)
                cluster.drain()
                os.kill(victim, signal.SIGSTOP)
            moved = running.result()
        assert replica(moved) == 1 - first
        assert tiers(moved) == ((161, 0, 0) if has_prefilled else (0, 160, 0))
        eventually(lambda: "recovered" in cluster.log)
        assert f"replica {first}'s scheduler rank 0 failed: it froze" in cluster.log
        # It read Alice's pages from the host. With Bob's, which lay on its device, it would have read none.
        assert (read_bytes()[1 - first] - before) / token_bytes == (288 if has_prefilled else 160)


def test_the_pins_of_all_replicas_are_listed(cluster):
    for seed in range(4):
        block = {"type": "text", "text": f"{seed} " * 40, "cache_control": {"type": "ephemeral"}}
        cluster.post("/v1/messages", {"max_tokens": 1, "messages": [{"role": "user", "content": [block]}]})
    assert all(each["pinned_tokens"] for each in cluster.stats()["replicas"])
    assert len(cluster.get("/cache/pins").json()["pins"]) == 4
    cluster.flush()


@pytest.mark.slow
def test_a_new_controller_joins_the_others_on_the_newest_store(tmp_path):
    with Cluster(tmp_path, dp_size=2, admin_api_key="admin") as cluster:
        options = json.dumps({"path": str(tmp_path / "second")})
        body = {"hicache_storage_backend_extra_config_json": options, "hicache_write_policy": "write_back"}
        admin = {"Authorization": "Bearer admin"}
        assert cluster.request("PUT", "/hicache/storage-backend", body, headers=admin).is_success
        os.kill(machine := pid(cluster, "machine", 0), signal.SIGKILL)
        cluster.wait_replaced("machine", machine)
        os.kill(old := pid(cluster, "controller", 1), signal.SIGKILL)
        eventually(lambda: old not in cluster.pids("controller") and len(loads(cluster)) == 2)
        eventually(lambda: cluster.stats()["controller"]["attached"])
        stores = [each["storage"] for each in cluster.stats()["replicas"]]
        assert [(each["location"], each["write_policy"]) for each in stores] == [
            (str(tmp_path / "second"), "write_back")
        ] * 2


@pytest.mark.slow
def test_a_store_that_stops_being_lossy_gets_no_page_that_came_through_the_codec(tmp_path):
    tokens = prompt(300)
    with Cluster(tmp_path, dp_size=2, admin_api_key="admin", store={"codec": "int8"}) as cluster:
        cluster.headers["x-api-key"] = "admin"
        cold = cluster.generate(tokens)
        cluster.post("/flush_cache")
        assert tiers(cluster.generate(tokens)) == (0, 0, 288)
        body = {"hicache_storage_backend_extra_config_json": '{"codec": "none"}'}
        assert cluster.request("PUT", "/hicache/storage-backend", body).is_success
        stats = cluster.assert_idle()
        assert (stats["device"]["cached"], stats["host"]["cached"]) == (0, 0)
        assert tiers(cluster.generate(tokens)) == (0, 0, 0)
        cluster.post("/flush_cache")
        exact = cluster.generate(tokens)
        assert tiers(exact) == (0, 0, 288)
        assert_same_output(exact, cold, 1e-5)


@pytest.mark.slow
def test_an_orderly_stop_stores_what_was_on_its_way_through_the_shared_host(tmp_path):
    with Cluster(tmp_path, dp_size=2) as cluster:
        cold = cluster.generate(prompt(900), 1)
        cluster.restart(dp_size=1)
        reply = cluster.generate(prompt(900), 1)
        assert tiers(reply) == (0, 0, 896)
        assert_same_output(reply, cold)


@pytest.mark.slow
def test_each_replica_publishes_its_device_and_the_shared_host(tmp_path):
    def pages(medium):
        return {(medium, (*tokens[:end],)) for end in range(16, 97, 16)}

    tokens, port = prompt(100), free_port_pair()
    events = [{"endpoint": f"tcp://127.0.0.1:{port + rank}"} for rank in range(2)]
    with Cluster(tmp_path, dp_size=2, kv_events_config=events[0]) as cluster, Subscriber(events[0]) as early:
        early.wait_for(set())
        cluster.generate(prompt(100, "private"), cache_salt="salt")
        used = replica(cluster.generate(tokens))
        early.wait_for(pages("CPU") | (pages("GPU") if used == 0 else set()))
        with Subscriber(events[1]) as late:
            late.wait_for(pages("CPU") | (pages("GPU") if used == 1 else set()))
            os.kill(machine := pid(cluster, "machine", 0), signal.SIGKILL)
            late.wait_for(pages("GPU") if used == 1 else set())
            cluster.wait_replaced("machine", machine)
            eventually(lambda: cluster.stats()["controller"]["attached"])
            assert replica(cluster.generate(tokens)) == used
            late.wait_for(pages("CPU") | (pages("GPU") if used == 1 else set()))
            cluster.flush()
            late.wait_for(set())
    assert "Traceback" not in cluster.log, cluster.log


def free_port_pair():
    while True:
        with socket.create_server(("127.0.0.1", 0)) as first, contextlib.suppress(OSError, OverflowError):
            socket.create_server(("127.0.0.1", first.getsockname()[1] + 1)).close()
            return first.getsockname()[1]


@pytest.mark.slow
def test_a_store_that_cannot_be_opened_ends_the_launch(tmp_path):
    (tmp_path / "store").write_text("")
    assert "store" in Cluster(tmp_path, dp_size=2).fail_to_start()


def test_a_new_router_learns_what_the_replicas_hold(cluster):
    prompts = [prompt(200, f"router{seed}") for seed in range(4)]
    cold = [cluster.generate(tokens) for tokens in prompts]
    os.kill(router := pid(cluster, "router", 0), signal.SIGKILL)
    cluster.wait_replaced("router", router)
    for tokens, before in zip(prompts, cold, strict=True):
        eventually(
            lambda tokens=tokens: cluster.post("/cache/lookup", {"input_ids": tokens}).json()[
                "cached_tokens_details"
            ]["device"]
        )
        assert replica(cluster.generate(tokens)) == replica(before)


def test_new_weights_reach_every_replica(cluster):
    new = tiny_model(cluster.folder / "new", seed=1)
    assert cluster.post("/update_weights_from_disk", {"model_path": str(new)}).is_success
    prompts = [prompt(100, seed) for seed in range(12)]
    body = {"input_ids": prompts, "sampling_params": {"max_new_tokens": 3, "temperature": 0} | LONG}
    replies = cluster.post("/generate", body).json()
    assert set(map(replica, replies)) == {0, 1}
    assert [reply["output_ids"] for reply in replies] == [reference(new, tokens, 3)[0] for tokens in prompts]


def test_streams_without_log_probs_have_the_tokens_of_whole_replies_with_them(cluster):
    def streamed(seed):
        sampling = {"max_new_tokens": 70, "temperature": 0} | LONG
        body = {"input_ids": prompt(20, seed), "sampling_params": sampling, "stream": True}
        with cluster.open("POST", "/generate", body) as reply:
            return [json.loads(line[6:])["output_ids"] for line in reply if line.startswith(b"data: {")]

    with ThreadPoolExecutor(6) as threads:
        streams = list(threads.map(streamed, range(6)))
    for seed, events in enumerate(streams):
        whole = cluster.generate(prompt(20, seed), 70, LONG)["output_ids"]
        assert events[-1] == whole
        assert all(event == whole[: len(event)] for event in events)
