"""vLLM's requests as leases: what each can load, and when its blocks can be saved."""

from __future__ import annotations

import json
import secrets
import time
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from vllm.logger import init_logger

from kvtier.actors.engines.vllm.checkpoints import Checkpoints
from kvtier.actors.engines.vllm.frontend import is_named_by_content
from kvtier.actors.engines.vllm.groups import Groups, Tables
from kvtier.runtime import CacheError, Lease, Transfer
from kvtier.runtime.api.client import Client

log = init_logger("vllm.kvtier")

_ANSWER_S = 0.01  # how long one step waits, in all, for answers that are likely to be quick
_MAX_UNANSWERED = 256  # beyond this a request is computed, or each step would walk the whole queue
_MAX_EARLY_LEASES = 1024
_DECODED_TOKENS_PER_SAVE = 256
_STEPS_PER_ROUND = 32  # decoding requests are looked at only so often, and their saves go in one message
_SAVE_S = 30.0


@dataclass(eq=False)
class _Turn:
    """A request from when it waits until it ends or is preempted."""

    request: Any
    lease: Lease
    preemptions: int
    tokens: array[int]  # as far as they were last needed
    asked: bool = False
    local_tokens: int = 0  # those that vLLM had itself when it last asked
    saved_to: int | None = None  # None until it is scheduled; then at first where it began to compute
    save_at: int = 0  # no save is due before it has computed this many tokens


class Requests:
    """Used from the scheduler's thread alone. A cache fault makes a miss."""

    def __init__(self, cache: Client, blocks: Any, groups: Groups, adapter: str) -> None:
        """`adapter` is that of requests without a LoRA."""
        self._cache, self._blocks, self._adapter = cache, blocks, adapter
        self.hit_tokens = Counter(host=0, storage=0)
        self.failed_loads = 0
        self._groups, self._block_size = groups, groups.page_size
        self._checkpoints = Checkpoints(groups, blocks) if cache.spec.states else None
        if self._checkpoints:
            blocks.block_pool.reset_prefix_cache = self._empty_vllms_cache
        self._turns: dict[str, _Turn] = {}
        self._prefilling: set[str] = set()
        self._steps = 0
        self._uncached: set[str] = set()
        self._unanswered: list[Lease] = []
        self._planned: list[tuple[_Turn, Tables, int]] = []
        self._loads: dict[str, tuple[list[tuple[Transfer, int]], _Turn, int]] = {}
        self._finished: list[tuple[_Turn, int, Tables]] = []
        self._saves: list[tuple[Transfer, list[int]]] = []
        self._patience_s = _ANSWER_S
        self._epoch = secrets.token_hex(16)
        self._complaint = ""

    @property
    def saving(self) -> bool:
        return bool(self._saves or self._finished)

    def is_cacheable(self, request: Any) -> bool:
        """Token ids do not identify embeddings, and a resumable request rewrites its own."""
        return not (
            request.prompt_embeds is not None
            or request.resumable
            or (request.lora_request and request.lora_request.load_inplace)
            or request.request_id in self._uncached
        )

    def arrive(self, request: Any) -> None:
        if len(self._turns) < _MAX_EARLY_LEASES:
            self._turn(request)

    def match(self, request: Any, local_tokens: int) -> int | None:
        """The tokens that can be loaded after vLLM's own, or None until that is known."""
        if turn := self._turn(request):
            with self._tolerant(request):
                turn.local_tokens, lease = local_tokens, turn.lease
                if not turn.asked:
                    turn.asked = True
                    lease.admit()
                    began_s = time.monotonic()
                    with suppress(TimeoutError):
                        lease.wait(max(0.0, self._patience_s))
                    self._patience_s -= time.monotonic() - began_s
                    if not lease.ready:
                        self._unanswered.append(lease)
                        if len(self._unanswered) > _MAX_UNANSWERED:
                            return 0
                if not lease.ready:
                    return None
                cached = max(local_tokens, lease.cached_tokens // self._block_size * self._block_size)
                if self._checkpoints:
                    self._checkpoints.plan(request, lease.checkpoint_positions, cached)
                return cached - local_tokens
        return 0

    def tiers(self, request: Any, tokens: int) -> dict[str, int]:
        """Where the last `tokens` of its hit come from."""
        stored = 0
        with self._tolerant(request):
            stored = min(tokens, self._turns[request.request_id].lease.cached_tokens_by_tier["storage"])
        return {"host": tokens - stored, "storage": stored}

    def plan_load(self, request: Any, tables: Tables, tokens: int) -> None:
        self._planned.append((self._turns[request.request_id], tables, tokens))

    def step(self, output: Any) -> dict[str, bool]:
        """Before a step goes to the workers. Returns the loads that have ended, and whether each is good."""
        self._patience_s = _ANSWER_S
        self._steps += 1
        if self._unanswered:
            self._unanswered = [lease for lease in self._unanswered if not lease.ready]
        if self._saves:
            self._saves = [save for save in self._saves if not save[0].ready]
        if self._finished or self._prefilling or not self._steps % _STEPS_PER_ROUND:
            with self._cache.batch():
                self._begin_saves()
        if self._checkpoints:
            for request_id in output.preempted_req_ids or ():
                self._checkpoints.drop(request_id)
            self._checkpoints.scheduled(output.num_scheduled_tokens)
        if self._saves and (written := self._written_blocks(output)):
            self._finish_saves(written)
        if self._planned:
            with self._cache.batch():
                self._begin_loads()
        for new in output.scheduled_new_reqs:
            if started := self._turns.get(new.req_id):
                started.saved_to = new.num_computed_tokens
                self._prefilling.add(new.req_id)
        return dict(self._ended_loads()) if self._loads else {}

    def finish(self, request: Any, tables: Tables) -> None:
        """Its blocks are freed at once. A step that is given one of them first waits for the save.

        That begins with the next step, since the output that ends a request may also tell of new weights.
        """
        turn = self._turns.get(request.request_id)
        if turn and (done := self._unsaved_end(turn)):
            self._finished.append((self._turns.pop(request.request_id), done, tables))
            self._prefilling.discard(request.request_id)
        else:
            self._drop(request.request_id)
        self._uncached.discard(request.request_id)

    def reset(self) -> None:
        """The weights may have changed, so from now on nothing is shared with any earlier page."""
        self._finish_saves(None)
        for turn in (*self._turns.values(), *(turn for turn, _, _ in self._finished)):
            self._end(turn)
        self._turns.clear()
        self._prefilling.clear()
        self._finished.clear()
        self._adapter = self._epoch = secrets.token_hex(16)
        with suppress(CacheError):
            self._cache.flush()

    def close(self) -> None:
        self._cache.close()

    def _turn(self, request: Any) -> _Turn | None:
        turn = self._turns.get(request.request_id)
        if turn and turn.preemptions == request.num_preemptions:
            return turn
        self._drop(request.request_id)
        if self.is_cacheable(request):
            lora, adapter = request.lora_request, self._adapter
            if lora:  # a path does not say what lay there before a restart, or before it was loaded anew
                adapter = json.dumps([self._epoch, lora.lora_name, lora.lora_path, lora.lora_int_id])
            tokens = array("i", request.all_token_ids[:])
            with self._tolerant(request):
                lease = self._cache.open(
                    tokens,
                    salt=request.cache_salt or "",
                    adapter=adapter,
                    spans=[_span(item, self._epoch) for item in request.mm_features],
                    limit=0 if request.skip_reading_external_kv else len(tokens) - 1,
                    store=not lora and all(map(is_named_by_content, request.mm_features)),
                    resumed=request.num_preemptions > 0,
                )
                self._turns[request.request_id] = _Turn(request, lease, request.num_preemptions, tokens)
        return self._turns.get(request.request_id)

    def _drop(self, request_id: str) -> None:
        self._prefilling.discard(request_id)
        if turn := self._turns.pop(request_id, None):
            self._end(turn)

    def _end(self, turn: _Turn) -> None:
        turn.lease.close()
        if self._checkpoints:
            self._checkpoints.drop(turn.request.request_id)

    def _empty_vllms_cache(self) -> bool:
        """It would refuse while a checkpoint's blocks are held."""
        assert self._checkpoints is not None
        self._begin_saves()
        self._checkpoints.let_go()
        pool = self._blocks.block_pool
        return bool(type(pool).reset_prefix_cache(pool))

    def _begin_loads(self) -> None:
        for turn, tables, tokens in self._planned:
            lease, start, transfers = turn.lease, turn.local_tokens, []
            blocks = self._paged(tables, start, start + tokens)
            state = self._groups.checkpoint(tables, start + tokens)
            with self._tolerant(turn.request):
                if state is None or (state and start + tokens != lease.cached_tokens):
                    raise ValueError("vLLM has taken a part of a hit, for which there is no checkpoint")
                if blocks:
                    transfers.append((lease.load_into(self._pages(blocks), start=start), tokens))
                if state:
                    transfers.append((lease.load_checkpoint(state), start + tokens))
            self._loads[turn.request.request_id] = transfers, turn, tokens
        self._planned.clear()

    def _ended_loads(self) -> Iterator[tuple[str, bool]]:
        """A load whose turn has ended meanwhile is not good, as a reset may be what ended it."""
        for request_id, (transfers, turn, tokens) in list(self._loads.items()):
            if all(transfer.ready for transfer, _ in transfers):
                del self._loads[request_id]
                good = False
                if self._turns.get(request_id) is turn:
                    with suppress(CacheError, ValueError):
                        is_whole = request_id not in self._uncached
                        good = is_whole and all(transfer.wait(0) == count for transfer, count in transfers)
                    if good:
                        self.hit_tokens.update(self.tiers(turn.request, tokens))
                    else:  # vLLM asks again, and must then hear of no hit
                        self.failed_loads += 1
                        self._drop(request_id)
                        self._uncached.add(request_id)
                yield request_id, good

    def _begin_saves(self) -> None:
        for turn, done, tables in self._finished:
            self._save(turn, done, tables, has_ended=True)
            self._end(turn)
        self._finished.clear()
        for request_id in list(self._prefilling if self._steps % _STEPS_PER_ROUND else self._turns):
            turn, request = self._turns[request_id], self._turns[request_id].request
            if request.num_computed_tokens >= turn.save_at:
                if (done := self._unsaved_end(turn)) and done >= turn.save_at:
                    self._save(turn, done, self._blocks.get_block_ids(request_id))
                if request.num_computed_tokens - request.num_in_flight_tokens >= request.num_prompt_tokens:
                    self._prefilling.discard(request_id)

    def _unsaved_end(self, turn: _Turn) -> int:
        """The tokens whose KV is final, or 0 if there is nothing to save.

        Until one of its own steps has ended, even its prefix may be another request's unfinished work.
        """
        request = turn.request
        known = request.num_tokens - self._cache.spec.bigram
        done: int = min(request.num_computed_tokens - request.num_in_flight_tokens, known)
        if turn.saved_to is None or done <= turn.saved_to or done < self._block_size or not turn.lease.ready:
            return 0
        return done

    def _save(self, turn: _Turn, done: int, tables: Tables, has_ended: bool = False) -> None:
        request, lease, blocks = turn.request, turn.lease, self._paged(tables, 0, done)
        turn.saved_to = done
        turn.save_at = done + (1 if done < request.num_prompt_tokens else _DECODED_TOKENS_PER_SAVE)
        end = done // self._block_size * self._block_size + self._cache.spec.bigram
        turn.tokens.extend(request.all_token_ids[len(turn.tokens) : end])
        with self._tolerant(request):
            self._saves.append((lease.save_from(self._pages(blocks), turn.tokens[:end]), blocks))
            if self._checkpoints:
                for position, state in self._checkpoints.take(request.request_id, done, has_ended):
                    self._saves.append((lease.save_checkpoint(state, position), state))

    def _paged(self, tables: Tables, start: int, end: int) -> list[int]:
        """The whole blocks of these tokens."""
        table = () if self._groups.paged is None else tables[self._groups.paged]
        return list(table[start // self._block_size : end // self._block_size])

    def _written_blocks(self, output: Any) -> set[int]:
        """Those that have just been given out."""
        written: set[int] = set()
        fresh = [(tables, turn.local_tokens) for turn, tables, _ in self._planned]
        fresh += [(new.block_ids, new.num_computed_tokens) for new in output.scheduled_new_reqs]
        fresh += [(tables, 0) for tables in output.scheduled_cached_reqs.new_block_ids if tables]
        for tables, start in fresh:
            for table, size in zip(tables, self._groups.block_sizes, strict=True):
                written.update(table[start // size :])
        return written

    def _finish_saves(self, blocks: set[int] | None) -> None:
        """Wait for the saves that read any of `blocks`, or for all."""
        with suppress(CacheError):
            try:
                for transfer, sources in self._saves:
                    if blocks is None or not blocks.isdisjoint(sources):
                        with suppress(ValueError):
                            transfer.wait(_SAVE_S)
            except TimeoutError:
                log.warning(
                    "kvtier: a save is stuck; the host tier is emptied, so that its pages are never used"
                )
                self._cache.flush()
                self._saves.clear()

    def _pages(self, blocks: list[int]) -> Any:
        ratio = self._block_size // self._cache.page_size
        if ratio == 1:
            return blocks
        return (np.array(blocks)[:, None] * ratio + np.arange(ratio)).astype(np.int32).ravel()

    @contextmanager
    def _tolerant(self, request: Any) -> Iterator[None]:
        try:
            yield
        except (CacheError, ValueError) as error:
            self._uncached.add(request.request_id)
            if str(error) != self._complaint:
                self._complaint = str(error)
                log.warning("kvtier: a request goes without the cache: %s", error)


def _span(item: Any, epoch: str) -> tuple[int, int, bytes]:
    """A client's name for a media item holds only in this engine, as it does for vLLM's own cache."""
    place = item.mm_position
    name = item.identifier if is_named_by_content(item) else epoch + item.identifier
    return place.offset, place.offset + place.length, name.encode()
