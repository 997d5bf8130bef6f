"""Fuzzes the readers of replies with atheris, which is not a dependency of the project.

    pip install --target /tmp/atheris atheris
    PYTHONPATH=/tmp/atheris:tests .venv/bin/python tests/fuzz/replies.py -max_total_time=120

An input chooses a format and edits a reply in it. The result must not depend on how the text is cut, and a
whole call must have valid JSON. Other inputs are values, which must be read back as they were written.
"""

import json
import sys

import atheris

with atheris.instrument_imports(include=["kvtier.actors.tokenizer.chat"]):
    from kvtier.actors.tokenizer.chat.call_format import pieces_of
    from support.call_formats import NAMES, sample
    from support.reading import parsed, read

WORDS = [
    *"{}[]()\"',:=\\<>/; \n",
    "\\u",
    "d83d",
    "\\ude00",
    "1e999",
    "-",
    "None",
    "//",
    "<![CDATA[",
    "]]>",
    "東",
]


def words_of(formats):
    return [*WORDS, *pieces_of(formats.markers(True).translate(dict.fromkeys(range(0xE000, 0xE004), "city")))]


def edited(given, formats, text):
    pieces, words = pieces_of(text), words_of(formats)
    for _ in range(given.ConsumeIntInRange(0, 6)):
        at = given.ConsumeIntInRange(0, len(pieces))
        new = [given.PickValueInList(words) for _ in range(given.ConsumeIntInRange(0, 3))]
        pieces[at : at + given.PickValueInList([0, 1, 1, 2, 6, 20, 999])] = new
    return "".join(pieces)


def json_value(given, depth=0):
    kind = given.ConsumeIntInRange(0, 1 if depth > 2 else 3)
    texts = (
        given.PickValueInList([*WORDS, "a", "</tool_call>"]) for _ in range(given.ConsumeIntInRange(0, 8))
    )
    if kind < 2:
        return "".join(texts) if kind else given.PickValueInList([None, True, -1, 2.5e-9, 10**30])
    inner = {text: json_value(given, depth + 1) for text in list(texts)[:3]}
    return inner if kind == 2 else list(inner.values())


def one(data):
    given = atheris.FuzzedDataProvider(data)
    formats, thinking, _, call = sample(given.PickValueInList(NAMES))
    has_ended, is_single, is_constrained = (given.ConsumeBool() for _ in range(3))
    if given.ConsumeIntInRange(0, 2) == 0:
        value = json_value(given)
        if formats.calls.arguments:  # A raw string cannot hold the markup that ends it.
            value = value if isinstance(value, str) else json.dumps(value)
            value = value.replace("</tool_call>", "").replace("<![CDATA[", "")
        arguments = {"city": value}
        text = formats.calls.write([("weather", arguments)])
        assert json.dumps(parsed(read(formats, text, has_ended=True))) == json.dumps(
            [["weather", arguments]]
        ), text
        return
    text = given.PickValueInList(
        [call, call * 2, thinking.partition("%s")[0] + call, f"{thinking}So\n{call}"]
    )
    text, stops = edited(given, formats, text), given.PickValueInList([(), ("o\n", "<")])
    more = {"is_constrained": is_constrained, "stops": stops}
    read(formats, text, is_single=is_single, has_ended=has_ended, random_cuts=0, **more)


if __name__ == "__main__":
    atheris.Setup(sys.argv, one)
    atheris.Fuzz()
