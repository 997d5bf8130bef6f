"""Reads one rank's shard of the weights and of an adapter, and fingerprints the whole model."""

from __future__ import annotations

import json
import math
import pickle
import time
import zipfile
from collections.abc import Callable
from functools import partial
from itertools import chain, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from safetensors.torch import load_file
from torch import Tensor

from kvtier.actors.model.adapters import Adapter, Factors, Matrix
from kvtier.actors.model.config import ModelConfig, ModelError
from kvtier.actors.model.files import reading_weights
from kvtier.actors.model.interface import ModelSetup
from kvtier.actors.model.placement import Placement

Tensors = dict[str, Tensor]
_Read = Callable[[str, tuple[int, ...]], Tensor]
"""Returns a whole tensor, given its saved name and its shape. The result may map a file."""

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_DUMMY_SEED = 0
_DUMMY_PERIOD = 1_000_003  # a prime, so that rows do not repeat
_REPORT_EVERY_S = 2.0


class _Projection(NamedTuple):
    """A linear layer as it is saved, and the part of it that this rank holds."""

    name: str
    outputs: int
    inputs: int
    has_bias: bool
    rows: slice = slice(None)
    columns: slice = slice(None)


class WeightLoader:
    """Cuts one rank's shard out of a model. Q, K and V become one matrix, and so do the MLP's gate and up."""

    def __init__(self, setup: ModelSetup, config: ModelConfig) -> None:
        self._setup, self._config, self._placement, ranks = setup, config, setup.placement, setup.ranks
        self._fingerprint = partial(fingerprint, config=config, placement=setup.placement)
        whole = config.kv_spec(setup.placement.kv_dtype)
        self.spec = spec = whole.shard(ranks.rank, ranks.tp_size, ranks.pp_size)
        hidden, dim, mlp = config.hidden_size, config.head_dim, config.mlp_size
        q_size, kv_size = config.heads * dim, config.kv_heads * dim
        q_share, mlp_share = ranks.share(q_size), ranks.share(mlp)
        kv_share = slice(spec.first_head * dim, (spec.first_head + spec.heads) * dim)
        q = _Projection("self_attn.q_proj", q_size, hidden, config.qkv_bias, q_share)
        k, v = (_Projection(f"self_attn.{x}_proj", kv_size, hidden, config.qkv_bias, kv_share) for x in "kv")
        gate = _Projection("mlp.gate_proj", mlp, hidden, config.mlp_bias, mlp_share)
        # The ranks' outputs of these two are added up, so only one rank adds their biases.
        o_bias, down_bias = (bias and ranks.tp_rank == 0 for bias in (config.output_bias, config.mlp_bias))
        self._matrices = {
            "qkv": [q, k, v],
            "output": [_Projection("self_attn.o_proj", hidden, q_size, o_bias, columns=q_share)],
            "gate_up": [gate, gate._replace(name="mlp.up_proj")],
            "down": [_Projection("mlp.down_proj", hidden, mlp, down_bias, columns=mlp_share)],
        }

    def load(self, folder: Path, device: torch.device) -> tuple[Tensors, str]:
        """Return the shard, in memory of its own on `device`, and the model's fingerprint."""
        with reading_weights(folder) as (files, digests):
            saved = {name: tensor for file in files for name, tensor in _mapped(file).items()}
            if (is_tied := self._config.tied_embeddings) and _HEAD in saved:
                # As in transformers, either stands for both, and two that differ are not tied.
                is_tied = torch.equal(saved.setdefault(_EMBEDDING, saved[_HEAD]), saved[_HEAD])

            def read(name: str, shape: tuple[int, ...]) -> Tensor:
                if (tensor := saved.get(name, saved.get(name.removeprefix("model.")))) is None:
                    raise ModelError(f"the weights in {folder} lack {name}")
                if tensor.shape != shape:
                    raise ModelError(f"{name} in {folder} has the shape {tuple(tensor.shape)}, not {shape}")
                if not tensor.is_floating_point() or tensor.itemsize < 2:
                    raise ModelError(f"{name} in {folder} is quantized ({tensor.dtype}); that is unsupported")
                return tensor

            return self._shard(read, device, is_tied), self._fingerprint(list(digests))

    def dummy(self, device: torch.device) -> tuple[Tensors, str]:
        """Make weights by tiling one block of random numbers. Cards' own generators differ."""
        noise = np.random.default_rng(_DUMMY_SEED).standard_normal(_DUMMY_PERIOD, np.float32)
        block = torch.from_numpy(noise).to(device)

        def read(name: str, shape: tuple[int, ...]) -> Tensor:
            size = math.prod(shape)
            period = block.roll(xxhash.xxh32_intdigest(name.encode()) % _DUMMY_PERIOD)[:size]
            period = period / math.sqrt(shape[1]) if len(shape) == 2 else 0.1 * period + ("norm" in name)
            return period.to(self._placement.dtype).repeat(-(-size // _DUMMY_PERIOD))[:size].view(shape)

        weights = self._shard(read, device, self._config.tied_embeddings)
        return weights, self._fingerprint(["dummy", xxhash.xxh3_128_hexdigest(noise.data)])

    def adapter(self, adapter: Adapter) -> Factors:
        """Return an adapter's factors for this rank. Joined matrices get a block-diagonal up factor."""
        config, ranks, shard = self._config, self._setup.ranks, {}
        matrices = {
            f"{stem}layers.{layer}.{part.name}": Matrix(f"{layer}.{part.name}", part.outputs, part.inputs)
            for stem, layer in product(("model.", ""), range(config.layers))
            for part in chain(*self._matrices.values())
        }
        matrices["lm_head"] = Matrix("head", config.vocab_size, config.hidden_size)
        given = adapter.scaled_factors(matrices, self._placement.dtype)
        if "head" in given and ranks.stage == 0:
            shard["head"] = given["head"][0], given["head"][1][ranks.share(config.vocab_size)]
        for index, (matrix, parts) in product(range(self.spec.layers), self._matrices.items()):
            downs, ups = [], []
            for part in parts:
                empty = torch.zeros(0, part.inputs), torch.zeros(part.outputs, 0)
                down, up = given.get(f"{self.spec.first_layer + index}.{part.name}", empty)
                downs.append(down[:, part.columns])
                ups.append(up[part.rows])
            if len(down := torch.cat(downs)):
                shard[f"{index}.{matrix}"] = down, torch.block_diag(*ups)
        return shard

    def _shard(self, read: _Read, device: torch.device, is_tied: bool) -> Tensors:
        config, ranks, spec, hidden = self._config, self._setup.ranks, self.spec, self._config.hidden_size
        weights: Tensors = {}

        def keep(name: str, *parts: Tensor) -> None:
            sizes = [len(part) for part in parts]
            shape = (sum(sizes), *parts[0].shape[1:])
            weights[name] = torch.empty(shape, dtype=self._placement.dtype, device=device)
            for target, part in zip(weights[name].split(sizes), parts, strict=True):
                target.copy_(part)

        if ranks.stage == 0:
            keep("embedding", read(_EMBEDDING, (config.vocab_size, hidden))[ranks.share(config.vocab_size)])
            keep("norm", read("model.norm.weight", (hidden,)))
            if not is_tied:
                keep("head", read(_HEAD, (config.vocab_size, hidden))[ranks.share(config.vocab_size)])
        reported_at = time.monotonic()
        for index in range(spec.layers):
            if time.monotonic() - reported_at >= _REPORT_EVERY_S:
                reported_at = time.monotonic()
                self._setup.progress(f"loading weights: layer {index + 1} of {spec.layers}")
            layer = f"model.layers.{spec.first_layer + index}"
            keep(f"{index}.attention_norm", read(f"{layer}.input_layernorm.weight", (hidden,)))
            keep(f"{index}.mlp_norm", read(f"{layer}.post_attention_layernorm.weight", (hidden,)))
            for matrix, parts in self._matrices.items():
                whole = [(read(f"{layer}.{p.name}.weight", (p.outputs, p.inputs)), p) for p in parts]
                keep(f"{index}.{matrix}", *(weight[part.rows, part.columns] for weight, part in whole))
                if parts[0].has_bias:
                    biases = (read(f"{layer}.{part.name}.bias", (part.outputs,))[part.rows] for part in parts)
                    keep(f"{index}.{matrix}.bias", *biases)
            if config.qk_norm:  # It has one row for each head of Q, and then of K.
                q, k = (read(f"{layer}.self_attn.{x}_norm.weight", (config.head_dim,)) for x in "qk")
                heads = config.heads // ranks.tp_size
                keep(f"{index}.qk_norm", q.expand(heads, -1), k.expand(spec.heads, -1))
        return weights


def _mapped(file: Path) -> Tensors:
    """Return a file's tensors, which map the file where its format allows that."""
    if file.suffix == ".safetensors":
        return load_file(file)
    try:
        return dict(torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file)))
    except (pickle.UnpicklingError, EOFError, LookupError, RuntimeError, TypeError, ValueError) as error:
        reason = "it is damaged, or holds more than tensors"
        raise ModelError(f"cannot read the weights in {file}: {reason}") from error


def fingerprint(content: list[str], config: ModelConfig, placement: Placement) -> str:
    """Return the model id of a native model. `content` is the `file_digest` of each of the `weight_files`.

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
