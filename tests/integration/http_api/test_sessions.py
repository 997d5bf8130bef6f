"""Sessions, on a server with two tokenizer workers."""

import time

import pytest

from support.cluster import assert_same_output, prompt, tiers


@pytest.fixture
def session(cluster):
    return cluster.call("POST", "/open_session", {"capacity_of_str_len": 1000})


def refused(cluster, cause, **fields):
    reply = cluster.post("/generate", {"input_ids": [5, 6]} | fields)
    assert reply.status_code == 400 and cause in reply.text, reply.text


def test_a_client_sends_only_new_tokens_and_may_branch(cluster, session):
    def turn(new, whole, **params):
        reply = cluster.generate(new, 8, session_params={"id": session} | params)
        assert reply["meta_info"]["prompt_tokens"] == len(whole)
        assert_same_output(reply, cluster.generate(whole, 8, cache_salt=f"cold {len(whole)} {params}"))
        return reply["meta_info"]["id"], whole + reply["output_ids"], tiers(reply)

    start, new = prompt(50, 700), prompt(9, 701)
    first, history, _ = turn(start, start)
    second, longer, reused = turn(new, history + new, rid=first)
    assert reused == (len(history) - 1, 0, 0)
    third, _, reused = turn(new, longer + new, rid=second)
    assert reused == (len(longer) - 1, 0, 0)
    turn([7], [*history, 7], rid=first)
    turn([7], [*start, 7], rid=first, drop_previous_output=True)
    turn([7], [*longer[:20], 7], rid=second, offset=20)
    turn([8], [*history, 8], rid=first, replace=True)
    refused(cluster, "no finished request", session_params={"id": session, "rid": third})


def test_a_session_belongs_to_its_salt(cluster):
    assert cluster.call("POST", "/open_session", {"session_id": "mine", "cache_salt": "a"}) == "mine"
    assert cluster.post("/open_session", {"session_id": "mine", "cache_salt": "a"}).status_code == 400
    cluster.generate("secret", session_params={"id": "mine"}, cache_salt="a", rid="one")
    refused(cluster, "not open", session_params={"id": "mine", "rid": "one"}, cache_salt="b")
    assert cluster.post("/close_session", {"session_id": "mine"}).status_code == 400
    assert cluster.post("/close_session", {"session_id": "mine", "cache_salt": "a"}).status_code == 200
    refused(cluster, "not open", session_params={"id": "mine"}, cache_salt="a")


def test_a_session_expires_and_ends_at_the_context(cluster, session):
    brief = cluster.call("POST", "/open_session", {"timeout": 0.01})
    time.sleep(0.05)
    refused(cluster, "expired", session_params={"id": brief})
    cluster.generate(prompt(300, 702), 1, session_params={"id": session}, rid="one")
    refused(cluster, "2048 tokens", session_params={"id": session, "rid": "one"}, input_ids=prompt(1800))


def test_a_private_prompt_reaches_storage_by_no_later_turn_and_no_pin(cluster, session):
    def stored_tokens(**prompted):
        return cluster.call("POST", "/cache/lookup", prompted)["cached_tokens_details"]["storage"]

    def chat(letter):
        return {"messages": [{"role": "user", "content": letter * 80}]}

    private, public = prompt(50, 710), prompt(50, 711)
    for rid, tokens, store in ("private", private, False), ("public", public, True):
        cluster.generate(tokens, 1, session_params={"id": session}, rid=rid, store=store)
        cluster.generate([5], 0, session_params={"id": session, "rid": rid})
    first = {"input": "r" * 80, "max_output_tokens": 1, "prompt_cache_retention": "in_memory"}
    later = {"input": "And?", "max_output_tokens": 1}
    later["previous_response_id"] = cluster.call("POST", "/v1/responses", first)["id"]
    cluster.call("POST", "/v1/responses", later)
    pinned = {"max_tokens": 1, "store": False, "cache_control": {"type": "ephemeral"}}
    cluster.call("POST", "/v1/messages", chat("p") | pinned)
    tokens = cluster.call("POST", "/tokenize", chat("p"))["tokens"]
    assert cluster.call("POST", "/cache/unpin", {"input_ids": tokens[:96]})["unpinned_tokens"] == 96
    cluster.flush()
    assert stored_tokens(input_ids=public) == 48
    assert stored_tokens(input_ids=private) == stored_tokens(**chat("r")) == stored_tokens(**chat("p")) == 0
