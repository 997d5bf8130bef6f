"""Batching in the real cluster. Every reply is compared with that of a cluster without a cache."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.cluster import Cluster, assert_same_output, eventually, prompt, tiers
from support.models import tiny_model

POOL = 256


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("scheduling")


@pytest.fixture(scope="module")
def uncached(folder):
    with Cluster(folder, disable_radix_cache=True, chunked_prefill_size=7) as cluster:
        yield cluster
        assert cluster.assert_idle()["device"]["cached"] == 0


@pytest.fixture(scope="module")
def running(folder):
    with Cluster(folder, max_total_tokens=POOL, chunked_prefill_size=24) as cluster:
        yield cluster
    assert "Traceback" not in cluster.log, cluster.log


@pytest.fixture
def cluster(running):
    yield running
    running.assert_idle()


def together(cluster, prompts, new_tokens, **fields):
    sampling = {"max_new_tokens": new_tokens, "temperature": 0}
    body = {"input_ids": prompts, "sampling_params": sampling, "return_logprob": True}
    return cluster.call("POST", "/generate", body | fields)


def retractions(cluster):
    lines = cluster.get("/metrics").text.splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith("kvtier_retractions_total"))


def test_a_common_prefix_is_computed_once(cluster, uncached):
    prompts = [prompt(96, seed=1) + prompt(5, seed) for seed in range(100, 104)]
    replies = together(cluster, prompts, 4)
    assert sorted(map(tiers, replies)) == [(0, 0, 0), *[(96, 0, 0)] * 3]
    for reply, expected in zip(replies, together(uncached, prompts, 4), strict=True):
        assert_same_output(reply, expected)


def test_tenants_do_not_share_even_at_the_same_time(cluster):
    replies = together(cluster, [prompt(50, seed=2)] * 2, 1, cache_salt=["a", "b"])
    assert list(map(tiers, replies)) == [(0, 0, 0)] * 2


def test_retracted_requests_end_right_and_count_no_reuse(cluster, uncached):
    prompts, before = [prompt(20, seed) for seed in range(200, 205)], retractions(cluster)
    replies = together(cluster, prompts, 90)
    assert retractions(cluster) > before
    for reply, expected in zip(replies, together(uncached, prompts, 90), strict=True):
        assert_same_output(reply, expected)
        assert tiers(reply) == (0, 0, 0)


def test_the_decode_fast_path_ends_right_through_retractions_and_its_pages_are_sound(cluster, uncached):
    prompts, before = [prompt(20, seed) for seed in range(210, 215)], retractions(cluster)
    replies = together(cluster, prompts, 90, return_logprob=False)
    assert retractions(cluster) > before
    for tokens, reply, expected in zip(prompts, replies, together(uncached, prompts, 90), strict=True):
        assert reply["output_ids"] == expected["output_ids"]
        assert_same_output(
            hit := cluster.generate(turn := tokens + reply["output_ids"]), uncached.generate(turn)
        )
        assert sum(tiers(hit)) // 16 == 6  # Whether a partial page is left too depends on who ended last.


@pytest.mark.parametrize("new_tokens", [0, 1, 17])
def test_the_totals_balance_around_page_boundaries(cluster, uncached, new_tokens):
    lengths = (1, 15, 16, 17, 33)
    prompts = [prompt(length, seed=300 + 100 * new_tokens + length) for length in lengths]
    expected = together(uncached, prompts, new_tokens)
    for cached in [0] * 5, [0, 0, 0, 16, 32]:
        replies = together(cluster, prompts, new_tokens)
        assert [reply["meta_info"]["cached_tokens"] for reply in replies] == cached
        assert [len(reply["output_ids"]) for reply in replies] == [new_tokens] * 5
        for reply, solo in zip(replies, expected, strict=True):
            assert_same_output(reply, solo)


def test_a_request_that_fills_the_pool_runs_twice_and_its_output_is_reused(cluster, uncached):
    tokens = prompt(192, seed=3)
    expected = uncached.generate(tokens, POOL - 192)
    for cached in 0, 191:
        reply = cluster.generate(tokens, POOL - 192)
        assert_same_output(reply, expected)
        assert sum(tiers(reply)) == cached
    assert sum(tiers(cluster.generate(tokens + reply["output_ids"][:-1], 1))) == POOL - 2


@pytest.mark.parametrize("new_tokens", [0, 2])
def test_input_logprobs_do_not_depend_on_chunks_or_hits(cluster, uncached, new_tokens):
    tokens = prompt(65, seed=4 + new_tokens)
    for start in 0, 40:
        reply, expected = (
            each.generate(tokens, new_tokens, logprob_start_len=start) for each in (cluster, uncached)
        )
        ours, theirs = (each["meta_info"]["input_token_logprobs"] for each in (reply, expected))
        assert [entry[1] for entry in ours] == tokens[start:]
        assert [entry[0] for entry in ours[1:]] == pytest.approx([entry[0] for entry in theirs[1:]], abs=1e-3)
    assert tiers(reply) == (39, 0, 0)


def test_aborts_that_race_with_steps_cache_no_unwritten_page(cluster, uncached):
    prompts = [prompt(120, seed) for seed in range(400, 406)]
    with ThreadPoolExecutor(2) as threads:
        for tokens in prompts:
            reply = threads.submit(cluster.generate, tokens, 100, rid="victim")
            eventually(lambda reply=reply: reply.done() or cluster.stats()["open_leases"])
            list(threads.map(lambda _: cluster.post("/abort_request", {"rid": "victim"}), range(2)))
            assert reply.result()["meta_info"]["finish_reason"]["type"] in ("abort", "length")
    for reply, expected in zip(together(cluster, prompts, 4), together(uncached, prompts, 4), strict=True):
        assert_same_output(reply, expected)


def test_flushes_and_clears_under_traffic(cluster, uncached):
    prompts = [prompt(40, seed=5) + prompt(20, seed) for seed in range(500, 512)]
    with ThreadPoolExecutor(1) as thread:
        replies = thread.submit(together, cluster, prompts, 10)
        while not replies.done():
            cluster.flush()
            assert cluster.post("/hicache/storage-backend/clear").status_code == 200
    for reply, expected in zip(replies.result(), together(uncached, prompts, 10), strict=True):
        assert_same_output(reply, expected)


def test_new_weights_under_traffic_are_whole_and_hit_nothing_old(cluster, uncached, folder):
    tokens = prompt(70, seed=6)
    old = uncached.generate(tokens, 40)
    cluster.generate(tokens)

    def update(server, path):
        return server.post("/update_weights_from_disk", {"model_path": str(path)})

    wider = tiny_model(folder / "wider", hidden_size=32)
    assert [update(cluster, path).status_code for path in (wider, folder / "absent")] == [400, 400]
    other = tiny_model(folder / "other", seed=1)
    with ThreadPoolExecutor(1) as thread:
        during = thread.submit(cluster.generate, tokens, 40)
        eventually(lambda: during.done() or cluster.stats()["device"]["held"])
        assert update(cluster, other).status_code == update(uncached, other).status_code == 200
    assert_same_output(during.result(), old)
    reply, new = (server.generate(tokens, 40) for server in (cluster, uncached))
    assert tiers(reply) == (0, 0, 0) and new["output_ids"] != old["output_ids"]
    assert_same_output(reply, new)
    assert (
        update(cluster, folder / "model").status_code == update(uncached, folder / "model").status_code == 200
    )
    reply = cluster.generate(tokens, 40)
    assert tiers(reply) == (0, 0, 64)
    assert_same_output(reply, old)
