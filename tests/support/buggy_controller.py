"""`kvtier serve`, whose core has a bug that the file $BUG_FILE sets off once."""

import os
import sys
from pathlib import Path

from kvtier.actors.cli import serve as command

if __name__ == "__main__":
    sys.exit(command.main(sys.argv[1:], command.MODULES | {"controller": "support.buggy_controller"}))

from kvtier.actors.controller.actor import run  # noqa: F401
from kvtier.runtime.core.state import CoreState

commit = CoreState.commit


def buggy_commit(*arguments):
    if (file := Path(os.environ["BUG_FILE"])).exists():
        file.unlink()
        raise AssertionError("planted")
    commit(*arguments)


CoreState.commit = buggy_commit
