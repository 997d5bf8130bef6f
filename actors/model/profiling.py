"""Traces of the ranks' steps, by torch's profiler."""

from __future__ import annotations

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torch import profiler

from kvtier.actors.model.batch import Profiling
from kvtier.actors.model.config import ModelError
from kvtier.actors.model.ranks import Ranks

log = logging.getLogger(__name__)


class Profiler:
    """Every rank makes the same calls, on its model's thread: torch records the thread that starts it."""

    def __init__(self, ranks: Ranks, has_gpu: bool) -> None:
        self._ranks, self._has_gpu = ranks, has_gpu
        self._paths: list[str] = []
        self.profile: Profile | None = None

    def switch(self, asked: Profiling | None) -> list[str]:
        self._start(asked) if asked else self._stop()
        return self._paths

    def _start(self, asked: Profiling) -> None:
        ranks, profile, error = self._ranks, None, ""
        stages = [f"-PP-{stage}" for stage in range(ranks.pp_size)] if ranks.pp_size > 1 else [""]
        paths = [
            f"{asked.stem}-TP-{tp}{stage}.trace.json.gz" for stage in stages for tp in range(ranks.tp_size)
        ]
        if self.profile and not self.profile.is_over:
            error = "a profile is running; stop it first"
        else:
            try:
                profile = Profile(asked, Path(paths[ranks.rank]), self._has_gpu)
            except (OSError, ValueError) as failure:
                error = f"the trace cannot be written: {failure}"
        if error := max(ranks.reports(error)):
            if profile:
                profile.discard()
            raise ModelError(error)
        self.profile, self._paths = profile, paths

    def _stop(self) -> None:
        profile, self.profile = self.profile, None
        if not profile:
            raise ModelError("no profile has been started")
        profile.stop()
        if error := max(self._ranks.reports(profile.error)):
            raise ModelError(error)


@dataclass
class Profile:
    """One rank's."""

    asked: Profiling
    path: Path
    has_gpu: bool
    error: str = ""
    """Why it has no trace. A failure of the profiler must not end the server."""
    is_over: bool = False
    _steps: int = 0
    _recorder: profiler.profile | None = None

    def __post_init__(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch(0o600, exist_ok=False)

    def before_step(self) -> None:
        if not self.is_over and self._steps == self.asked.skipped_steps:
            try:
                self._recorder = self._record()
            except RuntimeError as error:
                self._fail(error)
        self._steps += 1

    def _record(self) -> profiler.profile:
        asked, kinds = self.asked, profiler.ProfilerActivity
        recorder = profiler.profile(
            activities=[kinds.CPU] + [kinds.CUDA] * (self.has_gpu and "GPU" in asked.activities),
            profile_memory="MEM" in asked.activities,
            with_stack=asked.with_stack,
            record_shapes=asked.record_shapes,
        )
        recorder.start()
        return recorder

    def after_step(self) -> None:
        if self._steps == self.asked.skipped_steps + self.asked.steps:
            self.stop()

    def stop(self) -> None:
        if self.is_over:
            return
        recorder, self._recorder, self.is_over = self._recorder, None, True
        try:
            recorder = recorder or self._record()  # no step ran, so its trace is empty
            recorder.stop()
            recorder.export_chrome_trace(str(self.path))
            log.info("wrote the profile %r", str(self.path))
        except (OSError, RuntimeError) as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self.error, self.is_over = f"there is no trace: {error}", True
        log.warning("%s", self.error)
        self.discard()

    def discard(self) -> None:
        with suppress(OSError):
            self.path.unlink()
