"""Records traces of the ranks' steps with torch's profiler."""

from __future__ import annotations

import logging
from contextlib import suppress
from pathlib import Path

from torch import profiler

from kvtier.actors.model.batch import Profiling
from kvtier.actors.model.config import ModelError
from kvtier.actors.model.ranks import Ranks

log = logging.getLogger(__name__)


class Profiler:
    """One rank's profiler. Every rank makes the same calls, on its model's thread, which torch records.

    A failure of the profiler must not end the server, so it is kept for `stop` to report.
    """

    def __init__(self, ranks: Ranks, has_gpu: bool) -> None:
        self._ranks, self._has_gpu = ranks, has_gpu
        self._paths: list[str] = []  # each rank's trace, from a start until its stop
        self._asked: Profiling | None = None  # set until the trace has been written or has failed
        self._recorder: profiler.profile | None = None
        self._steps, self._error, self.is_writing = 0, "", False  # writing a trace makes its step late

    def start(self, asked: Profiling) -> list[str]:
        """Create each rank's trace file, and return their paths."""
        ranks, error = self._ranks, ""
        stages = [f"-PP-{stage}" for stage in range(ranks.pp_size)] if ranks.pp_size > 1 else [""]
        paths = [f"{asked.stem}-TP-{tp}{pp}.trace.json.gz" for pp in stages for tp in range(ranks.tp_size)]
        own = Path(paths[ranks.rank])
        try:
            if self._asked:
                error = "a profile is running; stop it first"
            else:
                own.parent.mkdir(parents=True, exist_ok=True)
                own.touch(0o600, exist_ok=False)
        except (OSError, ValueError) as failure:
            error = f"the trace cannot be written: {failure}"
        if any_error := max(ranks.all_gather_text(error)):
            if not error:
                _remove(own)
            raise ModelError(any_error)
        self._asked, self._paths, self._steps, self._error = asked, paths, 0, ""
        return paths

    def stop(self) -> list[str]:
        """Write the traces unless their last step has done so, and return their paths."""
        if not self._paths:
            raise ModelError("no profile has been started")
        if self._asked:
            self._write(self._asked)
        paths, self._paths = self._paths, []
        if error := max(self._ranks.all_gather_text(self._error)):
            raise ModelError(error)
        return paths

    def before_step(self) -> None:
        if self._asked and self._steps == self._asked.skipped_steps:
            try:
                self._recorder = self._record(self._asked)
            except RuntimeError as error:
                self._fail(error)
        self._steps += 1

    def after_step(self) -> None:
        if self._asked and self._steps == self._asked.skipped_steps + self._asked.steps:
            self._write(self._asked)

    def _record(self, asked: Profiling) -> profiler.profile:
        kinds = profiler.ProfilerActivity
        recorder = profiler.profile(
            activities=[kinds.CPU] + [kinds.CUDA] * (self._has_gpu and "GPU" in asked.activities),
            profile_memory="MEM" in asked.activities,
            with_stack=asked.with_stack,
            record_shapes=asked.record_shapes,
        )
        recorder.start()
        return recorder

    def _write(self, asked: Profiling) -> None:
        path, self.is_writing = self._paths[self._ranks.rank], True
        try:
            recorder = self._recorder or self._record(asked)  # If no step has run, the trace is empty.
            recorder.stop()
            recorder.export_chrome_trace(path)
            log.info("wrote the profile %r", path)
        except (OSError, RuntimeError) as error:
            self._fail(error)
        self._asked, self._recorder, self.is_writing = None, None, False

    def _fail(self, error: Exception) -> None:
        self._error, self._asked = f"there is no trace: {error}", None
        log.warning("%s", self._error)
        _remove(Path(self._paths[self._ranks.rank]))


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
