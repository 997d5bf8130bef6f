"""A model's config.json, checked. Imports no torch, so that every actor can read it."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from kvtier.runtime.spec import KVSpec

_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
# What transformers assumes where a file is silent.
_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096},
    "qwen3": {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "head_dim": 128,
    },
}
# The fields that each RoPE type needs. Other types change with the length of the sequence, so a
# prefix's KV would depend on what follows it.
_ROPE_FIELDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
}


class ModelError(Exception):
    """A model cannot be found, read or served as asked. The message is one line."""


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


class _Tokens(BaseModel):
    eos_token_id: int | list[int] | None = None

    @property
    def eos(self) -> list[int]:
        return [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id or []


class _File(_Tokens):
    """The fields of config.json that matter here."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt
    original_max_position_embeddings: PositiveInt | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    dtype: str | None = None
    torch_dtype: str | None = None
    rope_theta: PositiveFloat = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    sliding_window: int | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[str] | None = None


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    vocab_size: int
    context_length: int
    eos_token_ids: tuple[int, ...]
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    hidden_size: int
    mlp_size: int
    dtype: str
    norm_eps: float
    rope: Rope
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool

    @classmethod
    def load(cls, folder: Path) -> ModelConfig:
        path = folder / "config.json"
        raw = read_json(path)
        try:
            architecture = _architecture(raw)
            file = _File.model_validate(_DEFAULTS[architecture] | raw)
            rope = _rope(file)
            _refuse_window(architecture, file)
            eos = file.eos
            if (folder / "generation_config.json").exists():
                eos = eos + _Tokens.model_validate(read_json(folder / "generation_config.json")).eos
        except ValidationError as error:
            first = error.errors()[0]
            found = "" if first["type"] == "missing" else f", not {first['input']!r}"
            raise ModelError(f"{path}: {first['loc'][0]}: {first['msg']}{found}") from None
        heads = file.num_attention_heads
        kv_heads = file.num_key_value_heads or heads
        head_dim = file.head_dim or file.hidden_size // heads
        if heads % kv_heads:
            raise ModelError(f"{path}: {heads} attention heads cannot share {kv_heads} KV heads evenly")
        if head_dim % 2 or not head_dim:
            raise ModelError(f"{path}: RoPE needs an even head_dim, not {head_dim}")
        stretched = rope.original_max_position_embeddings * rope.factor if rope.rope_type == "yarn" else 0
        attention_bias = file.attention_bias and architecture in ("llama", "qwen3")
        return cls(
            architecture=architecture,
            vocab_size=file.vocab_size,
            context_length=max(file.max_position_embeddings, int(stretched)),
            eos_token_ids=tuple(sorted(set(eos))),
            layers=file.num_hidden_layers,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            hidden_size=file.hidden_size,
            mlp_size=file.intermediate_size,
            dtype=file.dtype or file.torch_dtype or "float32",
            norm_eps=file.rms_norm_eps,
            rope=rope,
            tied_embeddings=file.tie_word_embeddings,
            qkv_bias=attention_bias or architecture == "qwen2",
            output_bias=attention_bias,
            mlp_bias=file.mlp_bias and architecture == "llama",
            qk_norm=architecture == "qwen3",
        )

    def kv_spec(self, kv_dtype: str) -> KVSpec:
        """The KV of the whole model."""
        return KVSpec.mha(self.layers, self.kv_heads, self.head_dim, kv_dtype)

    def check_sizes(self, tp_size: int, pp_size: int) -> None:
        sizes = [
            size
            for size in range(1, self.heads + 1)
            if self.heads % size == 0 and (self.kv_heads % size == 0 or size % self.kv_heads == 0)
        ]
        if tp_size not in sizes:
            raise ModelError(
                f"--tp-size {tp_size} cannot split {self.heads} query heads and {self.kv_heads} KV heads; "
                f"this model can take {', '.join(map(str, sizes))}"
            )
        if not 1 <= pp_size <= self.layers:
            raise ModelError(
                f"--pp-size {pp_size} exceeds the layers; this model can take 1 to {self.layers}"
            )


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return value


def _architecture(raw: dict[str, Any]) -> str:
    model_type = str(raw.get("model_type"))
    classes = raw.get("architectures") or [_ARCHITECTURES.get(model_type, model_type)]
    if classes != [_ARCHITECTURES.get(model_type)]:
        raise ModelError(
            f"the architecture {classes} (model_type {model_type!r}) is not supported; "
            f"kvtier serves {', '.join(_ARCHITECTURES.values())}"
        )
    if quantization := raw.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else quantization
        raise ModelError(f"quantized weights ({method!r}) are not supported; use the unquantized model")
    return model_type


def _rope(file: _File) -> Rope:
    """Reads transformers 4's `rope_scaling` and `rope_theta`, and transformers 5's `rope_parameters`."""
    given = {k: v for k, v in (file.rope_scaling or file.rope_parameters or {}).items() if v is not None}
    kind = str(given.get("rope_type", given.get("type", "default")))
    if kind not in _ROPE_FIELDS:
        raise ModelError(f"RoPE scaling {kind!r} is not supported; kvtier serves {', '.join(_ROPE_FIELDS)}")
    if missing := [name for name in _ROPE_FIELDS[kind] if name not in given]:
        raise ModelError(f"RoPE scaling {kind!r} in config.json lacks {', '.join(missing)}")
    if given.get("partial_rotary_factor", file.partial_rotary_factor) not in (None, 1):
        raise ModelError("RoPE with a partial_rotary_factor is not supported")
    if any(isinstance(value, dict) for value in given.values()):
        raise ModelError("rope_parameters that differ by layer type are not supported")
    fields = {"rope_theta": file.rope_theta, "original_max_position_embeddings": file.max_position_embeddings}
    fields |= given
    if file.original_max_position_embeddings:
        fields["original_max_position_embeddings"] = file.original_max_position_embeddings
    rope = Rope.model_validate(fields | {"rope_type": kind})
    if kind == "yarn" and "factor" not in given:
        factor = file.max_position_embeddings / rope.original_max_position_embeddings
        return rope.model_copy(update={"factor": factor})
    return rope


def _refuse_window(architecture: str, file: _File) -> None:
    window = file.sliding_window
    if architecture in ("qwen2", "qwen3"):
        by_depth = file.max_window_layers < file.num_hidden_layers
        some_slide = "sliding_attention" in file.layer_types if file.layer_types else by_depth
        if not (file.use_sliding_window and some_slide):
            return
    if window is not None and window < file.max_position_embeddings:
        raise ModelError(f"sliding-window attention (sliding_window {window}) is not supported")
