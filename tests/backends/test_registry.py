import subprocess
import sys

import pytest

from kvtier.backends import BackendError, Context
from kvtier.backends.mooncake.options import read_options
from kvtier.backends.registry import backend_names, open_backend

OUTSIDE = """
from kvtier.backends import Backend

class Store(Backend):
    def __init__(self, options, context):
        if "token" in options:
            raise RuntimeError(f"refused\\n{options['token']} at https://user:pw-1234@host")
        self.options, self.context = options, context
    exists = get = put = clear = None

class Unfinished(Backend):
    pass
"""


@pytest.fixture
def outside(tmp_path, monkeypatch):
    (tmp_path / "outside_store.py").write_text(OUTSIDE)
    (metadata := tmp_path / "outside-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: outside\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[kvtier.backends]\nmine = outside_store:Store\nfile = no:No\n"
    )
    monkeypatch.syspath_prepend(tmp_path)


def failure(name, **options):
    with pytest.raises(BackendError) as caught:
        open_backend(name, options, Context())
    assert "\n" not in str(caught.value) and caught.value.__cause__ is None
    return str(caught.value)


def test_listing_and_opening_the_file_store_import_no_client(path):
    script = f"""
import sys
from kvtier.backends import Context
from kvtier.backends.registry import backend_names, open_backend
names = backend_names()
open_backend("file", {{"path": {str(path)!r}}}, Context())
assert [name for name in names if f"kvtier.backends.{{name}}" in sys.modules] == ["file"]
assert not {{"torch", "pytest", "kvtier.runtime"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-P", "-c", script], check=True)


def test_an_entry_point_adds_a_backend_but_replaces_none(outside, path):
    assert backend_names().count("file") == backend_names().count("mine") == 1
    store = open_backend("mine", {"colour": "red"}, Context(tag="fleet"))
    assert (store.options, store.context.tag) == ({"colour": "red"}, "fleet")
    open_backend("file", {"path": path}, Context()).close()


def test_dynamic_passes_on_the_other_options(outside):
    options = {"module_path": "outside_store", "class_name": "Store", "colour": "red"}
    assert open_backend("dynamic", options, Context()).options == {"colour": "red"}
    assert len(options) == 3


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"class_name": "Store"}, "'module_path' is required"),
        ({"module_path": "outside_store", "class_name": 7}, "'class_name' is required"),
        ({"module_path": "no_such_module", "class_name": "Store"}, "check the option 'module_path'"),
        ({"module_path": "outside_store", "class_name": "Nothing"}, "'class_name' must name a subclass"),
        ({"module_path": "pathlib", "class_name": "Path"}, "'class_name' must name a subclass"),
        ({"module_path": "outside_store", "class_name": "Unfinished"}, "abstract"),
    ],
)
def test_dynamic_names_what_to_mend(outside, options, words):
    assert words in failure("dynamic", **options)


def test_an_outside_failure_is_one_line_without_secrets(outside):
    assert (
        failure("mine", token="hunter2")
        == "storage backend mine: RuntimeError: refused *** at https://***@host"
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"password": "hunter2"}, "unknown option 'password'; the options are path, capacity"),
        ({"capacity": "hunter2"}, "option 'capacity': expected a size"),
        ({"capacity": "1,000GB"}, "option 'capacity': expected a size"),
        ({"capacity": "4GiB/2"}, "option 'capacity': expected a size"),
        ({"capacity": True}, "option 'capacity': expected a size"),
        ({"capacity": 0}, "option 'capacity'"),
        ({"capacity": "1e30"}, "option 'capacity'"),
        ({"capacity": float("inf")}, "option 'capacity'"),
        ({"path": ["hunter2"]}, "option 'path'"),
        ({"path": ""}, "option 'path'"),
    ],
)
def test_a_bad_option_is_named_and_not_quoted(options, words, path):
    message = failure("file", **{"path": path} | options)
    assert words in message and "hunter2" not in message


def test_an_unknown_backend_lists_the_known_ones():
    assert "choose from file, valkey, s3" in failure("redis")


@pytest.mark.parametrize(
    ("name", "client"),
    [
        ("valkey", "valkey"),
        ("s3", "obstore"),
        ("mooncake", "mooncake"),
        ("nixl", "nixl"),
        ("hf3fs", "valkey"),
    ],
)
def test_a_missing_client_names_its_extra(name, client, monkeypatch):
    for module in [
        module for module in sys.modules if module.startswith((f"kvtier.backends.{name}", f"{client}."))
    ]:
        monkeypatch.delitem(sys.modules, module)
    monkeypatch.setitem(sys.modules, client, None)
    assert f"install kvtier's extra {name!r}" in failure(name)


def test_mooncakes_settings_come_inline_by_file_and_by_variable(tmp_path, monkeypatch):
    file = tmp_path / "mooncake.json"
    file.write_text(
        '{"protocol": "rdma", "device_name": "file", "local_buffer_size": 0, "theirs": 1}', "utf-8-sig"
    )
    variables = {
        "MASTER": "127.0.0.1:1",
        "PROTOCOL": "tcp",
        "GLOBAL_SEGMENT_SIZE": "1GiB",
        "CONFIG_PATH": file,
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"MOONCAKE_{name}", str(value))
    options = read_options({"device_name": "inline"})
    assert (options.master_server_address, options.global_segment_size) == ("127.0.0.1:1", 1 << 30)
    assert (options.protocol, options.device_name) == ("rdma", "inline")
    file.write_text("hunter2")
    with pytest.raises(BackendError, match=r"mooncake.json' does not hold a JSON object$"):
        read_options({})
