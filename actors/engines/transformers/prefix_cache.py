"""`PrefixCache`, a persistent prefix cache for transformers' `generate`. See docs/transformers.md."""

from __future__ import annotations

import threading
import warnings
import weakref
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from transformers.generation.utils import GenerateDecoderOnlyOutput

from kvtier.actors.engines.transformers import changes, pages
from kvtier.actors.engines.transformers.attached import AttachedCache
from kvtier.actors.engines.transformers.foreign_code import Uncacheable
from kvtier.actors.engines.transformers.model import check
from kvtier.actors.engines.transformers.pages import BatchRow, OwnCache
from kvtier.actors.model.transformers import trial
from kvtier.actors.settings.reader import read_plug_in_settings
from kvtier.runtime import CacheConfig, KVSpec
from kvtier.runtime.pools import sizing

_CONTEXTS_IN_MEMORY, _CHECKPOINTS_IN_MEMORY = 4, 16
# The prefetch policy `auto` would take the copy into the pool for the prefill, and so wait for no store.
_DEFAULTS = {"hicache_ratio": 0, "hicache_storage_prefetch_policy": "timeout"}
_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")
_UNFIT_OPTIONS = ("cache_implementation", "output_attentions", "output_hidden_states", "token_healing")
# These arguments of `generate` have no bearing on KV. Any other might.
_HARMLESS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer", "tokenizer")
# A multimodal model's processor gives these for text too, and they are then all zero.
_MEDIA_MARKS = ("token_type_ids", "mm_token_type_ids")


class PrefixCache:
    """Keeps a model's KV in memory and in a store, from call to call and from process to process.

    `settings` are `CacheConfig`'s, but for `device`, and win over `KVTIER_*` variables. With `controller`,
    the memory and the store are that `kvtier controller`'s. A kind of model that cannot be cached raises
    ValueError. Any attribute that this class lacks is the model's, so that it can stand in for the model in
    a pipeline.
    """

    def __init__(self, model: Any, **settings: Any) -> None:
        self.cached_tokens = {"memory": 0, "storage": 0}
        """The prompt tokens that the last call reused."""
        self.miss_reason: str | None = None
        """Why it reused no more: the reason of its first row that has one."""
        if "device" in settings:
            raise ValueError("the pool is always in host memory; leave out `device`")
        check(model)
        self._config = read_plug_in_settings(settings | {"device": "cpu"}, defaults=_DEFAULTS)
        self._model, self._lock, self._resources = model, threading.Lock(), ExitStack()
        self._close = weakref.finalize(self, self._resources.close)
        self._version: changes.ModelVersion | None = None
        earlier = getattr(model.generate, "__self__", None)
        self._generate: Any = earlier._generate if isinstance(earlier, PrefixCache) else model.generate
        with suppress(Uncacheable), trial.evaluating(model):  # Each call then says why, while that lasts.
            self._follow_model()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_model" not in vars(self):
            raise AttributeError(name)
        return getattr(self._model, name)

    def generate(
        self, inputs: Any = None, generation_config: Any = None, *, cache_salt: str = "", **kwargs: Any
    ) -> Any:
        """Run `model.generate` from the longest cached prefix. Calls share KV only if their salts agree.

        With `max_new_tokens=0` it only caches the prompt.
        """
        if not self._close.alive:
            raise ValueError("the cache is closed")
        self.cached_tokens, self.miss_reason = {"memory": 0, "storage": 0}, "disabled"
        kwargs["generation_config"] = generation_config
        model, ids, warms = self._model, kwargs.get("input_ids", inputs), kwargs.get("max_new_tokens") == 0
        try:
            options, mask = _read_call(model, ids, **kwargs | {"max_new_tokens": 1} if warms else kwargs)
            version = self._follow_model()
            if not (mask.all() or version.findings.takes_padding):
                raise Uncacheable("it has padding, which shifts this model's positions")
        except ValueError as reason:
            if warms:
                raise ValueError(f"kvtier cannot cache this call: {reason}") from None
            warnings.warn(f"kvtier does not cache this call: {reason}", stacklevel=2)
            return self._generate(inputs, **kwargs)
        rows = self._load(ids, mask, cache_salt, warms)
        if warms:
            for row in rows:
                row.pad, end = 0, len(row.prompt) // self._cache.page_size * self._cache.page_size
                if end > row.hit.tokens:
                    self._save(version, self._prefill(row, end), 1, [(row, row.prompt[:end])])
            return GenerateDecoderOnlyOutput(ids) if options.return_dict_in_generate else ids

        has_beams = (options.num_beams or 1) > 1
        copies = max(options.num_beams or 1, options.num_return_sequences or 1)  # the rows for each prompt
        kv = self._assemble(rows, ids.shape[1], copies)
        kwargs |= {"cache": kv, "attention_mask": mask}
        if trial.is_multimodal(model) and trial.takes_positions(model):
            kwargs["position_ids"] = trial.positions_of(mask)  # Otherwise an earlier image shifts them.
        if self._layout.spec.states:
            keeper = self._state_keeper(kv, rows, options, copies, has_beams)
            kwargs["stopping_criteria"] = [*(kwargs.get("stopping_criteria") or ()), keeper]
        output = self._generate(inputs, **kwargs)
        # What a beam search returns is not what its last beams hold.
        sequences = ids if has_beams else getattr(output, "sequences", output)[::copies]
        columns = sequences[:, : int(kv.get_seq_length())].tolist()
        self._save(version, kv, copies, [(row, columns[at][row.pad :]) for at, row in enumerate(rows)])
        return output

    def close(self) -> None:
        """Finish the writes and free the memory. This also happens when the program ends."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _follow_model(self) -> changes.ModelVersion:
        """Give the cache the model's current id, or make a new cache if its KV has a new shape."""
        with self._lock:
            last, model = self._version, self._model
            version = changes.current_version(model, last)
            spec = version.findings.layout.spec
            if last is None or spec != last.findings.layout.spec:
                self._version = None
                self._resources.close()
                name = str(model.config.name_or_path or type(model).__name__).encode(errors="replace")
                self._cache = self._make_cache(spec, version.model_id, name.decode()[-1000:])
                self._resources.callback(self._cache.close)
            elif version.model_id != last.model_id:
                self._cache.set_model_id(version.model_id)
            self._version, self._layout = version, version.findings.layout
            return version

    def _make_cache(self, spec: KVSpec, model_id: str, name: str) -> OwnCache | AttachedCache:
        if endpoint := self._config.controller:
            return AttachedCache(endpoint, spec, self._config.page_size, model_id, name)
        config = _with_pool_size(self._config, spec, self._model)
        return OwnCache(spec, config, model_id=model_id, model_name=name)

    def _load(self, ids: Tensor, mask: Tensor, salt: str, warms: bool) -> list[BatchRow]:
        pads, opener = (mask == 0).sum(-1).tolist(), partial(self._cache.open, salt=salt, always_store=warms)
        rows = [BatchRow(tokens[pad:], pad, opener) for tokens, pad in zip(ids.tolist(), pads, strict=True)]
        pages.load(self._cache, rows, held_back=0 if warms else 1)
        stored = sum(row.storage_tokens for row in rows)
        self.cached_tokens = {"memory": sum(row.hit.tokens for row in rows) - stored, "storage": stored}
        self.miss_reason = next((row.miss_reason for row in rows if row.miss_reason), None)
        return rows

    def _assemble(self, rows: list[BatchRow], width: int, copies: int) -> Any:
        """Build the batch's KV. All rows must have one length, so each is first computed alone up to it."""
        columns = 0
        for row in rows:
            if end := max([row.hit.tokens, *(at for at in row.positions if at < len(row.prompt))]):
                columns = max(columns, row.pad + end)
        if self._layout.spec.states and any(row.pad for row in rows):  # Padding must not enter a state.
            columns = width - 1
        if len(rows) == copies == 1 and not rows[0].pad:
            return self._prefill(rows[0], columns)
        prefixes = []
        for row in rows:
            is_there = (end := max(0, columns - row.pad)) == row.hit.tokens
            prefixes.append(row.hit if is_there else self._layout.prefix_of(self._prefill(row, end), end))
        return self._layout.build(prefixes, columns if any(each.tokens for each in prefixes) else 0, copies)

    def _prefill(self, row: BatchRow, end: int) -> Any:
        """Return the KV of the row's first `end` tokens, and take the checkpoints that lie among them."""
        done = row.hit.tokens
        kv = self._layout.build([row.hit], done)
        for stop in sorted({end, *row.positions}):
            if done < stop <= end:
                trial.advance(self._model, kv, [row.prompt[:stop]], stop - done)
                done = stop
                if stop in row.positions:
                    row.states[stop] = self._layout.states_of(kv, 0, stop)
        return kv

    def _state_keeper(self, kv: Any, rows: list[BatchRow], options: Any, copies: int, has_beams: bool) -> Any:
        """Return a stopping criterion that only keeps each row's state at its last page boundary."""
        # A row that a stop string has ended shows that only by its padding.
        tokens = (options.eos_token_id, options.pad_token_id if len(rows) * copies > 1 else None)
        ends = torch.cat([torch.as_tensor([] if each is None else each).long().flatten() for each in tokens])

        def keep_states(input_ids: Tensor, scores: Tensor, **_: Any) -> Tensor:
            columns = int(kv.get_seq_length())
            for index, row in enumerate(rows):
                position, length, at = columns - row.pad, len(row.prompt), index * copies
                limit = length if has_beams else self._cache.capacity_tokens
                if position % self._cache.page_size or position > limit:
                    continue
                if not torch.isin(input_ids[at, row.pad + length : columns - 1].cpu(), ends).any():
                    row.states = {place: states for place, states in row.states.items() if place <= length}
                    row.states[position] = self._layout.states_of(kv, at, position)
            return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

        return keep_states

    def _save(
        self, version: changes.ModelVersion, kv: Any, copies: int, rows: list[tuple[BatchRow, Any]]
    ) -> None:
        """Save these tokens of each row, unless the model has changed while it computed them."""
        has_new = any(len(tokens) >= row.hit.tokens + self._cache.page_size for row, tokens in rows)
        with self._lock:
            if has_new and version is self._version and changes.is_unchanged(self._model, version):
                for index, (row, tokens) in enumerate(rows):
                    if (paged := self._layout.pages_of(kv, index * copies, row.pad, len(tokens))) is not None:
                        pages.save(self._cache, row, tokens, paged)


def _read_call(model: Any, ids: Any, /, generation_config: Any, **given: Any) -> tuple[Any, Tensor]:
    """Return a call's generation config and attention mask, or raise Uncacheable."""
    options, others = model._prepare_generation_config(generation_config, **given)
    named = {name for name, value in others.items() if value is not None}
    if trial.is_multimodal(model):
        named -= {name for name in named.intersection(_MEDIA_MARKS) if not others[name].any()}
    named |= {name for name in _UNFIT_OPTIONS if getattr(options, name)}
    if unknown := sorted(named - {"input_ids", "attention_mask", *_HARMLESS}):
        raise Uncacheable(f"it has {', '.join(unknown)}")
    if (mode := options.get_generation_mode().value) not in _MODES or options.use_cache is False:
        raise Uncacheable("use_cache is off" if mode in _MODES else f"it is {mode}")
    if not isinstance(ids, Tensor) or ids.ndim != 2 or not ids.numel():
        raise Uncacheable("it has no input_ids of shape [batch, tokens]")
    if (mask := given.get("attention_mask")) is None:
        pad, ends = options.pad_token_id, options.eos_token_id
        # `generate` then masks the pad token, unless that is also an end token.
        is_end = pad is None or (ends is not None and pad in torch.as_tensor(ends))
        mask = torch.ones_like(ids) if is_end else ids != pad
    pads, columns = (mask == 0).sum(-1), torch.arange(ids.shape[1], device=mask.device)
    if mask.shape != ids.shape or not mask[:, -1].all() or (mask != (columns >= pads[:, None])).any():
        raise Uncacheable("its attention_mask is more than padding on the left")
    return options, mask


def _with_pool_size(config: CacheConfig, spec: KVSpec, model: Any) -> CacheConfig:
    """Size the pool for a few contexts and checkpoints, within the usual bounds, unless its size is given."""
    context = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
    if config.max_total_tokens is not None or not context:
        return config
    size, checkpoint = config.page_size, spec.checkpoint_pages(spec.window, config.page_size)
    fitted = sizing.fit(config, spec.token_bytes * size, torch.device("cpu"), None, True, 1, 4 * checkpoint)
    wanted = max(size, _CONTEXTS_IN_MEMORY * context + _CHECKPOINTS_IN_MEMORY * checkpoint * size)
    return config.model_copy(update={"max_total_tokens": min(fitted.device_pages * size, wanted)})
