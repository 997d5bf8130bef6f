"""Finds out whether a transformers model can be cached, and what its KV looks like, by running it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import getmodule, signature
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

from kvtier.actors.model.transformers.layout import Layout, Prefix

_PROBE, _OTHER = [5, 6, 7, 8, 9, 10, 11, 12], [5, 13, 14, 15, 16, 17, 18, 19]
_CUT = 5
_WINDOW_MASK = re.compile(r"\w*(sliding|chunked|window)\w*_mask\w*")


class Findings(NamedTuple):
    """What the trial has found out about a model."""

    layout: Layout
    takes_padding: bool
    """Whether a row that is padded on the left gives what it does alone."""


def examine(model: Any, one_by_one: bool = False) -> Findings:
    """Try a model out. Raises ValueError unless it can resume from a copy of its cache.

    With `one_by_one`, it need do so only one token at a time.
    """
    if model.config.is_encoder_decoder or not model.can_generate():
        raise ValueError("it is not a decoder that generates text")
    if not model._supports_default_dynamic_cache():
        raise ValueError("it keeps its state in a cache of its own")
    with evaluating(model):
        return _try_out(model, one_by_one)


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


def _try_out(model: Any, one_by_one: bool) -> Findings:
    """Check that what a model computes after a copy of a prefix's cache is what it computes in one go."""

    def run(tokens: list[int], count: int, kv: Any = None, pad: int = 0) -> tuple[Any, Tensor]:
        kv = DynamicCache(config=model.config) if kv is None else kv
        try:
            if one_by_one and count < len(tokens):
                for end in range(len(tokens) - count + 1, len(tokens)):
                    advance(model, kv, [tokens[:end]], 1, pad)
                count = 1
            return kv, advance(model, kv, [tokens], count, pad)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # a model may raise anything
            raise ValueError(f"it fails to go on from its cache ({type(error).__name__}: {error})") from error

    def agree(first: Tensor, second: Tensor) -> bool:
        """Compare with a tolerance, since the rounding in a layer of experts depends on the batch."""
        tolerance = max(1e-3, 4 * torch.finfo(model.dtype).eps)
        return bool((first.float() - second.float()).norm() <= tolerance * first.float().norm())

    def continues(prefix: Prefix, pad: int) -> bool:
        """Return whether the rest of the probe, computed after this prefix and padding, is right."""
        kv = layout.build([prefix], pad + _CUT)
        logits = run([0] * pad + _PROBE, len(_PROBE) - _CUT, kv, pad)[1]
        paged = layout.pages_of(kv, 0, pad, len(_PROBE)) or []
        found = Prefix(0, paged, layout.states_of(kv, 0, len(_PROBE)))
        pairs = zip(layout.firsts(whole), layout.firsts(found), strict=True)
        return all(agree(*pair) for pair in pairs) and (is_16_bit or agree(expected, logits))

    def resume(prefix: Prefix, after: list[int]) -> Tensor:
        """Run another prompt, and then return the logits of the probe, resumed from this prefix."""
        run(after, len(after))
        return run(_PROBE, len(_PROBE) - _CUT, layout.build([prefix], _CUT))[1]

    def loses_state(prefix: Prefix) -> bool:
        """Test exactly whether it ignores a state or keeps one elsewhere, which rounding can hide."""
        if (spoiled := layout.with_nan_states(prefix)) and not resume(spoiled, _OTHER).isnan().any():
            return True
        first, second = resume(prefix, _PROBE), resume(prefix, _OTHER)
        return not first.equal(second) and first.equal(resume(prefix, _PROBE))  # if its kernels repeat

    is_16_bit = model.dtype.itemsize < 4  # then rounding can change a deep layer's choice of experts
    kv, expected = run(_PROBE, len(_PROBE))
    layout = Layout(model.config, kv, len(_PROBE))
    if layout.spec.window and not _masks_windows(model):
        raise ValueError("its cache keeps only a window, but its attention mask has none")
    whole = layout.prefix_of(kv, len(_PROBE))
    prefix = layout.prefix_of(run(_PROBE[:_CUT], _CUT)[0], _CUT)
    other = layout.prefix_of(run(_OTHER, len(_OTHER))[0], len(_OTHER))  # overwrites any state kept elsewhere
    if not all(agree(one[:, 0], two[:, 0]) for one, two in zip(whole.paged, other.paged, strict=True)):
        raise ValueError("its attention is not causal")
    if not continues(prefix, 0) or (is_16_bit and layout.spec.states and loses_state(prefix)):
        raise ValueError("it computes other results when it goes on from a copy of its cache")
    try:
        return Findings(layout, (takes_positions(model) or not layout.attends) and continues(prefix, 3))
    except ValueError:
        return Findings(layout, False)


def _masks_windows(model: Any) -> bool:
    """Return whether the model's code masks windows. If not, what a token sees depends on the chunks.

    Only a trial as long as the window would show that, so the code's names are searched.
    """
    sources = {getmodule(type(module)) for module in model.modules()}
    return any(_WINDOW_MASK.fullmatch(name) for source in sources for name in dir(source))


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Put the model in eval mode without autocast, and afterwards restore each module's mode."""
    training = [module for module in model.modules() if module.training]
    try:
        model.eval()
        with torch.autocast(model.device.type, enabled=False):
            yield
    finally:
        for module in training:
            module.training = True
