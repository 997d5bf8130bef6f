"""Names an engine's KV by the content of its weights and what else shapes KV, if no `model_id` is given.

Where that KV is known to be what `kvtier serve` computes, the name is the server's, and they share pages.
"""

from __future__ import annotations

import fcntl
import json
import stat
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kvtier.actors.model.config import ModelConfig, ModelError, Rope
from kvtier.actors.model.files import file_digest
from kvtier.actors.model.llama.weights import fingerprint
from kvtier.actors.model.placement import Placement
from kvtier.backends.slots.folder import default_path
from kvtier.runtime.keys import digest
from kvtier.runtime.spec import dtype_name

FAMILY = ("llama", "mistral", "qwen2", "qwen3")
"""The model types for which the engines are known to compute the server's KV."""
_LABELS = {"_name_or_path", "transformers_version", "dtype", "torch_dtype"}
# The fields that the server heeds or refuses, and then those that no engine's KV depends on. The server
# accepts more, which transformers ignores but an engine may act on.
_KNOWN = {
    *("architectures", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "head_dim"),
    *("num_attention_heads", "num_key_value_heads", "hidden_act", "rms_norm_eps", "attention_bias"),
    *("mlp_bias", "max_position_embeddings", "original_max_position_embeddings", "partial_rotary_factor"),
    *("rope_parameters", "rope_theta", "sliding_window", "use_sliding_window", "max_window_layers"),
    *("layer_types", "bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings", "use_cache"),
    *("initializer_range", "attention_dropout", "pretraining_tp", "is_llama_config", "unsloth_fixed"),
    *("unsloth_version", "transformers.js_config"),
}
_KNOWN_WHEN_FALSE = ("rope_interleaved", "use_mrope")
_KNOWN_ROPE = {*Rope.model_fields, "type", "partial_rotary_factor"}
_SETTLED_NS = 2 * 10**9  # A file may be written again within a tick of its file system's clock.


class Identity(NamedTuple):
    """What an engine's pages are stored under."""

    model_id: str
    unshared: str
    """Why `kvtier serve` has other pages. It is empty if the server has these, which need `KVSpec.mha`."""


def identify(
    engine: str, files: Iterable[Path], config: Any, dtype: Any, kv_dtype: Any, facts: Mapping[str, object]
) -> Identity:
    """Name the KV of the weights in `files`, under transformers' `config` as the engine runs it.

    `facts` are all else that makes this engine's KV unlike the plain model's, such as quantization or a
    layout of its own. Those that are None are left out.
    """
    content, defaults = digests(files := sorted(files)), {}
    with suppress(Exception):  # A class that needs arguments may raise anything.
        defaults = type(config)().to_dict()
    fields = _differences(config.to_dict(), defaults)
    facts = {name: fact for name, fact in facts.items() if fact is not None}
    if not (unshared := ", ".join(facts) or _objection(files, config.model_type, fields)):
        try:
            placement = Placement(torch.device("cpu"), dtype, dtype_name(kv_dtype))
            return Identity(fingerprint(content, ModelConfig.of(config.to_dict()), placement), "")
        except ModelError as error:
            unshared = str(error)
    return Identity(own_id(engine, [content, config.model_type, fields, dtype, kv_dtype, facts]), unshared)


def own_id(engine: str, facts: list[Any]) -> str:
    """Return the id of pages that only this engine reads."""
    return f"{engine}/{digest(json.dumps(facts, sort_keys=True, default=str).encode()).hex()}"


def digests(files: Iterable[Path]) -> list[str]:
    """Return a digest of each file's content, or raise ValueError."""
    try:
        with ThreadPoolExecutor(4, "kvtier-hash") as hashers:
            return list(hashers.map(_remembered_digest, files))
    except OSError as error:
        raise ValueError(f"cannot read the weights: {error}") from None


def require_unchanged(files: Iterable[Path], since_s: float) -> None:
    """Raise ValueError if a file may have changed since a Unix time before the engine read it.

    That is so if it was written, if its folder was moved into place, or if a link on the way to it was made.
    """
    for file in map(Path.absolute, files):
        links = [status for status in map(Path.lstat, (file, *file.parents)) if stat.S_ISLNK(status.st_mode)]
        folder = file.parent.stat()
        moved = [folder] if folder.st_ctime_ns != folder.st_mtime_ns else []  # A new entry sets both.
        if max(status.st_ctime for status in (file.stat(), *links, *moved)) > since_s:
            raise ValueError(f"{file} has changed since the engine began to load it")


def file_version(file: Path) -> tuple[int, int, int, int]:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _differences(fields: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Keep the fields that differ from their defaults, so that a new field of transformers changes no id."""
    return {
        str(name): _differences(value, defaults.get(name) or {}) if isinstance(value, dict) else value
        for name, value in fields.items()
        if name not in _LABELS and value != defaults.get(name)
    }


def _objection(files: list[Path], model_type: str, fields: dict[str, Any]) -> str:
    """Say why an engine may compute other KV than the server does, or return an empty string."""
    if model_type not in FAMILY:
        return f"model_type {model_type}"
    if not all(file.match("model*.safetensors") for file in files):
        return "the weights' format"
    unknown = fields.keys() - _KNOWN - {name for name in _KNOWN_WHEN_FALSE if not fields.get(name)}
    unknown |= (fields.get("rope_parameters") or {}).keys() - _KNOWN_ROPE
    if set(fields.get("layer_types") or ()) - {"full_attention"}:
        unknown.add("layer_types")
    return f"{', '.join(sorted(unknown))} in the config" if unknown else ""


def _remembered_digest(file: Path) -> str:
    """Return a file's digest. All ranks and later starts share one read of the file, until it changes."""
    version = file_version(file)

    def read() -> str:
        content = file_digest(file)
        if file_version(file) != version:
            raise ValueError(f"{file} changed while it was read")
        return content

    if time.time_ns() - version[-1] > _SETTLED_NS:
        with suppress(OSError, RuntimeError):  # There may be no home folder to write to.
            folder = default_path().with_name("kvtier-digests")
            folder.mkdir(0o700, parents=True, exist_ok=True)
            with open(folder / digest(bytes(file.resolve())).hex(), "a+", errors="replace") as note:
                fcntl.flock(note, fcntl.LOCK_EX)
                note.seek(0)
                noted, _, content = note.read().partition("\n")
                if noted != str(version) or not content.endswith("\n"):
                    content = f"{read()}\n"
                    note.truncate(0)
                    note.write(f"{version}\n{content}")
                return content.strip()
    return read()
