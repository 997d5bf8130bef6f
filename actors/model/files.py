"""Finds a model's files: in a folder, in the Hugging Face cache, or on the hub."""

from __future__ import annotations

import io
import json
import math
import os
import re
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from kvtier.actors.model.config import ModelError
from kvtier.actors.model.facts import ModelFacts

_SMALL_FILES = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "*processor_config.json",
    "modules.json",
    "1_Pooling/config.json",
]
_OTHER_VOCABULARIES = ["tokenizer.model*", "vocab.json", "merges.txt", "tekken.json", "*.tiktoken"]
# In transformers' order of preference.
_CHECKPOINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_HUB_NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)
_REPORT_EVERY_S = 2.0


def fetch(
    model_path: str,
    *,
    weights: bool,
    progress: Callable[[str], None],
    revision: str | None = None,
    code: bool = False,
) -> Path:
    """The folder that holds a model's config, its tokenizer and, if asked for, its weights and its code."""
    folder = Path(os.path.expanduser(model_path))  # os.path, unlike Path, takes any text without raising
    if not (model_path and os.path.isdir(folder)):
        if not _is_hub_name(model_path):
            raise ModelError(f"the model {model_path!r} is not a folder")
        download = partial(_download, model_path, revision, progress)
        folder = download(*_SMALL_FILES, *(["*.py"] if code else []))
        if code or not (folder / "tokenizer.json").exists():
            download(*_OTHER_VOCABULARIES)
        if weights:
            # This refuses a model before its gigabytes are downloaded.
            ModelFacts.read(folder, needs_head=False, trust_remote_code=code)
            for name in _checkpoints(folder):
                if not _weight_names(folder):
                    download(name)
            if missing := [name for name in _weight_names(folder) if not (folder / name).exists()]:
                download(*missing)
    if not (folder / "config.json").is_file():
        raise ModelError(f"the model folder {folder} has no config.json")
    if weights:
        weight_files(folder)
    return folder.absolute()


def fetch_adapter(path: str) -> Path:
    """The folder that holds a PEFT adapter. `path` is one, or a name on the hub."""
    folder = Path(os.path.expanduser(path))
    if not (path and os.path.isdir(folder)):
        if not _is_hub_name(path):
            raise ModelError(f"the adapter {path!r} is not a folder")
        folder = _download(path, None, lambda text: None, "adapter_model.*", first="adapter_config.json")
    return folder.absolute()


def weight_files(folder: Path) -> list[Path]:
    """The files of a model's weights, all of which exist."""
    files = sorted(folder / name for name in _weight_names(folder))
    if not files:
        raise ModelError(f"{folder} has no weights: none of {', '.join(_checkpoints(folder))}")
    for file in files:
        if not file.is_file():
            raise ModelError(f"the weights file {file} is missing")
    return files


def _checkpoints(folder: Path) -> Sequence[str]:
    chosen = _field(folder / "config.json", "transformers_weights")
    return [str(chosen)] if chosen else _CHECKPOINTS


def _weight_names(folder: Path) -> set[str]:
    name = next((name for name in _checkpoints(folder) if (folder / name).is_file()), None)
    if not name or not name.endswith(".index.json"):
        return {name} if name else set()
    weight_map = _field(folder / name, "weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelError(f"{folder / name} has no weight_map")
    return set(map(str, weight_map.values()))


def _field(file: Path, name: str) -> object:
    try:
        return dict(json.loads(file.read_bytes())).get(name)
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(f"cannot read {file}: {error}") from None


def _is_hub_name(name: str) -> bool:
    """Tells a mistyped `models/llama` from the hub's `owner/name`."""
    path = Path(name)
    return bool(_HUB_NAME.fullmatch(name)) and not (path.exists() or ("/" in name and path.parent.is_dir()))


def _download(
    name: str,
    revision: str | None,
    progress: Callable[[str], None],
    *patterns: str,
    first: str = "config.json",
) -> Path:
    """Completes the cached commit rather than take a newer one, whose weights would miss every stored page.

    The hub is not asked once the cache has the commit's list of files, and those that match.
    """
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    cached = None
    try:
        if isinstance(config := try_to_load_from_cache(name, first, revision=revision), str):
            cached = Path(config).parent
        folder = snapshot_download(
            name,
            revision=cached.name if cached else revision,
            allow_patterns=[first, *patterns],
            tqdm_class=_reporter(name, progress),
        )
    except Exception as error:  # the hub's client lets the errors of its HTTP library through
        reason = " ".join(str(error).split())[:300]
        if not cached:
            raise ModelError(
                f"the model {name!r} is not a folder, and the hub did not give it: {reason}"
            ) from error
        progress(f"going on with what is cached of {name}, as the hub did not give the rest: {reason}")
        return cached
    return Path(folder)


def _reporter(name: str, progress: Callable[[str], None]) -> Any:
    """A progress bar class that reports in lines of text and draws nothing."""
    from tqdm import tqdm

    reported_at = -math.inf

    class Reporter(tqdm):  # type: ignore[misc]
        monitor_interval = 0  # or each such class would leave a thread

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"file": io.StringIO(), "disable": False})

        def display(self, *args: Any, **kwargs: Any) -> None:
            nonlocal reported_at
            if self.unit == "B" and self.n and time.monotonic() - reported_at >= _REPORT_EVERY_S:
                reported_at = time.monotonic()
                progress(f"downloading {name}: {self.n / 1e6:,.0f} of {(self.total or 0) / 1e6:,.0f} MB")

    return Reporter
