"""Replay's storage tier, and sizes in bytes."""

import json
from contextlib import closing
from dataclasses import replace
from hashlib import sha256
from random import Random
from types import SimpleNamespace

import pytest

from kvtier.actors.cli.replay import main
from kvtier.actors.replay.sizes import spec_of
from kvtier.actors.replay.store import Store
from kvtier.backends.file import store as file_store
from kvtier.backends.file import transaction
from kvtier.backends.file.rows import slot_cost, slots_budget
from kvtier.backends.slots import uses
from kvtier.runtime import Cache, KVSpec
from kvtier.runtime.core.jobs import Kind, Order
from support import floats
from support.cluster import prompt
from support.engine import with_options
from support.models import tiny_model
from support.stores import chain, keys_of, open_file


@pytest.mark.parametrize("seed", range(3))
def test_it_evicts_what_the_file_store_does(tmp_path, monkeypatch, seed):
    random, clock = Random(seed), SimpleNamespace(now_s=1000, monotonic=lambda: 0)
    clock.time_ns = lambda: clock.now_s * 10**9
    for module in (file_store, transaction, uses):
        monkeypatch.setattr(module, "time", clock)
    model, chains, values = Store(slots_budget(40_000) // slot_cost(100)), [[]], {}
    with closing(open_file(tmp_path, 40_000)) as real:
        for turn in range(150):
            clock.now_s += 1
            credit_s, names = -random.choice([0, 50 * random.random()]), random.choice(chains[-12:])
            names = names[: random.randint(0, 2 * len(names))]
            for page in range(start := len(names), start + random.choice([0, 1, 5])):
                names.append(sha256(b"%d %d" % (turn, page)).digest())
                [values[names[-1]]] = chain(turn, page + 1, heads=1, length=100, first=page)
            chains.append(names)
            puts = [replace(values[name], credit_s=credit_s) for name in names]
            there = [*real.touch_with_credit(keys_of(puts), credit_s), False].index(False)
            if puts[there:]:
                real.put(puts[there:], keys_of(puts[:there]))
            real._uses.flush()
            order = Order(0, Kind.BACKUP, "", 0, len(names), hashes=b"".join(names), credit_s=credit_s)
            retention = model.carry_out(order, clock.now_s).retention
            assert real.exists(keys_of(values.values())) == [name in model.pages for name in values]
            assert (retention and retention.seconds) == pytest.approx(real.eviction_age_s)
        assert real.evicted_values == model.written_pages - len(model.pages) > 100


@pytest.fixture
def replay(tmp_path, capsys):
    """Three prompts of two blocks take turns."""
    rows = [{"input_length": 1025, "hash_ids": [turn % 3, 9]} for turn in range(9)]
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))

    def run(*flags, as_json=True):
        assert (
            main([str(tmp_path / "trace"), "--page-size=512", *map(str, flags), *["--json"] * as_json]) == 0
        )
        text = capsys.readouterr().out
        return list(map(json.loads, text.splitlines())) if as_json else text

    return run


def test_each_size_of_storage_gets_a_row_and_a_bar(replay, tmp_path):
    flags = "--max-total-tokens=1536", "--hicache-ratio=0", "--storage-tokens=1M, 0"
    none, large = replay(*flags, "--radix-eviction-policy=lru")
    assert [none[name] for name in ("storage_tokens", "hit_tokens", "stored_tokens")] == [0, 0, 0]
    assert (large["host_tokens"], large["storage_tokens"], large["stored_tokens"]) == (0, 999_936, 3072)
    assert large["hit_tokens"] == large["storage_hit_tokens"] == 6 * 1024
    table = replay(*flags, "--plot", tmp_path / "plot.svg", as_json=False).splitlines()
    assert table[4].split() == ["1,536", "0", "999,936", "66.60%", "66.60%", "3,072"]
    assert "what each tier adds" in (tmp_path / "plot.svg").read_text()


def test_sizes_in_bytes_follow_the_model_and_its_dtype(replay, tmp_path):
    model = tiny_model(tmp_path / "model")
    token_bytes = spec_of(str(model), None, "auto", "auto").token_bytes
    flags = (
        "--model-path",
        model,
        f"--max-total-tokens={4096 * token_bytes}B",
        f"--hicache-size={1024 * token_bytes}b",
    )
    for kv_dtype, tokens in ("auto", 4096), ("float32", 2048), ("fp8_e4m3", 8192):
        [result] = replay(*flags, "--kv-cache-dtype", kv_dtype)
        assert (result["device_tokens"], result["host_tokens"]) == (tokens, tokens // 4)
    assert replay("--model-path", tmp_path / "absent", "--max-total-tokens=4096")[0]["device_tokens"] == 4096


@pytest.mark.parametrize("codec", ["none", "int8"])
def test_a_store_of_so_many_bytes_holds_what_a_real_one_does(replay, tmp_path, codec):
    model = tiny_model(tmp_path / "model")
    extra = "--hicache-storage-backend-extra-config", json.dumps({"codec": codec})
    [result] = replay("--model-path", model, "--storage-tokens=500kB", "--page-size=16", *extra)
    settings = with_options(
        tmp_path, {"capacity": "500kB", "codec": codec}, page_size=16, max_total_tokens=4096
    )
    with Cache(spec_of(str(model), None, "auto", "auto"), settings, model_id="m") as cache:
        floats.serve(cache, prompt(4096))
        cache.drain()
        cache.flush()
        assert cache.lookup(prompt(4096))["storage"] == result["storage_tokens"] < 4000


def test_the_kv_of_another_architecture_comes_from_its_config(tmp_path):
    import transformers

    sizes = {"num_hidden_layers": 4, "num_key_value_heads": 2, "head_dim": 16, "sliding_window": 25}
    transformers.AutoConfig.for_model("gemma2", **sizes).save_pretrained(tmp_path)
    spec = spec_of(str(tmp_path), None, "auto", "auto")
    assert spec.token_bytes == KVSpec.mha(2, 2, 16, "bfloat16").token_bytes
    assert spec.checkpoint_pages(1000, 8) == 3


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--storage-tokens=2GB"], "--storage-tokens is in bytes, which needs --model-path"),
        (["--hicache-size=2"], "--hicache-size is in bytes, which needs --model-path"),
        (["--storage-tokens=2GB", "--model-path=/absent"], "not a folder"),
        (["--storage-tokens=5"], "at least one page"),
        (["--storage-tokens=-1"], "expected token counts"),
        (["--storage-tokens=2 gigab"], "expected a size"),
    ],
)
def test_a_bad_size_is_named(replay, capsys, flags, cause):
    with pytest.raises(SystemExit, match="2"):
        replay(*flags)
    assert cause in capsys.readouterr().err
