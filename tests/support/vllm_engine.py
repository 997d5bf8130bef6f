# ruff: noqa: E402
"""vLLM's own scheduler, KV manager, cache layout and connector hooks, around a model that needs no kernels.

A position's KV is a hash of everything before it. Each step checks all the KV that it would attend to.
"""

import contextlib
import json
import multiprocessing
import tempfile
import time
import zlib
from collections import deque
from itertools import accumulate, count
from pathlib import Path
from types import SimpleNamespace

import torch

from support.peers import need

need("vllm")

from vllm import config as configs
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer import ensure_kv_transfer_initialized, ensure_kv_transfer_shutdown
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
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

EXAMPLE = Path(__file__).parents[2] / "examples" / "vllm_connector.json"
BLOCK, LAYERS, HEADS = 16, 2, 2


class HashForCausalLM(torch.nn.Module):
    """Only for vLLM to inspect: its own models import kernels."""

    def __init__(self, vllm_config, prefix=""): ...
    def embed_input_ids(self, input_ids): ...
    def forward(self, input_ids, positions): ...
    def compute_logits(self, hidden_states): ...


ModelRegistry.register_model("HashForCausalLM", HashForCausalLM)


def hashes(tokens, seed):
    return list(accumulate(tokens, lambda state, token: (state * 31 + token) % 65521, initial=seed))[1:]


def expected_output(tokens, length, seed=0):
    tokens = list(tokens)
    for _ in range(length):
        tokens.append(hashes(tokens, seed)[-1] % 200 + 3)
    return tokens[-length:]


def seed_of(request):
    """What shapes KV beside the tokens."""
    facts = [item.identifier for item in request.mm_features]
    facts += [request.lora_request.lora_name] if request.lora_request else []
    facts += [] if request.prompt_embeds is None else [str(request.prompt_embeds.sum())]
    return zlib.crc32("".join(facts).encode()) % 65521


def configure(
    model, store, *, blocks=32, tp=1, overlap=False, layout="LBNHC", extra=(), transfer=(), layer=None
):
    """vLLM's config, from the example's, and the KV cache's."""
    given = json.loads(EXAMPLE.read_text()) | dict(transfer)
    options = {"path": str(store), "capacity": "64MiB", "prefetch_threshold": 0}
    settings = given["kv_connector_extra_config"] | {"hicache_size": "256KiB"}
    settings |= {
        "hicache_storage_backend_extra_config": options,
        "hicache_storage_prefetch_policy": "wait_complete",
    }
    given["kv_connector_extra_config"] = {k: v for k, v in (settings | dict(extra)).items() if v is not None}
    config = configs.VllmConfig(
        model_config=configs.ModelConfig(
            str(model), skip_tokenizer_init=True, dtype="float32", max_model_len=192
        ),
        cache_config=configs.CacheConfig(block_size=BLOCK, num_gpu_blocks_override=blocks),
        parallel_config=configs.ParallelConfig(tensor_parallel_size=tp),
        scheduler_config=configs.SchedulerConfig(
            max_model_len=192,
            is_encoder_decoder=False,
            max_num_batched_tokens=48,
            max_num_seqs=8,
            async_scheduling=overlap,
        ),
        device_config=configs.DeviceConfig("cpu"),
        kv_transfer_config=configs.KVTransferConfig(**given),
    )
    config.cache_config.kv_cache_layout, config.cache_config.num_gpu_blocks = layout, blocks
    spec = AttentionSpec(block_size=BLOCK, num_kv_heads=HEADS // tp, head_size=4, dtype=torch.float32)
    make = layer or (lambda index, spec: FullAttentionManager.layer_config(spec))
    layers = [{f"layers.{index}.attn": make(index, spec) for index in range(LAYERS)}] * tp
    groups = kv_cache_planning.get_global_kv_cache_groups(config, layers)
    kv_config = kv_cache_planning.get_kv_cache_configs(config, layers, [1 << 30] * tp, groups)[0]
    kv_config.kv_cache_layout = layout
    return config, kv_config


class Worker(contextlib.ExitStack):
    def __init__(self, config, kv_config, kernel_block, rank, meeting):
        super().__init__()
        self.weights, self._requests = 0, {}
        names = kv_config.kv_cache_groups[0].layer_names
        layer = SimpleNamespace(get_attn_backend=lambda: SimpleNamespace(get_name=lambda: "HASH"))
        config.compilation_config.static_forward_context.update(dict.fromkeys(names, layer))
        tp = config.parallel_config.tensor_parallel_size
        with configs.set_current_vllm_config(config):
            self.callback(parallel_state.destroy_distributed_environment)
            self.callback(parallel_state.destroy_model_parallel)
            parallel_state.init_distributed_environment(tp, rank, f"file://{meeting}", rank, "gloo")
            parallel_state.initialize_model_parallel(tp)
        layout = config.cache_config.get_resolved_kv_cache_layout()
        self.tensors = allocate_kv_cache(kv_config, torch.device("cpu"), layout, [kernel_block])
        ensure_kv_transfer_initialized(config, kv_config)
        self.callback(ensure_kv_transfer_shutdown)
        self.hooks = ActiveKVConnector(config, self.tensors)
        heads = torch.arange(HEADS).chunk(tp)[rank]
        self._kernel_block, self._offsets = kernel_block, heads[:, None] * 8 + torch.arange(8)

    def execute(self, step):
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
        return request.tokens[-1:]


def _other_rank(line, folders, options, meeting):
    with Worker(*configure(*folders, **options), BLOCK, 1, meeting) as worker:
        while step := line.recv():
            line.send(worker.execute(step))


class Engine(contextlib.ExitStack):
    """With `overlap`, a step runs only after the next is scheduled, as when the GPU lags."""

    def __init__(self, model, store, kernel_block=BLOCK, **options):
        super().__init__()
        config, kv_config = configure(model, store, **options)
        meeting, self._line = Path(self.enter_context(tempfile.TemporaryDirectory()), "meeting"), None
        if options.get("tp", 1) > 1:
            self._line, line = multiprocessing.Pipe()
            spawn = multiprocessing.get_context("spawn")
            other = spawn.Process(
                target=_other_rank, args=(line, (model, store), options, meeting), daemon=True
            )
            other.start()
            line.close()
            self.callback(other.join, 60)
        self.worker = self.enter_context(Worker(config, kv_config, kernel_block, 0, meeting))
        if self._line:
            self.callback(self._line.send, None)
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            vllm_config=config,
            kv_cache_config=kv_cache_utils.generate_scheduler_kv_cache_config([kv_config]),
            structured_output_manager=StructuredOutputManager(config),
            block_size=BLOCK,
            collect_stats=True,
        )
        self.callback(self.scheduler.shutdown)
        self.connector = self.scheduler.connector
        handshake = self.worker.hooks.kv_connector.get_handshake_metadata()
        self.connector.set_xfer_handshake_metadata_pp_aware({(0, 0): handshake})
        self.cache = self.connector._requests._cache
        self._aggregator = KVOutputAggregator.from_connector(self.connector, options.get("tp", 1))
        self._steps, self._depth, self._names = deque(), config.max_concurrent_batches, count()
        self.sources = {}
        """The tokens that vLLM's metrics credit to each tier."""
        kv_cache_utils.init_none_hash(sha256)

    def add(self, tokens, length=2, sampling=(), **fields):
        params = SamplingParams(max_tokens=length, **dict(sampling))
        hasher = kv_cache_utils.get_request_block_hasher(BLOCK, sha256)
        request = Request(str(next(self._names)), tokens, params, None, block_hasher=hasher, **fields)
        self.scheduler.add_request(request)
        return request

    def step(self):
        if self.scheduler.has_requests():
            self._steps.append(self.scheduler.schedule())
            if len(self._steps) < self._depth:
                return
        step = self._steps.popleft()
        if self._line:
            self._line.send(step)
        outputs = [self.worker.execute(step), *([self._line.recv()] if self._line else [])]
        for source, tokens in self.scheduler.connector_prefix_cache_stats.hits_by_source.items():
            self.sources[source] = self.sources.get(source, 0) + tokens
        self.scheduler.update_from_output(step, self._aggregator.aggregate(outputs))
        if not step.total_num_scheduled_tokens:
            time.sleep(0.001)

    def run(self, until=None):
        """By default until it is idle, and then nothing may be held."""
        deadline = time.monotonic() + 60
        while not until() if until else self.scheduler.has_requests() or self._steps:
            assert time.monotonic() < deadline
            self.step()
        if not until:
            assert self.scheduler.kv_cache_manager.usage == 0
            if not self.cache._unusable:
                self.cache.drain()
                stats = self.cache.stats()
                assert stats["open_leases"] == stats["host"]["held"] == 0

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
