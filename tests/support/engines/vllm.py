"""vLLM's server, on the worker in site/vllm_cpu.py."""

from support.engines.driver import Engine


class VLLM(Engine):
    name, example, page = "vllm", "vllm_connector.json", 32

    def configure(self, example, **settings):
        store = {"path": str(self.store), "capacity": "256MiB", "prefetch_threshold": 0}
        example["kv_connector_extra_config"] |= {
            "hicache_size": "16MiB",
            "hicache_storage_prefetch_policy": "wait_complete",
            "hicache_storage_backend_extra_config": store,
            **settings,
        }
        return example

    def flags(self):
        return [
            "--worker-cls", "vllm_cpu.CPUWorker", "--dtype", "float32", "--skip-tokenizer-init",
            "--enforce-eager", "--kernel-config", '{"enable_jit_warmup": false}', "--block-size", self.page,
            "--kv-cache-memory-bytes", 16 << 20, "--max-model-len", 1024, "--max-num-seqs", 8,
            "--enable-prompt-tokens-details",
        ]  # fmt: skip

    def environment(self):
        return {
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_TARGET_DEVICE": "cpu",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # a lone worker is then in the engine core, as on a GPU
        }

    def generate(self, ids, new=6, **fields):
        body = {"prompt": ids, "max_tokens": new, "temperature": 0, "ignore_eos": True, "logprobs": 0}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        reply = self.call("/v1/completions", body | fields)
        choice, details = reply["choices"][0], reply["usage"].get("prompt_tokens_details") or {}
        logprobs = list(zip(choice["logprobs"]["token_logprobs"], choice["token_ids"], strict=True))
        meta = {"output_token_logprobs": logprobs, "cached_tokens": details.get("cached_tokens", 0)}
        return {"output_ids": choice["token_ids"], "meta_info": meta}
