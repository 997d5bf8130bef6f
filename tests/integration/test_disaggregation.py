"""One server prefills and another decodes, as routers ask them to. The output is that of one server."""

import contextlib
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import httpx
import pytest

from support.adapters import tiny_adapter
from support.cluster import Cluster, assert_same_output, eventually, prompt, tiers
from support.machine_controller import MachineController
from support.models import tiny_model
from support.network import HostedCluster, network
from support.peering import endpoints, key_file, router, wait_reachable
from support.sse import events
from support.vision import data_url, marker, picture, tiny_seeing_model

slow = pytest.mark.slow
SETTINGS = {"hicache_storage_backend": "none", "max_total_tokens": 4096, "chunked_prefill_size": 64}
REMOTE_DECODE = {"do_remote_decode": True, "do_remote_prefill": False, "remote_host": None}
SOON_S = 10  # far below the 30 s for which pages that nobody releases are held
ROOMS, SEEDS = count(1), count(1)


def started(stack, *clusters):
    with ThreadPoolExecutor() as threads:
        return list(threads.map(stack.enter_context, clusters))


@contextlib.contextmanager
def pair(folder, prefill=(), decode=(), make=(Cluster, Cluster), addresses=None, **settings):
    """Each lists the other. The file `pause` slows the steps of the scheduler that it names."""
    if not (folder / "model").exists():
        tiny_model(folder / "model")
    first, second = addresses or endpoints(2)
    settings = (
        SETTINGS
        | {"peer_key_file": key_file(folder), "env": {"PAUSE_FILE": str(folder / "pause")}}
        | settings
    )
    roles = [
        {"disaggregation_mode": "prefill", "peer_endpoint": first, "peers": second, **dict(prefill)},
        {"disaggregation_mode": "decode", "peer_endpoint": second, "peers": first, **dict(decode)},
    ]
    clusters = [kind(folder, **settings | role) for kind, role in zip(make, roles, strict=True)]
    for each in clusters:
        each.command = (sys.executable, "-P", "-m", "support.pausing_scheduler")
    with contextlib.ExitStack() as stack:
        for each in started(stack, *clusters):
            if not each.settings.get("controller"):
                eventually(lambda each=each: each.stats().get("peers", {}).get("reachable") == 1)
        yield clusters
    for each in clusters:
        assert "Traceback" not in each.log or "; restarting" in each.log, each.log


@contextlib.contextmanager
def slowed(cluster, step_s):
    (pause := cluster.folder / "pause").write_text(f"{cluster.pids('scheduler')[0]} {step_s}")
    try:
        yield
    finally:
        pause.unlink()


def room(host="127.0.0.1"):
    return {"bootstrap_host": host, "bootstrap_port": None, "bootstrap_room": next(ROOMS)}


def fresh(length):
    return prompt(length, next(SEEDS))


def at_once(prefill, decode, tokens, host="127.0.0.1", **fields):
    """Does as sglang-router, and returns the decoder's reply."""
    with ThreadPoolExecutor() as threads:
        fields = room(host) | fields
        first, second = (threads.submit(each.generate, tokens, 8, **fields) for each in (prefill, decode))
        assert len(first.result()["output_ids"]) == 1
        return second.result()


def in_turn(prefill, decode, tokens, **fields):
    """Does as vllm-router and llm-d."""
    params = prefill.generate(tokens, 1, kv_transfer_params=REMOTE_DECODE, **fields)["kv_transfer_params"]
    return decode.generate(tokens, 8, kv_transfer_params=params, **fields)


def from_peer(reply):
    assert tiers(reply)[2] == reply["meta_info"].get("peer_cached_tokens", 0)
    return tiers(reply)[2]


def hold_nothing(*clusters):
    for each in clusters:
        assert each.assert_idle(SOON_S)["pinned_tokens"] == 0


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_model((folder := tmp_path_factory.mktemp("disaggregation")) / "model")
    return folder


@pytest.fixture(scope="module")
def alone(folder):
    with Cluster(folder, **SETTINGS, disable_radix_cache=True) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def servers(folder):
    with pair(folder) as clusters:
        yield clusters


@pytest.mark.parametrize("protocol", [at_once, in_turn])
def test_the_decoder_takes_the_prefills_pages_and_the_next_turn_takes_the_replys(servers, alone, protocol):
    prefill, decode = servers
    reply = protocol(prefill, decode, tokens := fresh(300))
    assert from_peer(reply) == 288
    assert_same_output(reply, alone.generate(tokens, 8))
    hold_nothing(*servers)

    turn = tokens + decode.generate(tokens, 60, {"ignore_eos": True})["output_ids"] + fresh(20)
    again = prefill.generate(turn, kv_transfer_params=REMOTE_DECODE)
    assert (tiers(again), from_peer(again)) == ((288, 0, 64), 64)
    assert_same_output(again, alone.generate(turn, 1))
    decode.generate(turn, kv_transfer_params=again["kv_transfer_params"])
    hold_nothing(*servers)


def test_pages_are_held_until_the_decoder_has_them(servers):
    prefill, decode = servers
    params = prefill.generate(tokens := fresh(100), 1, kv_transfer_params=REMOTE_DECODE)["kv_transfer_params"]
    assert prefill.stats()["pinned_tokens"] == 96
    assert from_peer(decode.generate(tokens, kv_transfer_params=params)) == 96
    hold_nothing(*servers)


def test_pages_leave_as_chunks_end_and_a_waiting_decoder_holds_up_no_other_request(servers, alone):
    (prefill, decode), tokens, fields = servers, fresh(1000), room()
    pulled = decode.stats()["peers"]["pulled_bytes"]
    with ThreadPoolExecutor(12) as threads:
        with slowed(prefill, 1):
            threads.submit(prefill.generate, tokens, **fields)
            replies = [threads.submit(decode.generate, tokens, 8, **fields) for _ in range(10)]
            eventually(lambda: decode.stats()["peers"]["pulled_bytes"] > pulled)
            assert decode.generate(fresh(20))["output_ids"]
            assert prefill.stats()["open_leases"] == 1 and not any(reply.done() for reply in replies)
        for reply in replies:
            assert reply.result()["meta_info"]["cached_tokens"] >= 992
            assert_same_output(reply.result(), alone.generate(tokens, 8))
    hold_nothing(*servers)


@pytest.mark.parametrize("leaves", ["prefill", "decode"])
def test_when_one_sides_client_hangs_up_the_other_ends_and_holds_nothing(servers, alone, leaves):
    (prefill, decode), tokens, fields = servers, fresh(1000), room()
    left, other = servers if leaves == "prefill" else servers[::-1]
    pulled = decode.stats()["peers"]["pulled_bytes"]
    with ThreadPoolExecutor() as threads:
        with slowed(prefill, 1):
            threads.submit(left.post, "/generate", {"input_ids": tokens, "rid": "leaving", **fields})
            reply = threads.submit(other.generate, tokens, 8, **fields)
            eventually(lambda: decode.stats()["peers"]["pulled_bytes"] > pulled)
            left.post("/abort_request", {"rid": "leaving"})
        if other is decode:
            assert 0 < from_peer(reply.result()) < 992
            assert_same_output(reply.result(), alone.generate(tokens, 8))
    hold_nothing(*servers)


def test_private_pages_stay_and_an_unlisted_host_is_not_contacted(servers, alone):
    prefill, decode = servers
    assert from_peer(at_once(prefill, decode, fresh(100), store=False)) == 0
    (unlisted,) = endpoints(1)
    with socket.create_server(("127.0.0.2", port := int(unlisted.split(":")[2]))) as trap:
        source = {"remote_kv_source": {"remote_host": "127.0.0.2", "remote_port": port}}
        reply = decode.generate(tokens := fresh(100), 8, kv_transfer_params=source)
        trap.setblocking(False)
        with pytest.raises(BlockingIOError):
            trap.accept()
    assert_same_output(reply, alone.generate(tokens, 8))
    hold_nothing(*servers)


def test_a_decoder_that_is_tried_first_ends_below_its_threshold(servers):
    _, decode = servers
    body = {"prompt": fresh(100), "max_tokens": 4, "cache_hit_threshold": 0.5}
    [choice] = decode.call("POST", "/v1/completions", body)["choices"]
    assert (choice["finish_reason"], choice["text"]) == ("cache_threshold", "")
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "cache_hit_threshold": 1}
    for path in ("/v1/chat/completions", "/v1/messages"):
        for stream in (False, True):
            assert "cache_threshold" in decode.post(path, chat | {"stream": stream}).text
    response = decode.call("POST", "/v1/responses", {"input": "Hi", "cache_hit_threshold": 1})
    assert response["incomplete_details"] == {"reason": "cache_threshold"}
    decode.generate(body["prompt"][:60])
    assert decode.call("POST", "/v1/completions", body)["choices"][0]["finish_reason"] != "cache_threshold"


def test_a_room_can_be_used_again(servers):
    fields = room()
    for _ in range(3):
        assert from_peer(at_once(*servers, fresh(100), **fields)) == 96
        hold_nothing(*servers)


def test_a_room_needs_a_role(alone):
    refusal = alone.post("/generate", {"input_ids": fresh(5)} | room())
    assert refusal.status_code == 400 and "--disaggregation-mode" in refusal.text


def without_ids(value):
    """A reply without what differs between two servers."""
    if isinstance(value, list):
        return [*map(without_ids, value)]
    if isinstance(value, float):
        return pytest.approx(value, abs=1e-3)
    if not isinstance(value, dict):
        return value
    own = ("id", "created", "cached", "miss_", "peer_", "prompt_tokens_details")
    return {name: without_ids(each) for name, each in value.items() if not name.startswith(own)}


@slow
@pytest.mark.parametrize("name", ["sglang_router", "vllm_router"])
def test_under_a_stock_router(servers, alone, name):
    def words():
        return "".join(chr(97 + token % 26) for token in fresh(100))

    def chat(**fields):
        return "/v1/chat/completions", {
            "messages": [{"role": "user", "content": words()}],
            **greedy,
            **fields,
        }

    greedy = {"model": str(alone.model), "temperature": 0, "max_tokens": 8}
    sampling = {"sampling_params": {"temperature": 0, "max_new_tokens": 8}}
    schema = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    tools = [{"type": "function", "function": {"name": "switch", "parameters": schema}}]
    handed_off = [
        ("/generate", {"text": words(), "return_logprob": True, **sampling}),
        ("/generate", {"input_ids": [fresh(300), fresh(350)], **sampling}),
        ("/v1/completions", {"prompt": [words(), words()], "n": 2, "logprobs": 2, **greedy}),
        chat(logprobs=True, top_logprobs=2),
        chat(n=2, temperature=1, seed=3),
        chat(tools=tools, tool_choice="required", max_tokens=80),
    ]
    scored = [("/v1/completions", {"prompt": words(), "echo": True, "logprobs": 1, **greedy})]
    if name == "sglang_router":  # The other drops `logprob_start_len`.
        scored += [
            ("/generate", {"text": words(), "return_logprob": True, "logprob_start_len": 0, **sampling})
        ]
    prefill, decode = servers
    with router(name, prefill, decode) as http:
        for path, body in handed_off + scored:
            before, reply = decode.stats()["requests"]["peer_hit_tokens"], http.post(path, json=body)
            assert reply.status_code == 200, reply.text
            assert without_ids(reply.json()) == without_ids(alone.call("POST", path, body)), body
            assert decode.stats()["requests"]["peer_hit_tokens"] - before >= 96 * ((path, body) in handed_off)
        path, body = chat(stream=True, stream_options={"include_usage": True})
        before = decode.stats()["requests"]["peer_hit_tokens"]
        with http.stream("POST", path, json=body) as response:
            *chunks, last = events(response)
        text = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
        whole = alone.call("POST", path, body | {"stream": False, "stream_options": None})
        assert text == whole["choices"][0]["message"]["content"]
        assert without_ids(last["usage"]) == without_ids(whole["usage"])
        assert decode.stats()["requests"]["peer_hit_tokens"] - before == 112

        with slowed(prefill, 1):
            with pytest.raises(httpx.ReadTimeout):
                http.post("/generate", json={"input_ids": fresh(2000), **sampling}, timeout=1.5)
            hold_nothing(*servers)


@slow
def test_hybrids_images_and_tenants_under_a_router(tmp_path):
    tiny_seeing_model(tmp_path / "model", "qwen3_5")
    (tenants := tmp_path / "tenants.yaml").write_text(
        "tenants: {alice: {api_keys: [a]}, bob: {api_keys: [b]}}"
    )
    settings = {"tokenizer": None, "page_size": 8}
    text, image = f"Look at {marker('qwen3_5')} and say what it shows. " + "Well? " * 20, data_url(picture(1))
    with Cluster(tmp_path, **SETTINGS | settings, disable_radix_cache=True) as alone:
        expected = alone.generate(text, 8, image_data=image)
    whole = (expected["meta_info"]["prompt_tokens"] - 1) // 8 * 8

    def admin(folder, **settings):
        (cluster := Cluster(folder, **settings)).headers["Authorization"] = "Bearer admin"
        return cluster

    settings |= {"tenants_config": tenants, "admin_api_key": "admin", "make": (admin, admin)}
    body = {"text": text, "image_data": image, "return_logprob": True}
    body["sampling_params"] = {"temperature": 0, "max_new_tokens": 8}
    with pair(tmp_path, **settings) as (prefill, decode), router("sglang_router", prefill, decode) as http:
        for key, hit in (("a", (0, 0, whole)), ("b", (0, 0, whole)), ("a", (whole, 0, 0))):
            reply = http.post("/generate", json=body, headers={"Authorization": f"Bearer {key}"}).json()
            assert "meta_info" in reply, reply
            assert tiers(reply) == hit
            assert_same_output(reply, expected)
        assert prefill.stats()["requests"]["peer_hit_tokens"] == 0
        hold_nothing(prefill, decode)


@slow
def test_adapters_replicas_and_a_machines_controller(folder, tmp_path):
    (tmp_path / "model").symlink_to(folder / "model")
    adapters, (first, second) = f"tuned={tiny_adapter(folder / 'model', tmp_path / 'tuned')}", endpoints(2)
    flags = (
        "--peer-endpoint",
        second,
        "--peers",
        first,
        "--peer-key-file",
        key_file(tmp_path),
        "--page-size=16",
    )
    with MachineController(*flags) as machine, contextlib.ExitStack() as stack:
        attached = {"controller": machine.start().endpoint, "peers": None, "peer_endpoint": None}
        prefill, decode = stack.enter_context(
            pair(tmp_path, {"dp_size": 2}, attached, addresses=(first, second), lora_paths=adapters)
        )
        wait_reachable(machine.stats)
        for protocol in (at_once, in_turn):
            reply = protocol(prefill, decode, tokens := fresh(300), lora_path="tuned")
            assert from_peer(reply) == 288
            hold_nothing(prefill, decode)
            assert_same_output(reply, decode.generate(tokens, 8, lora_path="tuned", cache_salt="cold"))
            assert from_peer(decode.generate(tokens)) == 0
        decode.drain()
        assert from_peer(prefill.generate(tokens)) == 288

        for _ in range(30):  # until the replicas' host tier is full
            prefill.generate(tokens := fresh(1000), 1)
        prefill.drain()
        assert from_peer(decode.generate(tokens)) == 992


@slow
def test_decoders_that_are_retracted_give_the_same_output(folder, alone, tmp_path):
    (tmp_path / "model").symlink_to(folder / "model")
    prompts, sampling = [fresh(100) for _ in range(4)], {"ignore_eos": True}
    with (
        pair(tmp_path, decode={"max_total_tokens": 512}) as (prefill, decode),
        ThreadPoolExecutor(8) as threads,
    ):
        with slowed(decode, 0.2):  # until all of them run
            replies = []
            for tokens in prompts:
                threads.submit(prefill.generate, tokens, **(fields := room()))
                replies.append(threads.submit(decode.generate, tokens, 300, sampling, **fields))
            eventually(lambda: decode.stats()["device"]["held"] >= 3 * 112)
        for tokens, reply in zip(prompts, replies, strict=True):
            assert from_peer(reply.result()) == 96
            assert_same_output(reply.result(), alone.generate(tokens, 300, sampling))
        assert "kvtier_retractions_total 0.0" not in decode.get("/metrics").text
        hold_nothing(prefill, decode)


@slow
def test_llm_ds_shared_storage_needs_no_drain(folder, alone, tmp_path):
    settings = {"model_path": folder / "model", "hicache_write_policy": "write_back"}
    with contextlib.ExitStack() as stack:
        prefill, decode = started(stack, Cluster(tmp_path, **settings), Cluster(tmp_path, **settings))
        prefill.generate(tokens := fresh(300), 1, cache_hit_threshold=0)
        reply = decode.generate(tokens, 8, cache_hit_threshold=0)
        assert tiers(reply) == (0, 0, 288)
        assert_same_output(reply, alone.generate(tokens, 8))


@slow
def test_across_a_slow_link_that_is_cut_and_when_the_prefill_dies(folder, alone, tmp_path):
    (tmp_path / "model").symlink_to(folder / "model")
    with network(2, delay_s=0.005) as hosts:
        make = [
            lambda *given, host=host, **settings: HostedCluster(host, *given, **settings) for host in hosts
        ]
        addresses, host = [f"tcp://{each.address}:8998" for each in hosts], hosts[0].address
        with pair(tmp_path, {"tp_size": 2}, make=make, addresses=addresses) as (prefill, decode):
            for fault in ("none", "cut", "none", "kill"):
                tokens, fields, pulled = fresh(1000), room(host), decode.stats()["peers"]["pulled_bytes"]
                with ThreadPoolExecutor() as threads:
                    with slowed(prefill, 1):
                        threads.submit(prefill.post, "/generate", {"input_ids": tokens, **fields})
                        reply = threads.submit(decode.generate, tokens, 8, **fields)
                        eventually(lambda pulled=pulled: decode.stats()["peers"]["pulled_bytes"] > pulled)
                        hosts[0].is_cut = fault == "cut"
                        if fault == "kill":
                            os.kill(prefill.pids("controller")[0], signal.SIGKILL)
                    assert (from_peer(reply.result()) == 992) == (fault == "none")
                assert_same_output(reply.result(), alone.generate(tokens, 8))
                hold_nothing(decode)
                if fault == "cut":
                    wait_reachable(decode.stats, 0)
                    hosts[0].is_cut = False
                    wait_reachable(decode.stats)
            eventually(lambda: "; restarting" in prefill.log)
