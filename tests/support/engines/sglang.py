"""SGLang's server, with the ops in site/sglang_cpu.py."""

import json
import secrets

import torch
from safetensors.torch import load_file, save_file

from support.cluster import eventually
from support.engines.driver import ROOT, Engine
from support.models import tiny_model

TWO_RANKS = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
"""The environment for two ranks: SGLang wants a NUMA node for each, or this."""


def adapter(folder, seed):
    """Writes the adapter `folder/lora`. Returns the flags that load it, and the model with it merged in."""
    merged, generator = tiny_model(folder / f"merged-{seed}"), torch.Generator().manual_seed(seed)
    weights, factors = load_file(merged / "model.safetensors"), {}
    for name in [
        name for name in weights if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))
    ]:
        down, up = (
            0.1 * torch.randn(shape, generator=generator) for shape in [(8, 64), (len(weights[name]), 8)]
        )
        weights[name] = weights[name] + up @ down
        stem = f"base_model.model.{name.removesuffix('.weight')}"
        factors |= {f"{stem}.lora_A.weight": down, f"{stem}.lora_B.weight": up}
    save_file(weights, merged / "model.safetensors")
    (folder / "lora").mkdir(exist_ok=True)
    save_file(factors, folder / "lora" / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["q_proj", "k_proj", "v_proj"]}
    (folder / "lora" / "adapter_config.json").write_text(json.dumps(config))
    return ["--lora-paths", f"style={folder / 'lora'}", "--lora-backend", "torch_native"], merged


class SGLang(Engine):
    name, example, page = "sglang", "sglang_storage.json", 64

    def launch_line(self):
        return super().launch_line().replace("-m sglang.launch_server", "-m sglang_cpu")

    def configure(self, example, faults=None, **settings):
        """`faults` are those of support.faulty_store, on this engine's folder."""
        store = {"store_options": {"path": str(self.store), "capacity": "64MiB"}}
        if faults:
            store = {
                "store": "dynamic",
                "store_options": faults.settings["hicache_storage_backend_extra_config"],
            }
        return example | {"prefetch_threshold": self.page} | store | settings

    def flags(self):
        key = secrets.token_hex(16)  # for the routes that update weights, attach and detach
        self.http.headers["Authorization"] = f"Bearer {key}"
        return [
            "--device", "cpu", "--dtype", "float32", "--skip-tokenizer-init", "--skip-server-warmup",
            "--attention-backend", "torch_native", "--sampling-backend", "pytorch",
            "--grammar-backend", "none", "--admin-api-key", key,
            "--max-total-tokens", 1024, "--context-length", 1024,
            "--hicache-ratio", 4, "--hicache-io-backend", "direct",
            "--hicache-mem-layout", "page_first_direct", "--hicache-storage-prefetch-policy", "wait_complete",
        ]  # fmt: skip

    def environment(self):
        return {
            "SGLANG_HOST_IP": "127.0.0.1",
            "SGLANG_USE_CPU_ENGINE": "1",
            "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
            "SGLANG_CACHE_DIR": str(self.venv / "cache" / "sglang"),
            # A TCP rendezvous would listen on every interface.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{self.temp}/ranks",
        }

    def generate(self, ids, new=6, **fields):
        params = {"max_new_tokens": new, "temperature": 0}
        body = {"input_ids": ids, "sampling_params": params, "return_logprob": True}
        self.last = reply = self.call("/generate", body | fields)
        return reply

    def tiers(self, ids, new=6, **options):
        """Compares with transformers. Returns the cached tokens of the device, the host and the store."""
        self.check(ids, new, **options)
        details = self.last["meta_info"]["cached_tokens_details"] or {}
        return tuple(details.get(tier, 0) for tier in ("device", "host", "storage"))

    def flush(self):
        """Empties SGLang's own tiers, which it does only once no page is held and all writes have ended."""
        self.call("/flush_cache?timeout=120", method="POST")

    def detach(self):
        self.call("/hicache/storage-backend", method="DELETE")

    def attach(self, **settings):
        """The reply, whatever its status."""
        config = self.configure(json.loads((ROOT / "examples" / self.example).read_text()), **settings)
        body = {
            "hicache_storage_backend": "dynamic",
            "hicache_storage_backend_extra_config_json": json.dumps(config),
        }
        return self.http.put("/hicache/storage-backend", json=body)

    def reattach(self, **settings):
        self.flush()
        self.detach()
        assert (reply := self.attach(**settings)).is_success, reply.text

    def update(self, model, **fields):
        self.call("/update_weights_from_disk", {"model_path": str(model), **fields})

    def wait_for(self, metric, check, **labels):
        eventually(lambda: check(self.metric(metric, **labels)))
