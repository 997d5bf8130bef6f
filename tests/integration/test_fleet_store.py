"""Servers on one shared store, each with a local one, sealed and perhaps coded."""

import json

import pytest

from kvtier.actors.cli.store import main as store_command
from support.cluster import Cluster, assert_same_output, prompt, tiers

KEY, PROMPT = "5ec7e7" * 10 + "abcd", prompt(200)


@pytest.mark.parametrize(("codec", "tp_size"), [("none", 1), pytest.param("int8", 2, marks=pytest.mark.slow)])
def test_a_hit_says_its_level_and_gives_the_cold_output(tmp_path, capsys, codec, tp_size):
    (tmp_path / "key").write_text(f"{KEY}\n")
    local = {"path": str(tmp_path / "local"), "capacity": "16MiB"}
    options = {"local": local, "codec": codec, "encryption_key_file": str(tmp_path / "key")}
    extra = "--hicache-storage-backend-extra-config", json.dumps(options | {"path": str(tmp_path / "store")})
    with Cluster(tmp_path, store=options, tp_size=tp_size, served_model_name="<b>tiny</b>") as cluster:
        cold = cluster.generate(PROMPT, 1)
        assert tiers(cold) == (0, 0, 0) and cold["meta_info"]["local_cached_tokens"] == 0
        cluster.drain()
        assert store_command(["clear", "--level", "local", *extra]) == 0  # as on another machine
        for local_tokens in (0, 192):
            cluster.flush()
            foretold = cluster.call("POST", "/cache/lookup", {"input_ids": PROMPT})
            hit = cluster.generate(PROMPT, 1)
            assert tiers(hit) == (0, 0, 192)
            assert hit["meta_info"]["local_cached_tokens"] == foretold["local_cached_tokens"] == local_tokens
            assert_same_output(hit, cold, 1e-3 if codec == "none" else 0.1)
            cluster.drain()
        storage = cluster.assert_idle()["storage"]
        assert storage["local"]["used_bytes"] == storage["used_bytes"] and storage["corrupt"] == 0
        pages = [cluster.get(path).text for path in ("/metrics", "/server_info", "/cache/stats")]
        for line in ("local_hit_tokens_total 192", "storage_local_healthy 1", "storage_evictions_total 0"):
            assert f"kvtier_{line}.0" in pages[0]
        assert "kvtier_storage_skipped_tokens_total 0.0" in pages[0]
        for name in ("local", "encryption_key_file"):  # a request names no file
            body = {"hicache_storage_backend": "file"}
            body["hicache_storage_backend_extra_config_json"] = json.dumps({name: "/elsewhere"})
            assert cluster.request("PUT", "/hicache/storage-backend", body).status_code in (400, 403)
    assert not any(KEY in text for text in [*pages, cluster.log])
    assert store_command(["info", *extra]) == 0
    assert capsys.readouterr().out.count("<b>tiny</b> (" + "int8, " * (codec == "int8") + "sealed)") == 2
