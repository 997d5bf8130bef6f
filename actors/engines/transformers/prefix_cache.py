"""A persistent prefix cache for transformers' `generate`. See docs/transformers.md."""

from __future__ import annotations

import threading
import warnings
import weakref
from contextlib import ExitStack, suppress
from typing import Any, Self

import torch
from torch import Tensor
from transformers import StoppingCriteria, StoppingCriteriaList
from transformers.generation.utils import GenerateDecoderOnlyOutput

from kvtier.actors.engines.transformers import changes, pages
from kvtier.actors.engines.transformers import model as transformers_model
from kvtier.actors.engines.transformers.changes import Uncacheable
from kvtier.actors.engines.transformers.pages import Row
from kvtier.actors.model.transformers import trial
from kvtier.actors.model.transformers.layout import Layout
from kvtier.actors.settings.reader import read_plug_in_settings
from kvtier.runtime import Cache, CacheConfig, KVSpec
from kvtier.runtime.pools import sizing

__all__ = ["PrefixCache"]

_CONTEXTS_IN_MEMORY, _CHECKPOINTS_IN_MEMORY = 4, 16
# The prefetch policy `auto` would take the copy into the pool for the prefill, and so wait for no store.
_DEFAULTS = {"hicache_ratio": 0, "hicache_storage_prefetch_policy": "timeout"}
_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")
# Arguments of `generate` that have no bearing on KV. Any other might.
_HARMLESS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer", "tokenizer")
_MEDIA_MARKS = (
    "token_type_ids",
    "mm_token_type_ids",
)  # a multimodal model's processor gives them for text too
_UNFIT_OPTIONS = ("cache_implementation", "output_attentions", "output_hidden_states", "token_healing")


class _StateWatch(StoppingCriteria):
    """Stops nothing. It keeps each row's state at the last page boundary that decoding reaches."""

    def __init__(self, layout: Layout, kv: Any, rows: list[Row], cache: Cache, options: Any) -> None:
        self._layout, self._kv, self._rows = layout, kv, rows
        self._page_size, self._most_tokens = cache.page_size, cache.capacity_tokens
        self._copies, self._has_beams = _copies(options), (options.num_beams or 1) > 1
        # A row that a stop string has ended has only padding to show for it.
        ends = (options.eos_token_id, options.pad_token_id if len(rows) * self._copies > 1 else None)
        self._ends = torch.cat(
            [torch.as_tensor([] if each is None else each).long().flatten() for each in ends]
        )

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        columns = int(self._kv.get_seq_length())
        for index, row in enumerate(self._rows):
            position, at = columns - row.pad, index * self._copies
            if position % self._page_size or position > (
                len(row.prompt) if self._has_beams else self._most_tokens
            ):
                continue
            if not torch.isin(input_ids[at, row.pad + len(row.prompt) : columns - 1].cpu(), self._ends).any():
                row.states = {
                    place: states for place, states in row.states.items() if place <= len(row.prompt)
                }
                row.states[position] = self._layout.states_of(self._kv, at, position)
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


class PrefixCache:
    """Keeps a model's KV in memory and in a store, from call to call and from process to process.

    `settings` are `CacheConfig`'s, but for `device`, and win over `KVTIER_*` variables. A kind of model that
    cannot be cached raises ValueError.
    Any other attribute is the model's, so that it can stand in for the model in a pipeline.
    """

    def __init__(self, model: Any, **settings: Any) -> None:
        self.cached_tokens = {"memory": 0, "storage": 0}
        """The prompt tokens that the last call reused."""
        self.miss_reason: str | None = None
        """Why it reused no more: the reason of its first row that has one."""
        if "device" in settings:
            raise ValueError("the pool is always in host memory; leave out `device`")
        self._config = read_plug_in_settings(settings | {"device": "cpu"}, defaults=_DEFAULTS)
        self._model, self._lock = model, threading.Lock()
        self._version: changes.Version | None = None
        self._resources = ExitStack()
        self._close = weakref.finalize(self, self._resources.close)
        transformers_model.check(model)
        self._generate: Any = model.generate
        if isinstance(earlier := getattr(self._generate, "__self__", None), PrefixCache):
            self._generate = earlier._generate
        with suppress(Uncacheable), trial.evaluating(model):  # each call then says why, while that lasts
            self._follow_model()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_model" not in vars(self):
            raise AttributeError(name)
        return getattr(self._model, name)

    def generate(
        self,
        inputs: Tensor | None = None,
        generation_config: Any = None,
        *,
        cache_salt: str = "",
        **kwargs: Any,
    ) -> Any:
        """`model.generate`, from the longest cached prefix. Calls share KV only if their salts agree.

        With `max_new_tokens=0` it only caches the prompt.
        """
        if not self._close.alive:
            raise ValueError("the cache is closed")
        self.cached_tokens, self.miss_reason = {"memory": 0, "storage": 0}, "disabled"
        kwargs["generation_config"] = generation_config
        ids: Any = kwargs.get("input_ids", inputs)
        only_warms = kwargs.get("max_new_tokens") == 0
        try:
            options, mask = self._read_call(ids, kwargs | {"max_new_tokens": 1} if only_warms else kwargs)
            version = self._check_model(mask)
        except Uncacheable as reason:
            if only_warms:
                raise ValueError(f"kvtier cannot cache this call: {reason}") from None
            warnings.warn(f"kvtier does not cache this call: {reason}", stacklevel=2)
            return self._generate(inputs, **kwargs)
        rows = self._load(ids, mask, cache_salt, only_warms)
        if only_warms:
            for row in rows:
                end = len(row.prompt) // self._cache.page_size * self._cache.page_size
                if end > row.hit.tokens:
                    row.pad = 0
                    self._save(version, self._prefill(row, end), 1, [(row, row.prompt[:end])])
            return GenerateDecoderOnlyOutput(ids) if options.return_dict_in_generate else ids

        copies = _copies(options)
        kv = self._assemble(rows, ids.shape[1], copies)
        kwargs |= {"cache": kv, "attention_mask": mask}
        if trial.is_multimodal(self._model) and trial.takes_positions(self._model):
            kwargs["position_ids"] = trial.positions_of(mask)  # or an earlier image shifts them
        if self._layout.spec.states:
            watch = _StateWatch(self._layout, kv, rows, self._cache, options)
            kwargs["stopping_criteria"] = StoppingCriteriaList(
                [*(kwargs.get("stopping_criteria") or ()), watch]
            )
        output = self._generate(inputs, **kwargs)
        sequences = (output if isinstance(output, Tensor) else output.sequences)[::copies]
        if (options.num_beams or 1) > 1:  # what it returns is not what its last beams hold
            sequences = ids
        columns = sequences[:, : int(kv.get_seq_length())].tolist()
        computed = [(row, tokens[row.pad :]) for row, tokens in zip(rows, columns, strict=True)]
        self._save(version, kv, copies, computed)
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
                raise Uncacheable(f"it has {name}")
        named = {name for name, value in others.items() if value is not None}
        if trial.is_multimodal(model):
            named -= {name for name in named.intersection(_MEDIA_MARKS) if not others[name].any()}
        if unknown := sorted(named - {"input_ids", "attention_mask", *_HARMLESS}):
            raise Uncacheable(f"it has {', '.join(unknown)}")
        if (mode := options.get_generation_mode().value) not in _MODES or options.use_cache is False:
            raise Uncacheable("use_cache is off" if mode in _MODES else f"it is {mode}")
        if not isinstance(ids, Tensor) or ids.ndim != 2 or not ids.numel():
            raise Uncacheable("it has no input_ids of shape [batch, tokens]")
        mask = given.get("attention_mask")
        if mask is None:  # generate then masks the pad token, unless that is also an end token
            pad, ends = options.pad_token_id, options.eos_token_id
            is_end = pad is None or (ends is not None and pad in torch.as_tensor(ends))
            mask = torch.ones_like(ids) if is_end else ids != pad
        pads = (mask == 0).sum(-1)
        columns = torch.arange(ids.shape[1], device=mask.device)
        if mask.shape != ids.shape or not mask[:, -1].all() or (mask != (columns >= pads[:, None])).any():
            raise Uncacheable("its attention_mask is more than padding on the left")
        return options, mask

    def _check_model(self, mask: Tensor) -> changes.Version:
        """The model as it is now. Raises Uncacheable unless a call with this mask can be cached."""
        try:
            version = self._follow_model()
        except ValueError as error:
            raise Uncacheable(str(error)) from None
        if not (mask.all() or version.findings.takes_padding):
            raise Uncacheable("it has padding, which shifts this model's positions")
        return version

    def _follow_model(self) -> changes.Version:
        """Gives the cache the model's current id, or makes a new cache if its KV has a new shape."""
        with self._lock:
            last, model = self._version, self._model
            version = changes.current_version(model, last)
            spec = version.findings.layout.spec
            if last is None or spec != last.findings.layout.spec:
                self._version = None
                self._resources.close()
                config = _fitted(self._config, spec, model)
                self._cache = self._resources.enter_context(
                    Cache(spec, config, model_id=version.model_id, model_name=_name(model))
                )
            elif version.model_id != last.model_id:
                self._cache.set_model_id(version.model_id)
            self._version = version
            self._layout, self._takes_padding = version.findings
            return version

    def _load(self, ids: Tensor, mask: Tensor, salt: str, warms: bool) -> list[Row]:
        cache, pads = self._cache, (mask == 0).sum(-1).tolist()
        rows = [Row(tokens[pad:], pad, salt, warms) for tokens, pad in zip(ids.tolist(), pads, strict=True)]
        with ExitStack() as stack:
            leases = [
                stack.enter_context(
                    cache.open(
                        row.prompt, salt=salt, limit=len(row.prompt) if warms else None, always_store=warms
                    )
                )
                for row in rows
            ]
            for lease, row in zip(leases, rows, strict=True):
                pages.load(cache, lease, row)
        stored = sum(row.storage_tokens for row in rows)
        self.cached_tokens = {"memory": sum(row.hit.tokens for row in rows) - stored, "storage": stored}
        self.miss_reason = next((row.miss_reason for row in rows if row.miss_reason), None)
        return rows

    def _assemble(self, rows: list[Row], width: int, copies: int) -> Any:
        """A batch has one length. So each row is first computed alone, as far as any row needs that."""
        ends = [
            (row, max([row.hit.tokens, *(at for at in row.positions if at < len(row.prompt))]))
            for row in rows
        ]
        columns = max(row.pad + end if end else 0 for row, end in ends)
        if self._layout.spec.states and any(row.pad for row in rows):  # padding must not enter a state
            columns = width - 1
        if len(rows) == copies == 1 and not rows[0].pad:
            return self._prefill(rows[0], columns)
        prefixes = []
        for row in rows:
            end = max(0, columns - row.pad)
            is_there = end == row.hit.tokens
            prefixes.append(row.hit if is_there else self._layout.prefix_of(self._prefill(row, end), end))
        return self._layout.build(prefixes, columns if any(each.tokens for each in prefixes) else 0, copies)

    def _prefill(self, row: Row, end: int) -> Any:
        """A cache of the row's first tokens. It stops for a checkpoint wherever one is wanted."""
        done = row.hit.tokens
        kv = self._layout.build([row.hit], done)
        for stop in sorted({end, *row.positions}):
            if done < stop <= end:
                trial.advance(self._model, kv, [row.prompt[:stop]], stop - done)
                done = stop
                if stop in row.positions:
                    row.states[stop] = self._layout.states_of(kv, 0, stop)
        return kv

    def _save(
        self, version: changes.Version, kv: Any, copies: int, rows: list[tuple[Row, list[int]]]
    ) -> None:
        """Saves these tokens of each row, unless the model has changed while it computed them."""
        size = self._cache.page_size
        if all(len(tokens) // size * size <= row.hit.tokens for row, tokens in rows):
            return
        with self._lock:
            if version is not self._version or not changes.is_unchanged(self._model, version):
                return
            for index, (row, tokens) in enumerate(rows):
                if (paged := self._layout.pages_of(kv, index * copies, row.pad, len(tokens))) is not None:
                    pages.save(self._cache, row, tokens, paged)


def _copies(options: Any) -> int:
    """The rows that `generate` makes of each prompt."""
    return int(max(options.num_beams or 1, options.num_return_sequences or 1))


def _fitted(config: CacheConfig, spec: KVSpec, model: Any) -> CacheConfig:
    context = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
    if config.max_total_tokens is not None or not context:
        return config
    size = config.page_size
    checkpoint = spec.checkpoint_pages(spec.window, size)
    fitted = sizing.fit(config, spec.token_bytes * size, torch.device("cpu"), None, True, 1, 4 * checkpoint)
    wanted = max(size, _CONTEXTS_IN_MEMORY * context + _CHECKPOINTS_IN_MEMORY * checkpoint * size)
    return config.model_copy(update={"max_total_tokens": min(fitted.device_pages * size, wanted)})


def _name(model: Any) -> str:
    return str(model.config.name_or_path or type(model).__name__).encode(errors="replace").decode()[-1000:]
