"""Has transformers load a model, and fingerprints it."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.utils.import_utils import is_accelerate_available

from kvtier.actors.model.config import ModelError, model_errors
from kvtier.actors.model.files import file_digest, reading_weights
from kvtier.actors.model.interface import ModelSetup
from kvtier.actors.model.linear import COPY_UP_TO_BYTES, Linear, linear

_DUMMY_SEED = 0
_LABELS = ("_name_or_path", "transformers_version", "dtype", "torch_dtype", "eos_token_id", "use_cache")


def load(folder: Path, setup: ModelSetup, is_dummy: bool) -> tuple[Any, str]:
    """Return the model on its device, and its fingerprint. A change to that orphans all stored pages."""
    transformers.logging.disable_progress_bar()
    # Otherwise a layer that has a kernel on the hub may download that code when it first runs.
    os.environ.setdefault("USE_HUB_KERNELS", "YES" if setup.options.trust_remote_code else "NO")
    failure = f"transformers cannot load {folder}"
    with model_errors(failure):
        saved = transformers.PreTrainedConfig.get_config_dict(folder)[0]
        if is_dummy:
            model, content = _dummy(folder, setup), ["dummy", torch.__version__, setup.placement.device.type]
        else:
            with reading_weights(folder) as (_, digests), model_errors(failure):
                model, content = _read(folder, setup, saved), list(digests)
        if model._hf_peft_config_loaded:  # With peft installed, transformers applies a folder's own adapter.
            content += map(file_digest, sorted(folder.glob("adapter_*.*")))
        if setup.options.trust_remote_code:
            content += map(file_digest, sorted(folder.glob("*.py")))
    model.eval().requires_grad_(False)
    if setup.placement.device.type == "cpu" and setup.ranks.size == 1:
        _prepack(model)
    # Another release of transformers may lay the same model's keys out otherwise.
    facts = [
        [type(model).__name__, transformers.__version__, content, setup.ranks.tp_size],
        [str(setup.placement.dtype), setup.placement.kv_dtype],
        {name: value for name, value in saved.items() if name not in (*_LABELS, "_commit_hash")},
        setup.placement.device.type if "quantization_config" in saved else "",  # a CPU may dequantize
    ]
    if setup.facts.rope_limit_moved:  # without this entry, a store may have pages from beyond the limit
        facts.append(["rope limit", setup.facts.longest_context])
    return model, xxhash.xxh3_128_hexdigest(json.dumps(facts, sort_keys=True).encode())


def _auto_class(setup: ModelSetup) -> Any:
    has_vision = setup.facts.image_token_id is not None
    return transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM


def _dummy(folder: Path, setup: ModelSetup) -> Any:
    if setup.ranks.size > 1:
        raise ModelError("--load-format dummy with --tp-size needs the native implementation")
    trust = {"trust_remote_code": setup.options.trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(folder, **trust)
    torch.manual_seed(_DUMMY_SEED)
    with setup.placement.device:
        return _auto_class(setup).from_config(config, dtype=setup.placement.dtype, **trust)


def _read(folder: Path, setup: ModelSetup, saved: dict[str, Any]) -> Any:
    device, tp_size = setup.placement.device, setup.ranks.tp_size
    where: dict[str, Any] = {}
    if tp_size > 1:
        os.environ["LOCAL_RANK"] = str(device.index or 0)  # the card that transformers takes
        where["distributed_config"] = transformers.DistributedConfig(tp_size=tp_size)
    elif device.type == "cuda" and is_accelerate_available():
        where["device_map"] = device  # or the weights pass through host memory
    is_built_in = saved.get("attn_implementation") in (None, "eager", "sdpa")  # others may come from the hub
    model, report = _auto_class(setup).from_pretrained(
        folder,
        dtype=setup.placement.dtype,
        trust_remote_code=setup.options.trust_remote_code,
        output_loading_info=True,
        use_kernels=False,  # which would replace layers by code from the hub
        **({} if is_built_in else {"attn_implementation": None}),
        **where,
    )
    head = model.get_output_embeddings() if setup.options.embeds else None
    unused = tuple(f"{name}." for name, module in model.named_modules() if module is head)
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith(unused)):
        raise ModelError(f"the weights in {folder} lack {missing[0]}")
    if tp_size > 1 and not model.supports_tp_plan:
        raise ModelError(f"transformers has no tensor-parallel plan for {type(model).__name__}")
    if tp_size > 1 and model.device != device:
        raise ModelError(f"transformers splits this model over {model.device.type}, not {device.type}")
    if device.type == "cpu":
        for tensor in (*model.parameters(), *model.buffers()):
            if type(tensor.data) is Tensor and not tensor.untyped_storage().resizable():
                tensor.data = tensor.data.clone()  # it maps the file, which may be overwritten
    return model if where else model.to(device)


def _prepack(model: Any) -> None:
    """Pack the linear layers for the CPU. The weights stay too, since a model's code may read them."""
    if sum(weight.nbytes for weight in model.parameters()) > COPY_UP_TO_BYTES:
        return
    for module in model.modules():
        if type(module) in (nn.Linear, Conv1D) and type(module.weight.data) is Tensor:
            weight = module.weight.data if type(module) is nn.Linear else module.weight.data.T.contiguous()
            module.forward = _of_any_shape(linear(weight, module.bias, may_copy=True), *weight.shape)


def _of_any_shape(product: Linear, outputs: int, inputs: int) -> Linear:
    """Wrap a product of matrices so that it takes any leading axes."""

    def forward(x: Tensor) -> Tensor:
        if not x.numel():  # as for an expert that no token chose
            return x.new_empty(*x.shape[:-1], outputs)
        return product(x.reshape(-1, inputs)).view(*x.shape[:-1], outputs)

    return forward
