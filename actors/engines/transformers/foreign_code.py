"""Finds hooks, adapters and patches: code that runs inside a model, and that its identity does not describe.

Such a model is never cached, not even under an id of its own. The code may act on one position alone, or on
the last of each chunk, so a reused prefix could give other results than the whole prompt does.
"""

from __future__ import annotations

import functools
import gc
import inspect
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import requires
from types import FrameType
from typing import Any

import torch
from torch import nn
from transformers.utils import import_utils

_HOOK_OWNERS = ("transformers", "accelerate")  # Their hooks record outputs, and move or shard tensors.
_LIBRARY_FOLDERS = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))


class Uncacheable(ValueError):
    """A call must run without the cache, though a later one may be cached. The message says why."""


def inspect_modules(model: Any) -> None:
    """Raise Uncacheable for foreign code in any module, or for a mode that changes the results."""
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        raise Uncacheable("torch has a forward hook on all modules")
    if torch.is_autocast_enabled(model.device.type):
        raise Uncacheable("autocast is on")
    own_packages, is_quantized = _own_packages(model), getattr(model, "hf_quantizer", None)
    for name, module in model.named_modules(prefix="model"):
        # A resize of the embeddings leaves these two in training mode, which means nothing to them.
        if module.training and type(module) not in (nn.Linear, nn.Embedding):
            raise Uncacheable(f"{name} is in training mode")
        hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        if any(_package(hook) not in _HOOK_OWNERS for hook in hooks):
            raise Uncacheable(f"{name} has a forward hook")
        package = _package(type(module).forward)
        if package not in own_packages and (package == "peft" or not is_quantized):
            raise Uncacheable(f"{name} runs code from {package}")
        if "forward" in vars(module) and not _wraps_own_forward(module):
            raise Uncacheable(f"the forward method of {name} has been replaced")


def inspect_functions(model: Any) -> None:
    """Raise Uncacheable if a function of the model's source files has been replaced, by any library's too."""
    for file in {type(module).__module__ for module in model.modules()}:
        source = inspect.getsource(sys.modules[file]) if file.startswith("transformers.models.") else ""
        for name in re.findall(r"^def (\w+)", source, re.MULTILINE):
            if (package := _package(getattr(sys.modules[file], name))) not in ("transformers", "kernels"):
                raise Uncacheable(f"{file}.{name} has been replaced by code from {package}")


@contextmanager
def refusing_patches(model: Any) -> Iterator[None]:
    """Raise Uncacheable if the model meanwhile calls a function that is not its own or a known library's.

    That finds patches wherever they lie, also those that are older than the cache.
    """
    own_packages, found = {*_own_packages(model), *_HOOK_OWNERS}, []
    # A quantizer, or a model's own code from the hub, may call any installed library.
    strict_callers = () if getattr(model, "hf_quantizer", None) else ("torch", "transformers")

    def on_call(frame: FrameType, event: str, argument: object) -> None:
        module = frame.f_globals.get("__name__") or ""
        if module.partition(".")[0] not in own_packages and frame.f_code.co_name != "__del__":
            caller = str(frame.f_back and frame.f_back.f_globals.get("__name__")).partition(".")[0]
            if caller in own_packages and _is_foreign(module, caller in strict_callers):
                found.append(f"{module}.{frame.f_code.co_qualname}")

    tracer = sys.gettrace()  # A debugger or a coverage tool may have one.
    collects = gc.isenabled()
    try:
        gc.disable()  # Its callbacks would seem to be called by whichever function it interrupts.
        with torch.compiler.set_stance("force_eager"):
            sys.settrace(on_call)
            yield
    finally:
        sys.settrace(tracer)
        if collects:
            gc.enable()
        if found:  # This also explains a trial that has failed.
            raise Uncacheable(f"the model has been patched to call {found[0]}")


def _wraps_own_forward(module: nn.Module) -> bool:
    """Whether `forward` only wraps the module's own method, as under accelerate and torch.compile."""
    inner = inspect.unwrap(module.forward)
    owners = (getattr(each, "__self__", module) for each in (module.forward, inner))
    is_own = getattr(inner, "__func__", inner) is inspect.unwrap(type(module).forward)
    return is_own and all(owner is module for owner in owners)


@functools.cache
def _is_foreign(module: str, is_strict: bool) -> bool:
    """Whether a module is the program's own or, if `is_strict`, of a package unknown to transformers."""
    package, file = module.partition(".")[0], getattr(sys.modules.get(module), "__file__", None)
    if not file or package in ("__main__", "kvtier"):  # Generated code has no file.
        return package == "__main__"
    return not file.startswith(_LIBRARY_FOLDERS) or (is_strict and package not in _known_packages())


@functools.cache
def _known_packages() -> set[str]:
    """Return the standard library, what torch and transformers require, and what transformers looks for."""
    requirements = "\n".join([*(requires("torch") or ()), *(requires("transformers") or ())])
    required = re.findall(r"^\w+", requirements.replace("-", "_"), re.MULTILINE)
    optional = re.findall(r'_available\("(\w+)', inspect.getsource(import_utils))
    return {*sys.stdlib_module_names, *required, *optional}


def _own_packages(model: Any) -> set[str]:
    return {"torch", "transformers", _package(type(model))}


def _package(code: Any) -> str:
    while isinstance(code, functools.partial) and not hasattr(code, "__wrapped__"):
        code = code.func
    return str(getattr(code, "__module__", "")).partition(".")[0]
