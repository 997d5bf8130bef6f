"""A slip in an admin's request loses nothing, and what does lose something is logged."""

import json

import pytest

from kvtier.actors.tokenizer import scheduler_client
from kvtier.actors.tokenizer.actor import ROUTES
from kvtier.actors.wire.messages import Result
from kvtier.runtime import operations as ops
from kvtier.runtime.store.changes import changed_options
from support.scripted import STORAGE, Scripted

BACKEND = "/hicache/storage-backend"
OPTIONS = "hicache_storage_backend_extra_config_json"
BODIES = {
    ("POST", "/update_weights_from_disk"): {"model_path": "new"},
    ("POST", "/load_lora_adapter"): {"lora_name": "new", "lora_path": "new"},
    ("POST", "/unload_lora_adapter"): {"lora_name": "old"},
    ("PUT", BACKEND): {"hicache_write_policy": "write_back"},
    ("POST", "/abort_request"): {"abort_all": True},
}
ADMIN = [
    *(
        (method, route.path)
        for route in ROUTES
        if "admin" in route.level and "tenants" not in route.path
        for method in route.methods.split()
    ),
    ("POST", "/abort_request"),
]


@pytest.fixture(scope="module")
def admins_server(folder):
    with Scripted(folder, api_key="key", admin_api_key="key") as server:
        server.http.headers["Authorization"] = "Bearer key"
        yield server


@pytest.fixture
def server(admins_server):
    admins_server.all_heard()
    admins_server.reset()
    return admins_server


@pytest.mark.parametrize(("method", "path"), ADMIN)
def test_what_a_route_does_not_know_stops_it(server, method, path):
    body = BODIES.get((method, path), {})
    for slip, cause in [
        ({"json": body | {"cache_salt": "a"}}, "'cache_salt' is not supported"),
        ({"json": body, "params": {"cache_salt": "a"}}, "query parameter 'cache_salt'"),
        ({"json": body, "params": "dry_run"}, "query parameter 'dry_run'"),
        ({"data": {"cache_salt": "a"}}, "not valid JSON"),
        ({"json": ["a"]}, "must be a JSON object"),
    ]:
        response = server.http.request(method, path, **slip)
        assert (response.status_code, cause in response.text) == (400, True)
    assert server.all_heard() == []
    assert server.http.request(method, path, json=body).status_code == 200


@pytest.mark.parametrize("route", ["lookup", "prefetch", "pin", "unpin"])
def test_a_salt_in_the_query_is_not_taken_for_none(server, route):
    assert server.http.post(f"/cache/{route}?cache_salt=a", json={"text": "hi"}).status_code == 400


def test_asking_for_headers_flushes_nothing(server):
    assert server.http.head("/flush_cache").status_code == 405
    assert server.http.head("/health").status_code == 200
    assert server.all_heard() == []


@pytest.mark.parametrize("content", [b"", b"\n", b"{}", b'{"timeout": 30}', b'{"rid": null}'])
def test_sglangs_ways_to_flush_work(server, content):
    for method, query in [("POST", ""), ("GET", "?timeout=30"), ("POST", "?timeout=0.5")]:
        assert server.http.request(method, f"/flush_cache{query}", content=content).json() == {
            "success": True
        }


def test_each_destructive_call_is_logged_with_its_caller(server, caplog):
    for method, path in ADMIN:
        server.http.request(method, path, json=BODIES.get((method, path)))
    assert {message.partition(" from 127.0.0.1: ")[0] for message in caplog.messages} == {
        "GET /flush_cache",
        "POST /flush_cache",
        f"POST {BACKEND}/clear",
        f"PUT {BACKEND}",
        f"DELETE {BACKEND}",
        "POST /update_weights_from_disk",
        "POST /load_lora_adapter",
        "POST /unload_lora_adapter",
        "POST /abort_request",
    }


def test_the_log_has_a_failure_but_no_secret_and_no_forged_line(server, caplog):
    url = "valkey://:hunter2@localhost"
    server.results[ops.SetStorage] = Result(0, error=f"cannot reach {url}", status=400)
    server.http.put(BACKEND, json={"hicache_storage_backend": "valkey", OPTIONS: json.dumps({"url": url})})
    server.http.post("/update_weights_from_disk", json={"model_path": "a\nb"})
    asked, failed, weights = caplog.messages
    assert asked.endswith("setting hicache_storage_backend to valkey, the option url")
    assert failed.endswith("failed: 'cannot reach valkey://localhost'")
    assert "\n" not in weights


def test_options_alone_are_for_the_attached_store(server):
    body = {OPTIONS: '{"prefetch_threshold": 64, "extra_backend_tag": null}'}
    assert "no store is attached" in server.http.put(BACKEND, json=body).text
    assert "give a backend" in server.http.put(BACKEND, json={}).text
    server.results[ops.Stats] = {"storage": STORAGE | {"backend": "valkey"}}
    assert server.http.put(BACKEND, json=body).status_code == 200
    (call,) = server.all_heard()
    assert call.settings == {"hicache_storage_backend": "valkey"}
    assert call.option_changes == json.loads(body[OPTIONS])


def test_a_dynamic_store_can_be_named_again_but_not_changed(folder):
    with Scripted(folder, admin_api_key="key", hicache_storage_backend="dynamic") as server:
        server.http.headers["Authorization"] = "Bearer key"
        body = {"hicache_storage_backend": "dynamic", "hicache_write_policy": "write_back"}
        assert server.http.put(BACKEND, json=body).status_code == 200
        assert server.http.put(BACKEND, json=body | {OPTIONS: '{"module_path": "os"}'}).status_code == 403


def test_credentials_stay_with_their_address():
    plain = {"bucket": "kv", "endpoint": "http://a", "timeout_s": 9, "extra_backend_tag": "t"}
    secret = {"secret_access_key": "s", "use_instance_credentials": True, "somebodys_option": "s"}
    for same_place in ({}, {"prefetch_threshold": 0}, {"endpoint": "http://a", "bucket": "other"}):
        assert changed_options(plain | secret, same_place) == plain | secret | same_place
    for elsewhere in ({"endpoint": "http://b"}, {"url": "valkey://b", "secret_access_key": "new"}):
        assert changed_options(plain | secret, elsewhere) == plain | elsewhere
    assert changed_options(plain | secret, {"endpoint": None}).keys() == plain.keys() - {"endpoint"}


def test_an_options_name_may_have_dashes(server):
    def put(options):
        return server.http.put(BACKEND, json={"hicache_storage_backend": "s3", OPTIONS: json.dumps(options)})

    assert put({"prefetch-threshold": 64, "timeout-s": 9}).status_code == 200
    assert "'config-path' is unknown, or can be set only at the start" in put({"config-path": "a"}).text
    at_start = {"prefetch_threshold": 0, "timeout-s": 9, "master-server-address": "a", "secret": "s"}
    changes = {"prefetch-threshold": 64, "timeout_s": None, "master_server_address": "a"}
    assert changed_options(at_start, changes) == {
        "prefetch-threshold": 64,
        "master_server_address": "a",
        "secret": "s",
    }
    assert changed_options(at_start, {"master-server-address": "b"}) == {
        "prefetch_threshold": 0,
        "timeout-s": 9,
        "master-server-address": "b",
    }


@pytest.mark.parametrize("route", ["pin", "prefetch"])
def test_a_call_waits_as_long_as_the_cache_does(server, monkeypatch, route):
    """A read may take 60 s, so a wait that is 55 s shorter than it should be still hears the answer."""
    monkeypatch.setattr(scheduler_client, "_GRACE_S", -55)
    assert server.http.post(f"/cache/{route}", json={"text": "hi"}).status_code == 200
