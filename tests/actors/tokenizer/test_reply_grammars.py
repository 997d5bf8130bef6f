"""Whatever a grammar lets a model write, the reader makes a valid call of it."""

import json
import re
import time

import jsonschema
import numpy as np
import pytest
from tokenizers import AddedToken

from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.inputs.grammars import Grammars, Guide
from kvtier.actors.model.batch import Sampling
from kvtier.actors.tokenizer.chat.call_format import KEY
from kvtier.actors.tokenizer.chat.grammar import reply_grammar
from kvtier.actors.tokenizer.chat.reply import Reply
from kvtier.actors.tokenizer.chat.request import Chat, ToolChoice, function_tool, message
from kvtier.actors.tokenizer.text.lark import Lark
from kvtier.actors.wire.messages import Generate
from kvtier.actors.wire.vocabulary import Vocabulary
from support import folders
from support.call_formats import NAMES, SCHEMA, sample

END = 2
MARKERS = r"</?think>|</?tool_call>|<\|[\w\"]+\|?>|<\w+\|>|\[/?[A-Z_]+\]|\|ML\|"
NESTED = {
    "type": "object",
    "$defs": {"unit": {"enum": ["C", "F"], "type": "string"}, "at": {"type": "integer", "minimum": 5}},
    "properties": {
        "unit": {"$ref": "#/$defs/unit"},
        "hours": {"type": "array", "items": {"$ref": "#/$defs/at"}, "minItems": 1},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    },
    "required": ["unit", "hours"],
    "additionalProperties": False,
}
CODED = {
    "type": "object",
    "properties": {"code": {"type": "string", "pattern": "^[A-C]{2}$"}},
    "required": ["code"],
}
SCHEMAS = {"weather": SCHEMA, "nested": NESTED, "coded": CODED}
TOOLS = [function_tool(name, "", schema, True) for name, schema in SCHEMAS.items()]


class Model:
    """Its markers are tokens of their own, or are spelled out."""

    def __init__(self, folder, name, has_tokens):
        self.formats, self.thinking, self.say, self.call = sample(name)
        self.tokenizer, self.markup = folders.byte_level(folder), self.formats.markers(True)
        markers = sorted(set(re.findall(MARKERS, self.markup + self.thinking))) if has_tokens else []
        self.tokenizer.add_special_tokens([AddedToken(each, special=True) for each in markers])
        self.ids = {each: self.tokenizer.token_to_id(each) for each in markers}
        Vocabulary([END], self.tokenizer.to_str(), [], []).leave_in(folder)
        self.grammars = Grammars(folder, size := self.tokenizer.get_vocab_size(), TenantRegistry())
        ends = [re.search(r'["}\],<>/\n]|^[parmetr]$', self.decode([token])) for token in range(size)]
        self.weights = np.array([30.0 if each else 1.0 for each in ends])

    def decode(self, ids):
        return self.tokenizer.decode(ids, False)

    def guide(self, choice, answer=None):
        lark, chat = Lark(self.ids.get), Chat([message("user", "")], [""], TOOLS, choice)
        grammar = reply_grammar(lark, self.formats, chat, lark.json(answer) if answer else "", "")
        return Guide(
            self.grammars,
            Generate(0, "", b"", 1, Sampling(), time.monotonic(), grammar=grammar),
            lambda _: None,
        )

    def allows(self, guide, text):
        for token in self.tokenizer.encode(text).ids:
            if not guide.allowed()[token] or guide.finish:
                return False
            guide.advance(token)
        return bool(guide.allowed()[END]) and (not guide.finish or guide.finish.type == "stop")

    def babble(self, guide, generator, hints):
        """Random tokens, and now and then one of the `hints`, which end what has no other end."""
        ids, hint = [], []
        while (allowed := np.frombuffer(guide.allowed(), np.uint8) > 0).any() and not guide.finish:
            if not (hint and allowed[hint[0]]):
                weights = self.weights * allowed[: len(self.weights)]
                hint = [int(generator.choice(len(weights), p=weights / weights.sum()))]
                if generator.random() < 0.2:
                    hint = self.tokenizer.encode(generator.choice(hints)).ids
                continue
            if hint[0] == END:
                break
            ids.append(hint.pop(0))
            guide.advance(ids[-1])
        assert not guide.finish or guide.finish.type == "stop", guide.finish
        return self.decode(ids)


@pytest.fixture(params=[False, True], ids=["spelled", "tokens"])
def model(request, tmp_path, name):
    return Model(tmp_path, name, request.param)


@pytest.mark.parametrize("name", NAMES)
def test_a_required_call_is_valid(model, name):
    generator = np.random.default_rng(0)
    ends = [getattr(model.formats.calls.arguments, "end", "").replace(KEY, key) for key in ("city", "note")]
    hints = [*filter(None, ends), model.formats.reasoning.closer, *re.findall(MARKERS, model.markup)]
    for _ in range(10):
        text = model.babble(model.guide(ToolChoice("required", is_single=True)), generator, hints)
        reply = Reply(model.formats, TOOLS, True, "", is_constrained=True)
        reply.feed(text, is_last=True, has_ended=True)
        [call] = (part for part in reply.parts if part.kind != "reasoning")
        assert call.is_whole, text
        jsonschema.validate(json.loads(call.text), SCHEMAS[call.name])


@pytest.mark.parametrize("name", NAMES)
def test_strict_tools_leave_reasoning_and_text_free(model, name):
    thinking, say, call = model.thinking, model.say, model.call
    for own in (
        '[<|"|>a<|"|>,<|"|>b<|"|>]',
        "<|ns|><item>a<|ns|></item><|ns|><item>b<|ns|></item>",
        "['a', 'b']",
    ):
        call = call.replace(own, '["a", "b"]').replace("True", "true")  # Under a grammar, these are JSON.
    for text in (call, thinking % "Hm." + call, f"{say}No need.", thinking % "Hm." + f"{say}No need."):
        assert model.allows(model.guide(ToolChoice()), text), text
    assert not model.allows(model.guide(ToolChoice()), call.replace("3", "3.5"))
    assert not model.allows(model.guide(ToolChoice("required")), f"{say}No need.")
    assert not model.allows(model.guide(ToolChoice("required", ["nested"])), call)


@pytest.mark.parametrize("name", NAMES)
def test_a_schema_holds_only_after_the_reasoning(model, name):
    say = model.thinking % "Hm." + model.say
    assert model.allows(model.guide(ToolChoice("none"), CODED), say + '{"code": "AB"}')
    assert not model.allows(model.guide(ToolChoice("none"), CODED), say + '{"code": "AD"}')
