"""Text to token ids and back: the model's own tokenizer, or one that the settings name."""

from __future__ import annotations

import os
import pkgutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import tokenizers

from kvtier.actors.model.config import read_json
from kvtier.actors.tokenizer.text.piece_cache import PieceCache, splits_between_words
from kvtier.actors.wire.link import StartError


class Tokenizer(Protocol):
    """What the factory of the `tokenizer` setting returns. Several threads call it at once."""

    @property
    def chat_templates(self) -> Mapping[str, str]:
        """Jinja sources under the names `default` and, if tools need their own, `tool_use`."""

    @property
    def special_tokens(self) -> Mapping[str, str]:
        """Variables of the templates, such as `bos_token`."""

    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        """Bytes that are not a whole character become U+FFFD."""


class ModelTokenizer:
    """The tokenizer files in a Hugging Face model's folder."""

    def __init__(self, folder: Path) -> None:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores belong to the forward pass
        self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        can_split = splits_between_words(read_json(folder / "tokenizer.json"))
        self.pieces = PieceCache(self.encode) if can_split else None
        config: dict[str, Any] = {}
        for path in (folder / "special_tokens_map.json", folder / "tokenizer_config.json"):
            if path.exists():
                config |= {name: value for name, value in read_json(path).items() if value is not None}
        self.special_tokens = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in config.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        templates = config.get("chat_template", [])
        if (folder / "chat_template.jinja").exists():
            templates = (folder / "chat_template.jinja").read_text("utf-8")
        if isinstance(templates, str):
            templates = [{"name": "default", "template": templates}]
        self.chat_templates = {entry["name"]: entry["template"] for entry in templates}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, this releases the GIL and computes no offsets.
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        text: str = self._tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)
        return text


def load_tokenizer(factory_name: str | None, folder: Path) -> Tokenizer:
    if not factory_name and not (folder / "tokenizer.json").is_file():
        raise StartError(f"{folder} has no tokenizer.json; pass --skip-tokenizer-init to serve token ids")
    try:
        factory = pkgutil.resolve_name(factory_name) if factory_name else ModelTokenizer
        tokenizer: Tokenizer = factory(folder)
    except Exception as error:  # `tokenizers` raises the base class, and a factory may raise anything
        reason = " ".join(str(error).split())
        raise StartError(f"cannot load the tokenizer {factory_name or f'in {folder}'}: {reason}") from error
    return tokenizer
