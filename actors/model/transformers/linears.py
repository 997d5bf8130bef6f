"""A transformers model's linear layers, and adding adapters to them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from kvtier.actors.model.adapters import Mix

_PAST, _TOKENS = 4, 7


class Linears:
    """A short run shows which of them see each token once, in order. Only those can mix adapters."""

    def __init__(self, model: Any) -> None:
        self._modules = {name: module for name, module in model.named_modules() if any(_shape(module))}
        self.by_token: set[str] = set()
        self._watch(model)
        decoder = next(name for name, module in model.named_modules() if module is model.get_decoder())
        self.shapes: dict[str, tuple[str, int, int]] = {}
        """By each name that an adapter may use, the module's own name, its outputs and its inputs."""
        for name, module in self._modules.items():
            # It may have been trained on the text model alone, or when that had another place.
            stems = ("model.", "language_model.model.", "") if name.startswith(f"{decoder}.") else ()
            others = [stem + name.removeprefix(f"{decoder}.") for stem in stems]
            for alias in (*others, name.removeprefix("model.")):
                self.shapes.setdefault(alias, (name, *_shape(module)))
        self.shapes |= {name: (name, *_shape(module)) for name, module in self._modules.items()}

    @contextmanager
    def adapted(self, mix: Mix) -> Iterator[None]:
        with self._hooked({name: partial(mix.add, name) for name in mix.names}):
            yield

    @contextmanager
    def _hooked(self, hooks: Mapping[str, Callable[[Tensor, Any], Any]]) -> Iterator[None]:
        with ExitStack() as stack:
            for name, hook in hooks.items():
                stack.enter_context(
                    self._modules[name].register_forward_hook(
                        lambda _, inputs, outputs, hook=hook: hook(inputs[0], outputs)
                    )
                )
            yield

    @torch.inference_mode()
    def _watch(self, model: Any) -> None:
        seen: dict[str, list[tuple[int, ...] | None]] = {name: [] for name in self._modules}

        def note(name: str, inputs: Tensor, outputs: Any) -> None:
            is_plain = isinstance(outputs, Tensor) and outputs.shape[:-1] == inputs.shape[:-1]
            seen[name].append(tuple(inputs.shape[:-1]) if is_plain else None)

        ids = torch.arange(5, 5 + _PAST + _TOKENS, device=model.device)[None]
        kv = model(input_ids=ids[:, :_PAST], use_cache=True).cache
        # A head may have several layers, which see only the tokens whose logits are wanted.
        last = {"logits_to_keep": 1} if model._supports_logits_to_keep() else {}
        with self._hooked({name: partial(note, name) for name in seen}):
            model(input_ids=ids[:, _PAST:], cache=kv, use_cache=True, **last)
        for name, shapes in seen.items():
            if None in shapes:
                del self._modules[name]
            elif set(shapes) == {(1, _TOKENS)} and self._modules[name] is not model.get_output_embeddings():
                self.by_token.add(name)


def _shape(module: nn.Module) -> tuple[int, int]:
    if isinstance(module, Conv1D):
        return module.nf, module.nx
    return (module.out_features, module.in_features) if isinstance(module, nn.Linear) else (0, 0)
