"""Reads a LoRA adapter as peft does, and applies several adapters to the rows of one batch."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from kvtier.actors.model.config import ModelError, model_errors
from kvtier.actors.model.linear import Linear
from kvtier.actors.model.step import Ints
from kvtier.runtime.spec import dtype_name

Factors = dict[str, tuple[Tensor, Tensor]]
"""For each adapted matrix by name, a down factor `[rank, inputs]` and an up factor `[outputs, rank]`."""

MAX_BYTES = 8 << 30
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_HEAD = "base_model.model.lm_head.base_layer.weight"
_WRAPPED = ".base_layer"
_SHAPING = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "target_parameters")
# The fields of a config that are followed here, and those that have no bearing on a saved adapter's output.
_KNOWN = {
    *("peft_type", "init_lora_weights", *_SHAPING),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "eva_config", "loftq_config", "runtime_config"),
}
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base weights


class Matrix(NamedTuple):
    """A weight matrix that an adapter may change, under the implementation's own name for it."""

    name: str
    outputs: int
    inputs: int
    experts: int = 1


@dataclass(frozen=True)
class Adapter:
    """An adapter as it was read from its folder."""

    folder: Path
    config: Any
    factors: Factors
    """The factors as they were saved, but in float32."""
    digest: str
    head: Tensor | None
    """peft saves the output head's own weight with an adapter that changes the head."""

    @classmethod
    def read(cls, folder: Path) -> Adapter:
        peft = import_peft()
        files = [folder / f"adapter_model.{kind}" for kind in ("safetensors", "bin")]
        if not (folder / "adapter_config.json").is_file() or not any(map(Path.is_file, files)):
            raise ModelError(f"{folder} lacks adapter_config.json or adapter_model.safetensors")
        with model_errors(f"cannot read {folder / 'adapter_config.json'}"):
            config = _config(peft, folder)
        with model_errors(f"cannot read the adapter's weights in {folder}"):
            if next(filter(Path.is_file, files)).stat().st_size > MAX_BYTES:
                raise ModelError(f"the adapter in {folder} exceeds the limit of {MAX_BYTES >> 30} GiB")
            tensors = peft.load_peft_weights(str(folder), "cpu")
            head = tensors.pop(_HEAD, None)
            factors = _factors(tensors)
        if head is not None and (head.ndim != 2 or not head.is_floating_point() or head.itemsize < 2):
            found = f"{head.dtype}, {list(head.shape)}"
            raise ModelError(f"the adapter comes with an lm_head that is quantized or no matrix: {found}")
        digest = xxhash.xxh3_128(json.dumps([getattr(config, name) for name in _SHAPING]).encode())
        for name, pair in sorted(factors.items()):
            for factor in pair:
                digest.update(f"{name} {list(factor.shape)}".encode())
                digest.update(factor.numpy().data)
        return cls(folder, config, factors, digest.hexdigest(), head)

    def check_head(self, product: Linear, like: Tensor, rows: slice = slice(None)) -> None:
        """Refuse an adapter whose saved output head is not the model's.

        `product` applies these rows of the model's head, and takes tensors `like` this one.
        """
        if self.head is None:
            return
        probe = torch.randn(2, self.head.shape[1], generator=torch.Generator().manual_seed(0)).to(like)
        expected = probe.cpu().float() @ self.head[rows].float().T
        rounding = max(1e-4, *(torch.finfo(each.dtype).eps for each in (like, self.head)))
        error = torch.dist(product(probe).cpu().float(), expected)
        if not error <= rounding * expected.norm() < math.inf:
            raise ModelError("the adapter comes with other weights for lm_head than this model has")

    def scaled_factors(self, matrices: Mapping[str, Matrix], dtype: torch.dtype) -> Factors:
        """Check the factors against a model that runs in `dtype`, and return them with the up factor scaled.

        `matrices` are the model's, by each name that an adapter may use.
        """
        fitted, bare = {}, defaultdict(list)
        head = matrices.get("lm_head")
        if head and self.head is not None and self.head.shape != (head.outputs, head.inputs):
            raise ModelError(f"the adapter is for another model: its lm_head is {list(self.head.shape)}")
        for name in filter(self._targets_parameter, matrices):
            bare[name.rpartition(".")[0]].append(name)
        for name, (down, up) in self.factors.items():
            # peft names a parameter by its module, which it wraps once for each: the last one outermost.
            own = bare[name.replace(_WRAPPED, "")][::-1][name.count(_WRAPPED) :]
            if (name := own[0] if own else name) not in matrices:
                raise ModelError(f"the adapter changes {name}, which is no matrix that can be adapted here")
            matrix, (rank, scale) = matrices[name], self._rank_and_scale(name)
            if (found := [len(up), down.shape[1]]) != (shape := [matrix.outputs, matrix.inputs]):
                raise ModelError(f"the adapter is for another model: its {name} is {found}, not {shape}")
            if not len(down) == up.shape[1] == rank * matrix.experts:
                raise ModelError(f"the adapter's {name} is not of rank {rank}, as its config says")
            fitted[matrix.name] = down, up * scale
            if not _is_finite_in(dtype, *fitted[matrix.name], matrix.experts):
                scaled = f"{name}, scaled by {scale:g},"
                raise ModelError(f"the adapter's {scaled} is not finite in {dtype_name(dtype)}")
        return fitted

    def _targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{each}") for each in self.config.target_parameters or ())

    def _rank_and_scale(self, name: str) -> tuple[int, float]:
        """Return a matrix's rank and scale, which is `alpha / rank`, or `alpha / sqrt(rank)` in rsLoRA."""
        config, key_in = self.config, import_peft().utils.other.get_pattern_key
        name += ".weight" * self._targets_parameter(f"{name}.weight")
        with model_errors(f"cannot read {self.folder / 'adapter_config.json'}"):
            rank = config.rank_pattern.get(key_in(config.rank_pattern, name), config.r)
            alpha = config.alpha_pattern.get(key_in(config.alpha_pattern, name), config.lora_alpha)
            return rank, alpha / (math.sqrt(rank) if config.use_rslora else rank)


def import_peft() -> ModuleType:
    try:
        import peft
    except ImportError as error:
        raise ModelError(f"adapters need peft, which `pip install peft` gets: {error}") from None
    return peft


def _config(peft: Any, folder: Path) -> Any:
    """Read an adapter's config, and refuse one that sets a field which is not known here."""
    saved = peft.PeftConfig.from_json_file(folder / "adapter_config.json")
    if saved.get("peft_type") != "LORA":
        raise ModelError(f"the adapter is of the type {saved.get('peft_type')!r}; only LORA is supported")
    for name, value in saved.items():
        if name not in _KNOWN and value not in (None, False, "none", [], {}):
            raise ModelError(f"the adapter has {name}, which is not supported")
    if (start := saved.get("init_lora_weights", True)) not in _PLAIN_INITS:
        raise ModelError(f"an adapter begun by {start!r} changes the base weights; convert it to plain LoRA")
    saved["target_parameters"] = sorted(saved.get("target_parameters") or ()) or None
    return peft.LoraConfig(**{name: value for name, value in saved.items() if name in _KNOWN})


def _factors(tensors: dict[str, Tensor]) -> Factors:
    """Pair the saved tensors up as factors."""
    halves: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        if not (found := _FACTOR.fullmatch(key)) or tensor.ndim != 2:
            raise ModelError(f"the adapter holds {key}; only the factors of linear layers are supported")
        if not tensor.is_floating_point():
            raise ModelError(f"the adapter's {key} is quantized ({tensor.dtype}), which is not supported")
        halves.setdefault(found[1], {})[found[2]] = tensor.to(torch.float32, copy=True)
    if not halves:
        raise ModelError("the adapter holds no weights")
    if halved := [name for name, pair in halves.items() if len(pair) < 2]:
        raise ModelError(f"the adapter's {halved[0]} is not two factors")
    return {name: (pair["A"].contiguous(), pair["B"].contiguous()) for name, pair in halves.items()}


def _is_finite_in(dtype: torch.dtype, down: Tensor, up: Tensor, experts: int) -> bool:
    """Return whether both factors, and their product for each expert, are finite in `dtype`."""
    if not all(factor.to(dtype).isfinite().all() for factor in (down, up)):
        return False
    if up.norm(dim=1).max() * down.norm(dim=0).max() <= torch.finfo(dtype).max:
        return True  # no entry of the product is greater, so the usual adapter need not be multiplied out
    pairs = zip(up.unflatten(1, (-1, experts)).unbind(2), down.chunk(experts), strict=True)
    return all((own_up @ own_down).to(dtype).isfinite().all() for own_up, own_down in pairs)


class AdapterBatch:
    """The adapters of one forward pass, each with the rows that it applies to."""

    def __init__(
        self, digests: Sequence[str], counts: Ints | int, loaded: Mapping[str, Factors], device: torch.device
    ) -> None:
        """Each chunk has `counts` rows, and the adapter with its digest, or none if that is empty."""
        self._digests, self._loaded, self._device = list(dict.fromkeys(digests)), loaded, device
        self._owners = np.repeat([self._digests.index(digest) for digest in digests], counts)
        self._find_rows()

    @property
    def factors(self) -> Factors:
        """For each adapted matrix, the factors of one of its adapters."""
        return {name: pair for factors, _ in self._rows for name, pair in factors.items()}

    def keep(self, rows: Tensor) -> None:
        """Drop all other rows from the batch."""
        self._owners = self._owners[rows.cpu().numpy()]
        self._find_rows()

    def add(self, name: str, inputs: Tensor, outputs: Tensor) -> Tensor:
        """Add the adapters' products to a matrix's outputs, in place.

        If the whole batch has one adapter, the inputs may have any shape. Otherwise each row is a token.
        """
        for factors, rows in self._rows:
            if name in factors:
                down, up = factors[name]
                x = inputs if rows is None else inputs.flatten(0, -2)[rows]
                change = x.float() @ down.T @ up.T
                if rows is None:
                    outputs += change
                else:
                    outputs.view(-1, len(up)).index_add_(0, rows, change.to(outputs.dtype))
        return outputs

    def _find_rows(self) -> None:
        self._rows: list[tuple[Factors, Tensor | None]] = []  # None stands for all rows
        for owner, digest in enumerate(self._digests):
            if digest:
                rows = torch.from_numpy(np.flatnonzero(self._owners == owner)).to(self._device)
                self._rows.append((self._loaded[digest], rows if len(self._digests) > 1 else None))
