"""Whether a transformers model can be cached, what its KV looks like, and what identifies it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import getmodule, signature
from typing import Any, NamedTuple

import torch
import transformers
import xxhash
from torch import Tensor
from transformers.cache_utils import DynamicCache

from kvtier.actors.engines.transformers.layout import Layout, Prefix

_PROBE, _OTHER = [5, 6, 7, 8, 9, 10, 11, 12], [5, 13, 14, 15, 16, 17, 18, 19]
_CUT = 5
_WINDOW_MASK = re.compile(r"\w*(sliding|chunked|window)\w*_mask\w*")


class Findings(NamedTuple):
    layout: Layout
    takes_padding: bool
    """Whether a row that is padded on the left gives what it does alone."""


def examine(model: Any) -> Findings:
    """Raises ValueError unless the model can resume from a copy of its cache."""
    try:
        if reason := _objection(model):
            raise ValueError(reason)
        with _evaluating(model):
            return _try_out(model)
    except ValueError as error:
        raise ValueError(f"kvtier cannot cache {type(model).__name__}: {error}") from error


@torch.no_grad()
def advance(model: Any, kv: Any, rows: list[list[int]], count: int, pad: int = 0) -> Tensor:
    """Compute the last `count` tokens of each row, as `generate` would. Returns the last logits."""
    ids = torch.tensor(rows, device=model.device)
    mask = (torch.arange(ids.shape[1], device=model.device) >= pad).long().expand_as(ids)
    given: dict[str, Any] = {"logits_to_keep": 1} if model._supports_logits_to_keep() else {}
    if takes_positions(model):
        given["position_ids"] = positions_of(mask)
    inputs = model.prepare_inputs_for_generation(
        ids, next_sequence_length=count, cache=kv, attention_mask=mask, use_cache=True, **given
    )
    logits: Tensor = model(**inputs, return_dict=True).logits[:, -1]
    return logits


def takes_positions(model: Any) -> bool:
    return "position_ids" in signature(model.forward).parameters


def positions_of(mask: Tensor) -> Tensor:
    return (mask.long().cumsum(-1) - 1).clamp(min=0)


def is_multimodal(model: Any) -> bool:
    return model.config.get_text_config(decoder=True) is not model.config


def _try_out(model: Any) -> Findings:
    """What it computes after a copy of a prefix's cache must be what it computes in one go."""

    def run(tokens: list[int], count: int, kv: Any = None, pad: int = 0) -> tuple[Any, Tensor]:
        kv = DynamicCache(config=model.config) if kv is None else kv
        try:
            return kv, advance(model, kv, [tokens], count, pad)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # a model may raise anything
            raise ValueError(f"it fails to go on from its cache ({type(error).__name__}: {error})") from error

    def agree(first: Tensor, second: Tensor) -> bool:
        """Experts may round by the batch."""
        tolerance = max(1e-3, 4 * torch.finfo(model.dtype).eps)
        return bool((first.float() - second.float()).norm() <= tolerance * first.float().norm())

    def continues(prefix: Prefix, pad: int) -> bool:
        kv = layout.build([prefix], pad + _CUT)
        logits = run([0] * pad + _PROBE, len(_PROBE) - _CUT, kv, pad)[1]
        found = Prefix(
            0, layout.pages_of(kv, 0, pad, len(_PROBE)) or [], layout.states_of(kv, 0, len(_PROBE))
        )
        pairs = zip(layout.firsts(whole), layout.firsts(found), strict=True)
        return all(agree(*pair) for pair in pairs) and (is_rough or agree(expected, logits))

    def goes_on(prefix: Prefix, after: list[int]) -> Tensor:
        run(after, len(after))
        return run(_PROBE, len(_PROBE) - _CUT, layout.build([prefix], _CUT))[1]

    def loses_state(prefix: Prefix) -> bool:
        """Rounding can hide that it ignores a state, or keeps one elsewhere. These trials are exact."""
        if (spoiled := layout.spoiled(prefix)) and not goes_on(spoiled, _OTHER).isnan().any():
            return True
        first, upset = goes_on(prefix, _PROBE), goes_on(prefix, _OTHER)
        return not first.equal(upset) and first.equal(goes_on(prefix, _PROBE))  # if its kernels repeat

    is_rough = model.dtype.itemsize < 4  # then rounding can change a deep layer's choice of experts
    kv, expected = run(_PROBE, len(_PROBE))
    layout = Layout(model.config, kv, len(_PROBE))
    if layout.spec.window and not _masks_windows(model):
        raise ValueError("its cache keeps only a window, but its attention mask has none")
    whole = layout.prefix_of(kv, len(_PROBE))
    prefix = layout.prefix_of(run(_PROBE[:_CUT], _CUT)[0], _CUT)
    other = layout.prefix_of(run(_OTHER, len(_OTHER))[0], len(_OTHER))  # this upsets a state kept elsewhere
    if not all(agree(one[:, 0], two[:, 0]) for one, two in zip(whole.paged, other.paged, strict=True)):
        raise ValueError("its attention is not causal")
    if not continues(prefix, 0) or (is_rough and layout.spec.states and loses_state(prefix)):
        raise ValueError("it computes other results when it goes on from a copy of its cache")
    try:
        return Findings(layout, (takes_positions(model) or not layout.attends) and continues(prefix, 3))
    except ValueError:
        return Findings(layout, False)


def _masks_windows(model: Any) -> bool:
    """If not, what a token sees depends on the chunks. Only a trial as long as the window would show that."""
    sources = {getmodule(type(module)) for module in model.modules()}
    return any(_WINDOW_MASK.fullmatch(name) for source in sources for name in dir(source))


def _objection(model: Any) -> str | None:
    is_plain = isinstance(model, transformers.PreTrainedModel)
    if not is_plain or model._hf_peft_config_loaded:
        return "it is not a plain transformers model; merge any adapter into its weights"
    config = model.config
    if config.is_encoder_decoder or not model.can_generate():
        return "it is not a decoder that generates text"
    if not model._supports_default_dynamic_cache():
        return "it keeps its state in a cache of its own"
    rope = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
    for parameters in (rope, *(each for each in rope.values() if isinstance(each, dict))):
        if "dynamic" in (kind := parameters.get("rope_type", "")) or kind == "longrope":
            return f"with {kind} RoPE a token's keys depend on the length of the whole sequence"
    if any(tensor.is_meta or type(tensor.data) is not Tensor for tensor in _tensors(model).values()):
        return "some of its weights are offloaded or packed, and cannot be read"
    return None


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    try:
        model.eval()
        with torch.autocast(model.device.type, enabled=False):
            yield
    finally:
        for module in training:
            module.training = True


def _tensors(model: Any) -> dict[str, Tensor]:
    """Buffers that are not saved, such as RoPE's frequencies, shape KV too."""
    named = dict(model.named_buffers()) | model.state_dict()
    return {name: tensor for name, tensor in named.items() if isinstance(tensor, Tensor)}


def _description(model: Any) -> str:
    config = {name: value for name, value in model.config.to_dict().items() if name != "_name_or_path"}
    return json.dumps([type(model).__name__, transformers.__version__, config], sort_keys=True, default=str)


def fingerprint(model: Any) -> str:
    """Of the weights' content and dtype, the config, and the code that reads them."""
    digest = xxhash.xxh3_128(_description(model).encode())
    for name, tensor in sorted(_tensors(model).items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return f"transformers/{digest.hexdigest()}"


def version(model: Any) -> object:
    """Cheap, and different once the config is edited or torch has replaced or written to a weight."""
    weights = [(each.data_ptr(), each.is_inference() or each._version) for each in model.parameters()]
    return _description(model), weights
