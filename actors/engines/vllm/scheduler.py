"""`Requests`, which gives each of vLLM's requests a lease, and starts its loads and saves."""

from __future__ import annotations

import json
import secrets
import time
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

from kvtier.actors.engines.vllm import media
from kvtier.actors.engines.vllm.checkpoints import CheckpointBlocks
from kvtier.actors.engines.vllm.groups import Groups, Tables
from kvtier.actors.engines.vllm.links import Link, log
from kvtier.actors.wire.hints import KVHints, with_hints
from kvtier.runtime import CacheError, Lease, Transfer
from kvtier.runtime.api.checks import make_prompt
from kvtier.runtime.operations import Flush, LeaseOptions

_ANSWER_S = 0.01  # One step waits this long, in all, for answers that are likely to be quick.
_MAX_UNANSWERED = 256  # Beyond this a request is computed, or each step would walk the whole queue.
_MAX_EARLY_LEASES = 1024  # So many requests are prefetched as they arrive, and the others in their turn.
_DECODED_TOKENS_PER_SAVE = 256
_STEPS_PER_ROUND = 32  # Decoding requests are looked at only so often, and their saves go in one message.


@dataclass(eq=False)
class _RequestRun:
    """A request, from when it begins to wait until it ends or is preempted."""

    request: Any
    lease: Lease
    shape: tuple[int, int]
    """The request's `_shape` when the lease was opened."""
    tokens: array[int]
    """The request's tokens, as far as they were last needed."""
    vllms_tokens: int | None = None
    """How many tokens vLLM had in its own cache when it last asked for a hit. None until it asks."""
    saved_to: int | None = None
    """None until the request is scheduled, and then at first where it began to compute."""
    save_at: int = 0
    """No save is due before so many tokens are computed."""


def _computed_tokens(request: Any) -> int:
    """Return the tokens whose steps have ended. vLLM's own count includes those that are only scheduled."""
    return int(request.num_computed_tokens - request.num_in_flight_tokens)


def _shape(request: Any) -> tuple[int, int]:
    """Return what a lease must be opened anew for. NIXL may shorten a prompt after it has arrived."""
    return request.num_preemptions, request.num_prompt_tokens


def _may_load(request: Any) -> bool:
    """A MultiConnector takes the first hit, however short, so ours would displace a prefill engine's KV."""
    is_prefilled = (request.kv_transfer_params or {}).get("do_remote_prefill")
    return not (is_prefilled or request.skip_reading_external_kv)


def _lease_options(request: Any, is_reopened: bool) -> LeaseOptions:
    is_stored = not request.lora_request and all(map(media.is_named_by_content, request.mm_features))
    options = LeaseOptions(store=is_stored, resumed=request.num_preemptions > 0)
    if request.kv_hints:
        with suppress(ValueError):  # Hints are advice, so a request with too many is cached without them.
            options = with_hints(options, KVHints.model_validate(request.kv_hints), request.session_id)
    # A request's releases act as it arrives. Later they would end pins that newer requests have made.
    return replace(options, releases=()) if options.resumed or is_reopened else options


class Requests:
    """The cache's client in vLLM's scheduler, on its thread alone. A fault of the cache makes a miss."""

    def __init__(self, link: Link, blocks: Any, groups: Groups, adapter: str) -> None:
        """`blocks` is vLLM's KV cache manager, and `adapter` is the name for requests without a LoRA."""
        self._link, self._blocks, self._groups, self._adapter = link, blocks, groups, adapter
        self._cache, self._spec = link.client, link.spec
        self._lost_epoch: int | None = None
        self.hit_tokens, self.failed_loads = Counter(host=0, storage=0), 0
        self._block_size, self._checkpoints = groups.page_size, CheckpointBlocks(groups, blocks)
        if self._spec.states:
            blocks.block_pool.reset_prefix_cache = self._empty_vllms_cache
        self._runs: dict[str, _RequestRun] = {}
        self._prefilling: set[str] = set()
        self._uncached: set[str] = set()
        self._unanswered: list[Lease] = []
        self._vllms_tokens = 0  # Its own hit, for the request that it has last asked about.
        self._allocated: list[tuple[Tables, int]] = []
        """The blocks of the requests that the next step admits, each with the first token that is written."""
        self._planned_loads: list[tuple[_RequestRun, Tables, int, int]] = []
        """The loads that the next step begins, each with its first token and its end."""
        self._loads: dict[_RequestRun, tuple[dict[Transfer, int], int]] = {}
        """For each load in flight, the count that each of its transfers must give, and its tokens."""
        self._finished: list[tuple[_RequestRun, int, Tables]] = []
        self._saves: dict[Transfer, list[int]] = {}  # Each has the blocks that it reads.
        self._steps, self._may_wait_s = 0, _ANSWER_S
        self._epoch = secrets.token_hex(16)  # It enters names that hold only in this engine, until a reset.

    @property
    def is_saving(self) -> bool:
        return bool(self._saves or self._finished)

    def is_cacheable(self, request: Any) -> bool:
        """Token ids do not identify embeddings, and a resumable request rewrites its own."""
        if request.prompt_embeds is not None or request.resumable or request.request_id in self._uncached:
            return False
        return not (request.lora_request and request.lora_request.load_inplace)

    def arrive(self, request: Any) -> None:
        self._follow_link()
        if len(self._runs) < _MAX_EARLY_LEASES:
            self._run_of(request)

    def match(self, request: Any, vllms_tokens: int) -> int | None:
        """Return how many tokens can be loaded after vLLM's own, or None until that is known."""
        self._vllms_tokens = vllms_tokens
        if run := self._run_of(request):
            with self._tolerant(request):
                lease, is_first, run.vllms_tokens = run.lease, run.vllms_tokens is None, vllms_tokens
                if is_first:
                    lease.admit()
                    began_s = time.monotonic()
                    with suppress(TimeoutError):
                        lease.wait(max(0.0, self._may_wait_s))
                    self._may_wait_s -= time.monotonic() - began_s
                if not lease.ready:
                    if is_first:
                        self._unanswered.append(lease)
                    return 0 if is_first and len(self._unanswered) > _MAX_UNANSWERED else None
                cached = max(vllms_tokens, lease.cached_tokens // self._block_size * self._block_size)
                if self._spec.states:
                    self._checkpoints.plan(request, lease.checkpoint_positions, cached)
                return cached - vllms_tokens
        return 0

    def tiers(self, request: Any, tokens: int) -> dict[str, int]:
        """Return where the last `tokens` of the request's hit come from."""
        stored = 0
        with self._tolerant(request):
            stored = min(tokens, self._runs[request.request_id].lease.cached_tokens_by_tier["storage"])
        return {"host": tokens - stored, "storage": stored}

    def allocated(self, tables: Tables) -> None:
        """Note the blocks of the request that was last matched. Any connector's load may write to them."""
        self._allocated.append((tables, self._vllms_tokens))

    def plan_load(self, request: Any, tables: Tables, tokens: int) -> None:
        start = (run := self._runs[request.request_id]).vllms_tokens or 0
        self._planned_loads.append((run, tables, start, start + tokens))

    def step(self, output: Any) -> dict[str, bool]:
        """Prepare a step before the workers get it. Return the loads that have ended, and whether well."""
        self._steps, self._may_wait_s = self._steps + 1, _ANSWER_S
        if self._unanswered:
            self._unanswered = [lease for lease in self._unanswered if not lease.ready]
        if self._saves:
            self._saves = {save: blocks for save, blocks in self._saves.items() if not save.ready}
        if self._finished or self._prefilling or not self._steps % _STEPS_PER_ROUND:
            self._begin_saves()
        if self._spec.states:
            self._checkpoints.scheduled(output)
        if self._saves and (written := self._written_blocks(output)):
            self._finish_saves(written)
        self._allocated.clear()
        if self._planned_loads:
            with self._batch():
                while self._planned_loads:
                    self._begin_load(*self._planned_loads.pop(0))
        for new in output.scheduled_new_reqs:
            if run := self._runs.get(new.req_id):
                run.saved_to = new.num_computed_tokens
                self._prefilling.add(new.req_id)
        outcomes = self._end_loads() if self._loads else {}
        self._follow_link()  # Last, since a transfer that seemed to have ended may only have lost its link.
        return outcomes

    def take_lost_epoch(self) -> int | None:
        """Return the attachment that has ended since the last call. The workers may still run its copies."""
        epoch, self._lost_epoch = self._lost_epoch, None
        return epoch

    def finish(self, request: Any, tables: Tables) -> None:
        """End a request. Its blocks are freed at once, but a step that is given one first waits for the save.

        The save begins with the next step, since the output that ends a request may also tell of new weights.
        """
        if (run := self._runs.get(request.request_id)) and (done := self._unsaved_end(run)):
            self._finished.append((self._runs.pop(request.request_id), done, tables))
        self._drop(request.request_id)
        self._uncached.discard(request.request_id)

    def reset(self) -> None:
        """Share nothing with any earlier page from now on, since the weights may have changed."""
        self._finish_saves(None)
        self._close_all()
        self._adapter = self._epoch = secrets.token_hex(16)
        if self._cache:
            with suppress(CacheError):
                self._cache.submit(Flush())  # This only makes room, so nothing waits for it.

    def _follow_link(self) -> None:
        """Take up the link's current client. Requests that are running go on uncached if theirs has ended."""
        if (cache := self._link.client) is not self._cache:
            if self._cache:
                self._lost_epoch = self._cache.epoch
            self._close_all()
            self._cache, self._saves = cache, {}

    def _close_all(self) -> None:
        for run in (*self._runs.values(), *(run for run, _, _ in self._finished)):
            self._close(run)
        self._runs, self._prefilling, self._finished = {}, set(), []

    def _batch(self) -> AbstractContextManager[None]:
        return self._cache.batch() if self._cache else nullcontext()

    def _run_of(self, request: Any) -> _RequestRun | None:
        """Return the request's run, and open a lease if it is new. None means that it is not cached."""
        if (run := self._runs.get(request.request_id)) and run.shape == _shape(request):
            return run
        self._drop(request.request_id)
        if self._cache and self.is_cacheable(request):
            tokens, adapter = array("i", request.all_token_ids[:]), self._adapter
            if lora := request.lora_request:  # Its path does not say what lay there before.
                adapter = json.dumps([self._epoch, lora.lora_name, lora.lora_path, lora.lora_int_id])
            with self._tolerant(request):
                spans = [media.span(item, self._epoch) for item in request.mm_features]
                prompt = make_prompt(tokens, request.cache_salt or "", adapter, spans=spans)
                limit = len(tokens) - 1 if _may_load(request) else 0
                lease = self._cache.open_prompt(prompt, _lease_options(request, run is not None), limit)
                self._runs[request.request_id] = _RequestRun(request, lease, _shape(request), tokens)
        return self._runs.get(request.request_id)

    def _drop(self, request_id: str) -> None:
        self._prefilling.discard(request_id)
        if run := self._runs.pop(request_id, None):
            self._close(run)

    def _close(self, run: _RequestRun) -> None:
        run.lease.close()
        self._checkpoints.drop(run.request.request_id)

    def _empty_vllms_cache(self) -> bool:
        """Release the checkpoints' blocks first, since vLLM would refuse while any is held."""
        self._begin_saves()
        self._checkpoints.release_all()
        return bool(type(self._blocks.block_pool).reset_prefix_cache(self._blocks.block_pool))

    def _begin_load(self, run: _RequestRun, tables: Tables, start: int, end: int) -> None:
        transfers, state = {}, self._groups.checkpoint(tables, end)
        with self._tolerant(run.request):
            if state is None or (state and end != run.lease.cached_tokens):
                raise ValueError("vLLM has taken a part of a hit, for which there is no checkpoint")
            if blocks := self._groups.token_blocks(tables, start, end):
                transfers[run.lease.load_into(self._pages(blocks), start=start)] = end - start
            if state:
                transfers[run.lease.load_checkpoint(state)] = end
        self._loads[run] = transfers, end - start

    def _end_loads(self) -> dict[str, bool]:
        ended = [run for run, (transfers, _) in self._loads.items() if all(each.ready for each in transfers)]
        return {run.request.request_id: self._end_load(run, *self._loads.pop(run)) for run in ended}

    def _end_load(self, run: _RequestRun, transfers: dict[Transfer, int], tokens: int) -> bool:
        """Return whether a load is good. It is not if its run has ended, as a reset may be what ended it."""
        if self._runs.get(request_id := run.request.request_id) is not run:
            return False
        with suppress(CacheError, ValueError):
            if request_id not in self._uncached and all(each.wait(0) == n for each, n in transfers.items()):
                self.hit_tokens.update(self.tiers(run.request, tokens))
                return True
        self.failed_loads += 1
        self._drop(request_id)
        self._uncached.add(request_id)  # vLLM asks again, and must then hear of no hit.
        return False

    def _begin_saves(self) -> None:
        """Save what finished requests and prefills have computed, and in each round what decodes have."""
        with self._batch():
            for run, done, tables in self._finished:
                self._save(run, self._groups.token_blocks(tables, 0, done), 0, done, has_ended=True)
                self._close(run)
            self._finished.clear()
            for request_id in list(self._prefilling if self._steps % _STEPS_PER_ROUND else self._runs):
                request = (run := self._runs[request_id]).request
                if request.num_computed_tokens >= run.save_at:
                    if (done := self._unsaved_end(run)) and done >= run.save_at:
                        self._save_running(run, done)
                    if _computed_tokens(request) >= request.num_prompt_tokens:
                        self._prefilling.discard(request_id)

    def _unsaved_end(self, run: _RequestRun) -> int:
        """Return how many tokens have their final KV, or 0 if there is nothing to save.

        Until one of a request's own steps has ended, even its prefix may be another's unfinished work.
        """
        done: int = min(_computed_tokens(run.request), run.request.num_tokens - self._spec.bigram)
        has_more = run.saved_to is not None and done > run.saved_to
        return done if has_more and done >= self._block_size and run.lease.ready else 0

    def _save_running(self, run: _RequestRun, done: int) -> None:
        """A decode saves only its new blocks, so a long prompt costs it nothing. Its end fills any gap."""
        has_saved_prompt = run.save_at > run.request.num_prompt_tokens
        start = (run.saved_to or 0) // self._block_size * self._block_size if has_saved_prompt else 0
        tables = self._blocks.get_blocks(run.request.request_id).blocks
        self._save(
            run, [each.block_id for each in self._groups.token_blocks(tables, start, done)], start, done
        )

    def _save(
        self, run: _RequestRun, blocks: list[int], start: int, done: int, has_ended: bool = False
    ) -> None:
        request, run.saved_to = run.request, done
        run.save_at = done + (1 if done < request.num_prompt_tokens else _DECODED_TOKENS_PER_SAVE)
        end = done // self._block_size * self._block_size + self._spec.bigram
        run.tokens.extend(request.all_token_ids[len(run.tokens) : end])
        with self._tolerant(request):
            self._saves[run.lease.save_from(self._pages(blocks), run.tokens[:end], start=start)] = blocks
            for position, state in self._checkpoints.take(request.request_id, done, has_ended):
                self._saves[run.lease.save_checkpoint(state, position)] = state

    def _written_blocks(self, output: Any) -> set[int]:
        """Return the blocks that vLLM has just given out, which this step or any load will write."""
        fresh = self._allocated.copy()
        fresh += [(new.block_ids, new.num_computed_tokens) for new in output.scheduled_new_reqs]
        fresh += [(tables, 0) for tables in output.scheduled_cached_reqs.new_block_ids if tables]
        written: set[int] = set()
        for tables, start in fresh:
            for table, size in zip(tables, self._groups.block_sizes, strict=True):
                written.update(table[start // size :])
        return written

    def _finish_saves(self, blocks: set[int] | None) -> None:
        """Wait for the saves that read any of `blocks`, or for all."""
        with suppress(CacheError):
            try:
                for save, sources in self._saves.items():
                    if blocks is None or not blocks.isdisjoint(sources):
                        with suppress(ValueError):
                            save.wait(self._link.stuck_save_s)
            except TimeoutError:
                log.warning("kvtier: a save is stuck, so it is given up with all that are under way")
                self._link.give_up_saves()
                self._saves.clear()

    def _pages(self, blocks: list[int]) -> list[int]:
        """Return the cache's pages for these blocks, which a kernel may have split into several each."""
        ratio = self._block_size // self._link.page_size
        return blocks if ratio == 1 else [block * ratio + part for block in blocks for part in range(ratio)]

    @contextmanager
    def _tolerant(self, request: Any) -> Iterator[None]:
        """Let the request go on without the cache if a call fails."""
        try:
            yield
        except (CacheError, ValueError) as error:
            self._uncached.add(request.request_id)
            log.warning_once("kvtier: a request goes without the cache: %s", str(error))
