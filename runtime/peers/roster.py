"""`Roster`, the peers that the operator has listed, with a link to each of their addresses."""

from __future__ import annotations

import asyncio
import logging
import socket
from collections.abc import Callable, Sequence
from itertools import chain

from kvtier.runtime.peers.link import Link

log = logging.getLogger(__name__)

RESOLVE_S = 2.0
_MOST_ADDRESSES = 256  # of one name
_IDLE_S = 600.0  # after which the link to a peer's further rank is closed

Address = tuple[str, int]


async def resolve(host: str) -> list[str]:
    """Return a name's addresses. A name that does not exist has none, as a service without pods."""
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        if error.errno not in (socket.EAI_NONAME, socket.EAI_NODATA):
            raise
        return []
    return sorted({str(each[4][0]) for each in found})


class Roster:
    """Looks each name up every 2 s. If the lookup fails, the name keeps its addresses."""

    def __init__(self, listed: Sequence[Address], connect: Callable[[str, int], Link]) -> None:
        self._connect = connect
        self._addresses: dict[Address, list[str]] = {each: [] for each in listed}
        self._further: dict[Address, Link] = {}
        self._past_failures = 0
        self._has_warned = False
        self.links: dict[Address, Link] = {}
        self.following = [asyncio.create_task(self._follow(each)) for each in self._addresses]

    async def _follow(self, listed: Address) -> None:
        while self._addresses[listed] != [listed[0]]:  # An address stands for itself for ever.
            try:
                self._addresses[listed] = (await resolve(listed[0]))[:_MOST_ADDRESSES]
            except OSError as error:
                log.debug("cannot look up the peer %r: %s", listed[0], error)
            wanted = [(host, port) for (_, port), hosts in self._addresses.items() for host in hosts]
            for gone in self.links.keys() - set(wanted):
                self._drop(self.links, gone)
            self.links = {
                each: self.links.get(each) or self._connect(*each) for each in dict.fromkeys(wanted)
            }
            await asyncio.sleep(RESOLVE_S)

    def _drop(self, links: dict[Address, Link], address: Address) -> None:
        (link := links.pop(address)).close()
        self._past_failures += link.failures

    def choose(self, host: str, port: int) -> tuple[list[Link], bool]:
        """Return the links to ask for a request, and whether the host that it names is a listed one.

        The name is only compared, and never looked up. Routers may give another port than the peer's.
        """
        host = host.strip("[]").lower()
        hosts = {host, *chain(*(each for (name, _), each in self._addresses.items() if name == host))}
        if named := [link for link in self.links.values() if link.host in hosts]:
            return [link for link in named if link.port == port] or named, True
        if host and not self._has_warned:
            self._has_warned = True
            log.warning(
                "a request names the host %.100r, which is not among the peers; those are asked", host
            )
        return list(self.links.values()), not host

    def further(self, host: str, port: int) -> Link:
        """Return the link to another rank of a peer, whose rank 0 has given this address."""
        if (link := self._further.get((host, port))) and not link.takes_calls:
            self._drop(self._further, (host, port))  # A new one is given time to connect.
        if not (link := self._further.get((host, port))):
            link = self._further[host, port] = self._connect(host, port)
        return link

    def expire(self, now_s: float) -> None:
        for address, link in list(self._further.items()):
            if not link.takes_calls or now_s - link.used_s > _IDLE_S:
                self._drop(self._further, address)
        for link in self._all():
            link.expire()

    def _all(self) -> list[Link]:
        return [*self.links.values(), *self._further.values()]

    @property
    def failures(self) -> int:
        return self._past_failures + sum(link.failures for link in self._all())

    def close(self) -> None:
        for task in self.following:
            task.cancel()
        for link in self._all():
            link.close(0.1)  # so that a last release gets out
