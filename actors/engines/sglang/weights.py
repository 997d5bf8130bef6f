"""Which weights this process of SGLang holds, through every route that changes them."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
from safetensors import SafetensorError, safe_open
from sglang.srt import runtime_context as engine

from kvtier.actors.engines.identity import file_version, replaced_s
from kvtier.actors.engines.sglang.hooks import wrap
from kvtier.actors.model.config import ModelError
from kvtier.actors.model.files import weight_files

_UPDATER = "model_executor.model_runner_components.weight_updater.WeightUpdater"
_UPDATES_FROM_MEMORY = (
    "begin_weight_update",  # from here on, a transport may write the weights by itself
    "end_weight_update",
    "load_weights_from_distributed",
    "update_weights_from_ipc",
    "update_weights_from_tensor",
)


@dataclass(frozen=True, eq=False)
class Unknown:
    """Weights that no file vouches for. No two are equal."""

    why: str
    dummy: bool = False


@dataclass(frozen=True)
class Checkpoint:
    """Files, as they were when SGLang read them."""

    files: tuple[Path, ...]
    versions: tuple[tuple[int, ...], ...]
    tensors: frozenset[str] = field(compare=False)

    @classmethod
    def read_since(cls, since_s: float, files: Iterable[Path]) -> Checkpoint | Unknown:
        """SGLang began to read them no earlier than `since_s`."""
        files = tuple(sorted(files))
        try:
            tensors = frozenset(name for file in files for name in _tensors(file))
            if changed := next((file for file in files if _has_changed(file, since_s)), None):
                return Unknown(f"{changed} has changed since SGLang began to load")
            return cls(files, tuple(map(file_version, files)), tensors)
        except (OSError, SafetensorError) as error:
            return Unknown(f"its files cannot be read: {error}")

    def is_unchanged(self) -> bool:
        try:
            return tuple(map(file_version, self.files)) == self.versions
        except OSError:
            return False


class Weights:
    """Used on the scheduler's thread alone."""

    def __init__(self, source: Checkpoint | Unknown) -> None:
        self.source = source
        self.stale = False
        """SGLang's own cache may hold KV of earlier weights, and compute more on top of it."""
        self.listeners: list[Callable[[], None]] = []
        self.named: tuple[str, Checkpoint | Unknown] | None = None
        """The last `model_id`, and what it was given for."""
        self.began_s = psutil.Process().create_time()
        self._first = source

    def change(self, source: Checkpoint | Unknown) -> None:
        if source != self.source:
            self.source = source
            self._set_stale(True)

    def _set_stale(self, stale: bool) -> None:
        if stale != self.stale:
            self.stale = stale
            for listener in self.listeners:
                listener()

    def on_flush(self, call: Callable[[], None], /, **_: Any) -> None:
        call()
        self._set_stale(False)

    def on_update(self, call: Callable[[], Any], /, **_: Any) -> Any:
        self.change(Unknown("they were updated from memory"))
        return call()

    def on_check(self, call: Callable[[], Any], /, action: str, **_: Any) -> Any:
        if action == "reset_tensors":
            self.change(Unknown("they were reset to random numbers"))
        return call()

    def on_release(self, call: Callable[[], Any], /, tag: str, **_: Any) -> Any:
        if tag == "weights" and not engine.get_exec().features.enable_weights_cpu_backup:
            self.change(Unknown("their memory was released"))
        return call()

    def on_disk_update(
        self, call: Callable[[], tuple[bool, str]], /, model_path: str, **arguments: Any
    ) -> tuple[bool, str]:
        if arguments["self"].get_model_runner().is_draft_worker:
            self.change(Unknown("a draft model was updated"))
            return call()
        reload = "weight_name_filter" in arguments  # of experts, by SGLang itself and on some ranks only
        source: Checkpoint | Unknown = Unknown("an update from disk failed midway")
        try:
            began_s, (done, message) = time.time(), call()
            if not reload and len(set(_from_each_rank(done))) > 1:
                source = Unknown("an update from disk failed on some ranks")
            elif not reload and engine.get_parallel().pp_size > 1:
                source = Unknown(
                    "no pipeline stage knows whether an update from disk succeeded in the others"
                )
            elif done:
                source = self._updated(model_path, began_s, reload)
            elif message.startswith("Failed to get"):  # a loader or the files: nothing was written yet
                source = self.source
            return done, message
        finally:
            self.change(source)

    def _updated(self, model_path: str, began_s: float, reload: bool) -> Checkpoint | Unknown:
        """SGLang leaves a tensor as it was if the new files lack it."""
        source, first = _loaded(model_path, began_s), self._first
        if isinstance(source, Unknown) or source == self.source:
            return source
        names = first.tensors if isinstance(first, Checkpoint) else None
        if not reload and (source == first or (names and names == source.tensors)):
            return source
        return Unknown(f"{model_path} may have replaced only some of them")


def in_server() -> bool:
    return bool(engine.get_context().is_config_namespace_published("model"))


@functools.cache
def watch() -> Weights:
    """Starts to follow the weights of this process, which must be a scheduler."""
    weights = Weights(_at_first())
    wrap(f"{_UPDATER}.update_weights_from_disk", weights.on_disk_update)
    for method in _UPDATES_FROM_MEMORY:
        wrap(f"{_UPDATER}.{method}", weights.on_update)
    wrap("model_executor.weight_checker.WeightChecker.handle", weights.on_check)
    wrap("utils.torch_memory_saver_adapter._TorchMemorySaverAdapterReal.pause", weights.on_release)
    wrap("mem_cache.unified_radix_cache.UnifiedRadixCache.reset", weights.on_flush)
    return weights


def _at_first() -> Checkpoint | Unknown:
    model = engine.get_model()
    if model.load_format == "dummy":
        return Unknown("--load-format dummy makes them up", dummy=True)
    if engine.get_memory().hicache_storage_backend is None:
        return Unknown("kvtier was not attached at the launch, and cannot tell what has updated them since")
    return _loaded(model.model_path, psutil.Process().create_time())


def _from_each_rank(value: bool) -> list[bool]:
    from sglang.srt.distributed.communication_op import control_request_all_gather_object

    return list(control_request_all_gather_object(value))


def _loaded(model_path: str, since_s: float) -> Checkpoint | Unknown:
    from sglang.srt.model_loader.loader import loaded_checkpoint_files  # heavy, but a server has it already

    if not (loaded := loaded_checkpoint_files(model_path, engine.get_model().revision)):
        return Unknown(
            f"SGLang does not say which files --load-format {engine.get_model().load_format} reads"
        )
    folder, files = Path(loaded[0]).absolute(), {Path(file).absolute() for file in loaded[1]}
    try:
        whole = files == set(weight_files(folder))
    except ModelError:
        whole = False
    # Of a model that is loaded in several parts, SGLang lists only the last.
    return Checkpoint.read_since(since_s, files if whole else files | set(folder.rglob("*.safetensors")))


def _tensors(file: Path) -> list[str]:
    """The names of those that shape KV."""
    if file.suffix != ".safetensors":
        return []
    with safe_open(file, "pt") as opened:
        return [name for name in opened.keys() if "lm_head" not in name and "inv_freq" not in name]  # noqa: SIM118


def _has_changed(file: Path, since_s: float) -> bool:
    if "snapshots" in file.parts and "blobs" in file.resolve().parts:
        return False  # the hub's cache never rewrites a file, and SGLang may just have downloaded it
    return replaced_s(file) > since_s
