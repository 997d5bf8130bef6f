"""Loads the tokenizer: the model's own, or the one that `--tokenizer` names.

transformers is imported on use, since it brings torch unless `reader.py` has imported it first.
"""

from __future__ import annotations

import os
import pkgutil
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, cast

from kvtier.actors.tokenizer.text.piece_cache import splits_between_words, steps
from kvtier.actors.wire.link import StartError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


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
    """The tokenizer that transformers makes of a model's folder."""

    def __init__(self, folder: Path, trust_remote_code: bool = False) -> None:
        from transformers import AutoTokenizer
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores belong to the forward pass
        # Mistral's own library, if it is installed, would give a tokenizer without a Jinja template.
        loaded: Any = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=trust_remote_code, mistral_format=False
        )
        if loaded.vocab_size <= len(loaded.all_special_ids):  # A folder without tokenizer files loads so.
            raise ValueError("it has no vocabulary")
        self.special_tokens: dict[str, str] = loaded.special_tokens_map
        templates = loaded.chat_template or {}
        if (folder / "chat_template.json").exists():  # The processor's template also places images.
            from transformers.processing_utils import ProcessorMixin

            templates = ProcessorMixin.get_processor_dict(folder)[0].get("chat_template") or templates
        self.chat_templates = {"default": templates} if isinstance(templates, str) else templates
        self.end_ids: list[int] = [] if loaded.eos_token_id is None else [loaded.eos_token_id]
        self.added_ids: dict[str, int] = loaded.get_added_vocab()
        special = (token.content for token in loaded.added_tokens_decoder.values() if token.special)
        self.special_names: set[str] = {*special, *loaded.all_special_tokens}
        self.response_template: dict[str, Any] | None = loaded.response_template
        self._loaded = loaded
        # The Rust backend is faster and thread-safe. A model's remote code may add to it, or have none.
        is_stock = type(loaded).__module__.startswith("transformers.")
        self._backend = getattr(loaded, "backend_tokenizer", None) if is_stock else None
        if self._backend:
            self._backend.no_truncation()
            self._backend.no_padding()
        decoders = [step["type"] for step in steps(self._backend and self._backend.decoder)]
        alphabet = bytes_to_unicode() if "ByteLevel" in decoders else {}
        self._bytes = {character: byte for byte, character in alphabet.items()}
        self.splits_between_words = bool(self._backend) and splits_between_words(self._backend)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if self._backend:  # this call releases the GIL and computes no offsets
            ids = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        else:
            ids = self._loaded.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return cast(list[int], ids)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        text: str = (self._backend or self._loaded).decode(list(ids), skip_special_tokens=skip_special_tokens)
        return text

    @property
    def definition(self) -> str:
        """The content of `tokenizer.json`, or "" unless the `tokenizers` library runs this tokenizer."""
        return str(self._backend.to_str()) if self._backend else ""

    def normalizer_of(self, names: Collection[str]) -> Callable[[str], str] | None:
        """Return the normalizer, if any of these added tokens is sought in the text that it returns."""
        normalizer, added = self._backend and self._backend.normalizer, self._loaded.added_tokens_decoder
        is_used = normalizer and any(each.normalized and each.content in names for each in added.values())
        return normalizer.normalize_str if normalizer and is_used else None

    def raw_bytes(self, token: int) -> bytes | None:
        """Return the bytes of a token that is only part of a character, if the vocabulary gives them."""
        name = self._loaded.convert_ids_to_tokens(token)
        if byte := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        return bytes(map(self._bytes.__getitem__, name)) if self._bytes.keys() >= set(name) else None


def load_tokenizer(factory_name: str | None, folder: Path, trust_remote_code: bool = False) -> Tokenizer:
    from transformers.utils.import_utils import is_torch_available

    try:
        if not factory_name:
            return ModelTokenizer(folder, trust_remote_code)
        is_torch_available.cache_clear()  # the fork server hid torch, but a factory may use it
        tokenizer: Tokenizer = pkgutil.resolve_name(factory_name)(folder)
    except Exception as error:  # `tokenizers` raises the base class, and a factory may raise anything
        reason = " ".join(str(error).split())
        if factory_name or (folder / "tokenizer.json").exists():
            which = factory_name or f"in {folder}"
            raise StartError(f"cannot load the tokenizer {which}: {reason}") from error
        raise StartError(
            f"{folder} has no tokenizer.json, and no other tokenizer that loads ({reason:.300}); "
            "pass --skip-tokenizer-init to serve token ids"
        ) from error
    return tokenizer
