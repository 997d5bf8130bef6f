"""A scheduler's parts in one process: the real batcher, runner and cache, without actors or sockets."""

import time
from array import array

import pytest
import torch

from kvtier.actors.model.batch import Sampling
from kvtier.actors.model.facts import ModelFacts
from kvtier.actors.model.interface import ModelOptions
from kvtier.actors.model.placement import resolve
from kvtier.actors.model.runner import Runner
from kvtier.actors.scheduler.batching import Batcher
from kvtier.actors.scheduler.leases import Leases
from kvtier.actors.scheduler.request import Request
from kvtier.actors.wire.messages import Generate
from kvtier.runtime import Cache, CacheConfig
from kvtier.runtime.keys import Namespace
from support.cluster import prompt
from support.engine import assert_idle

PAGE = 8


class Served:
    def __init__(self, folder, store, impl="auto", dtype="float32", kv="auto", device="cpu", **options):
        self.store, self.device = store, device
        self.facts = ModelFacts.read(folder, impl, trust_remote_code=options.get("trust_remote_code", False))
        placement = resolve(self.facts, device, dtype, kv, 0)
        self.runner = Runner(folder, self.facts, placement, ModelOptions(PAGE, **{"max_batch": 4} | options))
        self.model, self.cache, self.steps = self.runner.model, None, []
        self.checkpoint_tokens = self.model.spec.checkpoint_pages(1 << 20, PAGE) * PAGE

    def start(self, tokens=512, states=8, chunk=1 << 20, max_adapters=8):
        """On the same store, with room for so many tokens and checkpoints."""
        self.__exit__()
        config = CacheConfig(
            device=self.device,
            page_size=PAGE,
            max_total_tokens=tokens + states * self.checkpoint_tokens,
            hicache_ratio=8,
            hicache_load_back_threshold=0,
            hicache_storage_prefetch_policy="wait_complete",
            hicache_storage_backend_extra_config={"path": str(self.store), "prefetch_threshold": 0},
        )
        self.cache = Cache(self.model.spec, config, model_id=self.runner.fingerprint)
        self.runner.bind(self.cache.layers, self.facts.context_length, self.cache)
        self.batcher = Batcher(PAGE, chunk, self.model.slots, True, True, max_adapters)
        self.leases = Leases(self.cache, self.batcher)
        return self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.cache:
            self.cache.close()

    def run(self, prompts, new_tokens=4, adapters=None, logprobs=True, **fields):
        """Each prompt's last `Output`. They arrive together, and leave nothing held.

        Only requests without `logprobs` take the decode fast path, as ordinary traffic does.
        """
        requests = []
        for index, tokens in enumerate(prompts):
            namespace = Namespace(adapter=adapters[index] if adapters else "")
            data = array("i", tokens).tobytes()
            given = Generate(
                0, "r", data, new_tokens, Sampling(), index, namespace=namespace, logprobs=logprobs, **fields
            )
            requests.append(Request(b"", given))
            self.batcher.arrived(requests[-1])
        self.steps, deadline = [], time.monotonic() + 120
        while not all(request.finish for request in requests):
            assert time.monotonic() < deadline, "the requests are stuck"
            self.batcher.try_again()
            self.batcher.admit(time.monotonic())
            batch = self.batcher.plan()
            self.leases.carry_out()
            if batch:
                self.steps.append([chunk for _, chunk in batch])
                self.batcher.stepped(batch, self.runner.step(self.steps[-1]))
                self.leases.carry_out()
            if self.leases.answers.ready:
                self.leases.hear(self.leases.answers.wait(), time.monotonic())
            elif not batch:
                time.sleep(0.001)
        self.cache.drain()
        assert_idle(self.cache)
        return [request.output() for request in requests]


def tiers(output):
    return output.reuse.device, output.reuse.host, output.reuse.storage


@torch.no_grad()
def assert_equals(model, tokens, output, tolerance=2e-3, logprobs=True):
    """The output is greedy, and has the log-probs of `model` in one go, without any cache."""
    assert output.finish.type == "length", output.finish
    logits = model(input_ids=torch.tensor([[*tokens, *output.tokens[:-1]]]), use_cache=False).logits
    expected = logits[0, len(tokens) - 1 :].float().log_softmax(-1)
    chosen = expected[range(len(expected)), output.tokens].tolist()
    found = [scored.logprob for scored in output.scored] if logprobs else chosen
    assert found == pytest.approx(chosen, abs=tolerance)
    assert found == pytest.approx(expected.max(-1).values.tolist(), abs=tolerance)


def check_serving(served, model):
    """Cold, in chunks, in a mixed batch, after a retraction, from each tier and after a restart.

    Requests run with log-probs and without. A later turn's log-probs check the KV that each way wrote.
    """

    def check(prompts, new_tokens=4, logprobs=True):
        outputs = served.run(prompts, new_tokens, logprobs=logprobs)
        for tokens, output in zip(prompts, outputs, strict=True):
            assert len(output.tokens) == new_tokens
            assert_equals(model, tokens, output, logprobs=logprobs)
        return outputs

    served.start(chunk=19)
    for logprobs, seed in (False, 6), (True, 0):
        first = prompt(43, seed)
        cold, *_ = check([first, prompt(1, seed + 1), prompt(27, seed + 2)], 7, logprobs)
        assert tiers(cold) == (0, 0, 0)
        assert any({len(chunk.tokens) > 1 for chunk in step} == {True, False} for step in served.steps)
        turn = [*first, *cold.tokens, 9, 9]
        is_hybrid = served.model.spec.states  # which resumes only at the end of a page
        assert tiers(check([turn])[0]) == (48 if is_hybrid else 49, 0, 0)  # which decoding has reached
        assert tiers(check([first], logprobs=logprobs)[0]) == (40 if is_hybrid else 42, 0, 0)

    served.start(tokens=96, states=4)
    assert tiers(check([turn])[0]) == (0, 0, 48)
    for seed in range(10, 1000):
        if not served.cache.lookup(turn)["device"]:
            break
        served.run([prompt(90, seed)], 1)
    assert served.cache.lookup(turn)["host"] == 48
    assert tiers(check([turn])[0]) == (0, 48, 0)

    if served.model.spec.paged:
        served.start(tokens=104, states=2)
        check([prompt(9, seed=4), prompt(10, seed=5)], 50)
        assert served.batcher.counts()["retractions"]
