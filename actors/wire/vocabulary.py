"""The vocabulary that grammars need. A tokenizer leaves it in the run folder before it sends the first."""

from __future__ import annotations

import os
from dataclasses import astuple, dataclass
from pathlib import Path

import msgpack

_LEFT_AS = "vocabulary"


@dataclass(frozen=True)
class Vocabulary:
    end_ids: list[int]
    definition: str
    """As in `tokenizer.json`. Another kind of tokenizer has the next two in its place."""
    spellings: list[bytes]
    special_ids: list[int]

    @classmethod
    def left_in(cls, run_folder: Path) -> Vocabulary:
        return cls(*msgpack.unpackb((run_folder / _LEFT_AS).read_bytes()))

    def leave_in(self, run_folder: Path) -> None:
        draft = run_folder / f"{_LEFT_AS}.{os.getpid()}"
        draft.write_bytes(msgpack.packb(astuple(self)))
        draft.replace(run_folder / _LEFT_AS)
