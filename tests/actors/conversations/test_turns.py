"""Which turn a request follows, what that says of its hit, and whose first turns are worth warming."""

import time
from array import array
from dataclasses import replace

import pytest
from xxhash import xxh3_64_digest

from kvtier.actors.conversations.calls import Conversations
from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.model.batch import Sampling
from kvtier.actors.tokenizer.chat.request import Chat, message
from kvtier.actors.wire.messages import Generate, Prefix, Replied
from kvtier.runtime.keys import Namespace
from support.cluster import prompt

PAGE = 16
PROMPT, OUTPUT, OTHER, NEW = prompt(70), prompt(40, 1), prompt(40, 2), prompt(30, 3)


def pack(tokens):
    return array("i", tokens).tobytes()


def sketch(*texts):
    return Chat([message(("user", "assistant")[at % 2], text) for at, text in enumerate(texts)], []).sketch()


class Client:
    def __init__(self, conversations, **namespace):
        self.conversations, self.namespace = conversations, Namespace(**namespace)

    def request(self, tokens, **fields):
        return Generate(
            0, "r", pack(tokens), 1, Sampling(), time.monotonic(), namespace=self.namespace, **fields
        )

    def ask(self, tokens, *texts):
        options = self.conversations.with_last_turn(self.request(tokens, sketch=sketch(*texts)), PAGE).options
        return options.seen_tokens, options.rewritten

    def turn(self, *texts):
        """The last text is the reply. Returns the warming that would follow."""
        self.ask(PROMPT, *texts[:-1])
        names = xxh3_64_digest(sketch(*texts[:-1])), sketch(*texts)[-24:]
        replied = Replied(self.namespace, *names, Prefix.of(pack(PROMPT + OUTPUT), PAGE), time.monotonic())
        self.conversations.turns.replied(replied)
        return self.request(PROMPT + OTHER, follows=replied.name)

    def is_warmed(self, *texts):
        return self.conversations.turns.expect(self.turn(*texts))


@pytest.fixture
def tenants():
    return TenantRegistry()


@pytest.fixture
def client(tenants):
    return Client(Conversations(tenants))


@pytest.mark.parametrize(
    ("tokens", "reply", "verdict"),
    [
        (PROMPT + OUTPUT + NEW, "A", (96, False)),
        (PROMPT + OUTPUT + NEW, "A, with another field", (96, False)),
        (PROMPT + OUTPUT[:30] + NEW, "A", (96, False)),  # within its last page
        (PROMPT + OTHER + NEW, "A", (None, True)),
        (PROMPT + OTHER + NEW, "edited", (None, False)),
        (OTHER + PROMPT + NEW, "edited", (None, True)),
    ],
)
def test_the_template_is_blamed_only_for_what_the_client_left_alone(client, tokens, reply, verdict):
    client.turn("Q", "A")
    assert client.ask(tokens, "Q", reply, "Next") == verdict


def test_a_warming_tells_how_much_the_next_turn_can_hit(client):
    assert client.is_warmed("Q", "A")
    assert client.ask(PROMPT + OTHER + NEW, "Q", "A", "Next") == (96, True)


def test_no_other_namespace_and_no_cleared_tenant_has_the_turn(client, tenants):
    client.turn("Q", "A")
    assert Client(client.conversations, salt="s").ask(PROMPT + OUTPUT, "Q", "A", "Next") == (None, False)
    assert client.ask(PROMPT + OUTPUT, "Another", "A", "Next") == (None, False)
    tenants.forget("")
    assert client.ask(PROMPT + OUTPUT, "Q", "A", "Next") == (None, False)


def test_a_warming_that_its_next_turn_has_overtaken_is_dropped(client):
    warming = client.turn("Q", "A")
    client.ask(PROMPT, "Q", "A", "Next")
    assert not client.conversations.turns.expect(warming)


def test_first_turns_are_warmed_while_one_in_four_is_followed_and_later_turns_always(client):
    assert [client.is_warmed(f"Q{n}", "A") for n in range(12)] == [True] * 8 + [False] * 4
    for _ in range(2):  # A regenerated turn earns nothing more.
        assert client.is_warmed("Q11", "A", "Next", "B")
    assert [client.is_warmed(f"R{n}", "A") for n in range(6)] == [True] * 4 + [False] * 2


def test_a_new_salt_for_each_request_gets_no_endless_credit(client):
    def is_warmed(**namespace):
        return Client(client.conversations, **namespace).is_warmed("Q", "A")

    assert [is_warmed(salt=str(n)) for n in range(70)] == [True] * 64 + [False] * 6
    assert is_warmed(salt="0") and is_warmed(tenant="other")


def test_a_prompt_continues_another_only_with_all_of_its_output(client, tenants):
    continuations = client.conversations.continuations
    continuations.ended(request := client.request(PROMPT), pack(OUTPUT), PAGE)
    continuations.ended(client.request(OTHER), b"", PAGE)
    continuations.ended(replace(request, tokens=pack(PROMPT + OUTPUT + NEW)), pack(OTHER), PAGE)
    assert client.ask(PROMPT + OUTPUT + OTHER) == (96, False)
    assert client.ask(PROMPT + OUTPUT + NEW + OTHER + NEW) == (176, False)
    for tokens in PROMPT + OUTPUT[:-1] + NEW, OTHER + NEW, [1], [0, *PROMPT[1:], *OUTPUT, *NEW]:
        assert client.ask(tokens) == (None, False)
    assert Client(client.conversations, salt="s").ask(PROMPT + OUTPUT + NEW) == (None, False)
    tenants.forget("")
    assert client.ask(PROMPT + OUTPUT + NEW) == (None, False) and not continuations._labels
