"""Text that is tokenized in remembered pieces gets the tokens of the whole."""

import random

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from kvtier.actors.tokenizer.text import piece_cache
from kvtier.actors.tokenizer.text.vocabulary import ModelTokenizer
from kvtier.actors.wire.messages import Generate
from support.folders import in_pieces
from support.models import tiny_model
from support.scripted import Scripted, prompt_of

BITS = [*"aabbe   \n\t.'1", "e\u0301", "'s", " a", "b a", "東", "🦙", "<s>", "<mask>", "\r\n"]
GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def split(pattern):
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), BYTES])


def text_of(seed, bits):
    return "".join(random.Random(seed).choices(BITS, k=bits))


def trained(folder, pre_tokenizer, normalizer=None, added="<mask>"):
    """Its merges are learnt without splitting, so that every cut changes the tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = BYTES
    trainer = trainers.BpeTrainer(
        vocab_size=318, initial_alphabet=GPT2.alphabet(), special_tokens=["<s>"], show_progress=False
    )
    tokenizer.train_from_iterator([text_of(0, 2000)], trainer)
    tokenizer.pre_tokenizer = pre_tokenizer
    if normalizer:
        tokenizer.normalizer = normalizer
    tokenizer.add_tokens([AddedToken(added, lstrip=True) if isinstance(added, str) else added])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return ModelTokenizer(folder)


@pytest.mark.parametrize(
    "pre_tokenizer",
    [
        GPT2,
        pre_tokenizers.Sequence([pre_tokenizers.Digits(True), GPT2]),
        *map(split, piece_cache._KNOWN_PATTERNS),
    ],
)
def test_cutting_at_every_allowed_place_changes_no_token(tmp_path, monkeypatch, pre_tokenizer):
    monkeypatch.setattr(piece_cache, "_PIECE_CHARS", 2)
    tokenizer = trained(tmp_path, pre_tokenizer, normalizers.NFC())
    for seed in range(20):
        text, adds = text_of(seed, 300), bool(seed % 2)
        assert in_pieces(tokenizer, text, adds) == tokenizer.encode(text, adds)


@pytest.mark.parametrize(
    "options",
    [
        {"pre_tokenizer": BYTES},
        {"pre_tokenizer": pre_tokenizers.Metaspace()},
        {"pre_tokenizer": split(r"\w+ \w+")},
        {"pre_tokenizer": GPT2, "normalizer": normalizers.Prepend("_")},
        {"pre_tokenizer": GPT2, "added": "b a"},
        {"pre_tokenizer": GPT2, "added": AddedToken("b", rstrip=True)},
    ],
)
def test_other_tokenizers_get_the_whole_text(tmp_path, options):
    assert trained(tmp_path, **options).splits_between_words is False


def test_only_its_own_tenant_skips_a_repeated_prefix(tmp_path, monkeypatch):
    tokenizer, encode, lengths = trained(tiny_model(tmp_path), GPT2), ModelTokenizer.encode, []
    monkeypatch.setattr(
        ModelTokenizer,
        "encode",
        lambda self, text, adds: lengths.append(len(text)) or encode(self, text, adds),
    )
    with Scripted(tmp_path, context_length=8192, tokenizer=None) as server:
        read = []
        for salt, question in [("a", "one"), ("a", "two"), ("b", "two")]:
            lengths.clear()
            text = text_of(1, 3000) + question
            server.http.post("/generate", json={"text": text, "cache_salt": salt})
            read.append(sum(lengths))
            assert prompt_of(server.heard(Generate)) == encode(tokenizer, text, True)
    assert read[0] == read[2] == len(text) > 4 * read[1]
