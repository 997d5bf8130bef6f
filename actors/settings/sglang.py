"""What becomes of the settings of SGLang 1.0 that kvtier does not have. A `*` stands for any text."""

from __future__ import annotations

from fnmatch import fnmatchcase

UNNEEDED = {
    "the tiers are on by default": "enable_hierarchical_cache enable_hicache",
    "/metrics is always served": "enable_metrics enable_metrics_for_all_schedulers",
    "replies always count their cached tokens": "enable_cache_report",
    "kvtier chooses its own kernels": """
        attention_backend *_attention_backend sampling_backend grammar_backend *_gemm_backend
        moe_runner_backend mamba_backend linear_attn_* lora_backend triton_attention_* flashinfer_*
        disable_flashinfer_* enable_flashinfer_* enable_torch_compile* torch_compile_max_bs
        enable_fused_* *_shared_experts_fusion dsa_* dsv4_* *_allreduce_fusion*""",
    "kvtier chooses which CUDA graphs to keep, and only for decoding": """
        cuda_graph_* disable_cuda_graph_padding disable_prefill_cuda_graph disable_piecewise_cuda_graph
        enable_cudagraph_gc""",
    "ranks use torch.distributed's own collectives, and find their own ports": """
        disable_custom_all_reduce enable_p2p_check enable_nccl_nvls enable_symm_mem enable_torch_symm_mem
        enable_mscclpp pre_warm_nccl nccl_port dist_timeout""",
    "kvtier has one way to schedule steps, which mixes prefill with decoding": """
        disable_overlap_schedule enable_mixed_chunk enable_dynamic_chunking schedule_conservativeness
        num_continuous_decode_steps scheduler_recv_interval disable_chunked_prefix_cache
        enable_*_batch_overlap enable_prefill_delayer prefill_delayer_* pp_max_micro_batch_size
        pp_async_batch_depth prefill_decode_interval* retraction_policy""",
    "--chunked-prefill-size bounds a step": "max_prefill_tokens prefill_max_requests",
    "an idle server always sleeps": "sleep_on_idle",
    "the warm-up is two tiny steps, and leaves nothing in the cache": "skip_server_warmup warmups",
    "tokens are streamed as they come": "stream_interval batch_notify_size",
    "--tokenizer-worker-num sets the processes that handle text": """
        detokenizer_worker_num enable_tokenizer_batch_encode disable_tokenizer_batch_decode
        *dynamic_batch_tokenizer*""",
    "kvtier has one way to read weights": "weight_loader_* model_loader_extra_config",
    "requests are not logged; see /metrics, the page at / and --record-trace": """
        log_requests* log_level_http decode_log_interval enable_request_time_stats_logging show_time_cost
        uvicorn_access_log_exclude_prefixes""",
    "the metrics are a fixed set": """
        enable_mfu_metrics bucket_* *_tokens_buckets collect_tokens_histogram extra_metric_labels
        tokenizer_metrics_*""",
    "the host pool is bound to its GPU's NUMA node": "numa_node",
    "all layers share one pool": """
        disable_hybrid_swa_memory swa_* mamba_full_memory_ratio max_mamba_cache_size""",
    "the log tells of a crash or a hung step": "soft_watchdog_timeout crash_dump_folder",
    "POST /freeze_gc shortens garbage collections": "gc_threshold gc_freeze_on_idle_secs",
    "a read from storage is not polled": "hicache_storage_prefetch_retry_*",
    "adapters of any rank can always be loaded": "enable_lora max_lora_rank lora_target_modules",
    "a model that can take images does": "enable_multimodal",
    "--peer-transport carries a prefill's pages": "disaggregation_transfer_backend disaggregation_ib_device",
    "one layout serves every tier": "hicache_mem_layout",
}
"""The settings that change no result, by reason. They are accepted with a notice."""

UNSUPPORTED = {
    "it runs weights as they are stored, in --dtype": "quantiz* modelopt_* torchao_config",
    "it does not decode speculatively": "speculative_* enable_multi_layer_eagle decoupled_spec_*",
    "it routes by what each replica holds, and by load": "load_balance_method",
    "it splits a model only by --tp-size and --pp-size": """
        ep ep_* *_parallel_size *_dp_size *cp_size *dwdp_size *_tp_size enable_dp_* enable_ep* eplb_*
        elastic_ep_* expert_* moe_* deepep_* enable_prefill_cp cp_*""",
    "start it on each machine with torchrun": "nnodes node_rank dist_init_addr nccl_init_addr",
    "its only roles are those of --disaggregation-mode": "disaggregation_* encoder_* language_*",
    "it uses what the model's folder has, or --tokenizer and --chat-template": """
        tokenizer_path tokenizer_mode tokenizer_backend hf_chat_template_name completion_template""",
    "it reads the model's config.json as it is": "json_model_override_args",
    "give these in each request": "preferred_sampling_params stream_response_default_include_usage",
    "it runs no tools itself": "tool_server",
    "adapters stay in the model's memory until they are unloaded": "*lora*",
    "it takes text, and images as their processor reads them": "*multimodal mm_* *_mm_* *media_* dllm_*",
    "it serves plain HTTP/1.1 at /; put a proxy in front": "*ssl_* *http2* grpc_* fastapi_root_path",
    "its results may differ in their last bits between batches": "enable_deterministic_inference",
    "it returns only tokens and log-probs": "enable_return_* return_* enable_custom_logit_processor",
    "a request's priority only guides eviction": "*priority*",
    "weights stay on their device": "cpu_offload_gb offload_* enable_memory_saver *_cpu_backup",
    "it computes in --dtype": "enable_fp32_lm_head enable_tf32_matmul",
    "it does not shape its output this way": "*watermark* constrained_json_* enable_strict_thinking",
    "--max-running-requests is fixed, and needs no cap": "max_running_requests_cap",
    "choose GPUs with CUDA_VISIBLE_DEVICES": "gpu_id_step",
    "name the store with --hicache-storage-backend": "enable_lmcache lmcache_config_file *flexkv*",
    "size the host pool with --hicache-size or --hicache-ratio": "hicache_host_memory_*",
    "its eviction policies have no options": "radix_eviction_policy_config",
    "it has /metrics and --record-trace, but no OpenTelemetry": "enable_trace otlp_* trace_modules",
}
"""The settings that would change what is served or how it is reached, by reason. They are refused."""

NEUTRAL = {
    "1": "ep *_size nnodes gpu_id_step",
    "0": "node_rank cpu_offload_gb",
    "auto": "tokenizer_mode load_balance_method",
    "{}": "json_model_override_args",
}
"""Unsupported settings, by the value at which they ask for nothing and are accepted."""

_DERIVED_CALLS = "deepseekv3 deepseekv31 deepseekv32 glm glm45 glm47 kimi_k2 minimax-m2"
"""SGLang's names for formats of tool calls that kvtier derives from the chat template."""

SPELLINGS = {
    "dtype": {"half": "float16", "float": "float32"},
    "model_impl": {"sglang": "native"},
    "tool_call_parser": {"qwen": "hermes", "qwen25": "hermes"}
    | dict.fromkeys(_DERIVED_CALLS.split(), "auto"),
    "reasoning_parser": {"deepseek-r1": "qwen3", "qwen3-thinking": "qwen3"},
    "load_format": {"safetensors": "auto"},
    "log_level": {"warn": "warning", "critical": "error"},
    "chunked_prefill_size": {"-1": str(2**31)},
}
"""SGLang's values for settings that kvtier has, and what they mean."""


def look_up(table: dict[str, str], name: str) -> str | None:
    """Return the first key of `table` whose patterns, which spaces divide, have one that matches `name`."""
    return next((key for key in table if any(fnmatchcase(name, each) for each in table[key].split())), None)
