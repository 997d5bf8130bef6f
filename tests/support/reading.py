"""Reads a reply in pieces of many sizes, and checks what must hold for every text."""

import json
import random

from pydantic_core import from_json

from kvtier.actors.tokenizer.chat.reply import Reply
from support.call_formats import TOOLS


def read(formats, text, tools=TOOLS, prompt="", is_single=False, has_ended=False, random_cuts=2, **more):
    """Its parts, which must be the same for any cuts, and add up from the deltas.

    A part is named by its kind or its tool. An unfinished call's name ends in `...`.
    """
    generator, results = random.Random(0), []
    for sizes in ([1], [len(text) or 1], *[[1, 2, 3, 7, 20]] * random_cuts):
        reply = Reply(formats, tools, is_single, formats.parser_prefix(prompt, None), **more)
        rest, told = text, {}
        while True:
            size = generator.choice(sizes)
            piece, rest = rest[:size], rest[size:]
            reply.feed(piece, is_last=not piece, has_ended=has_ended and not piece)
            for growth in reply.deltas():
                told[growth.at] = told.get(growth.at, "") + growth.text
            if not piece:
                break
        assert list(told.values()) == [part.text for part in reply.parts]
        results.append([(_name(part), part.text) for part in reply.parts])
    assert all(each == results[0] for each in results), (text, results)
    for part in reply.parts:
        part.text.encode()
        if part.is_whole:
            assert isinstance(from_json(part.text, allow_inf_nan=False), dict), text
    return results[0]


def parsed(parts):
    return [(name, text if name in ("text", "reasoning") else json.loads(text)) for name, text in parts]


def _name(part):
    return part.name + "..." * (not part.is_whole) if part.kind == "call" else part.kind
