"""The checkpoints of an admitted lease: the one that it holds, where it should take more, and taking them."""

from __future__ import annotations

from contextlib import suppress

from kvtier.runtime.core.allocator import Pages
from kvtier.runtime.core.down.saving import Saving
from kvtier.runtime.core.down.touches import Touches
from kvtier.runtime.core.index import Lease, Node, Purpose, Resume, path
from kvtier.runtime.core.index.history import PrefixHistory
from kvtier.runtime.core.index.leases import REWRITTEN_TOKENS
from kvtier.runtime.core.jobs import Job, Kind
from kvtier.runtime.core.memory.pins import AwaitedPin, Pins
from kvtier.runtime.core.memory.tiers import device_pages
from kvtier.runtime.core.memory.transfers import Transfers
from kvtier.runtime.core.up.resuming import Routes
from kvtier.runtime.errors import Misuse

_SPACING = 16  # along a long prompt, a checkpoint follows so many times its own size in pages


class Checkpoints:
    """Takes a hybrid lease's checkpoints from its admission to its close."""

    def __init__(self, transfers: Transfers, saving: Saving, touches: Touches, pins: Pins) -> None:
        self._transfers, self._saving, self._touches, self._pins = transfers, saving, touches, pins
        self._tiers, self._options = transfers.tiers, transfers.options
        self._routes = Routes(transfers)
        self._history, self._requests = PrefixHistory(self._options.page_size), 0

    # As a lease is admitted

    def wanted(self, lease: Lease, resume: Resume, reach: int) -> int:
        """Return the device pages that a lease needs in all, if its hit is the first `reach` of its key."""
        if not self._options.paged:
            return (0 if lease.admitted else reach) + resume.state_pages
        table = max(lease.wanted + len(lease.key.checkpoint), reach + lease.beyond, len(lease.pages))
        return table + resume.state_pages

    def admitted(self, lease: Lease, resume: Resume) -> None:
        """Divide what the lease holds of its route into the prompt's pages and the checkpoint."""
        tiers, page, base = self._tiers, lease.cached, self._routes.base(lease.cached)
        if (tail := lease.last) and page:
            resume.used[page] = tail
        if lease.purpose not in (Purpose.RUN, Purpose.HOLD):
            return
        if page and tail:
            resume.held, anchor = (tail, base), (head := path(tail, base)[0]).parent
            if not base:  # its state carries on that checkpoint's, and no page before it will expire first
                lease.born_s = min(lease.born_s, head.born_s)
            if lease.purpose is Purpose.RUN:
                tiers.pin(tail)
                tiers.pin_for(lease, anchor)
                resume.pages = device_pages(path(tail, base))
            else:
                tiers.pin_host(tail, base)
                tiers.hold_for(lease, (anchor, 0) if base else None)
        if lease.insert:
            resume.places = self._places(lease, resume)

    def granted(self, lease: Lease, resume: Resume) -> None:
        """Set the last of the lease's fresh pages aside for its state."""
        if state_pages := resume.state_pages:
            resume.spare += lease.pages[-state_pages:]
            del lease.pages[-state_pages:]
            resume.state_pages, resume.sets = (
                0,
                resume.sets + state_pages // self._options.checkpoint_pages[-1],
            )

    def _places(self, lease: Lease, resume: Resume) -> list[int]:
        """Return the boundaries at which the lease should take checkpoints.

        They are the prompt's end, the point where it leaves an earlier prompt, the one that was damaged in
        storage, those that were asked for, and one after every `16 * checkpoint size` pages.
        """
        size, tokens = self._options.page_size, lease.prompt_tokens
        if not (last := tokens // size):
            return []
        self._requests += 1
        runs, known = self._history.add(lease.key, last, self._requests)
        for run in runs:
            run.used_at = self._requests
        resume.asked = {position // size for position in lease.options.checkpoints}
        resume.asked.update(
            pin.pages
            for pin in self._pins.awaited.values()
            if lease.cached < pin.pages <= last and self._is_for(pin, lease, resume)
        )
        ends = [(tokens - short) // size for short in (0, 1, REWRITTEN_TOKENS)]
        spacing = _SPACING * self._options.checkpoint_pages[-1]
        spaced = range(lease.cached + spacing, last - spacing // 2, spacing)
        places = {*ends, max(known, resume.matched), resume.damaged, *spaced, *resume.asked}
        return sorted(page for page in places if lease.cached < page <= last)

    def _is_for(self, pin: AwaitedPin, lease: Lease, resume: Resume) -> bool:
        """Whether the lease's prompt begins with the pin's prefix."""
        is_own = pin.owner.namespace == lease.owner.namespace
        return is_own and pin.prefix_hash == self._routes.hash_at(resume, pin.pages)

    # While it runs

    def release(self, lease: Lease, resume: Resume) -> None:
        """Release the checkpoint that the lease resumed from."""
        if held := resume.held:
            resume.held = None
            if lease.purpose is Purpose.RUN:
                self._tiers.unpin(held[0])
            else:
                self._tiers.unpin_host(*held)

    def renew(self, lease: Lease) -> None:
        """Have the lease's next grant bring another set of pages for its state."""
        resume = _admitted(lease, Purpose.RUN)
        resume.state_pages = self._options.checkpoint_pages[-1]

    def commit(self, lease: Lease, tokens: int) -> None:
        """Publish the lease's oldest set of state pages, which holds the state after `tokens`."""
        resume, tiers = _admitted(lease, Purpose.RUN), self._tiers
        page, count = self._boundary(lease, tokens), self._options.checkpoint_pages[-1]
        if not resume.spare:
            raise Misuse("the lease has no pages for its state; call reserve")
        pages, unused = resume.spare[:count], resume.spare[self._routes.size(page) : count]
        del resume.spare[:count]
        if not (anchor := self._anchor(lease, page)):
            return tiers.device.give(pages)
        route = self._routes.last_leg(resume, page)
        nodes = tiers.publish(lease, route, anchor, route.checkpoint.stop, pages, unused, anchor.end)
        tiers.device.give(unused)
        tiers.pin(nodes[-1])
        tiers.unpin(nodes[-1])
        self._taken(lease, resume, page, nodes)

    def save(self, lease: Lease, tokens: int, pages: Pages, has_room: bool) -> Job | None:
        """Copy the state after `tokens` from an engine's pages, if the host lacks it and has room."""
        resume, tiers = _admitted(lease, Purpose.HOLD), self._tiers
        page = self._boundary(lease, tokens)
        self._check_count(page, pages)
        if not (anchor := self._anchor(lease, page)):
            return None
        route = self._routes.last_leg(resume, page)
        base, end = anchor.end, route.checkpoint.stop
        reach = tiers.reach_on_host(route, end, anchor)
        tiers.pin_host(reach, base)
        host = self._saving.take_host((end - reach.end) * has_room)
        if len(host) < end - reach.end:  # a part of a checkpoint is of no use
            tiers.host.give(host)
            del host[:]
        last, job = self._transfers.fill_host(
            Kind.WRITE, lease, route, reach, host, pages[reach.end - base :]
        )
        if nodes := path(last, base):
            for node in nodes:
                node.storable |= lease.storable
            self._taken(lease, resume, page, nodes)
        tiers.unpin_host(reach, base)
        self._saving.count_unsaved(lease, end - last.end)
        return job

    def load(self, lease: Lease, pages: Pages) -> Job:
        """Copy the checkpoint that the lease resumes from into an engine's pages."""
        if not (held := _admitted(lease, Purpose.HOLD).held):
            raise Misuse("the lease has no hit, and so no checkpoint")
        self._check_count(lease.cached, pages)
        return self._transfers.load_out(*held, pages, held_before=held[1])

    def _boundary(self, lease: Lease, tokens: int) -> int:
        page, rest = divmod(tokens, self._options.page_size)
        if rest or not 0 < tokens <= lease.committed_tokens:
            raise Misuse(f"{tokens} is no page boundary among the {lease.committed_tokens} tokens given")
        return page

    def _check_count(self, page: int, pages: Pages) -> None:
        if len(pages) != (count := self._routes.size(page)):
            raise Misuse(f"the checkpoint has {count} pages, not {len(pages)}")

    def _anchor(self, lease: Lease, page: int) -> Node | None:
        """The node that the checkpoint hangs from, if the lease holds it."""
        tree, tail = self._tiers.tree, lease.last
        if not lease.insert or not self._options.paged:
            return tree.root if lease.insert else None
        return tree.node_ending_at(tail, page) if tail and tail.end >= page else None

    def _taken(self, lease: Lease, resume: Resume, page: int, nodes: list[Node]) -> None:
        """Send a new checkpoint on its way down, and give it to the pins that waited for it."""
        tail, pins = nodes[-1], self._pins
        resume.used[page] = tail
        self._tiers.used_by(lease.engine, nodes)
        if self._options.host_pages:
            self._saving.write_through(nodes)
        for name, pin in list(pins.awaited.items()):
            if pin.pages == page and tail.end == tail.checkpoint and self._is_for(pin, lease, resume):
                with suppress(Misuse):  # the budget is spent
                    pins.add(name, tail, pin.until_s, pin.prompt_tokens, page)
                    self._saving.force_store(path(tail))

    # At its end

    def pin(self, lease: Lease, resume: Resume, name: bytes, until_s: float) -> int:
        """Pin the checkpoint that a pin's lease has found, and return its boundary.

        If that lies before the prompt's end, the pin also waits for a request to take a checkpoint there.
        """
        pins, tail, pages = self._pins, resume.used.get(lease.cached), 0
        if tail and (pins.on_host or tail.device is not None):
            pages = pins.add(name, tail, until_s, lease.prompt_tokens, lease.cached)
        if pages < resume.limit:
            prefix_hash = self._routes.hash_at(resume, resume.limit)
            awaited = AwaitedPin(lease.owner, until_s, resume.limit, lease.prompt_tokens, prefix_hash)
            pins.await_checkpoint(name, awaited)
        return pages

    def runs(self, resume: Resume) -> dict[int, list[Node]]:
        """The nodes of each checkpoint that a lease resumed from or took, and that is still there."""
        return {page: nodes for page in resume.used if (nodes := self.run(resume, page))}

    def run(self, resume: Resume, page: int) -> list[Node]:
        """The nodes of one of those checkpoints, or none if it has gone."""
        tail = resume.used[page]
        return path(tail, self._routes.base(page)) if tail.alive else []

    def used(self, lease: Lease, resume: Resume, runs: dict[int, list[Node]]) -> None:
        """Tell storage of a closed lease's checkpoints, and rank them anew for eviction."""
        if (resumed_from := runs.get(lease.cached)) and self._options.storage:
            self._touches.used(resumed_from, resume.found)
        for nodes in runs.values():
            for node in nodes:
                self._tiers.settle(node)
        if resumed_from and self._options.host_pages:
            self._saving.write_through(resumed_from)


def _admitted(lease: Lease, purpose: Purpose) -> Resume:
    if not (lease.resume and lease.admitted and lease.purpose is purpose):
        raise Misuse("the lease is not admitted, or this is not how its cache takes checkpoints")
    return lease.resume
