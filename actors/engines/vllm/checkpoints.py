"""`CheckpointBlocks`, which holds a hybrid model's checkpoints from the step that fills them to their save.

vLLM frees a window's blocks and a state's as a request runs on, so they must be held meanwhile.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from kvtier.actors.engines.vllm.groups import Groups

Held = list[tuple[int, list[int], list[int]]]
"""Checkpoints in order. Each has its position, its blocks, and those of them that hold a recurrent state."""


@dataclass
class _Plan:
    """Where one request takes checkpoints, and those that it holds."""

    request: Any
    wanted: list[int]
    """Positions in the prompt that no step has reached, the last first."""
    prompt: Held = field(default_factory=list)
    output: Held = field(default_factory=list)
    """At the last two boundaries that decoding has reached, since a step that runs ahead may never count."""
    due: int = 0
    """There is nothing to hold before so many tokens are computed."""


class CheckpointBlocks:
    """Takes references to the blocks of checkpoints in vLLM's block pool, and releases them."""

    def __init__(self, groups: Groups, manager: Any) -> None:
        self._groups, self._manager, self._pool = groups, manager, manager.block_pool
        self._plans: dict[str, _Plan] = {}

    def plan(self, request: Any, positions: list[int], start: int) -> None:
        """Ask for checkpoints at `positions`, before a request's first step, which will begin at `start`."""
        self.drop(request.request_id)
        step = self._groups.step
        wanted = {position // step * step for position in (*positions, request.shared_prefix_boundary)}
        self._plans[request.request_id] = plan = _Plan(request, sorted(wanted - {0}, reverse=True))
        self._end_chunk_at_next(plan, start)

    def scheduled(self, output: Any) -> None:
        """Hold the checkpoints that the step in vLLM's scheduler output will fill."""
        for request_id in output.preempted_req_ids or ():
            self.drop(request_id)
        for request_id, count in output.num_scheduled_tokens.items():
            plan, step = self._plans.get(request_id), self._groups.step
            if plan is None or (end := plan.request.num_computed_tokens + count) < plan.due:
                continue
            while plan.wanted and plan.wanted[-1] <= end:
                self._hold(plan.prompt, request_id, plan.wanted.pop())
            if (boundary := end // step * step) > plan.request.num_prompt_tokens:
                self._hold(plan.output, request_id, boundary)
                self._release(plan.output, keep=2)
            plan.due = plan.wanted[-1] if plan.wanted else boundary + step
            self._end_chunk_at_next(plan, end)

    def take(self, request_id: str, done: int, has_ended: bool) -> Iterator[tuple[int, list[int]]]:
        """Yield the position and blocks of each checkpoint within `done` tokens, and then release them."""
        if plan := self._plans.get(request_id):
            ready = [held for held in plan.prompt if held[0] <= done]
            last = [held for held in plan.output if has_ended and held[0] <= done][-1:]
            for position, blocks, recurrent in (*ready, *last):
                # Only vLLM knows which blocks have a boundary's state, and it hashes just those.
                states = [self._pool.blocks[block] for block in recurrent]
                if all(state.block_hash and state.block_hash_num_tokens == position for state in states):
                    yield position, blocks
            self._release(plan.prompt, keep=len(plan.prompt) - len(ready))

    def drop(self, request_id: str) -> None:
        if plan := self._plans.pop(request_id, None):
            self._release(plan.prompt + plan.output)

    def release_all(self) -> None:
        for plan in self._plans.values():
            self._release(plan.prompt)
            self._release(plan.output)

    def _end_chunk_at_next(self, plan: _Plan, start: int) -> None:
        """Have vLLM keep a state at the next wanted position. It does so where a shared prefix ends."""
        if self._groups.recurrent_groups:
            later = (position for position in reversed(plan.wanted) if position > start)
            plan.request.shared_prefix_boundary = next(later, plan.request.shared_prefix_boundary)

    def _hold(self, held: Held, request_id: str, position: int) -> None:
        tables = self._manager.get_block_ids(request_id)
        if blocks := self._groups.checkpoint(tables, position):
            self._pool.touch([self._pool.blocks[block] for block in blocks])
            held.append((position, blocks, self._groups.recurrent(tables, position)))

    def _release(self, held: Held, keep: int = 0) -> None:
        """Release all but the last `keep`."""
        while len(held) > keep:
            _, blocks, _ = held.pop(0)
            self._pool.free_blocks([self._pool.blocks[block] for block in reversed(blocks)])
