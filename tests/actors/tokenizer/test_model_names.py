"""Which adapter a request gets, and what it inherits from the request that it continues."""

from dataclasses import replace

import pytest

from kvtier.actors.wire.link import Adapters, NamedAdapter
from kvtier.runtime.keys import Namespace
from support.scripted import Remembering

CHAT = {"messages": [{"role": "user", "content": "hi"}]}
GENERATING = {
    "/v1/completions": {"prompt": "hi"},
    "/v1/chat/completions": CHAT,
    "/v1/responses": {"input": "hi"},
    "/v1/messages": CHAT | {"max_tokens": 2},
}
OTHERS = {
    **{f"/cache/{name}": CHAT for name in ("lookup", "prefetch", "pin", "unpin")},
    "/v1/messages/count_tokens": CHAT,
    "/tokenize": {"prompt": "hi"},
    "/detokenize": {"tokens": [1]},
}
LOADED = Adapters({name: NamedAdapter("", name.upper()) for name in ("sql", "v:2")})


@pytest.fixture(scope="module")
def running(folder):
    with Remembering(folder, served_model_name="base:7b", ignore_openai_store=True) as server:
        yield server


@pytest.fixture
def server(running):
    running.reset()
    running.change_cluster(adapters=LOADED, ready=True)
    return running


@pytest.mark.parametrize("path", GENERATING)
def test_a_known_name_gets_its_adapter_or_the_base_model(server, path):
    names = {"": "", "default": "", "base:7b": "", "sql": "SQL", "default:sql": "SQL", "base:7b:sql": "SQL"}
    for model, adapter in (names | {"v:2": "V:2", "base:7b:v:2": "V:2"}).items():
        assert server.ask(path, GENERATING[path] | {"model": model})[1].namespace.adapter == adapter
    refusal = server.http.post(path, json=GENERATING[path] | {"model": "sql", "lora_path": "v:2"})
    assert refusal.status_code == 400 and "different adapters" in refusal.text


@pytest.mark.parametrize(
    ("adapters", "plain_status"), [(Adapters(), 200), (LOADED, 404), (Adapters({}, ["old"]), 404)]
)
def test_an_unknown_name_gets_404_if_it_could_be_meant_for_an_adapter(server, adapters, plain_status):
    server.change_cluster(adapters=adapters)
    statuses = {"default": 200, "base:7b": 200, "gpt-4": plain_status, "old": plain_status}
    statuses |= dict.fromkeys(["default:sqll", "base:7b:old", "base:8b", "default:"], 404)
    for path, body in (GENERATING | OTHERS).items():
        found = {name: server.http.post(path, json=body | {"model": name}).status_code for name in statuses}
        assert found == statuses, path
    error = server.http.post("/v1/chat/completions", json=CHAT | {"model": "a:b"}).json()["error"]
    assert error["code"] == "model_not_found" and "'a:b'" in error["message"]


def test_no_name_is_judged_while_the_adapters_may_still_be_loading(server):
    server.change_cluster(adapters=Adapters(), ready=False)
    assert server.http.post("/v1/chat/completions", json=CHAT | {"model": "default:sql"}).status_code == 503


@pytest.mark.parametrize("path", [path for path in GENERATING if path != "/v1/messages"])
def test_in_memory_keeps_kv_out_of_storage_even_where_store_is_ignored(server, path):
    for retention, is_stored in {"in_memory": False, "in-memory": False, "24h": True}.items():
        body = GENERATING[path] | {"prompt_cache_retention": retention}
        assert server.ask(path, body)[1].options.store == is_stored
    assert server.http.post(path, json=body | {"prompt_cache_retention": "inmemory"}).status_code == 400


def test_a_sessions_turn_inherits_what_it_leaves_out(server):
    session = server.http.post("/open_session", json={"cache_salt": "s"}).json()

    def turn(rid, after, **fields):
        body = {"text": "hi", "rid": rid, "cache_salt": "s", "session_params": {"id": session, "rid": after}}
        request = server.ask("/generate", body | fields)[1]
        return request.namespace, request.options.priority, request.options.store

    first = turn("1", "", lora_path="sql", extra_key="k", priority=3, store=False)
    assert first == (Namespace("s", "k", "SQL"), 3, False) == turn("2", "1") == turn("3", "2", store=True)
    assert turn("4", "3", lora_path="", extra_key="j", priority=0) == (Namespace("s", "j"), 0, False)
    assert turn("5", "") == (Namespace("s"), 0, True)
    server.change_cluster(adapters=Adapters({}, ["sql"]))
    body = {"text": "hi", "cache_salt": "s", "session_params": {"id": session, "rid": "2"}}
    assert "no adapter named 'sql'" in server.http.post("/generate", json=body).text


@pytest.mark.parametrize("naming", [{"model": "sql"}, {"model": "base:7b", "lora_path": "sql"}])
def test_a_response_inherits_from_the_previous_one(server, naming):
    def respond(previous, **fields):
        reply, request = server.ask(
            "/v1/responses", {"input": "hi", "previous_response_id": previous} | fields
        )
        return reply["id"], (request.namespace, request.options.store)

    name, first = respond(None, extra_key="k", prompt_cache_retention="in_memory", **naming)
    assert first == (Namespace("", "k", "SQL"), False)
    for fields in {}, {"model": naming["model"]}, {"prompt_cache_retention": "24h"}:
        name, later = respond(name, **fields)
        assert later == first
    assert respond(name, model="default")[1] == (replace(first[0], adapter=""), False)
    assert respond(name, lora_path="v:2")[1] == (replace(first[0], adapter="V:2"), False)
