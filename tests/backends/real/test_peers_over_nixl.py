"""Peers whose pages NIXL carries. UCX's TCP stands in for RDMA."""

import pytest

from kvtier.runtime import Cache
from support.engine import SPEC, assert_idle, config, serve
from support.peering import endpoints, key_file, wait_reachable
from support.store_servers import client

TOKENS = list(range(41))


@pytest.mark.parametrize(
    ("lends_by", "reads_by", "fails"),
    [("nixl", "nixl", False), ("nixl", "nixl", True), ("nixl", "zmq", False), ("zmq", "nixl", False)],
)
def test_nixl_carries_the_pages_if_both_have_it_and_it_works(
    tmp_path, monkeypatch, lends_by, reads_by, fails
):
    client("nixl")
    monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    (endpoint,), settings = (
        endpoints(1),
        {"peer_key_file": key_file(tmp_path), "hicache_storage_backend": "none"},
    )
    lending = config(tmp_path, peer_endpoint=endpoint, peer_transport=lends_by, **settings)
    reading = config(tmp_path, peers=[endpoint], peer_transport=reads_by, **settings)
    with Cache(SPEC, lending, model_id="m") as lender, Cache(SPEC, reading, model_id="m") as reader:
        slots = lender._controller.shard.peers.station.slots
        if fails:
            monkeypatch.setattr(slots._agent, "transfer", lambda _: "ERR")
        wait_reachable(reader.stats)
        serve(lender, TOKENS)
        assert serve(reader, TOKENS) == (0, 0, 40)
        written_bytes = slots.written_bytes if slots else 0
        assert (written_bytes > 40 * SPEC.token_bytes) == (lends_by == reads_by and not fails)
        assert_idle(lender)
        assert_idle(reader)
