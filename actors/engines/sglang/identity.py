"""Whose pages these are: by the user's `model_id`, or by the content of the weights."""

from __future__ import annotations

import copy
import json
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
from sglang.srt import runtime_context as engine
from sglang.srt.arg_groups.fields.model import Model as ModelFlags

from kvtier.actors.engines.identity import digests, identify
from kvtier.actors.engines.sglang.layouts import ByHead, Layout, Whole
from kvtier.actors.engines.sglang.names import Names
from kvtier.actors.engines.sglang.weights import Checkpoint, Unknown, Weights
from kvtier.runtime.keys import Model, Namespace, digest

# The flags about the model that leave KV as the weights, the config and the dtypes make it. Any other counts.
_HARMLESS = (
    *("model_path", "revision", "download_dir", "model_checksum", "delete_ckpt_after_loading", "decrypted_"),
    *("model_loader_extra_config", "startup_weight_load_mode", "custom_weight_loader", "weight_loader_"),
    *("remote_instance_", "engine_info_bootstrap_port", "checkpoint_engine_", "weight_cache_", "rl_quant_"),
    *("json_model_override_args", "model_config_parser", "trust_remote_code", "context_length"),
    *("dtype", "kv_cache_dtype", "disable_normalize_embedding", "load_format", "quantization"),
)
_PLAIN_FORMATS = ("auto", "safetensors", "fastsafetensors", "instanttensor")
_ALSO_SHAPE_KV = ("dllm_algorithm", "enable_mis", "enable_quant_communications", "engram_config")
# These read weights from elsewhere, or store pages whose tokens kvtier cannot see.
_NEED_AN_ID = (
    "modelopt_checkpoint_restore_path",
    "kt_weight_path",
    "disaggregation_decode_enable_offload_kvcache",
)
_LEARNT_POOLS = 4  # how many times the host pool's pages keep their names


class Unidentified(Exception):
    """The weights have no name that is safe to store under."""


@dataclass(frozen=True)
class Identity:
    model: str
    names: Names
    about: str
    """For the log."""


class ById:
    """The id names the weights that SGLang holds when it is given, and no others."""

    def __init__(self, model_id: str, weights: Weights, pool: Any, config: Any) -> None:
        self._id, self._weights, self._source = model_id, weights, weights.source
        self._model_name, self.layout = config.model_name, Whole(pool, config)
        if weights.named and weights.named[0] == model_id and weights.named[1] != weights.source:
            raise Unidentified(f"model_id {model_id!r} named the weights before they changed: give a new one")

    def identify(self) -> Identity:
        if self._weights.source != self._source:
            raise Unidentified(f"model_id {self._id!r} named the weights before they changed")
        facts = [["sglang", version("sglang"), self._id, self._model_name], *self.layout.facts]
        if isinstance(self._source, Unknown) and self._source.dummy:
            return Identity(json.dumps([*facts, "dummy"]), Names(), f"of dummy weights for {self._id!r}")
        self._weights.named = self._id, self._source
        return Identity(json.dumps(facts), Names(), f"of model_id {self._id!r}")


class ByContent:
    """Follows the weights wherever files vouch for them."""

    def __init__(self, weights: Weights, pool: Any, config: Any) -> None:
        self._weights, self._pool, self._config = weights, pool, config
        self._whole = Whole(pool, config)
        self._checkpoint()
        if flag := next((flag for flag in _NEED_AN_ID if engine.get_context().config_leaf(flag)), None):
            raise _ask_for_id(f"--{flag.replace('_', '-')} is set")
        if pool.layer_num != pool.target_layer_num:
            raise _ask_for_id("the pages also hold a draft model's KV")
        self._model = engine.process_model_config()
        self.layout: Layout = ByHead.of(pool, config, self._model.get_total_num_kv_heads()) or self._whole
        self._adapters = b"".join(
            digest(adapter.lora_id.encode(), *map(str.encode, self._read(adapter.lora_path, "*")))
            for adapter in engine.get_lora().lora_paths or ()
        )

    def identify(self) -> Identity:
        checkpoint, pool, model = self._checkpoint(), self._pool, self._model
        try:
            model_id, unshared = identify(
                "sglang", checkpoint.files, _hf_config(model), model.dtype, pool.dtype, self._facts()
            )
        except ValueError as error:
            raise _ask_for_id(str(error)) from None
        if not checkpoint.is_unchanged():
            raise _ask_for_id("the weights' files have changed since SGLang loaded them")
        name = Model(model_id, self.layout.spec.parts, pool.page_size).name
        names = Names(Namespace().mark(name), self._adapters, pool.page_size, _LEARNT_POOLS * pool.page_num)
        sharing = f"not shared with other engines ({unshared})" if unshared else "shared with other engines"
        return Identity(name, names, f"of the weights {model_id}, {sharing}")

    def _checkpoint(self) -> Checkpoint:
        if isinstance(source := self._weights.source, Unknown):
            raise _ask_for_id(source.why)
        return source

    def _facts(self) -> dict[str, object]:
        """All but the weights and the config that makes this KV unlike the plain model's."""
        flags, model, config = engine.get_model(), self._model, self._config
        facts: dict[str, object] = {
            field.name: getattr(flags, field.name)
            for field in msgspec.structs.fields(ModelFlags)
            if not field.name.startswith(_HARMLESS) and getattr(flags, field.name) != field.default
        }
        facts |= {flag: engine.get_context().config_leaf(flag) or None for flag in _ALSO_SHAPE_KV}
        if flags.load_format == "npcache":
            raise _ask_for_id("--load-format npcache may read an older copy of them")
        if flags.load_format not in _PLAIN_FORMATS:
            facts["load_format"] = flags.load_format
        if self.layout is self._whole:
            facts["layout"] = [version("sglang"), self._pool.storage_format_tag, *self._whole.facts]
        if self._pool.dtype.itemsize == 1:  # which stands for every 8-bit format
            facts["kv_cache_dtype"] = [
                config.model_name.rpartition("-dtype_")[2],
                engine.attention_backends(),
            ]
        if model.quantization:  # at load time, each rank scales its own shard
            stored = getattr(model.hf_config, "quantization_config", None)
            facts["quantization"] = [model.quantization, 1 if stored else config.tp_size]
        if path := flags.quantization_param_path:
            facts["quantization_param_path"] = self._read(Path(path).parent, Path(path).name)
        if flags.trust_remote_code and getattr(model.hf_config, "auto_map", None):
            facts["trust_remote_code"] = digests(sorted(self._checkpoint().files[0].parent.glob("*.py")))
        rope = getattr(model.hf_config, "rope_parameters", None) or {}
        if rope.get("attention_factor") is not None:
            facts["attention_factor"] = "ignored"
        if 0 in (scales := (rope.get("mscale"), rope.get("mscale_all_dim"))) and None not in scales:
            facts["mscale"] = "0 is not taken for none"
        return facts

    def _read(self, folder: str | Path, pattern: str) -> list[str]:
        """The digests of files that SGLang read at its start."""
        if not (files := sorted(filter(Path.is_file, Path(folder).glob(pattern)))):
            raise _ask_for_id(f"{Path(folder, pattern)} matches no local file")
        try:
            return digests(files, loaded_after_s=self._weights.began_s)
        except ValueError as error:
            raise _ask_for_id(str(error)) from None


def _hf_config(model: Any) -> Any:
    """As SGLang runs it, with its overrides, but without the fields that it adds to every config."""
    config = copy.copy(model.hf_config)
    idle = dict.fromkeys(("encoder_only", "language_only", "language_model_only"), False)
    idle |= dict.fromkeys(("v_head_dim", "swa_head_dim", "swa_v_head_dim"), model.head_dim)
    for name, value in (idle | {"context_len": model.context_len}).items():
        if vars(config).get(name) == value:
            delattr(config, name)
    return config


def _ask_for_id(why: str) -> Unidentified:
    return Unidentified(f"'model_id' is required, as the weights cannot be known: {why}")
