"""Constrained decoding, by llguidance. Grammars and masks are computed on threads, beside the steps."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from kvtier.actors.scheduler.grammar_trial import STACK_BYTES, Trial
from kvtier.actors.scheduler.recent import Recent
from kvtier.actors.wire.answering import unforeseen
from kvtier.actors.wire.messages import Finish, Generate
from kvtier.actors.wire.vocabulary import Vocabulary
from kvtier.runtime.keys import tenant_in

T = TypeVar("T")

_CACHE_BYTES = 256 << 20
_COMPILED_BYTES, _BYTES_PER_CHAR = 1 << 20, 64  # an estimate: llguidance does not tell
_SLOW_S = 0.002
_LIMITS = LLParserLimits(verbose_errors=False)


class Grammars:
    def __init__(self, run_folder: Path, vocab_size: int) -> None:
        self._run_folder, self.vocab_size = run_folder, vocab_size
        self._compiled = Recent[tuple[str, str], LLMatcher](_CACHE_BYTES)
        self._trial = Trial()
        threading.stack_size(2 * STACK_BYTES)  # so that what has passed the trial is safe on these threads
        self.compiling = ThreadPoolExecutor(1, "kvtier-grammars")
        self.masking = ThreadPoolExecutor(2, "kvtier-masks")

    def matcher(self, circle: str, grammar: str) -> LLMatcher | None:
        """On the `compiling` thread. Circles share none, since its speed would tell what another has sent."""
        if not (matcher := self._compiled.get((circle, grammar))):
            if not self._trial.survives(grammar):
                return None
            matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
            self._compiled.put((circle, grammar), matcher, _COMPILED_BYTES + _BYTES_PER_CHAR * len(grammar))
        return matcher.deep_copy()

    def forget(self, tenant: str) -> None:
        self.compiling.submit(self._compiled.discard, lambda key: tenant_in(key[0]) == tenant)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        vocabulary = Vocabulary.left_in(self._run_folder)
        if not vocabulary.definition:
            return LLTokenizer(TokenizerWrapper(spelled := _Spelled(vocabulary)), eos_token=spelled.end_ids)
        return LLTokenizer(vocabulary.definition, eos_token=vocabulary.end_ids or None)


class Guide:
    """One request's way through its grammar. The next mask is computed while the model runs."""

    def __init__(self, grammars: Grammars, generate: Generate, wake: Callable[[object], object]) -> None:
        """`wake` is called, on any thread, when a request that had to wait is ready."""
        self._grammars, self._wake = grammars, wake
        self._matcher: LLMatcher
        self._waits = True
        self._finish: Finish | None = None
        self._mask: Future[bytes] = grammars.compiling.submit(self._guarded, self._begin, generate)
        self._compiled = self._mask
        self._mask.add_done_callback(wake)

    @property
    def is_ready(self) -> bool:
        """While its masks are slow, no step waits for one: the request sits out."""
        return self._mask.done() or not self._waits

    @property
    def finish(self) -> Finish | None:
        """If no token can follow."""
        return self._finish if self._mask.done() else None

    def allowed(self) -> bytes:
        return self._mask.result()

    def advance(self, token: int) -> None:
        self._waits = self._took_s > _SLOW_S
        self._mask = self._grammars.masking.submit(self._guarded, self._next, token)
        if self._waits:
            self._mask.add_done_callback(self._wake)

    def cancel(self) -> None:
        """Not a later mask, for which a step may be waiting."""
        self._compiled.cancel()

    def _guarded(self, make_mask: Callable[[T], bytes], argument: T) -> bytes:
        """Whatever is raised ends this request alone. Left in the future, it would end the model's step."""
        try:
            return make_mask(argument)
        except BaseException as error:
            return self._end(Finish("error", unforeseen(error), 500))

    def _begin(self, generate: Generate) -> bytes:
        try:
            matcher = self._grammars.matcher(generate.namespace.circle, generate.grammar)
        except TimeoutError as error:
            return self._end(Finish("error", str(error), 503))
        except (ValueError, OSError) as error:
            return self._end(Finish("error", f"this tokenizer cannot follow a grammar: {error!s:.300}", 400))
        if not matcher:
            return self._refuse("it is too deep, or takes too much time or memory to compile")
        self._matcher = matcher
        return self._next(None)

    def _next(self, token: int | None) -> bytes:
        matcher, began_s = self._matcher, time.thread_time()
        if token is not None:
            matcher.consume_token(token)
        mask = b"" if matcher.is_stopped() else matcher.compute_logit_bias()
        self._took_s = time.thread_time() - began_s
        if matcher.is_error():
            return self._refuse(" ".join(matcher.get_error().partition("\n ")[0].split()))
        return (
            self._end(Finish("stop"))
            if matcher.is_stopped()
            else mask.ljust(self._grammars.vocab_size, b"\0")
        )

    def _refuse(self, why: str) -> bytes:
        return self._end(Finish("error", f"the schema or regex cannot be followed: {why:.300}", 400))

    def _end(self, finish: Finish) -> bytes:
        """What is drawn under this mask is dropped."""
        self._finish = finish
        return b"\1" * self._grammars.vocab_size


class _Spelled:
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
