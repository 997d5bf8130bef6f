"""Proof that the oracles can fail: every simulator that a planted fault concerns must notice it."""

from typing import NamedTuple

import pytest
from simulation.kinds import GROUPS, HYBRID, KINDS, PLAIN, WITH_PEERS, WITH_TENANTS
from simulation.learning import learned
from simulation.simulator import Simulator, simulate

from kvtier.runtime.core.control.attachment import Attachment
from kvtier.runtime.core.control.copies import Copies
from kvtier.runtime.core.control.drains import Drains
from kvtier.runtime.core.control.groups import Groups
from kvtier.runtime.core.control.prompts import PromptOperations
from kvtier.runtime.core.down.demotion import Demotion
from kvtier.runtime.core.down.handoffs import Handoffs
from kvtier.runtime.core.down.lending import Lending
from kvtier.runtime.core.down.saving import Saving
from kvtier.runtime.core.down.touches import Touches
from kvtier.runtime.core.down.write_admission import WriteAdmission
from kvtier.runtime.core.eviction.fair import FairLeaves
from kvtier.runtime.core.index.leases import Lease
from kvtier.runtime.core.index.tree import Node
from kvtier.runtime.core.machine import Core
from kvtier.runtime.core.memory.backlog import Backlog
from kvtier.runtime.core.memory.transfers import Transfers
from kvtier.runtime.core.sharing import Share
from kvtier.runtime.core.state import CoreState
from kvtier.runtime.core.tenancy.removal import Removal
from kvtier.runtime.core.up.admission import Admission
from kvtier.runtime.core.up.checkpoints import Checkpoints
from kvtier.runtime.core.up.partial_pages import PartialPages
from kvtier.runtime.core.up.prefetch import Prefetcher
from kvtier.runtime.core.up.resuming import Resuming, Routes
from support.mutants import plant


class Planted(NamedTuple):
    function: object
    old: str
    new: str
    complaint: str
    kinds: tuple = KINDS
    focus: str = "audit"
    """The action that shows it soonest."""


# fmt: off
FAULTS = {
    # Wrong pages and leaks
    "a failed transfer is believed": Planted(
        Transfers.report, "min(good, job.count)", "job.count if ended and kind.target else good",
        "wrong page|wrong checkpoint|source changed|untrue|not stored"),
    "a partial page is taken from another prefix": Planted(
        PartialPages.find, "kept.after is tail and ", "", "wrong page", PLAIN, "arrive"),
    "the page to copy is not pinned": Planted(
        PartialPages.grant, "self._tiers.pin(lease.partial_source)", "pass", "leaked|wrong page",
        (Simulator,)),
    "no whole page serves as a partial one": Planted(
        PartialPages.find, "_MOST_COMPARED if may_pin else 0", "0", "partial page is too short", PLAIN),
    "a cancelled read frees its pages at once": Planted(
        Transfers.cancel, "self._leave_nodes(job)",
        "self._leave_nodes(job); self.tiers.host.give(job.host[job.good :])", "host page is in one place"),
    "pages are loaded in the wrong order": Planted(
        Transfers.load, "host_pages(nodes)", "host_pages(nodes)[::-1]", "sources stay"),
    "the namespace is ignored": Planted(
        Core._owned, "prompt.namespace, self._model", "ops.Namespace(), self._model",
        "wrong|untrue|too short|private|not stored"),
    "duplicates are forgotten at the close": Planted(
        CoreState.close, "tiers.device.give(lease.duplicates)", "pass", "device page is in one place"),
    "a clear does not wait for writes": Planted(
        Attachment._clear, "job.id > self._swapped_at", "False", "come back", focus="change_store"),
    "a clear does not wait for blobs": Planted(
        Attachment._clear, "*BLOBS, ", "", "blob could come back", focus="change_store"),
    "an exact store gets lossy pages": Planted(
        Attachment._ends_lossiness, "and is_exact", "and False", "a lossy page", focus="change_store"),
    "private pages are stored": Planted(Backlog._lacks, "node.storable and ", "", "private page"),
    "a checkpoint has the state of the boundary before": Planted(
        Routes.last_leg, "self.hash_at(resume, page)", "self.hash_at(resume, max(1, page - 1))",
        "wrong|untrue|private|too short", HYBRID),
    "a checkpoint is let go before it is read": Planted(
        Checkpoints.admitted, "resume.pages = device_pages(path(tail, base))",
        "resume.pages = device_pages(path(tail, base)); self.release(lease, resume)",
        "wrong checkpoint", HYBRID),

    # Waits
    "leases that lack pages are not woken": Planted(
        Admission._wait_for_pages, "self.short[lease] = None", "pass", "will wake"),
    "nobody looks at a load once it is stuck": Planted(
        Admission._wait_for_load, "self._transfers.stuck_s(load)", "lease.deadline_s", "stuck copy"),
    "a lease waits for the pages of stuck jobs": Planted(
        Transfers.any_may_end, "self.context.now_s < self.stuck_s(job)", "True", "stuck jobs"),

    # Hits
    "every plain hit is cut by a page": Planted(
        Admission.match, "lease.limit, node)",
        "max(0, tree.find(lease.key, lease.limit, tree.root)[1] - 1), tree.root)",
        "too short|untrue", PLAIN),
    "the last page is never reused": Planted(
        CoreState.open, "(limit_tokens, tokens)) //", "(limit_tokens, tokens) - options.page_size) //",
        "too short|no reason"),
    "a read stops a page early": Planted(
        Prefetcher.learn, "stored_to = end if", "stored_to = max(job.start, end - 1) if",
        "too short|not stored"),
    "a queued request is not probed for again": Planted(
        Prefetcher.fetch, "probed = lease.fetch.probed_from <= reach.end",
        "probed = lease.fetch.probed_from <= reach.end\n"
        "    if lease.fetch.is_probed and not probed: return False", "too short", PLAIN),
    "the pages before a gap are read only once": Planted(
        Prefetcher.learn, " and fault is Fault.FAILED", "", "too short"),
    "a flush takes a queued request's hit in storage": Planted(
        CoreState.flush, "forget_findings()", "forget_findings(); lease.fetch.stop()", "too short"),
    "a hybrid gives up instead of falling back": Planted(
        Resuming.fall_back, "resume.target - 1", "0", "too short", HYBRID),
    "the device is credited with every hit": Planted(
        Lease.tiers, "self.cached - below, below - storage, storage", "self.cached, 0, 0", "untrue"),
    "the host is credited with storage's hits": Planted(
        Lease.tiers, "below - storage, storage", "below, 0", "untrue|disagrees"),
    "a lookup counts the last page too": Planted(
        PromptOperations.look_up, "open(key, lookup.limit,", "open(key, len(key.data),", "lookup disagrees"),
    "a request calls every miss evicted": Planted(
        Admission._why_absent, "if self._tiers", "if lease.purpose is not _LOOK or self._tiers",
        "lookup disagrees"),
    "a lookup forgets the local store": Planted(
        CoreState._follow_levels, "lease.read_locally += local",
        "lease.read_locally += local * (job.kind is Kind.PREFETCH)", "lookup disagrees"),

    # Storage
    "a drain ends while pages are queued": Planted(
        Saving.drained, "chain(sent, self._tiers.unsaved.items())", "sent", "not stored"),
    "a drain does not wait for blobs": Planted(
        Drains.begin, "(Kind.WRITE, Kind.PUT_BLOB)", "(Kind.WRITE,)", "before a blob", focus="move_blob"),
    "lost pages are not counted": Planted(
        Backlog.lose, "node.end - node.start", "0", "not stored"),
    "skipped pages are not counted": Planted(
        WriteAdmission.closed, "if self._unsaved.skips(node)", "if False", "hid skipped"),
    "storage is told of no hit": Planted(Touches.used, "node.start < end", "False", "in use is not stored"),
    "a page that was lost is never saved again": Planted(
        Backlog._lacks, "node.alive and", "node.alive and not node.lost and", "not stored"),
    "a full store gets nothing": Planted(
        Backlog.is_due, "(node.note and node.note.keep)", "False", "not stored"),
    "a full store skips what is warmed": Planted(
        Backlog.is_due, "node.storable & MUST_STORE or ", "", "not stored"),
    "a prefetch stores nothing": Planted(
        CoreState.close, "self.saving.force_store(path(last))", "pass", "in use is not stored"),

    # Tenants
    "a clear empties every tenant's memory": Planted(
        Removal.retire, "is_gone(head.owner)", "True", "for no reason", WITH_TENANTS),
    "an expiry empties every tenant's memory": Planted(
        Removal.expire, "lambda head: is_over(head.born_s, head.owner)",
        "lambda head: any(is_over(each.born_s, each.owner) for each in head.parent.children.values())",
        "for no reason", WITH_TENANTS),
    "pages expire at half their time": Planted(
        Removal.expire, "ttl_s * TTL_SHARE", "ttl_s / 2", "for no reason|caches nothing", WITH_TENANTS),
    "a clear leaves the tenant's pages in memory": Planted(
        Removal.retire, "is_gone(head.owner)", "False", "outlived|untrue", WITH_TENANTS, "clear_tenant"),
    "a clear stops every tenant's requests from caching": Planted(
        Removal.retire, " if is_gone(lease.owner)", "", "caches nothing|too short", WITH_TENANTS),
    "a clear takes another's hit in storage": Planted(
        Removal._remove, "_nodes_of(lease) if node.alive", "_nodes_of(lease)", "too short|untrue",
        WITH_TENANTS),
    "a visitor's new weights empty the cache": Planted(
        Core._set_model_id, "owner.model == old", "True", "for no reason|caches nothing", WITH_TENANTS),
    "no tenant's page is ever stored": Planted(
        Backlog._lacks, "node.alive and", "node.alive and not node.owner.tenant.name and", "not stored",
        WITH_TENANTS),
    "every tenant's request is private": Planted(
        Removal.opened, "if tenant.clearing:", "if tenant.name:", "not stored|too short", WITH_TENANTS),
    "a retraction undoes a clear": Planted(
        Removal.opened, "self.was_cleared_since(tenant, arrived_s)", "False", "undone", WITH_TENANTS,
        "retract"),
    "a tenant's only request is held to its share": Planted(
        Demotion.make_fair_room, "is_alone or ", "", "no share|nothing is held", WITH_TENANTS),
    "pages that make way for a neighbour are not copied": Planted(
        Share.vacate, "self._callbacks.move(sources, targets)", "pass", "wrong|source changed", WITH_TENANTS,
        "share_host"),
    "a neighbour takes pages that a job is using": Planted(
        Share.movable, "pages[~np.isin(pages, np.frombuffer(busy, np.int32))]", "pages", "sources stay",
        WITH_TENANTS, "share_host"),
    "the emptiest tenant gives way": Planted(
        FairLeaves._take_changes, "-pages /", "pages /", "wrong tenant", WITH_TENANTS),
    "a tenant's weight is ignored": Planted(
        FairLeaves._take_changes, " / tenant.weight", "", "wrong tenant", WITH_TENANTS),

    # Engines in groups
    "the first rank to report stands for all": Planted(
        Copies.heard, "if copying.owing:", "if False:", "wrong page|no longer its own", GROUPS, "arrive"),
    "one rank's failed copy is overlooked": Planted(
        Copies.heard, "min(copying.good, copied.good)", "copied.good", "wrong page", GROUPS, "arrive"),
    "every rank with a head writes it": Planted(
        Copies._start, " if is_load or rank.writes", "", "not written once", GROUPS, "arrive"),
    "a group is whole with one rank missing": Planted(
        Groups.gather, "len(seats) == len(seats[0].writers)", "len(seats) >= len(seats[0].writers) - 1",
        "not written once|wrong page|not every rank", GROUPS, "arrive"),
    "ranks that bring their pages save the wrong ones": Planted(
        Copies._start, "ask.pages[at : at + job.count]", "ask.pages[: job.count]", "wrong page", GROUPS,
        "arrive"),
    "a frozen rank's save frees its pages at once": Planted(
        Copies.abandon, " and copying.job.kind is Kind.LOAD", "", "no longer its own", GROUPS, "freeze"),
    "an ended group's save is believed": Planted(
        Copies.abandon, "self._state.transfers.cancel(copying.job)", "pass", "wrong page", GROUPS, "kill"),
    "a frozen engine keeps its leases": Planted(
        Core._end, "self._close(member, number)", "pass", "frozen engine holds", GROUPS, "freeze"),
    "a stalled engine goes on taking host pages": Planted(
        Copies.is_backed_up, "len(group.members) == 1", "True", "whole pool", GROUPS, "arrive"),
    "a request waits for a frozen engine's save": Planted(
        Admission.advance, "writing.client and writing.client != lease.client", "False", "waits for another",
        GROUPS, "arrive"),
    "a flush takes the pages that two engines use": Planted(
        Node.is_only_for, "self.users == [engine]", "engine in self.users", "lost its pages|caches nothing",
        GROUPS, "flush"),
    "a flush takes every model's pages": Planted(
        CoreState.flush_own, "node.owner.model == model and ", "", "lost its pages|caches nothing",
        GROUPS, "flush"),
    "a flush stops other engines from caching": Planted(
        CoreState.flush_own, "lease.engine is not engine", "False", "caches nothing|lost its pages", GROUPS,
        "flush"),
    "a flush leaves all that lies below a shared prefix": Planted(
        Removal.flush, "tiers.drop_host(node)", "pass", "own pages", GROUPS, "flush"),
    "a drain waits for every engine": Planted(
        Node.concerns, "engine is None or", "True or", "concerns another", GROUPS, "start_drain"),
    "an engine hears of others' losses": Planted(
        Backlog.tally, "engine or self", "self", "concerns another|hidden", GROUPS, "start_drain"),
    "an engine hears of no loss": Planted(
        Backlog.count_lost, "engine.lost_pages += pages", "pass", "hidden", GROUPS, "start_drain"),
    "engines share their patience": Planted(
        Prefetcher.policy_for, "self._policies[engine] if engine else self.policy", "self.policy",
        "impatient", GROUPS, "pass_time"),
    # Peers
    "a peer gets private pages": Planted(
        Lending._offered, "node.storable & MAY_STORE and ", "", "private page", WITH_PEERS[:1]),
    "an exact peer gets lossy pages": Planted(
        Lending._offered, "options.is_lossy > terms.takes_lossy", "False", "lossy page", WITH_PEERS[:1],
        "change_store"),
    "a peer's time limit is ignored": Planted(
        Lending._offered, "terms.max_age_s", "1e9", "too old", WITH_PEERS[:1], "pass_time"),
    "a page's age stays behind": Planted(
        Lending._sends, "self._age_s(last)", "0.0", "age was lost", WITH_PEERS[:1], "pass_time"),
    "peers pin without a limit": Planted(
        Lending._begins, "pinned + end - asked.start > share", "False", "pin too much", WITH_PEERS[:1]),
    "a peer's page counts as stored": Planted(
        Transfers._publish_host, "< job.from_peers", "< 0", "not stored", WITH_PEERS[:1]),
    "a decoder that leaves releases nothing": Planted(
        Handoffs.closed, "self.release_source(lease)", "pass", "peer holds", WITH_PEERS[:1], "abort"),
}
# fmt: on

_BROKEN_INVARIANTS = ("in one place", "sources stay", "will wake")


def cases():
    """`make test` tries each fault on one simulator, and `make test-slow` on the others."""
    for name, fault in FAULTS.items():
        for kind in fault.kinds:
            marks = () if kind is fault.kinds[0] else pytest.mark.slow
            yield pytest.param(name, kind, id=f"{name}-{kind.__name__}", marks=marks)


@pytest.mark.parametrize("name, kind", list(cases()))
def test_a_planted_fault_is_caught(monkeypatch, name, kind):
    fault = FAULTS[name]
    learned()  # by a sound core
    plant(monkeypatch, fault.function, fault.old, fault.new)
    # The core's own `check` takes half of the time, so it runs only for the faults that it is to find.
    checks_core = fault.complaint.endswith(_BROKEN_INVARIANTS)
    with pytest.raises(AssertionError, match=fault.complaint):
        for seed in range(300):
            simulate(seed, 400, kind, checks_core, fault.focus)
    monkeypatch.undo()
    simulate(seed, 400, kind, checks_core, fault.focus)  # so it was the planted fault that failed this seed
