"""`/generate` on the real cluster."""

import contextlib
import http.client
import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support.cluster import assert_same_output, eventually, prompt, tiers
from support.fake_tokenizer import FakeTokenizer
from support.models import oracle
from support.sse import events

GREEDY = {"temperature": 0, "max_new_tokens": 24}
ENDLESS = {"input_ids": [5, 6], "sampling_params": {"temperature": 0, "max_new_tokens": 2040}}


def report(cluster):
    return cluster.call("GET", "/dashboard.json")


def wait_open(cluster, requests):
    eventually(lambda: (now := report(cluster))["running"] + now["queued"] == requests)


def connect(cluster):
    connection = http.client.HTTPConnection(cluster.url.removeprefix("http://"), timeout=60)
    connection.connect()
    return connection


@contextlib.contextmanager
def only_worker(cluster, number):
    """Meanwhile, new connections can reach only this worker."""
    other = psutil.Process(cluster.pids("tokenizer")[1 - number])
    other.suspend()
    try:
        eventually(lambda: other.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        other.resume()


def connect_to_each_worker(cluster):
    connections = []
    for number in range(2):
        with only_worker(cluster, number):
            connections.append(connect(cluster))
            connections[-1].request("GET", "/health")
            connections[-1].getresponse().read()
    return connections


def send(connection, body):
    connection.request("POST", "/generate", json.dumps(body))
    return connection


def reply_on(connection):
    with contextlib.closing(connection):
        return json.load(connection.getresponse())


def test_a_stream_grows_to_the_whole_reply(cluster, http):
    body = {"text": "Stream é", "sampling_params": GREEDY, "return_logprob": True}
    whole = cluster.call("POST", "/generate", body)
    assert whole["text"] == FakeTokenizer().decode(whole["output_ids"])
    assert whole["meta_info"]["finish_reason"] == {"type": "length"}
    assert (whole["meta_info"]["prompt_tokens"], whole["meta_info"]["completion_tokens"]) == (9, 24)
    *parts, last = events(http.post("/generate", json=body | {"stream": True}))
    assert_same_output(last, whole)
    assert last["text"] == whole["text"]
    assert all(last["text"].startswith(part["text"]) for part in parts)
    assert all(part["meta_info"]["finish_reason"] is None for part in parts)


def test_stop_strings_and_stop_tokens(cluster):
    whole = cluster.generate("Stop", 60)
    stop = next(character for character in whole["text"][3:] if character.isalnum())
    stopped = cluster.generate("Stop", 2000, {"stop": [stop]})
    assert stopped["text"] == whole["text"].partition(stop)[0]
    assert stopped["meta_info"]["finish_reason"] == {"type": "stop", "matched": stop}

    token = whole["output_ids"][5]
    stopped = cluster.generate("Stop", 60, {"stop_token_ids": [token]})
    assert stopped["output_ids"] == whole["output_ids"][: whole["output_ids"].index(token) + 1]
    assert stopped["text"] == FakeTokenizer().decode(stopped["output_ids"][:-1])


def test_an_exact_fit_runs_and_one_more_token_is_refused(cluster):
    assert len(cluster.generate(prompt(2040, 1), 8)["output_ids"]) == 8
    assert cluster.generate(prompt(2048, 1), 0)["output_ids"] == []
    assert len(cluster.generate(prompt(2045, 1), None)["output_ids"]) == 3
    refused = cluster.post(
        "/generate", {"input_ids": prompt(2040, 1), "sampling_params": {"max_new_tokens": 9}}
    )
    assert refused.status_code == 400
    assert "KV pool" in refused.text


def test_a_seed_fixes_the_draw(cluster):
    params = [{"max_new_tokens": 16, "temperature": 5, "seed": seed} for seed in (1, 1, 2, None, None)]
    replies = cluster.call("POST", "/generate", {"text": ["Draw"] * 5, "sampling_params": params})
    first, again, *others = (tuple(reply["output_ids"]) for reply in replies)
    assert first == again
    assert len({first, *others}) == 4


def test_sglangs_name_for_the_seed(cluster):
    draws = [
        cluster.generate("hi", 8, {"temperature": 100, name: 7})["output_ids"]
        for name in ("seed", "sampling_seed")
    ]
    assert draws[0] == draws[1]


def test_logprobs_can_carry_their_tokens_text(cluster):
    reply = cluster.generate(
        "hi", 1, return_text_in_logprobs=True, logprob_start_len=0, token_ids_logprob=[65]
    )
    meta_info = reply["meta_info"]
    assert [triple[1:] for triple in meta_info["input_token_logprobs"]] == [[104, "h"], [105, "i"]]
    assert meta_info["output_token_ids_logprobs"][0][0][1:] == [65, "A"]


def test_logprobs_are_right_in_a_mixed_chunked_and_cached_batch(cluster, http):
    import torch

    prompts = [prompt(300, 2), prompt(20, 3), prompt(280, 2), prompt(1, 4), prompt(140, 5)]
    starts, chosen = [0, None, 200, 0, -1], [9, 300]
    cluster.generate(prompts[0])
    body = {
        "input_ids": prompts,
        "sampling_params": {"temperature": 0, "max_new_tokens": 3},
        "return_logprob": [start is not None for start in starts],
        "logprob_start_len": starts,
        "top_logprobs_num": 2,
        "token_ids_logprob": chosen,
    }
    replies = cluster.call("POST", "/generate", body)
    assert [tiers(replies[index]) for index in (0, 2)] == [(0, 0, 0), (199, 0, 0)]
    assert "output_token_logprobs" not in replies[1]["meta_info"]

    for ids, start, reply in zip(prompts, starts, replies, strict=True):
        tokens, meta_info = ids + reply["output_ids"], reply["meta_info"]
        with torch.inference_mode():
            expected = oracle(cluster.model)(torch.tensor([tokens])).logits[0].log_softmax(-1)
        assert reply["output_ids"] == expected[len(ids) - 1 : -1].argmax(-1).tolist()
        if start is None:
            continue
        own, top, listed = (
            meta_info[f"input_{kind}_logprobs"] + meta_info[f"output_{kind}_logprobs"]
            for kind in ("token", "top", "token_ids")
        )
        positions = range(len(ids) if start < 0 else start, len(tokens))
        for position, *got in zip(positions, own, top, listed, strict=True):
            if position == 0:
                assert got == [[None, ids[0], None], None, None]
                continue
            row = expected[position - 1]
            wanted = [tokens[position], *row.topk(2).indices.tolist(), *chosen]
            triples = [[pytest.approx(float(row[token]), abs=1e-3), token, None] for token in wanted]
            assert [got[0], *got[1], *got[2]] == triples

    streamed = {
        event["index"]: event for event in events(http.post("/generate", json=body | {"stream": True}))
    }
    assert [streamed[index]["output_ids"] for index in range(5)] == [each["output_ids"] for each in replies]


def test_equal_rids_on_several_workers_get_their_own_replies(cluster):
    connections = connect_to_each_worker(cluster) + connect_to_each_worker(cluster)
    bodies = [{"input_ids": prompt(9, seed), "sampling_params": GREEDY, "rid": "same"} for seed in range(4)]
    expected = [cluster.call("POST", "/generate", body)["output_ids"] for body in bodies]
    sent = [send(connection, body) for connection, body in zip(connections, bodies, strict=True)]
    assert [reply_on(connection)["output_ids"] for connection in sent] == expected


def test_an_abort_reaches_every_worker_and_matches_the_rid_whole(cluster):
    twins = [send(connection, ENDLESS | {"rid": "job"}) for connection in connect_to_each_worker(cluster)]
    bystander = send(connect(cluster), ENDLESS | {"rid": "job-2"})
    wait_open(cluster, 3)
    assert cluster.post("/abort_request", {"rid": "job"}).json() == {"aborted": 2}
    assert [reply_on(twin)["meta_info"]["finish_reason"] for twin in twins] == [{"type": "abort"}] * 2
    assert cluster.call("POST", "/abort_request", {"abort_all": True}) == {"aborted": 1}
    assert reply_on(bystander)["meta_info"]["id"] == "job-2"


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_aborts_its_own_request_alone(cluster, stream):
    aborted = report(cluster)["requests"]["finished"]["abort"]
    body = ENDLESS | {"rid": "same", "stream": stream}
    connections = [send(connection, body) for connection in connect_to_each_worker(cluster)]
    wait_open(cluster, 2)
    for left, connection in zip((1, 0), connections, strict=True):
        connection.close()
        wait_open(cluster, left)
    eventually(lambda: report(cluster)["requests"]["finished"]["abort"] == aborted + 2)


def test_overload_is_refused_with_flat_memory(cluster):
    holders = [send(each, ENDLESS) for _ in range(4) for each in connect_to_each_worker(cluster)]
    wait_open(cluster, 8)
    errors = report(cluster)["requests"]["finished"]["error"]
    workers = [psutil.Process(pid) for pid in cluster.pids("tokenizer")]
    body = json.dumps({"input_ids": prompt(1000, 6)}).ljust(500_000)

    def refused(connection, times):
        for _ in range(times):
            connection.request("POST", "/generate", body)
            response = connection.getresponse()
            assert (response.status, response.getheader("Retry-After")) == (503, "1")
            assert "full" in json.load(response)["error"]["message"]

    def memory():
        return sum(process.memory_info().rss for process in workers)

    connections = connect_to_each_worker(cluster)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(refused, connections, [10, 10]))
        before = memory()
        list(pool.map(refused, connections, [100, 100]))
    assert memory() - before < 10 << 20, "100 MB of refused bodies left some behind"
    assert report(cluster)["requests"]["finished"]["error"] == errors + 220
    assert cluster.get("/health").status_code == 200
    for connection in holders + connections:
        connection.close()
    wait_open(cluster, 0)
    assert len(cluster.generate("Again")["output_ids"]) == 4
