"""`kvtier controller` as a service: its port, who may attach, and its restart."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvtier.actors import connect
from kvtier.actors.tokenizer.http.local_user import user_of
from kvtier.runtime import CacheConfig, CacheError, KVSpec
from kvtier.runtime.pools import sizing
from support.attached import AttachedEngine, admitted
from support.browser import page_in_chromium
from support.cluster import eventually, prompt
from support.engine import PAGE, SPEC, processes, serve
from support.reference_pages import FOLDER
from support.service import attach_as, flush_as, run_controller

A, WIDE = prompt(33), KVSpec.mha(3, 1, 7, "float32")
KEY, STORE = "admin-secret", "/hicache/storage-backend"
ADMIN = {"Authorization": f"Bearer {KEY}"}
NOBODY, SOMEBODY, GROUP = 65534, 65533, 4242
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users, or make namespaces")


def file_store_at(folder):
    return json.dumps({"path": str(folder), "capacity": "64MiB", "prefetch_threshold": 0})


@pytest.fixture
def start(tmp_path):
    """Starts a controller. Returns an HTTP client, with the `endpoint` and `process` as attributes."""
    with contextlib.ExitStack() as stack:

        def start(*flags, port="--port=0", environment=(), user=None):
            arguments = ["--hicache-size=1MiB", "--device=cpu", f"--page-size={PAGE}", *port.split()]
            arguments += ["--hicache-storage-backend-extra-config", file_store_at(tmp_path / "store")]
            arguments += ["--hicache-storage-prefetch-policy=wait_complete", *flags]
            read, write = processes.Pipe(duplex=False)
            process = processes.Process(target=run_controller, args=(write, arguments, environment, user))
            process.start()
            write.close()
            stack.callback(process.join, 60)
            stack.callback(process.terminate)
            output = stack.enter_context(open(stack.enter_context(read).fileno(), closefd=False))
            if "is ready" not in (line := output.readline()):
                raise CacheError(line)
            http = httpx.Client(base_url=output.readline().split()[-1], timeout=60, trust_env=False)
            http.endpoint, http.process = line.split()[-1], process
            return stack.enter_context(http)

        yield start


def metrics(http, **options):
    families = text_string_to_metric_families(http.get("/metrics", **options).text)
    return {
        (sample.name, *(sample.labels[name] for name in sorted(sample.labels))): sample.value
        for family in families
        for sample in family.samples
    }


def test_it_answers_before_any_engine_has_come(start):
    http = start()
    assert http.get("/health").json() == {"status": "ok"}
    assert "<h2>Engines</h2>" in http.get("/").text
    report = http.get("/dashboard.json").json()["cache"]
    assert (report["engines"], report["storage"]["backend"]) == ([], "file")
    assert metrics(http)["kvtier_memory_capacity_bytes",] == 1 << 20
    assert http.post("/flush_cache").json()["success"] and http.post("/cache/drain").json()["success"]
    refused = http.post(f"{STORE}/clear")
    assert refused.status_code == 503 and "no engine has attached" in refused.text
    assert http.post("/generate").status_code == 404


def test_it_shows_each_engines_use_and_hits(start):
    http, odd = start(), 'x"} <b>'
    with (
        AttachedEngine(http.endpoint, name="first", model_name="org/a") as first,
        AttachedEngine(http.endpoint, tp=2, name="second", model_name="org/a") as second,
        AttachedEngine(http.endpoint, WIDE, model_id="wide", name=odd, model_name="org/wide") as wide,
    ):
        assert [engine.serve(A) for engine in (first, second, wide)] == [(0, 0), (32, 0), (0, 0)]
        for engine in first, second, wide:
            engine.cache.drain()
        stats, series = http.get("/cache/stats").json(), metrics(http)
        hits = {each["name"]: (each["ranks"], each["hit_tokens"]["host"]) for each in stats["engines"]}
        assert hits == {"first": (1, 0), "second": (2, 32), odd: (1, 0)}
        assert stats["requests"]["prompt_tokens"] == 99 and len(stats["caches"]) == 2
        assert stats["memory"]["cached_bytes"] == 32 * (SPEC.token_bytes + WIDE.token_bytes)
        assert series["kvtier_engine_hit_tokens_total", "second", "org/a", "host"] == 32
        assert series["kvtier_engine_host_bytes", odd, "org/wide"] == 32 * WIDE.token_bytes
        assert series["kvtier_hit_tokens_total", "host"] == 32
        listed = re.findall(r"`(kvtier_(?:memory_|engine)\w*)`", (FOLDER / "metrics.md").read_text())
        assert listed and set(listed) <= {name for name, *_ in series}
    eventually(lambda: not http.get("/cache/stats").json()["engines"])


def test_engines_may_differ_in_page_size(start):
    endpoint = start().endpoint
    with connect(endpoint, SPEC, model_id="a", page_size=8) as large, connect(endpoint) as usual:
        assert (large.page_size, usual.page_size) == (8, PAGE)
        assert [serve(cache, prompt(30)) for cache in (large, usual) * 2][2:] == [(24, 0, 0), (28, 0, 0)]


def test_clears_concern_every_model(start):
    http = start()
    with contextlib.ExitStack() as stack:
        models = [(SPEC, "a"), (SPEC, "b"), (WIDE, "wide")]
        engines = [stack.enter_context(AttachedEngine(http.endpoint, it, model_id=id)) for it, id in models]
        for paths, hit in [
            ([], (0, 0)),
            (["/flush_cache"], (0, 32)),
            ([f"{STORE}/clear", "/flush_cache"], (0, 0)),
        ]:
            for path in "/cache/drain", *paths:
                assert http.post(path).json()["success"]
            assert [engine.serve(A) for engine in engines] == [hit] * 3


def test_a_change_of_store_reaches_every_model_and_later_ones(start, tmp_path):
    http = start(f"--admin-api-key={KEY}")

    def change(folder):
        body = {"hicache_storage_backend_extra_config_json": file_store_at(folder)}
        return http.put(STORE, json=body | {"hicache_storage_backend": "file"}, headers=ADMIN)

    def locations(*engines):
        return {engine.cache.stats()["storage"]["location"] for engine in engines}

    assert change(tmp_path / "early").status_code == 200
    with AttachedEngine(http.endpoint) as a, AttachedEngine(http.endpoint, WIDE, model_id="wide") as wide:
        assert locations(a, wide) == {str(tmp_path / "early")}
        assert change(tmp_path / "next").json()["location"] == str(tmp_path / "next")
        assert change("/proc/none").status_code == 400
        assert locations(a, wide) == {str(tmp_path / "next")}
        assert http.delete(STORE, headers=ADMIN).json()["hicache_storage_backend"] == "none"
        with AttachedEngine(http.endpoint, KVSpec.mha(1, 1, 8, "float32"), model_id="late") as late:
            assert locations(a, wide, late) == {None}
            assert http.put(STORE, json={"hicache_storage_backend": "file"}, headers=ADMIN).status_code == 200
            assert locations(a, wide, late) == {str(tmp_path / "next")}


def test_a_change_that_one_model_cannot_make_is_undone_for_all(start, tmp_path):
    http = start(f"--admin-api-key={KEY}")
    large = KVSpec.mha(32, 2, 128, "float32")
    with AttachedEngine(http.endpoint) as a, AttachedEngine(http.endpoint, large, model_id="large") as other:
        assert a.cache and other.cache
        options = json.dumps({"path": str(tmp_path / "small"), "capacity": "200kB"})
        refused = http.put(STORE, json={"hicache_storage_backend_extra_config_json": options}, headers=ADMIN)
        assert refused.status_code == 400 and "capacity" in refused.text
        assert a.cache.stats()["storage"]["location"] == str(tmp_path / "store")


def test_its_routes_have_the_servers_guards(start):
    http = start()
    for headers in {"Origin": "http://example.com"}, {"Host": "example.com"}, {"X-Forwarded-For": "10.0.0.1"}:
        assert http.post("/flush_cache", headers=headers).status_code == 403
    assert http.head("/flush_cache").status_code == 405
    assert "--admin-api-key" in http.delete(STORE).text


def test_secrets_and_tenants_are_not_shown_and_a_dead_store_keeps_no_engine_out(start):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = json.dumps({"url": f"valkey://me:hunter2@127.0.0.1:{closed.getsockname()[1]}"})
        flags = ["--hicache-storage-backend=valkey", "--hicache-storage-backend-extra-config", url]
        http = start(*flags, environment={"KVTIER_ADMIN_API_KEY": KEY})
        with AttachedEngine(http.endpoint) as engine:
            assert [engine.serve(A) for _ in range(2)] == [(0, 0), (32, 0)]
            with admitted(engine.cache, A, tenant="alice") as lease:
                assert lease.save_from(range(8)).wait() == 32
            paths = "/cache/stats", "/metrics", "/dashboard.json"
            assert not re.search("hunter2|alice", "".join(http.get(path).text for path in paths))
            shown = [http.get(path, headers=ADMIN).text for path in paths]
            assert all("alice" in text and "hunter2" not in text for text in shown)
            assert metrics(http)["kvtier_storage_healthy",] == 0
            assert http.delete("/tenants/alice/cache").status_code == 401


def test_a_tenant_is_cleared_from_every_model(start):
    http = start()
    with connect(http.endpoint, SPEC, model_id="a") as a, connect(http.endpoint, WIDE, model_id="w") as wide:
        for _ in range(2):
            assert [serve(cache, A, tenant="a/b c") for cache in (a, wide)] == [(0, 0, 0)] * 2
            assert http.post("/cache/drain").json()["success"]
            assert http.delete("/tenants/a%2Fb%20c/cache").json()["success"]
    assert http.delete(f"/tenants/{'x' * 300}/cache").status_code == 400


def test_two_controllers_start_without_flags_and_leave_a_servers_port_alone(start):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        both = [start(port="", environment={"KVTIER_PORT": str(port), "KVTIER_HOST": "::"}) for _ in range(2)]
        assert [(http.base_url.host, http.get("/health").status_code) for http in both] == [
            ("127.0.0.1", 200)
        ] * 2
        with pytest.raises(CacheError, match=f"port {port} on 127.0.0.1 is already in use"):
            start(port=f"--port={port}")
    with pytest.raises(CacheError, match="already listening"):
        start(f"--endpoint={both[0].endpoint}")
    with pytest.raises(CacheError, match="--socket-group: there is no such group"):
        start("--socket-group=no such group")


def test_the_default_memory_is_a_quarter_of_what_is_free(monkeypatch):
    for free, size in (16 << 30, 4 << 30), (2 << 40, 64 << 30):
        monkeypatch.setattr(sizing.memory, "available_bytes", lambda free=free: free)
        assert sizing.machine_bytes(CacheConfig()) == size
    assert sizing.machine_bytes(CacheConfig(max_total_tokens=64)) == 0
    with pytest.raises(ValueError, match=r"hicache_size is .* but .* is available"):
        sizing.machine_bytes(CacheConfig(hicache_size="3TiB"))


def test_a_restart_does_not_revive_or_lift_a_tenants_time_limit(start):
    first = start()
    with connect(first.endpoint, SPEC, model_id="a") as cache:
        cache.set_tenants({"alice": {"ttl_s": 1}, "bob": {"ttl_s": 3600}})
        serve(cache, A, tenant="alice"), serve(cache, A, tenant="bob")
        assert cache.drain() == 0
    expired_s = time.monotonic() + 1
    first.process.kill()
    with connect(start().endpoint, SPEC, model_id="a") as cache:
        serve(cache, prompt(33, 1), tenant="alice")
        assert cache.drain() == 0
        time.sleep(max(0, expired_s - time.monotonic()))
        assert [serve(cache, A, tenant=tenant)[2] for tenant in ("alice", "bob")] == [0, 32]


def may_attach(endpoint, *user):
    return may(attach_as, endpoint, *user)


def may(action, endpoint, *user):
    process = processes.Process(target=action, args=(endpoint, *user))
    process.start()
    process.join(60)
    return {0: True, 13: False}[process.exitcode]


@as_root
@pytest.mark.parametrize("has_group", [False, True])
def test_only_the_owner_and_a_named_group_can_attach(start, has_group):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o777)
        flags = ["--hicache-storage-backend=none", endpoint := f"--endpoint=ipc://{folder}/c"]
        http = start(*flags, *[f"--socket-group={GROUP}"] * has_group, user=(NOBODY, GROUP))
        users = (NOBODY,), (SOMEBODY, GROUP), (SOMEBODY, GROUP + 1)
        assert [may_attach(http.endpoint, *user) for user in users] == [True, has_group, False]
        with pytest.raises(CacheError, match="belongs to another user"):
            start(endpoint, user=(SOMEBODY,))
        with pytest.raises(CacheError, match=f"cannot give .* to the group {GROUP}"):
            start(f"{endpoint}2", f"--socket-group={GROUP}", user=(SOMEBODY,))
        assert sorted(os.listdir(folder)) == ["c", "c.fd"]


@as_root
def test_without_a_key_only_the_owner_and_root_administer(start):
    http = start(f"--socket-group={GROUP}", environment={"TMPDIR": "/tmp"}, user=(NOBODY, GROUP))
    users = (NOBODY,), (0,), (SOMEBODY, GROUP)
    assert [may(flush_as, str(http.base_url), *user) for user in users] == [True, True, False]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists its sockets' users")
@pytest.mark.parametrize(
    ("host", "called"), [("127.0.0.1",) * 2, ("127.0.0.1", "::ffff:127.0.0.1"), ("::1",) * 2]
)
def test_a_connection_has_a_user_only_until_it_is_closed(host, called):
    with contextlib.ExitStack() as stack:
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = stack.enter_context(socket.create_server((host, 0), family=family))
            client = stack.enter_context(socket.create_connection((called, listener.getsockname()[1])))
        except OSError:
            pytest.skip("needs IPv6 on loopback")
        accepted = stack.enter_context(listener.accept()[0])
        ends = accepted.getpeername()[:2], accepted.getsockname()[:2]
        assert user_of(*ends) == os.geteuid()
        client.close()
        assert user_of(*ends) is None


@as_root
def test_a_group_can_reach_the_default_folder(start):
    http = start(f"--socket-group={GROUP}", environment={"TMPDIR": "/tmp"})
    folder = Path(http.endpoint.removeprefix("ipc://")).parent.stat()
    assert (folder.st_gid, folder.st_mode & 0o777) == (GROUP, 0o710)
    assert may_attach(http.endpoint, SOMEBODY, GROUP) and not may_attach(http.endpoint, SOMEBODY)


def in_container(shared, root, clock_s, *arguments):
    """Returns a command that runs as process 1, and has the shared folder as `root/run`, in a new `root`."""
    root.mkdir()
    namespaces = ["--mount", "--pid", "--ipc", "--net", "--time", f"--monotonic={clock_s}"]
    script = (
        'mount -t tmpfs none "$2" && mount -t tmpfs none /dev/shm && mkdir "$2/run" && '
        'mount --bind "$1" "$2/run" && mount -t tmpfs none "$1" && cd "$2" && export TMPDIR="$2" && '
        'shift 2 && exec "$@"'
    )
    unshare = ["unshare", *namespaces, "--kill-child", "--mount-proc"]
    return [*unshare, "sh", "-c", script, "sh", shared, root, *arguments]


ENGINE_IN_A_CONTAINER = """
import os, sys, time
from support.attached import AttachedEngine, admitted
from support.browser import page_in_chromium
from support.cluster import prompt

assert os.getpid() == 1
with AttachedEngine("ipc://run/c", tp=2) as engine:
    hits = [engine.serve(prompt(33)) for _ in range(2)]
    before_s = time.monotonic()
    time.sleep(0.05)
    engine.cache.clear_tenant("alice")
    time.sleep(0.05)
    for arrived_s in before_s, time.monotonic():
        with admitted(engine.cache, prompt(33), tenant="alice", arrived_s=arrived_s) as lease:
            hits.append(lease.save_from(range(8)).wait())
    print(hits, len(engine.cache.stats()["engines"]), flush=True)
    sys.stdin.read()
"""


@as_root
@pytest.mark.slow
def test_containers_need_share_only_the_sockets_folder(tmp_path):
    """Their clocks differ too. A request that arrived before its tenant's clear must still cache nothing."""
    (shared := tmp_path / "shared").mkdir()
    if subprocess.run(in_container(shared, tmp_path / "trial", 1, "true"), capture_output=True).returncode:
        pytest.skip("this system allows no new namespaces")
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    with contextlib.ExitStack() as stack:

        def run(name, clock_s, *arguments):
            whole = in_container(shared, tmp_path / name, clock_s, sys.executable, "-P", *arguments)
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = stack.enter_context(subprocess.Popen(whole, **pipes, env=environment, text=True))
            stack.callback(process.kill)
            return process

        early = run("early", 0, "-c", ENGINE_IN_A_CONTAINER)
        flags = "--endpoint=ipc://run/c", "--hicache-size=1MiB", "--hicache-storage-backend=none"
        assert (
            "ready" in run("cache", 10**6, "-m", "kvtier.actors.cli", "controller", *flags).stdout.readline()
        )
        assert early.stdout.readline() == "[(0, 0), (32, 0), 0, 32] 1\n"
        early.kill()
        late = run("late", 2 * 10**6, "-c", ENGINE_IN_A_CONTAINER)
        assert late.stdout.readline() == "[(32, 0), (32, 0), 0, 32] 1\n"


@pytest.mark.slow
def test_the_page_shows_the_engines_in_a_browser(start, tmp_path):
    http = start()
    with AttachedEngine(http.endpoint, name="<b>first</b>", model_name="org/a") as engine:
        assert [engine.serve(A) for _ in range(2)] == [(0, 0), (32, 0)]
        engine.cache.drain()
        page = page_in_chromium(str(http.base_url), tmp_path / "profile").partition("<script>")[0]
    row = page.partition('<tbody id="engine-rows">')[2].partition("</tbody>")[0]
    assert re.findall(r">([^<>]+)</td>", row) == [
        "&lt;b&gt;first&lt;/b&gt;",
        "org/a",
        "66",
        "48%",
        "32",
        "4.1 kB",
        "1",
    ]
    assert re.search(r'id="status"[^>]*>live<', page) and not re.search("NaN|undefined", page)
