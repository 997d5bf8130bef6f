"""Carries out the batcher's decisions on the cache, and turns the cache's answers into its events."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from kvtier.actors.scheduler.batching import Batcher, Decision
from kvtier.actors.scheduler.checkpoints import CheckpointGrant
from kvtier.actors.scheduler.request import Request
from kvtier.actors.wire.messages import Finish, Reuse
from kvtier.runtime.api.client import Client
from kvtier.runtime.api.lease import Lease
from kvtier.runtime.core.allocator import page_ids
from kvtier.runtime.operations import Prompt


class Leases:
    def __init__(self, cache: Client, batcher: Batcher) -> None:
        self._cache, self._batcher = cache, batcher
        self._leases: dict[Request, Lease] = {}
        self._requests: dict[Lease, Request] = {}
        self._asked: dict[Lease, int] = {}
        self.answers = cache.wait_set()
        """The leases that await an answer. Give what it returns to `hear`."""

    def carry_out(self) -> bool:
        """Send the batcher's decisions as one message. Returns False if the cache rejected a request."""
        accepted = True
        with self._cache.batch():
            while decisions := self._batcher.take_decisions():
                for decision in decisions:
                    try:
                        self._carry_out(decision)
                    except ValueError as error:
                        if decision.action not in ("open", "ask"):
                            raise
                        self._batcher.end(decision.request, Finish("error", str(error), 400))
                        accepted = False
        return accepted

    def _carry_out(self, decision: Decision) -> None:
        request, tokens = decision.request, decision.tokens
        lease = self._leases.get(request)
        match decision.action:
            case "open":
                prompt = Prompt(
                    request.tokens.tobytes(), request.generate.namespace, request.spans(request.prompt_tokens)
                )
                options = replace(request.generate.options, partial_page=True)
                # Neither a retracted request's own pages nor a health probe count in the totals of hits.
                if request.reuse is not None or not request.generate.rid:
                    options = replace(options, resumed=True, source=None)
                lease = self._leases[request] = self._cache.open_prompt(prompt, options, request.limit)
                self._requests[lease] = request
                self.answers.add(lease)
            case "ask" if lease:
                lease.admit(tokens)
                self._asked[lease] = tokens
                self.answers.add(lease)
            case "commit" if lease:
                lease.commit(np.frombuffer(request.tokens, np.int32, tokens))
            case "checkpoint" if lease:
                lease.commit_checkpoint(tokens)
            case "close" if lease:
                del self._leases[request], self._requests[lease]
                self._asked.pop(lease, None)
                self.answers.discard(lease)
                lease.close()

    def hear(self, answered: list[Lease], now_s: float) -> None:
        """Tell the batcher of these leases' answers. Raises CacheError if the cache has failed."""
        batcher = self._batcher
        for lease in answered:
            request = self._requests[lease]
            if request.finish:
                continue
            if lease.refused:
                batcher.refused(request, now_s, lease.over_share)
                continue
            try:
                lease.wait(0)
            except ValueError as error:  # such as too many leases
                batcher.end(request, Finish("error", str(error), 503))
                continue
            if lease in self._asked:
                self._granted(request, lease)
            else:
                batcher.opened(request, lease.matched_tokens)

    def _granted(self, request: Request, lease: Lease) -> None:
        spec, pages, grant = self._cache.spec, lease.pages, None
        if spec.states:
            grant = CheckpointGrant(lease.checkpoint_pages, lease.checkpoint_positions, lease.state_pages)
        if not spec.paged:  # its tokens take no pages, so nothing reads this table
            pages = page_ids(bytes(-(-self._asked[lease] // self._cache.page_size) * pages.itemsize))
        reuse = Reuse(
            **lease.cached_tokens_by_tier,
            miss_reason=lease.miss_reason,
            local=lease.local_tokens,
            peer=lease.peer_tokens,
        )
        if not request.reserved:
            request.copy_from = lease.partial_source
        self._batcher.granted(request, pages, reuse, grant)
