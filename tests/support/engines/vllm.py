"""vLLM's server, on the worker in site/vllm_cpu.py."""

import json

from support.cluster import eventually
from support.engines.driver import ROOT, Engine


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
            "--worker-cls", "vllm_cpu.Worker", "--dtype", "float32", "--skip-tokenizer-init",
            "--enforce-eager", "--kernel-config", '{"enable_jit_warmup": false}', "--block-size", self.page,
            "--kv-cache-memory-bytes", 16 << 20, "--max-model-len", 1024, "--max-num-seqs", 8,
            "--enable-prompt-tokens-details",
        ]  # fmt: skip

    def environment(self):
        return {
            "RIG_FORKS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_SERVER_DEV_MODE": "1",  # for the routes that reset the cache and call the workers
            "VLLM_TARGET_DEVICE": "cpu",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # a lone worker is then in the engine core, as on a GPU
        }

    def generate(self, ids, new=6, name=None, **fields):
        """`name` is a LoRA's."""
        body = {"prompt": ids, "max_tokens": new, "temperature": 0, "ignore_eos": True, "logprobs": 0}
        body |= {"model": name, "return_token_ids": True, "return_tokens_as_token_ids": True}
        reply = self.call("/v1/completions", body | fields)
        choice, details = reply["choices"][0], reply["usage"].get("prompt_tokens_details") or {}
        logprobs = list(zip(choice["logprobs"]["token_logprobs"], choice["token_ids"], strict=True))
        meta = {"output_token_logprobs": logprobs, "cached_tokens": details.get("cached_tokens", 0)}
        return {"output_ids": choice["token_ids"], "meta_info": meta}

    def rpc(self, method, *arguments, **keywords):
        """What the first worker's method returns."""
        body = {"method": method, "args": arguments, "kwargs": keywords}
        return self.call("/collective_rpc", body)["results"][0]

    def forget(self):
        """Empties vLLM's own cache alone."""
        eventually(lambda: self.call("/reset_prefix_cache", {})["success"])

    def tiers(self, ids, new=2, **options):
        """Checks a reply. Returns its tokens from vLLM's own cache, the host and storage, by vLLM's count."""
        name, sources = "vllm:prompt_tokens_cached_by_source_total", ("device", "host", "disk")
        before = [self.metric(name, source=source) for source in sources]
        cached = self.check(ids, new, **options)
        tiers = tuple(self.metric(name, source=each) - was for each, was in zip(sources, before, strict=True))
        assert sum(tiers) == cached
        return tiers

    def assert_idle(self):
        """Soon no block, page or lease is held, and no transfer is under way."""
        gauges = ("vllm:kv_cache_usage_perc", "kvtier_open_leases", "kvtier_queue_jobs")
        self.settle(0.5)
        eventually(
            lambda: not (any(map(self.metric, gauges)) or self.metric("kvtier_pool_tokens", state="held"))
        )

    def from_kvtier(self, ids, new=2):
        """As `tiers`, with vLLM's own cache emptied first."""
        self.forget()
        self.assert_idle()
        return self.tiers(ids, new)


class AttachedVLLM(VLLM):
    """One whose only setting is that of a `MachineController`."""

    def configure(self, example, controller):
        example = json.loads((ROOT / "examples" / "vllm_controller.json").read_text())
        example["kv_connector_extra_config"]["controller"] = controller.endpoint
        return example

    def wait_until_attached(self, times):
        eventually(lambda: self.log.count("kvtier: attached to the controller") >= times)

    def assert_idle(self):
        eventually(lambda: not self.metric("vllm:kv_cache_usage_perc"))
        self._settings["controller"].assert_idle()
