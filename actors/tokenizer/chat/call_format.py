"""Describes how a model writes tool calls, as markup with slots. One reader and one grammar follow it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from kvtier.actors.tokenizer.chat.schemas import type_of

NAME, ID, INDEX, KEY = "\ue000", "\ue001", "\ue002", "\ue003"
"""The slots in markup: for a tool's name, a call's id, a call's number, and an argument's name."""
SLOTS = NAME + ID + INDEX + KEY
CDATA = "<![CDATA[", "]]>"

_PIECE = re.compile(rf"<[^<>\s{SLOTS}]+>|\[/?[A-Z_]+\]|\w+|\s+|.")
_OPENER = re.compile(rf"[^\s{SLOTS}]*?>|\[[A-Z_]+\]|[{{\[]|[^\s{SLOTS}]*")


@dataclass(frozen=True)
class Tags:
    """Arguments that are written one by one, with strings as raw text."""

    key: str
    """What stands before a value, such as `<parameter=KEY>`."""
    end: str
    """What stands after a value. If it has the KEY too, objects and arrays are nested tags."""
    typed_keys: Mapping[str, str] = field(default_factory=dict)
    """What stands in place of `key` for each JSON type but strings, if the format tells the types."""
    has_cdata: bool = False

    def key_for(self, json_type: str) -> str:
        return self.typed_keys.get(json_type, self.key)


@dataclass(frozen=True)
class BareKeys:
    """Arguments that are written like JSON, but without quotes around their keys, as in a Python call."""

    brackets: str
    assign: str
    comma: str
    quote: str
    is_sorted: bool = False

    @property
    def has_raw_strings(self) -> bool:
        """Whether the quote is a marker, within which nothing is escaped."""
        return len(self.quote) > 1


@dataclass(frozen=True)
class CallFormat:
    """A reply's calls are `start`, then `head`, arguments and `tail` for each call, and last `end`."""

    head: str
    tail: str = ""
    arguments: Tags | BareKeys | None = None
    """None stands for a JSON object."""
    start: str = ""
    separator: str | None = ""
    """What stands between two calls, or None if a reply has only one."""
    end: str = ""
    stop: str = ""
    """The token with which the model ends its turn to wait for the tool, if it has a special one."""
    other_head: str = ""
    """A head that the models write too, though their template does not."""
    ids: Literal["long", "short", "named"] = "long"
    """The ids that the template takes: any, nine letters and digits, or `functions.NAME:INDEX`."""

    @cached_property
    def opener(self) -> str:
        """The marker by which calls are found in a reply."""
        return opener_of(self.start + self.head)

    @property
    def is_bare(self) -> bool:
        """Whether the opener is a mere bracket, with which an answer may begin as well."""
        return self.opener in ("{", "[")

    @property
    def mixes_with_text(self) -> bool:
        return "<" in self.opener or self.opener.endswith("]")

    @property
    def is_in_object(self) -> bool:
        """Whether a call's arguments are a member of a JSON object that the head has opened."""
        return "{" in self.head

    @cached_property
    def short_heads(self) -> list[str]:
        """The head from each of its tags on, since models sometimes leave out the outer ones."""
        before_name = self.head.partition(NAME)[0]
        return [self.head[tag.start() :] for tag in re.finditer(r"(?<![^\s>])<", before_name)]

    @cached_property
    def markup(self) -> str:
        """All of the format's markup, joined together."""
        texts = [self.start, self.head, self.other_head, self.tail, self.separator or "", self.end]
        if isinstance(self.arguments, Tags):
            texts += self.arguments.key, self.arguments.end, *self.arguments.typed_keys.values()
        elif self.arguments:
            texts.append(self.arguments.quote)
        return " ".join(texts)

    def write(self, calls: Iterable[tuple[str, Mapping[str, Any]]]) -> str:
        """Return the text of these calls, each of which is a tool's name and its arguments."""
        written = []
        for index, (name, arguments) in enumerate(calls):
            slots = {ord(NAME): name, ord(ID): f"call{index:05}", ord(INDEX): str(index)}
            written.append(self.head.translate(slots) + self._write(arguments) + self.tail.translate(slots))
        return self.start + ("\n" if self.separator is None else self.separator).join(written) + self.end

    def _write(self, arguments: Mapping[str, Any]) -> str:
        style, members = self.arguments, []
        if style is None:
            return dumps(arguments)
        for key, value in arguments.items():
            is_string = isinstance(value, str)
            if isinstance(style, Tags):
                before, after = style.key_for(type_of(value)).replace(KEY, key), style.end.replace(KEY, key)
                members.append(before + (value if is_string else dumps(value)) + after)
            else:
                text = (
                    style.quote + value + style.quote if is_string and style.has_raw_strings else dumps(value)
                )
                members.append(key + style.assign + text)
        return "".join(members) if isinstance(style, Tags) else style.comma.join(members).join(style.brackets)


def dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def opener_of(markup: str) -> str:
    """Return the markup's first tag, or else its first bracket or word."""
    found = _OPENER.match(markup.lstrip())
    return found[0] if found else ""


def pieces_of(markup: str) -> list[str]:
    """Split markup into what is never cut: markers, words, runs of whitespace, slots and single signs."""
    return _PIECE.findall(markup)


def tags_of(markup: str) -> list[str]:
    """Split markup at whitespace, and where one tag follows another."""
    return [each for each in re.split(r"\s+|(?<=>)(?=<)", markup) if each]
