"""Takes prompts from a validated request to their finished generations, for every route that generates."""

from __future__ import annotations

import random
import secrets
import weakref
from array import array
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

from kvtier.actors.model.batch import Penalties, Sampling
from kvtier.actors.tokenizer import limits
from kvtier.actors.tokenizer.bodies import RequestFields, SamplingFields
from kvtier.actors.tokenizer.chat.reply import Reply
from kvtier.actors.tokenizer.disaggregation import Part
from kvtier.actors.tokenizer.generation import Generation, GenerationParams
from kvtier.actors.tokenizer.refusal import Refusal, TooLong
from kvtier.actors.tokenizer.service import Service
from kvtier.actors.tokenizer.text.lark import Lark
from kvtier.actors.wire.hints import with_hints
from kvtier.actors.wire.messages import Abort, Generate, Reuse
from kvtier.runtime.operations import Drain, LeaseOptions, Lookup, Prompt

_GREEDY_BELOW = 1e-5
"""A lower temperature or `top_p` means greedy sampling. Dividing logits by less could overflow."""
_STORING_S = 10.0
"""How long the reply of a prefill for a shared store waits for its pages to be written."""


class Batch:
    """The generations of one HTTP request. They run together, and an error in one ends all."""

    def __init__(self, service: Service, size: int, is_list: bool = False) -> None:
        """If its reply `is_list`, a router finds no `kv_transfer_params` in it, so no pages are held."""
        limit = min(limits.BATCH, service.scheduler.capacity)
        if not 1 <= size <= limit:
            raise Refusal(f"a batch must have 1 to {limit} generations, not {size}")
        self.generations: list[Generation] = []
        self._service = service
        self._unsent: list[Generate] = []
        self._part: Part | None = None  # the last prompt's
        self._room = "" if is_list else None  # a prefill's, which is drawn when first needed
        self._tokens = self._logprobs = self._image_bytes = 0
        # The last prompt's, which the next may share. The fields are a whole body, which must not be kept.
        self._grammar: tuple[weakref.ref[SamplingFields], str] | None = None

    def add(
        self,
        prompt: array[int],
        ask: GenerationParams,
        samples: int = 1,
        new_reply: Callable[[], Reply] | None = None,
    ) -> None:
        """Add `samples` generations of a prompt. Nothing is sent until `updates` or `finished` is called."""
        service = self._service
        prompt, max_new_tokens, truncated = _fit(service, prompt, ask)
        if ask.embeds and ask.fields.cache_hit_threshold:
            raise Refusal("cache_hit_threshold is not supported for embeddings")
        if self._room is None and ask.fields.kv_transfer_params:
            self._room = secrets.token_hex(16)
        part = self._part = ask.fields.part(service.settings.disaggregation_mode, self._room or "")
        if part and part.prefills:
            ask, max_new_tokens = _as_prefill(ask), min(1, max_new_tokens)
        if ask.grammar is None and (grammar := self._grammar_of(ask.sampling)):
            service.require_text()
            ask = replace(ask, grammar=grammar)
        # Drop the rest of the route's body, which holds the prompt as objects of many times its size.
        ask = replace(ask, fields=ask.fields.only(RequestFields), sampling=ask.sampling.only(SamplingFields))
        kept = replace(ask, images=(), grammar=None, sketch=b"")
        for sample in range(samples):
            reply = new_reply() if new_reply else None
            request = _request(service, ask, prompt, max_new_tokens, sample, reply)
            if part:
                request = replace(
                    request, options=part.options(request.options, request.namespace, len(self.generations))
                )
            self._check_limits(request, len(prompt))
            self._unsent.append(request)
            self.generations.append(
                Generation(service, kept, prompt, request, len(self.generations), truncated, reply)
            )

    def _grammar_of(self, sampling: SamplingFields) -> str:
        """Write a grammar once for all prompts that share it, since other requests wait meanwhile."""
        if not self._grammar or self._grammar[0]() is not sampling:
            answer = answer_grammar(lark := Lark(), sampling)
            self._grammar = weakref.ref(sampling), answer and lark.whole(answer)
        return self._grammar[1]

    def _check_limits(self, request: Generate, prompt_tokens: int) -> None:
        """Add a request to the batch's totals, and refuse the batch if any exceeds its limit."""
        self._tokens += prompt_tokens
        if request.logprobs:
            positions = request.max_new_tokens + prompt_tokens - (request.logprob_start or prompt_tokens)
            self._logprobs += positions * (1 + request.top_logprobs + len(request.logprob_ids))
        self._image_bytes += sum(len(each.data) for each in request.images) + len(request.grammar.encode())
        if self._image_bytes > limits.BATCH_IMAGE_BYTES:
            raise Refusal(f"all images and grammars exceed the limit of {limits.BATCH_IMAGE_BYTES} bytes")
        if self._tokens > limits.BATCH_TOKENS:
            raise Refusal(f"the prompts together exceed the limit of {limits.BATCH_TOKENS} tokens")
        if self._logprobs > limits.BATCH_LOGPROBS:
            raise Refusal(f"the reply could exceed the limit of {limits.BATCH_LOGPROBS} log-probs")

    async def updates(self) -> AsyncGenerator[Generation, None]:
        """Submit the batch, and yield each generation when it changes. A slow reader sees changes merged."""
        scheduler = self._service.scheduler
        running = {generation.id: generation for generation in self.generations}
        changed: dict[int, Generation] = {}
        if any(request.grammar for request in self._unsent):
            await self._service.text.share_vocabulary()
        if (
            any(each.ask.fields.cache_hit_threshold for each in self.generations)
            and await self._miss_thresholds()
        ):
            for ended in self.generations:
                yield ended
            return
        with scheduler.submit(self._unsent) as inbox:
            while running or changed:
                if changed and (inbox.empty() or not running):
                    yield changed.pop(next(iter(changed)))
                    continue
                output = await inbox.get()
                if isinstance(output, Refusal):
                    raise output
                if not (generation := running.get(output[0] if isinstance(output, tuple) else output.id)):
                    continue
                if isinstance(output, tuple):
                    generation.add(output[1])
                else:
                    await generation.take(output)
                changed[generation.id] = generation
                if generation.finish_reason:
                    del running[generation.id]
                    scheduler.abort(Abort(generation.id, stopped=True))  # A stop string ends it only here.
                    if generation.ask.on_reply:
                        generation.ask.on_reply(generation)
                    if generation.ask.on_finish:
                        await generation.ask.on_finish(generation)
                    if not running and _prefills_for_store(generation.ask):
                        await self._await_storing()

    async def _await_storing(self) -> None:
        """Wait until another server can read the pages. Peers can at once, unless replicas must save them."""
        settings = self._service.settings
        if settings.shares_host or not settings.peer_endpoint:
            with suppress(Refusal):
                await self._service.scheduler.call(Drain(timeout_s=_STORING_S, tallies=False))

    async def _miss_thresholds(self) -> bool:
        """End all generations if any has less than its `cache_hit_threshold` cached. Return whether so."""
        is_missed = False
        for request, generation in zip(self._unsent, self.generations, strict=True):
            prompt = Prompt(request.tokens, request.namespace, [each.span for each in request.images])
            lookup = Lookup(prompt=prompt, partial_page=True, timeout_s=Lookup.timeout_for(prompt))
            generation.reuse = reuse = Reuse(**await self._service.scheduler.call(lookup))
            wanted = (generation.ask.fields.cache_hit_threshold or 0) * generation.prompt_tokens
            is_missed |= reuse.tokens < wanted
        for generation in self.generations if is_missed else ():
            generation.end({"type": "cache_threshold"})
        return is_missed

    @property
    def added_fields(self) -> dict[str, Any]:
        """The fields that OpenAI's and Anthropic's replies get only if a prompt was cut, or is handed off."""
        return (
            {"truncated": True} if any(each.truncated for each in self.generations) else {}
        ) | self.handoff_field

    @property
    def handoff_field(self) -> dict[str, Any]:
        is_asked = self._part and self._part.prefills and self.generations[0].ask.fields.kv_transfer_params
        return self._part.reply_field(self._service.settings) if self._part and is_asked else {}

    async def finished(self) -> list[Generation]:
        async with aclosing(self.updates()) as updates:
            async for _ in updates:
                pass
        return self.generations


def answer_grammar(lark: Lark, sampling: SamplingFields) -> str:
    """Return the expression for the request's JSON schema or regex, or "" if it has neither."""
    if sampling.json_schema is not None and sampling.regex is not None:
        raise Refusal("give at most one of a JSON schema and a regex")
    if sampling.json_schema is not None:
        return lark.json(sampling.json_schema)
    return lark.regex(sampling.regex) if sampling.regex else ""


def _as_prefill(ask: GenerationParams) -> GenerationParams:
    """Leave the reply to the decoder. That scores the prompt too, as no router merges all kinds of score."""
    return replace(ask, grammar="", echoes_prompt=False, logprob_start=None, on_reply=None, on_finish=None)


def _prefills_for_store(ask: GenerationParams) -> bool:
    """Whether it is the first half of llm-d's `shared-storage`, whose second half follows at once."""
    wanted = ask.default_new_tokens if ask.max_new_tokens is None else ask.max_new_tokens
    return ask.fields.cache_hit_threshold == 0 and wanted <= 1


def _sampling(sampling: SamplingFields, sample: int) -> Sampling:
    """Return the sampling parameters of one of a request's `n` samples, each of which has its own seed."""
    if min(sampling.temperature, sampling.top_p) < _GREEDY_BELOW:
        return Sampling()
    seed = sampling.sampling_seed if sampling.seed is None else sampling.seed
    seed = random.getrandbits(63) if seed is None else (seed + sample) % 2**63
    return Sampling(sampling.temperature, sampling.top_p, sampling.top_k, seed, sampling.min_p)


def _penalties(service: Service, sampling: SamplingFields) -> Penalties | None:
    service.check_vocabulary(list(sampling.logit_bias), "logit_bias")
    penalties = Penalties(
        sampling.presence_penalty,
        sampling.frequency_penalty,
        sampling.repetition_penalty,
        tuple(sampling.logit_bias.items()),
        max(sampling.min_new_tokens, sampling.min_tokens),
    )
    return None if penalties == Penalties() else penalties


def _fit(service: Service, prompt: array[int], ask: GenerationParams) -> tuple[array[int], int, bool]:
    """Fit a request to the token limit. Return its prompt, its `max_new_tokens`, and whether it was cut."""
    limit, limiter = service.token_limit()
    length = len(prompt)
    wanted = ask.default_new_tokens if ask.max_new_tokens is None else ask.max_new_tokens
    needed = 1 if ask.max_new_tokens is None else wanted
    if length + needed <= limit:
        return prompt, min(wanted, limit - length), False
    if not service.settings.allow_auto_truncate or ask.images or ask.on_finish:
        raise TooLong(length, needed, limit, limiter)
    kept = min(length, max(limit - wanted, (limit + 1) // 2))
    return prompt[:kept], min(wanted, limit - kept), True


def _request(
    service: Service,
    ask: GenerationParams,
    prompt: array[int],
    max_new_tokens: int,
    sample: int,
    reply: Reply | None,
) -> Generate:
    fields, sampling = ask.fields, ask.sampling
    service.check_vocabulary(sampling.stop_token_ids, "stop_token_ids")
    service.check_vocabulary(ask.logprob_ids, "token_ids_logprob")
    end_ids = service.text.chat_end_ids if reply or ask.grammar else service.end_ids
    # Nothing predicts the first token, so it has no log-prob.
    logprob_start = len(prompt) if ask.logprob_start is None else max(1, ask.logprob_start)
    retained = [(min(tokens, len(prompt) - 1), ttl_s) for tokens, ttl_s in ask.retained]
    options = LeaseOptions(
        fields.priority,
        fields.store,
        checkpoints=(*(tokens for tokens, _ in retained), *(min(at, len(prompt)) for at in ask.checkpoints)),
        pins=tuple(retained),
        arrived_s=ask.arrived_s,
        # Such a request only warms the cache.
        always_store=(ask.max_new_tokens == 0 or _prefills_for_store(ask)) and not ask.embeds,
    )
    return Generate(
        id=next(service.scheduler.ids),
        rid=ask.rid,
        tokens=prompt.tobytes(),
        max_new_tokens=max_new_tokens,
        sampling=_sampling(sampling, sample),
        arrived_s=ask.arrived_s,
        stop_token_ids=[*sampling.stop_token_ids, *(() if sampling.ignore_eos else end_ids)],
        stream=fields.stream or bool(sampling.stop or (reply and reply.is_single)),
        namespace=service.names.namespace(fields),
        options=with_hints(options, fields.kv_hints, fields.session_id or ask.session),
        logprobs=ask.logprobs,
        logprob_start=logprob_start if logprob_start < len(prompt) else None,
        top_logprobs=min(ask.top_logprobs, service.model.vocab_size),
        logprob_ids=list(ask.logprob_ids),
        images=list(ask.images),
        session=ask.session,
        embeds=ask.embeds,
        penalties=_penalties(service, sampling),
        grammar=ask.grammar or "",
        sketch=b"" if sample else ask.sketch,
    )
