"""Applies adapters to the linear layers of a transformers model, by forward hooks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from kvtier.actors.model.adapters import AdapterBatch, Matrix

_PAST, _TOKENS = 4, 7
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class AdapterHooks:
    """A model's adaptable matrices.

    A short run shows which linear layers see each token once, in order. Those are `by_token`, and only they
    can serve several adapters in one pass.
    """

    def __init__(self, model: Any) -> None:
        self._modules = {name: module for name, module in model.named_modules() if any(_shape(module))}
        self.by_token: set[str] = set()
        self._trace(model)
        decoder = next(name for name, module in model.named_modules() if module is model.get_decoder())
        self._bare = {
            f"{name}.{leaf}": (module, leaf)
            for name, module in model.named_modules()
            for leaf, weight in module.named_parameters(recurse=False)
            if name not in self._modules and weight.ndim in (2, 3) and weight.dtype in _FLOATS
        }
        """Matrices that are no layers, such as routers and stacks of experts."""
        matrices = [Matrix(name, *_shape(module)) for name, module in self._modules.items()]
        for name, (module, leaf) in self._bare.items():
            stack = _stacked(module, getattr(module, leaf))
            matrices.append(Matrix(name, stack.shape[1], stack.shape[2], len(stack)))
        self.shapes: dict[str, Matrix] = {}
        """The matrices, by each name that an adapter may use."""
        for matrix in matrices:
            # It may have been trained on the text model alone, or when that had another place.
            stems = ("model.", "language_model.model.", "") if matrix.name.startswith(f"{decoder}.") else ()
            others = [stem + matrix.name.removeprefix(f"{decoder}.") for stem in stems]
            for alias in (*others, matrix.name.removeprefix("model.")):
                self.shapes.setdefault(alias, matrix)
        self.shapes |= {matrix.name: matrix for matrix in matrices}

    @contextmanager
    def adapted(self, adapters: AdapterBatch) -> Iterator[None]:
        """Apply these adapters to the model's calls within the block."""
        with ExitStack() as stack:
            for name, factors in adapters.factors.items():
                bare = self._bare.get(name)
                stack.enter_context(_merged(*bare, *factors) if bare else self._hook(name, adapters.add))
            yield

    def _hook(self, name: str, hook: Callable[[str, Tensor, Any], Any]) -> Any:
        """Have a layer call `hook(name, inputs, outputs)` until the returned context manager ends."""
        return self._modules[name].register_forward_hook(lambda _, args, out: hook(name, args[0], out))

    @torch.inference_mode()
    def _trace(self, model: Any) -> None:
        """Fill `by_token`, and forget the layers whose output is not one row for each row of input."""
        seen: dict[str, list[tuple[int, ...] | None]] = {name: [] for name in self._modules}

        def note(name: str, inputs: Tensor, outputs: Any) -> None:
            is_plain = isinstance(outputs, Tensor) and outputs.shape[:-1] == inputs.shape[:-1]
            seen[name].append(tuple(inputs.shape[:-1]) if is_plain else None)

        ids = torch.arange(5, 5 + _PAST + _TOKENS, device=model.device)[None]
        kv = model(input_ids=ids[:, :_PAST], use_cache=True).cache
        # A head may have several layers, which see only the tokens whose logits are wanted.
        last = {"logits_to_keep": 1} if model._supports_logits_to_keep() else {}
        with ExitStack() as stack:
            for name in seen:
                stack.enter_context(self._hook(name, note))
            model(input_ids=ids[:, _PAST:], cache=kv, use_cache=True, **last)
        for name, shapes in seen.items():
            if None in shapes:
                del self._modules[name]
            elif set(shapes) == {(1, _TOKENS)} and self._modules[name] is not model.get_output_embeddings():
                self.by_token.add(name)


@contextmanager
def _merged(module: Any, leaf: str, down: Tensor, up: Tensor) -> Iterator[None]:
    """While the module runs, give it a copy of its weight `leaf` with the adapter merged into it."""
    weight = getattr(module, leaf)

    def merge(*_: object) -> None:
        stack = _stacked(module, copy := weight.clone())
        ups, downs = up.unflatten(1, (-1, len(stack))).permute(2, 0, 1), down.unflatten(0, (len(stack), -1))
        stack.baddbmm_(ups.to(copy.dtype), downs.to(copy.dtype))
        module._parameters[leaf] = copy

    def restore(*_: object) -> None:
        module._parameters[leaf] = weight

    with module.register_forward_pre_hook(merge), module.register_forward_hook(restore, always_call=True):
        yield


def _stacked(module: nn.Module, weight: Tensor) -> Tensor:
    """View a weight as `[experts, outputs, inputs]`."""
    if weight.ndim == 2:
        return weight[None]
    return weight.mT if getattr(module, "is_transposed", False) else weight


def _shape(module: nn.Module) -> tuple[int, int]:
    """Return a linear layer's outputs and inputs, or zeros for any other module."""
    if isinstance(module, Conv1D):
        return module.nf, module.nx
    return (module.out_features, module.in_features) if isinstance(module, nn.Linear) else (0, 0)
