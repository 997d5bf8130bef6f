"""The settings of a server, beside those of its cache."""

from __future__ import annotations

import re
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from kvtier.runtime.config import CacheConfig, JsonObject


class EventsConfig(BaseModel):
    """The keys of `kv_events_config`, which are vLLM's and SGLang's."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    publisher: Literal["zmq", "null"] = "zmq"
    enable_kv_cache_events: bool = True
    endpoint: str = "tcp://127.0.0.1:5557"
    bind: bool = True
    replay_endpoint: str | None = None
    topic: str = Field(default="", max_length=255)
    buffer_steps: int = Field(default=10_000, ge=1, lt=1 << 30)
    hwm: int = Field(default=100_000, ge=1, lt=1 << 30)
    max_queue_size: int = Field(default=100_000, ge=1)

    @field_validator("publisher", mode="before")
    @classmethod
    def _bare_null(cls, name: object) -> object:
        return "null" if name is None else name  # as YAML reads `publisher: null`

    @field_validator("endpoint", "replay_endpoint")
    @classmethod
    def _tcp(cls, endpoint: str | None) -> str | None:
        port = re.fullmatch(r"tcp://[!-~]+:([0-9]{1,5})", endpoint or "")
        if endpoint is not None and not (port and 0 < int(port[1]) < 65536):
            raise ValueError("expected tcp://HOST:PORT")
        return endpoint


class Settings(CacheConfig):
    model_path: str = Field(
        default="HuggingFaceTB/SmolLM2-135M-Instruct", description="A hub name or a folder."
    )
    revision: str | None = Field(default=None, description="A branch, tag or commit of a model on the hub.")
    served_model_name: str | None = Field(
        default=None, description="The name in replies. By default the path."
    )
    trust_remote_code: bool = Field(
        default=False, description="Let transformers run the Python code that the model's folder holds."
    )
    download_dir: str | None = Field(
        default=None, min_length=1, description="Where models from the hub are kept. By default in its cache."
    )
    load_format: Literal["auto", "dummy"] = Field(
        default="auto", description="`dummy` makes seeded random weights from the config alone."
    )
    dtype: Literal["auto", "float32", "bfloat16", "bf16", "float16"] = Field(
        default="auto", description="The dtype of the weights."
    )
    kv_cache_dtype: Literal["auto", "float32", "bfloat16", "bf16", "float16", "fp8_e4m3"] = Field(
        default="auto", description="The dtype of KV. By default that of the weights."
    )
    host: str = Field(default="127.0.0.1", description="The address to listen on.")
    port: int = Field(default=30000, ge=0, le=65535, description="The port to listen on. 0 takes a free one.")
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        default="info", description="What is logged."
    )
    skip_tokenizer_init: bool = Field(default=False, description="Take and return token ids, not text.")
    tokenizer: str | None = Field(
        default=None, description="`module:factory`, which makes a tokenizer from the model's folder."
    )
    random_seed: int | None = Field(
        default=None, description="Makes the draws of requests without a seed repeat from start to start."
    )
    disable_cuda_graph: bool = Field(default=False, description="On a GPU, decode without CUDA graphs.")
    tp_size: int = Field(default=1, ge=1, description="Tensor-parallel ranks.")
    pp_size: int = Field(default=1, ge=1, description="Pipeline stages.")
    tokenizer_worker_num: int = Field(default=1, ge=1, description="Tokenizer processes on the one port.")
    schedule_policy: Literal["lpm", "fcfs"] = Field(
        default="lpm", description="The longest cached prefix first, with ageing, or in order of arrival."
    )
    chunked_prefill_size: int | None = Field(
        default=None,
        ge=1,
        description="Prompt tokens in one step. By default 512 on a CPU and 8192 on a GPU.",
    )
    context_length: int | None = Field(
        default=None, ge=2, description="The most tokens of prompt and output. By default the model's."
    )
    allow_auto_truncate: bool = Field(
        default=False, description="Cut a prompt that is too long; do not refuse it."
    )
    max_running_requests: int = Field(default=128, ge=1, description="Requests that run at once.")
    max_queued_requests: int = Field(default=1024, ge=0, description="Requests that wait. More get a 503.")
    watchdog_timeout: float = Field(
        default=300.0,
        gt=0,
        le=1e6,
        description="The seconds after which a forward pass counts as hung, and the schedulers are replaced.",
    )
    ignore_openai_store: bool = Field(
        default=False, description="On `/v1/*`, `store: false` does not keep pages out of storage."
    )
    kv_events_config: JsonObject = Field(default={}, description="Publish KV events, as this JSON says.")
    record_trace: str | None = Field(
        default=None, description="Append the traffic to this file, without text."
    )
    gc_warning_threshold_secs: float = Field(
        default=0.0, ge=0, description="Warn of longer garbage collections. 0: never."
    )
    api_key: str | None = Field(
        default=None, min_length=1, repr=False, description="The bearer key that routes need."
    )
    admin_api_key: str | None = Field(
        default=None, min_length=1, repr=False, description="The bearer key of admin routes."
    )

    @field_validator("kv_events_config")
    @classmethod
    def _valid_events(cls, options: dict[str, Any]) -> dict[str, Any]:
        EventsConfig.model_validate(options)
        return options

    @property
    def events(self) -> EventsConfig | None:
        """None if no KV events are to be published."""
        config = EventsConfig.model_validate(self.kv_events_config)
        wanted = self.kv_events_config and config.publisher == "zmq" and config.enable_kv_cache_events
        return config if wanted else None
