"""Opening a lease through the controller actor, against a bare ZeroMQ asyncio echo of as many bytes.

Both clients await their reply on uvloop, and both servers are other processes.
"""

from __future__ import annotations

import asyncio
import subprocess
import sys
import tempfile
import time
from array import array
from contextlib import ExitStack
from pathlib import Path

import uvloop
import zmq
import zmq.asyncio

sys.path.insert(0, str(Path(__file__).parent))

from report import Row, show
from served import fresh_tokens, ratio

_BLOCKS, _CALLS = 20, 100


async def _echo(endpoint: str) -> None:
    socket = zmq.asyncio.Context().socket(zmq.ROUTER)
    socket.bind(endpoint)
    while True:
        await socket.send_multipart(await socket.recv_multipart())


async def _measure(folder: str, lengths: tuple[int, ...]) -> list[Row]:
    from kvtier.actors import connect
    from kvtier.runtime import KVSpec

    rows = []
    with (
        connect(
            f"ipc://{folder}/cache", KVSpec.mha(1, 1, 8, "float32"), model_id="bench", timeout_s=120
        ) as cache,
        zmq.asyncio.Context() as context,
        context.socket(zmq.DEALER) as socket,
    ):
        socket.connect(f"ipc://{folder}/echo")
        for length in lengths:
            tokens = array("i", fresh_tokens(length))
            with cache.open(tokens) as lease:
                lease.admit(length)
                await lease
                lease.commit(tokens)
            await asyncio.to_thread(cache.drain)
            payload, opens, echoes = tokens.tobytes(), [], []
            for _ in range(_BLOCKS):
                leases = []
                for _ in range(_CALLS):
                    began_s = time.perf_counter()
                    leases.append(cache.open(tokens))
                    await leases[-1]
                    opens.append(time.perf_counter() - began_s)
                assert leases[-1].matched_tokens >= length - cache.page_size
                for lease in leases:
                    lease.close()
                await asyncio.to_thread(cache.stats)
                for _ in range(_CALLS):
                    began_s = time.perf_counter()
                    await socket.send(payload)
                    await socket.recv()
                    echoes.append(time.perf_counter() - began_s)
            rows.append(
                Row(f"open a lease of {length:,} tokens / ZeroMQ echo", *ratio(opens, echoes), at_most=1.3)
            )
    return rows


def run(lengths: tuple[int, ...] = (4096, 13000)) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        flags = [f"--endpoint=ipc://{folder}/cache", "--device=cpu", "--max-total-tokens=65536"]
        flags.append(f'--hicache-storage-backend-extra-config={{"path": "{folder}/store"}}')
        for arguments in (
            ["-m", "kvtier.actors.cli", "controller", *flags],
            [__file__, f"ipc://{folder}/echo"],
        ):
            process = stack.enter_context(
                subprocess.Popen([sys.executable, "-P", *arguments], stdout=subprocess.DEVNULL)
            )
            stack.callback(process.terminate)
        return uvloop.run(_measure(folder, lengths))


if __name__ == "__main__":
    uvloop.run(_echo(sys.argv[1])) if sys.argv[1:] else show(run())
