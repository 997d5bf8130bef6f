"""A pass with kvtier's attention, which reads the pages where they lie. Its chunks need no padding.

The model gives each layer's new K and V to the cache, and then what that returns to the attention function.
Both are ours. The cache writes, and returns its arguments, by which the attention finds the layer again.
A model that transforms its KV in between, as latent attention does, is given every chunk's whole KV instead.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import DynamicCache

from kvtier.actors.model.step import Indices, Step, bounds_of, ranges, upload
from kvtier.actors.model.transformers.calling import Caller, text_positions
from kvtier.actors.model.transformers.homes import Homes
from kvtier.actors.model.transformers.layout import Slot
from kvtier.kernels import attention
from kvtier.kernels.attention import Scoring, Sequences

_NAME = "kvtier"
_NO_LENGTH = 1 << 16
"""Chunks have no common length. A model that goes by this one gives wrong results in its trial."""
_LONGEST_MASK = 1 << 20
_HEEDED = ("scaling", "softcap", "s_aux")
_HARMLESS = ("dropout", "sliding_window", "position_ids", "logits_to_keep")  # the mask gives the window

_current: ContextVar[_Pass] = ContextVar("pass")


class Unfit(Exception):
    """Why a model cannot run on this attention."""


class _Work(NamedTuple):
    k_pool: Tensor
    v_pool: Tensor
    sequences: Sequences


class _RingStep(NamedTuple):
    """What a step does to the rings of one size."""

    decodes: Sequences | None
    """They read their rings. Order does not matter to a single query."""
    prefills: Sequences | None
    """They would overwrite what they need, so they read a copy: `past`, and then the step's own tokens."""
    past: tuple[Tensor, Tensor]
    kept: Tensor
    places: tuple[Tensor, Tensor]


class Paged:
    def __init__(self, call: Caller, attend: Callable[..., None], context_length: int, gathers: bool) -> None:
        self.attend, self.gathers, self.context_length = attend, gathers, context_length
        self.windows: dict[nn.Module, int] = {}
        """Of each attention module. The first pass finds them, and checks all that the model passes."""
        self._call, self._config = call, call.model.config.get_text_config(decoder=True)
        self._shared_cache = _Cache(config=call.model.config)

    def run(self, step: Step, indices: Indices, homes: Homes) -> Tensor:
        """A recurrent model runs one chunk or only decodes, a row for each. Others run all in one row."""
        kv, rows = self._shared_cache, len(step.counts) if homes.recurrent else 1
        if homes.recurrent:
            kv, slots = (
                _Cache(config=self._call.model.config),
                indices.tokens.new_tensor([s.slot for s in step.states]),
            )
            if step.starts.any():
                homes.layout.fill(kv, {slot: tensor[slots] for slot, tensor in homes.recurrent.items()}, 1)
        inputs = {
            "input_ids": indices.tokens.long().view(rows, -1),
            "position_ids": text_positions(step, indices).view(rows, -1),
            "cache": kv,
            "use_cache": True,
        }
        own, mark = self._config._attn_implementation, _current.set(_Pass(self, step, indices, homes))
        self._config._attn_implementation = {"": _NAME}
        try:
            result = self._call(inputs, indices.wanted)
        finally:
            self._config._attn_implementation = {"": own}
            _current.reset(mark)
        for slot, tensor in homes.recurrent.items():
            tensor[slots] = slot.of(kv)
        return result


class _Cache(DynamicCache):
    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        return _current.get().store(layer_idx, key_states, value_states)

    def update_compressed_states(self, *_: Any, **__: Any) -> Tensor:
        raise Unfit("it has an indexer")

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return _NO_LENGTH

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return query_length, 0


class _Pass:
    def __init__(self, paged: Paged, step: Step, indices: Indices, homes: Homes) -> None:
        self._paged, self._step, self._indices, self._homes = paged, step, indices, homes
        self._is_first = not paged.windows
        self._masks: dict[int, tuple[Tensor, int]] = {}
        # By the id of the K that the model was given, which is kept, so that no other tensor gets that id.
        self._stored: dict[int, tuple[Tensor, Tensor, list[_Work]]] = {}
        self._rings: dict[int, _RingStep] = {}
        self._end_to_end: list[Sequences] = []

    def mask(self, mask_function: Callable[..., Tensor], q_length: int) -> Tensor | None:
        """In the first pass, a token by which to know the window that this function allows."""
        if not self._is_first:
            return None
        token = self._indices.tokens.new_zeros(1, 1, q_length, q_length, dtype=torch.float32)
        self._masks[id(token)] = token, _window(mask_function, self._paged.context_length, token.device)
        return token

    def store(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        homes, indices, slots = self._homes, self._indices, (Slot(layer, "keys"), Slot(layer, "values"))
        fresh = [x.transpose(1, 2).flatten(0, 1) for x in (k, v)]
        if slots[0] in homes.rings:
            self._stored[id(k)] = k, v, self._into_rings(fresh, [homes.rings[slot] for slot in slots])
            return k, v
        k_pool, v_pool = (homes.paged[slot] for slot in slots)
        attention.write_kv(fresh[0], fresh[1], k_pool, v_pool, indices.pages, indices.offsets)
        if self._paged.gathers:
            return self._gathered(k_pool, k.dtype), self._gathered(v_pool, v.dtype)
        self._stored[id(k)] = k, v, [_Work(k_pool, v_pool, group) for group in indices.groups]
        return k, v

    def attend(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, given: dict[str, Any]
    ) -> Tensor:
        """Takes `[rows, heads, tokens, dim]`, and gives `[rows, tokens, heads, dim]`."""
        if id(k) in self._stored and self._stored[id(k)][1] is v:
            works = self._stored[id(k)][2]
        else:
            works = self._of_gathered(k, v)
        if self._is_first:
            self._paged.windows[module] = self._checked_window(mask, given, works)
        scale, cap, sinks = map(given.get, _HEEDED)
        scoring = Scoring(scale, self._paged.windows[module], cap or 0.0, sinks)
        queries = q.transpose(1, 2).flatten(0, 1)
        out = queries.new_empty(*queries.shape[:2], v.shape[-1])
        for work in works:
            self._paged.attend(queries, *work, out, scoring)
        return out.view(len(q), -1, *out.shape[1:])

    def _checked_window(self, mask: Tensor | None, given: dict[str, Any], works: list[_Work]) -> int:
        if id(mask) not in self._masks:
            raise Unfit("it makes or changes its attention mask itself")
        for name, value in given.items():
            if name not in (*_HEEDED, *_HARMLESS) and not (value is None or isinstance(value, bool)):
                raise Unfit(f"its attention takes {name}")
        window = self._masks[id(mask)][1]
        for ring in self._homes.rings.values():
            if ring is works[0].k_pool and ring.shape[2] != (window or self._paged.context_length):
                raise Unfit("its mask is not the window that its cache keeps")
        return window

    def _gathered(self, pool: Tensor, dtype: torch.dtype) -> Tensor:
        by_chunk = [each for group in self._indices.groups for each in attention.gather(pool, group)]
        return (by_chunk[0] if len(by_chunk) == 1 else torch.cat(by_chunk, 1))[None].to(dtype)

    def _of_gathered(self, k: Tensor, v: Tensor) -> list[_Work]:
        """They are pools of one token a page."""
        lengths = self._step.starts + self._step.counts
        if not self._paged.gathers or {(len(x), x.shape[2]) for x in (k, v)} != {(1, lengths.sum())}:
            raise Unfit("its attention is not given what its cache holds")
        if not self._end_to_end:
            starts, table = upload([bounds_of(lengths), np.arange(lengths.sum())], k.device)
            for group in self._indices.groups:
                own, starts = starts[: len(group.lengths)], starts[len(group.lengths) :]
                self._end_to_end.append(
                    Sequences(group.query_starts, group.lengths, own.clone(), table, group.longest_query)
                )
        k_pool, v_pool = (x[0].transpose(0, 1)[:, :, None] for x in (k, v))
        return [_Work(k_pool, v_pool, group) for group in self._end_to_end]

    def _into_rings(self, fresh: list[Tensor], rings: list[Tensor]) -> list[_Work]:
        if (size := rings[0].shape[2]) not in self._rings:
            self._rings[size] = _ring_step(self._step, size, rings[0].device)
        plan, works = self._rings[size], []
        if plan.decodes:
            works.append(_Work(rings[0], rings[1], plan.decodes))
        if plan.prefills:
            k, v = (
                torch.cat([ring[plan.past[0], :, plan.past[1]], own])[:, :, None]
                for ring, own in zip(rings, fresh, strict=True)
            )
            works.append(_Work(k, v, plan.prefills))
        for ring, own in zip(rings, fresh, strict=True):
            attention.write(own[plan.kept] if plan.prefills else own, ring, *plan.places)
        return works


def _ring_step(step: Step, size: int, device: torch.device) -> _RingStep:
    counts, starts, slots = step.counts, step.starts, np.array([state.slot for state in step.states])
    rows, cut = bounds_of(counts), int(np.cumprod(counts == 1).sum())
    kept, past = np.minimum(counts, size), np.minimum(starts[cut:], size - 1)
    # In the copy, each prefill's tokens are its share of the past, and then its own rows of the step.
    firsts = np.stack([bounds_of(past)[:-1], past.sum() + rows[cut:-1]], 1).ravel()
    lengths = past + counts[cut:]
    arrays = upload(
        [
            *(rows[: cut + 1], np.minimum(starts[:cut] + 1, size), np.arange(cut), slots[:cut]),
            *(
                rows[cut:],
                lengths,
                bounds_of(lengths)[:-1],
                ranges(firsts, np.stack([past, counts[cut:]], 1).ravel()),
            ),
            *(np.repeat(slots[cut:], past), ranges(starts[cut:] - past, past) % size),
            *(
                ranges(rows[1:] - kept, kept),
                np.repeat(slots, kept),
                ranges(starts + counts - kept, kept) % size,
            ),
        ],
        device,
    )
    return _RingStep(
        Sequences(arrays[0], arrays[1], arrays[2], arrays[3], 1) if cut else None,
        Sequences(arrays[4], arrays[5], arrays[6], arrays[7], int(counts.max())) if len(past) else None,
        (arrays[8], arrays[9]),
        arrays[10],
        (arrays[11], arrays[12]),
    )


def _window(mask_function: Callable[..., Tensor], context_length: int, device: torch.device) -> int:
    """How many keys a query sees, or 0 for all. No short trial would show that."""
    length = min(context_length, _LONGEST_MASK)
    keys = torch.arange(length, device=device)
    queries, first = keys[[length - 1, length - 2, length // 2, 0], None], keys[:1]
    seen = mask_function(first, first, queries, keys)
    window = int(seen[0].sum())
    if not seen.equal((keys <= queries) & (keys > queries - window)):
        raise Unfit("its mask is neither causal nor a sliding window")
    return window % length


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **given: Any
) -> tuple[Tensor, None]:
    return _current.get().attend(module, query, key, value, attention_mask, given), None


def _mask(mask_function: Callable[..., Tensor], q_length: int, **_: Any) -> Tensor | None:
    return _current.get().mask(mask_function, q_length)


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)
