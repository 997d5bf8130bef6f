"""Who may call what, and what they are never shown. `host` is only a setting here: all listen on loopback."""

import ast
import json
from pathlib import Path

import pytest

from kvtier.actors.settings.tenants import TenantTable, key_digest
from kvtier.actors.tokenizer.actor import ROUTES
from kvtier.actors.tokenizer.http import store_options
from kvtier.actors.wire.link import Adapters, NamedAdapter
from kvtier.actors.wire.messages import Activity, Result
from kvtier.runtime import operations as ops
from support.scripted import STORAGE, Scripted

BACKEND = "/hicache/storage-backend"
OPEN = {"/", "/health", "/health_generate", "/metrics"}
ADMIN = {"/cache/drain", "/flush_cache", f"{BACKEND}/clear", "/update_weights_from_disk", "/freeze_gc"}
ADMIN |= {
    "/start_profile",
    "/stop_profile",
    "/load_lora_adapter",
    "/unload_lora_adapter",
    "/tenants",
    "/tenants/reload",
    "/tenants/{name}/cache",
}
USER = {route.path for route in ROUTES} - OPEN - ADMIN - {BACKEND}
ALL = OPEN | USER | ADMIN | {BACKEND}
TOTALS = {"/metrics", "/dashboard.json", "/get_load"}
SECRET = "hunter2-secret"


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def reachable(server, headers=None):
    """The paths that are not denied. All methods of a path must agree."""
    server.results[Activity] = Result(0, error="no report", status=503)
    allowed, denied = set(), set()
    for route in ROUTES:
        for method in route.methods.split():
            status = server.http.request(method, route.path, headers=headers).status_code
            (denied if status in (401, 403) else allowed).add(route.path)
    assert not allowed & denied
    return allowed


@pytest.fixture(scope="module")
def keyed_server(folder):
    options = {"url": f"valkey://user:{SECRET}@localhost", "password": SECRET}
    with Scripted(
        folder,
        api_key=f"user-{SECRET}",
        admin_api_key=f"admin-{SECRET}",
        hicache_storage_backend_extra_config=options,
        kv_events_config={"endpoint": f"tcp://user:{SECRET}@localhost:5557"},
    ) as server:
        yield server


@pytest.fixture
def keyed(keyed_server):
    keyed_server.all_heard()
    keyed_server.reset()
    return keyed_server


def admin(server, method, path, body=None):
    return server.http.request(method, path, json=body, headers=bearer(f"admin-{SECRET}"))


@pytest.mark.parametrize("header", ["Forwarded", "Via", "X-Forwarded-For", "X-Forwarded-Host", "X-Real-IP"])
def test_without_keys_a_proxys_clients_are_no_admins(server, header):
    assert reachable(server, {header: "elsewhere"}) == OPEN | USER


def test_without_keys_loopback_reaches_all_but_the_choice_of_store(server):
    assert reachable(server) == ALL - {BACKEND}
    assert reachable(server, {"Origin": server.url, "Sec-Fetch-Site": "same-origin"}) == ALL - {BACKEND}
    assert reachable(server, {"Host": "[::1]:30000"}) == ALL - {BACKEND}
    assert "--admin-api-key" in server.http.get(BACKEND).text


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Origin": "http://other.example", "Host": "other.example"},
    ],
)
def test_a_page_of_another_origin_is_denied(server, headers):
    assert reachable(server, headers) == OPEN


def test_a_local_proxy_under_another_name_serves_users_only(server):
    assert reachable(server, {"Host": "llm.example"}) == OPEN | USER


def test_each_key_opens_its_own_routes(keyed):
    assert reachable(keyed) == OPEN
    assert reachable(keyed, bearer(f"user-{SECRET}"[:-1])) == OPEN
    assert reachable(keyed, {"Authorization": b"Bearer \xff"}) == OPEN
    assert reachable(keyed, bearer(f"user-{SECRET}")) == OPEN | USER
    assert reachable(keyed, bearer(f"admin-{SECRET}")) == ALL


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"api_key": "key"}, ALL - {BACKEND}),
        ({"host": "0.0.0.0"}, OPEN | USER),
        ({"host": "0.0.0.0", "api_key": "key"}, OPEN | USER),
        ({"host": "0.0.0.0", "admin_api_key": "key"}, ALL),
    ],
)
def test_off_loopback_admin_routes_need_the_admin_key(folder, settings, expected):
    with Scripted(folder, **settings) as server:
        assert reachable(server, bearer("key")) == expected


def test_with_tenants_only_the_admin_key_opens_admin_routes_and_totals(folder):
    with Scripted(folder, tenants_config="tenants.yaml", api_key="key") as server:
        server.tenants = TenantTable({}, {key_digest(b"alice"): "alice"})
        assert reachable(server) == OPEN - TOTALS
        assert reachable(server, bearer("alice")) == (OPEN | USER) - TOTALS
        assert reachable(server, bearer("key")) == (OPEN | USER) - TOTALS


def test_a_tenant_is_not_shown_an_adapter_that_goes_by_its_path(folder):
    def listed(key):
        return [each["id"] for each in server.http.get("/v1/models", headers=bearer(key)).json()["data"]]

    settings = {"lora_paths": ["sql=/srv/a", "/srv/b"], "admin_api_key": "admin"}
    with Scripted(folder, tenants_config="tenants.yaml", **settings) as server:
        server.tenants = TenantTable({}, {key_digest(b"alice"): "alice"})
        server.change_cluster(adapters=Adapters(dict.fromkeys(["sql", "/srv/b"], NamedAdapter("", "d"))))
        assert (listed("alice"), listed("admin")) == (["tiny", "sql"], ["tiny", "sql", "/srv/b"])


def test_a_user_aborts_one_request_and_only_an_admin_all(keyed):
    user = bearer(f"user-{SECRET}")
    assert keyed.http.post("/abort_request", json={"abort_all": True}, headers=user).status_code == 401
    assert keyed.http.post("/abort_request", json={"rid": "a"}, headers=user).status_code == 200
    assert admin(keyed, "POST", "/abort_request", {"abort_all": True}).status_code == 200
    assert [call.rid for call in keyed.all_heard()] == ["a", None]


def test_only_an_admin_sees_recent_requests(keyed):
    keyed.results[Activity] = {"requests": {"recent": [{"prompt_tokens": 5}]}, "cache": {}}
    shown = keyed.http.get("/dashboard.json", headers=bearer(f"user-{SECRET}")).json()
    assert shown["requests"]["recent"] is None
    assert admin(keyed, "GET", "/dashboard.json").json()["requests"]["recent"] == [{"prompt_tokens": 5}]


def test_no_reply_shows_a_secret(keyed):
    location = f"valkey://user:{SECRET}@localhost/0?password={SECRET}"
    keyed.results[ops.Stats] = {"storage": STORAGE | {"location": location}}
    keyed.results[ops.SetStorage] = Result(0, error=f"cannot reach {location} now", status=400)
    replies = [admin(keyed, "GET", path) for path in ("/server_info", "/cache/stats", BACKEND)]
    replies.append(admin(keyed, "PUT", BACKEND, {"hicache_storage_backend": "file"}))
    for reply in replies:
        assert SECRET not in reply.text
        assert "://localhost" in reply.text


@pytest.mark.parametrize(
    ("backend", "options", "status", "cause"),
    [
        ("dynamic", json.dumps({"module_path": "support.sse", "class_name": SECRET}), 403, "dynamic"),
        ("file", "@FILE", 403, "@FILE"),
        ("mooncake", '{"config_path": "FILE"}', 400, "'config_path' is unknown, or can be set only at"),
        ("eic", '{"eic_flag_file": "FILE"}', 400, "eic_flag_file"),
        ("valkey", f'{{"url": "valkeys://:{SECRET}@localhost?db=1&ssl%5Fkeyfile=FILE"}}', 400, "'url'"),
        ("hf3fs", '{"url": "valkey://localhost?encoding=idna"}', 400, "'url'"),
        ("file", json.dumps({"capacity": 10**30}), 400, "'capacity' is too large"),
        ("file", '"@FILE"', 400, "must be a JSON object"),
        ("file", f'{{"password": "{SECRET}",}}', 400, "not valid JSON"),
        ("file", json.dumps({"prefetch_threshold": SECRET}), 400, "prefetch_threshold"),
        ("file", {"password": SECRET}, 400, "extra_config_json"),
        (SECRET, "{}", 400, "expected one of none, file"),
    ],
)
def test_a_bad_attach_changes_nothing(keyed, tmp_path, caplog, backend, options, status, cause):
    (tmp_path / "options.json").write_text("{}")
    if isinstance(options, str):
        options = options.replace("FILE", str(tmp_path / "options.json"))
    body = {
        "hicache_storage_backend": backend,
        "hicache_storage_backend_extra_config_json": options,
        "hicache_write_policy": "write_through",
    }
    response = admin(keyed, "PUT", BACKEND, body)
    assert response.status_code == status
    assert cause in response.text
    assert SECRET not in response.text + caplog.text
    assert keyed.all_heard() == []


def test_an_attach_may_repeat_an_option_as_it_was_at_the_start(keyed):
    def attach(backend, **options):
        body = {
            "hicache_storage_backend": backend,
            "hicache_storage_backend_extra_config_json": json.dumps(options),
        }
        return admin(keyed, "PUT", BACKEND, body).status_code

    assert attach("file", password=SECRET) == attach("valkey", url="unix:///run/kv?db=1") == 200
    assert attach("file", password="other") == attach("valkey", password=SECRET) == 400


def test_each_built_in_option_is_allowed_or_known_to_name_a_file():
    """Read from the source, since most backends cannot be imported without their clients."""
    options = {
        field.target.id
        for path in (Path(__file__).parents[3] / "backends").rglob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef) and node.name.endswith("Options")
        for field in node.body
        if isinstance(field, ast.AnnAssign)
    }
    assert options - store_options.ALLOWED == {"config_path", "eic_flag_file", "eic_log_dir"}


def test_what_an_attach_leaves_out_is_left_to_the_cache(keyed):
    body = {"hicache_storage_backend": "file", "hicache_storage_prefetch_policy": "timeout"}
    assert admin(keyed, "PUT", BACKEND, body).status_code == 200
    (call,) = keyed.all_heard()
    assert call == ops.SetStorage(id=call.id, settings=body)
