"""What every actor knows of the model, and which implementation runs it. All of it comes from its configs.

transformers is imported on first use, since that takes seconds and a native scheduler does without it.
"""

from __future__ import annotations

import json
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic import PositiveInt, TypeAdapter
from pydantic.dataclasses import dataclass

from kvtier.actors.model import config as configs
from kvtier.actors.model.config import ModelConfig, ModelError, is_saved_as, model_errors

_FILE_NAME = "model.json"
_LENGTH_FIELDS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_DEFAULT_CONTEXT = 1 << 15  # for a model whose config names no length
_MIN_TRANSFORMERS = (5, 27)


@dataclass(frozen=True)
class ModelFacts:
    """The properties of a model that are known before its weights are loaded."""

    architecture: str
    vocab_size: PositiveInt
    context_length: PositiveInt
    dtype: str
    longest_context: int | None = None
    """The length beyond which the model fails, or a token's KV depends on the tokens that follow it."""
    native: ModelConfig | None = None
    """If this is set, kvtier's own code runs the model. Otherwise transformers' code does."""
    eos_token_ids: tuple[int, ...] = ()
    image_token_id: int | None = None
    """The token that stands for a piece of an image, if the model takes images."""
    not_native: str = ""
    """Why `--model-impl auto` did not choose the native code, for a model type that it otherwise runs."""
    rope_limit_moved: bool = False
    """Whether a top-level field of the config lowers the limit that its RoPE parameters state."""

    @classmethod
    def read(
        cls, folder: Path, impl: str = "auto", *, needs_head: bool = True, trust_remote_code: bool = False
    ) -> ModelFacts:
        """Read a model's configs. `impl` is `--model-impl`, and an embedding model needs no output head."""
        from transformers import GenerationConfig, PreTrainedConfig

        with model_errors(f"cannot read {folder / 'config.json'}"):
            saved = PreTrainedConfig.get_config_dict(folder)[0]
            # Only the ids that are saved count, since `generate` also ignores the class's default.
            ends = [each.get("eos_token_id") for each in (saved, saved.get("text_config") or {})]
            if not needs_head and all(name.endswith("Model") for name in saved.get("architectures") or []):
                saved["architectures"] = None
            if (file := folder / "generation_config.json").exists():
                with model_errors(f"cannot read {file}"):
                    ends.append(GenerationConfig.from_pretrained(folder).eos_token_id)
            ids = {int(token) for each in ends for token in ([each] if isinstance(each, int) else each or [])}
            return replace(_choose(folder, saved, impl, trust_remote_code), eos_token_ids=tuple(sorted(ids)))

    @classmethod
    def left_in(cls, run_folder: Path) -> ModelFacts:
        """Read the facts that `leave_in` has written."""
        return TypeAdapter(cls).validate_json((run_folder / _FILE_NAME).read_bytes())

    def leave_in(self, run_folder: Path) -> None:
        """Write the facts to the server's private folder, so that other actors need no transformers."""
        (run_folder / _FILE_NAME).write_bytes(TypeAdapter(ModelFacts).dump_json(self))

    def check_sizes(self, tp_size: int, pp_size: int, context_length: int | None = None) -> None:
        """Raise ModelError unless the model can be served on so many ranks and with this context."""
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


def length_dependent_ropes(config: Any) -> list[dict[str, Any]]:
    """Return the parameters of each RoPE of a model that changes once a sequence is long.

    That includes PhiMoE's, which switches to its `long_mscale` under any type of scaling.
    """
    top = getattr(config, "rope_parameters", None) or {}
    return [
        rope
        for rope in (top, *(each for each in top.values() if isinstance(each, dict)))
        if "dynamic" in (kind := rope.get("rope_type", ""))
        or kind == "longrope"
        or (kind != "default" and "long_mscale" in rope)
    ]


def check_pooling(folder: Path) -> None:
    """Refuse a model of sentence-transformers whose embedding is not just that of its last token."""
    pooling, modules = folder / "1_Pooling/config.json", folder / "modules.json"
    with model_errors(f"cannot read {pooling}"):
        saved = json.loads(pooling.read_bytes()) if pooling.exists() else {"pooling_mode": "lasttoken"}
        modes = [name.removeprefix("pooling_mode_") for name, value in saved.items() if value is True]
        modes = [mode for mode in [saved.get("pooling_mode"), *modes] if mode and mode != "include_prompt"]
    if modes != ["lasttoken"]:
        raise ModelError(f"this model pools by {modes}, but --is-embedding takes the last token")
    with model_errors(f"cannot read {modules}"):
        for module in json.loads(modules.read_bytes()) if modules.exists() else []:
            if not module["type"].endswith(("Transformer", "Pooling", "Normalize")):
                raise ModelError(f"this model has {module['type']} after its pooling, which is not supported")


def _choose(folder: Path, saved: dict[str, Any], impl: str, trust_remote_code: bool) -> ModelFacts:
    """Return the facts under the native implementation if it may and can run the model, or else the other."""
    not_native = ""
    if impl != "transformers":
        try:
            custom_classes = (saved.get("auto_map") or ()) if trust_remote_code else ()
            if any(name.startswith(("AutoConfig", "AutoModel")) for name in custom_classes):
                raise ModelError("the folder has code of its own for the model (auto_map)")
            it = ModelConfig.of(saved)
            return ModelFacts(it.architecture, it.vocab_size, it.context_length, it.dtype, it.window, it)
        except ModelError as error:
            if impl == "native":
                raise
            not_native = str(error) if saved.get("model_type") in configs.ARCHITECTURES else ""
    return replace(_of_transformers(folder, saved, trust_remote_code), not_native=not_native)


def _of_transformers(folder: Path, saved: dict[str, Any], trust_remote_code: bool) -> ModelFacts:
    import transformers

    known = import_module("transformers.models.auto.modeling_auto")  # `from` would insist on torch
    kind, version = saved.get("model_type", ""), transformers.__version__
    if tuple(map(int, version.split(".")[:2])) < _MIN_TRANSFORMERS:
        needed = ".".join(map(str, _MIN_TRANSFORMERS))
        raise ModelError(f"running {kind} on transformers needs its version {needed} or later, not {version}")
    is_causal = is_saved_as(saved, known.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind))
    has_vision = is_saved_as(saved, known.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(kind))
    has_code = "AutoModelForCausalLM" in (saved.get("auto_map") or {})
    if not (is_causal or has_vision or (has_code and trust_remote_code)):
        advice = "; its folder has code, which --trust-remote-code would run" if has_code else ""
        raise ModelError(
            f"the architecture {saved.get('architectures') or []} (model_type {kind!r}) is not a causal "
            f"language model of transformers {version}{advice}"
        )
    config: Any = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    text = config.get_text_config(decoder=True)
    configs.refuse_bidirectional(text)
    longest, rope_limit_moved = _longest_context(text)
    return ModelFacts(
        architecture=kind,
        vocab_size=text.vocab_size,
        context_length=longest or _DEFAULT_CONTEXT,
        dtype=str(config.dtype or text.dtype or "float32").removeprefix("torch."),
        longest_context=longest,
        image_token_id=getattr(config, "image_token_id", -1) if has_vision else None,
        rope_limit_moved=rope_limit_moved,
    )


def _longest_context(config: Any) -> tuple[int | None, bool]:
    """Return the facts `longest_context` and `rope_limit_moved` of a text model's config."""
    longest = next(filter(None, (getattr(config, name, None) for name in _LENGTH_FIELDS)), None)
    first = next(iter(length_dependent_ropes(config)), {})
    stated = first["original_max_position_embeddings"] if first.get("rope_type") == "longrope" else longest
    if not getattr(config, "rope_parameters", None):
        return longest, False
    config.standardize_rope_params()  # A model does this once more, and only then do top-level fields count.
    limits = [
        longest if "dynamic" in rope["rope_type"] else rope.get("original_max_position_embeddings", longest)
        for rope in length_dependent_ropes(config)
    ]
    if limit := min(filter(None, limits), default=None):
        return limit, bool(stated and stated > limit)
    if longest and (yarn := config.rope_parameters).get("rope_type") == "yarn":
        stretched = yarn.get("original_max_position_embeddings", longest) * (yarn.get("factor") or 1)
        return max(longest, int(stretched)), False
    return longest, False
