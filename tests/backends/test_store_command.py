import json

import pytest

from kvtier.actors.cli.store import main
from support.stores import chain, content, fetch, framed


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
    "words", [["info", "--all"], ["wipe"], ["info", "--hicache-storage-backend", "none"]]
)
def test_misuse_ends_with_status_2(words):
    with pytest.raises(SystemExit, match="2"):
        main(words)
