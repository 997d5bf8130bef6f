"""What one `vllm serve` leaves to the next."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.cluster import eventually, prompt
from support.engines.vllm import VLLM
from support.faulty_store import Faults
from support.models import tiny_model
from support.peers import need

need("vllm")

pytestmark = pytest.mark.timeout(900)

COLD = (0, 0, 0)


def lora(model, folder):
    """An adapter for K and V, and the model with it merged in."""
    generator, weights, parts = torch.Generator().manual_seed(0), load_file(model / "model.safetensors"), {}
    for name in [name for name in weights if name.endswith(("k_proj.weight", "v_proj.weight"))]:
        up, down = (torch.randn(shape, generator=generator) / 8 for shape in ((32, 8), (8, 64)))
        weights[name] += up @ down
        stem = f"base_model.model.{name.removesuffix('.weight')}"
        parts |= {f"{stem}.lora_A.weight": down, f"{stem}.lora_B.weight": up}
    merged, adapter = shutil.copytree(model, folder / "merged"), folder / "adapter"
    save_file(weights, merged / "model.safetensors", {"format": "pt"})
    adapter.mkdir()
    save_file(parts, adapter / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["k_proj", "v_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    return adapter, merged


def test_sigterm_waits_for_a_slow_store_and_a_restart_hits_what_dummy_weights_left_alone(tmp_path):
    model, faults, ids = tiny_model(tmp_path / "model"), Faults(tmp_path), prompt(200)
    adapter, merged = lora(model, tmp_path)
    with VLLM(model, tmp_path, "--load-format", "dummy") as engine:
        engine.generate(ids, 1)
        engine.assert_idle()
        assert engine.metric("kvtier_transfer_bytes_total", queue="backup")
        engine.stop()
        assert not list(engine.temp.glob("kvtier*"))

    flags = ("--shutdown-timeout", 0)  # vLLM's default
    with VLLM(model, tmp_path, *flags, **faults.settings) as engine, ThreadPoolExecutor() as threads:
        faults.set({"call": "put", "action": "hold"})
        assert not engine.generate(ids, 1)["meta_info"]["cached_tokens"]
        eventually(faults.is_holding)
        stopped = threads.submit(engine.stop)
        eventually(lambda: "starting resource teardown" in engine.log)
        time.sleep(0.5)
        faults.set()
        stopped.result()
        assert not list(engine.temp.glob("kvtier*"))

    moved = shutil.copytree(model, tmp_path / "moved")
    flags = ("--max-model-len", 2048, "--enable-lora", "--lora-modules", f"tuned={adapter}")
    with VLLM(moved, tmp_path, *flags) as engine:
        assert engine.tiers(ids, model=merged, name="tuned") == COLD
        assert engine.tiers(ids) == (0, 0, 192)
        engine.forget()
        assert engine.tiers(ids, model=merged, name="tuned") == (0, 192, 0)
        engine.assert_idle()
        assert not engine.metric("kvtier_transfer_bytes_total", queue="backup")
