"""A real `file` store that is full: it keeps what returns, also past a restart."""

from random import Random

from kvtier.runtime import Cache
from kvtier.runtime.operations import Drain
from support.cluster import prompt
from support.engine import SPEC, assert_idle, serve, with_options


def play(cache, count, seed):
    """A third are of 30 prompts that return. Gives the share of those that hit."""
    random, hits = Random(seed), []
    for turn in range(count):
        tokens = prompt(9, random.randrange(30) if turn % 3 == 0 else 1000 * seed + turn)
        hits.append(sum(serve(cache, tokens)) == 8)
        assert cache.drain() == 0
    return 3 * sum(hits) / count


def test_what_was_learned_and_what_was_warmed_survive_a_restart(tmp_path):
    (tmp_path / "key").write_text("ab" * 32)
    options = {"capacity": "210kB", "encryption_key_file": tmp_path / "key"}
    settings = with_options(tmp_path, options, max_total_tokens=16, hicache_ratio=1)
    with Cache(SPEC, settings, model_id="m") as cache:
        assert play(cache, 150, 1) < 0.6
        play(cache, 600, 2)
        storage = assert_idle(cache)["storage"]
        assert storage["evictions"] > 0 and storage["skipped_tokens"] > 0
    with Cache(SPEC, settings, model_id="m") as cache:
        assert play(cache, 180, 3) > 0.72  # it would be about a half
        assert assert_idle(cache)["storage"]["skipped_tokens"] > 0
        corpus = [prompt(9, 10**6 + number) for number in range(8)]
        for document in corpus:
            serve(cache, document, always_store=True)
        assert cache.submit(Drain(itemized=True)).wait() == {"lost_tokens": 0, "skipped_tokens": 0}
    with Cache(SPEC, settings, model_id="m") as cache:
        assert [serve(cache, document) for document in corpus] == [(0, 0, 8)] * 8
        assert_idle(cache)
