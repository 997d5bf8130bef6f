import argparse
import json
import subprocess
import sys
import tomllib

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvtier.actors import cli
from kvtier.actors.cli import replay
from kvtier.actors.settings.files import read_file
from kvtier.actors.settings.reader import FILE_STORE_VARIABLES, flag, read_settings
from kvtier.actors.settings.server import Settings
from kvtier.actors.settings.sglang import UNNEEDED
from kvtier.backends.file.store import FileOptions
from kvtier.backends.mooncake.options import MooncakeOptions
from kvtier.runtime.config import CacheConfig, StorageConfig, StorageTuning

EXTRA = "hicache_storage_backend_extra_config"
seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


def read(*argv, env=None, kind=Settings):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (env or {}).items():
            patch.setenv(name, value)
        return read_settings(kind, [str(word) for word in argv], argparse.ArgumentParser("kvtier serve"))[0]


@pytest.fixture
def file(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.fixture
def refusal(capsys):
    def refuse(*argv, env=None):
        with pytest.raises(SystemExit) as exit:
            read(*argv, env=env)
        (line,) = capsys.readouterr().err.splitlines()
        assert exit.value.code == 2
        assert "hunter2" not in line
        return line

    return refuse


words = st.text("abcXYZ019 #:=@%é'\"\\-", min_size=1)
choices = st.fixed_dictionaries(
    {},
    optional={
        "page_size": st.integers(1, 65536),
        "hicache_ratio": st.floats(0, 100),
        "hicache_size": st.sampled_from([0, 2, 1.5, "512mb", "1.5 GB", "4GiB"]),
        "hicache_write_policy": st.sampled_from(["write_back", "write_through_selective"]),
        "disable_radix_cache": st.booleans(),
        "api_key": words,
        "served_model_name": words,
        EXTRA: st.fixed_dictionaries({"path": words, "prefetch_threshold": st.integers(0, 999)}),
    },
)


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {as_toml(inner)}" for key, inner in value.items()) + "}"
    return json.dumps(value)


@seeded
@given(choices)
def test_flags_variables_and_files_give_the_same_settings(file, chosen):
    texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in chosen.items()}
    toml = "".join(f"{name} = {as_toml(value)}\n" for name, value in chosen.items())
    assert tomllib.loads(toml) == chosen
    expected = Settings(**chosen)
    assert read(*(f"{flag(name)}={text}" for name, text in texts.items())) == expected
    assert read(env={f"KVTIER_{name.upper()}": text for name, text in texts.items()}) == expected
    for name, content in {"a.toml": toml, "a.json": json.dumps(chosen), "a.yaml": yaml.dump(chosen)}.items():
        assert read("--config", file(name, content)) == expected


pieces = st.sampled_from(
    [
        *'{}[]":=,#&*!|-?\n\t \0',
        "page_size",
        "port",
        EXTRA,
        "<<",
        "1e999",
        "!!int ",
        "2020-13-45",
        "null",
        "7",
    ]
)


@settings(seeded, max_examples=120)
@given(st.sampled_from(["a.toml", "a.json", "a.yaml"]), st.binary() | st.lists(pieces).map("".join))
def test_any_file_is_read_or_refused_in_one_line(file, capsys, name, content):
    try:
        assert isinstance(read("--config", file(name, content)), Settings)
    except SystemExit as exit:
        assert exit.code == 2
        assert capsys.readouterr().err.count("\n") == 1


def test_a_flag_beats_a_variable_which_beats_the_file(file):
    config = file("a.toml", "port = 1\npage-size = 1\ntp = 4\ndisable_radix_cache = true")
    env = {"KVTIER_PORT": "2", "KVTIER_PAGE_SIZE": "2", "KVTIER_CONFIG": str(config), "KVTIER_HOST": ""}
    result = read("--port", 3, "--disable-radix-cache=false", env=env)
    assert result == Settings(port=3, page_size=2, tp_size=4)


def test_aliases_and_capitals():
    assert read("--model", "m", "--tp", 2, "--log-level", "INFO") == Settings(model_path="m", tp_size=2)
    assert read("--tensor-parallel-size", 2, env={"KVTIER_MODEL": "m"}) == Settings(model_path="m", tp_size=2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"), [("a.toml", "port = 1\r\n"), ("A.JSON", '{"port": 1}\r\n'), ("a.yml", "port: 1\r\n")]
)
def test_files_as_windows_saves_them(file, refusal, name, text, encoding):
    path = file(name, text.encode(encoding))
    if (name, encoding) == ("a.toml", "utf-16"):  # which TOML forbids
        assert "not UTF-8" in refusal("--config", path)
    else:
        assert read("--config", path) == Settings(port=1)


def test_yaml_values_mean_what_they_would_as_flags(file):
    config = file("a.yaml", "api_key: 0123\nserved_model_name: no\npage_size: 010\ncontext_length:\n")
    assert read("--config", config) == Settings(api_key="0123", served_model_name="no", page_size=10)


def test_a_large_yaml_file_is_read_and_refused_like_a_small_one(tmp_path):
    def read_padded(text):
        (tmp_path / "a.yaml").write_text(text + "\n#" * 50_000)
        return read_file(tmp_path / "a.yaml")

    assert read_padded("\ufeffa: &one {b: 010, c: }\r\nd: *one") == {
        key: {"b": "010", "c": None} for key in "ad"
    }
    for text, cause in [
        ("a: 1\na: 2", "a twice"),
        ("a: " + "[" * 100_000, "too deeply|nesting depth"),
        ("a: 'hunter2", "not YAML at line"),
    ]:
        with pytest.raises(ValueError, match=cause) as refusal:
            read_padded(text)
        assert "hunter2" not in str(refusal.value)


def test_yaml_values_are_text_at_every_depth(file):
    text = f"""
        hicache_size: .5
        kv_events_config: {{topic: 1_000, hwm: 010, bind: no}}
        {EXTRA}:
          <<: {{password: 0123}}
          prefetch-threshold: 0100
          extra_backend_tag: 2026-01-15
          capacity:
          hosts: [1.10, 12:30]
    """
    result = read("--config", file("a.yaml", text))
    assert result.hicache_size == 500_000_000
    assert (result.events.topic, result.events.hwm, result.events.bind) == ("1_000", 10, False)
    assert getattr(result, EXTRA) == {
        "password": "0123",
        "prefetch_threshold": 100,
        "extra_backend_tag": "2026-01-15",
        "hosts": ["1.10", "12:30"],
    }


def test_a_stores_own_options_may_be_text_and_have_dashes():
    options = MooncakeOptions.parse(
        {"master-server-address": "a:1", "timeout-s": "010", "check_server": "no"}
    )
    assert (options.timeout_s, options.check_server) == (10, False)


@pytest.mark.parametrize("text", ["2", "2.", "2e0", "+2", " 2.0 ", "2 GB", "2000000000B", "2000mb"])
def test_sizes_as_people_write_them(text):
    assert read("--hicache-size", text).hicache_size == 2 * 10**9


def assert_round_trips(model):
    kind = type(model)
    assert kind(**model.model_dump()) == kind(**model.model_dump(mode="json")) == model
    assert kind.model_validate_json(model.model_dump_json()) == model


@seeded
@given(choices)
def test_settings_read_back_from_their_dump(file, chosen):
    chosen = Settings(**chosen, kv_events_config={"topic": "kv@"})
    for kind in (Settings, CacheConfig, StorageConfig):
        assert_round_trips(kind(**chosen.model_dump(include=set(kind.model_fields))))
    assert_round_trips(chosen.events)
    assert read("--config", file("a.json", chosen.model_dump_json())) == chosen


def test_the_other_models_read_back_from_their_dump():
    assert_round_trips(CacheConfig(hicache_size="1GiB").model_copy(update={"hicache_size": 7}))
    assert_round_trips(StorageTuning(prefetch_threshold=3))
    assert_round_trips(FileOptions())
    assert_round_trips(FileOptions(path="~/kv", capacity="2 GB"))
    assert_round_trips(MooncakeOptions(master_server_address="a:1", global_segment_size="1GiB"))
    assert_round_trips(replay._Settings())
    assert_round_trips(replay._Settings(max_total_tokens="1k,2M", radix_eviction_policy="lru,fifo"))


@pytest.mark.parametrize(
    ("argv", "parts"),
    [
        (["--page-size", "0"], ["--page-size", "an integer >= 1 and <= 65536"]),
        (["--hicache-write-policy", "hunter2"], ["--hicache-write-policy", "write_through_selective"]),
        (["--hicache-storage-backend", "hunter2"], ["--hicache-storage-backend", "none", "file"]),
        (["--hicache-size", "lots"], ["--hicache-size", "4GiB"]),
        (["--hicache-size", "1073741824"], ["--hicache-size", "a bare number is GB"]),
        (["--hicache-size", "nan"], ["--hicache-size"]),
        (["--hicache-ratio", "nan"], ["--hicache-ratio", "finite"]),
        (["--port", "9" * 30], ["--port", "65535"]),
        (["--apikey", "hunter2"], ["'--apikey'", "did you mean --api-key?"]),
        (["--apikey=hunter2"], ["'--apikey'"]),
        (["--api-key", "a", "hunter2"], ["argument 3"]),
        (["--api-key", ""], ["--api-key", "at least 1 character"]),
        (["--api-key"], ["--api-key", "expected one argument"]),
        ([flag(EXTRA), '{"url": "hunter2"'], [flag(EXTRA), "not JSON"]),
        ([flag(EXTRA), '{"prefetch_threshold": "hunter2"}'], [flag(EXTRA), "prefetch_threshold"]),
        (["--config", "missing.toml"], ["missing.toml", "No such file"]),
        (["--config", "a.ini"], [".toml, .yaml"]),
    ],
)
def test_a_bad_flag_is_named(refusal, argv, parts):
    line = refusal(*argv)
    assert all(part in line for part in parts), line


@pytest.mark.parametrize(
    ("name", "text", "part"),
    [
        ("a.yaml", "api_key: *hunter2", "line 1"),
        ("a.yaml", "api_key:hunter2", "must map"),
        ("a.yaml", "api_key=hunter2: 1", "unknown setting 'api_key'"),
        ("a.yaml", "port: !!int hunter2", "not YAML"),
        ("a.yaml", "port: 1\nport: 2", "port twice"),
        ("a.json", '{"tp": 1, "tp-size": 2}', "tp_size twice"),
        ("a.json", '{"api_key": hunter2}', "line 1"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.toml", "api_key = hunter2", "line 1"),
        ("a.toml", "port =\xa01", "line 1, column 7"),
        ("a.yaml", "port: 1\n\thost: hunter2", "line 2, column 1: found character tab"),
        ("a.yaml", "api_key: !hunter2 x", "line 1"),
        ("a.yaml", f"{EXTRA}: {{path: a, path: b}}", "path twice"),
        ("a.yaml", f"{EXTRA}: {{prefetch_threshold: 1, prefetch-threshold: 2}}", "prefetch_threshold twice"),
        ("a.json", '{"kv_events_config": {"hwm": 1, "hwm": 2}}', "hwm twice"),
        ("a.toml", "page_size = true", "page_size in"),
        ("a.toml", "page_sise = 1", "did you mean page_size?"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_file_is_named(refusal, file, name, text, part):
    assert part in refusal("--config", file(name, text))


def test_a_path_that_is_not_utf_8_is_named(refusal):
    assert "--model-path: expected UTF-8 text" in refusal("--model-path", "caf\udce9")


def test_a_bad_variable_is_named(refusal):
    assert "KVTIER_PAGE_SIZE: it should be a valid integer" in refusal(env={"KVTIER_PAGE_SIZE": "hunter2"})
    assert "did you mean KVTIER_API_KEY?" in refusal(env={"KVTIER_APIKEY": "hunter2"})


def test_the_variables_of_a_kubernetes_service_are_not_settings():
    names = ["PORT", "SERVICE_HOST", "SERVICE_PORT_HTTP", "PORT_80_TCP_ADDR", "ROUTER_PORT"]
    assert read(env={f"KVTIER_{name}": "tcp://service:80" for name in names}) == Settings()


def test_other_commands_pass_over_the_settings_of_a_server(file):
    config = file("a.toml", "tp_size = 2\npage_size = 4")
    assert read("--config", config, env={"KVTIER_PORT": "1"}, kind=CacheConfig) == CacheConfig(page_size=4)


def test_unneeded_sglang_flags_get_a_notice(capsys):
    names = " ".join(UNNEEDED.values()).split()
    assert read(*map(flag, names), "page_first") == Settings()
    assert capsys.readouterr().err.count("is not needed") == len(names)


def test_an_sglang_launch_line_starts(capsys, file):
    line = """--model m --tokenizer-path m --dp 1 --nnodes=1 --disable-overlap-schedule --cuda-graph-bs 1 2 4
        --attention-backend triton --dtype half --pipeline-parallel-size 2 --chunked-prefill-size -1
        --trust-remote-code --disable-decode-cuda-graph"""
    config = file("a.yaml", "enable-lora: false\nskip-server-warmup: true")
    result = read(*line.split(), "--config", config, env={"KVTIER_SLEEP_ON_IDLE": "1"})
    honoured = {"trust_remote_code": True, "disable_cuda_graph": True, "chunked_prefill_size": 2**31}
    assert result == Settings(model_path="m", dtype="float16", pp_size=2, **honoured)
    assert capsys.readouterr().err.count("is not needed") == 8


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--enable-metrics --quantization fp8", "as they are stored"),
        ("--ep-size=8", "--tp-size"),
        ("--nnodes 2", "torchrun"),
        ("--ssl-keyfile-password hunter2", "proxy"),
        ("--completion-template hunter2", "model's folder"),
        ("--speculative-algorithm EAGLE", "speculatively"),
        ("--prefetch-threshold 5", "goes in --hicache-storage-backend-extra-config"),
        ("--enable-radix-cache", "--help lists"),
        ("--disable-draft-cache", "--help lists"),
        ("--max-model-len 5", "--help lists"),
    ],
)
def test_what_kvtier_lacks_is_refused_with_the_cause_and_no_guess(refusal, line, cause):
    said = refusal(*line.split())
    assert cause in said and "did you mean" not in said


def test_sglang_variables_are_honoured_or_warned_about(capsys):
    env = dict(zip(FILE_STORE_VARIABLES, ["/kv", "2G"], strict=True))
    assert getattr(read(env=env), EXTRA) == {"path": "/kv", "capacity": "2G"}
    assert not capsys.readouterr().err
    result = read(flag(EXTRA), '{"path": "/mine"}', env=env | {"SGLANG_HICACHE_OTHER": "1"})
    assert getattr(result, EXTRA) == {"path": "/mine", "capacity": "2G"}
    assert capsys.readouterr().err.count("has no effect") == 2
    read("--hicache-storage-backend", "mooncake", env={"SGLANG_HICACHE_MOONCAKE_CONFIG_PATH": "a.json"})
    assert not capsys.readouterr().err


def test_an_unknown_command_lists_the_known(capsys):
    assert cli.main(["sreve"]) == 2
    assert "serve, demo" in capsys.readouterr().err


@pytest.mark.parametrize(("argv", "unwanted"), [("--help", "pydantic"), ("serve --help", "torch")])
def test_help_imports_nothing_heavy(argv, unwanted):
    command = [sys.executable, "-P", "-X", "importtime", "-m", "kvtier.actors.cli", *argv.split()]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.startswith("usage: kvtier")
    assert unwanted not in {line.split()[-1] for line in result.stderr.splitlines()}
