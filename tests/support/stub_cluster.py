"""The real supervisor over actors that only report what happens to them, and so need no torch.

An actor misbehaves if the folder holds a file named for the fault and itself, like `refuse-scheduler1`.
"""

import asyncio
import gc
import json
import os
import signal
import socket
import sys
import threading
from pathlib import Path

from kvtier.actors.wire.link import Signal, StartError, WeightsUpdated

FACTS = {"device": "cpu", "dtype": "float32"}
STORAGE = {"backend": "file", "location": "/somewhere", "capacity_bytes": 1 << 30}


async def run(link):
    folder, name = Path(os.environ["STUB_FOLDER"]), f"{link.role}{link.rank}"

    def note(event):
        with open(folder / "events", "a") as file:
            file.write(f"{event} {name}\n")

    def fault(kind):
        return (folder / f"{kind}-{name}").exists()

    if link.role == "reader":
        link.ready(folder=link.settings.model_path)
        return await link.stopping.wait()
    note("start")
    if fault("refuse"):
        raise StartError("the pools need more memory than there is")
    if fault("crash"):
        raise ZeroDivisionError("a bug")
    if fault("ramble"):
        raise StartError("word " * 400_000 + "and an end")
    if fault("die"):
        os.kill(os.getpid(), signal.SIGKILL)
    if fault("dawdle"):
        threading.Event().wait()
    if fault("stall"):
        await asyncio.Future()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, threading.Event().wait)
    updated = WeightsUpdated("new", str(folder / "new"))
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, link.send, updated)
    seen = {
        "settings": link.settings.model_dump(),
        "threads": link.threads,
        "folder": str(link.model_folder),
        "weights": str(link.weights_folder),
        "endpoint": link.controller_endpoint,
    }
    (folder / f"{name}.json").write_text(json.dumps(seen))
    if link.role == "tokenizer":
        link.on_cluster = lambda: note("ready" if link.cluster.ready else "unready")
        await asyncio.start_server(
            lambda *ends: answer(link, *ends), sock=socket.socket(fileno=link.listen_fd)
        )
    link.ready(**FACTS, storage=STORAGE)
    await link.stopping.wait()
    note("stopping")
    while fault("linger"):
        await asyncio.sleep(0.02)
    await asyncio.sleep(0.05)
    note("stopped")


async def answer(link, reader, writer):
    path = (await reader.readuntil(b"\r\n\r\n")).split()[1]
    if path == b"/freeze_gc":
        link.send(Signal("freeze_gc"))
    if path == b"/stop_elsewhere":
        link.send(Signal("stop"))
    if path == b"/collect":
        gc.collect()
    status = 503 if path == b"/health" and not link.cluster.ready else 200
    state = vars(link.cluster) | {"frozen_objects": gc.get_freeze_count()}
    body = json.dumps(state, default=vars)
    writer.write(f"HTTP/1.1 {status} .\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    writer.close()


if Path(os.environ["STUB_FOLDER"], "deadlock-fork-server").exists():
    signal.signal(signal.SIGUSR1, lambda *_: threading.Event().wait())

if __name__ == "__main__":
    from kvtier.actors.cli import serve as command
    from kvtier.actors.supervisor import cluster, watchdog

    cluster.BACKOFF_S = (0.01,) * 7
    if Path(os.environ["STUB_FOLDER"], "stall-scheduler0").exists():
        watchdog.STALLED_START_TICKS = 2
    modules = dict.fromkeys(["tokenizer", "scheduler", "controller"], "support.stub_cluster")
    if not Path(os.environ["STUB_FOLDER"], "real-reader").exists():
        modules["reader"] = "support.stub_cluster"
    sys.exit(command.main(sys.argv[1:], modules))
