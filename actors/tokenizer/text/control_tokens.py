"""Keeps a client's text that spells a control token from becoming that token.

Before a chat is rendered, a mark is put inside each spelling, and inside each part of one that the text next
to it could complete. Afterwards the marks that break no token are removed, and the prompt is tokenized in
pieces that end at the others. So a prompt that spells no control token has the tokens that it always had.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import accumulate, groupby
from typing import Any

from kvtier.actors.tokenizer import limits
from kvtier.actors.tokenizer.refusal import Refusal

_MARK = "9" + "".join(secrets.choice("012345678") for _ in range(19))
"""Digits pass through every filter of a template. A client that guessed them would only lose them."""
_MARKUP = re.compile(r"[^\w\s].*[^\W\d_].*", re.DOTALL)
_DELETION = re.compile(r"""replace\(\s*(['"])([^'"]+)\1\s*,\s*(?:''|"")""")
_FENCED = re.compile(r"<[|\uff5c].*>|</?(?:think|tool_call|tool_response)>")


def control_tokens_among(added: Iterable[str], special: Collection[str], written: str) -> set[str]:
    """Choose a vocabulary's control tokens. `written` is what its templates and formats write.

    Many are not marked as special. But other added tokens, such as indents and HTML's tags, are just text.
    """
    markup = (
        name for name in added if _MARKUP.fullmatch(name) and (name in written or _FENCED.fullmatch(name))
    )
    return {name for name in (*special, *markup) if name.strip()}


def deleted_by(source: str) -> set[str]:
    """Return the words that a template takes out of texts, as Nemotron's does with `/think`."""
    return {word for _, word in _DELETION.findall(source)}


def broken(name: str) -> str:
    """Return a marker with a mark inside, so that no template finds it, and it stays text."""
    return name[0] + _MARK + name[1:]


def unmarked(text: str) -> str:
    return text.replace(_MARK, "")


def encode_marked(encode: Callable[[str, bool], list[int]], text: str, add_special_tokens: bool) -> list[int]:
    """Tokenize a text so that no token reaches across a mark."""
    first, *later = text.split(_MARK)
    ids = encode(first, add_special_tokens)
    # SentencePiece puts a space before a text. So each piece follows a line break, which is then dropped.
    lead = encode("\n", False) if later else []
    for piece in later:
        led = encode(f"\n{piece}", False)
        ids += led[len(lead) :] if led[: len(lead)] == lead else encode(piece, False)
    return ids


def _one_of(words: Iterable[str], or_end: bool) -> str:
    """Return a regex for any of the words, or with `or_end` also for the start of one at a text's end.

    It is a trie, since vocabularies have thousands of such words.
    """
    if "" in (words := sorted(words)):
        return ""
    branches = [
        re.escape(first) + _one_of((word[1:] for word in same), or_end)
        for first, same in groupby(words, lambda word: word[0])
    ]
    return "(?:" + ("|".join(branches + [r"\s*\Z"] * or_end) or "(?!)") + ")"


def _openers(names: Collection[str]) -> re.Pattern[str]:
    """Match the first character of each spelling, and of each that the text's end cuts short."""
    branches = [
        f"{re.escape(first)}(?={_one_of((name[1:] for name in same), not first.isalnum())})"
        for first, same in groupby(sorted(names), lambda name: name[0])
    ]
    return re.compile("|".join(branches) or "(?!)")


class ControlTokens:
    """A model's control tokens. With none, as under `--allow-control-tokens`, it changes nothing."""

    def __init__(
        self,
        names: Collection[str],
        of_replies: Collection[str] = (),
        normalize: Callable[[str], str] | None = None,
        deleted: Collection[str] = (),
    ) -> None:
        """`of_replies` mark reasoning and calls. The assistant's and the system's text may have those.

        With `normalize`, the tokenizer also finds a token in what only becomes its spelling by that function.
        The template takes the words `deleted` out of a text, which may join the halves of a spelling.
        """
        self._normalize = normalize
        if normalize:
            names, of_replies = (
                {*each, *(normalize(name).lstrip("\u2581") or name for name in each)}
                for each in (names, of_replies)
            )
        self._deleted, self._firsts = deleted, re.compile(_one_of({name[0] for name in names}, False))
        self._letters = dict.fromkeys((ord(name) for name in names if len(name) == 1), "\ufffd")
        """A token of one character cannot be broken, so it is replaced."""
        self._any, self._foreign = _openers(names), _openers({*names} - {*of_replies})
        self._longest = max(map(len, names), default=0)
        self._whole = re.compile(f"(?=({_one_of(names, False)}))")
        # A template may write a key between brackets. A plain word is spared, as templates look those up.
        self._insides = {name[1:-1] for name in names if name[1:-1] and not name[1:-1].isidentifier()}

    def marked(
        self, history: list[dict[str, Any]], tools: list[dict[str, Any]], options: Mapping[str, Any]
    ) -> tuple[Any, Any, Any]:
        """Return copies of a template's inputs, with marks in their keys and strings."""
        if not self._longest:
            return history, tools, options
        left, keys = limits.SPELLED_TOKENS, dict[str, str]()

        def mark(value: Any, openers: re.Pattern[str] = self._any) -> Any:
            nonlocal left
            if isinstance(value, dict):
                return {keys.get(name) or mark_key(name): mark(each, openers) for name, each in value.items()}
            if isinstance(value, list):
                return [mark(each, openers) for each in value]
            if not isinstance(value, str):
                return value
            if self._normalize and len(openers.findall(normal := self._normalize(value))) > len(
                openers.findall(value)
            ):
                value = normal
            if self._deleted and openers is self._any and any(word in value for word in self._deleted):
                openers = self._firsts
            if not openers.search(value):
                return value
            value, count = openers.subn(rf"\g<0>{_MARK}", value.translate(self._letters), left + 1)
            if (left := left - count) < 0:
                raise Refusal(
                    f"the chat spells more than {limits.SPELLED_TOKENS} of the model's control tokens"
                )
            return value

        def mark_key(name: str) -> str:
            keys[name] = _MARK * (name in self._insides or name.partition(">")[0] in self._insides) + mark(
                name
            )
            return keys[name]

        def mark_message(each: dict[str, Any]) -> Any:
            if each["role"] not in ("assistant", "system"):
                return mark(each)
            return mark(each, self._foreign) | (
                {"tool_calls": mark(each["tool_calls"])} if "tool_calls" in each else {}
            )

        return [*map(mark_message, history)], mark(tools), mark(options)

    def settled(self, text: str) -> str:
        """Remove from a prompt each mark that is not inside the spelling of a control token."""
        if len(pieces := text.split(_MARK)) == 1:
            return text
        plain, kept = "".join(pieces), [pieces[0]]
        for at, piece in zip(accumulate(map(len, pieces)), pieces[1:], strict=False):
            near = self._whole.finditer(plain, max(0, at - self._longest), at + self._longest)
            kept += _MARK * any(each.start() < at < each.end(1) for each in near), piece
        return "".join(kept)
