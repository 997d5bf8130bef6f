"""Reads one rank's shard of the weights, and fingerprints the whole."""

from __future__ import annotations

import json
import math
import pickle
import time
import zipfile
from collections.abc import Callable
from dataclasses import replace
from itertools import chain, product
from pathlib import Path

import numpy as np
import torch
import xxhash
from safetensors.torch import load_file
from torch import Tensor

from kvtier.actors.model.adapters import Adapter, Factors, Matrix
from kvtier.actors.model.config import ModelConfig, ModelError
from kvtier.actors.model.digests import reading
from kvtier.actors.model.placement import Placement
from kvtier.actors.model.ranks import Ranks

Weights = dict[str, Tensor]
_Read = Callable[[str, tuple[int, ...]], Tensor]
"""Gives a whole tensor by its name in the checkpoint and its shape. The result may map a file."""

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_DUMMY_SEED = 0
_DUMMY_PERIOD = 1_000_003  # a prime, so that rows do not repeat
_REPORT_EVERY_S = 2.0


def load(
    folder: Path, config: ModelConfig, placement: Placement, ranks: Ranks, progress: Callable[[str], None]
) -> tuple[Weights, str]:
    """The shard, in memory of its own, and the model's fingerprint."""
    with reading(folder) as (files, digests):
        saved = {name: tensor for file in files for name, tensor in _mapped(file).items()}
        if config.tied_embeddings and _HEAD in saved:
            # As in transformers, either stands for both, and two that differ are not tied.
            embedding = saved.setdefault(_EMBEDDING, saved[_HEAD])
            config = replace(config, tied_embeddings=torch.equal(embedding, saved[_HEAD]))

        def read(name: str, shape: tuple[int, ...]) -> Tensor:
            if (tensor := saved.get(name, saved.get(name.removeprefix("model.")))) is None:
                raise ModelError(f"the weights in {folder} lack {name}")
            if tensor.shape != shape:
                raise ModelError(f"{name} in {folder} has the shape {tuple(tensor.shape)}, not {shape}")
            if not tensor.is_floating_point() or tensor.itemsize < 2:
                raise ModelError(f"{name} in {folder} is quantized ({tensor.dtype}), which is not supported")
            return tensor

        return _shard(read, config, placement, ranks, progress), fingerprint(list(digests), config, placement)


def dummy(
    config: ModelConfig, placement: Placement, ranks: Ranks, progress: Callable[[str], None]
) -> tuple[Weights, str]:
    """Tiles one block of random numbers. A device's own generator would differ from card to card."""
    noise = np.random.default_rng(_DUMMY_SEED).standard_normal(_DUMMY_PERIOD, np.float32)
    block = torch.from_numpy(noise).to(placement.device)

    def read(name: str, shape: tuple[int, ...]) -> Tensor:
        size = math.prod(shape)
        period = block.roll(xxhash.xxh32_intdigest(name.encode()) % _DUMMY_PERIOD)[:size]
        period = period / math.sqrt(shape[1]) if len(shape) == 2 else 0.1 * period + ("norm" in name)
        return period.to(placement.dtype).repeat(-(-size // _DUMMY_PERIOD))[:size].view(shape)

    content = ["dummy", xxhash.xxh3_128_hexdigest(noise.data)]
    return _shard(read, config, placement, ranks, progress), fingerprint(content, config, placement)


def _shard(
    read: _Read, config: ModelConfig, placement: Placement, ranks: Ranks, progress: Callable[[str], None]
) -> Weights:
    """Q, K and V become one matrix, and so do the MLP's gate and up."""
    spec = config.kv_spec(placement.kv_dtype).shard(ranks.rank, ranks.tp_size, ranks.pp_size)
    hidden, dim = config.hidden_size, config.head_dim
    q_size, kv_size = config.heads * dim, config.kv_heads * dim
    q_share, mlp_share = ranks.share(q_size), ranks.share(config.mlp_size)
    kv_share = slice(spec.first_head * dim, (spec.first_head + spec.heads) * dim)
    weights: Weights = {}

    def keep(name: str, *parts: Tensor) -> None:
        sizes = [len(part) for part in parts]
        shape = (sum(sizes), *parts[0].shape[1:])
        weights[name] = torch.empty(shape, dtype=placement.dtype, device=placement.device)
        for target, part in zip(weights[name].split(sizes), parts, strict=True):
            target.copy_(part)

    def by_outputs(name: str, bias: bool, *parts: tuple[str, int, slice]) -> None:
        keep(name, *(read(f"{source}.weight", (size, hidden))[share] for source, size, share in parts))
        if bias:
            keep(f"{name}.bias", *(read(f"{source}.bias", (size,))[share] for source, size, share in parts))

    def by_inputs(name: str, bias: bool, source: str, size: int, share: slice) -> None:
        keep(name, read(f"{source}.weight", (hidden, size))[:, share])
        if bias and ranks.tp_rank == 0:  # the ranks' outputs are added up
            keep(f"{name}.bias", read(f"{source}.bias", (hidden,)))

    if ranks.stage == 0:
        vocabulary = config.vocab_size, ranks.share(config.vocab_size)
        by_outputs("embedding", False, ("model.embed_tokens", *vocabulary))
        keep("norm", read("model.norm.weight", (hidden,)))
        if not config.tied_embeddings:
            by_outputs("head", False, ("lm_head", *vocabulary))
    reported_at = time.monotonic()
    for index in range(spec.layers):
        if time.monotonic() - reported_at >= _REPORT_EVERY_S:
            reported_at = time.monotonic()
            progress(f"loading weights: layer {index + 1} of {spec.layers}")
        layer = f"model.layers.{spec.first_layer + index}"
        attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        keep(f"{index}.attention_norm", read(f"{layer}.input_layernorm.weight", (hidden,)))
        keep(f"{index}.mlp_norm", read(f"{layer}.post_attention_layernorm.weight", (hidden,)))
        by_outputs(
            f"{index}.qkv",
            config.qkv_bias,
            (f"{attention}.q_proj", q_size, q_share),
            (f"{attention}.k_proj", kv_size, kv_share),
            (f"{attention}.v_proj", kv_size, kv_share),
        )
        if config.qk_norm:
            q_norm, k_norm = (read(f"{attention}.{name}_norm.weight", (dim,)) for name in "qk")
            keep(
                f"{index}.qk_norm",
                q_norm.expand(config.heads // ranks.tp_size, dim),
                k_norm.expand(spec.heads, dim),
            )
        by_inputs(f"{index}.output", config.output_bias, f"{attention}.o_proj", q_size, q_share)
        gate_up = [(f"{mlp}.{name}_proj", config.mlp_size, mlp_share) for name in ("gate", "up")]
        by_outputs(f"{index}.gate_up", config.mlp_bias, *gate_up)
        by_inputs(f"{index}.down", config.mlp_bias, f"{mlp}.down_proj", config.mlp_size, mlp_share)
    return weights


def adapter_shard(adapter: Adapter, config: ModelConfig, placement: Placement, ranks: Ranks) -> Factors:
    """Its factors for this rank's matrices. Where those are joined, the up factors lie on a diagonal."""
    spec = config.kv_spec(placement.kv_dtype).shard(ranks.rank, ranks.tp_size, ranks.pp_size)
    hidden, dim, mlp = config.hidden_size, config.head_dim, config.mlp_size
    q_size, kv_size, whole = config.heads * dim, config.kv_heads * dim, slice(None)
    kv_share = slice(spec.first_head * dim, (spec.first_head + spec.heads) * dim)
    # For each matrix, its parts: a name, the outputs and the inputs, and this rank's share of each.
    matrices = {
        "qkv": [
            ("self_attn.q_proj", q_size, hidden, ranks.share(q_size), whole),
            *((f"self_attn.{name}_proj", kv_size, hidden, kv_share, whole) for name in "kv"),
        ],
        "output": [("self_attn.o_proj", hidden, q_size, whole, ranks.share(q_size))],
        "gate_up": [(f"mlp.{name}_proj", mlp, hidden, ranks.share(mlp), whole) for name in ("gate", "up")],
        "down": [("mlp.down_proj", hidden, mlp, whole, ranks.share(mlp))],
    }
    shapes = {
        f"{stem}layers.{layer}.{name}": Matrix(f"{layer}.{name}", outputs, inputs)
        for stem in ("model.", "")
        for layer in range(config.layers)
        for name, outputs, inputs, *_ in chain(*matrices.values())
    }
    shapes["lm_head"] = Matrix("head", config.vocab_size, hidden)
    given, shard = adapter.fitted(shapes, placement.dtype), {}
    if "head" in given and ranks.stage == 0:
        down, up = given["head"]
        shard["head"] = down.to(placement.device), up[ranks.share(config.vocab_size)].to(placement.device)
    for index, (matrix, parts) in product(range(spec.layers), matrices.items()):
        downs, ups = [], []
        for name, outputs, inputs, rows, columns in parts:
            none = torch.zeros(0, inputs), torch.zeros(outputs, 0)
            down, up = given.get(f"{spec.first_layer + index}.{name}", none)
            downs.append(down[:, columns])
            ups.append(up[rows])
        if len(down := torch.cat(downs)):
            shard[f"{index}.{matrix}"] = (
                down.to(placement.device),
                torch.block_diag(*ups).to(placement.device),
            )
    return shard


def _mapped(file: Path) -> Weights:
    if file.suffix == ".safetensors":
        return load_file(file)
    try:
        return dict(torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file)))
    except (pickle.UnpicklingError, EOFError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ModelError(
            f"cannot read the weights in {file}: it is damaged, or holds more than tensors"
        ) from error


def fingerprint(content: list[str], config: ModelConfig, placement: Placement) -> str:
    """`content` is the `file_digest` of each of the `weight_files`.

    Stores are keyed by this: a change to what enters it turns every stored page into a miss.
    """
    rope = config.rope.model_dump()
    if config.rope.rope_type in ("default", "linear"):
        del rope["original_max_position_embeddings"]  # unused, so a new context length keeps the store
    facts = {
        "content": content,
        "architecture": config.architecture,
        "shape": [config.layers, config.heads, config.kv_heads, config.head_dim],
        "widths": [config.vocab_size, config.hidden_size, config.mlp_size],
        "biases": [config.qkv_bias, config.output_bias, config.mlp_bias],
        "norm_eps": config.norm_eps,
        "rope": rope,
        "dtypes": [str(placement.dtype), placement.kv_dtype],
    }
    return xxhash.xxh3_128_hexdigest(json.dumps(facts, sort_keys=True).encode())
