"""Four stand-in GPUs, on which work runs as late as CUDA allows.

A stream only queues. Its work runs when an event, a synchronise or a read of a result forces it, so
whatever is not ordered before a read has not happened by then. The driver is stand_ins/cuda.c.
"""

import ctypes
import functools
import gc
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections import deque
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from kvtier.runtime.pools import cuda as driver

CARDS = 4
ILLEGAL_ADDRESS = 700
_INVALID_HANDLE = 400
_FIRST_HANDLE = 0x7F0012345678
_FACTORIES = ("empty", "zeros", "full", "arange", "tensor", "empty_permuted")
_READS = {"cpu", "item", "tolist", "equal", "allclose", "__bool__", "__int__", "__float__", "__repr__"}
_SHAPED_LIKE = {"new_empty", "new_empty_strided", "new_tensor", "empty_like"}

_plain = torch._C.DisableTorchFunctionSubclass
_cards = None


@functools.cache
def _library():
    if sys.platform != "linux" or not (triton := find_spec("triton")) or not shutil.which("cc"):
        pytest.skip("needs Linux, a C compiler, and the cuda.h that comes with triton")
    headers = os.environ.get("CUDA_INCLUDE") or Path(triton.origin).parent / "backends/nvidia/include"
    source = Path(__file__).parent / "stand_ins/cuda.c"
    with tempfile.TemporaryDirectory() as folder:
        built = f"{folder}/cuda.so"
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-Wl,-Bsymbolic", f"-I{headers}", "-o", built, source], check=True
        )
        return ctypes.PyDLL(built)


class Stream:
    def __init__(self, device=None, priority=0):
        self.device = _cards.indexed(device)
        self.cuda_stream = _FIRST_HANDLE + len(_cards.streams)
        self.queue, self.queued, self.capture = deque(), 0, None
        _cards.streams.append(self)

    def add(self, work):
        with _cards.lock:
            _cards.check(self.device)
            if self.capture is not None:
                return self.capture.append(work)
            self.queue.append(work)
            self.queued += 1

    def run(self, until=None):
        """A failed card drops its work."""
        with _cards.lock, _plain(), torch.inference_mode():
            until = self.queued if until is None else until
            while self.queued - len(self.queue) < until:
                work = self.queue.popleft()
                if not _cards.sticky[self.device.index]:
                    work()

    def synchronize(self):
        if self.capture is not None:
            raise torch.AcceleratorError("CUDA error: operation not permitted when stream is capturing")
        self.run()
        _cards.check(self.device)

    def wait_event(self, event):
        if event.stream:
            self.add(functools.partial(event.stream.run, event.position))

    def wait_stream(self, stream):
        self.add(functools.partial(stream.run, stream.queued))


class Event:
    """One that was never recorded counts as passed."""

    def __init__(self, blocking=False):
        self.stream, self.device, self.position, self.queries = None, None, 0, 0

    def record(self, stream=None):
        self.stream = stream or _cards.current_stream()
        _cards.check(self.stream.device)
        self.device, self.position, self.queries = self.stream.device, self.stream.queued, 0

    def wait(self, stream=None):
        (stream or _cards.current_stream()).wait_event(self)

    def query(self):
        """The work goes on once it has been asked about twice."""
        if not self.stream:
            return True
        _cards.use(None)
        _cards.check(self.device)
        passed, self.queries = self.stream.queued - len(self.stream.queue) >= self.position, self.queries + 1
        if self.queries > 1:
            self.stream.run(self.position)
        return passed

    def synchronize(self):
        _cards.log.append("wait")
        if self.stream:
            _cards.use(None)  # torch selects no card for this call, so it makes a context on the thread's
            self.stream.run(self.position)
            _cards.check(self.stream.device)


class Graph:
    def replay(self):
        for work in self.work:
            _cards.current_stream().add(work)


class Generator(torch.Generator):
    def __new__(cls, device=None):
        return torch._C.Generator()


class OnCard(torch.Tensor):
    """Host memory that says it is on a card. What computes with it is queued on the current stream."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        card, *others = {tensor.card for tensor in tensors if isinstance(tensor, OnCard)}
        if others:
            raise RuntimeError("Expected all tensors to be on the same device")
        if name == "__get__" and (field := function.__self__.__name__) in ("device", "is_cuda", "is_cpu"):
            return {"device": card, "is_cuda": True, "is_cpu": False}[field]
        stream, call = _cards.current_stream(card), functools.partial(function, *args, **kwargs)
        with _plain():
            if name in _READS:
                stream.synchronize()
                return args[0].clone() if name == "cpu" else call()
            if name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and name[-2] != "_"):
                stream.add(call)
                if not all(isinstance(tensor, OnCard) or not tensor.dim() for tensor in tensors):
                    stream.synchronize()  # a copy to or from the host blocks
                return args[0]
            result = call()
            outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
            if not outputs:
                return result
            if name not in _SHAPED_LIKE and not any(torch._C._is_alias_of(outputs[0], x) for x in tensors):
                stream.add(
                    lambda: [old.copy_(new) for old, new in zip(outputs, tree_leaves(call()), strict=True)]
                )
                for output in outputs:
                    output.zero_()
            return tree_map_only(torch.Tensor, functools.partial(_on, card), result)


def _on(card, tensor):
    with _plain():
        result = tensor.as_subclass(OnCard)
    result.card = card
    return result


class Cards:
    """Replaces `torch.cuda` and the driver. `log` has the size of each batch of copies, and each wait."""

    def __init__(self, monkeypatch):
        global _cards
        _cards, self.library = self, _library()
        self.library.reset()
        self.lock, self.thread = threading.RLock(), threading.local()
        self.streams, self.log, self.initialized = [], [], False
        self.active, self.sticky = (
            (ctypes.c_int * CARDS).in_dll(self.library, x) for x in ("active", "sticky")
        )
        self.defaults = [Stream(index) for index in range(CARDS)]
        self._patch_driver(monkeypatch)
        self._patch_cuda(monkeypatch)
        self._patch_tensors(monkeypatch)

    def variable(self, name, kind=ctypes.c_int):
        return kind.in_dll(self.library, name)

    def contexts(self):
        return [index for index in range(CARDS) if self.active[index]]

    def fail(self, device):
        """Every later call on this card fails, as after a real fault."""
        index = self.indexed(device).index
        self.sticky[index] = ILLEGAL_ADDRESS

    def fail_later(self, stream):
        """A fault after what `stream` has queued, which no call sees before the stream has run."""
        stream.add(lambda: self.fail(stream.device))

    def check(self, device):
        if self.sticky[device.index]:
            raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    def indexed(self, device):
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        return torch.device("cuda", vars(self.thread).get("card", 0) if index is None else index)

    def use(self, device):
        device, self.initialized = self.indexed(device), True
        if self.library.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), device.index):
            raise torch.AcceleratorError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
        return device

    def current_stream(self, device=None):
        index = self.indexed(device).index
        return vars(self.thread).get(f"stream{index}") or self.defaults[index]

    def synchronize(self, device=None):
        self._run_queued((device := self.use(device)).index)
        self.check(device)

    def launch_lazily(self, monkeypatch, module, *names):
        """Queues the launches of these interpreted kernels, on the thread's card as Triton does."""
        for kernel in (getattr(module, name) for name in names):

            def run(*args, grid, warmup, interpreted=kernel.run, **options):
                stream = self.current_stream()
                for tensor in (arg for arg in args if isinstance(arg, torch.Tensor)):
                    pinned = self.library.is_pinned(ctypes.c_uint64(tensor.data_ptr()))
                    if tensor.device != stream.device and not pinned:
                        raise ValueError(
                            f"a tensor on {tensor.device} cannot be accessed from {stream.device}"
                        )
                with _plain():
                    args = [arg.as_subclass(torch.Tensor) if isinstance(arg, OnCard) else arg for arg in args]
                stream.add(lambda: interpreted(*args, grid=grid, warmup=False, **options))

            monkeypatch.setattr(kernel, "run", run)

    def _run_queued(self, card):
        for stream in self.streams:
            if stream.device.index == card:
                stream.run()

    def _queue_copy(self, handle, card, target, source, size):
        stream = next((stream for stream in self.streams if stream.cuda_stream == handle), None)
        if not stream or stream.device.index != card:
            return _INVALID_HANDLE
        stream.add(lambda: ctypes.memmove(target, source, size))
        return 0

    def _patch_driver(self, monkeypatch):
        word, number = ctypes.c_uint64, ctypes.c_int
        self._hooks = {
            "queue_copy": ctypes.CFUNCTYPE(number, word, number, word, word, word)(self._queue_copy),
            "run_queued": ctypes.CFUNCTYPE(None, number)(self._run_queued),
        }
        for name, hook in self._hooks.items():
            self.variable(name, ctypes.c_void_p).value = ctypes.cast(hook, ctypes.c_void_p).value
        for name in ("_context", "_can_batch", "_version"):
            monkeypatch.setattr(driver, name, getattr(driver, name).__wrapped__)
        monkeypatch.setattr(driver, "_library", lambda: self.library)
        copy_async = driver.copy_async
        monkeypatch.setattr(
            driver, "copy_async", lambda *args: self.log.append(len(args[-1])) or copy_async(*args)
        )

    @contextmanager
    def _selected(self, **values):
        before = {name: vars(self.thread).get(name, 0) for name in values}
        vars(self.thread).update(values)
        try:
            yield
        finally:
            vars(self.thread).update(before)

    def _stream(self, stream):
        return self._selected(card=stream.device.index, **{f"stream{stream.device.index}": stream})

    @contextmanager
    def _capture(self, graph, stream, **options):
        self.synchronize()
        graph.work = stream.capture = []
        try:
            with self._stream(stream):
                yield
        finally:
            stream.capture = None

    def _patch_cuda(self, monkeypatch):
        def properties(device):
            index, self.initialized = self.indexed(device).index, True
            return SimpleNamespace(
                uuid=f"card-{index}", pci_domain_id=0xFFFF, pci_bus_id=index, pci_device_id=0
            )

        for name, value in {
            "is_available": lambda: True,
            "device_count": lambda: CARDS,
            "init": lambda: setattr(self, "initialized", True),
            "is_initialized": lambda: self.initialized,
            "current_device": lambda: self.indexed(None).index,
            "set_device": lambda device: setattr(self.thread, "card", self.use(device).index),
            "device": lambda device: self._selected(card=self.use(device).index),
            "get_device_properties": properties,
            "mem_get_info": lambda device=None: self.use(device) and (64 << 20, 64 << 20),
            "empty_cache": lambda: None,
            "synchronize": self.synchronize,
            "current_stream": self.current_stream,
            "stream": self._stream,
            "Stream": Stream,
            "Event": Event,
            "CUDAGraph": Graph,
            "graph": self._capture,
            "graph_pool_handle": lambda: None,
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(torch.accelerator, "synchronize", self.synchronize)

    def _patch_tensors(self, monkeypatch):
        def wants_card(device):
            return isinstance(device, str | torch.device) and torch.device(device).type == "cuda"

        def make(factory, *args, device=None, **options):
            if not wants_card(device):
                return factory(*args, device=device, **options)
            tensor = factory(*args, **options)
            if factory.__name__.startswith("empty"):
                tensor.untyped_storage().fill_(0xDD)
            return _on(self.use(device), tensor)

        def to(tensor, *args, non_blocking=False, to=torch.Tensor.to, **options):
            target = args[0] if args else None
            if (
                isinstance(tensor, OnCard)
                and isinstance(target, str | torch.device)
                and not wants_card(target)
            ):
                return tensor.cpu()
            if not wants_card(target):
                return to(tensor, *args, **options)
            if tensor.device == (card := self.use(target)):
                return tensor
            result, stream = torch.zeros_like(tensor), self.current_stream(card)
            stream.add(lambda: result.copy_(tensor))
            if not non_blocking:
                stream.synchronize()
            return _on(card, result)

        def as_tensor(source, as_tensor=torch.as_tensor, **options):
            if not isinstance(source, driver._Allocation):
                return as_tensor(source, **options)
            interface = source.__cuda_array_interface__ | {"version": 3}
            array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=source))
            card = self.library.card_at(ctypes.c_uint64(interface["data"][0]))
            return _on(torch.device("cuda", card), torch.from_numpy(array)).to(options["device"])

        for name in _FACTORIES:
            monkeypatch.setattr(torch, name, functools.partial(make, getattr(torch, name)))
        monkeypatch.setattr(torch, "as_tensor", as_tensor)
        monkeypatch.setattr(torch, "Generator", Generator)
        monkeypatch.setattr(torch.Tensor, "to", to)
        monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)


@contextmanager
def stand_in_cards():
    """On the way out, nothing may be left on a card that has not failed."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        cards = Cards(monkeypatch)
        yield cards
        for stream in cards.streams:
            stream.queue.clear()
        if cards.variable("held").value:
            gc.collect()
        assert not cards.library.contexts_pushed()
        assert not cards.variable("held").value or any(cards.sticky)


def run_on_cards(main, *arguments):
    """The target of a process that has stand-in cards too. SIGUSR1 fails them there, and only there."""
    cards = Cards(pytest.MonkeyPatch())
    signal.signal(signal.SIGUSR1, lambda *_: [cards.fail(index) for index in range(CARDS)])
    driver._RETURN_S = 600  # so that a borrower who never lets go fails the test
    sys.exit(main(*arguments))
