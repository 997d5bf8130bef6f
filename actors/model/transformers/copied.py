"""A forward pass with the model's own attention, over a copy of the cached KV.

Every model that can be cached can run this way. A pass has one chunk, or several left-padded decodes.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicSlidingWindowLayer

from kvtier.actors.model.step import Indices, Step
from kvtier.actors.model.transformers.buffers import KVBuffers
from kvtier.actors.model.transformers.forward import ForwardCall, text_positions
from kvtier.actors.model.transformers.layout import Prefix
from kvtier.actors.model.transformers.trial import takes_positions
from kvtier.kernels import attention


class CopiedPass:
    """Copies each chunk's KV into a transformers cache, runs the model, and copies the new KV back."""

    def __init__(self, call: ForwardCall, one_by_one: bool) -> None:
        """`one_by_one` is for a model that carries its state only into a chunk of one token."""
        self._one_by_one = one_by_one
        self._call, self._takes_positions = call, takes_positions(call.model)

    def run(self, step: Step, indices: Indices, buffers: KVBuffers) -> Tensor:
        layout, starts, count = buffers.layout, step.starts.tolist(), int(step.counts[0])
        columns = max(starts)
        kv: Any = layout.build(self._prefixes(step, indices, buffers), columns)
        for field in buffers.paged:  # a window as long as the context would drop a token of this chunk
            layer = kv.layers[field.layer] if field.layer < len(kv.layers) else None
            if isinstance(layer, DynamicSlidingWindowLayer) and count >= layer.sliding_window:
                layer.activate_past_recording()
        if self._one_by_one and columns and count > 1:
            rows = self._token_by_token(step, indices, kv)
        else:
            rows = self._call(self._inputs(step, indices, kv), indices.wanted)
        fresh = [layout.fresh_of(kv, row, start, count) for row, start in enumerate(starts)]
        for pool, *by_row in zip(buffers.paged.values(), *fresh, strict=True):
            attention.write(torch.cat(by_row, 1).transpose(0, 1), pool, indices.pages, indices.offsets)
        for row, state in enumerate(step.states):
            end = starts[row] + count
            buffers.slots.write(state.slot, end, layout.states_of(kv, row, end))
        return rows

    def _token_by_token(self, step: Step, indices: Indices, kv: Any) -> Tensor:
        rows, count = [], len(step.tokens)
        for at in range(count):
            one = replace(step, counts=step.counts // count, starts=step.starts + at)
            own = replace(indices, tokens=indices.tokens[at, None], positions=indices.positions[at, None])
            rows.append(self._call(self._inputs(one, own, kv))[: int(at >= count - step.wanted[0])].clone())
        return torch.cat(rows)

    def _prefixes(self, step: Step, indices: Indices, buffers: KVBuffers) -> list[Prefix]:
        """Gather what each chunk's request has computed before it."""
        if not step.starts.any():
            return [Prefix()]
        (sequences,), prefixes = indices.groups, []
        parts = [attention.gather(pool, sequences) for pool in buffers.paged.values()]
        for row, start in enumerate(step.starts.tolist()):
            typed = zip(parts, buffers.layout.paged_dtypes, strict=True)
            states = buffers.slots.read(step.states[row].slot, start) if step.states else []
            prefixes.append(Prefix(start, [part[row][:, :start].to(dtype) for part, dtype in typed], states))
        return prefixes

    def _inputs(self, step: Step, indices: Indices, kv: Any) -> dict[str, Any]:
        """Make the model's arguments as `generate` would, with zeros for the ids of the cached tokens."""
        rows, count, columns = len(step.counts), int(step.counts[0]), int(step.starts.max())
        ids = torch.nn.functional.pad(indices.tokens.long().view(rows, count), (columns, 0))
        pads = torch.from_numpy(columns - step.starts).to(ids.device)
        mask = (torch.arange(columns + count, device=ids.device) >= pads[:, None]).long()
        given: dict[str, Any] = {}
        if self._takes_positions:
            given["position_ids"] = text_positions(step, indices).view(rows, count)
        if image_embeds := step.covering_image_embeds:
            given |= image_embeds.inputs(columns, columns + count)
        inputs: dict[str, Any] = self._call.model.prepare_inputs_for_generation(
            ids, next_sequence_length=count, cache=kv, attention_mask=mask, use_cache=True, **given
        )
        inputs.pop("logits_to_keep", None)
        return inputs
