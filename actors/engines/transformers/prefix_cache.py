"""A persistent prefix cache for transformers' `generate`. See docs/transformers.md."""

from __future__ import annotations

import logging
import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from inspect import signature
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from transformers import DynamicCache

from kvtier.actors.engines.transformers import model as transformers_model
from kvtier.runtime import Cache, CacheConfig, CacheError, Lease
from kvtier.runtime.pools import sizing

__all__ = ["PrefixCache"]

log = logging.getLogger(__name__)

_CONTEXTS_IN_MEMORY = 4
_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")
# Arguments of `generate` that have no bearing on KV. Any other might.
_HARMLESS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer", "tokenizer")
_UNFIT_OPTIONS = ("cache_implementation", "output_attentions", "output_hidden_states", "token_healing")


class _Bypass(Exception):
    """Why a call must run without the cache."""


class _Hit(NamedTuple):
    layers: list[list[Tensor]]  # K and V, each [heads, tokens, dim]
    tokens: int = 0
    memory_tokens: int = 0


class PrefixCache:
    """Keeps a model's KV in memory and in a store, from call to call and from process to process.

    `settings` are `CacheConfig`'s, but for `device`. A model that cannot be cached raises ValueError.
    """

    def __init__(self, model: Any, **settings: Any) -> None:
        self.cached_tokens = {"memory": 0, "storage": 0}
        """The prompt tokens that the last call reused."""
        settings.setdefault("hicache_ratio", 0)
        config = CacheConfig(device="cpu", **settings)
        self._model, self._lock = model, threading.Lock()
        spec, self._devices = transformers_model.examine(model)
        context = getattr(model.config, "max_position_embeddings", None)
        if config.max_total_tokens is None and context:
            size = config.page_size
            fitted = sizing.fit(config, spec.token_bytes * size, torch.device("cpu"), None, True, 1)
            tokens = min(fitted.device_pages * size, max(size, _CONTEXTS_IN_MEMORY * context))
            config = config.model_copy(update={"max_total_tokens": tokens})
        self._version = transformers_model.version(model)
        self._cache = Cache(spec, config, model_id=transformers_model.fingerprint(model))
        self._close = weakref.finalize(self, self._cache.close)

    def generate(self, inputs: Tensor | None = None, *, cache_salt: str = "", **kwargs: Any) -> Any:
        """`model.generate`, from the longest cached prefix. Calls share KV only if their salts agree."""
        if not self._close.alive:
            raise ValueError("the cache is closed")
        self.cached_tokens = {"memory": 0, "storage": 0}
        ids: Any = kwargs.get("input_ids", inputs)
        try:
            options, mask = self._read_call(ids, kwargs)
        except _Bypass as reason:
            warnings.warn(f"kvtier does not cache this call: {reason}", stacklevel=2)
            return self._model.generate(inputs, **kwargs)
        self._follow_weights()
        pads = (mask == 0).sum(-1).tolist()
        with ExitStack() as stack:
            prompts = [row[pad:] for row, pad in zip(ids.tolist(), pads, strict=True)]
            leases = [stack.enter_context(self._cache.open(row, salt=cache_salt)) for row in prompts]
            hits = [self._load(lease, len(row)) for lease, row in zip(leases, prompts, strict=True)]
        beams = options.num_beams or 1
        copies = max(beams, options.num_return_sequences or 1)
        kv = self._assemble(hits, pads, copies)
        output = self._model.generate(inputs, **kwargs | {"cache": kv, "attention_mask": mask})
        # What a beam search returns is not what its last beams hold, so only its prompts are kept.
        sequences = (
            ids if beams > 1 else (output if isinstance(output, Tensor) else output.sequences)[::copies]
        )
        for row, tokens in enumerate(sequences[:, : kv.get_seq_length()].tolist()):
            self._save(kv, row * copies, pads[row], tokens[pads[row] :], hits[row].tokens, cache_salt)
        return output

    def close(self) -> None:
        """Finish the writes and free the memory. This also happens when the program ends."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _read_call(self, ids: Any, kwargs: dict[str, Any]) -> tuple[Any, Tensor]:
        """The generation config and the attention mask."""
        model, given = self._model, dict(kwargs)
        options, others = model._prepare_generation_config(given.pop("generation_config", None), **given)
        for name in _UNFIT_OPTIONS:
            if getattr(options, name):
                raise _Bypass(f"it has {name}")
        named = {name for name, value in others.items() if value is not None}
        if unknown := sorted(named - {"input_ids", "attention_mask", *_HARMLESS}):
            raise _Bypass(f"it has {', '.join(unknown)}")
        if (mode := options.get_generation_mode().value) not in _MODES or options.use_cache is False:
            raise _Bypass("use_cache is off" if mode in _MODES else f"it is {mode}")
        if model.training or torch.is_autocast_enabled(model.device.type):
            raise _Bypass("the model is in training mode" if model.training else "autocast is on")
        if not isinstance(ids, Tensor) or ids.ndim != 2 or not ids.numel():
            raise _Bypass("it has no input_ids of shape [batch, tokens]")
        mask = given.get("attention_mask")
        if mask is None:  # generate then masks the pad token, unless that is also an end token
            pad, ends = options.pad_token_id, options.eos_token_id
            is_end = pad is None or (ends is not None and pad in torch.as_tensor(ends))
            mask = torch.ones_like(ids) if is_end else ids != pad
        pads = (mask == 0).sum(-1)
        columns = torch.arange(ids.shape[1], device=mask.device)
        if mask.shape != ids.shape or not mask[:, -1].all() or (mask != (columns >= pads[:, None])).any():
            raise _Bypass("its attention_mask is more than padding on the left")
        if pads.any() and "position_ids" not in signature(model.forward).parameters:
            raise _Bypass("it has padding, which shifts this model's positions")
        return options, mask

    def _follow_weights(self) -> None:
        with self._lock:
            if (version := transformers_model.version(self._model)) != self._version:
                spec, self._devices = transformers_model.examine(self._model)
                if spec != self._cache.spec:
                    raise ValueError("the model's KV has changed shape or dtype; make a new PrefixCache")
                self._cache.set_model_id(transformers_model.fingerprint(self._model))
                self._version = version

    def _load(self, lease: Lease, tokens: int) -> _Hit:
        """Closes the lease, so that a batch need not fit the pool."""
        with _tolerant("read"), lease:
            lease.admit(min(tokens, self._cache.capacity_tokens))
            lease.wait()
            cached = lease.cached_tokens
            pages = torch.tensor(lease.pages[: cached // self._cache.page_size], dtype=torch.long)
            layers = [
                [part.transpose(0, 1).index_select(1, pages).flatten(1, 2) for part in layer]
                for layer in self._cache.layers
            ]
            return _Hit(layers, cached, cached - lease.cached_tokens_by_tier["storage"])
        return _Hit([])

    def _assemble(self, hits: list[_Hit], pads: list[int], copies: int) -> DynamicCache:
        """A batch has one length, so it reuses the columns that every row has cached or padded."""
        kv = DynamicCache(config=self._model.config)
        if not all(hit.layers for hit in hits):
            return kv
        columns = min(pad + hit.tokens for hit, pad in zip(hits, pads, strict=True))
        counts = [max(0, columns - pad) for pad in pads]
        memory = sum(min(count, hit.memory_tokens) for hit, count in zip(hits, counts, strict=True))
        self.cached_tokens = {"memory": memory, "storage": sum(counts) - memory}
        for layer, device in enumerate(self._devices if any(counts) else ()):
            parts = []
            for rows in zip(*(hit.layers[layer] for hit in hits), strict=True):
                heads, _, dim = rows[0].shape
                part = rows[0].new_zeros(len(rows), copies, heads, columns, dim, device=device)
                for target, row, count in zip(part, rows, counts, strict=True):
                    target[:, :, columns - count :] = row[:, :count]
                parts.append(part.flatten(0, 1))
            kv.update(parts[0], parts[1], layer)
        return kv

    def _save(self, kv: Any, row: int, pad: int, tokens: list[int], cached: int, salt: str) -> None:
        cache, size = self._cache, self._cache.page_size
        end = min(len(tokens), cache.capacity_tokens) // size * size
        if end <= cached:
            return
        with _tolerant("written"), cache.open(tokens[:end], salt=salt, limit=cached, resumed=True) as lease:
            lease.admit(end)
            lease.wait()
            start = lease.cached_tokens
            pages = torch.tensor(lease.pages[start // size :], dtype=torch.long)
            with torch.inference_mode():
                for targets, layer in zip(cache.layers, kv.layers, strict=True):
                    for target, part in zip(targets, (layer.keys, layer.values), strict=True):
                        fresh = part[row, :, pad + start : pad + end].cpu()
                        target[pages] = fresh.unflatten(1, (-1, size)).transpose(0, 1)
            lease.commit(tokens[:end])


@contextmanager
def _tolerant(verb: str) -> Iterator[None]:
    """A cache fault costs time, not the call."""
    try:
        yield
    except (CacheError, TimeoutError) as error:
        log.warning("a prefix could not be %s: %s", verb, error)
