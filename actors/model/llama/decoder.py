"""The forward pass of the Llama family, over one rank's layers and heads."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from kvtier.actors.model.adapters import AdapterBatch
from kvtier.actors.model.config import ModelConfig
from kvtier.actors.model.interface import ModelSetup, Pools
from kvtier.actors.model.linear import COPY_UP_TO_BYTES, Linear, linear
from kvtier.actors.model.llama.rope import Rotary, rotate
from kvtier.actors.model.llama.weights import Tensors
from kvtier.actors.model.step import Indices
from kvtier.runtime.spec import KVSpec

_PRODUCTS = ("qkv", "output", "gate_up", "down")


def _rms_norm(weight: Tensor, eps: float) -> Callable[[Tensor], Tensor]:
    """Return an RMS norm. `weight` is a vector, or has one for each head."""
    size = weight.shape[-1]
    if weight.is_cpu and weight.dtype == torch.float32:
        # torch's own takes a dozen operations on a CPU, which shows in a decode.
        gain, floor = weight * math.sqrt(size), torch.tensor(math.sqrt(size * eps))
        return lambda x: (x / torch.linalg.vector_norm(x, 2, -1, True).hypot_(floor)).mul_(gain)
    if weight.dim() == 1:
        return lambda x: torch.rms_norm(x, [size], weight, eps)
    return lambda x: torch.rms_norm(x, [size], None, eps).mul_(weight)


class _Layer:
    """One decoder layer's norms and linear layers."""

    def __init__(self, weights: Tensors, index: int, eps: float, may_copy: bool) -> None:
        def take(name: str) -> Linear:
            bias = weights.get(f"{index}.{name}.bias")
            return linear(weights.pop(f"{index}.{name}"), bias, may_copy=may_copy)

        self.attention_norm = _rms_norm(weights[f"{index}.attention_norm"], eps)
        self.mlp_norm = _rms_norm(weights[f"{index}.mlp_norm"], eps)
        self.qk_norm = _rms_norm(weights[f"{index}.qk_norm"], eps) if f"{index}.qk_norm" in weights else None
        self.qkv, self.output, self.gate_up, self.down = map(take, _PRODUCTS)
        self._index = index

    def adapted(self, adapters: AdapterBatch) -> _Layer:
        """Return a copy whose linear layers add these adapters."""

        def adapt(name: str) -> Linear:
            product = getattr(self, name)
            return lambda x: adapters.add(f"{self._index}.{name}", x, product(x))

        layer = copy.copy(self)
        layer.qkv, layer.output, layer.gate_up, layer.down = map(adapt, _PRODUCTS)
        return layer


class Decoder:
    """One pipeline stage. The first holds the embedding and the head, so that tied ones are held once."""

    def __init__(self, setup: ModelSetup, config: ModelConfig, spec: KVSpec, weights: Tensors) -> None:
        """Take the matrices out of `weights` one by one, so that repacking never doubles the memory."""
        ranks, placement = setup.ranks, setup.placement
        self._config, self._ranks, self._before_layer = config, ranks, setup.before_layer
        self._heads, self._kv_heads = config.heads // ranks.tp_size, spec.heads
        self._rotary = Rotary(config.rope, config.head_dim, placement.device, placement.dtype)
        may_copy = sum(4 * weight.numel() for weight in weights.values()) <= COPY_UP_TO_BYTES  # as float32
        self._layers = [_Layer(weights, index, config.norm_eps, may_copy) for index in range(spec.layers)]
        if ranks.stage == 0:
            self._embedding, self._norm = weights["embedding"], _rms_norm(weights["norm"], config.norm_eps)
        if ranks.stage == 0 and not setup.options.embeds:
            self.head = linear(weights.pop("head", self._embedding), None, may_copy=may_copy)
        self._write_kv, self._attend = placement.kernels.write_kv, placement.kernels.attend

    def forward(
        self, pools: Pools, indices: Indices, hidden: Tensor | None, adapters: AdapterBatch | None = None
    ) -> Tensor:
        """Run this stage on the previous stage's output, or on the tokens if it is the first.

        The last stage returns only the rows that yield logits.
        """
        x = hidden if self._ranks.stage and hidden is not None else self._embed(indices.tokens)
        heads, kv_heads, dim = self._heads, self._kv_heads, self._config.head_dim
        cos, sin = self._rotary.at(indices.positions)
        layers = self._layers if adapters is None else [layer.adapted(adapters) for layer in self._layers]
        final = layers[-1] if self._ranks.stage == self._ranks.pp_size - 1 else None
        groups = indices.groups
        for layer, (k_pool, v_pool) in zip(layers, pools, strict=True):
            self._before_layer()
            qkv = layer.qkv(layer.attention_norm(x)).view(-1, heads + 2 * kv_heads, dim)
            qk, v = qkv.split_with_sizes([heads + kv_heads, kv_heads], 1)
            if layer.qk_norm is not None:
                qk = layer.qk_norm(qk)
            q, k = rotate(qk, cos, sin).split_with_sizes([heads, kv_heads], 1)
            self._write_kv(k, v, k_pool, v_pool, indices.pages, indices.offsets)
            if layer is final and indices.wanted is not None:
                # With their KV written, the other rows are not needed any more.
                x, q, groups = x[indices.wanted], q[indices.wanted], indices.wanted_groups
                if not groups:
                    break
                if adapters is not None:
                    adapters.keep(indices.wanted)
            attended = q.new_empty(q.shape)
            for sequences in groups:
                self._attend(q, k_pool, v_pool, sequences, attended)
            x = self._ranks.all_reduce(layer.output(attended.flatten(1))).add_(x)
            gate, up = layer.gate_up(layer.mlp_norm(x)).chunk(2, dim=1)
            x = self._ranks.all_reduce(layer.down(F.silu(gate).mul_(up))).add_(x)
        return x

    def logits(self, hidden: Tensor, adapters: AdapterBatch | None = None) -> Tensor:
        """Return `[rows, vocabulary]` in float32. Only the first stage can."""
        share = self.head(x := self._norm(hidden))
        share = adapters.add("head", x, share) if adapters else share
        return self._ranks.all_gather_columns(share, self._config.vocab_size).float()

    def normed(self, hidden: Tensor) -> Tensor:
        return self._norm(hidden).float()

    def _embed(self, tokens: Tensor) -> Tensor:
        if self._ranks.tp_size == 1:
            return self._embedding.index_select(0, tokens)
        rows = tokens - self._ranks.share(self._config.vocab_size).start
        held = rows.clamp(0, len(self._embedding) - 1)
        own = self._embedding.index_select(0, held).masked_fill_((rows != held)[:, None], 0)
        return self._ranks.all_reduce(own)
