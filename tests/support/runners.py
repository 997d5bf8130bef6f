"""A model runner over a pool of its own, without a scheduler or a cache."""

import contextlib
import functools
import random
from array import array

import pytest
import torch

from kvtier.actors.model.batch import Chunk, Sampling
from kvtier.actors.model.facts import ModelFacts
from kvtier.actors.model.interface import ModelOptions
from kvtier.actors.model.placement import resolve
from kvtier.actors.model.runner import Runner
from support.models import reference

GREEDY = Sampling()


def nan_pool(pages, heads, layers, page_size, dim, dtype, device="cpu", v_dim=None):
    """K and V of each layer, laid out as the cache lays them out."""
    sizes = [page_size * dim, page_size * (v_dim or dim)]
    pool = torch.full((pages, heads, layers, sum(sizes)), torch.nan, device=device).to(dtype)
    parts = [part.unflatten(-1, (page_size, -1)) for part in pool.split(sizes, -1)]
    return [tuple(part[:, :, layer] for part in parts) for layer in range(layers)]


@contextlib.contextmanager
def interpreted_attention(monkeypatch):
    """Runs the Triton attention kernels on CPU tensors, as on a card of one SM without e4m3."""
    pytest.importorskip("triton")
    from triton.language import standard
    from triton.runtime import JITFunction, interpreter

    from kvtier.kernels import attention_triton
    from support.kernels import interpret

    # What TRITON_INTERPRET=1 makes of the functions that a kernel calls, such as `tl.sum`.
    rewrite = functools.cache(lambda function: interpreter.InterpretedFunction(function).rewrite())
    monkeypatch.setattr(JITFunction, "__call__", lambda self, *args, **kw: rewrite(self.fn)(*args, **kw))
    monkeypatch.setattr(attention_triton, "_card", lambda device: (1, False))
    interpret(monkeypatch, attention_triton, "_write_kv", "_attend", "_merge")
    patches = interpreter._patch_lang(standard.sum.fn)
    try:
        yield
    finally:
        patches.restore()


class Rig:
    def __init__(
        self, folder, *, page_size=4, tokens=2048, device="cpu", dtype="float32", kv="auto", **options
    ):
        facts = ModelFacts.read(folder, "native")
        placement = resolve(facts, device, dtype, kv, options.get("rank", 0))
        pages = tokens // page_size
        self.page_size = page_size
        self.runner = Runner(
            folder,
            facts,
            placement,
            ModelOptions(page_size, 6, options.pop("load_format", "auto")),
            **options,
        )
        spec = self.runner.model.spec
        kv_dtype = getattr(torch, placement.kv_dtype)
        self.layers = nan_pool(
            pages + 1, spec.heads, spec.layers, page_size, facts.native.head_dim, kv_dtype, placement.device
        )
        self.runner.bind(self.layers, facts.context_length)
        self.free = random.Random(0).sample(range(pages), pages)

    def pages(self, tokens):
        return array("i", [self.free.pop() for _ in range(-(-tokens // self.page_size))])

    def generate(self, prompts, new_tokens, chunk_size=1 << 20, sampling=GREEDY, logprobs=True):
        """Each prompt's tokens and, if asked for, log-probs. Prompts of unequal length make mixed batches."""
        tables = [self.pages(len(prompt) + new_tokens) for prompt in prompts]
        texts, done = [list(prompt) for prompt in prompts], [0] * len(prompts)
        results = [([], []) for _ in prompts]
        while running := [i for i, (tokens, _) in enumerate(results) if len(tokens) < new_tokens]:
            chunks = []
            for i in running:
                tokens = texts[i][done[i] : done[i] + chunk_size]
                last = done[i] + len(tokens) == len(texts[i])
                chunks.append(Chunk(tokens, done[i], tables[i], sampling if last else None, logprobs))
                done[i] += len(tokens)
            for i, outcome in zip(running, self.runner.step(chunks), strict=True):
                assert outcome.is_finite
                if outcome.token is not None:
                    texts[i].append(outcome.token)
                    results[i][0].append(outcome.token)
                    results[i][1].extend([outcome.scored.logprob] if logprobs else [])
        self.free += [page for table in tables for page in table]
        return results

    def assert_equals_transformers(self, folder, prompts, new_tokens, **options):
        """With log-probs and without, since a batch in which no one asks for them is sampled another way."""
        expected = [reference(folder, one, new_tokens) for one in prompts]
        assert_same(self.generate(prompts, new_tokens, **options), expected)
        plain = self.generate(prompts, new_tokens, logprobs=False, **options)
        assert [tokens for tokens, _ in plain] == [tokens for tokens, _ in expected]


def prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(256), k=length)


def assert_same(results, expected, tolerance=1e-3):
    for (tokens, logprobs), (expected_tokens, expected_logprobs) in zip(results, expected, strict=True):
        assert tokens == expected_tokens
        torch.testing.assert_close(logprobs, expected_logprobs, atol=tolerance, rtol=0)
