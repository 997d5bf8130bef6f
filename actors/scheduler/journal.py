"""Keeps updated weights and loaded adapters across torchrun's restarts of a group that spans machines.

On one machine the supervisor remembers them. In a group it is restarted too, and clients would silently get
the model of the launch. So rank 0 notes them in torchrun's private folder, which lasts as long as torchrun.
"""

from __future__ import annotations

import os
from pathlib import Path

from pydantic import BaseModel

from kvtier.actors.wire.link import Adapters, Link, WeightsUpdated


class Changes(BaseModel):
    weights: WeightsUpdated | None = None
    adapters: Adapters | None = None


class Journal:
    """Outside such a group it keeps nothing."""

    def __init__(self, link: Link) -> None:
        self._path: Path | None = None
        self.changes = Changes()
        spans_machines = link.settings.tp_size * link.settings.pp_size > link.local_ranks
        if spans_machines and (error_file := os.environ.get("TORCHELASTIC_ERROR_FILE")):
            self._path = Path(error_file).parents[2] / "kvtier.json"  # of FOLDER/attempt_N/RANK/error.json
            if self._path.exists():
                self.changes = Changes.model_validate_json(self._path.read_bytes())

    def note(self, **changes: WeightsUpdated | Adapters) -> None:
        if self._path:
            self.changes = self.changes.model_copy(update=changes)
            (draft := self._path.with_suffix(".new")).write_text(self.changes.model_dump_json(), "utf-8")
            draft.replace(self._path)
