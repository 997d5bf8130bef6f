"""A forward pass with kvtier's attention, which reads the pages in place. Its chunks need no padding.

The model gives each layer's new K and V to the cache, and then what that returns to the attention function.
Both are ours. The cache writes, and returns its arguments, by which the attention finds the layer again.
A model that transforms its KV in between, as latent attention does, is given every chunk's whole KV instead.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import DynamicCache

from kvtier.actors.model.interface import ModelSetup
from kvtier.actors.model.step import Indices, Step, bounds_of, ranges, upload
from kvtier.actors.model.transformers.buffers import KVBuffers
from kvtier.actors.model.transformers.forward import ForwardCall, text_positions
from kvtier.actors.model.transformers.layout import CacheField
from kvtier.kernels import attention
from kvtier.kernels.attention import Scoring, Sequences

_NAME = "kvtier"
_NO_LENGTH = 1 << 16
"""The length that the cache reports, as chunks have no common one. A model that uses it fails its trial."""
_LONGEST_MASK = 1 << 20
_USED_ARGUMENTS = ("scaling", "softcap", "s_aux")
# The other known arguments of the attention function are not needed. The window is taken from the mask.
_KNOWN_ARGUMENTS = (*_USED_ARGUMENTS, "dropout", "sliding_window", "position_ids", "logits_to_keep")

_current: ContextVar[_Context] = ContextVar("pass")


class NotPageable(Exception):
    """A model cannot run on kvtier's attention, for the reason that the message gives."""


class _AttentionCall(NamedTuple):
    """The KV that one call of the attention kernel reads."""

    k_pool: Tensor
    v_pool: Tensor
    sequences: Sequences


class _RingStep(NamedTuple):
    """The indices with which a step reads and writes the ring buffers of one size."""

    decodes: Sequences | None
    """Decodes read their rings in place, since the order of keys does not matter to a single query."""
    prefills: Sequences | None
    """Prefills would overwrite what they need, so they read a copy: `past`, then the step's own tokens."""
    past: tuple[Tensor, Tensor]
    kept: Tensor
    """The rows of the step that stay in the rings."""
    places: tuple[Tensor, Tensor]
    """The slot and the offset of each of those rows."""


class PagedPass:
    """Runs a model with kvtier's cache and attention. With `gathers`, the cache returns copies of the KV."""

    def __init__(self, call: ForwardCall, setup: ModelSetup, gathers: bool) -> None:
        self.attend, self.gathers = setup.placement.kernels.attend, gathers
        self.context_length = setup.facts.context_length
        self.windows: dict[nn.Module, int] = {}
        """Each attention module's window. The first pass finds them, and checks all that the model passes."""
        self._call, self._config = call, call.model.config.get_text_config(decoder=True)
        self._shared_cache = _Cache(config=call.model.config)

    def run(self, step: Step, indices: Indices, buffers: KVBuffers) -> Tensor:
        """Run a step. A recurrent model gets one chunk, or decodes in a row each. Others get one long row."""
        kv, rows = self._shared_cache, len(step.counts) if buffers.recurrent else 1
        if buffers.recurrent:
            kv = _Cache(config=self._call.model.config)
            slots = indices.tokens.new_tensor([state.slot for state in step.states])
            if step.starts.any():
                buffers.layout.fill(kv, {field: x[slots] for field, x in buffers.recurrent.items()}, 1)
        inputs = {
            "input_ids": indices.tokens.long().view(rows, -1),
            "position_ids": text_positions(step, indices).view(rows, -1),
            "cache": kv,
            "use_cache": True,
        }
        own, mark = self._config._attn_implementation, _current.set(_Context(self, step, indices, buffers))
        self._config._attn_implementation = {"": _NAME}
        try:
            result = self._call(inputs, indices.wanted)
        finally:
            self._config._attn_implementation = {"": own}
            _current.reset(mark)
        for field, tensor in buffers.recurrent.items():
            tensor[slots] = field.of(kv)
        return result


class _Cache(DynamicCache):
    """A transformers cache that hands K and V to the running pass."""

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        return _current.get().store(layer_idx, key_states, value_states)

    def update_compressed_states(self, *_: Any, **__: Any) -> Tensor:
        raise NotPageable("it has an indexer")

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return _NO_LENGTH

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return query_length, 0


class _Context:
    """The state of one running pass, which the cache and the attention function share."""

    def __init__(self, paged: PagedPass, step: Step, indices: Indices, buffers: KVBuffers) -> None:
        self._paged, self._step, self._indices, self._buffers = paged, step, indices, buffers
        self._is_first = not paged.windows
        self._masks: dict[int, tuple[Tensor, int]] = {}
        # By the id of the K that the model was given, which is kept, so that no other tensor gets that id.
        self._stored: dict[int, tuple[Tensor, Tensor, list[_AttentionCall]]] = {}
        self._rings: dict[int, _RingStep] = {}
        self._end_to_end: list[Sequences] = []

    def mask(self, mask_function: Callable[..., Tensor], q_length: int) -> Tensor | None:
        """In the first pass, return a placeholder mask, by which `attend` learns this function's window."""
        if not self._is_first:
            return None
        marker = self._indices.tokens.new_zeros(1, 1, q_length, q_length, dtype=torch.float32)
        self._masks[id(marker)] = marker, _window(mask_function, self._paged.context_length, marker.device)
        return marker

    def store(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Write a layer's new K and V, and return what the model is to give to its attention."""
        buffers, indices = self._buffers, self._indices
        fields = CacheField(layer, "keys"), CacheField(layer, "values")
        fresh = [x.transpose(1, 2).flatten(0, 1) for x in (k, v)]
        if fields[0] in buffers.rings:
            self._stored[id(k)] = k, v, self._into_rings(fresh, [buffers.rings[field] for field in fields])
            return k, v
        k_pool, v_pool = (buffers.paged[field] for field in fields)
        attention.write_kv(fresh[0], fresh[1], k_pool, v_pool, indices.pages, indices.offsets)
        if self._paged.gathers:
            return self._gathered(k_pool, k.dtype), self._gathered(v_pool, v.dtype)
        self._stored[id(k)] = k, v, [_AttentionCall(k_pool, v_pool, group) for group in indices.groups]
        return k, v

    def attend(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, given: dict[str, Any]
    ) -> Tensor:
        """Attend with `[rows, heads, tokens, dim]`, and return `[rows, tokens, heads, dim]`."""
        stored = self._stored.get(id(k))
        calls = stored[2] if stored and stored[1] is v else self._of_gathered(k, v)
        if self._is_first:
            self._paged.windows[module] = self._checked_window(mask, given, calls)
        scale, cap, sinks = map(given.get, _USED_ARGUMENTS)
        scoring = Scoring(scale, self._paged.windows[module], cap or 0.0, sinks)
        queries = q.transpose(1, 2).flatten(0, 1)
        out = queries.new_empty(*queries.shape[:2], v.shape[-1])
        for call in calls:
            self._paged.attend(queries, *call, out, scoring)
        return out.view(len(q), -1, *out.shape[1:])

    def _checked_window(self, mask: Tensor | None, given: dict[str, Any], calls: list[_AttentionCall]) -> int:
        """Return an attention module's window. Raises NotPageable if its arguments cannot be followed."""
        if id(mask) not in self._masks:
            raise NotPageable("it makes or changes its attention mask itself")
        for name, value in given.items():
            if name not in _KNOWN_ARGUMENTS and not isinstance(value, bool | None):
                raise NotPageable(f"its attention takes {name}")
        window = self._masks[id(mask)][1]
        for ring in self._buffers.rings.values():
            if ring is calls[0].k_pool and ring.shape[2] != (window or self._paged.context_length):
                raise NotPageable("its mask is not the window that its cache keeps")
        return window

    def _gathered(self, pool: Tensor, dtype: torch.dtype) -> Tensor:
        """Return a copy of all chunks' K or V, end to end."""
        by_chunk = [each for group in self._indices.groups for each in attention.gather(pool, group)]
        return (by_chunk[0] if len(by_chunk) == 1 else torch.cat(by_chunk, 1))[None].to(dtype)

    def _of_gathered(self, k: Tensor, v: Tensor) -> list[_AttentionCall]:
        """Plan attention over gathered K and V, which are treated as pools with one token a page."""
        lengths = self._step.starts + self._step.counts
        if not self._paged.gathers or {(len(x), x.shape[2]) for x in (k, v)} != {(1, lengths.sum())}:
            raise NotPageable("its attention is not given what its cache holds")
        if not self._end_to_end:
            starts, table = upload([bounds_of(lengths), np.arange(lengths.sum())], k.device)
            for group in self._indices.groups:
                own, starts = starts[: len(group.lengths)], starts[len(group.lengths) :]
                self._end_to_end.append(replace(group, page_starts=own.clone(), pages=table))
        k_pool, v_pool = (x[0].transpose(0, 1)[:, :, None] for x in (k, v))
        return [_AttentionCall(k_pool, v_pool, group) for group in self._end_to_end]

    def _into_rings(self, fresh: list[Tensor], rings: list[Tensor]) -> list[_AttentionCall]:
        """Write a sliding-window layer's new K and V to its rings, and plan its attention."""
        if (size := rings[0].shape[2]) not in self._rings:
            self._rings[size] = _ring_step(self._step, size, rings[0].device)
        plan, calls = self._rings[size], []
        if plan.decodes:
            calls.append(_AttentionCall(rings[0], rings[1], plan.decodes))
        if plan.prefills:
            pasts = [ring[plan.past[0], :, plan.past[1]] for ring in rings]
            k, v = (torch.cat(pair)[:, :, None] for pair in zip(pasts, fresh, strict=True))
            calls.append(_AttentionCall(k, v, plan.prefills))
        for ring, own in zip(rings, fresh, strict=True):
            attention.write(own[plan.kept] if plan.prefills else own, ring, *plan.places)
        return calls


def _ring_step(step: Step, size: int, device: torch.device) -> _RingStep:
    counts, starts, slots = step.counts, step.starts, np.array([state.slot for state in step.states])
    rows, cut = bounds_of(counts), int(np.cumprod(counts == 1).sum())
    kept, past = np.minimum(counts, size), np.minimum(starts[cut:], size - 1)
    # In the copy, each prefill's tokens are its share of the past, and then its own rows of the step.
    firsts = np.stack([bounds_of(past)[:-1], past.sum() + rows[cut:-1]], 1).ravel()
    lengths = past + counts[cut:]
    copy_table = ranges(firsts, np.stack([past, counts[cut:]], 1).ravel())
    decodes = rows[: cut + 1], np.minimum(starts[:cut] + 1, size), np.arange(cut), slots[:cut]
    prefills = rows[cut:], lengths, bounds_of(lengths)[:-1], copy_table
    past_places = np.repeat(slots[cut:], past), ranges(starts[cut:] - past, past) % size
    places = np.repeat(slots, kept), ranges(starts + counts - kept, kept) % size
    arrays = upload([*decodes, *prefills, *past_places, ranges(rows[1:] - kept, kept), *places], device)
    return _RingStep(
        Sequences(arrays[0], arrays[1], arrays[2], arrays[3], 1) if cut else None,
        Sequences(arrays[4], arrays[5], arrays[6], arrays[7], int(counts.max())) if len(past) else None,
        (arrays[8], arrays[9]),
        arrays[10],
        (arrays[11], arrays[12]),
    )


def _window(mask_function: Callable[..., Tensor], context_length: int, device: torch.device) -> int:
    """Return how many keys a mask lets a query see, or 0 for all. No short trial would show that."""
    length = min(context_length, _LONGEST_MASK)
    keys = torch.arange(length, device=device)
    queries, first = keys[[length - 1, length - 2, length // 2, 0], None], keys[:1]
    seen = mask_function(first, first, queries, keys)
    window = int(seen[0].sum())
    if not seen.equal((keys <= queries) & (keys > queries - window)):
        raise NotPageable("its mask is neither causal nor a sliding window")
    return window % length


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **given: Any
) -> tuple[Tensor, None]:
    return _current.get().attend(module, query, key, value, attention_mask, given), None


def _mask(mask_function: Callable[..., Tensor], q_length: int, **_: Any) -> Tensor | None:
    return _current.get().mask(mask_function, q_length)


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)
