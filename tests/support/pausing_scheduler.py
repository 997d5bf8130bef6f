"""`kvtier serve`. The file $PAUSE_FILE can give a scheduler's pid, and how long each of its steps sleeps."""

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
    file = Path(os.environ["PAUSE_FILE"])
    pid, seconds = file.read_text().split() if file.exists() else (0, 0)
    if int(pid) == os.getpid():
        time.sleep(float(seconds))
    return forward(self, step, finish)


Runner._forward = paused_forward
