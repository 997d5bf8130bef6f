# ruff: noqa: E402
"""vLLM's own scheduler, KV manager, cache layout and connector hooks, around a model that needs no kernels.

It is for what vLLM's server cannot show on a CPU: asynchronous scheduling, the GPUs' layouts and images.
A position's KV is a hash of everything before it. Each step checks all the KV that it would attend to.
"""

import contextlib
import dataclasses
import json
import os
import sys
import tempfile
import threading
import time
import zlib
from collections import deque
from itertools import accumulate, count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from support.peers import need

need("vllm")
os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")  # vLLM's Triton kernels then run on a CPU
os.environ["VLLM_CACHE_ROOT"] = (
    f"{sys.prefix}/cache/vllm"  # where it remembers its slow look at a model class
)

from vllm import config as configs
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer import ensure_kv_transfer_initialized, ensure_kv_transfer_shutdown
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.model_executor.models import ModelRegistry
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import WorkerBase

from kvtier.runtime.copy.copier import Copier

EXAMPLE = Path(__file__).parents[3] / "examples" / "vllm_connector.json"
BLOCK, LAYERS, HEADS = 16, 2, 2


class HashForCausalLM(torch.nn.Module):
    """Only for vLLM to inspect: its own models import kernels."""

    def __init__(self, vllm_config, prefix=""): ...
    def embed_input_ids(self, input_ids): ...
    def forward(self, input_ids, positions): ...
    def compute_logits(self, hidden_states): ...


ModelRegistry.register_model("HashForCausalLM", HashForCausalLM)


class IdleConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """It does nothing, and so shows what vLLM itself spends on having a connector."""

    def _nothing(self, *_, **__): ...

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _nothing
    update_state_after_alloc = build_connector_meta = request_finished_all_groups = _nothing

    def get_num_new_matched_tokens(self, *_):
        return 0, False


def hashes(tokens, seed):
    return list(accumulate(tokens, lambda state, token: (state * 31 + token) % 65521, initial=seed))[1:]


def expected_output(tokens, length, seed=0):
    tokens = list(tokens)
    for _ in range(length):
        tokens.append(hashes(tokens, seed)[-1] % 200 + 3)
    return tokens[-length:]


def seed_of(request):
    """What shapes KV beside the tokens."""
    return zlib.crc32("".join(item.identifier for item in request.mm_features).encode()) % 65521


def configure(model, store, *, layout="LBNHC", extra=(), transfer=(), layer=None, outer=dict, **arguments):
    """vLLM's config and the KV cache's. `arguments` are vLLM's, and `transfer=None` leaves kvtier out.

    `outer` makes the whole transfer config from kvtier's.
    """
    given = json.loads(EXAMPLE.read_text()) | dict(transfer or ())
    own_cache = {
        "hicache_size": "256KiB",
        "hicache_storage_backend_extra_config": {
            "path": str(store),
            "capacity": "1GiB",
            "prefetch_threshold": 0,
        },
        "hicache_storage_prefetch_policy": "wait_complete",
    }
    given["kv_connector_extra_config"] = ({} if "controller" in extra else own_cache) | dict(extra)
    arguments = {
        "skip_tokenizer_init": True,
        "dtype": "float32",
        "max_model_len": 192,
        "block_size": BLOCK,
        "num_gpu_blocks_override": 32,
        "max_num_batched_tokens": 48,
        "max_num_seqs": 8,
        "async_scheduling": False,
        "kv_transfer_config": None if transfer is None else configs.KVTransferConfig(**outer(given)),
    } | arguments

    def make(kind, **more):
        names = {field.name for field in dataclasses.fields(kind)}
        return kind(**{name: value for name, value in arguments.items() if name in names} | more)

    config = make(
        configs.VllmConfig,
        model_config=make(configs.ModelConfig, model=str(model)),
        cache_config=make(configs.CacheConfig),
        load_config=make(configs.LoadConfig),
        parallel_config=make(configs.ParallelConfig),
        scheduler_config=make(
            configs.SchedulerConfig, max_model_len=arguments["max_model_len"], is_encoder_decoder=False
        ),
        device_config=configs.DeviceConfig("cpu"),
    )
    config.scheduler_config.disable_hybrid_kv_cache_manager = False  # as on a GPU
    tp = config.parallel_config.tensor_parallel_size
    config.cache_config.kv_cache_layout = layout
    config.cache_config.num_gpu_blocks = arguments["num_gpu_blocks_override"]
    spec = AttentionSpec(block_size=BLOCK, num_kv_heads=HEADS // tp, head_size=4, dtype=torch.float32)
    kinds = layer if isinstance(layer, list) else [layer or FullAttentionManager.layer_config] * LAYERS
    layers = [{f"layers.{index}.attn": kind(spec) for index, kind in enumerate(kinds)}] * tp
    groups = kv_cache_planning.get_global_kv_cache_groups(config, layers)
    _, (kv_config, *_) = kv_cache_planning.plan_kv_cache(config, layers, [1 << 30] * tp, groups)
    kv_config.kv_cache_layout = layout
    return config, kv_config


def make_scheduler(config, kv_config):
    kv_cache_utils.init_none_hash(sha256)
    return config.scheduler_config.get_scheduler_cls()(
        vllm_config=config,
        kv_cache_config=dataclasses.replace(kv_config, kv_cache_tensors=[]),
        structured_output_manager=StructuredOutputManager(config),
        block_size=BLOCK,
        collect_stats=True,
    )


def make_request(name, tokens, length, **fields):
    hasher = kv_cache_utils.get_request_block_hasher(BLOCK, sha256)
    return Request(name, tokens, SamplingParams(max_tokens=length), None, block_hasher=hasher, **fields)


@contextlib.contextmanager
def held(direction):
    """Copies in this direction wait until the event is set. Its `is_awaited` says whether one has come."""
    thaw, copy = threading.Event(), getattr(Copier, direction)
    thaw.is_awaited = False

    def later(*arguments):
        thaw.is_awaited = True
        thaw.wait()
        return copy(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Copier, direction, later)
        try:
            yield thaw
        finally:
            thaw.set()


class ModelHolder(WorkerBase):
    """Its model's one weight enters every hash."""

    def __init__(self, config):
        self.vllm_config, self._model = config, torch.nn.Embedding.from_pretrained(torch.zeros(1, 1))

    def get_model(self):
        return self._model


class Worker(contextlib.ExitStack):
    def __init__(self, config, kv_config, kernel_block=BLOCK):
        super().__init__()
        self._holder, self._requests = ModelHolder(config), {}
        self.overflows_from = None
        """The position from which KV is left as NaN once a request has its first token."""
        names = kv_config.kv_cache_groups[0].layer_names
        backend = SimpleNamespace(get_name=lambda: "HASH")
        self._layer = SimpleNamespace(get_attn_backend=lambda: backend)
        config.compilation_config.static_forward_context.update(dict.fromkeys(names, self._layer))
        meeting = Path(self.enter_context(tempfile.TemporaryDirectory()), "meeting")
        with configs.set_current_vllm_config(config):
            self.callback(parallel_state.destroy_distributed_environment)
            self.callback(parallel_state.destroy_model_parallel)
            parallel_state.init_distributed_environment(1, 0, f"file://{meeting}", 0, "gloo")
            parallel_state.initialize_model_parallel(1)
        layout = config.cache_config.get_resolved_kv_cache_layout()
        self.tensors = allocate_kv_cache(kv_config, torch.device("cpu"), layout, [kernel_block])
        ensure_kv_transfer_initialized(config, kv_config)
        self.callback(ensure_kv_transfer_shutdown)
        self.hooks = ActiveKVConnector(config, kv_config, self.tensors, None)
        self._kernel_block, self._offsets = kernel_block, torch.arange(HEADS)[:, None] * 8 + torch.arange(8)

    @property
    def weights(self):
        return int(self._holder.get_model().weight)

    @weights.setter
    def weights(self, value):
        self._holder.get_model().weight.data.fill_(value)

    def greet(self, scheduler):
        handshake = self.hooks.kv_connector.get_handshake_metadata()
        scheduler.connector.set_xfer_handshake_metadata_pp_aware({(0, 0): handshake})

    def update_weights(self):
        self.weights += 1
        self._layer.process_weights_after_loading()

    def execute(self, step):
        self.hooks.handle_preemptions(step)
        if not step.total_num_scheduled_tokens:
            return self.hooks.no_forward(step)
        self.hooks.pre_forward(step)
        for new in step.scheduled_new_reqs:
            tokens, table = list(new.prefill_token_ids), list(new.block_ids[0])
            self._requests[new.req_id] = SimpleNamespace(
                tokens=tokens, table=table, done=new.num_computed_tokens, seed=seed_of(new)
            )
        cached = step.scheduled_cached_reqs
        for name, blocks in zip(cached.req_ids, cached.new_block_ids, strict=True):
            self._requests[name].table += blocks[0] if blocks else []
        batch = [(self._requests[name], tokens) for name, tokens in step.num_scheduled_tokens.items()]
        for request, tokens in batch:
            for tensor, places, values in self._kv(request, request.done, request.done + tokens):
                tensor[places] = values
            request.done += tokens
        sampled = [self._sample(request) for request, _ in batch]
        self.hooks.finish_forward()
        names = list(step.num_scheduled_tokens)
        output = ModelRunnerOutput(names, sampled_token_ids=sampled)
        output.kv_connector_output = self.hooks.post_forward(step.finished_req_ids)
        return output

    def _kv(self, request, start, end):
        positions = torch.arange(start, end)
        slots = torch.tensor(request.table)[positions // BLOCK] * BLOCK + positions % BLOCK
        places = (slots // self._kernel_block, slice(None), slots % self._kernel_block)
        states = torch.tensor(hashes(request.tokens, request.seed + self.weights)[start:end])
        for layer, tensor in enumerate(self.tensors.values()):
            yield tensor, places, (states[:, None, None] * 64 + layer * 16 + self._offsets).float()

    def _sample(self, request):
        for tensor, places, values in self._kv(request, 0, request.done):
            assert torch.equal(tensor[places], values), "the model would attend to wrong KV"
        if request.done < len(request.tokens):
            return []
        request.tokens.append(int(tensor[places][-1, 0, 0]) // 64 % 200 + 3)
        if self.overflows_from is not None:
            *_, (tensor, places, _) = self._kv(request, self.overflows_from, request.done)
            tensor[places] = torch.nan
        return request.tokens[-1:]


class Engine(contextlib.ExitStack):
    """With `async_scheduling`, a step runs only after the next is scheduled, as when the GPU lags."""

    def __init__(self, model, store, kernel_block=BLOCK, **options):
        super().__init__()
        config, kv_config = configure(model, store, **options)
        self.worker = self.enter_context(Worker(config, kv_config, kernel_block))
        self.scheduler = make_scheduler(config, kv_config)
        self.callback(self.scheduler.shutdown)
        self.worker.greet(self.scheduler)
        self.connector = self.scheduler.connector
        children = getattr(self.connector, "sub_connectors", [self.connector])
        (self.link,) = (each._requests._link for each in children if hasattr(each, "_requests"))
        self._aggregator = KVOutputAggregator.from_connector(self.connector, 1)
        self._steps, self._depth, self._names = deque(), config.max_concurrent_batches, count()
        self.sources = {}
        """The tokens that vLLM's metrics credit to each tier."""

    @property
    def cache(self):
        return self.link.client

    def add(self, tokens, length=2, **fields):
        self.scheduler.add_request(request := make_request(str(next(self._names)), tokens, length, **fields))
        return request

    def step(self):
        if self.scheduler.has_requests():
            self._steps.append(self.scheduler.schedule())
            if len(self._steps) < self._depth:
                return
        step = self._steps.popleft()
        outputs = [self.worker.execute(step)]
        for source, tokens in self.scheduler.connector_prefix_cache_stats.hits_by_source.items():
            self.sources[source] = self.sources.get(source, 0) + tokens
        self.scheduler.update_from_output(step, self._aggregator.aggregate(outputs))
        if not step.total_num_scheduled_tokens:
            time.sleep(0.001)

    def run(self, until=None):
        """By default until it is idle, and then nothing but pins may hold a page."""
        deadline = time.monotonic() + 60
        while not until() if until else self.scheduler.has_requests() or self._steps:
            assert time.monotonic() < deadline
            self.step()
        if not until:
            assert self.scheduler.kv_cache_manager.usage == 0
            if self.cache and not self.cache._connection.unusable:
                self.cache.drain()
                stats = self.cache.stats()
                assert stats["open_leases"] == 0 and stats["host"]["held"] == stats["pinned_tokens"]

    def check(self, request):
        assert request.status == RequestStatus.FINISHED_LENGTH_CAPPED
        prompt, seed = (
            request.all_token_ids[: request.num_prompt_tokens],
            seed_of(request) + self.worker.weights,
        )
        assert list(request.output_token_ids) == expected_output(prompt, request.max_tokens, seed)

    def generate(self, tokens, length=2, **fields):
        """Runs one request, with vLLM's own cache empty. Returns the tokens from each tier."""
        assert self.scheduler.reset_prefix_cache()
        self.sources = {}
        request = self.add(tokens, length, **fields)
        self.run()
        self.check(request)
        return self.sources
