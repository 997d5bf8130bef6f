"""The routes that look into the real cluster or change it."""

import json

import pytest

from support.cluster import assert_same_output, eventually, prompt, tiers

BACKEND = "/hicache/storage-backend"
OPTIONS = "hicache_storage_backend_extra_config_json"
ADMIN = {"Authorization": "Bearer admin-key"}
REUSE = ("cached_tokens", "cached_tokens_details", "miss_reason", "miss_position")


def reuse(fields):
    return {name: fields[name] for name in REUSE}


def test_a_server_describes_itself(cluster):
    assert cluster.get("/health").status_code == cluster.get("/health_generate").status_code == 200
    info = cluster.get("/server_info")
    assert info.json() == cluster.get("/get_server_info").json()
    assert "admin-key" not in info.text
    assert (info.json()["page_size"], info.json()["pool_tokens"]) == (16, 2048)
    roles = sorted(process["role"] for process in info.json()["processes"])
    assert roles == ["controller", "scheduler", "tokenizer", "tokenizer"]
    assert cluster.get("/model_info").json()["model_path"] == str(cluster.model)
    assert cluster.get("/get_model_info").json() == cluster.get("/model_info").json()
    assert cluster.call("POST", "/freeze_gc") == {"success": True}


def test_a_lookup_foretells_the_reply_and_says_where_reuse_stops(cluster):
    cluster.generate(prompt(70, 10))
    fork = prompt(50, 10) + prompt(50, 11)
    foretold = cluster.post("/cache/lookup", {"input_ids": fork}).json()
    assert (foretold["miss_reason"], foretold["miss_position"]) == ("never_seen", 50)
    assert reuse(cluster.generate(fork)["meta_info"]) == reuse(foretold)
    again = cluster.post("/cache/lookup", {"input_ids": fork}).json()
    assert (again["cached_tokens"], again["miss_reason"], again["miss_position"]) == (99, None, None)


@pytest.mark.parametrize(
    ("length", "reused"),
    [(16, 0), (63, 62), (64, 63), (65, 64)],
)
def test_a_lookup_leaves_the_last_token_to_compute_as_a_request_does(cluster, length, reused):
    ids = prompt(length, 100 + length)
    cluster.generate(ids)
    foretold = cluster.post("/cache/lookup", {"input_ids": ids}).json()
    assert (foretold["cached_tokens"], foretold["miss_reason"]) == (reused, None)
    assert reuse(cluster.generate(ids)["meta_info"]) == reuse(foretold)


def test_a_tenant_cannot_tell_anothers_prompt_from_an_unseen_one(cluster):
    theirs, unseen = prompt(100, 12), prompt(100, 13)
    cluster.generate(theirs, cache_salt="a")
    cluster.drain()
    assert cluster.post("/cache/pin", {"input_ids": theirs, "cache_salt": "a"}).json() == {
        "pinned_tokens": 96
    }

    def assert_alike():
        for route in ("lookup", "prefetch", "pin", "unpin"):
            first, second = (
                cluster.post(f"/cache/{route}", {"input_ids": ids, "cache_salt": "b"}).json()
                for ids in (theirs, unseen)
            )
            assert first == second
            assert "error" not in first

    assert_alike()
    unpinned = cluster.post("/cache/unpin", {"input_ids": theirs, "cache_salt": "a"}).json()
    assert unpinned == {"unpinned_tokens": 96}
    cluster.flush()
    assert_alike()
    assert tiers(cluster.generate(theirs, cache_salt="b")) == (0, 0, 0)
    assert tiers(cluster.generate(theirs, cache_salt="a")) == (0, 0, 96)


def test_a_prefetch_brings_pages_from_storage_unless_they_were_kept_out(cluster):
    stored, private = prompt(100, 14), prompt(100, 15)
    cold = cluster.generate(stored)
    cluster.generate(private, store=False)
    cluster.drain()
    cluster.flush()
    assert cluster.post("/cache/prefetch", {"input_ids": stored}).json()["cached_tokens"] == 96
    warm = cluster.generate(stored)
    assert tiers(warm) == (0, 96, 0)
    assert_same_output(warm, cold)
    assert tiers(cluster.generate(private)) == (0, 0, 0)


def test_detach_attach_and_clear(cluster):
    ids, options = prompt(100, 16), cluster.settings["hicache_storage_backend_extra_config"]
    attach = {
        "hicache_storage_backend": "file",
        OPTIONS: json.dumps(options, default=str),
    }

    def from_storage():
        cluster.drain()
        cluster.flush()
        return tiers(cluster.generate(ids))[2]

    cluster.generate(ids)
    shown = cluster.call("GET", BACKEND)
    secrets = {"url": "kv://me:hunter2@store?password=hunter2", "secret_access_key": "hunter2"}
    for backend, unusable, cause in [
        ("file", {"path": str(cluster.model / "config.json")}, "choose another 'path'"),
        ("indiscreet", secrets, "refused the key ***"),
    ]:
        body = {"hicache_storage_backend": backend, OPTIONS: json.dumps(unusable)}
        refused = cluster.request(
            "PUT", BACKEND, body | {"hicache_write_policy": "write_back"}, headers=ADMIN
        )
        assert refused.status_code == 400
        assert cause in refused.text
        eventually(lambda cause=cause: cause in cluster.log)
        assert "hunter2" not in refused.text + cluster.log
    assert cluster.call("GET", BACKEND) == shown
    assert from_storage() == 96

    assert cluster.call("DELETE", BACKEND)["hicache_storage_backend"] == "none"
    assert from_storage() == 0
    assert cluster.call("PUT", BACKEND, attach) == {"success": True} | shown
    assert from_storage() == 96
    cluster.call("POST", f"{BACKEND}/clear")
    assert from_storage() == 0


def test_a_change_keeps_every_option_that_it_does_not_give(cluster):
    ids = prompt(100, 17)

    def from_storage_after(options=None, **body):
        cluster.drain()
        shown = cluster.call("PUT", BACKEND, body | {OPTIONS: options and json.dumps(options)})
        assert shown["location"] == str(cluster.store)
        assert cluster.stats()["storage"]["capacity_bytes"] == 64 << 20
        cluster.flush()
        return tiers(cluster.generate(ids))[2]

    assert from_storage_after({"extra_backend_tag": "blue"}) == 0
    assert from_storage_after(hicache_storage_backend="file", hicache_storage_prefetch_policy="timeout") == 96
    assert from_storage_after(hicache_storage_prefetch_policy="auto") == 96
    assert from_storage_after({"prefetch_threshold": 97}) == 0
    assert from_storage_after({"prefetch_threshold": 0}, hicache_storage_backend="file") == 96
    cluster.call("DELETE", BACKEND)
    assert from_storage_after(hicache_storage_backend="file") == 96
    assert from_storage_after({"extra_backend_tag": None}) == 0


def test_hints_pin_a_prompt_and_its_reply_until_they_are_released(cluster):
    def pinned_after(kind, ids):
        actions = [{"action_type": name, "action_version": "1.0"} for name in ("kv.unknown", kind)]
        hints = {"protocol_version": "0.1", "message_id": "m", "actions": actions}
        cluster.generate(ids, 20, {"ignore_eos": True}, kv_hints=hints, session_id="s", cache_salt="hinted")
        return [pin["pinned_tokens"] for pin in cluster.call("GET", "/cache/pins?cache_salt=hinted")["pins"]]

    assert pinned_after("cpu.retain", prompt(50, 70)) == [64]
    assert pinned_after("cpu.release", [5]) == []
    refused = cluster.post("/generate", {"input_ids": [5], "kv_hints": {"actions": []}})
    assert refused.status_code == 400 and "kv_hints.protocol_version" in refused.text
