"""No run is long enough for `adaptive` to learn anything, so it is given what another has learned."""

from functools import cache
from random import Random

from kvtier.runtime.retention import Retention
from support.core_rig import Rig, prompt


@cache
def learned():
    """From traffic in which a few prompts return often, the others never do, and the store is full."""
    random = Random(0)
    rig = Rig(device_pages=4, host_pages=4, storage=True, eviction_policy="adaptive", checked=False)
    rig.retention = Retention(4, takes_credit=True)
    for turn in range(400):
        rig.serve(prompt(random.randrange(4) if turn % 2 else 1000 + turn, 2))
        rig.sleep_until(turn)
    rig.drain()
    assert rig.learned
    return rig.learned
