import json
import re
import shutil
import time
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import pytest

from kvtier.actors.cli.store import main
from kvtier.runtime import Cache
from support.cluster import prompt
from support.engine import SPEC, serve, with_options
from support.stores import chain, content, fetch, framed

TAGGED = {"extra_backend_tag": "a"}


@pytest.fixture
def command(path, capsys):
    def run(*words, **options):
        extra = json.dumps({"path": str(path), "prefetch_threshold": 0} | options)
        status = main([*words, "--hicache-storage-backend-extra-config", extra])
        return status, "".join(capsys.readouterr())

    return run


def test_info_changes_nothing(command, open_store, path):
    assert command("info") == (0, f"There is no store at {str(path)!r}.\n")
    assert not path.exists()
    store, values = open_store("64MiB"), framed(chain("a", 3))
    store.put(values)
    status, text = command("info", capacity="1kb")
    assert status == 0 and str(path) in text and "64.0 MiB" in text and "records   6" in text
    assert all(fetch(store, values))


def test_info_does_not_resize_a_nixl_store_and_needs_no_client(command, open_store):
    store, values = open_store("64MiB"), chain("a", 3)
    store.put(values)
    status, text = command("info", "--hicache-storage-backend", "nixl", capacity="200kb", use_uring=True)
    assert status == 0 and "64.0 MiB" in text and all(fetch(store, values))


def test_verify_drops_a_record_with_a_flipped_byte_beside_a_running_store(command, open_store, path):
    store, values = open_store(), framed(chain("a", 2))
    store.put(values)
    assert command("verify") == (0, "4 records are intact. 0 were corrupt.\n")
    with next(path.rglob("*-2.slots")).open("r+b") as file:
        file.seek(500)
        file.write(bytes([values[2].buffers[0][500] ^ 1]))
    assert command("verify") == (1, "3 records are intact. 1 were corrupt and have been dropped.\n")
    assert fetch(store, values) == [True, True, False, True]
    assert all(store.put(values) + fetch(store, values))


def test_clear_removes_every_model(command, open_store):
    store, values = open_store(), chain("a", 2) + chain("a", 2, model="other")
    store.put(values)
    assert command("clear")[0] == 0
    assert not any(fetch(store, values)) and store.info()["used_bytes"] == 0


def test_clear_all_leaves_no_value_or_key_on_the_disk(command, open_store, path):
    store, values = open_store(), chain("telltale", 4)
    assert all(store.put(values) + fetch(store, values))
    assert command("clear", "--all")[0] == 0
    left = b"".join(
        each.read_bytes() for each in path.rglob("*") if each.is_file() and "-shm" not in each.name
    )
    assert b"telltale" not in left and not any(content(value.key, 99) in left for value in values)
    assert all(store.put(values) + fetch(store, values))


def test_a_bad_option_is_one_line(command):
    assert command("info", size="hunter2") == (
        2,
        "kvtier store: unknown option 'size'; the options are path, capacity\n",
    )


@pytest.mark.parametrize(
    "words",
    [
        ["info", "--all"],
        ["wipe"],
        ["info", "m"],
        ["clear", "m", "--all"],
        ["info", "--level", "local"],
        ["info", "--hicache-storage-backend", "none"],
    ],
)
def test_misuse_ends_with_status_2(words):
    with pytest.raises(SystemExit, match="2"):
        main(words)


def fill(folder, name, pages, model_id=None, **options):
    settings = with_options(folder.parent, {"path": str(folder)} | options)
    with Cache(SPEC, settings, model_id=model_id or name, model_name=name) as cache:
        return serve(cache, prompt(4 * pages + 1))[2] // 4


def models(text):
    """Each row's id, size, times and name."""
    return re.findall(r"(?m)^([0-9a-f]{24}) +(\S+ \S+)  (\S+ \S+)  (\S+ \S+)  (.*)$", text)


def test_info_lists_each_model_and_clear_takes_one_by_its_name_or_id(command, path):
    began = f"{datetime.now():%Y-%m-%d %H:%M:%S}"
    for name, pages, options in ("org/big", 8, {}), ("line\n\x1b[2J", 2, {}), ("org/big", 4, TAGGED):
        fill(path, name, pages, **options)
    rows = models(command("info")[1])
    assert [(row[1], row[4]) for row in rows] == [
        ("13.1 KiB", "org/big"),
        ("6.6 KiB", "org/big (tag a)"),
        ("3.3 KiB", r"'line\n\x1b[2J'"),
    ]
    assert all(began <= row[2] <= row[3] <= f"{datetime.now():%Y-%m-%d %H:%M:%S}" for row in rows)
    assert command("clear", "org/big")[0] == command("clear", "--model", rows[2][0].upper())[0] == 0
    assert models(command("info")[1]) == [rows[1]]
    assert (fill(path, "org/big", 4, **TAGGED), fill(path, "org/big", 4)) == (4, 0)


def test_clear_of_a_name_that_fits_none_or_two_removes_nothing(command, path):
    for model_id in "ab":
        fill(path, "twin", 2, model_id)
    before = command("info")[1]
    status, text = command("clear", "twin")
    assert status == 2 and all(row[0] in text for row in models(before))
    assert [command("clear", name)[0] for name in ("", "twi", "../", "0" * 24)] == [1] * 4
    assert command("info")[1] == before


def test_records_of_the_first_release_are_listed_without_a_name(command, path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "cache-v1", path)
    assert [row[4] for row in models(command("info")[1])] == ["(unnamed)"]


def test_a_credit_does_not_hide_when_a_page_was_used(command, open_store):
    open_store().put([replace(value, credit_s=-10 * 86400) for value in chain("a", 2, model="f" * 24)])
    [row] = models(command("info")[1])
    assert abs(datetime.fromisoformat(row[2]).timestamp() - time.time()) < 7200


def test_each_action_reaches_the_local_store_too(command, path, tmp_path):
    local = {"local": {"path": str(tmp_path / "near")}}
    fill(path, "m", 2, **local)
    assert len(models(command("info", **local)[1])) == command("verify", **local)[1].count("4 records") == 2
    assert command("clear", "--level", "local", **local)[0] == 0
    assert len(models(command("info", **local)[1])) == 1
    assert command("clear", "m", **local)[0] == 0 and not models(command("info", **local)[1])


def test_notes_stay_within_their_room_and_names_outlast_large_ones(open_store):
    store = open_store()
    for number in range(20):
        store.put_note(f"{number}/name", b"name")
        store.put_note(f"{number}/large", bytes(30_000))
    assert all(store.get_note(f"{number}/name") for number in range(20))
    assert [number for number in range(20) if store.get_note(f"{number}/large")] == [16, 17, 18, 19]
