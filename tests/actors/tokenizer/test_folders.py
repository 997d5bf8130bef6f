"""Model folders against transformers: the same ids, the same rendered chat, the same stops."""

import json
import random
import re

import pytest
from transformers import AutoTokenizer

from kvtier.actors.model.batch import Scored
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.tokenizer.text.chat_template import ChatTemplate
from kvtier.actors.tokenizer.text.spelling import Speller, Transcript
from kvtier.actors.tokenizer.text.vocabulary import load_tokenizer
from kvtier.actors.wire.link import StartError
from kvtier.actors.wire.messages import Generate, Output, Reuse
from support.folders import CHATML, WITH_TOOLS, byte_level, in_pieces, llama2, sentencepiece_only, write
from support.models import tiny_model
from support.scripted import Scripted, prompt_of

TEXTS = [
    "Hello world",
    " Hello  world\n\n12345 ",
    "a<s>b</s> a<|im_end|>Hello<think> a",
    "naïve e\u0301 東京 🦙",
]
CHAT = [
    {"role": "system", "content": "Be <brief>."},
    {"role": "assistant", "content": None, "reasoning_content": "é"},
    {"role": "user", "content": " Hello 東京"},
]
TOOLS = [{"type": "function", "function": {"name": "wetter", "description": "<Über>"}}]
ADDED = {"content": "<think>", "lstrip": False, "rstrip": True, "normalized": False, "special": False}


def vocab_and_merges(folder):
    byte_level(folder, tokenizer_class="Qwen2Tokenizer").model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    write(folder, "added_tokens.json", **{"<think>": 316})


def template_files(folder):
    byte_level(folder, chat_template="outdated")
    (folder / "chat_template.jinja").write_bytes(f"東\r\n{CHATML}\n".encode())
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text(WITH_TOOLS)


def special_tokens_map(folder):
    byte_level(folder, eos_token="<|endoftext|>")
    write(folder, "special_tokens_map.json", eos_token={"content": "<|im_end|>"}, bos_token="<|im_start|>")


def left_by_training(folder):
    tokenizer = byte_level(folder, model_max_length=4)
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=64)
    tokenizer.save(str(folder / "tokenizer.json"))


NAMED = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": WITH_TOOLS}]
FOLDERS = {
    "byte level": byte_level,
    "another class's rules": lambda folder: byte_level(folder, tokenizer_class="Qwen2Tokenizer"),
    "a class that does not fit": lambda folder: byte_level(folder, tokenizer_class="LlamaTokenizerFast"),
    "added in the config": lambda folder: byte_level(folder, added_tokens_decoder={"316": ADDED}),
    "specials are text": lambda folder: byte_level(folder, split_special_tokens=True),
    "named templates": lambda folder: byte_level(folder, chat_template=NAMED),
    "template files": template_files,
    "special_tokens_map": special_tokens_map,
    "left by training": left_by_training,
    "vocab and merges": vocab_and_merges,
    "llama 2": llama2,
    "legacy": lambda folder: llama2(folder, legacy=True),
    "no prefix space": lambda folder: llama2(folder, add_prefix_space=False),
    "eos for bos": lambda folder: llama2(folder, add_bos_token=False, add_eos_token=True),
    "sentencepiece": lambda folder: sentencepiece_only(folder, add_bos_token=True),
}


@pytest.mark.parametrize("saved_again", [False, True], ids=["as version 4 saves", "as version 5 saves"])
@pytest.mark.parametrize("name", FOLDERS)
def test_ids_text_and_chats_equal_transformers(tmp_path, name, saved_again):
    folder = tiny_model(tmp_path / "4", num_hidden_layers=1)
    FOLDERS[name](folder)
    if saved_again:
        AutoTokenizer.from_pretrained(folder).save_pretrained(folder := tiny_model(tmp_path / "5"))
    ours, theirs = load_tokenizer(None, folder), AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        for flag in (False, True):
            ids = ours.encode(text, flag)
            assert ids == theirs.encode(text, add_special_tokens=flag)
            assert ours.decode(ids, flag) == theirs.decode(ids, skip_special_tokens=flag)
    if ours.splits_between_words:
        assert in_pieces(ours, "".join(TEXTS) * 60, True) == theirs.encode("".join(TEXTS) * 60)
    template = ChatTemplate(ours.chat_templates, ours.special_tokens)
    for tools in ([], TOOLS)[: len(ours.chat_templates)]:
        chat = {"conversation": CHAT, "tools": tools or None, "add_generation_prompt": True}
        text = template.render(CHAT, tools, {})
        assert text == theirs.apply_chat_template(**chat, tokenize=False)
        assert ours.encode(text, False) == theirs.apply_chat_template(**chat)["input_ids"]
    assert len(ours.chat_templates) == 1 + (name in ("named templates", "template files"))
    assert ours.end_ids == [theirs.eos_token_id]


@pytest.mark.parametrize("tokenizer_class", ["PreTrainedTokenizerFast", "Qwen2Tokenizer", "GPT2Tokenizer"])
def test_the_usual_classes_keep_the_piece_cache(tmp_path, tokenizer_class):
    byte_level(tiny_model(tmp_path), tokenizer_class=tokenizer_class)
    assert load_tokenizer(None, tmp_path).splits_between_words


def test_a_reply_ends_at_the_end_tokens_of_all_three_files(tmp_path):
    byte_level(tiny_model(tmp_path, eos_token_id=0))
    write(tmp_path, "generation_config.json", eos_token_id=[0, 7])
    with Scripted(tmp_path, tokenizer=None) as server:
        server.script = "AB\x02CD"  # `<|im_end|>` is 2
        reply = server.http.post("/v1/chat/completions", json={"messages": CHAT[2:]}).json()
        assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("stop", 3)
        request, theirs = server.heard(Generate), AutoTokenizer.from_pretrained(tmp_path)
        assert sorted(request.stop_token_ids) == [0, 2, 7]
        assert (
            prompt_of(request) == theirs.apply_chat_template(CHAT[2:], add_generation_prompt=True).input_ids
        )
        server.http.post("/generate", json={"text": "a", "sampling_params": {"ignore_eos": True}})
        assert server.heard(Generate).stop_token_ids == []


def test_a_request_cannot_bring_its_own_template():
    template = ChatTemplate({"default": "{{ bos_token }}"}, {"bos_token": "<s>"})
    assert template.render(CHAT, [], {"chat_template": "mine", "bos_token": "", "tokenize": True}) == "<s>"
    with pytest.raises(Refusal, match="messages"):
        template.render(CHAT, [], {"conversation": []})


@pytest.mark.parametrize("architecture", ["llama", "mistral", "qwen3"])
def test_a_folder_without_a_vocabulary_is_refused(tmp_path, architecture):
    added = {str(token): ADDED | {"content": f"<{token}>"} for token in range(9)}
    write(tiny_model(tmp_path, architecture), "tokenizer_config.json", added_tokens_decoder=added)
    with pytest.raises(StartError, match=r"has no tokenizer\.json"):
        load_tokenizer(None, tmp_path)


def test_a_folders_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = tiny_model(tmp_path / "model")
    plain = byte_level(folder, auto_map={"AutoTokenizer": [None, "own.Own"]})
    (folder / "own.py").write_text(
        "from transformers import PreTrainedTokenizerFast\n"
        "class Own(PreTrainedTokenizerFast):\n"
        "    def encode(self, text, **options):\n"
        "        return super().encode(text.upper(), **options)\n"
    )
    assert load_tokenizer(None, folder).encode("a", False) == plain.encode("a").ids
    assert load_tokenizer(None, folder, True).encode("a", False) == plain.encode("A").ids


def spell(tokenizer, ids, before=()):
    places = Transcript(Speller(tokenizer), True, before).read(ids, True)
    return [(place.offset, place.spelling) for place in places]


@pytest.mark.parametrize("save", [byte_level, llama2, sentencepiece_only])
def test_spellings_bytes_and_offsets_rebuild_the_text(tmp_path, save):
    save(tiny_model(tmp_path))
    tokenizer, generator = load_tokenizer(None, tmp_path), random.Random(0)
    words = ["Hello", " Hello", " world", " a", " ", "\n", "東", "🦙", "é", ".", "</s>", "<|im_end|>"]
    names = {tokenizer.decode([token], False) for token in range(3)}
    for _ in range(100):
        before = tokenizer.encode(generator.choice(["", "Hello"]), False)
        ids = tokenizer.encode("".join(generator.choices(words, k=8)), True)
        text = tokenizer.decode(before + ids, True).removeprefix(tokenizer.decode(before, True))
        places = spell(tokenizer, ids, before)
        shown = [(offset, each.text) for offset, each in places if each.text not in names]
        assert "".join(part for _, part in shown) == text
        assert all(text.startswith(part, offset) for offset, part in shown)
        assert b"".join(each.encoded for _, each in places) == text.encode()


def test_a_character_that_is_cut_off_goes_to_the_last_token(tmp_path):
    llama2(tiny_model(tmp_path))
    tokenizer = load_tokenizer(None, tmp_path)
    places = spell(tokenizer, tokenizer.encode("Hello a東", True)[:-2])
    assert [(offset, each.text, each.encoded) for offset, each in places] == [
        (0, "<s>", b""),
        (0, "Hello", b"Hello"),
        (5, " a", b" a"),
        (7, "\ufffd", b"\xe6"),
    ]


@pytest.mark.parametrize("streams", [False, True])
def test_logprobs_of_a_llama2_tokenizer_rebuild_the_reply(tmp_path, streams):
    llama2(tiny_model(tmp_path))
    ids = load_tokenizer(None, tmp_path).encode("Hello world 東 a</s>", False)
    other = ids[-2]  # " a", which is said to be the likeliest everywhere

    def outputs(request):
        def scores(tokens):
            return [Scored(token, -2.0, [(-1.0, other)], []) for token in tokens]

        inputs = prompt_of(request)[1:] if request.logprob_start else []
        for count, token in enumerate(ids):
            given = scores(() if count else inputs)
            yield Output(request.id, [token], Reuse(), scored=scores([token]), inputs=given)

    with Scripted(tmp_path, tokenizer=None) as server:
        server._outputs = outputs

        def ask(route, **body):
            reply = server.http.post(f"/v1/{route}", json=body | {"stream": streams, "max_tokens": 30})
            parts = re.findall(r"data: (\{.*)", reply.text) if streams else [reply.text]
            return [json.loads(part)["choices"][0] for part in parts]

        parts = ask("completions", prompt="Hello a", echo=True, logprobs=1)
        tokens, offsets, tops = (
            [each for part in parts for each in part["logprobs"][name]]
            for name in ("tokens", "text_offset", "top_logprobs")
        )
        text = "".join(part["text"] for part in parts)
        assert "".join(tokens) == f"<s>{text}</s>" == "<s>Hello a Hello world 東 a</s>"
        assert offsets[1:] == [len("".join(tokens[1:count])) for count in range(1, len(tokens))]
        assert tops[:3] == [None, {"a": -1}, {" a": -1}]
        assert tops[3:] == [{token: -2, " a": -1} for token in tokens[3:]]

        parts = ask("chat/completions", messages=CHAT[2:], logprobs=True, top_logprobs=1)
        entries = [entry for part in parts for entry in part["logprobs"]["content"]]
        text = "".join(part["delta" if streams else "message"]["content"] for part in parts)
        assert "".join(entry["token"] for entry in entries[:-1]) == text == "Hello world 東 a"
        assert b"".join(bytes(entry["bytes"]) for entry in entries) == text.encode()
