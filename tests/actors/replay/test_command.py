import gzip
import json
import subprocess
import sys

import pytest

from kvtier.actors.cli.replay import main

RECORDS = [
    {"timestamp": 0, "input_length": 1100, "output_length": 5, "hash_ids": [7, 8, 9]},
    {
        "timestamp": 1,
        "input_length": 1024,
        "output_length": 5,
        "hash_ids": [7, 8],
    },  # its last page is computed
    {
        "timestamp": 2,
        "input_length": 1030,
        "output_length": 5,
        "hash_ids": [2**60, 8],
    },  # 8 has another prefix
    {"timestamp": 3, "input_length": 700, "output_length": 5, "hash_ids": [7, 3]},
]
TEXT = "".join(json.dumps(record) + "\n" for record in RECORDS)
HIT_TOKENS = 960 + 512


@pytest.fixture
def trace(tmp_path):
    path = tmp_path / "$trace$ [b].jsonl"
    path.write_text(TEXT)
    return path


def refusal(capsys, *argv):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, argv)))
    assert stop.value.code == 2
    return capsys.readouterr().err


def test_json_is_one_object_with_the_servers_defaults_and_no_torch(trace):
    code = "import sys; from kvtier.actors.cli import main; main(); assert 'torch' not in sys.modules"
    command = [sys.executable, "-P", "-c", code, "replay", "-", "--max-total-tokens", "4096", "--json"]
    done = subprocess.run(command, input=TEXT, capture_output=True, text=True, check=True)
    result = json.loads(done.stdout)
    assert result.pop("us_per_request") > 0
    assert result == {
        "radix_eviction_policy": "adaptive",
        "page_size": 64,
        "device_tokens": 4096,
        "host_tokens": 8192,
        "requests": 4,
        "oversized_requests": 0,
        "prompt_tokens": 3854,
        "hit_tokens": HIT_TOKENS,
        "host_hit_tokens": 0,
        "hit_rate": HIT_TOKENS / 3854,
        "storage_tokens": 0,
        "storage_hit_tokens": 0,
        "stored_tokens": 0,
    }
    assert "4 of 4 requests" in done.stderr


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(TEXT.encode("utf-8-sig")),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n \r\n").encode(),
        TEXT.replace("\n", "\n\ufeff").encode(),
        TEXT.replace("{", '{"user": "Zoë", ').rstrip().encode("cp1252"),
        TEXT.replace("1100", "1100.0").replace("700", '"700"').replace(": 5,", ": null,").encode(),
    ],
    ids=["gzip", "utf-16", "crlf", "joined", "extra field", "numbers"],
)
def test_it_reads_files_as_people_save_them(trace, capsys, content):
    trace.write_bytes(content)
    assert main([str(trace), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["hit_tokens"] == HIT_TOKENS


@pytest.mark.parametrize(
    "line, cause",
    [
        ('{"input_length": 5', "column"),
        ("[1, 2]", "JSON object"),
        ('{"input_length": 5}', "`hash_ids` is missing"),
        ('{"input_length": -5, "hash_ids": []}', "`input_length` must be from 0"),
        ('{"input_length": NaN, "hash_ids": []}', "whole number"),
        ('{"input_length": 5, "output_length": true, "hash_ids": [1]}', "`output_length`"),
        ('{"input_length": 5, "hash_ids": [[1]]}', "list of integers"),
        ('{"input_length": 48, "hash_ids": [1, 2, 3]}', "--block-size"),
    ],
)
def test_a_bad_record_is_named_by_its_line(trace, capsys, line, cause):
    trace.write_text(f"{TEXT}\n{line}\n")
    message = refusal(capsys, trace)
    assert "line 6" in message and cause in message


def test_a_bad_file_is_refused(trace, capsys):
    assert "No such file" in refusal(capsys, trace.with_name("absent"))
    trace.write_bytes(gzip.compress(TEXT.encode())[:-12])
    assert "damaged" in refusal(capsys, trace)
    trace.write_text("\n")
    assert "no requests" in refusal(capsys, trace)


@pytest.mark.parametrize(
    "flag, value",
    [
        ("--max-total-tokens", "1,000,000"),
        ("--max-total-tokens", "10"),
        ("--radix-eviction-policy", "lru,best"),
        ("--hicache-ratio", "nan"),
        ("--page-size", "0"),
        ("--block-size", "0"),
        ("--plot", "curves.txt"),
    ],
)
def test_a_bad_setting_is_refused_by_its_name(trace, capsys, flag, value):
    assert flag in refusal(capsys, trace, flag, value)


def test_a_prompt_longer_than_the_pool_is_cut_and_reported(trace, capsys):
    main([str(trace), "--max-total-tokens", "768", "--hicache-ratio", "0", "--json"])
    out, err = capsys.readouterr()
    result = json.loads(out)
    assert (result["oversized_requests"], result["hit_tokens"], result["prompt_tokens"]) == (3, 704, 3854)
    assert "3 of 4 prompts exceed" in err


def test_a_sweep_gives_a_table_and_a_plot(trace, capsys):
    plot = trace.with_name("curves.svg")
    sweep = [
        "--max-total-tokens",
        "1000G,1.152k",
        "--radix-eviction-policy",
        "lru,fifo",
        "--hicache-ratio",
        "0",
    ]
    assert main([str(trace), *sweep, "--plot", str(plot)]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert rows[2][-3:] == ["lru", "fifo", "optimum"]
    assert rows[3] == ["1,152", "0", *[f"{(960 + 64) / 3854:.2%}"] * 3]
    assert rows[4] == ["1,000,000,000,000", "0", *[f"{HIT_TOKENS / 3854:.2%}"] * 3]
    assert "offline optimum" in plot.read_text()


def test_a_hybrid_model_hits_only_at_checkpoints(trace, capsys):
    """The second request cannot use the checkpoint of the first. It takes one that the last request hits."""
    flags = [str(trace), "--json", "--page-size", "512", "--checkpoint-tokens", "1000"]
    assert main(flags) == 0
    assert json.loads(capsys.readouterr().out)["hit_tokens"] == 512
    assert "at least 2560" in refusal(capsys, *flags, "--max-total-tokens", 2048)
    assert "--checkpoint-tokens" in refusal(capsys, trace, "--checkpoint-tokens", -1)
