"""The oracle of memory: a page leaves only for a cause, and the right tenant gives way."""

import math

from kvtier.runtime import operations as ops
from kvtier.runtime.core.machine import Asked
from kvtier.runtime.keys import HASH_BYTES, TOKEN_BYTES, chain
from support.core_rig import CLIENT, Rig

_TTL_SHARE = 31 / 32
_IDLE_S = 600


class MemoryOracle(Rig):
    """It also tells the other oracles, by `on_removal`, when pages were rightly removed."""

    def __init__(self, **options):
        self.limits = {}  # by tenant
        self.last_opened_s = {}  # likewise
        self.lossy_roots = set()  # of the trees that may have pages that came through a codec
        self._prefixes = {}
        super().__init__(**options)

    def ttl_s(self, tenant):
        """The age from which a page may go."""
        return (self.limits.get(tenant, {}).get("ttl_s") or math.inf) * _TTL_SHARE

    def on_removal(self, concerns, cause):
        """Pages have gone by a "flush", a new "model", a tenant's "clear" or their "ttl".

        `concerns` says of a page's hash whether it is among them.
        """

    def decide(self, event):
        tiers = self.state.tiers
        root, evicted, config = tiers.tree.root, dict(tiers.evicted_pages), self.core.attachment.config
        instructions = super().decide(event)
        before, self._prefixes = self._prefixes, self._count_prefixes()
        for command in event.commands if isinstance(event, Asked) else ():
            if prompt := getattr(command, "prompt", None):
                if not isinstance(command, ops.Unpin):
                    self.last_opened_s[prompt.namespace.tenant] = self.now_s
            elif isinstance(command, ops.Flush | ops.SetModelId) and event.client == CLIENT:
                self.on_removal(lambda name: True, "flush" if isinstance(command, ops.Flush) else "model")
                before = {}
            elif isinstance(command, ops.ClearTenant):
                self._on_clear(command.tenant)
                before = {edge: each for edge, each in before.items() if each[0] != command.tenant}
        if self.lossy_roots and root is not tiers.tree.root and config is not self.core.attachment.config:
            self.on_removal(lambda name: True, "model")  # the end of a codec flushes too
            before = {}
        self._check_losses(before, evicted)
        self._check_codec()
        for tier, leaves in enumerate(tiers.shared):
            self._check_who_gives_way(tier, leaves)
        return instructions

    def _on_clear(self, tenant):
        self.on_removal(lambda name: self.tenants[self.truth[name][0]] == tenant, "clear")

    def _count_prefixes(self):
        """For each first page in the tree: its tenant, its node, and the pages from there on in each pool."""
        tree, prefixes = self.state.tiers.tree, {}
        for edge, head in tree.root.children.items():
            device = host = 0
            for node in (head, *tree.nodes(head)):
                device, host = device + len(node.device or ()), host + len(node.host or ())
            prefixes[edge] = head.owner.tenant.name, head, device, host
        return prefixes

    def _check_losses(self, before, evicted):
        lost = {"device": 0, "host": 0}
        for edge, (tenant, head, device, host) in before.items():
            if not head.alive and self.now_s - head.born_s >= self.ttl_s(tenant):
                self._on_expiry(edge)
                continue
            *_, device_now, host_now = self._prefixes.get(edge, (0, 0))
            lost["device"] += max(0, device - device_now)
            lost["host"] += max(0, host - host_now)
        for tier, pages in self.state.tiers.evicted_pages.items():
            assert lost[tier] <= pages - evicted[tier], "pages left memory for no reason"

    def _on_expiry(self, edge):
        size = self.size * TOKEN_BYTES
        namespace, tokens, *_ = self.truth[chain(bytes(HASH_BYTES), edge[-size:], size, {0: edge[:-size]}, 0)]
        self.on_removal(
            lambda name: self.truth[name][0] == namespace and self.truth[name][1].startswith(tokens), "ttl"
        )

    def _check_codec(self):
        config, root = self.core.attachment.config, self.state.tiers.tree.root
        if config.hicache_storage_backend == "none":
            return
        if config.hicache_storage_backend_extra_config.get("codec") == "int8":
            self.lossy_roots.add(root)
        else:
            assert root not in self.lossy_roots, "an exact store could get a lossy page"

    def _check_who_gives_way(self, tier, leaves):
        """The tenant with the most pages for its weight, unless it is one that has been idle."""

        def fullness(tenant):
            pages = tenant.pages[tier] + (0 if tier else tenant.promised)
            return pages / self.limits.get(tenant.name, {}).get("memory_share", 1)

        if node := leaves.first():
            tenant = node.owner.tenant
            is_idle = self.now_s - self.last_opened_s.get(tenant.name, 0) > _IDLE_S
            most = max(fullness(leaf.owner.tenant) for leaf in leaves.members)
            assert is_idle or fullness(tenant) == most, "the wrong tenant gives way"
