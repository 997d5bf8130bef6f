"""Triton kernels without a GPU: run in the interpreter, or compiled for a card as its launch would."""

from collections import defaultdict
from types import SimpleNamespace

from triton.backends.compiler import GPUTarget
from triton.runtime import driver, interpreter

ARCHITECTURES = [80, 90, 100]


def interpret(monkeypatch, module, *names):
    """Makes the named kernels of `module` run on CPU tensors."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_index_too(tensor, scope):
        """Triton 3.6 calls `int` on an array of one item, which numpy 2.4 refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_index_too)
    for name in names:
        monkeypatch.setattr(module, name, interpreter.InterpretedFunction(getattr(module, name).fn))


def compile_launches(monkeypatch, architecture, *kernels):
    """Makes each launch of `kernels` only compile. Returns the list that the results are added to."""
    card = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    monkeypatch.setattr(driver, "_active", card)
    compiled = []
    for kernel in kernels:

        def run(*arguments, warmup, launch=kernel.run, **options):
            compiled.append(launch(*arguments, warmup=True, **options))

        monkeypatch.setattr(kernel, "device_caches", defaultdict(kernel.create_binder))
        monkeypatch.setattr(kernel, "run", run)
    return compiled
