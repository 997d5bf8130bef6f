"""Finds a model's files: in a folder, in the Hugging Face cache, or on the hub."""

from __future__ import annotations

import io
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvtier.actors.model.config import ModelConfig, ModelError, read_json

_INDEX = "model.safetensors.index.json"
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]
_WEIGHT_FILES = [_INDEX, "model.safetensors", "model-*.safetensors"]
_HUB_NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)
_REPORT_EVERY_S = 2.0


def fetch(model_path: str, *, weights: bool, progress: Callable[[str], None]) -> Path:
    """The folder that holds a model's config, its tokenizer and, if asked for, its weights."""
    folder = Path(os.path.expanduser(model_path))  # os.path, unlike Path, takes any text without raising
    if model_path and os.path.isdir(folder):
        if not (folder / "config.json").is_file():
            raise ModelError(f"the model folder {folder} has no config.json")
    elif not _HUB_NAME.fullmatch(model_path) or folder.exists() or _is_inside_a_folder(folder):
        raise ModelError(f"the model {model_path!r} is not a folder")
    else:
        folder = _snapshot(model_path, _SMALL_FILES, progress)
        if weights:
            ModelConfig.load(folder)  # refuses a model before its gigabytes are downloaded
            folder = _snapshot(model_path, _SMALL_FILES + _WEIGHT_FILES, progress)
    if weights:
        weight_files(folder)
    return folder.absolute()


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files of a model, all of which exist."""
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    if not (folder / _INDEX).is_file():
        raise ModelError(f"{folder} has no weights: neither model.safetensors nor {_INDEX}")
    weight_map = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelError(f"{folder / _INDEX} has no weight_map")
    files = sorted({folder / str(name) for name in weight_map.values()})
    for file in files:
        if not file.is_file():
            raise ModelError(f"the weights file {file} is missing")
    return files


def _is_inside_a_folder(path: Path) -> bool:
    """Tells a mistyped `models/llama` from the hub's `owner/name`."""
    return len(path.parts) > 1 and path.parent.is_dir()


def _snapshot(name: str, patterns: list[str], progress: Callable[[str], None]) -> Path:
    """A cached copy comes first, so that a start needs no network and all processes see one revision."""
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(name, allow_patterns=patterns, local_files_only=True))
        read_json(folder / "config.json")
        if _INDEX in patterns:
            weight_files(folder)
    except (OSError, ValueError, ModelError):
        progress(f"downloading {name}")
    else:
        return folder
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, tqdm_class=_reporter(name, progress)))
    except Exception as error:  # the hub's client lets the errors of its HTTP library through
        reason = " ".join(str(error).split())[:300]
        raise ModelError(
            f"the model {name!r} is not a folder, and the hub did not give it: {reason}"
        ) from error


def _reporter(name: str, progress: Callable[[str], None]) -> Any:
    """A progress bar class that reports in lines of text and draws nothing."""
    from tqdm import tqdm

    reported_at = time.monotonic()

    class Reporter(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"file": io.StringIO(), "disable": False})

        def display(self, *args: Any, **kwargs: Any) -> None:
            nonlocal reported_at
            if self.unit == "B" and self.n and time.monotonic() - reported_at >= _REPORT_EVERY_S:
                reported_at = time.monotonic()
                progress(f"downloading {name}: {self.n / 1e6:,.0f} of {(self.total or 0) / 1e6:,.0f} MB")

    return Reporter
