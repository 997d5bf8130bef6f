"""The file store and `kvtier store` on a disk that is really full: a tmpfs in a mount namespace."""

import io
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, redirect_stderr, redirect_stdout, suppress
from pathlib import Path

import pytest

from kvtier.actors.cli.store import main
from kvtier.backends import BackendError
from support.stores import chain, disk_bytes, fetch, framed, open_file

UNSHARE = ["unshare", "--mount", "--map-root-user"]
MOUNT = 'mount -t tmpfs -o size=8m tmpfs "$0" && exec "$@"'
VALUES = framed(chain("a", 10))


@pytest.mark.parametrize(
    "writer",
    [
        "closed",
        pytest.param("killed", marks=pytest.mark.slow),
        pytest.param("running", marks=pytest.mark.slow),
    ],
)
def test_a_full_disk_stops_only_writes(tmp_path, writer):
    inside = [*UNSHARE, "sh", "-c", MOUNT, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*inside, "true"], capture_output=True).returncode:
        pytest.skip("this system allows no mount namespace")
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    subprocess.run([*inside, sys.executable, __file__, tmp_path, writer], env=environment, check=True)


def fill(disk):
    with open(disk / "filler", "ab", buffering=0) as filler, suppress(OSError):
        while True:
            filler.write(bytes(4096))
    assert shutil.disk_usage(disk).free == 0


def command(path, *words):
    fill(path.parent)
    with redirect_stdout(io.StringIO()) as text, redirect_stderr(text):
        status = main([*words, "--hicache-storage-backend-extra-config", json.dumps({"path": str(path)})])
    return status, text.getvalue()


def looks_and_reads(path, writer):
    status, text = command(path, "info")
    assert status == 0 and "records   20" in text, text
    assert command(path, "verify") == (0, "20 records are intact. 0 were corrupt.\n")
    fill(path.parent)
    with closing(open_file(path)) as store, ThreadPoolExecutor(4) as threads:
        fill(path.parent)
        with pytest.raises(BackendError):
            store.put(chain("b", 2))
        assert all(map(all, threads.map(fetch, [store] * 8, [VALUES] * 8)))
        assert command(path, "info")[0] == 0
        (path.parent / "filler").unlink()
        assert all(store.put(chain("b", 2)) + fetch(store, VALUES + chain("b", 2)))


def verifies(path, writer):
    with next(path.rglob("*-2.slots")).open("r+b") as file:
        file.write(b"damage")
    status, text = command(path, "verify")
    if writer == "closed":
        assert (status, text) == (1, "19 records are intact. 1 were corrupt and have been dropped.\n")
        assert command(path, "verify")[0] == 0
    else:  # The drop may need room in the index's log.
        assert status and "19 records are intact" in text and "1 were corrupt" in text, text


def clears(path, writer, *words):
    status, text = command(path, "clear", *words)
    assert status == 0, text
    assert not list(path.rglob("*.slots")) and "records   0" in command(path, "info")[1]


def erases(path, writer):
    clears(path, writer, "--all")


def shrinks(path, writer):
    fill(path.parent)
    with closing(open_file(path, "1MB")) as store:
        assert all(fetch(store, VALUES[:2]))
    assert writer != "closed" or disk_bytes(path) <= 1_000_000


def opens_format_1(path):
    """The migration has to wait for room, while reads and a clear go on."""
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "tenants-v1", path)
    status, text = command(path, "verify")
    assert status == 0 and text.endswith("is opened as it is\n4 records are intact. 0 were corrupt.\n"), text
    assert "records   4" in command(path, "info")[1]
    with closing(open_file(path, None)) as store:
        assert (store.get_note("note"), store.tenants_bytes()) == (None, {})
        (path.parent / "filler").unlink()
        assert all(store.put(chain("a", 1, length=8))) and store.info()["records"] == 6
        assert len(store.tenants_bytes()) == 1
    shutil.rmtree(path)
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "tenants-v1", path)
    with next(path.rglob("320-1.slots")).open("ab") as file:  # A store that is worth clearing.
        file.write(bytes(1 << 20))
    clears(path, "closed")
    shutil.rmtree(path)
    (path.parent / "filler").unlink()


def run(disk, writer):
    if writer == "closed":
        opens_format_1(disk / "old")
    for scenario in looks_and_reads, verifies, clears, erases, shrinks:
        path = disk / scenario.__name__
        if writer == "killed":
            if not (child := os.fork()):
                store = open_file(path)
                os._exit(not all(store.put(VALUES)))
            assert os.waitpid(child, 0)[1] == 0
        else:
            store = open_file(path)
            assert all(store.put(VALUES))
            if writer == "closed":
                store.close()
        scenario(path, writer)
        if writer == "running":
            store.close()
        shutil.rmtree(path)
        (disk / "filler").unlink(missing_ok=True)
    fill(disk)
    with pytest.raises(BackendError, match="No space left"):
        open_file(disk / "new")
    assert command(disk / "new", "info")[1].startswith("There is no store")


if __name__ == "__main__":
    run(Path(sys.argv[1]), sys.argv[2])
