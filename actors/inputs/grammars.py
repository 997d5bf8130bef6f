"""Constrained decoding, by llguidance. Grammars and masks are computed on threads, beside the steps."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from kvtier.actors.fair.store import TenantStore
from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.fair.turns import FairThreads
from kvtier.actors.inputs.grammar_trial import STACK_BYTES, GrammarTrial
from kvtier.actors.wire.answering import unforeseen
from kvtier.actors.wire.messages import Finish, Generate
from kvtier.actors.wire.vocabulary import Vocabulary

_CACHE_BYTES = 256 << 20
_COMPILED_BYTES, _BYTES_PER_CHAR = 1 << 20, 64  # an estimate: llguidance does not tell
_SLOW_S = 0.002  # No step waits for a request whose last mask took longer.
_LIMITS = LLParserLimits(verbose_errors=False)


class Grammars:
    """The compiled grammars, and the threads that compile them and compute masks.

    Steps wait for fast masks, so those have threads of their own. At all else, tenants take turns.
    """

    def __init__(self, run_folder: Path, vocab_size: int, tenants: TenantRegistry) -> None:
        self._run_folder, self.vocab_size = run_folder, vocab_size
        self._compiled = TenantStore[LLMatcher](tenants, _CACHE_BYTES)
        self._trial = GrammarTrial()
        threading.stack_size(2 * STACK_BYTES)  # so that what has passed the trial is safe on these threads
        self.compiling, self.slow_masks = FairThreads(tenants, 1), FairThreads(tenants, 2, spare=2)
        self.fast_masks = ThreadPoolExecutor(2, "kvtier-masks")

    def cached(self, generate: Generate) -> LLMatcher | None:
        return self._compiled.get(generate.namespace.private, generate.grammar)

    def compile(self, generate: Generate) -> LLMatcher | None:
        """Return None if the grammar is too costly. Only the `compiling` thread may call this."""
        grammar = generate.grammar
        if not (matcher := self.cached(generate)) and self._trial.survives(grammar):
            matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
            size_bytes = _COMPILED_BYTES + _BYTES_PER_CHAR * len(grammar)
            self._compiled.put(generate.namespace.private, grammar, matcher, size_bytes, generate.arrived_s)
        return matcher

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        vocabulary = Vocabulary.left_in(self._run_folder)
        if not vocabulary.definition:
            return LLTokenizer(
                TokenizerWrapper(spelled := _ByteTokenizer(vocabulary)), eos_token=spelled.end_ids
            )
        return LLTokenizer(vocabulary.definition, eos_token=vocabulary.end_ids or None)


class Guide:
    """Follows one request through its grammar. The next mask is computed while the model runs."""

    def __init__(self, grammars: Grammars, generate: Generate, wake: Callable[[object], object]) -> None:
        """`wake` is called, on any thread, when a request that had to wait is ready."""
        self._grammars, self._wake, self._tenant = grammars, wake, generate.namespace.tenant
        self._matcher: LLMatcher
        self._waits = True
        self._finish: Finish | None = None
        cached = grammars.cached(generate)
        threads = grammars.slow_masks if cached else grammars.compiling
        self._mask: Future[bytes] = threads.submit(self._tenant, self._guarded, self._begin, generate, cached)
        self._mask.add_done_callback(wake)
        self._compilation = None if cached else self._mask

    @property
    def is_compiling(self) -> bool:
        return self._compilation is not None and not self._compilation.done()

    @property
    def is_ready(self) -> bool:
        """Whether the request may be in the next step. A step waits for a fast mask, but not a slow one."""
        return self._mask.done() or not self._waits

    @property
    def finish(self) -> Finish | None:
        """How the request ends, if no token can follow."""
        return self._finish if self._mask.done() else None

    def allowed(self) -> bytes:
        return self._mask.result()

    def advance(self, token: int) -> None:
        self._waits = self._took_s > _SLOW_S
        if self._waits:
            self._mask = self._grammars.slow_masks.submit(self._tenant, self._guarded, self._next, token)
            self._mask.add_done_callback(self._wake)
        else:
            self._mask = self._grammars.fast_masks.submit(self._guarded, self._next, token)

    def cancel(self) -> None:
        """Drop the work that has not begun, except a fast mask, for which a step may be waiting."""
        if self._waits:
            self._mask.cancel()

    def _guarded(self, make_mask: Callable[..., bytes], *arguments: object) -> bytes:
        """Whatever is raised ends this request alone. Left in the future, it would end the model's step."""
        try:
            return make_mask(*arguments)
        except BaseException as error:
            return self._end(Finish("error", unforeseen(error), 500))

    def _begin(self, generate: Generate, cached: LLMatcher | None) -> bytes:
        try:
            matcher = cached or self._grammars.compile(generate)
        except TimeoutError as error:
            return self._end(Finish("error", str(error), 503))
        except (ValueError, OSError) as error:
            return self._end(Finish("error", f"this tokenizer cannot follow a grammar: {error!s:.300}", 400))
        if not matcher:
            return self._refuse("it is too deep, or takes too much time or memory to compile")
        self._matcher = matcher.deep_copy()
        return self._next(None)

    def _next(self, token: int | None) -> bytes:
        matcher, began_s = self._matcher, time.thread_time()
        if token is not None:
            matcher.consume_token(token)
        mask = b"" if matcher.is_stopped() else matcher.compute_logit_bias()
        self._took_s = time.thread_time() - began_s
        if matcher.is_error():
            return self._refuse(" ".join(matcher.get_error().partition("\n ")[0].split()))
        if matcher.is_stopped():
            return self._end(Finish("stop"))
        return mask.ljust(self._grammars.vocab_size, b"\0")

    def _refuse(self, why: str) -> bytes:
        return self._end(Finish("error", f"the schema or regex cannot be followed: {why:.300}", 400))

    def _end(self, finish: Finish) -> bytes:
        """Return a mask that allows every token. The token that is sampled under it is dropped."""
        self._finish = finish
        return b"\1" * self._grammars.vocab_size


class _ByteTokenizer:
    """A tokenizer as llguidance takes it, from the bytes of its tokens. One more token is an end."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.eos_token_id = len(vocabulary.spellings)
        self.tokens = [*vocabulary.spellings, b"<end>"]
        self.end_ids = [*vocabulary.end_ids, self.eos_token_id]
        self.special_token_ids = sorted({*vocabulary.special_ids, *self.end_ids})
        self._greedy: Callable[[str], list[int]] = lambda _: []
        self._greedy = LLTokenizer(TokenizerWrapper(self)).greedy_tokenize

    def __call__(self, text: bytes) -> list[int]:
        return self._greedy(text.decode())
