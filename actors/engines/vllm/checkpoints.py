"""The blocks of a hybrid model's checkpoints, from the step that fills them until their save begins.

vLLM frees a window's blocks and a state's as a request runs on, so they are held meanwhile.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvtier.actors.engines.vllm.groups import Groups


class _Held(NamedTuple):
    position: int
    blocks: list[int]
    recurrent: list[int]


@dataclass
class _Plan:
    request: Any
    wanted: list[int]
    """Positions in the prompt that no step has reached, the last first."""
    prompt: list[_Held] = field(default_factory=list)
    output: list[_Held] = field(default_factory=list)
    """At the last boundaries that decoding has reached. A step that runs ahead may never count."""
    due: int = 0


class Checkpoints:
    def __init__(self, groups: Groups, manager: Any) -> None:
        self._groups, self._manager, self._pool = groups, manager, manager.block_pool
        self._plans: dict[str, _Plan] = {}

    def plan(self, request: Any, positions: list[int], start: int) -> None:
        """Before a request's first step, which will begin at `start`."""
        self.drop(request.request_id)
        step = self._groups.step
        wanted = {position // step * step for position in (*positions, request.shared_prefix_boundary)}
        self._plans[request.request_id] = plan = _Plan(request, sorted(wanted - {0}, reverse=True))
        self._stop_at_next(plan, start)

    def scheduled(self, tokens: dict[str, int]) -> None:
        """A step will compute so many tokens of these requests."""
        step = self._groups.step
        for request_id, count in tokens.items():
            plan = self._plans.get(request_id)
            if plan is None or (end := plan.request.num_computed_tokens + count) < plan.due:
                continue
            while plan.wanted and plan.wanted[-1] <= end:
                self._hold(plan.prompt, request_id, plan.wanted.pop())
            if (boundary := end // step * step) > plan.request.num_prompt_tokens:
                self._hold(plan.output, request_id, boundary)
                self._release(plan.output, len(plan.output) - 2)
            plan.due = plan.wanted[-1] if plan.wanted else boundary + step
            self._stop_at_next(plan, end)

    def take(self, request_id: str, done: int, has_ended: bool) -> Iterator[tuple[int, list[int]]]:
        """The positions and blocks of those within the `done` tokens. They are let go after the last."""
        if plan := self._plans.get(request_id):
            ready = [held for held in plan.prompt if held.position <= done]
            last = [held for held in plan.output if has_ended and held.position <= done][-1:]
            for position, blocks, recurrent in (*ready, *last):
                # Only vLLM knows which blocks have a boundary's state, and it hashes just those.
                states = [self._pool.blocks[block] for block in recurrent]
                if all(state.block_hash and state.block_hash_num_tokens == position for state in states):
                    yield position, blocks
            self._release(plan.prompt, len(ready))

    def drop(self, request_id: str) -> None:
        if plan := self._plans.pop(request_id, None):
            for held in (plan.prompt, plan.output):
                self._release(held, len(held))

    def let_go(self) -> None:
        for plan in self._plans.values():
            for held in (plan.prompt, plan.output):
                self._release(held, len(held))

    def _stop_at_next(self, plan: _Plan, start: int) -> None:
        """vLLM keeps a state where it sees a shared prefix end."""
        if self._groups.has_recurrent:
            later = (position for position in reversed(plan.wanted) if position > start)
            plan.request.shared_prefix_boundary = next(later, plan.request.shared_prefix_boundary)

    def _hold(self, held: list[_Held], request_id: str, position: int) -> None:
        tables = self._manager.get_block_ids(request_id)
        if blocks := self._groups.checkpoint(tables, position):
            self._pool.touch([self._pool.blocks[block] for block in blocks])
            held.append(_Held(position, blocks, self._groups.recurrent(tables, position)))

    def _release(self, held: list[_Held], count: int) -> None:
        for _ in range(count):
            self._pool.free_blocks([self._pool.blocks[block] for block in reversed(held.pop(0).blocks)])
