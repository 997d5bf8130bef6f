"""The identity of a plug-in that has no model_id."""

import os
import shutil
import time

import pytest
import torch
from transformers import AutoConfig

from kvtier.actors.engines import identity
from kvtier.actors.engines.identity import digests, identify, require_unchanged
from support.models import tiny_model
from support.runners import Rig

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SMOLLM = {"is_llama_config": True, "rope_interleaved": False, "transformers.js_config": {"a": {"b": 1}}}


def named(folder, facts=(), dtype=torch.float32, **overrides):
    config = AutoConfig.from_pretrained(folder)
    config.update(overrides)
    return identify("engine", folder.glob("*.safetensors"), config, dtype, dtype, dict(facts))


@pytest.mark.parametrize(
    ("architecture", "fields"),
    [
        ("llama", SMOLLM),
        ("llama", {"rope_scaling": LLAMA3}),
        ("mistral", {"rope_scaling": {"type": "linear", "factor": 2}}),
        ("qwen2", {"rope_scaling": YARN, "sliding_window": 64, "use_sliding_window": False}),
        ("qwen3", {}),
    ],
)
def test_a_plain_model_has_the_servers_identity(tmp_path, architecture, fields):
    folder = tiny_model(tmp_path, architecture, **fields)
    assert named(folder, {"quantization": None}) == (Rig(folder).runner.fingerprint, "")


def test_whatever_shapes_kv_makes_another_identity(tmp_path):
    folder = tiny_model(tmp_path / "a")
    shared = [
        named(folder),
        named(tiny_model(tmp_path / "b", seed=1)),
        named(folder, dtype=torch.bfloat16),
        named(folder, rms_norm_eps=0.1),
        named(folder, rope_parameters={"rope_type": "default", "rope_theta": 500.0}),
    ]
    apart = {
        "quantization": named(folder, {"quantization": "fp8"}),
        "layout": named(folder, {"layout": 0}),
        "is_causal": named(folder, is_causal=False),
        "rope_interleaved": named(folder, rope_interleaved=True),
        "rope_dim": named(folder, rope_parameters={"rope_type": "default", "rope_theta": 1e4, "rope_dim": 8}),
        "dynamic": named(folder, rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}),
        "gelu": named(folder, hidden_act="gelu"),
        "granite": named(tiny_model(tmp_path / "c", model_type="granite")),
    }
    assert not any(each.unshared for each in shared)
    assert all(cause in each.unshared for cause, each in apart.items()), apart
    assert len({each.model_id for each in (*shared, *apart.values())}) == len(shared) + len(apart)


@pytest.mark.parametrize("facts", [{}, {"quantization": "fp8"}])
def test_neither_the_path_nor_the_release_of_transformers_counts(tmp_path, facts, monkeypatch):
    folder = tiny_model(tmp_path / "a")
    before = named(folder, facts)
    kind = type(AutoConfig.from_pretrained(folder))
    later = {"transformers_version": "99", "new_field": 3}
    monkeypatch.setattr(kind, "to_dict", lambda config, to_dict=kind.to_dict: to_dict(config) | later)
    assert named(shutil.copytree(folder, tmp_path / "b"), facts) == before


def test_a_file_is_read_once_until_it_changes(tmp_path, monkeypatch):
    reads, read = [], identity.file_digest
    monkeypatch.setattr(identity, "file_digest", lambda file: reads.append(file) or read(file))
    monkeypatch.setattr(identity, "_SETTLED_NS", 0)
    (file := tmp_path / "weights").write_bytes(b"one")
    first, status = digests([file]), file.stat()
    assert digests([file]) == first and len(reads) == 1
    time.sleep(0.02)
    file.write_bytes(b"two")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (second := digests([file])) != first
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))  # where no folder can be made
    assert digests([file]) == second


@pytest.mark.parametrize("change", ["write", "move", "link"])
def test_weights_that_were_replaced_during_the_start_are_unknown(tmp_path, change):
    old, new, link = tiny_model(tmp_path / "old"), tiny_model(tmp_path / "new", seed=1), tmp_path / "current"
    link.symlink_to(old)
    began_s, files = time.time(), [link / "model.safetensors"]
    time.sleep(0.02)
    (old / "notes.txt").touch()
    require_unchanged(files, began_s)
    if change == "write":
        tiny_model(old, seed=1)
    elif change == "move":
        shutil.rmtree(old)
        new.rename(old)
    else:
        link.unlink()
        link.symlink_to(new)
    with pytest.raises(ValueError, match="has changed since"):
        require_unchanged(files, began_s)
