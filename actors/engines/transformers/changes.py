"""Follows a model that its owner may change in memory at any time, and says what its KV is stored under.

No one check sees every change, so there are four:

| check | sees | and the model is then |
|---|---|---|
| a checksum of every tensor | any write, also to weights that few tokens use | cached under a new id |
| the config and each module's settings | a new epsilon, scale or activation | cached under a new id |
| a search for foreign code | hooks, adapters and patched functions | not cached |
| a probe of a few tokens | whatever else makes it compute other KV | not cached |

Foreign code is never cached, not even under an id of its own. It may act on one position alone, or on the
last of each chunk, so a reused prefix could give other results than the whole prompt does.
"""

from __future__ import annotations

import copy
import functools
import inspect
import json
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import torch
import transformers
import xxhash
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache

from kvtier.actors.engines.checksum import checksum
from kvtier.actors.engines.transformers import model as transformers_model
from kvtier.actors.model.transformers import trial

_PROBE = [5, 6, 7]
_HOOK_OWNERS = ("transformers", "accelerate")  # their hooks record outputs, and move or shard tensors
_LIBRARY_FOLDERS = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
_MODULE_FIELDS = frozenset(vars(nn.Module()))
_SIMPLE_TYPES = (bool, int, float, str, type(None), torch.dtype)
_LABELS = ("name_or_path", "gradient_checkpointing")  # settings of a module that leave its KV as it is

Settings = dict[str, dict[str, object]]
"""For each module's name, its class and its simple attributes."""


class Uncacheable(Exception):
    """Why a call must run without the cache."""


class _State(NamedTuple):
    """All that can be read of a model without running it."""

    config: str
    settings: Settings
    weights: bytes


class Version(NamedTuple):
    """A model as it was at one time."""

    model_id: str
    findings: trial.Findings
    state: _State
    probe: list[Tensor]
    """Its KV of the probe's tokens."""


def current_version(model: Any, last: Version | None) -> Version:
    """The model as it is now, which is `last` itself unless it has changed.

    Raises Uncacheable if no id can describe it, and ValueError if it cannot resume from a cache.
    """
    state = _read_state(model)
    if last and state == last.state:
        version, probe = last, _run_probe(model, last.findings)
    else:
        with _refusing_user_code(model):
            findings = transformers_model.examine(model)
        probe = _run_probe(model, findings)
        # Running may itself change a setting, as BigBird's kind of attention. That is no edit by its owner.
        settled = state._replace(settings=_settings(model))
        version = Version(_model_id(model, state), findings, settled, probe)
    if last and version.model_id == last.model_id and not _agree(probe, last.probe, model.dtype):
        raise Uncacheable("the model computes other KV than before, from the same weights and config")
    return version


def is_unchanged(model: Any, version: Version) -> bool:
    try:
        return _read_state(model) == version.state
    except Uncacheable:
        return False


def _read_state(model: Any) -> _State:
    _inspect_modules(model)
    tensors = transformers_model.tensors(model)
    if not transformers_model.are_readable(tensors):
        raise Uncacheable("some of the model's weights are offloaded or packed")
    return _State(transformers_model.description(model), _settings(model), checksum(tensors))


def _model_id(model: Any, state: _State) -> str:
    """The fingerprint of the weights and the config, and then any settings that the config does not give."""
    try:
        with torch.device("meta"):
            built = _settings(type(model)(copy.deepcopy(model.config)))
    except Exception:  # a class that needs further arguments may raise anything
        built = {}
    edits = {}
    for name, settings in state.settings.items():
        expected = built.get(name, {})
        if expected.get("class") == settings["class"]:
            settings = {key: settings.get(key) for key in expected if settings.get(key) != expected[key]}
        elif built and _is_quantized(model):  # its loader replaces modules, as its config says
            continue
        if settings:
            edits[name] = settings
    fingerprint = transformers_model.fingerprint(model)
    if not edits:
        return fingerprint
    return (
        f"{fingerprint}+{xxhash.xxh3_128_hexdigest(json.dumps(edits, sort_keys=True, default=str).encode())}"
    )


def _settings(model: Any) -> Settings:
    found: Settings = {}
    for name, module in model.named_modules(remove_duplicate=False):
        settings: dict[str, object] = {"class": _full_name(type(module))}
        found[name] = settings
        for key in vars(module).keys() - _MODULE_FIELDS:
            value = vars(module)[key]
            if key in _LABELS:
                continue
            if isinstance(value, _SIMPLE_TYPES):
                settings[key] = value
            elif isinstance(value, list | tuple) and all(isinstance(each, _SIMPLE_TYPES) for each in value):
                settings[key] = list(value)
            elif inspect.isfunction(value) or inspect.isbuiltin(value):
                settings[key] = _full_name(value)
    return found


def _run_probe(model: Any, findings: trial.Findings) -> list[Tensor]:
    kv = DynamicCache(config=model.config)
    with _refusing_user_code(model):
        trial.advance(model, kv, [_PROBE], len(_PROBE))
    prefix = findings.layout.prefix_of(kv, len(_PROBE))
    return [*prefix.paged, *prefix.states]


def _agree(first: list[Tensor], second: list[Tensor], dtype: torch.dtype) -> bool:
    """Whether two probes differ only by rounding, as they may with other threads, kernels or devices."""
    tolerance = max(1e-3, 4 * torch.finfo(dtype).eps)
    return all(
        (one.float() - two.to(one.device).float()).norm() <= tolerance * one.float().norm()
        for one, two in zip(first, second, strict=True)
    )


def _inspect_modules(model: Any) -> None:
    """Looks for modes and code that no id describes, also in modules that the probe does not reach."""
    everywhere = nn.modules.module
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        raise Uncacheable("torch has a forward hook on all modules")
    if torch.is_autocast_enabled(model.device.type):
        raise Uncacheable("autocast is on")
    own_packages, is_quantized = _own_packages(model), _is_quantized(model)
    for name, module in model.named_modules(prefix="model"):
        if module.training and type(module) not in (nn.Linear, nn.Embedding):  # as a resize leaves those
            raise Uncacheable(f"{name} is in training mode")
        hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        if any(_package(hook) not in _HOOK_OWNERS for hook in hooks):
            raise Uncacheable(f"{name} has a forward hook")
        package = _package(type(module).forward)
        if package not in own_packages and (package == "peft" or not is_quantized):
            raise Uncacheable(f"{name} runs code from {package}")
        if "forward" in vars(module) and not _wraps_own_forward(module):
            raise Uncacheable(f"the forward method of {name} has been replaced")


def _wraps_own_forward(module: nn.Module) -> bool:
    """accelerate and torch.compile put a wrapper of a module's method in its place."""
    inner = inspect.unwrap(module.forward)
    owners = (getattr(each, "__self__", module) for each in (module.forward, inner))
    is_own = getattr(inner, "__func__", inner) is inspect.unwrap(type(module).forward)
    return is_own and all(owner is module for owner in owners)


@contextmanager
def _refusing_user_code(model: Any) -> Iterator[None]:
    """Raises Uncacheable if the model meanwhile calls a function that is not from an installed library.

    That finds a patch wherever it lies, also one that is older than the cache.
    """
    own_packages, found = {*_own_packages(model), *_HOOK_OWNERS}, []

    def on_call(frame: FrameType, event: str, argument: object) -> None:
        module = frame.f_globals.get("__name__") or ""
        if module.partition(".")[0] not in own_packages and _is_users(module) and frame.f_back:
            caller = frame.f_back.f_globals.get("__name__") or ""
            if caller.partition(".")[0] in own_packages and frame.f_code.co_name != "__del__":
                found.append(f"{module}.{frame.f_code.co_qualname}")

    tracer = sys.gettrace()  # a debugger's, or that of a coverage tool
    try:
        with torch.compiler.set_stance("force_eager"):
            sys.settrace(on_call)
            yield
    finally:
        sys.settrace(tracer)
        if found:  # this also explains a trial that has failed
            raise Uncacheable(f"the model has been patched to call {found[0]}")


@functools.cache
def _is_users(module: str) -> bool:
    """Whether a Python module is the program's own. Generated code belongs to none that is imported."""
    if module == "__main__":
        return True
    file = getattr(sys.modules.get(module), "__file__", None)
    return bool(file) and not str(file).startswith(_LIBRARY_FOLDERS) and not module.startswith("kvtier.")


def _own_packages(model: Any) -> set[str]:
    return {"torch", transformers.__name__, _package(type(model))}


def _is_quantized(model: Any) -> bool:
    return getattr(model, "hf_quantizer", None) is not None


def _package(code: Any) -> str:
    while isinstance(code, functools.partial) and not hasattr(code, "__wrapped__"):
        code = code.func
    return str(getattr(code, "__module__", "")).partition(".")[0]


def _full_name(code: Any) -> str:
    return f"{code.__module__}.{code.__qualname__}"
