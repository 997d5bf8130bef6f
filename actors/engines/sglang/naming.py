"""What SGLang's pages are stored under: the user's `model_id`, or else the content of the weights."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
from sglang.srt import runtime_context as engine
from sglang.srt.arg_groups.fields.model import Model as ModelFlags

from kvtier.actors.engines.identity import digests, identify, require_unchanged
from kvtier.actors.engines.sglang.layouts import Whole, dtype_label, portable_layout
from kvtier.actors.engines.sglang.names import PageNames
from kvtier.actors.engines.sglang.weights import UnknownWeights, WeightWatch
from kvtier.runtime.keys import ModelIdentity, digest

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
_READ_OTHER_WEIGHTS = ("modelopt_checkpoint_restore_path", "kt_weight_path")
_HIDES_TOKENS = "disaggregation_decode_enable_offload_kvcache"  # It stores pages whose tokens are not seen.


@contextmanager
def _asking_for_id() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise ValueError(f"'model_id' is required, as the weights cannot be known: {error}") from None


class ById:
    """Names pages by a `model_id`, which stands for the weights that SGLang holds when it is given."""

    def __init__(self, weights: WeightWatch, whole: Whole, config: Any, model_id: str) -> None:
        self._weights, self.layout, self._model_name, self._id = weights, whole, config.model_name, model_id
        self._source = weights.source

    def identify(self) -> PageNames:
        """Raise ValueError if the weights have changed since this id was given."""
        source, (last_id, last_source) = self._weights.source, self._weights.named
        if source != self._source or (last_id == self._id and last_source != source):
            raise ValueError(f"model_id {self._id!r} named the weights before they changed: give a new one")
        facts = [["sglang", version("sglang"), self._id, self._model_name], *self.layout.facts]
        if isinstance(source, UnknownWeights) and source.are_dummy:
            return PageNames(json.dumps([*facts, "dummy"]), f"of dummy weights for {self._id!r}")
        self._weights.named = self._id, source
        return PageNames(json.dumps(facts), f"of model_id {self._id!r}")


class ByContent:
    """Names pages by the files that SGLang has loaded, and so follows its updates from disk."""

    @_asking_for_id()
    def __init__(self, weights: WeightWatch, whole: Whole, config: Any) -> None:
        self._weights, self._whole, self._config = weights, whole, config
        weights.files()
        for flag in filter(engine.get_context().config_leaf, (*_READ_OTHER_WEIGHTS, _HIDES_TOKENS)):
            raise ValueError(f"--{flag.replace('_', '-')} is set")
        if engine.get_model().load_format == "npcache":
            raise ValueError("--load-format npcache may read an older copy of them")
        if whole.pool.layer_num != whole.pool.target_layer_num:
            raise ValueError("the pages also hold a draft model's KV")
        self._model = engine.process_model_config()
        self.layout = portable_layout(whole, config, self._model.get_total_num_kv_heads())
        self._adapters = b"".join(
            digest(adapter.lora_id.encode(), *map(str.encode, self._read(adapter.lora_path, "*")))
            for adapter in engine.get_lora().lora_paths or ()
        )

    @_asking_for_id()
    def identify(self) -> PageNames:
        """Raise ValueError unless the weights that SGLang now holds are known."""
        files, pool, config = self._weights.files(), self._whole.pool, _hf_config(self._model)
        model_id, unshared = identify("sglang", files, config, self._model.dtype, pool.dtype, self._facts())
        self._weights.files()  # They may have changed while they were hashed.
        sharing = f"not shared with other engines ({unshared})" if unshared else "shared with other engines"
        name = ModelIdentity(model_id, self.layout.spec.parts, pool.page_size).name
        return PageNames(name, f"of the weights {model_id}, {sharing}", self._adapters, pool, model_id)

    def _facts(self) -> dict[str, object]:
        """Return all but the weights and the config that makes this KV unlike the plain model's."""
        flags, model, config, pool = engine.get_model(), self._model, self._config, self._whole.pool
        facts: dict[str, object] = {
            field.name: getattr(flags, field.name)
            for field in msgspec.structs.fields(ModelFlags)
            if not field.name.startswith(_HARMLESS) and getattr(flags, field.name) != field.default
        }
        facts |= {flag: engine.get_context().config_leaf(flag) or None for flag in _ALSO_SHAPE_KV}
        if flags.load_format not in _PLAIN_FORMATS:
            facts["load_format"] = flags.load_format
        if self.layout is self._whole:
            facts["layout"] = [version("sglang"), pool.storage_format_tag, *self._whole.facts]
        if pool.dtype.itemsize == 1:  # Bytes stand for every 8-bit format.
            facts["kv_cache_dtype"] = [dtype_label(config), engine.attention_backends()]
        if model.quantization:  # If it quantizes as it loads, each rank scales its own shard.
            stored = getattr(model.hf_config, "quantization_config", None)
            facts["quantization"] = [model.quantization, 1 if stored else config.tp_size]
        if path := flags.quantization_param_path:
            facts["quantization_param_path"] = self._read(Path(path).parent, Path(path).name)
        if flags.trust_remote_code and getattr(model.hf_config, "auto_map", None):
            facts["trust_remote_code"] = digests(sorted(self._weights.files()[0].parent.glob("*.py")))
        # In these two cases SGLang rotates keys otherwise than transformers does.
        rope = getattr(model.hf_config, "rope_parameters", None) or {}
        if rope.get("attention_factor") is not None:
            facts["attention_factor"] = "ignored"
        if 0 in (scales := (rope.get("mscale"), rope.get("mscale_all_dim"))) and None not in scales:
            facts["mscale"] = "0 is not taken for none"
        return facts

    def _read(self, folder: str | Path, pattern: str) -> list[str]:
        """Return the digests of files that SGLang read at its start."""
        if not (content := digests(files := sorted(filter(Path.is_file, Path(folder).glob(pattern))))):
            raise ValueError(f"{Path(folder, pattern)} matches no local file")
        require_unchanged(files, self._weights.began_s)
        return content


def _hf_config(model: Any) -> Any:
    """Return the config with SGLang's overrides, but without the fields that it adds to every config."""
    config = copy.copy(model.hf_config)
    idle = dict.fromkeys(("encoder_only", "language_only", "language_model_only"), False)
    idle |= dict.fromkeys(("v_head_dim", "swa_head_dim", "swa_v_head_dim"), model.head_dim)
    for name, value in (idle | {"context_len": model.context_len}).items():
        if vars(config).get(name) == value:
            delattr(config, name)
    return config
