"""Which card a pool goes to, on the stand-in cards."""

import pytest
import torch

from kvtier.runtime import Cache, CacheConfig, CacheError
from kvtier.runtime.pools import devices
from kvtier.runtime.pools.pool import Pool
from support.cards import stand_in_cards
from support.layouts import SPECS

SPEC = SPECS["mha-float32"]


@pytest.fixture(autouse=True)
def cards():
    with stand_in_cards() as cards:
        yield cards


@pytest.mark.parametrize(
    ("settings", "made_current", "in_engine", "expected"),
    [
        ({}, None, True, 1),
        ({}, 3, True, 3),
        ({}, 0, True, 0),
        ({}, 0, False, 1),
        ({"base_gpu_id": 1}, 3, True, 2),
        ({"device": "cuda:2"}, 3, True, 2),
    ],
)
def test_the_card_of_the_second_local_rank(settings, made_current, in_engine, expected):
    if made_current is not None:
        torch.cuda.set_device(made_current)
    assert devices.choose(CacheConfig(**settings), 1, in_engine=in_engine) == torch.device("cuda", expected)


@pytest.mark.parametrize("in_engine", [False, True])
def test_a_failed_attempt_does_not_move_the_next_to_card_0(in_engine, cards):
    first = devices.choose(CacheConfig(), 2, in_engine=in_engine)
    with pytest.raises(MemoryError):
        Pool.allocate(SPEC, 4, 1 << 30, first)
    assert devices.choose(CacheConfig(), 2, in_engine=in_engine) == first == torch.device("cuda", 2)
    assert cards.contexts() == [2]


@pytest.mark.parametrize("settings", [{"base_gpu_id": 4}, {"device": "cuda:4"}])
def test_a_missing_card_is_named(settings):
    with pytest.raises(ValueError, match="GPU 4 is needed, but torch sees 4"):
        Cache(SPEC, CacheConfig(**settings), model_id="m")


@pytest.mark.parametrize("exclusive", [False, True])
def test_exclusive_process_mode_is_named_where_it_is_the_cause(exclusive, cards):
    cards.variable("taken").value, cards.variable("exclusive").value = True, exclusive
    with pytest.raises(CacheError, match=r"cannot use cuda:0: .*busy or unavailable") as refusal:
        Cache(SPEC, model_id="m")
    assert ("Exclusive_Process" in str(refusal.value)) == exclusive


def test_exclusive_process_mode_is_no_obstacle_to_a_process_that_gets_a_context(cards):
    cards.variable("exclusive").value = True
    assert devices.choose(CacheConfig(), 0, in_engine=False).index == 0
