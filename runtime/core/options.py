"""The numbers and policies that the core works with."""

from __future__ import annotations

from dataclasses import dataclass

from kvtier.runtime.config import StorageConfig, StorageTuning
from kvtier.runtime.errors import Misuse

STAGING_READ_FRACTION = 0.5
"""The `prefetch_fraction` above a machine's controller, where a load displaces as many pages as it brings."""


@dataclass
class CoreOptions:
    """The sizes of the pools, the layout of the model's cache, and the policies."""

    page_size: int
    device_pages: int
    """The size of the device pool. It is 0 where an engine owns the device pages."""
    host_pages: int = 0
    staging: bool = False
    """Whether the host pool caches nothing, and only buffers pages to and from storage."""
    reuse: bool = True
    eviction_policy: str = "lru"
    load_back_threshold: int = 0
    prefetch_fraction: float = 0.8
    pin_fraction: float = 0.25
    tracing: bool = False
    checkpoint_pages: tuple[int, ...] = ()
    """For a hybrid model, the size in pages of a checkpoint at the first page boundary, the second, and so
    on.

    The last entry holds for all later boundaries. Earlier ones are smaller while a sliding window fills.
    """
    paged: bool = True
    """Whether tokens take pages. If not, the model's cache consists of checkpoints alone."""

    machine: bool = False
    """Whether the machine's controller takes the place of the host tier and the store."""
    exclusive: bool = False
    """Whether that may drop its copies of the device's pages, since they are sent again when evicted."""
    peers: bool = False
    """Whether reads ask other machines' caches before the store."""
    lends: bool = False
    """Whether those may read this cache's memory."""

    # These can change while the core runs.
    sharers: int = 1
    """The number of cores that share the host pool's memory."""
    storage: bool = False
    local: bool = False
    """Whether storage has several levels, with a `local` one in front."""
    tag: str = ""
    is_lossy: bool = False
    """Whether memory may hold pages that came through a codec, or were computed after such pages."""
    write_policy: str = "write_through"
    prefetch_policy: str = "wait_complete"
    prefetch_threshold: int = 256
    prefetch_timeout_base_s: float = 1.0
    prefetch_timeout_per_ki_token_s: float = 0.25

    def __post_init__(self) -> None:
        self.host_tier = self.host_pages > 0 and not self.staging
        self.lease_pages = self.device_pages
        """The most pages of tokens that one lease can have, beside a checkpoint and its own state."""
        if self.checkpoint_pages and self.device_pages:
            least = 2 * self.checkpoint_pages[-1] + self.paged
            if self.device_pages < least:
                raise Misuse(
                    f"a device pool of {self.device_pages * self.page_size} tokens is too small for this "
                    f"model's checkpoints; max_total_tokens must be at least {least * self.page_size}"
                )
            self.lease_pages = self.device_pages - least + 1 if self.paged else 2**31 // self.page_size - 1

    @property
    def reads(self) -> bool:
        """Whether there is anywhere to read from: a store or peers."""
        return self.storage or self.peers

    @property
    def piece_pages(self) -> int:
        """The most pages in one backup: an 8th of the host pool, or a 4th of a staging buffer.

        At most two pieces are in flight, which bounds what a slow or hung store can pin.
        """
        return max(1, self.host_pages // (8 * self.sharers if self.host_tier else 4))

    def tune(self, config: StorageConfig) -> None:
        """Take over the policies that can change while the core runs."""
        tuning = StorageTuning.model_validate(config.hicache_storage_backend_extra_config)
        self.local, self.tag = tuning.local is not None, tuning.extra_backend_tag
        self.write_policy = config.hicache_write_policy
        self.prefetch_policy = config.hicache_storage_prefetch_policy
        self.prefetch_threshold = tuning.prefetch_threshold
        self.prefetch_timeout_base_s = tuning.prefetch_timeout_base
        self.prefetch_timeout_per_ki_token_s = tuning.prefetch_timeout_per_ki_token
