"""Finds a model's files in a folder, in the Hugging Face cache or on the hub, and hashes its weights."""

from __future__ import annotations

import hashlib
import io
import json
import math
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from kvtier.actors.model.config import ModelError, model_errors
from kvtier.actors.model.facts import ModelFacts

_TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
_TEMPLATE_FILES = ["chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"]
_CONFIG_FILES = ["generation_config.json", "*processor_config.json", "modules.json", "1_Pooling/config.json"]
_OTHER_VOCABULARIES = ["tokenizer.model*", "vocab.json", "merges.txt", "tekken.json", "*.tiktoken"]
# The files that hold or list a model's weights, in transformers' order of preference.
_WEIGHTS = [name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", ".index.json")]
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
    """Return the folder with a model's config, its tokenizer and, if asked for, its weights and its code."""
    if not (folder := _local_folder("model", model_path)):
        download = partial(_download, model_path, revision, progress)
        folder = download(*_TOKENIZER_FILES, *_TEMPLATE_FILES, *_CONFIG_FILES, *(["*.py"] if code else []))
        if code or not (folder / "tokenizer.json").exists():
            download(*_OTHER_VOCABULARIES)
        if weights:
            # This refuses a model before its gigabytes are downloaded.
            ModelFacts.read(folder, needs_head=False, trust_remote_code=code)
            for name in _weights_choices(folder):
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
    """Return the folder that holds a PEFT adapter. `path` is that folder, or a name on the hub."""
    if not (folder := _local_folder("adapter", path)):
        folder = _download(path, None, lambda text: None, "adapter_model.*", first="adapter_config.json")
    return folder.absolute()


def weight_files(folder: Path) -> list[Path]:
    """Return the files of a model's weights, all of which exist."""
    files = sorted(folder / name for name in _weight_names(folder))
    if not files:
        raise ModelError(f"{folder} has no weights: none of {', '.join(_weights_choices(folder))}")
    for file in files:
        if not file.is_file():
            raise ModelError(f"the weights file {file} is missing")
    return files


@contextmanager
def reading_weights(folder: Path) -> Iterator[tuple[list[Path], Iterator[str]]]:
    """Give the weights' files and their digests, which threads compute while the caller loads the files.

    Raises ModelError if a file changes meanwhile, since its digest might then be that of other weights.
    """
    files = weight_files(folder)

    def versions() -> list[tuple[int, int, int]]:
        return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, files)]

    with model_errors(f"cannot read the weights in {folder}"):
        before = versions()
        with ThreadPoolExecutor(4, "kvtier-hash") as hashers:
            yield files, hashers.map(file_digest, files)
        if versions() != before:
            raise ModelError(f"the weights in {folder} changed while they were read")


def file_digest(file: Path) -> str:
    with file.open("rb", buffering=0) as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()


def _weights_choices(folder: Path) -> Sequence[str]:
    """Return the names under which the weights, or their index, may be saved."""
    chosen = _field(folder / "config.json", "transformers_weights")
    return [str(chosen)] if chosen else _WEIGHTS


def _weight_names(folder: Path) -> set[str]:
    name = next((name for name in _weights_choices(folder) if (folder / name).is_file()), None)
    if not name or not name.endswith(".index.json"):
        return {name} if name else set()
    weight_map = _field(folder / name, "weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelError(f"{folder / name} has no weight_map")
    return set(map(str, weight_map.values()))


def _field(file: Path, name: str) -> object:
    with model_errors(f"cannot read {file}"):
        return dict(json.loads(file.read_bytes())).get(name)


def _local_folder(what: str, name: str) -> Path | None:
    """Return the folder of this name, or None for a name on the hub. A mistyped `models/llama` is neither."""
    folder = Path(os.path.expanduser(name))  # os.path, unlike Path, takes any text without raising
    if name and os.path.isdir(folder):
        return folder
    if not _HUB_NAME.fullmatch(name) or folder.exists() or ("/" in name and folder.parent.is_dir()):
        raise ModelError(f"the {what} {name!r} is not a folder")
    return None


def _download(
    name: str,
    revision: str | None,
    progress: Callable[[str], None],
    *patterns: str,
    first: str = "config.json",
) -> Path:
    """Download the files that match, and return the folder of the snapshot.

    It completes the cached commit and takes no newer one, whose weights would miss every stored page.
    The hub is not asked once the cache has the commit's list of files, and those that match.
    """
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    cached = None
    try:
        if isinstance(config := try_to_load_from_cache(name, first, revision=revision), str):
            cached = Path(config).parent
        wanted, bar = cached.name if cached else revision, _reporter(name, progress)
        folder = snapshot_download(name, revision=wanted, allow_patterns=[first, *patterns], tqdm_class=bar)
    except Exception as error:  # the hub's client lets the errors of its HTTP library through
        reason = " ".join(str(error).split())[:300]
        if not cached:
            raise ModelError(f"{name!r} is not a folder, and the hub did not give it: {reason}") from error
        progress(f"going on with what is cached of {name}, as the hub did not give the rest: {reason}")
        return cached
    return Path(folder)


def _reporter(name: str, progress: Callable[[str], None]) -> Any:
    """Return a progress bar class that reports in lines of text and draws nothing."""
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
