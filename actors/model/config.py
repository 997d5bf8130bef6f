"""Reads a config of the Llama family through transformers, and decides whether the native code can run it.

transformers is imported on first use, since that takes seconds and a native scheduler does without it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from typing import Any

from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError
from pydantic.dataclasses import dataclass

from kvtier.runtime.spec import KVSpec

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
# Other types change with the length of the sequence, so a prefix's KV would depend on what follows it.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
# The fields of a config that the native code follows or checks.
_HANDLED_FIELDS = {
    *("model_type", "architectures", "dtype", "vocab_size", "hidden_size", "intermediate_size", "head_dim"),
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "hidden_act", "rms_norm_eps"),
    *("attention_bias", "mlp_bias", "tie_word_embeddings", "is_causal", "max_position_embeddings"),
    *("original_max_position_embeddings", "rope_parameters", "rope_theta", "partial_rotary_factor"),
    *("sliding_window", "use_sliding_window", "max_window_layers", "layer_types"),
}
# The fields that transformers declares or reads, but that do not change what a model computes in inference.
_HARMLESS_FIELDS = {
    *("transformers_version", "id2label", "label2id", "problem_type", "output_hidden_states", "return_dict"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "initializer_range", "attention_dropout"),
    *("pretraining_tp", "use_cache", "chunk_size_feed_forward", "output_attentions", "_name_or_path"),
}
_HARMLESS_ROPE_KEYS = ("type", "short_factor", "long_factor")  # an old name of rope_type, and LongRoPE's keys
# Beside a model's own module, these modules of transformers take part in its forward pass.
_SHARED_MODULES = ("masking_utils.py", "cache_utils.py", "modeling_rope_utils.py")
_READ_FIELD = re.compile(r'config(?:\.|, ")(\w+)')  # as in `config.name` and `getattr(config, "name")`
_READ_ROPE_KEY = re.compile(r'rope_parameters\w*(?:\[|\.get\()"(\w+)')


class ModelError(Exception):
    """A model cannot be found, read or served as asked. The message is one line."""


@contextmanager
def model_errors(context: str) -> Iterator[None]:
    """Turn any exception into a `ModelError` that begins with `context`. Libraries raise many kinds."""
    try:
        yield
    except ModelError:
        raise
    except ValidationError as error:
        first = error.errors()[0]
        raise ModelError(f"{context}: {first['loc'][0]}: {first['msg']}, not {first['input']!r}") from None
    except Exception as error:
        raise ModelError(f"{context}: {' '.join(str(error).split()):.600}") from error


class Rope(BaseModel, frozen=True):
    """RoPE's parameters, under transformers' names."""

    rope_type: str
    rope_theta: PositiveFloat
    original_max_position_embeddings: PositiveInt
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    attention_factor: float | None = None
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True


@dataclass(frozen=True)
class ModelConfig:
    """The shape of a model that the native code runs."""

    architecture: str
    vocab_size: PositiveInt
    context_length: PositiveInt
    layers: PositiveInt
    heads: PositiveInt
    kv_heads: PositiveInt
    head_dim: PositiveInt
    hidden_size: PositiveInt
    mlp_size: PositiveInt
    dtype: str
    norm_eps: PositiveFloat
    rope: Rope
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    window: PositiveInt | None = None
    """A sliding window that is at least the context. The native code has none, so it serves no more."""

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ModelError(f"{self.heads} attention heads cannot share {self.kv_heads} KV heads evenly")
        if self.head_dim % 2:
            raise ModelError(f"RoPE needs an even head_dim, not {self.head_dim}")
        if self.window and self.window < self.context_length:
            raise ModelError(f"sliding-window attention (sliding_window {self.window}) is not supported")

    @classmethod
    @model_errors("cannot read config.json")
    def of(cls, saved: dict[str, Any]) -> ModelConfig:
        """Read the fields of a config.json. Raises ModelError if the native code cannot run that model."""
        from transformers import AutoConfig

        _refuse_other_architectures(saved)
        config: Any = AutoConfig.for_model(**saved)
        kind, rope = config.model_type, _rope(config)
        layer_types = set(getattr(config, "layer_types", None) or ["sliding_attention"])
        if others := layer_types - {"full_attention", "sliding_attention"}:
            raise ModelError(f"layer_types {sorted(others)} are not supported")
        if config.hidden_act not in ("silu", "swish"):
            raise ModelError(f"hidden_act {config.hidden_act!r} is not supported, only silu")
        refuse_bidirectional(config)
        _refuse_unknown_fields(config)
        stretched = rope.original_max_position_embeddings * rope.factor if rope.rope_type == "yarn" else 0
        attention_bias = kind in ("llama", "qwen3") and config.attention_bias
        return cls(
            architecture=kind,
            vocab_size=config.vocab_size,
            context_length=max(config.max_position_embeddings, int(stretched)),
            layers=config.num_hidden_layers,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            hidden_size=config.hidden_size,
            mlp_size=config.intermediate_size,
            dtype=str(config.dtype or "float32").removeprefix("torch."),
            norm_eps=config.rms_norm_eps,
            rope=rope,
            tied_embeddings=config.tie_word_embeddings,
            qkv_bias=attention_bias or kind == "qwen2",
            output_bias=attention_bias,
            mlp_bias=kind == "llama" and config.mlp_bias,
            qk_norm=kind == "qwen3",
            window=getattr(config, "sliding_window", None) if "sliding_attention" in layer_types else None,
        )

    def kv_spec(self, kv_dtype: str) -> KVSpec:
        """Return the KV spec of the whole model."""
        return KVSpec.mha(self.layers, self.kv_heads, self.head_dim, kv_dtype)

    def check_sizes(self, tp_size: int, pp_size: int) -> None:
        """Raise ModelError unless the model can be split over so many ranks."""
        divisors = [size for size in range(1, self.heads + 1) if self.heads % size == 0]
        sizes = [size for size in divisors if self.kv_heads % size == 0 or size % self.kv_heads == 0]
        if tp_size not in sizes:
            raise ModelError(
                f"--tp-size {tp_size} cannot split {self.heads} query heads and {self.kv_heads} KV heads; "
                f"this model can take {', '.join(map(str, sizes))}"
            )
        if not 1 <= pp_size <= self.layers:
            raise ModelError(f"--pp-size {pp_size} exceeds the layers; the model can take 1 to {self.layers}")


def is_saved_as(saved: dict[str, Any], class_name: str | None) -> bool:
    """Return whether a config names this class, or none. Trainers leave names like FSDPLlamaForCausalLM."""
    names = saved.get("architectures") or [class_name]
    return class_name is not None and any(name.lower().endswith(class_name.lower()) for name in names)


def refuse_bidirectional(config: Any) -> None:
    if getattr(config, "is_causal", None) is False:
        raise ModelError("attention that is not causal (is_causal false) is not supported")


def _refuse_other_architectures(saved: dict[str, Any]) -> None:
    model_type = str(saved.get("model_type"))
    if not is_saved_as(saved, ARCHITECTURES.get(model_type)):
        raise ModelError(
            f"the architecture {saved.get('architectures') or []} (model_type {model_type!r}) is not "
            f"supported; the native code runs {', '.join(ARCHITECTURES.values())}"
        )
    if quantization := saved.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else quantization
        raise ModelError(f"quantized weights ({method!r}) are not supported")
    if saved.get("per_layer_config"):
        raise ModelError("layers that differ (per_layer_config) are not supported")


def _refuse_unknown_fields(config: Any) -> None:
    """Refuse a config that sets a field which transformers acts on and the native code does not.

    transformers acts on the fields that the config's class declares, and on those that the model's code
    reads. Published configs also have stray fields, which it ignores, and so does the native code.
    The code is searched and not run, since the process that reads a config has no torch.
    """
    source = _model_source(config.model_type)
    given, defaults = config.to_dict(), type(config)().to_dict()
    fields = {*defaults, *_READ_FIELD.findall(source)} - _HANDLED_FIELDS - _HARMLESS_FIELDS
    unknown = {name for name in fields if given.get(name) not in (None, defaults.get(name))}
    keys = set(_READ_ROPE_KEY.findall(source)) - {*Rope.model_fields, *_HANDLED_FIELDS, *_HARMLESS_ROPE_KEYS}
    unknown |= {name for name in keys if config.rope_parameters.get(name) is not None}
    if unknown:
        raise ModelError(f"the native code does not know {', '.join(sorted(unknown))} in config.json")


def _model_source(model_type: str) -> str:
    modules = (f"models/{model_type}/modeling_{model_type}.py", *_SHARED_MODULES)
    return "".join(files("transformers").joinpath(module).read_text("utf-8") for module in modules)


def _rope(config: Any) -> Rope:
    config.standardize_rope_params()  # A model does this once more, and only then do top-level fields count.
    given = {name: value for name, value in config.rope_parameters.items() if value is not None}
    if any(isinstance(value, dict) for value in given.values()):
        raise ModelError("rope_parameters that differ by layer type are not supported")
    if (kind := given["rope_type"]) not in _ROPE_TYPES:
        raise ModelError(f"RoPE scaling {kind!r} is not supported natively, only {', '.join(_ROPE_TYPES)}")
    if given.get("partial_rotary_factor", 1) != 1:
        raise ModelError("RoPE with a partial_rotary_factor is not supported")
    if config.rope_parameters.get("truncate", True) is None:  # transformers takes None for false
        given["truncate"] = False
    trained = given.setdefault("original_max_position_embeddings", config.max_position_embeddings)
    if kind == "yarn":
        given.setdefault("factor", config.max_position_embeddings / trained)
    return Rope.model_validate(given)
