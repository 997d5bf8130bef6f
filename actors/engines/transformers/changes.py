"""Follows a model that its owner may change in memory at any time, and says what its KV is stored under.

No one check sees every change, so each call has four:

| check | sees | and the model is then |
|---|---|---|
| a checksum of every tensor | any write, also to weights that few tokens use | cached under a new id |
| the config and each module's settings | a new epsilon, scale or activation | cached under a new id |
| a search for foreign code | hooks, adapters and patched functions | not cached |
| a probe of a few tokens | whatever else makes it compute other KV | not cached |

The first three see all that belongs to a single layer. What is left for the probe is code that layers share,
so it ends once each kind of layer has run. A call's checks thus read the weights about once.
"""

from __future__ import annotations

import copy
import inspect
import json
import math
import re
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache
from xxhash import xxh3_128_hexdigest

from kvtier.actors.engines.checksum import checksum, is_readable
from kvtier.actors.engines.transformers import foreign_code
from kvtier.actors.engines.transformers.model import check, description, examine, fingerprint, tensors
from kvtier.actors.model.transformers import trial

_PROBE = [5, 6, 7]
_SIMPLE_TYPES = (bool, int, float, str, type(None), torch.dtype)
_IGNORED_ATTRIBUTES = {*vars(nn.Module()), "name_or_path", "gradient_checkpointing"}

ModuleSettings = dict[str, dict[str, object]]
"""For each module's name, its class and its simple attributes."""


class _ProbeEnded(Exception):
    """Ends a forward pass early."""


class ModelVersion(NamedTuple):
    """A model as it was at one time."""

    model_id: str
    findings: trial.Findings
    snapshot: tuple[str, int, ModuleSettings]
    """Its description, the checksum of its tensors, and its settings."""
    objects: list[object]
    """Its modules' other attributes, which no id can describe. If one changes, the probe runs all layers."""
    probe: dict[Any, Tensor]
    """Its KV of the probe's tokens."""


def current_version(model: Any, last: ModelVersion | None) -> ModelVersion:
    """Return the model as it is now, which is `last` itself unless it has changed.

    Raise Uncacheable if no id can describe it, and ValueError if it cannot resume from a cache.
    """
    settings, objects = _attributes(model)
    contents = _read_contents(model)
    if last and (*contents, settings) == last.snapshot:
        last_layer = _last_new_layer(settings) + 1 if objects == last.objects else math.inf
        version, probe = last, _run_probe(model, last.findings, last_layer)
    else:
        foreign_code.inspect_functions(model)
        with foreign_code.refusing_patches(model):
            findings = examine(model)
        probe, model_id = _run_probe(model, findings), fingerprint(model) + _edits(model, settings)
        # Running may itself change a setting, as BigBird's kind of attention. That is no edit by its owner.
        settings, objects = _attributes(model)
        version = ModelVersion(model_id, findings, (*contents, settings), objects, probe)
    if last and version.model_id == last.model_id and not _agree(probe, last.probe, model.dtype):
        raise foreign_code.Uncacheable("the model computes other KV than before, from the same weights")
    version.objects[:] = objects
    return version


def is_unchanged(model: Any, version: ModelVersion) -> bool:
    with suppress(ValueError):
        return (*_read_contents(model), _attributes(model)[0]) == version.snapshot
    return False


def _read_contents(model: Any) -> tuple[str, int]:
    check(model)
    named = tensors(model)
    foreign_code.inspect_modules(model)
    return description(model), checksum(named.values())


def _attributes(model: Any) -> tuple[ModuleSettings, list[object]]:
    """Return the modules' settings, and a list that changes when any of their other attributes does."""
    found: ModuleSettings = {}
    objects, loose_tensors = [], []
    for name, module in model.named_modules(remove_duplicate=False):
        settings = found.setdefault(name, {"class": _full_name(type(module))})
        for key in sorted(vars(module).keys() - _IGNORED_ATTRIBUTES):
            if isinstance(value := vars(module)[key], _SIMPLE_TYPES):
                settings[key] = value
            elif isinstance(value, list | tuple) and all(isinstance(each, _SIMPLE_TYPES) for each in value):
                settings[key] = list(value)
            elif inspect.isfunction(value) or inspect.isbuiltin(value):
                settings[key] = _full_name(value)
            elif isinstance(value, Tensor) and is_readable(value):
                loose_tensors.append(value)
            else:  # Holding the value keeps its id from being used again.
                objects.append((id(value), value))
    return found, [*objects, loose_tensors and checksum(loose_tensors)]


def _edits(model: Any, found: ModuleSettings) -> str:
    """Return a suffix of the id for the settings that differ from those that the config gives, if any do."""
    built: ModuleSettings = {}
    with suppress(Exception), torch.device("meta"):  # A class that needs more arguments may raise anything.
        built = _attributes(type(model)(copy.deepcopy(model.config)))[0]
    edits = {}
    for name, module in model.named_modules(remove_duplicate=False):
        expected, settings = built.get(name, {}), found[name]
        if expected.get("class") == settings["class"]:
            # A submodule that has been replaced by a function counts as a setting, with another value.
            expected = expected | {key: "module" for key in vars(module) if f"{name}.{key}" in built}
            changed = [key for key in expected if settings.get(key) != expected[key]]
            settings = {key: settings.get(key) for key in changed}
            for key in vars(module).keys() & changed - found[name].keys():
                if not isinstance(expected[key], list):  # A model may fill a list as it runs.
                    settings[key] = _described(vars(module)[key], f"{name}.{key}")
        elif built and getattr(model, "hf_quantizer", None):  # It replaces modules, as the config says.
            continue
        if settings:
            edits[name] = settings
    return f"+{xxh3_128_hexdigest(json.dumps(edits, sort_keys=True, default=str).encode())}" if edits else ""


def _described(value: Any, name: str) -> object:
    """Describe what has been put in the place of the setting `name`, or raise Uncacheable."""
    if isinstance(value, _SIMPLE_TYPES):
        return value
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return [str(value.dtype), value.tolist()]
    if inspect.isfunction(value) or inspect.isbuiltin(value):
        return _full_name(value)
    if isinstance(value, partial):
        parts = dict(enumerate([value.func, *value.args])) | value.keywords
        return {str(key): _described(part, name) for key, part in parts.items()}
    raise foreign_code.Uncacheable(f"model.{name} has been replaced by a {type(value).__name__}")


def _last_new_layer(found: ModuleSettings) -> float:
    """Return the last layer that has a module of a class, or with a switch, that no earlier layer has."""
    first_layers: dict[object, int] = {}
    for name, settings in found.items():
        if number := re.search(r"\.(\d+)", name):
            kind = tuple(value for value in settings.values() if isinstance(value, str | bool))
            first_layers.setdefault((re.sub(r"\.\d+", "", name), kind), int(number[1]))
    return max(first_layers.values(), default=math.inf)


def _run_probe(model: Any, findings: trial.Findings, last_layer: float = math.inf) -> dict[Any, Tensor]:
    """Compute the probe's tokens, and return their KV and states in the layers up to `last_layer`."""
    kv: Any = DynamicCache(config=model.config)

    def update(key_states: Tensor, value_states: Tensor, layer_idx: int, *more: Any, **named: Any) -> Any:
        if layer_idx > last_layer:
            raise _ProbeEnded
        return DynamicCache.update(kv, key_states, value_states, layer_idx, *more, **named)

    kv.update, layout = update, findings.layout
    with foreign_code.refusing_patches(model), suppress(_ProbeEnded):
        trial.advance(model, kv, [_PROBE], len(_PROBE))
    return {slot: slot.of(kv).float() for slot in (*layout.paged, *layout.states) if slot.layer <= last_layer}


def _agree(probe: dict[Any, Tensor], earlier: dict[Any, Tensor], dtype: torch.dtype) -> bool:
    """Whether two probes differ only by rounding, as they may with other threads, kernels or devices."""
    tolerance = max(1e-3, 4 * torch.finfo(dtype).eps)
    return all((new - earlier[slot].to(new)).norm() <= tolerance * new.norm() for slot, new in probe.items())


def _full_name(code: Any) -> str:
    return f"{code.__module__}.{code.__qualname__}"
