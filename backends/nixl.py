"""The `file` store, with NIXL's POSIX plug-in moving the values. The two share one format."""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")

from nixl._api import nixl_agent, nixl_agent_config

from kvtier.backends.base import Context
from kvtier.backends.buffers import address_of
from kvtier.backends.file.store import FileOptions, FileStore
from kvtier.backends.options import reported
from kvtier.backends.slots.batched import BatchedSlotFiles, Transfer
from kvtier.backends.slots.files import SlotFiles
from kvtier.backends.spares import Spares

_WHOLE = (0, 1 << 62)  # The POSIX plug-in pins nothing, so all of memory or of a file is registered at once.
_EAGER_POLLS = 64  # Polls before the first sleep. Each poll also submits more of a batch.


class NixlOptions(FileOptions):
    """The options of the `nixl` backend."""

    use_uring: bool = False


class _Agent:
    """A NIXL agent with the POSIX plug-in. Only one thread at a time may use it."""

    def __init__(self, use_uring: bool) -> None:
        config = nixl_agent_config(enable_prog_thread=False, backends=[])
        self._agent = nixl_agent(f"kvtier-{uuid.uuid4()}", config)
        # NIXL's errors share no other base class.
        with reported("NIXL's POSIX plug-in did not start", (Exception,), advice="; check 'use_uring'"):
            self._agent.create_backend("POSIX", {"use_uring": "true"} if use_uring else {})
        self._agent.register_memory([(*_WHOLE, 0, "")], "DRAM")
        self._registered: set[int] = set()  # NIXL keeps only a descriptor's number, so that may be reused.

    def move(self, transfers: Sequence[Transfer], read: bool) -> bool:
        """Read or write a batch, and return whether all of it succeeded."""
        agent, memory, files = self._agent, [], []
        for fd, offset, buffers in transfers:
            if fd not in self._registered:
                agent.register_memory([(*_WHOLE, fd, "")], "FILE")
                self._registered.add(fd)
            for buffer in buffers:
                if size := buffer.nbytes:
                    memory.append((address_of(buffer), size, 0))
                    files.append((offset, size, fd))
                    offset += size
        if not memory:
            return True
        local, remote = agent.get_xfer_descs(memory, "DRAM"), agent.get_xfer_descs(files, "FILE")
        handle = agent.initialize_xfer("READ" if read else "WRITE", local, remote, agent.name)
        try:
            state, polls = agent.transfer(handle), 0
            while state == "PROC":
                if (polls := polls + 1) > _EAGER_POLLS:
                    time.sleep(0.0001)
                state = agent.check_xfer_state(handle)
        except Exception:  # The caller repeats the batch without NIXL, and so learns the cause.
            return False
        finally:
            agent.release_xfer_handle(handle)
        return bool(state == "DONE")


class NixlStore(FileStore):
    """A `file` store whose slots are read and written through NIXL."""

    def __init__(self, options: Mapping[str, Any], context: Context) -> None:
        parsed = NixlOptions.parse(options)
        self._agents = Spares(lambda: _Agent(parsed.use_uring))
        with self._agents.borrow():  # A plug-in that cannot load should end the start.
            super().__init__(parsed.model_dump(include=set(FileOptions.model_fields)), context)

    def close(self) -> None:
        super().close()
        self._agents.idle.clear()

    def _slot_files(self, folder: Path) -> SlotFiles:
        return BatchedSlotFiles(folder, self._move)

    def _move(self, transfers: Sequence[Transfer], read: bool) -> bool:
        with self._agents.borrow() as agent:
            return agent.move(transfers, read)
