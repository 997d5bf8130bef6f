"""SGLang's server, with the ops in site/sglang_cpu.py."""

import secrets

from support.engines.driver import Engine


class SGLang(Engine):
    name, example, page = "sglang", "sglang_storage.json", 64

    def launch_line(self):
        return super().launch_line().replace("-m sglang.launch_server", "-m sglang_cpu")

    def configure(self, example, **settings):
        store = {"path": str(self.store), "capacity": "256MiB"}
        return example | {"prefetch_threshold": self.page, "store_options": store} | settings

    def flags(self):
        key = secrets.token_hex(16)  # for the routes that update weights, attach and detach
        self.http.headers["Authorization"] = f"Bearer {key}"
        return [
            "--device", "cpu", "--dtype", "float32", "--skip-tokenizer-init", "--skip-server-warmup",
            "--attention-backend", "torch_native", "--sampling-backend", "pytorch",
            "--grammar-backend", "none", "--admin-api-key", key,
            "--max-total-tokens", 4096, "--context-length", 1024,
            "--hicache-ratio", 2, "--hicache-io-backend", "direct",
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

    def generate(self, ids, new=6):
        params = {"max_new_tokens": new, "temperature": 0, "ignore_eos": True}
        return self.call("/generate", {"input_ids": ids, "sampling_params": params, "return_logprob": True})
