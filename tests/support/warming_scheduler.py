"""`playing_scheduler`, which shows its warmings' steps in the folder $WARMING_FOLDER, and can hold them.

Each step adds a line with its first position and its tokens to `steps`. While `hold` exists, a step waits if
the file `steps` has as many lines as `hold` says.
"""

import os
import sys
import time
from pathlib import Path

from kvtier.actors.cli import serve as command

if __name__ == "__main__":
    sys.exit(command.main(sys.argv[1:], command.MODULES | {"scheduler": "support.warming_scheduler"}))

from kvtier.actors.model.runner import Runner
from kvtier.actors.scheduler.batching import Batcher
from support.playing_scheduler import run  # noqa: F401

FOLDER = Path(os.environ["WARMING_FOLDER"])
plan, step, warming_chunks = Batcher.plan, Runner.step, []


def watched_plan(self):
    batch = plan(self)
    warming_chunks[:] = [chunk for request, chunk in batch if request.generate.options.warming]
    assert not warming_chunks or len(batch) == 1, "a warming shares a step"
    return batch


def is_held():
    try:
        return len((FOLDER / "steps").read_text().splitlines()) >= int((FOLDER / "hold").read_text())
    except FileNotFoundError:
        return False


def watched_step(self, chunks):
    for chunk in warming_chunks:
        with open(FOLDER / "steps", "a") as file:
            file.write(f"{chunk.start} {len(chunk.tokens)}\n")
        while is_held():
            time.sleep(0.005)
    return step(self, chunks)


Batcher.plan, Runner.step = watched_plan, watched_step
