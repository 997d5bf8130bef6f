"""The model's tokenizer, and what is built on it: the chat template, the reply formats and the speller."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property

from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.model.facts import ModelFacts
from kvtier.actors.settings.server import Settings
from kvtier.actors.tokenizer.chat.derivation import formats_of
from kvtier.actors.tokenizer.chat.fitting import Fitter
from kvtier.actors.tokenizer.chat.formats import Formats
from kvtier.actors.tokenizer.chat.request import message
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.tokenizer.text.chat_template import ChatTemplate, read_template
from kvtier.actors.tokenizer.text.control_tokens import ControlTokens, control_tokens_among, deleted_by
from kvtier.actors.tokenizer.text.piece_cache import PieceCache
from kvtier.actors.tokenizer.text.spelling import Speller, vocabulary_of
from kvtier.actors.tokenizer.text.vocabulary import ModelTokenizer, Tokenizer, load_tokenizer
from kvtier.actors.wire.link import Link, StartError

_BRACKETED = re.compile(r"<[^<>\s]+>|\[[^][\s]+]")


class TextTools:
    """A server that runs with `--skip-tokenizer-init` has none."""

    def __init__(self, link: Link, model: ModelFacts, tenants: TenantRegistry) -> None:
        settings, self._run_folder, self._vocab_size = link.settings, link.run_folder, model.vocab_size
        tokenizer = load_tokenizer(settings.tokenizer, link.model_folder, settings.trust_remote_code)
        own = tokenizer if isinstance(tokenizer, ModelTokenizer) else None
        self.tokenizer = tokenizer
        self.chat_template = ChatTemplate(
            {"default": read_template(file)}
            if (file := settings.chat_template)
            else tokenizer.chat_templates,
            tokenizer.special_tokens,
            settings.default_chat_template_kwargs,
        )
        self.formats = _formats(tokenizer, self.chat_template, settings)
        self.pieces = PieceCache(own.encode, tenants) if own and own.splits_between_words else None
        self.end_ids = {*model.eos_token_ids, *(own.end_ids if own else ())}
        """The tokenizer's are added because a fine-tune's config often names only those of its base."""
        self._special_name = cache(self._name_if_special)
        self._vocabulary_written: asyncio.Task[None] | None = None
        guarded = ControlTokens(()) if settings.allow_control_tokens else self._control_tokens(model)
        self.fitter = Fitter(self.chat_template, guarded, self.formats.calls)

    def _control_tokens(self, model: ModelFacts) -> ControlTokens:
        template, tokenizer, of_replies = self.chat_template, self.tokenizer, self.formats.markers(True)
        opening = ""  # of a chat, up to the user's text
        for roles in ["user"], ["system", "user"]:  # A default system prompt may tell of replies' markers.
            with suppress(Refusal):
                text = template.render([message(role, f"{role} text") for role in roles], [], {})
                opening = text.partition("user text")[0]
        written, normalize = "".join([*template.sources.values(), opening, of_replies]), None
        if isinstance(tokenizer, ModelTokenizer):
            images = (name for name, token in tokenizer.added_ids.items() if token == model.image_token_id)
            names = control_tokens_among(tokenizer.added_ids, {*tokenizer.special_names, *images}, written)
            normalize = tokenizer.normalizer_of(names)
        else:  # It lists no vocabulary, so it is asked about what looks like a token.
            names = {name for name in _BRACKETED.findall(written) if len(tokenizer.encode(name, False)) == 1}
            names |= {name for name in tokenizer.special_tokens.values() if name}
        of_turns = opening + tokenizer.special_tokens.get("eos_token", "")
        in_replies = {name for name in names if name in of_replies and name not in of_turns}
        return ControlTokens(names, in_replies, normalize, deleted_by(written))

    @cached_property
    def speller(self) -> Speller:
        return Speller(self.tokenizer)

    @cached_property
    def chat_end_ids(self) -> set[int]:
        """`end_ids`, and the token by which the model hands over to a tool, which not every config lists."""
        calls = self.formats.calls
        token = self.token_of(calls.stop) if calls and calls.stop else None
        return self.end_ids | ({token} if token is not None and token < self._vocab_size else set())

    def token_of(self, marker: str) -> int | None:
        """Return the marker's id, if it is an added or a special token."""
        if isinstance(self.tokenizer, ModelTokenizer):
            return self.tokenizer.added_ids.get(marker)
        ids = self.tokenizer.encode(marker, False)
        return ids[0] if len(ids) == 1 and self._special_name(ids[0]) else None

    def decode_keeping(self, markers: str, ids: Sequence[int]) -> str:
        """Decode without the special tokens, except those that occur in `markers`."""
        return self.tokenizer.decode([token for token in ids if self._special_name(token) in markers], False)

    def _name_if_special(self, token: int) -> str:
        return "" if self.tokenizer.decode([token], True) else self.tokenizer.decode([token], False).strip()

    async def share_vocabulary(self) -> None:
        """Write the vocabulary to the run folder, once. The scheduler needs it to compile grammars."""

        def write() -> None:
            vocabulary_of(self.speller, self._vocab_size, self.chat_end_ids).leave_in(self._run_folder)

        if not (written := self._vocabulary_written) or (written.done() and written.exception()):
            written = self._vocabulary_written = asyncio.create_task(asyncio.to_thread(write))
        await asyncio.shield(written)


def _formats(tokenizer: Tokenizer, template: ChatTemplate, settings: Settings) -> Formats:
    from transformers.utils.chat_parsing import ResponseParser

    own, source = getattr(tokenizer, "response_template", None), "".join(template.sources.values())
    try:
        if own is not None:
            ResponseParser(own, prefix="")
    except ValueError as error:
        raise StartError(f"the model's response_template cannot be used: {error}") from None
    return formats_of(template.render, source, own, settings.tool_call_parser, settings.reasoning_parser)
