"""The tree, the keys and the order of eviction, against a dict with an entry for each page."""

from dataclasses import dataclass, field

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from support.core_rig import Rig

CAPACITY = 8
RANKS = {
    "lru": lambda page: page.used_at,
    "mru": lambda page: -page.used_at,
    "lfu": lambda page: (page.hits, page.used_at),
    "priority": lambda page: (page.priority, page.used_at),
}
picks = st.integers(0, 59)


@dataclass(eq=False)
class Page:
    parent: object
    priority: int
    used_at: int = 0
    hits: int = 0


@dataclass
class Holder:
    limit: int
    priority: int
    path: list = field(default_factory=list)
    reserved: int = 0
    private: int = 0
    cached: int | None = None
    flushed: bool = False


class Model:
    """A page is known by its tag: its namespace, all tokens through its own, and the spans among them."""

    def __init__(self, policy):
        self.rank = RANKS[policy]
        self.pages, self.holders, self.clock = {}, {}, 0

    def match(self, tags):
        return [self.pages[tag] for tag in tags if tag in self.pages]

    def held(self):
        return {page for holder in self.holders.values() for page in holder.path}

    def free(self):
        private = sum(holder.private for holder in self.holders.values())
        return CAPACITY - len(self.held() | set(self.pages.values())) - private

    def admit(self, holder, tags, pages, whole_pages):
        if holder.cached is None:
            holder.limit = min(holder.limit, whole_pages)
            holder.path = self.match(tags[: holder.limit])
        lacking = max(0, pages - max(holder.reserved, len(holder.path)))
        if lacking > self.free() + len(set(self.pages.values()) - self.held()):
            if holder.cached is None:
                holder.path = []
            return False
        while self.free() < lacking:
            kept = self.held() | {page.parent for page in self.pages.values()}
            leaves = [tag for tag, page in self.pages.items() if page not in kept]
            del self.pages[min(leaves, key=lambda tag: self.rank(self.pages[tag]))]
        if holder.cached is None:
            holder.cached = len(holder.path)
        holder.private += lacking
        holder.reserved = max(holder.reserved, pages)
        return True

    def commit(self, holder, tags):
        for tag in () if holder.flushed else tags[len(holder.path) :]:
            if tag not in self.pages:
                self.pages[tag] = Page(holder.path[-1] if holder.path else None, holder.priority)
                holder.private -= 1
            holder.path.append(self.pages[tag])

    def close(self, request):
        holder = self.holders.pop(request)
        self.clock += 1
        for position, page in enumerate(holder.path):
            page.used_at, page.priority = self.clock, max(page.priority, holder.priority)
            page.hits += position < holder.cached

    def flush(self):
        self.pages.clear()
        for holder in self.holders.values():
            holder.flushed = holder.cached is not None


class CoreAgainstModel(RuleBasedStateMachine):
    @initialize(
        size=st.sampled_from([1, 2, 3, 16]), bigram=st.booleans(), policy=st.sampled_from(list(RANKS))
    )
    def start(self, size, bigram, policy):
        self.rig = Rig(bigram=bigram, page_size=size, device_pages=CAPACITY, eviction_policy=policy)
        self.model = Model(policy)
        self.prompts = []

    @rule(
        base=picks,
        kept=picks,
        blocks=st.lists(st.integers(0, 2), max_size=4),
        ragged=st.lists(st.integers(0, 1), max_size=2),
        salt=st.sampled_from([None, None, "", "tenant"]),
        span=st.none() | st.tuples(picks, st.sampled_from([b"cat", b"dog"])),
        priority=st.integers(0, 2),
        at_once=st.booleans(),
    )
    def open(self, base, kept, blocks, ragged, salt, span, priority, at_once):
        size = self.rig.size
        tokens, old_salt, spans = self.prompts[base % len(self.prompts)] if self.prompts else ([], "", ())
        tokens = tokens[: len(tokens) - kept % (len(tokens) + 1)]
        tokens = (tokens + [token for token in blocks for _ in range(size)] + ragged)[: CAPACITY * size] or [
            0
        ]
        if span:
            spans = ((span[0] % len(tokens), span[0] % len(tokens) + 2, span[1]),)
        salt = old_salt if salt is None else salt
        self.prompts.append((tokens, salt, spans))
        request = self.rig.open(tokens, salt=salt, spans=spans, priority=priority)
        self.model.holders[request] = Holder(len(request.tags), priority)
        if at_once or len(self.rig.requests) > 3:
            self.admit(-1, 0)
            self.commit(-1, 0)
            self.close(-1)

    def pick(self, which):
        request = self.rig.requests[which % len(self.rig.requests)]
        return request, self.model.holders[request]

    @precondition(lambda self: self.rig.requests)
    @rule(which=picks, short_by=st.just(0) | picks)
    def admit(self, which, short_by):
        request, holder = self.pick(which)
        size, tokens = self.rig.size, max(0, request.lease.prompt_tokens - short_by)
        lease = self.rig.admit(request, tokens).lease
        assert not lease.pending
        assert self.model.admit(holder, request.tags, -(-tokens // size), tokens // size) == (
            not lease.refused
        )
        assert (lease.cached, len(lease.pages)) == (holder.cached or 0, holder.reserved)

    @precondition(lambda self: self.rig.requests)
    @rule(which=picks, short_by=st.just(0) | picks)
    def commit(self, which, short_by):
        request, holder = self.pick(which)
        if request.granted:
            tokens = max(0, min(request.lease.prompt_tokens, holder.reserved * self.rig.size) - short_by)
            self.rig.commit(request, tokens)
            self.model.commit(holder, request.tags[: tokens // self.rig.size])

    @precondition(lambda self: self.rig.requests)
    @rule(which=picks)
    def close(self, which):
        request, _ = self.pick(which)
        self.rig.close(request)
        self.model.close(request)

    @precondition(lambda self: len(self.prompts) % 5 == 4)
    @rule()
    def flush(self):
        self.rig.flush()
        self.model.flush()

    @invariant()
    def both_hold_the_same_pages(self):
        rig = self.rig
        assert len(rig.state.tiers.device.free) == self.model.free()
        for prompt in self.prompts[-8:]:
            pages = len(self.model.match(rig.identify(*prompt)[0]))
            assert rig.in_memory(*prompt) == (pages, pages)


TestCoreAgainstModel = CoreAgainstModel.TestCase
TestCoreAgainstModel.settings = settings(
    max_examples=40,
    stateful_step_count=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
