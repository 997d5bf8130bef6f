"""Detokenizing, tool calls and chat templates."""

import random

import pytest
import tokenizers
from tokenizers import decoders, models

from kvtier.actors.model.files import fetch
from kvtier.actors.settings.server import Settings
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.tokenizer.text.chat_template import ChatTemplate
from kvtier.actors.tokenizer.text.detokenizer import Detokenizer
from kvtier.actors.tokenizer.text.vocabulary import ModelTokenizer
from support.fake_tokenizer import FakeTokenizer
from support.folders import in_pieces

MIXED = "naïve 東京タワー 🦙🦙 👩‍👩‍👧 \ufffd done."
HI = [{"role": "user", "content": "hi"}]


def detokenize(decode, tokens, stops=(), before=()):
    """The text, having checked that it only ever grew."""
    detokenizer, shown = Detokenizer(decode, stops, before), ""
    for token in tokens:
        detokenizer.add(token)
        assert detokenizer.text.startswith(shown)
        shown = detokenizer.text
        if detokenizer.matched:
            break
    detokenizer.finish()
    assert detokenizer.text.startswith(shown)
    return detokenizer.text


def test_any_tokens_give_the_text_of_decoding_them_at_once():
    decode, generator = FakeTokenizer().decode, random.Random(0)
    pieces = [*(character.encode() for character in MIXED), b"\xf0\x9f", b"\x80" * 9, [258] * 10, [300]]
    for _ in range(500):
        tokens = [token for piece in generator.choices(pieces, k=12) for token in piece]
        for _ in range(generator.randrange(3)):
            tokens.insert(generator.randrange(len(tokens)), generator.choice([0xE6, 0x9D, 258]))
        assert detokenize(decode, tokens) == decode(tokens)


@pytest.mark.parametrize("token", [0x80, 0xF0, 258])
def test_a_run_of_invalid_or_skipped_tokens_takes_linear_work(token):
    lengths = []

    def decode(ids):
        lengths.append(len(ids))
        return FakeTokenizer().decode(ids)

    assert detokenize(decode, [token] * 500) == FakeTokenizer().decode([token] * 500)
    assert max(lengths) < 20


def test_text_ends_before_the_first_stop_string_and_never_shows_part_of_it():
    generator = random.Random(0)
    for _ in range(500):
        text = "".join(generator.choices("abé", k=12))
        stops = ["".join(generator.choices("abé", k=generator.randint(2, 4))) for _ in range(2)]
        ended = next((text[:end] for end in range(13) if any(stop in text[:end] for stop in stops)), text)
        expected = ended[: min((ended.find(stop) for stop in stops if stop in ended), default=None)]
        assert detokenize(FakeTokenizer().decode, text.encode(), stops) == expected


def test_sentencepiece_spaces_survive():
    words = ["▁Hello", "▁world", "<pad>", "<0xE6>", "<0x9D>", "<0xB1>"]
    tokenizer = tokenizers.Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, []))
    tokenizer.add_special_tokens(["<pad>"])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    assert detokenize(tokenizer.decode, [0, 2, 1, 3, 4, 5, 3, 4, 5, 1]) == "Hello world東東 world"
    assert detokenize(tokenizer.decode, [1], before=[0]) == " world"


def test_templates_have_the_dialect_of_transformers():
    source = (
        "{{ bos_token }}{% for message in messages %}\n  {% generation %}{{ message | tojson }}"
        "{% endgeneration %}{% break %}{% endfor %}{{ enable_thinking }}"
    )
    template = ChatTemplate({"default": source, "tool_use": "{{ tools | length }}"}, {"bos_token": "<s>"})
    messages = [{"role": "user", "content": "<é> {{ 1 + 1 }}"}, *HI]
    expected = '<s>{"role": "user", "content": "<é> {{ 1 + 1 }}"}False'
    assert template.render(messages, [], {"enable_thinking": False}) == expected
    assert template.render(messages, [{}, {}], {}) == "2"


@pytest.mark.parametrize(
    ("sources", "tools", "cause"),
    [
        ({}, [], "no chat template"),
        ({"default": "{{ messages }}"}, [{}], "tools: not supported"),
        ({"default": "{{ raise_exception('roles must alternate') }}"}, [], "roles must alternate"),
        ({"default": "{{ messages.append(1) }}"}, [], "unsafe"),
        ({"default": "{% if %}"}, [], "chat template"),
    ],
)
def test_a_template_that_cannot_render_says_why(sources, tools, cause):
    with pytest.raises(Refusal, match=cause):
        ChatTemplate(sources, {}).render(HI, tools, {})


@pytest.mark.slow
def test_the_default_models_tokenizer_agrees_with_transformers():
    from transformers import AutoTokenizer

    folder = fetch(Settings().model_path, weights=False, progress=print)
    ours, theirs = ModelTokenizer(folder), AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "user", "content": MIXED}, {"role": "assistant", "content": " ok\n"}, *HI]
    text = ChatTemplate(ours.chat_templates, ours.special_tokens).render(messages, [], {})
    assert text == theirs.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    tokens = ours.encode(text, True)
    assert tokens == theirs.encode(text)
    assert detokenize(lambda ids: ours.decode(ids, False), tokens) == text
    assert in_pieces(ours, text * 100, True) == theirs.encode(text * 100)
