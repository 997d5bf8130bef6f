"""A tenant registry on a clock that the test moves."""

from kvtier.actors.fair.tenants import TenantRegistry
from kvtier.runtime.config import TenantLimits


class Clock:
    now_s = 0.0

    def __call__(self):
        return self.now_s


def limits_of(**limits):
    return {name: TenantLimits(**fields) for name, fields in limits.items()}


def registry(clock, **limits):
    """The clock then moves on, since work that began before a registry was made may store nothing."""
    tenants = TenantRegistry(clock)
    tenants.configure(limits_of(**limits))
    clock.now_s += 1
    return tenants
