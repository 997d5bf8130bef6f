"""The sampling parameters that a chat gets where its request leaves them out."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from kvtier.actors.settings.server import Settings
from kvtier.actors.tokenizer.bodies import SamplingFields, validate
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.wire.link import StartError

_SAMPLERS = ("temperature", "top_p", "top_k", "min_p")
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")


def sampling_defaults(folder: Path, settings: Settings) -> dict[str, Any]:
    """Read the defaults from the model's `generation_config.json`, unless the flag asks for OpenAI's."""
    from transformers import GenerationConfig

    if settings.sampling_defaults == "openai" or not (file := folder / "generation_config.json").exists():
        return {}
    saved = GenerationConfig.from_pretrained(folder).to_dict()
    defaults = {name: saved[name] for name in _SAMPLERS + _PENALTIES if saved.get(name) is not None}
    try:
        validate(SamplingFields, defaults)
    except Refusal as refusal:
        raise StartError(f"{file}: {refusal}; --sampling-defaults openai ignores that file") from None
    return defaults | ({"temperature": 0.0} if saved.get("do_sample") is False else {})
