"""Several ranks give the output and the fingerprint of one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.numpy import load_file, save_file

from kvtier.actors.model.files import fetch
from support.adapters import tiny_adapter
from support.model_ranks import observe
from support.models import tiny_model
from support.runners import Rig, assert_same

UNEVEN = {"vocab_size": 321, "intermediate_size": 131, "num_hidden_layers": 5, "attention_bias": True}


def check(folder, size, jobs):
    """Each job is a model, the options of its ranks, and a folder of weights to update to."""
    listed = [{"model": str(model), "options": options, "update": update} for model, options, update in jobs]
    (folder / "jobs.json").write_text(json.dumps(listed))
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "GLOO_SOCKET_IFNAME": loopback}
    command = [sys.executable, "-P", "-m", "support.model_ranks", folder]
    ranks = [subprocess.Popen([*command, str(rank), str(size)], env=environment) for rank in range(size)]
    try:
        assert [rank.wait(240) for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    seen = json.loads((folder / "seen.json").read_text())
    for (model, options, update), (results, fingerprints) in zip(jobs, seen, strict=True):
        alone = {name: value for name, value in options.items() if not name.endswith("_size")}
        expected, expected_fingerprints = observe(Rig(model, tokens=256, **alone), update)
        assert_same(results, expected)
        assert fingerprints == expected_fingerprints


@pytest.mark.parametrize(
    ("device", "sizes"),
    [
        pytest.param("cpu", [(2, 1), (1, 2)], marks=pytest.mark.slow),
        pytest.param("cpu", [(4, 1), (2, 2), (1, 4)], marks=pytest.mark.slow),
        pytest.param("cuda", [(2, 1), (1, 2)], marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_tiny_models(tmp_path, device, sizes):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    llama, _, broken = (
        tiny_model(tmp_path / name, seed=seed, mlp_bias=True, **UNEVEN)
        for seed, name in enumerate(["old", "new", "broken"])
    )
    tensors = load_file(broken / "model.safetensors")
    del tensors["model.layers.4.mlp.up_proj.weight"]  # only the last stage misses it
    save_file(tensors, broken / "model.safetensors")
    tiny_adapter(llama, tmp_path / "adapter")
    qwen = tiny_model(tmp_path / "qwen", "qwen3", tie_word_embeddings=True, **UNEVEN)
    jobs = []
    for tp_size, pp_size in sizes:
        options = {"device": device, "tp_size": tp_size, "pp_size": pp_size}
        jobs += [
            (llama, options, str(tmp_path)),
            (qwen, options, None),
            (llama, options | {"load_format": "dummy"}, None),
        ]
    check(tmp_path, tp_size * pp_size, jobs)


@pytest.mark.slow
def test_smollm2_on_three_ranks(tmp_path):
    folder = fetch("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True, progress=print)
    check(tmp_path, 3, [(folder, {"tp_size": 3}, None)])
