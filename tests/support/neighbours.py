"""Rigs whose host pools lie in the same memory."""

from kvtier.runtime.core.sharing import Callbacks
from support.core_rig import Rig


def join(shares, rig, page_bytes):
    def move(sources, targets):
        for pool in rig.host:
            pool.update({target: pool.get(source) for source, target in zip(sources, targets, strict=True)})

    shares.join(rig.state, page_bytes, Callbacks(move, lambda: None))
    return rig


def neighbour(shares, size_bytes, page_bytes, **options):
    """Returns a new rig for an engine that owns its device pages."""
    return join(shares, Rig(device_pages=0, host_pages=size_bytes // page_bytes, **options), page_bytes)


def check_apart(shares):
    """Returns the bytes that are owned."""
    owned = [
        byte
        for share in shares.shares
        for page in set(range(share.state.tiers.host.capacity)) - set(share.state.tiers.host.aside)
        for byte in range(page * share.page_bytes, (page + 1) * share.page_bytes)
    ]
    assert len(owned) == len(set(owned)), "two caches own the same memory"
    return len(owned)
