"""Links a chat's request to the reply that it follows, to judge its hit and to learn who comes back."""

from __future__ import annotations

from dataclasses import dataclass, replace

from xxhash import xxh3_64, xxh3_64_digest

from kvtier.actors.fair.store import TenantStore
from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.actors.wire.messages import SKETCH_ROW_BYTES, Generate, Prefix, Replied
from kvtier.runtime.core.index.leases import REWRITTEN_TOKENS
from kvtier.runtime.keys import TOKEN_BYTES, Namespace

_CAPACITY_BYTES, _ENTRY_BYTES = 32 << 20, 1024
_NEW_ROWS = 64  # the most messages that a next turn is taken to add, such as the results of parallel calls

# A namespace has a credit of warmings for its chats' first turns, and its tenant a credit of new namespaces.
_FIRST_CREDIT, _MOST_CREDIT, _CREDIT_PER_RETURN = 8, 64, 4


@dataclass
class _Turn:
    """A chat's request, and its reply once that has ended."""

    page_size: int
    is_first: bool
    prompt: Prefix
    """The prompt but for its end, which a template may write otherwise in any next turn."""
    computed: Prefix
    """The prompt and the output."""
    name: bytes = b""
    expected: Prefix | None = None
    """How the next turn is expected to begin, if not with `computed`."""
    is_followed: bool = False


class ChatTurns:
    """Recent turns of chats. Only digests are kept.

    A chat that has come back once is always warmed. A first turn may be a client's only one, so warming it
    spends a credit, which the first turns that are followed earn back, whether they were warmed or not.
    """

    def __init__(self, tenants: TenantRegistry) -> None:
        # By `Replied.name`, and also by the request alone, since a client may send a reply back reshaped.
        self._turns = TenantStore[_Turn](tenants, _CAPACITY_BYTES)
        self._credits = TenantStore[int](tenants, _CAPACITY_BYTES)

    def note(self, generate: Generate, page_size: int) -> Generate:
        """Remember a chat's request, and return it with what is known of the turn that it follows."""
        namespace, sketch, tokens = generate.namespace, generate.sketch, generate.tokens
        last, is_exact = self._earlier(namespace, sketch)
        prompt = Prefix.of(tokens[: -REWRITTEN_TOKENS * TOKEN_BYTES], page_size)
        turn = _Turn(page_size, last is None, prompt, Prefix.of(tokens, page_size))
        self._turns.put(namespace, xxh3_64_digest(sketch), turn, _ENTRY_BYTES, generate.arrived_s)
        if not last:
            return generate
        if last.is_first and not last.is_followed:
            self._earn_credit(generate)
        last.is_followed = True
        seen_tokens, rewritten = _compare(last, is_exact, tokens)
        options = replace(generate.options, seen_tokens=seen_tokens, rewritten=rewritten)
        return replace(generate, options=options, follows=last.name)

    def look_up(self, namespace: Namespace, sketch: bytes, tokens: bytes) -> tuple[int | None, bool]:
        """Return the `seen_tokens` and `rewritten` that `note` would give such a request."""
        last, is_exact = self._earlier(namespace, sketch)
        return _compare(last, is_exact, tokens) if last else (None, False)

    def replied(self, message: Replied) -> None:
        if asked := self._turns.get(message.namespace, message.asked):
            turn = _Turn(asked.page_size, asked.is_first, asked.prompt, message.computed, message.name)
            for name in message.asked, message.name:
                self._turns.put(message.namespace, name, turn, _ENTRY_BYTES, message.arrived_s)

    def expect(self, warming: Generate) -> bool:
        """Note how a next turn will begin, and return whether it is worth warming."""
        if not (turn := self._turns.get(warming.namespace, warming.follows)) or turn.is_followed:
            return False
        turn.expected = Prefix.of(warming.tokens, turn.page_size)
        return not turn.is_first or self._spend_credit(warming)

    def _earlier(self, namespace: Namespace, sketch: bytes) -> tuple[_Turn | None, bool]:
        """Return the last turn that a chat continues, and whether it has that turn's reply as it was sent."""
        hasher, names, start = xxh3_64(), [], 0
        for end in range(SKETCH_ROW_BYTES, len(sketch) - SKETCH_ROW_BYTES, SKETCH_ROW_BYTES)[-_NEW_ROWS:]:
            hasher.update(sketch[start:end])
            names.append((hasher.digest(), sketch[end : end + SKETCH_ROW_BYTES]))
            start = end
        for asked, reply_row in reversed(names):
            if turn := self._turns.get(namespace, asked):
                exact = self._turns.get(namespace, asked + reply_row)
                return exact or turn, exact is not None
        return None, False

    def _spend_credit(self, warming: Generate) -> bool:
        own, shared = _accounts(warming.namespace)
        if (credit := self._credits.get(*own)) is None:  # A client may take a new salt for each request.
            credit = _FIRST_CREDIT if self._add_credit(shared, -1, _MOST_CREDIT, warming) else 0
        return self._add_credit(own, -1, credit, warming)

    def _earn_credit(self, generate: Generate) -> None:
        for account, first in zip(_accounts(generate.namespace), (_FIRST_CREDIT, _MOST_CREDIT), strict=True):
            self._add_credit(account, _CREDIT_PER_RETURN, first, generate)

    def _add_credit(self, account: tuple[Namespace, str], change: int, first: int, cause: Generate) -> bool:
        """Change a credit, which is `first` if it is new. Returns False if there is too little to spend."""
        credit = change + (first if (known := self._credits.get(*account)) is None else known)
        if credit >= 0:
            self._credits.put(*account, min(credit, _MOST_CREDIT), _ENTRY_BYTES, cause.arrived_s)
        return credit >= 0


def _accounts(namespace: Namespace) -> tuple[tuple[Namespace, str], tuple[Namespace, str]]:
    return (namespace, "first turns"), (Namespace(tenant=namespace.tenant), "new namespaces")


def _compare(turn: _Turn, is_exact: bool, prompt: bytes) -> tuple[int | None, bool]:
    """Return the `seen_tokens` and `rewritten` of the next turn's `LeaseOptions`."""
    if turn.computed.begins(prompt):
        return turn.computed.tokens, False
    if turn.expected and turn.expected.begins(prompt):
        return turn.expected.tokens, True
    return None, is_exact or not turn.prompt.begins(prompt)  # Otherwise the client may have edited the reply.
