"""A request that computes NaN gets an error. It harms no other request, and caches nothing bad."""

import pytest
import torch

from kvtier.actors.model.batch import Chunk, Penalties, Sampling
from kvtier.actors.model.finite import FiniteCheck
from kvtier.actors.model.page_views import page_views
from kvtier.actors.model.sampling import embeddings, outcomes
from kvtier.actors.model.step import Step
from support.architectures import saved
from support.cluster import prompt
from support.models import OVERFLOWING_TOKEN, make_overflow, oracle, tiny_model
from support.served import PAGE, Served, assert_equals, tiers

SHARED = prompt(5 * PAGE)
SOUND, BAD = [*SHARED, 4, 5, 6], [*SHARED, OVERFLOWING_TOKEN, 7]


def assert_failed(output):
    assert (output.finish.type, output.finish.status) == ("error", 500)
    assert "NaN or infinity" in output.finish.message


def cached(served, tokens):
    found = served.cache.lookup([*tokens, 0])
    return found["device"] + found["host"] + found["storage"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_overflow(tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=2))


@pytest.mark.parametrize("impl", ["native", "transformers"])
def test_an_overflow_does_not_spoil_the_prefix_before_it(folder, tmp_path, impl):
    with Served(folder, tmp_path / "clean", impl, "float16") as served:
        (expected,) = served.start().run([SOUND], 6)
        for logprobs in True, False:
            served.store = tmp_path / f"store {logprobs}"
            (failed,) = served.start().run([BAD], 6, logprobs=logprobs)
            assert_failed(failed)
            assert (failed.tokens, cached(served, BAD)) == ([], 0)
            (after,) = served.run([SOUND], 6, logprobs=logprobs)
            assert (after.tokens, tiers(after)) == (expected.tokens, (0, 0, 0))
            (restarted,) = served.start().run([SOUND], 6, logprobs=logprobs)
            assert (restarted.tokens, tiers(restarted)) == (expected.tokens, (0, 0, len(SHARED)))


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "bloom"])
def test_nan_reaches_no_other_request_of_the_batch_nor_the_next_owner_of_its_pages(tmp_path, kind):
    """The three kinds of pass: native, transformers' in place, and transformers' on copies."""
    model = saved(tmp_path / "model", kind)
    with Served(model, tmp_path / "store") as served:
        step, greedy = served.start().runner.step, Sampling()

        def prefill_and_decode(neighbours):
            chunks = [Chunk(SOUND[:11], 0, [2, 3], greedy, True), Chunk([5], 11, [2, 3], greedy, True)]
            made = [step([*neighbours, chunk]) for chunk in chunks]
            assert not any(outcome.is_finite for *others, _ in made for outcome in others)
            return [own.scored.logprob for *_, own in made]

        alone = prefill_and_decode([])
        for layer in served.cache.layers:
            for part in layer:
                part.fill_(torch.nan)
        neighbours = [Chunk([5], 20, [4, 5, 6], greedy), Chunk([5, 6, 7], 3, [1], greedy)]
        assert prefill_and_decode(neighbours) == pytest.approx(alone, abs=1e-4)


@pytest.mark.parametrize("new_tokens", [0, 3])
def test_the_chunks_before_an_overflow_are_kept_and_it_is_seen_without_logits(folder, tmp_path, new_tokens):
    tokens = [*BAD, *prompt(30, seed=2)]
    with Served(folder, tmp_path, dtype="float16") as served:
        assert_failed(*served.start(chunk=2 * PAGE).run([tokens], new_tokens))
        assert cached(served, tokens) == 4 * PAGE
        assert_failed(*served.run([tokens], new_tokens))  # with a hit, and then once more without
        assert [step[0].start for step in served.steps] == [4 * PAGE, 0, 2 * PAGE, 4 * PAGE]


def test_an_overflow_on_the_decode_fast_path_ends_the_request(folder, tmp_path):
    biased = {"penalties": Penalties(bias=[(OVERFLOWING_TOKEN, 100.0)])}
    with Served(folder, tmp_path, dtype="float16") as served:
        (output,) = served.start().run([SHARED[:-1]], 9, logprobs=False, **biased)
        assert_failed(output)
        assert output.tokens == [OVERFLOWING_TOKEN]
        assert cached(served, [*SHARED[:-1], OVERFLOWING_TOKEN]) == len(SHARED) - PAGE


def test_an_embedding_that_overflows_is_an_error(folder, tmp_path):
    with Served(folder, tmp_path, dtype="float16", embeds=True) as served:
        failed, sound = served.start().run([BAD[-3:], SOUND], 0, embeds=True)
    assert_failed(failed)
    assert sound.embedding and not failed.embedding


def cache_nan(served, monkeypatch):
    """Cache the pages of `BAD` unchecked, as earlier releases did. Returns the right tokens for `SOUND`."""
    store, served.store = served.store, served.store / "clean"
    (expected,) = served.start().run([SOUND], 9)
    served.store = store / "spoiled"
    with monkeypatch.context() as unchecked:
        unchecked.setattr(FiniteCheck, "failures", lambda *_: None)
        served.start().run([BAD], 0)
    assert cached(served, SOUND) == len(SHARED)
    return expected.tokens


@pytest.mark.parametrize("logprobs", [True, False])
def test_a_request_that_hits_nan_is_recomputed(folder, tmp_path, monkeypatch, logprobs):
    with Served(folder, tmp_path, dtype="float16") as served:
        expected = cache_nan(served, monkeypatch)
        for output in served.run([SOUND] * 2, 9, logprobs=logprobs):
            assert (output.finish.type, output.tokens) == ("length", expected)
            assert (tiers(output), output.reuse.miss_reason) == ((0, 0, 0), "corrupt")


@pytest.mark.parametrize("impl", ["native", "transformers"])
def test_stored_nan_is_a_miss_and_is_written_anew(folder, tmp_path, monkeypatch, impl):
    with Served(folder, tmp_path, impl, "float16") as served:
        expected = cache_nan(served, monkeypatch)
        (first,) = served.start().run([SOUND], 9)
        assert (first.tokens, tiers(first), first.reuse.miss_reason) == (expected, (0, 0, 0), "corrupt")
        assert len(served.steps) == 9, "no step ran on the spoiled pages"
        (second,) = served.run([SOUND], 9)
        assert (second.tokens, tiers(second)) == (expected, (len(SOUND) - 1, 0, 0))
        (restarted,) = served.start().run([SOUND], 9)
        assert (restarted.tokens, tiers(restarted)) == (expected, (0, 0, len(SHARED)))


def test_a_stored_checkpoint_of_nan_is_a_miss_and_is_written_anew(tmp_path, monkeypatch):
    model = tiny_model(tmp_path / "model", architecture="mistral", num_hidden_layers=2, sliding_window=64)
    with Served(model, tmp_path / "store") as served:
        assert not served.model.spec.paged
        write_state = served.start().cache.write_state
        with monkeypatch.context() as spoiling:
            spoiling.setattr(FiniteCheck, "failures", lambda *_: None)
            spoiling.setattr(
                served.cache,
                "write_state",
                lambda *args: write_state(*args[:2], [x * torch.nan for x in args[2]]),
            )
            served.run([SOUND], 0)
        for hit in 0, len(SHARED):
            (output,) = served.start().run([SOUND])
            assert_equals(oracle(model), SOUND, output)
            assert tiers(output) == (0, 0, hit)


@pytest.mark.parametrize("kind", ["gemma3_text", pytest.param("qwen3_5_text", marks=pytest.mark.slow)])
@pytest.mark.parametrize("spoiled_at", [2 * PAGE, 4 * PAGE], ids=["prompt", "decode"])
def test_a_checkpoint_that_is_not_finite_is_not_committed(tmp_path, monkeypatch, kind, spoiled_at):
    """Only the state is spoiled, not the pages or the logits. The next request gets the same slot."""
    model, tokens = saved(tmp_path / "model", kind), prompt(2 * PAGE + 3)
    with Served(model, tmp_path / "store") as served:
        write_state = served.start().cache.write_state

        def spoil(pages, position, tensors):
            for tensor in served.model._slots.tensors if position == spoiled_at else ():
                tensor.fill_(torch.nan)
            write_state(
                pages, position, [each * torch.nan for each in tensors] if position == spoiled_at else tensors
            )

        with monkeypatch.context() as spoiling:
            spoiling.setattr(served.cache, "write_state", spoil)
            (failed,) = served.run([tokens], 30)
        assert_failed(failed)
        turn = [*tokens, *failed.tokens, 9]
        (output,) = served.run([turn])
        assert_equals(oracle(model), turn, output)
        assert 0 < sum(tiers(output)) < spoiled_at, "it resumes from an earlier checkpoint, which is sound"


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtypes", [[torch.bfloat16] * 2, [torch.float32, torch.float16]], ids=str)
def test_one_number_anywhere_in_a_filled_page_is_seen(bad, dtypes):
    chunks = [Chunk([0], 3, [2]), Chunk([0] * 7, 2, [0, 4, 1]), Chunk([0], 0, [3])]
    for page, expected in enumerate([[1], [], [0], [], [1]]):
        for part in 0, 1:
            whole = torch.full((5, 2, 2, 4, 8), 6e4, dtype=dtypes[0])
            parts = [whole[:, :, 0], whole[:, :, 1].to(dtypes[1])]
            parts[part][page, 1, 3, 7] = bad
            check = FiniteCheck(page_views([parts]), None, 4, torch.device("cpu"))
            assert check.failures(Step.of(chunks, 4)).nonzero()[:, 0].tolist() == expected
    assert check.failures(Step.of(chunks[2:], 4)) is None


def test_pages_of_8_bits_are_checked_too():
    pool = torch.tensor([448, torch.nan]).to(torch.float8_e4m3fn).view(2, 1, 1, 1)
    step = Step.of([Chunk([0], 0, [0]), Chunk([0], 0, [1])], 1)
    assert FiniteCheck([pool], None, 1, torch.device("cpu")).failures(step).tolist() == [False, True]


@pytest.mark.parametrize("options", [{}, {"logprobs": True, "top_logprobs": 2}, {"targets": [1]}], ids=str)
def test_logits_that_are_not_finite_draw_no_token(options):
    rows = torch.tensor([[0, torch.nan, 1], [0, torch.inf, 1], [-torch.inf] * 3, [-torch.inf, -torch.inf, 1]])
    sample = None if "targets" in options else Sampling(1.0, 0.9)
    made = outcomes([Chunk([0], 0, [0], sample, **options)] * 4, [rows[:3], rows[3:]])
    assert [each.is_finite for each in made] == [False, False, False, True]
    assert [each.token for each in made] == [None] * 3 + [sample and 2]
    assert not embeddings([Chunk([0], 0, [0], Sampling())], [rows[1:2]])[0].is_finite
