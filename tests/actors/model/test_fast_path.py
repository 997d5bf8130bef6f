"""The comparisons with transformers reach the decode fast path: a fault that is planted there fails them."""

import pytest

from kvtier.actors.model import sampling
from kvtier.actors.scheduler.request import Request
from support.cluster import prompt
from support.models import oracle, tiny_model
from support.mutants import plant
from support.runners import Rig
from support.served import Served, assert_equals, check_serving

WRONG_ROWS = (
    sampling.outcomes,
    "_choose(logits, chunks[len(tokens) :",
    "_choose(logits.roll(1, 0), chunks[len(tokens) :",
)
FAULTS = {
    "the last token is fed again": (Request.advance_decode, "chunk.tokens = (token,)", "pass"),
    "the position stands still": (Request.advance_decode, "chunk.start = place", "place"),
    "a request gets another's logits": WRONG_ROWS,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=2)


def test_the_native_model_is_served_right_both_ways(folder, tmp_path):
    with Served(folder, tmp_path) as served:
        check_serving(served, oracle(folder))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_log_probs_would_hide_is_seen(folder, tmp_path, monkeypatch, fault):
    plant(monkeypatch, *FAULTS[fault])
    prompts = [prompt(9, seed=20), prompt(9, seed=21)]
    with Served(folder, tmp_path) as served:
        for tokens, output in zip(prompts, served.start().run(prompts, 7), strict=True):
            assert_equals(oracle(folder), tokens, output)
        with pytest.raises(AssertionError) as failure:
            check_serving(served, oracle(folder))
    assert failure.traceback[-1].name == "assert_equals"


def test_the_runner_is_compared_without_log_probs_too(folder, monkeypatch):
    plant(monkeypatch, *WRONG_ROWS)
    with pytest.raises(AssertionError):
        Rig(folder).assert_equals_transformers(folder, [prompt(9), prompt(9, seed=1)], 4)
