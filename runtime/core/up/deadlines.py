"""How long a request waits for storage."""

from __future__ import annotations

from kvtier.runtime.core.options import CoreOptions

LONGEST_WAIT_S = 60.0
_SHORTEST_WAIT_S = 0.2  # below this, a late thread would look like a slow store
_NEGLIGIBLE_S = 0.05
_PREFILL_MEMORY_TOKENS = 65536


class PrefetchPolicy:
    """Gives the deadline of a read under each prefetch policy, and keeps the timings that `auto` needs.

    `auto` waits while the read is ahead of where recomputing would be, plus a slack. The slack is 5% of the
    time to recompute all, or 50% once a read has been faster than that, and at least 0.2 s. After a slower
    read nobody waits, for 1 s at first and twice as long each time. Until a prefill has been timed, `auto` is
    `timeout`.
    """

    def __init__(self, options: CoreOptions) -> None:
        self._options = options
        self._prefill_s = 0.0
        self._prefill_tokens = 0.0
        self.forget_store()

    def forget_store(self) -> None:
        self._store_won = False
        self._pause_s = 0.0
        self._paused_until_s = 0.0

    def _recompute_s(self, tokens: int) -> float:
        return tokens * self._prefill_s / self._prefill_tokens

    def deadline_s(self, began_s: float, tokens: int, arrived_tokens: int, is_decoder: bool = False) -> float:
        """Return when to stop waiting for a read of `tokens`, of which some have arrived.

        A decoder goes by `timeout` at least, since a prefill of its own would stall its streams.
        """
        options = self._options
        policy = options.prefetch_policy
        if is_decoder and policy != "wait_complete":
            policy = "timeout"
        if policy == "best_effort" or (policy == "auto" and began_s < self._paused_until_s):
            return began_s
        if policy == "wait_complete":
            return began_s + LONGEST_WAIT_S
        if policy == "timeout" or not self._prefill_tokens:
            wait_s = options.prefetch_timeout_base_s + options.prefetch_timeout_per_ki_token_s * tokens / 1024
        else:
            slack_s = self._recompute_s(tokens) * (0.5 if self._store_won else 0.05)
            wait_s = max(_SHORTEST_WAIT_S, slack_s) + self._recompute_s(arrived_tokens)
        return began_s + min(wait_s, LONGEST_WAIT_S)

    def prefilled(self, tokens: int, seconds: float) -> None:
        """Add a timed prefill to the moving average of the prefill rate."""
        kept = _PREFILL_MEMORY_TOKENS / (_PREFILL_MEMORY_TOKENS + tokens)
        self._prefill_s = self._prefill_s * kept + seconds
        self._prefill_tokens = self._prefill_tokens * kept + tokens

    def read(self, tokens: int, seconds: float, now_s: float) -> None:
        """Compare a finished read with the time that recomputing would have taken."""
        if self._prefill_tokens and seconds > max(self._recompute_s(tokens), _NEGLIGIBLE_S):
            self.gave_up(now_s)
        else:
            self.forget_store()
            self._store_won = True

    def gave_up(self, now_s: float) -> None:
        """Note that a read was slower than recomputing, and pause the waiting."""
        if now_s >= self._paused_until_s:
            self._store_won = False
            self._pause_s = min(LONGEST_WAIT_S, 2 * self._pause_s or 1.0)
            self._paused_until_s = now_s + self._pause_s
