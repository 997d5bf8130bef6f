"""A pass with the model's own attention, over a copy of what is cached. Every cacheable model takes it.

It runs one chunk, or several decodes, which are padded on the left.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicSlidingWindowLayer

from kvtier.actors.model.step import Indices, Step
from kvtier.actors.model.transformers.calling import Caller, text_positions
from kvtier.actors.model.transformers.homes import Homes
from kvtier.actors.model.transformers.layout import Prefix
from kvtier.actors.model.transformers.trial import takes_positions
from kvtier.kernels import attention


class Copied:
    def __init__(self, call: Caller, one_by_one: bool) -> None:
        """Some models carry their state only into a chunk of one token."""
        self._one_by_one = one_by_one
        self._call, self._takes_positions = call, takes_positions(call.model)

    def run(self, step: Step, indices: Indices, homes: Homes) -> Tensor:
        layout, starts, count = homes.layout, step.starts.tolist(), int(step.counts[0])
        columns = max(starts)
        kv: Any = layout.build(self._prefixes(step, indices, homes), columns)
        for slot in homes.paged:  # a window that is as long as the context would drop a token of this chunk
            layer = kv.layers[slot.layer] if slot.layer < len(kv.layers) else None
            if isinstance(layer, DynamicSlidingWindowLayer) and count >= layer.sliding_window:
                layer.activate_past_recording()
        if self._one_by_one and columns and count > 1:
            rows = self._token_by_token(step, indices, kv)
        else:
            rows = self._call(self._inputs(step, indices, kv), indices.wanted)
        fresh = zip(
            *(layout.fresh_of(kv, row, start, count) for row, start in enumerate(starts)), strict=True
        )
        for pool, by_row in zip(homes.paged.values(), fresh, strict=True):
            attention.write(torch.cat(by_row, 1).transpose(0, 1), pool, indices.pages, indices.offsets)
        for row, state in enumerate(step.states):
            end = starts[row] + count
            homes.slots.write(state.slot, end, layout.states_of(kv, row, end))
        return rows

    def _token_by_token(self, step: Step, indices: Indices, kv: Any) -> Tensor:
        rows, count = [], len(step.tokens)
        for at in range(count):
            one = replace(step, counts=step.counts // count, starts=step.starts + at)
            own = replace(
                indices, tokens=indices.tokens[at : at + 1], positions=indices.positions[at : at + 1]
            )
            rows.append(self._call(self._inputs(one, own, kv))[: int(at >= count - step.wanted[0])].clone())
        return torch.cat(rows)

    def _prefixes(self, step: Step, indices: Indices, homes: Homes) -> list[Prefix]:
        if not step.starts.any():
            return [Prefix()]
        (sequences,) = indices.groups
        parts = [
            (attention.gather(pool, sequences), dtype)
            for pool, dtype in zip(homes.paged.values(), homes.layout.paged_dtypes, strict=True)
        ]
        return [
            Prefix(
                start,
                [by_row[row][:, :start].to(dtype) for by_row, dtype in parts],
                homes.slots.read(step.states[row].slot, start) if step.states else [],
            )
            for row, start in enumerate(step.starts.tolist())
        ]

    def _inputs(self, step: Step, indices: Indices, kv: Any) -> dict[str, Any]:
        """As `generate` would make them, but for the earlier tokens, which only the cache knows."""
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
