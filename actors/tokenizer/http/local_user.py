"""Which of this machine's users is at the other end of a TCP connection."""

from __future__ import annotations

import struct
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address

Address = tuple[str, int]


def user_of(client: Address, server: Address) -> int | None:
    """Return the id of the user whose socket is `client`. It is None if that is not known, as off Linux."""
    ends = [(_plain(ip_address(host)), port) for host, port in (client, server)]
    for table in ("tcp", "tcp6"):
        with suppress(OSError), open(f"/proc/net/{table}") as rows:
            for row in rows:
                _, local, remote, _, _, _, _, user, _, inode, *_ = row.split()
                # A socket that was closed has no inode, and may be listed as root's.
                if (
                    local.endswith(f":{client[1]:04X}")
                    and inode != "0"
                    and [_end(local), _end(remote)] == ends
                ):
                    return int(user)
    return None


def _end(text: str) -> tuple[IPv4Address | IPv6Address, int]:
    """Read an address as the kernel lists it: in hex, with each 32-bit word in the machine's byte order."""
    host, port = text.split(":")
    packed = b"".join(struct.pack("=I", int(host[at : at + 8], 16)) for at in range(0, len(host), 8))
    return _plain(ip_address(packed)), int(port, 16)


def _plain(address: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address
