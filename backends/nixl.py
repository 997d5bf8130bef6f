"""The `file` store, with NIXL's POSIX plug-in moving the values. The two share one format."""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")

from nixl._api import nixl_agent, nixl_agent_config

from kvtier.backends.base import BackendError, Context
from kvtier.backends.buffers import address_of
from kvtier.backends.file import FileOptions, FileStore
from kvtier.backends.options import describe
from kvtier.backends.slots import SlotFiles
from kvtier.backends.slots_batched import BatchedSlotFiles, Transfer
from kvtier.backends.spares import Spares


class NixlOptions(FileOptions):
    use_uring: bool = False


class NixlStore(FileStore):
    def __init__(self, options: Mapping[str, Any], context: Context) -> None:
        parsed = NixlOptions.parse(options)
        self._parameters = {"use_uring": "true"} if parsed.use_uring else {}
        self._agents = Spares(self._make_agent)
        with self._agents.borrow():  # A plug-in that cannot load should end the start.
            super().__init__(parsed.model_dump(include=set(FileOptions.model_fields)), context)

    def close(self) -> None:
        super().close()
        self._agents.idle.clear()

    def _slot_files(self, folder: Path) -> SlotFiles:
        return BatchedSlotFiles(folder, self._move)

    def _make_agent(self) -> Any:
        agent = nixl_agent(f"kvtier-{uuid.uuid4()}", nixl_agent_config(enable_prog_thread=False, backends=[]))
        try:
            agent.create_backend("POSIX", self._parameters)
        except Exception as error:  # NIXL's errors share no other base.
            raise BackendError(
                f"NIXL's POSIX plug-in did not start ({describe(error)}); check 'use_uring'"
            ) from None
        return agent

    def _move(self, transfers: Sequence[Transfer], read: bool) -> bool:
        memory, files = [], []
        for fd, offset, buffers in transfers:
            for buffer in filter(None, buffers):
                memory.append((address_of(buffer), buffer.nbytes, 0))
                files.append((offset, buffer.nbytes, fd))
                offset += buffer.nbytes
        ends = {
            fd: max(at + size for at, size, other in files if other == fd)
            for fd in {each.fd for each in transfers}
        }
        with self._agents.borrow() as agent, ExitStack() as cleanup:
            for kind, regions in ("DRAM", memory), ("FILE", [(0, end, fd) for fd, end in ends.items()]):
                cleanup.callback(
                    agent.deregister_memory, agent.register_memory([(*r, "") for r in regions], kind)
                )
            local, remote = agent.get_xfer_descs(memory, "DRAM"), agent.get_xfer_descs(files, "FILE")
            handle = agent.initialize_xfer("READ" if read else "WRITE", local, remote, agent.name)
            cleanup.callback(agent.release_xfer_handle, handle)
            try:
                state = agent.transfer(handle)
                while state == "PROC" and (state := agent.check_xfer_state(handle)) == "PROC":
                    time.sleep(0.0001)
            except Exception:  # As above. The caller repeats the batch, and learns the cause.
                return False
        return bool(state == "DONE")
