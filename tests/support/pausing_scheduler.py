"""`kvtier serve`. The file $PAUSE_FILE can give a scheduler's pid, and how long each of its steps sleeps.

A pid of 0 stands for every scheduler.
"""

import contextlib
import os
import sys
import time
from pathlib import Path

from kvtier.actors.cli import serve as command

if __name__ == "__main__":
    sys.exit(command.main(sys.argv[1:], command.MODULES | {"scheduler": "support.pausing_scheduler"}))

from kvtier.actors.model.runner import Runner
from kvtier.actors.scheduler.actor import run  # noqa: F401

forward = Runner._forward


def paused_forward(self, step, finish):
    with contextlib.suppress(FileNotFoundError):
        pid, seconds = Path(os.environ["PAUSE_FILE"]).read_text().split()
        if int(pid) in (0, os.getpid()):
            time.sleep(float(seconds))
    return forward(self, step, finish)


Runner._forward = paused_forward
