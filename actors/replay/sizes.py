"""How many pages of a model fit into so many bytes, in memory and in a `file` store."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from kvtier.actors.model.config import ModelError
from kvtier.actors.model.facts import ModelFacts
from kvtier.actors.model.files import fetch
from kvtier.backends.file.rows import slot_cost, slots_budget
from kvtier.runtime.config import StorageTuning
from kvtier.runtime.spec import KVSpec, dtype_name
from kvtier.runtime.store.format import Format, Shape

_TOKENS = 8  # the length of the prompt with which a model is traced


def spec_of(model_path: str, revision: str | None, dtype: str, kv_dtype: str) -> KVSpec:
    """Work out a model's KV spec from its config alone. `auto` is the dtype that a server takes on a GPU."""
    folder = fetch(model_path, weights=False, progress=lambda text: None, revision=revision)
    facts = ModelFacts.read(folder, needs_head=False)
    if dtype == "auto":
        dtype = "float16" if facts.dtype == "float16" else "bfloat16"
    kv_dtype = dtype if kv_dtype == "auto" else kv_dtype
    return facts.native.kv_spec(kv_dtype) if facts.native else _traced(folder, facts, dtype, kv_dtype)


def stored_pages(capacity_bytes: int, spec: KVSpec, page_size: int, tuning: StorageTuning) -> int:
    """Return how many pages fit into a `file` store of this capacity, with the codec of `tuning`."""
    form = Format(tuning.model_copy(update={"encryption_key_file": None}), Shape.of(spec, page_size))
    [length] = form.value_lengths([spec.token_bytes * page_size // spec.heads])
    return slots_budget(capacity_bytes) // (spec.heads * slot_cost(length))


def _traced(folder: Path, facts: ModelFacts, dtype: str, kv_dtype: str) -> KVSpec:
    """Find the KV spec by running the model for a few tokens on meta tensors, and inspecting its cache."""
    import transformers

    from kvtier.actors.model.transformers.layout import Layout, with_kv_dtype

    has_vision = facts.image_token_id is not None
    kind: Any = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
    transformers.logging.set_verbosity_error()
    try:
        config = transformers.AutoConfig.from_pretrained(folder)
        with torch.device("meta"), torch.no_grad():
            model = kind.from_config(config, dtype=dtype_name(dtype), attn_implementation="eager")
            kv = transformers.DynamicCache(config=model.config)
            ids = torch.zeros(1, _TOKENS, dtype=torch.long)
            given = model.prepare_inputs_for_generation(
                ids, next_sequence_length=_TOKENS, cache=kv, use_cache=True
            )
            model.eval()(**given)
        return with_kv_dtype(Layout(model.config, kv, _TOKENS).spec, dtype_name(kv_dtype))
    except Exception as error:  # a model may raise anything
        reason = " ".join(str(error).split())
        raise ModelError(
            f"the config of this {facts.architecture} model does not show the size of its KV "
            f"({reason:.200}); give sizes in tokens"
        ) from None
