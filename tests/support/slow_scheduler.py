"""`kvtier serve`, with forward passes that outlast the watchdog's patience with a silent actor."""

import sys
import time

from kvtier.actors.cli import serve as command
from kvtier.actors.supervisor import watchdog

if __name__ == "__main__":
    sys.exit(command.main(sys.argv[1:], command.MODULES | {"scheduler": "support.slow_scheduler"}))

from kvtier.actors.model.runner import Runner
from kvtier.actors.scheduler.actor import run  # noqa: F401

step = Runner.step


def slow_step(self, chunks):
    time.sleep((watchdog.ASLEEP_TICKS + 4) * watchdog.TICK_S)
    return step(self, chunks)


Runner.step = slow_step
