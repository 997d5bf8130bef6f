"""The connector beside NIXL's scheduler in a `MultiConnector`, with transfers that can be held or fail."""

import contextlib
import random
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from support.engines.vllm_stand_in import (
    BLOCK,
    Engine,
    expected_output,
    held,
    make_request,
)  # first, as it sets vLLM's environment

# isort: split
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import connector as nixl
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope
from vllm.v1.request import RequestStatus

from kvtier.runtime import Transfer
from kvtier.runtime.store.store import RecordStore
from support.cluster import eventually, prompt
from support.models import tiny_model

PREFILL = {"do_remote_decode": True}


class Transport:
    """In place of NIXL's worker. It computes the KV that a prefill engine would send."""

    use_host_buffer, pcp_rank, xfer_handshake_metadata = False, 0, None

    def __init__(self, *_):
        self.worker, self.is_held, self.fails = None, False, False
        self._reads, self._sends = {}, set()

    def _nothing(self, *_): ...

    register_kv_caches = set_host_xfer_buffer_ops = get_kv_connector_stats = shutdown = _nothing

    def get_block_ids_with_load_errors(self):
        return set()

    def start_load_kv(self, step):
        self._reads |= {name: read for name, read in step.reqs_to_recv.items() if read.awaiting_kvs}
        self._sends |= step.reqs_to_send.keys()

    def get_transfer_results(self):
        if self.is_held:
            return KVConnectorTransferResults()
        reads, sends, self._reads, self._sends = self._reads, self._sends, {}, set()
        for read in reads.values():
            (tokens,), (own,) = read.remote.block_ids, read.local_num_computed_blocks
            sent = SimpleNamespace(tokens=tokens, table=[0] * own + read.local_block_ids[0], seed=self.fails)
            for tensor, places, values in self.worker._kv(sent, own * BLOCK, len(tokens)):
                tensor[places] = values
        return KVConnectorTransferResults(sends, set(reads), set(reads) if self.fails else set())


def prefilled(tokens):
    """What a router sends to a decoder. The tokens stand for the prefill engine's blocks."""
    remote = {"block_ids": [tokens], "engine_id": "prefill", "request_id": "0", "host": "", "port": 0}
    return {"do_remote_prefill": True} | {f"remote_{name}": value for name, value in remote.items()}


class Beside(Engine):
    def __init__(self, model, store, order, policy="recompute", multi=(), **options):
        def outer(ours):
            children = [{"kv_connector": "NixlConnector", "kv_role": "kv_both"}, ours][::order]
            extra = {"connectors": children, **dict(multi)}
            changed = {"kv_connector": "MultiConnector", "kv_connector_module_path": None}
            return ours | changed | {"kv_load_failure_policy": policy, "kv_connector_extra_config": extra}

        try:
            super().__init__(model, store, outer=outer, layout="LBHNC", async_scheduling=True, **options)
        except ValueError:
            self.close()
            raise
        self.transport = self.worker.hooks.kv_connector.sub_connectors[::order][0].connector_worker
        self.transport.worker = self.worker

    def add(self, tokens, length=2, params=None, **fields):
        request = make_request(str(next(self._names)), list(tokens), length, **fields)
        request.kv_transfer_params = params and dict(params)
        self.scheduler.add_request(request)
        return request

    def decode(self, tokens, length=2):
        return self.add(tokens, length, prefilled(tokens))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), architectures=["HashForCausalLM"])


@pytest.fixture(params=[1, -1], ids=["NIXL first", "kvtier first"])
def start(model, tmp_path, monkeypatch, request):
    monkeypatch.setattr(nixl, "NixlPullConnectorWorker", Transport)
    return lambda blocks=32, **options: Beside(
        model, tmp_path, request.param, num_gpu_blocks_override=blocks, **options
    )


@pytest.mark.parametrize("multi", [{}, {"load_policy": "range_aware"}], ids=["first hit", "ranges"])
def test_a_decoder_takes_the_whole_prompt_from_nixl_and_saves_it(start, multi):
    with start(multi=multi) as engine:
        engine.generate(prompt(40))
        assert engine.generate(prompt(100), 13, params=prefilled(prompt(100))) == {"p2p": 100}
        assert engine.generate(prompt(100) + expected_output(prompt(100), 13)) == {"host": 112}


def test_a_decoder_reads_nothing_from_the_store(start, monkeypatch):
    with start() as engine:
        engine.generate(prompt(100))
    thaw, read = threading.Event(), RecordStore._read
    monkeypatch.setattr(RecordStore, "_read", lambda *arguments: thaw.wait(90) and read(*arguments))
    with start() as engine, contextlib.ExitStack() as stack:
        stack.callback(thaw.set)
        assert engine.generate(prompt(100), params=prefilled(prompt(100))) == {"p2p": 100}
        assert not engine.cache.stats()["transfers"]["prefetch"]["bytes"]


def test_nixl_waits_for_the_saves_that_read_the_blocks_it_fills(start, monkeypatch):
    with start(blocks=13) as engine:
        with held("to_host") as thaw:
            first = engine.add(prompt(100), 1)
            engine.run(until=first.is_finished)
            wait = Transfer.wait
            monkeypatch.setattr(Transfer, "wait", lambda *given: thaw.set() or wait(*given))
            second = engine.decode(prompt(190, seed=1), 1)
            engine.run(until=second.is_finished)
        engine.run()
        assert engine.generate(prompt(100)) == {"host": 96}


def test_a_request_that_is_aborted_before_its_kv_arrives_saves_nothing(start):
    with start() as engine:
        engine.transport.is_held = True
        waiting, other = engine.decode(prompt(100)), engine.add(prompt(20, seed=1), 40)
        engine.run(until=other.is_finished)
        assert waiting.status == RequestStatus.WAITING_FOR_REMOTE_KVS
        unscheduled = engine.decode(prompt(100))
        for request in (waiting, unscheduled):
            engine.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
        for _ in range(4):
            engine.step()
        engine.transport.is_held = False
        engine.run()
        assert engine.generate(prompt(100)) == {}


def test_what_a_failed_transfer_left_is_computed_and_not_saved(start):
    with start() as engine:
        engine.transport.fails = True
        engine.generate(prompt(100), params=prefilled(prompt(100)))
        assert engine.generate(prompt(100)) == {"host": 96}


def test_a_prefill_is_saved_and_its_lease_closed_while_nixl_keeps_its_blocks(start):
    with start() as engine:
        engine.transport.is_held = True
        engine.run(until=engine.add(prompt(100), 1, PREFILL).is_finished)
        eventually(lambda: engine.step() or not engine.cache.stats()["open_leases"])
        eventually(lambda: engine.cache.lookup(prompt(100))["host"] == 96)
        assert engine.scheduler.kv_cache_manager.usage
        engine.transport.is_held = False
        engine.run()
        assert engine.generate(prompt(100), 1, params=PREFILL) == {"host": 96}


def test_a_prompt_that_nixl_shortens_keeps_a_token_to_compute(start, monkeypatch):
    """It does so for a recurrent model, whose state would otherwise take in the last token twice."""
    monkeypatch.setattr(nixl.NixlPullConnectorScheduler, "_prefill_backoff", lambda _: 1)
    hints = KvHintsEnvelope("0.1", "0", [KvHintAction("0", "cpu.release", "1.0", {"lease_id": "chat"})])
    with start() as engine:
        engine.scheduler.kv_cache_config.hash_block_size = BLOCK
        engine.generate(prompt(100))
        monkeypatch.setattr(engine.cache, "open_prompt", opens := Mock(wraps=engine.cache.open_prompt))
        assert engine.generate(prompt(97), 1, params=PREFILL, kv_hints=hints) == {"host": 80}
        assert sum(len(call.args[1].releases) for call in opens.call_args_list) == 1


def test_crowded_traffic_in_both_roles_with_aborts_and_failures(start):
    generator, requests = random.Random(0), []
    with start(blocks=20, extra={"hicache_size": "32KiB"}) as engine:
        for _ in range(40):
            tokens = prompt(generator.randrange(1, 120), generator.randrange(6))
            params = generator.choice([None, PREFILL, prefilled(tokens)])
            requests.append(engine.add(tokens, generator.randrange(1, 50), params))
            engine.transport.is_held, engine.transport.fails = (generator.random() < 0.2 for _ in range(2))
            for _ in range(generator.randrange(12)):
                if engine.scheduler.has_requests():
                    engine.step()
            if generator.random() < 0.2:
                victim = generator.choice(requests[-4:])
                engine.scheduler.finish_requests(victim.request_id, RequestStatus.FINISHED_ABORTED)
        engine.transport.is_held = False
        engine.run()
        for request in requests:
            if request.status != RequestStatus.FINISHED_ABORTED:
                engine.check(request)
        assert "p2p" in engine.sources and engine.cache.stats()["transfers"]["load"]["bytes"]


def test_a_decoder_that_is_preempted_resumes_from_the_host(start):
    with start(blocks=13) as engine:
        requests = [engine.decode(prompt(70, seed), 110) for seed in range(2)]
        engine.run()
        for request in requests:
            engine.check(request)
        assert any(request.num_preemptions for request in requests)
        assert engine.cache.stats()["transfers"]["load"]["bytes"]


def test_a_change_of_the_weights_is_noticed(start):
    with start() as engine:
        engine.generate(prompt(100))
        engine.worker.update_weights()
        engine.generate(prompt(10), 1)
        assert engine.generate(prompt(100)) == {}


def test_an_outer_policy_that_would_fail_requests_is_refused(start):
    with pytest.raises(ValueError, match='"recompute" on MultiConnector too'):
        start(policy="fail")
