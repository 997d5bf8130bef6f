"""What every actor knows of the model, and which implementation runs it. All is read from its configs.

transformers is imported on first use, since that takes seconds and the native implementation does without it.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic import PositiveInt, TypeAdapter

from kvtier.actors.model.config import ARCHITECTURES, ModelConfig, ModelError, naming

_LEFT_AS = "model.json"
_LENGTHS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_UNBOUNDED_CONTEXT = 1 << 15  # of a model whose config names none
_LEAST_TRANSFORMERS = (5, 27)


@dataclass(frozen=True)
class ModelFacts:
    architecture: str
    vocab_size: PositiveInt
    context_length: PositiveInt
    dtype: str
    eos_token_ids: tuple[int, ...]
    native: ModelConfig | None = None
    """If it is set, kvtier's own code runs the model. If not, transformers' does."""
    longest_context: int | None = None
    """Beyond which the model fails, or a token's KV depends on those that follow."""
    image_token_id: int | None = None
    """The token that stands for a piece of an image, if the model takes any."""
    not_native: str = ""
    """Why `--model-impl auto` did not choose the native code, for a model type that it otherwise runs."""
    rope_limit_moved: bool = False
    """Whether `longest_context` is below what the config's RoPE parameters say until a model is built."""

    @classmethod
    def read(
        cls, folder: Path, impl: str = "auto", *, needs_head: bool = True, trust_remote_code: bool = False
    ) -> ModelFacts:
        """`impl` is `--model-impl`. A model that only embeds `needs_head` not."""
        from transformers import GenerationConfig, PreTrainedConfig

        with naming(folder / "config.json"):
            saved = PreTrainedConfig.get_config_dict(folder)[0]
            # `generate` ignores the class's default too.
            ends = _ids(saved.get("eos_token_id")) | _ids(
                (saved.get("text_config") or {}).get("eos_token_id")
            )
            names = saved.get("architectures") or []
            if not needs_head and all(name.endswith("Model") for name in names):
                saved["architectures"] = None
        if (file := folder / "generation_config.json").exists():
            with naming(file):
                ends |= _ids(GenerationConfig.from_pretrained(folder).eos_token_id)
        not_native = ""
        if impl != "transformers":
            try:
                if trust_remote_code and _has_model_code(saved):
                    raise ModelError("the folder has code of its own for the model (auto_map)")
                own = ModelConfig.of(saved)
            except ModelError as error:
                if impl == "native":
                    raise
                not_native = str(error) if saved.get("model_type") in ARCHITECTURES else ""
            else:
                return cls(
                    own.architecture,
                    own.vocab_size,
                    own.context_length,
                    own.dtype,
                    (*sorted(ends),),
                    own,
                    own.window,
                )
        with naming(folder / "config.json"):
            fields = _of_transformers(folder, saved, trust_remote_code)
            return _CHECKED.validate_python(
                fields | {"eos_token_ids": sorted(ends), "not_native": not_native}
            )

    @classmethod
    def left_in(cls, run_folder: Path) -> ModelFacts:
        return _CHECKED.validate_json((run_folder / _LEFT_AS).read_bytes())

    def leave_in(self, run_folder: Path) -> None:
        (run_folder / _LEFT_AS).write_bytes(_CHECKED.dump_json(self))

    def check_sizes(self, tp_size: int, pp_size: int, context_length: int | None = None) -> None:
        if self.native:
            self.native.check_sizes(tp_size, pp_size)
        elif pp_size > 1:
            reason = self.not_native or f"it does not run {self.architecture}"
            raise ModelError(f"--pp-size needs the native implementation, but {reason}")
        if self.longest_context and (context_length or 0) > self.longest_context:
            raise ModelError(
                f"--context-length {context_length} exceeds the {self.longest_context} tokens "
                "for which this model's KV can be cached"
            )


_CHECKED = TypeAdapter(ModelFacts)


def lengthwise_rope(config: Any) -> dict[str, Any] | None:
    """The parameters of a RoPE that changes once a sequence is long, if it has such a one."""
    return next(iter(_lengthwise_ropes(config)), None)


def check_pooling(folder: Path) -> None:
    """A model that sentence-transformers saved says how it pools."""
    pooling, modules = folder / "1_Pooling/config.json", folder / "modules.json"
    with naming(pooling):
        saved = json.loads(pooling.read_bytes()) if pooling.exists() else {"pooling_mode": "lasttoken"}
        modes = [name.removeprefix("pooling_mode_") for name, value in saved.items() if value is True]
        modes = [mode for mode in [saved.get("pooling_mode"), *modes] if mode and mode != "include_prompt"]
    if modes != ["lasttoken"]:
        raise ModelError(f"this model pools by {modes}, but --is-embedding takes the last token")
    with naming(modules):
        kinds = [each["type"] for each in json.loads(modules.read_bytes())] if modules.exists() else []
        others = [kind for kind in kinds if not kind.endswith(("Transformer", "Pooling", "Normalize"))]
    if others:
        raise ModelError(f"this model has {others[0]} after its pooling, which is not supported")


def _ids(given: int | list[int] | None) -> set[int]:
    return {int(token) for token in ([given] if isinstance(given, int) else given or [])}


def _ropes(config: Any) -> list[dict[str, Any]]:
    rope = getattr(config, "rope_parameters", None) or {}
    return [rope, *(each for each in rope.values() if isinstance(each, dict))]


def _lengthwise_ropes(config: Any) -> list[dict[str, Any]]:
    """PhiMoE switches to its `long_mscale` under any type of scaling."""
    return [
        rope
        for rope in _ropes(config)
        if "dynamic" in (kind := rope.get("rope_type", ""))
        or kind == "longrope"
        or (kind != "default" and "long_mscale" in rope)
    ]


def _rope_limit(rope: dict[str, Any], longest: int | None) -> int | None:
    """The length up to which a lengthwise RoPE does not change. `longest` is the config's context."""
    if "dynamic" in rope["rope_type"]:
        return longest
    return rope.get("original_max_position_embeddings", longest)


def _has_model_code(saved: dict[str, Any]) -> bool:
    return any(name == "AutoConfig" or name.startswith("AutoModel") for name in saved.get("auto_map") or ())


def _of_transformers(folder: Path, saved: dict[str, Any], trust_remote_code: bool) -> dict[str, Any]:
    import transformers

    known = import_module("transformers.models.auto.modeling_auto")  # `from` would insist on torch
    kind, names = saved.get("model_type", ""), saved.get("architectures") or []
    if tuple(map(int, transformers.__version__.split(".")[:2])) < _LEAST_TRANSFORMERS:
        raise ModelError(
            f"serving a {kind} model this way needs transformers {'.'.join(map(str, _LEAST_TRANSFORMERS))} "
            f"or later, not {transformers.__version__}"
        )
    causal = known.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)
    seeing = known.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(kind)
    has_code = "AutoModelForCausalLM" in (saved.get("auto_map") or {})

    def is_saved_as(served: str | None) -> bool:
        """Trainers leave names such as FSDPLlamaForCausalLM."""
        return bool(served) and any(
            name.lower().endswith(str(served).lower()) for name in names or [str(served)]
        )

    if not (is_saved_as(causal) or is_saved_as(seeing) or (has_code and trust_remote_code)):
        advice = "; its folder has code, which --trust-remote-code would run" if has_code else ""
        raise ModelError(
            f"the architecture {names} (model_type {kind!r}) is not a causal language model "
            f"of transformers {transformers.__version__}{advice}"
        )
    config: Any = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    text = config.get_text_config(decoder=True)
    if getattr(text, "is_causal", None) is False:
        raise ModelError("attention that is not causal (is_causal false) is not supported")
    longest = next(filter(None, (getattr(text, name, None) for name in _LENGTHS)), None)
    first = lengthwise_rope(text) or {}
    stated = first["original_max_position_embeddings"] if first.get("rope_type") == "longrope" else longest
    if getattr(text, "rope_parameters", None):
        text.standardize_rope_params()  # once more, as the model does: now the top level's fields count
    if limits := [limit for rope in _lengthwise_ropes(text) if (limit := _rope_limit(rope, longest))]:
        longest = min(limits)
    elif longest and (yarn := _ropes(text)[0]).get("rope_type") == "yarn":
        stretched = yarn.get("original_max_position_embeddings", longest) * (yarn.get("factor") or 1)
        longest = max(longest, int(stretched))
    return {
        "architecture": kind,
        "vocab_size": text.vocab_size,
        "context_length": longest or _UNBOUNDED_CONTEXT,
        "dtype": str(config.dtype or text.dtype or "float32").removeprefix("torch."),
        "longest_context": longest,
        "rope_limit_moved": bool(limits and stated and stated > min(limits)),
        "image_token_id": getattr(config, "image_token_id", -1) if is_saved_as(seeing) else None,
    }
