"""Metrics, the trace and the live page, on the real cluster."""

import json
import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.browser import page_in_chromium
from support.cluster import prompt, tiers

DOCS = Path(__file__).parents[3] / "docs"
SECRET = "Confidential: " + "the merger is on Monday. " * 4


def scrape(cluster):
    response = cluster.get("/metrics")
    assert response.headers["content-type"].startswith("text/plain")
    families = text_string_to_metric_families(response.text)
    samples = (sample for family in families for sample in family.samples)
    return {(each.name.removeprefix("kvtier_"), *each.labels.values()): each.value for each in samples}


def hit_each_tier(cluster, salt):
    """Six requests: SECRET cold, from the device, a flood, from the host, and twice more after a flush."""
    cluster.flush()
    replies = [cluster.generate(SECRET, cache_salt=salt, rid="Confidential") for _ in range(2)]
    cluster.generate(prompt(2044, 30), cache_salt=salt)
    replies.append(cluster.generate(SECRET, cache_salt=salt))
    cluster.drain()
    cluster.flush()
    replies += [cluster.generate(SECRET, cache_salt=salt) for _ in range(2)]
    assert list(map(tiers, replies)) == [(0, 0, 0), (113, 0, 0), (0, 112, 0), (0, 0, 112), (113, 0, 0)]
    cluster.assert_idle()


def test_metrics_and_the_trace_count_what_the_replies_say(cluster):
    before = scrape(cluster)
    hit_each_tier(cluster, "Confidential-metrics")
    cluster.get("/health_generate")
    stats, after = cluster.assert_idle(), scrape(cluster)
    grown = {key: value - before[key] for key, value in after.items()}
    assert [grown["hit_tokens_total", tier] for tier in ("device", "host", "storage")] == [226, 112, 112]
    assert grown["requests_total", "length"] == grown["time_to_first_token_seconds_count",] == 6
    assert (grown["prompt_tokens_total",], grown["output_tokens_total",]) == (5 * 114 + 2044, 24)
    assert (grown["misses_total", "never_seen"], grown["miss_tokens_total", "never_seen"]) == (2, 112 + 2032)
    assert grown["evicted_tokens_total", "device"] >= 112
    for queue in ("write", "load", "backup", "prefetch"):
        assert grown["transfer_bytes_total", queue] > 0 < grown["transfer_seconds_total", queue]
    assert after["pool_tokens", "cached", "device"] == stats["device"]["cached"]
    assert after["storage_used_bytes",] == stats["storage"]["used_bytes"]

    trace = (cluster.folder / "trace.jsonl").read_text()
    lines = [json.loads(line) for line in trace.splitlines()[-6:]]
    assert [line["input_length"] for line in lines] == [114, 114, 2044, 114, 114, 114]
    assert len({tuple(line["hash_ids"]) for line in lines}) == 2
    shown = json.dumps(cluster.call("GET", "/dashboard.json")) + cluster.get("/metrics").text
    assert "Confidential" not in trace + shown + cluster.log


def test_grafana_and_the_docs_name_the_metrics_that_exist(cluster):
    def names(text):
        return {re.sub("_(bucket|sum|count)$", "", name) for name in re.findall(r"kvtier_\w+", text)}

    served = names(cluster.get("/metrics").text)
    panels = json.loads((DOCS / "grafana.json").read_text())["panels"]
    assert {"kvtier_hit_tokens_total"} < names(json.dumps(panels)) <= served
    listed = names((DOCS / "reference" / "metrics.md").read_text())
    # This server has no tenants, peers or local store, is no plug-in, and has no controller to share.
    others = "failed_loads|local_read_bytes|storage_paused|controller_attached|memory_|engine"
    absent = re.compile(rf"kvtier_(tenant_|storage_local_|peer_(?!hit)|{others})")
    assert {name for name in listed if not absent.match(name)} == served
    assert names((DOCS / "monitoring.md").read_text()) <= listed


@pytest.mark.slow
def test_the_page_draws_each_tiers_hits_in_a_browser(cluster, tmp_path):
    hit_each_tier(cluster, "Confidential-page")
    locked = page_in_chromium(cluster.url, tmp_path)
    assert re.search(r'id="status"[^>]*>live<', locked)
    assert "These need the admin key.</p>" in locked

    page = page_in_chromium(f"{cluster.url}/#key=admin-key", tmp_path)
    rows = page.partition('<tbody id="recent">')[2].partition("</tbody>")[0].split("<tr")[1:7]
    assert [re.findall(r'<span class="(\w+)" title="\w+: ([\d,]+)"', row) for row in rows] == [
        [("device", "113"), ("computed", "1")],
        [("storage", "112"), ("computed", "2")],
        [("host", "112"), ("computed", "2")],
        [("computed", "2,044")],
        [("device", "113"), ("computed", "1")],
        [("computed", "114")],
    ]
    assert not re.search("Confidential|NaN|undefined", page)
