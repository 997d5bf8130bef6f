"""How many of the chat templates in llama.cpp's source have their tool calls read, and read rightly.

Each template writes calls that the server's own trials do not use. They are read a few characters at a time.
"""

from __future__ import annotations

import json
import sys
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

import llama_cpp
from report import Row, show

from kvtier.actors.tokenizer.chat.call_format import NAME
from kvtier.actors.tokenizer.chat.derivation import formats_of
from kvtier.actors.tokenizer.chat.formats import Formats
from kvtier.actors.tokenizer.chat.reply import Reply
from kvtier.actors.tokenizer.chat.request import function_tool, message, past_call
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.tokenizer.text.chat_template import ChatTemplate

_TYPES = {"path": "string", "code": "string", "zip": "string", "ratio": "number", "dry": "boolean"}
_ROWS = {"type": "array", "description": "Rows.", "items": {"type": "array", "items": {"type": "integer"}}}
_PROPERTIES = {name: {"type": kind, "description": "A value."} for name, kind in _TYPES.items()} | {
    "rows": _ROWS
}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": ["path"]}
TOOLS = [function_tool(name, "A tool.", _SCHEMA, None) for name in ("write_file", "mcp__git-hub__list")]
CALLS = [
    ("write_file", {"path": "a b/é.py", "code": "if a < b:\n\tx = {1: [2]}  # </p>", "rows": [[1, 2], [3]]}),
    ("mcp__git-hub__list", {"path": "true", "zip": "01500", "ratio": 0.25, "dry": False}),
]
_QUESTION = "Do it now."


def _said(template: ChatTemplate, count: int) -> str:
    """All that follows the question, if the reply is the first `count` calls."""
    calls = [past_call(f"call0000{at}", *call) for at, call in enumerate(CALLS[:count])]
    chat = [message("user", _QUESTION), message("assistant", "", reasoning_content="", tool_calls=calls)]
    for tools in TOOLS, []:
        with suppress(Refusal):
            return template.render(chat, tools, {"add_generation_prompt": False}).rpartition(_QUESTION)[2]
    return ""


def _is_read(template: ChatTemplate, formats: Formats) -> bool | None:
    """Whether the template's calls are read back, or None if it writes none."""
    for count in 2, 1:
        if CALLS[count - 1][0] in (said := _said(template, count)):
            assert formats.calls
            lead = (formats.calls.start or formats.calls.head).split()[0].partition(NAME)[0]
            said = said[said.rindex(lead, 0, said.index(CALLS[0][0])) :]
            reply = Reply(formats, TOOLS, False, "")
            for start in range(0, len(said), 3):
                reply.feed(said[start : start + 3])
            reply.feed("", is_last=True, has_ended=True)
            read = [(part.name, json.loads(part.text)) for part in reply.parts if part.is_whole]
            return json.dumps(read, sort_keys=True) == json.dumps(CALLS[:count], sort_keys=True)
    return None


def run() -> list[Row]:
    sources = {file.stem: file.read_text() for file in sorted(llama_cpp.TEMPLATES.glob("*.jinja"))}
    if not (sources := {name: source for name, source in sources.items() if "tools" in source}):
        return [Row("tool templates that are not recognised", None, "run benchmarks/llama_cpp.py first")]
    unknown, read = [], {}
    for name, source in sources.items():
        template = ChatTemplate({"default": source}, {"bos_token": "", "eos_token": "</s>"})
        formats = formats_of(template.render, source, None, "auto", "auto")
        if formats.calls and not _refuses_tools(template):
            read[name] = _is_read(template, formats)
        else:
            unknown.append(name)
    misread, unchecked = ([name for name in read if read[name] is result] for result in (False, None))
    return [
        Row(
            f"of {len(sources)} tool templates, those not recognised",
            len(unknown),
            ", ".join(unknown),
            at_most=17,
        ),
        Row("those whose calls are misread", len(misread), ", ".join(misread), at_most=0),
        Row("those known only by hints, as they write no calls", len(unchecked), ", ".join(unchecked)),
    ]


def _refuses_tools(template: ChatTemplate) -> bool:
    try:
        template.render([message("user", _QUESTION)], TOOLS, {})
    except Refusal:
        return True
    return False


if __name__ == "__main__":
    show(run())
