"""The settings of a server, beside those of its cache."""

from __future__ import annotations

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from kvtier.runtime.config import CacheConfig, JsonObject, Size


def _words(value: object) -> object:
    """Accept a list as text with spaces, as in a variable, or as a table of NAME: VALUE, as in a file."""
    if isinstance(value, dict):
        return [f"{name}={each}" for name, each in value.items()]
    return value.split() if isinstance(value, str) else value


def _by_name(entries: list[str]) -> dict[str, str]:
    """Split entries of the form NAME=PATH. A bare path is its own name."""
    return {entry.partition("=")[0]: entry.split("=", 1)[-1] for entry in entries}


def _named_once(entries: list[str]) -> list[str]:
    if len(named := _by_name(entries)) < len(entries) or not all([*named, *named.values()]):
        raise ValueError("expected NAME=PATH, with each name once")
    return entries


Words = Annotated[list[str], BeforeValidator(_words)]
WeightDtype = Literal["auto", "float32", "bfloat16", "bf16", "float16"]
KVDtype = Literal[WeightDtype, "fp8_e4m3"]
CallFormatName = Literal["auto", "hermes", "qwen3_coder", "llama3", "mistral", "gemma4", "gpt-oss", "lfm2"]


class Settings(CacheConfig, use_attribute_docstrings=True):
    """All settings of `kvtier serve`.

    Each field is a flag, a `KVTIER_*` variable and a key of the config file. Its docstring is its help text.
    """

    model_path: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A hub name or a folder."""
    revision: str | None = None
    """A branch, tag or commit of a model on the hub."""
    served_model_name: str | None = None
    """The name in replies. By default the path."""
    trust_remote_code: bool = False
    """Let transformers run the Python code that the model's folder holds."""
    model_impl: Literal["auto", "native", "transformers"] = "auto"
    """Whose code runs the model. `auto` takes kvtier's own where it can."""
    is_embedding: bool = False
    """Serve embeddings, not text. The default write policy is then `write_through_selective`."""
    lora_paths: Annotated[Words, AfterValidator(_named_once)] = Field(default=[])
    """PEFT adapters to serve, each as `NAME=PATH`."""
    max_loras_per_batch: int = Field(default=8, ge=1)
    """Different adapters in one step."""
    encoder_cache_size: Size = Field(default="512MiB", validate_default=True)
    """The memory for encoded images. A bare number is GB."""
    allowed_media_domains: Words = Field(default=[])
    """Hosts from which image URLs are fetched."""
    allowed_local_media_path: str | None = Field(default=None, min_length=1)
    """A folder whose images a request may name by their paths."""
    download_dir: str | None = Field(default=None, min_length=1)
    """Where models from the hub are kept. By default in its cache."""
    load_format: Literal["auto", "dummy"] = "auto"
    """`dummy` makes seeded random weights from the config alone."""
    dtype: WeightDtype = "auto"
    """The dtype of the weights."""
    kv_cache_dtype: KVDtype = "auto"
    """The dtype of KV. By default that of the weights."""
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = Field(default=30000, ge=0, le=65535)
    """The port to listen on. 0 takes a free one."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """What is logged."""
    skip_tokenizer_init: bool = False
    """Take and return token ids, not text."""
    tokenizer: str | None = None
    """`module:factory`, which makes a tokenizer from the model's folder."""
    chat_template: str | None = Field(default=None, min_length=1)
    """A Jinja file to use in place of the model's chat templates."""
    default_chat_template_kwargs: JsonObject = Field(default={})
    """Variables for the chat template. A request's own override them."""
    allow_control_tokens: bool = False
    """In a chat, text that spells a control token becomes that token. Only for clients that you trust."""
    random_seed: int | None = None
    """Makes the draws of requests without a seed repeat from start to start."""
    disable_cuda_graph: bool = False
    """On a GPU, decode without CUDA graphs."""
    tp_size: int = Field(default=1, ge=1)
    """Tensor-parallel ranks."""
    pp_size: int = Field(default=1, ge=1)
    """Pipeline stages."""
    dp_size: int = Field(default=1, ge=1, le=256)
    """Replicas behind the one port, each with its own ranks."""
    disaggregation_mode: Literal["null", "prefill", "decode"] = "null"
    """The server's role under sglang-router, which sends each request to one of each."""
    disaggregation_bootstrap_port: int = Field(default=8998, ge=1, le=65535)
    """Where a prefill server serves its pages, on `--host`, unless it has a `--peer-endpoint`."""
    tokenizer_worker_num: int = Field(default=1, ge=1)
    """Tokenizer processes on the one port."""
    schedule_policy: Literal["lpm", "fcfs"] = "lpm"
    """The longest cached prefix first, with ageing, or in order of arrival."""
    chunked_prefill_size: int | None = Field(default=None, ge=1)
    """Prompt tokens in one step. By default 512 on a CPU and 8192 on a GPU."""
    context_length: int | None = Field(default=None, ge=2)
    """The most tokens of prompt and output. By default the model's."""
    allow_auto_truncate: bool = False
    """Cut a prompt that is too long; do not refuse it. A chat loses its oldest turns."""
    disable_next_turn_warming: bool = False
    """Do not compute the start of a chat's next turn while its user reads."""
    max_running_requests: int = Field(default=128, ge=1)
    """Requests that run at once."""
    max_queued_requests: int = Field(default=1024, ge=0)
    """Requests that wait. More get a 503."""
    watchdog_timeout: float = Field(default=300.0, gt=0, le=1e6)
    """The seconds after which a forward pass counts as hung, and the schedulers are replaced."""
    drain_timeout: float = Field(default=20.0, ge=0, le=1e6)
    """The seconds that running requests get to end after SIGTERM."""
    node_timeout: float = Field(default=60.0, ge=1, le=1800)
    """Under torchrun, the seconds after which a silent machine counts as lost."""
    sampling_defaults: Literal["model", "openai"] = "model"
    """A chat's unset sampling fields: the model's generation config, or OpenAI's."""
    tool_call_parser: CallFormatName = "auto"
    """How the model writes tool calls. `auto` goes by its templates."""
    reasoning_parser: Literal["auto", "none", "qwen3", "mistral", "gemma4", "gpt-oss"] = "auto"
    """How the model marks its reasoning. `qwen3` is `<think>`."""
    ignore_openai_store: bool = False
    """On `/v1/*`, `store: false` does not keep pages out of storage."""
    gc_warning_threshold_secs: float = Field(default=0.0, ge=0)
    """Warn of longer garbage collections. 0: never."""
    api_key: str | None = Field(default=None, min_length=1, repr=False)
    """The bearer key that routes need."""
    admin_api_key: str | None = Field(default=None, min_length=1, repr=False)
    """The bearer key of admin routes."""
    tenants_config: str | None = Field(default=None, min_length=1)
    """A file that maps API keys to tenants. SIGHUP reads it again."""

    @model_validator(mode="after")
    def _store_only_reused_embeddings(self) -> Self:
        """Default to `write_through_selective`, as most of a corpus is embedded once and never read again."""
        if self.is_embedding and "hicache_write_policy" not in self.model_fields_set:
            object.__setattr__(self, "hicache_write_policy", "write_through_selective")  # it is frozen
            self.model_fields_set.add("hicache_write_policy")
        return self

    @model_validator(mode="after")
    def _has_the_peers_of_its_role(self) -> Self:
        mode = "null" if self.controller or self.disable_radix_cache else self.disaggregation_mode
        if mode != "null" and not self.peer_key_file:
            raise ValueError(
                "--disaggregation-mode needs a --peer-key-file; make one with `openssl rand -hex 32`"
            )
        if mode == "decode" and not self.peers:
            raise ValueError(
                "--disaggregation-mode decode needs --peers, with the prefill servers' endpoints"
            )
        if mode == "prefill" and not self.peer_endpoint:
            host = f"[{self.host.strip('[]')}]" if ":" in self.host else self.host
            object.__setattr__(self, "peer_endpoint", f"tcp://{host}:{self.disaggregation_bootstrap_port}")
            self.model_fields_set.add("peer_endpoint")
        if self.has_peers and self.peer_endpoint and self.dp_size > 1 and not self.shares_host:
            raise ValueError(
                "replicas serve peers from their shared host tier, which --pp-size or --hicache-ratio 0 ends"
            )
        return self

    @property
    def needs_key(self) -> bool:
        """Whether the routes for users need an API key."""
        return bool(self.api_key or self.tenants_config)

    @property
    def shares_host(self) -> bool:
        """Whether the replicas share a host tier, in a machine's controller that the supervisor runs.

        Pipeline stages do not, since it would not find the records that each stage has stored by itself.
        """
        has_host = bool(self.hicache_ratio or self.hicache_size) and not self.disable_radix_cache
        return self.dp_size > 1 and has_host and not self.controller and self.pp_size == 1

    @property
    def adapters(self) -> dict[str, str]:
        return _by_name(self.lora_paths)
