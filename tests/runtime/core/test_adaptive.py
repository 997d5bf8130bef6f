from array import array
from collections import deque
from random import Random

import pytest

from kvtier.actors.replay.player import serve
from kvtier.runtime.core.check import check
from kvtier.runtime.core.down import demotion
from kvtier.runtime.core.eviction import adaptive, hazard, shadow_lru
from kvtier.runtime.core.options import CoreOptions
from kvtier.runtime.core.state import CoreState
from kvtier.runtime.keys import Key
from kvtier.runtime.operations import LeaseOptions
from support.core_rig import in_memory

PAGE = 4


def pages(rng, count):
    return array("i", [rng.randrange(50000) for _ in range(count * PAGE)]).tobytes()


def make(policy, device_pages, host_pages=0):
    return CoreState(CoreOptions(PAGE, device_pages, host_pages, eviction_policy=policy))


def hits(core, prompts):
    cached = [serve(core, prompt + bytes(4), output_tokens).cached for prompt, output_tokens in prompts]
    check(core)
    return cached


def loop(requests):
    rng = Random(0)
    documents = [pages(rng, 5) for _ in range(40)]
    return [(documents[at % 40], 10) for at in range(requests)]


def questions(requests):
    """Half are about one of ten documents, and half never come back."""
    rng = Random(0)
    documents = [pages(rng, 6) for _ in range(10)]
    return [
        ((rng.choice(documents) if at % 2 else pages(rng, 6)) + pages(rng, 3), 10) for at in range(requests)
    ]


def telling_outputs(requests, reverse_at):
    """The length of its output tells whether a prompt will come back, and then tells the opposite."""
    rng, waiting, prompts = Random(0), deque(), []
    while len(prompts) < requests:
        prompt, returns = pages(rng, 5), rng.random() < 0.3
        prompts.append((prompt, 1000 if returns == (len(prompts) < reverse_at) else 10))
        waiting += [prompt] * returns
        if len(waiting) > 12:
            prompts.append((waiting.popleft(), 100))
    return prompts


def test_it_is_lru_until_it_has_seen_enough():
    assert hits(make("adaptive", 50), questions(120)) == hits(make("lru", 50), questions(120))


@pytest.mark.parametrize("pools", [(120, 0), (40, 80)])
def test_it_keeps_part_of_a_loop_that_defeats_lru(pools):
    assert sum(hits(make("lru", *pools), loop(600))) == 0
    assert sum(hits(make("adaptive", *pools), loop(600))[400:]) > 0.4 * 200 * 5


def test_it_keeps_documents_and_not_their_questions_and_does_so_alike_every_time():
    cached = hits(make("adaptive", 80), questions(600))
    assert sum(cached[400:]) > 0.9 * 100 * 6 > 1.5 * sum(hits(make("lru", 80), questions(600))[400:])
    assert cached == hits(make("adaptive", 80), questions(600))


def test_it_learns_from_the_length_of_outputs():
    prompts = telling_outputs(1000, reverse_at=1000)
    assert sum(hits(make("adaptive", 120), prompts)) > 0.7 * sum(hits(make("lru", 10000), prompts))
    assert sum(hits(make("lru", 120), prompts)) < 0.1 * sum(hits(make("lru", 10000), prompts))


def test_it_falls_back_on_lru_while_that_is_ahead(monkeypatch):
    def mislearn(self, now):  # the older, the better
        self.worth = [[[1.1**at for at in range(len(row))] for row in table] for table in self.worth]

    monkeypatch.setattr(hazard.Hazard, "fit", mislearn)
    prompts = telling_outputs(900, reverse_at=0)
    lru, guarded = (sum(hits(make(policy, 400), prompts)) for policy in ("lru", "adaptive"))
    monkeypatch.setattr(shadow_lru, "_SLACK_REQUESTS", float("inf"))
    assert lru - sum(hits(make("adaptive", 400), prompts)) > 3 * (lru - guarded)


def test_the_rival_is_an_exact_lru():
    core, prompts = make("adaptive", 70), questions(120)
    for prompt, _ in prompts:
        serve(core, prompt + bytes(4), 0)
        assert core.tiers.policy._shadow.bias == 0
    assert core.tiers.policy._shadow._lead_pages == 0


def test_history_is_bounded(monkeypatch):
    monkeypatch.setattr("kvtier.runtime.core.index.history._MAX_PAGES", 500)
    monkeypatch.setattr(hazard, "HORIZON", 100)
    core = make("adaptive", 80)
    hits(core, questions(600))
    policy = core.tiers.policy
    assert 400 < sum(node.end - node.start for node in policy._history.tree.nodes()) <= 509
    assert len(policy.hazard._began) < 400


def test_namespaces_have_separate_histories():
    history, tokens = adaptive.PrefixHistory(PAGE), pages(Random(0), 3)
    known = [history.add(Key(tokens, name, PAGE), 3, now)[1] for now, name in enumerate((b"a", b"b", b"a"))]
    assert known == [0, 0, 3]


def served_hits(policy):
    """Chats in a cycle, four at once, with chunked commits, cached outputs, retractions and a flush."""
    rng, core, running, cached = Random(0), make(policy, 300), deque(), 0
    chats = [b""] * 60

    def start(prompt, resumed):
        tokens = len(prompt) // 4
        lease = core.open(Key(prompt, b"", PAGE), tokens - 1, LeaseOptions(resumed=resumed))
        core.admit(lease, tokens + 2 * PAGE)
        for done in (tokens // 2, tokens):
            core.commit(lease, done, b"")
        return lease

    for step in range(900):
        user = step % len(chats)
        prompt = (chats[user] if rng.random() < 0.7 and len(chats[user]) < 300 else b"") + pages(rng, 2)
        running.append((user, lease := start(prompt, False)))
        cached += lease.cached
        if len(running) == 4:
            user, lease = running.popleft()
            if rng.random() < 0.1:
                core.close(lease)
                lease = start(bytes(lease.key.data), True)
            core.commit(lease, lease.prompt_tokens + 2 * PAGE, pages(rng, 2))
            core.close(lease)
            chats[user] = bytes(lease.key.data)
        if step == 300:
            core.flush()
    check(core)
    assert core.tiers.policy.clock > 900
    return cached


def test_it_learns_under_real_serving():
    assert served_hits("adaptive") > 2 * served_hits("lru") + 500


def test_a_long_conversation_stays_in_few_nodes():
    rng, core, prompt = Random(0), make("adaptive", 200, 100), b""
    for _ in range(60):
        prompt += pages(rng, 2)
        hits(core, [(prompt, 10)])
    assert len(list(core.tiers.tree.nodes())) <= 5


def test_a_long_load_in_steps_costs_a_full_host_little(monkeypatch):
    def survivors():
        rng, core = Random(0), make("lru", 64, 128)
        prompts = [pages(rng, 10) for _ in range(8)] + [pages(rng, 50)] + [pages(rng, 10) for _ in range(6)]
        assert hits(core, [(prompt, 1) for prompt in (*prompts, prompts[8])])[-1] == 50
        return sum(in_memory(core, Key(prompt, b"", PAGE))[1] for prompt in prompts)

    at_once = survivors()
    monkeypatch.setattr(demotion, "_LEAST_STEP_TOKENS", 4 * PAGE)
    assert survivors() >= 180 > at_once + 30
