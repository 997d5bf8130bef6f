"""What names an engine's KV when its user gives no `model_id`: the weights' content, and what else shapes KV.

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
_LABELS = {"_name_or_path", "transformers_version", "dtype", "torch_dtype"}
# The fields that the server heeds or refuses, and then those that no engine's KV depends on.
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
_SETTLED_NS = 2 * 10**9  # a file may be written again within a tick of its file system's clock


class Identity(NamedTuple):
    model_id: str
    unshared: str
    """Why `kvtier serve` has other pages. Empty if it has these, which then need `KVSpec.mha`."""


def identify(
    engine: str,
    files: Iterable[Path],
    config: Any,
    dtype: torch.dtype,
    kv_dtype: torch.dtype,
    facts: Mapping[str, object],
    *,
    loaded_after_s: float | None = None,
) -> Identity:
    """`config` is transformers', as the engine runs it, and `files` are the weights that it loaded.

    `facts` are all else that makes this engine's KV unlike the plain model's, such as quantization or a
    layout of its own. Those that are None are left out. `loaded_after_s` is for `digests`.
    """
    files = sorted(files)
    content = digests(files, loaded_after_s=loaded_after_s)
    try:
        defaults = type(config)().to_dict()
    except Exception:  # a class that needs arguments may raise anything
        defaults = {}
    fields = _differences(config.to_dict(), defaults)
    facts = {name: fact for name, fact in facts.items() if fact is not None}
    if not (unshared := ", ".join(facts) or _objection(files, config.model_type, fields)):
        try:
            served = ModelConfig.of(config.to_dict())
        except ModelError as error:
            unshared = str(error)
        else:
            placement = Placement(torch.device("cpu"), dtype, dtype_name(kv_dtype))
            return Identity(fingerprint(content, served, placement), "")
    own = json.dumps(
        [content, config.model_type, fields, dtype, kv_dtype, facts], sort_keys=True, default=str
    )
    return Identity(f"{engine}/{digest(own.encode()).hex()}", unshared)


def digests(files: Iterable[Path], *, loaded_after_s: float | None = None) -> list[str]:
    """Of each file's content. Raises ValueError unless that is known.

    With `loaded_after_s`, a Unix time before the engine read them, none may have been replaced since.
    """
    files = list(files)
    try:
        with ThreadPoolExecutor(4) as hashers:
            content = list(hashers.map(_remembered_digest, files))
        for file in files:
            if loaded_after_s is not None and replaced_s(file.absolute()) > loaded_after_s:
                raise ValueError(f"{file} has changed since the engine began to load it")
    except OSError as error:
        raise ValueError(f"cannot read the weights: {error}") from None
    return content


def _differences(fields: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """A new release of transformers adds fields, which then have their defaults."""
    return {
        str(name): _differences(value, defaults.get(name) or {}) if isinstance(value, dict) else value
        for name, value in fields.items()
        if name not in _LABELS and value != defaults.get(name)
    }


def _objection(files: list[Path], model_type: str, fields: dict[str, Any]) -> str:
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
    """All ranks and later starts read a file once between them, until it changes."""
    version = file_version(file)

    def read() -> str:
        content = file_digest(file)
        if file_version(file) != version:
            raise ValueError(f"{file} changed while it was read")
        return content

    if time.time_ns() - version[-1] > _SETTLED_NS:
        with suppress(OSError, RuntimeError):  # there may be no home folder to write to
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


def file_version(file: Path) -> tuple[int, int, int, int]:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def replaced_s(file: Path) -> float:
    """When it was last written, its folder was moved into place, or a link on the way to it was made."""
    links = [status for status in map(Path.lstat, (file, *file.parents)) if stat.S_ISLNK(status.st_mode)]
    folder = file.parent.stat()
    moved = [folder] if folder.st_ctime_ns != folder.st_mtime_ns else []  # a new entry sets both
    return max(status.st_ctime for status in (file.stat(), *links, *moved))
