"""A prefill and a decode `vllm serve`, each with kvtier beside NIXL, by the configuration in docs/vllm.md.

They share a store, and have the two connectors in opposite orders.
"""

import contextlib
import json
import os
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.cluster import eventually, prompt
from support.engines.driver import ROOT
from support.engines.vllm import VLLM
from support.models import reference, tiny_model
from support.peers import need

need("vllm")

pytestmark = pytest.mark.timeout(900)

LOOPBACK = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"}


class BesideNixl(VLLM):
    def configure(self, example, role, order):
        section = (ROOT / "docs" / "vllm.md").read_text().partition("## Beside NIXL")[2]
        config = json.loads(re.search(r"```json\n(.*?)```", section, re.DOTALL)[1])
        nixl, ours = config["kv_connector_extra_config"]["connectors"]
        nixl |= {"kv_role": role, "kv_buffer_device": "cpu"}
        nixl["kv_connector_extra_config"] = {"kv_lease_duration": 600}  # so that no expiry frees a block
        config["kv_connector_extra_config"]["connectors"] = [nixl, super().configure(ours)][::order]
        return config

    @contextlib.contextmanager
    def counting(self):
        """Yields a dict, which at the end has the prompt tokens that each source has supplied."""

        def totals():
            name = "vllm:prompt_tokens_cached_by_source_total"
            return {source: self.metric(name, source=source) for source in ("device", "host", "disk", "p2p")}

        before, grown = totals(), {}
        yield grown
        grown |= {source: now - before[source] for source, now in totals().items() if now != before[source]}

    def hand_over(self, ids):
        """Prefills as a router asks for it. Returns the fields that it then sends to the decoder."""
        body = {"prompt": ids, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        return {"kv_transfer_params": self.call("/v1/completions", body)["kv_transfer_params"]}


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    model = tiny_model((folder := tmp_path_factory.mktemp("nixl")) / "model")
    with contextlib.ExitStack() as stack:

        def start(role, order):
            reserved = stack.enter_context(socket.socket())  # NIXL can still bind it, and no one is given it.
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(("127.0.0.1", 0))
            env = LOOPBACK | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(reserved.getsockname()[1])}
            return stack.enter_context(BesideNixl(model, folder, env=env, role=role, order=order))

        with ThreadPoolExecutor() as threads:
            engines = list(threads.map(start, ("kv_producer", "kv_consumer"), (1, -1)))
        yield engines


@pytest.fixture
def engines(started):
    yield started
    for engine in started:
        engine.assert_idle()


def serve(engines, ids, new=6):
    """Checks a reply, with vLLM's own caches empty. Returns the sources of the prefill and of the decoder."""
    prefill, decode = engines
    for engine in engines:
        engine.forget()
        engine.assert_idle()
    with prefill.counting() as prefilled, decode.counting() as decoded:
        decode.check(ids, new, **prefill.hand_over(ids))
    return prefilled, decoded


def test_kvtier_serves_the_prefill_and_nixl_the_decoder(engines):
    assert serve(engines, prompt(100)) == ({}, {"p2p": 100})
    assert serve(engines, prompt(100)) == ({"host": 96}, {"p2p": 100})
    assert serve(engines, prompt(200)) == ({"host": 96}, {"p2p": 200})
    prefill, decode = engines
    eventually(lambda: prefill.metric("kvtier_hit_tokens_total", tier="host") == 192)
    eventually(lambda: decode.metric("vllm:nixl_bytes_transferred_count") == 3)


def test_what_nixl_delivered_is_saved_with_its_answer(engines):
    _, decode = engines
    serve(engines, ids := prompt(90, "turns"), 12)
    turn = ids + reference(decode.model, ids, 12)[0] + prompt(20)
    assert decode.from_kvtier(turn) == (0, 96, 0)
    assert serve(engines, turn) == ({"host": 64, "disk": 32}, {"p2p": 122})


def test_a_client_that_hangs_up_during_the_answer_leaves_nothing_held(engines):
    prefill, decode = engines
    body = {"prompt": (ids := prompt(100, "gone")), "max_tokens": 900, "ignore_eos": True, "stream": True}
    with decode.http.stream("POST", "/v1/completions", json=body | prefill.hand_over(ids)) as reply:
        assert next(reply.iter_lines()).startswith("data: ")
    assert serve(engines, ids) == ({"host": 96}, {"p2p": 100})


def test_a_client_that_hangs_up_before_the_kv_has_come_leaves_nothing_held_or_saved(engines):
    prefill, decode = engines
    body = {"prompt": (ids := prompt(100, "early")), "stream": True} | prefill.hand_over(ids)
    os.killpg(prefill.process.pid, signal.SIGSTOP)
    try:
        with decode.http.stream("POST", "/v1/completions", json=body):
            eventually(lambda: decode.metric("vllm:kv_cache_usage_perc"))
        eventually(lambda: not decode.metric("vllm:num_requests_waiting"))
    finally:
        os.killpg(prefill.process.pid, signal.SIGCONT)
    prefill.assert_idle()
    assert decode.from_kvtier(ids) == (0, 0, 96)  # as the prefill engine stored it
