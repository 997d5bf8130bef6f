from collections import Counter

import pytest
import torch

from kvtier.actors.model.batch import Chunk, Sampling
from kvtier.actors.model.sampling import outcomes

CHANCES = torch.tensor([0.1, 0.4, 0.05, 0.25, 0.2])


def draw(requests, logits=None):
    """`requests` holds the sampling and the position of each row."""
    logits = CHANCES.log().expand(len(requests), -1) if logits is None else logits
    chunks = [Chunk([0], position, [], how) for how, position in requests]
    return [outcome.token for outcome in outcomes(chunks, [logits])]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1.0}, CHANCES),
        ({"temperature": 0.5, "top_k": 99}, CHANCES**2),
        ({"temperature": 1.0, "top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"temperature": 1.0, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"temperature": 1.0, "top_p": 0.7, "top_k": 3}, [0, 0.4, 0, 0.25, 0]),
        ({"temperature": 1e300, "top_k": 2}, [0, 1.0, 0, 1.0, 0]),
    ],
    ids=str,
)
def test_draws_follow_the_distribution(options, weights):
    counts = Counter(draw([(Sampling(**options, seed=n % 40), n // 40) for n in range(2000)]))
    weights = torch.as_tensor(weights)
    assert set(counts) == set(weights.nonzero().flatten().tolist())
    assert [counts[token] / 2000 for token in range(5)] == pytest.approx(
        (weights / weights.sum()).tolist(), abs=0.04
    )


@pytest.mark.parametrize("options", [(0.0,), (1e-40,), (9.0, 1.0, 1), (9.0, 0.0), (9.0, 1e-9)], ids=str)
def test_the_limits_are_greedy(options):
    assert set(draw([(Sampling(*options, seed=seed), 0) for seed in range(30)])) == {1}


def test_a_draw_depends_on_its_seed_and_position_and_not_on_its_batch():
    logits = torch.randn(1, 5000, generator=torch.Generator().manual_seed(0))
    kinds = [(1.0,), (0.0,), (1.0, 0.9), (2.0, 1.0, 500)]
    requests = [
        (Sampling(*kind, seed=seed), at) for kind in kinds for seed in (0, -1, 2**70) for at in (0, 9)
    ]
    alone = [draw([request], logits)[0] for request in requests]
    assert draw(requests, logits.expand(len(requests), -1)) == alone
    assert len(set(alone[:6])) == 6
