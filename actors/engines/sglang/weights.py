"""Follows which weights this process of SGLang holds, through every route that changes them."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
from safetensors import SafetensorError, safe_open
from sglang.srt import runtime_context as engine

from kvtier.actors.engines.hooks import wrap
from kvtier.actors.engines.identity import file_version, require_unchanged
from kvtier.actors.engines.sglang.tree import TREE
from kvtier.actors.model.config import ModelError
from kvtier.actors.model.files import weight_files

_UPDATER = "sglang.srt.model_executor.model_runner_components.weight_updater.WeightUpdater"
# After `begin_weight_update`, a transport may write the weights by itself.
_UPDATES_FROM_MEMORY = (
    *("begin_weight_update", "end_weight_update", "load_weights_from_distributed"),
    *("update_weights_from_ipc", "update_weights_from_tensor"),
)


@dataclass(frozen=True, eq=False)
class UnknownWeights:
    """Weights that are not known to be those of any files. No two are equal."""

    why: str
    are_dummy: bool = False


@dataclass(frozen=True)
class WeightFiles:
    """The files that SGLang has loaded, each with its `file_version` at that time."""

    versions: dict[Path, tuple[int, ...]]
    tensors: set[str] = field(compare=False)


Source = WeightFiles | UnknownWeights


class WeightWatch:
    """Knows where the weights came from. Its `on_` methods are hooks, which run on the scheduler's thread."""

    def __init__(self, source: Source) -> None:
        self.source = self._first = source
        self.is_stale = False
        """Whether SGLang's own cache may hold KV of earlier weights, and compute more on top of it."""
        self.listeners: list[Callable[[], None]] = []
        """Each is called when `is_stale` changes."""
        self.named: tuple[str | None, Source] = None, source
        """The last `model_id`, and the weights that it was given for."""
        self.began_s = psutil.Process().create_time()

    def files(self) -> list[Path]:
        """Return the files of the weights, or raise ValueError if none hold them now."""
        if isinstance(self.source, UnknownWeights):
            raise ValueError(self.source.why)
        if any(file_version(file) != version for file, version in self.source.versions.items()):
            raise ValueError("the weights' files have changed since SGLang loaded them")
        return list(self.source.versions)

    def on_flush(self, call: Callable[[], None], /, **_: Any) -> None:
        call()
        self._set_stale(False)

    def on_update(self, call: Callable[[], Any], /, **_: Any) -> Any:
        self._change(UnknownWeights("they were updated from memory"))
        return call()

    def on_check(self, call: Callable[[], Any], /, action: str, **_: Any) -> Any:
        if action == "reset_tensors":
            self._change(UnknownWeights("they were reset to random numbers"))
        return call()

    def on_release(self, call: Callable[[], Any], /, tag: str, **_: Any) -> Any:
        if tag == "weights" and not engine.get_exec().features.enable_weights_cpu_backup:
            self._change(UnknownWeights("their memory was released"))
        return call()

    def on_disk_update(self, call: Callable[[], Any], /, model_path: str, **arguments: Any) -> Any:
        is_partial = "weight_name_filter" in arguments  # SGLang itself reloads experts so, on some ranks.
        source: Source = UnknownWeights("an update from disk failed midway")
        try:
            began_s, (done, message) = time.time(), call()
            if arguments["self"].get_model_runner().is_draft_worker:
                source = UnknownWeights("a draft model was updated")
            elif not is_partial and len(set(_from_each_rank(done))) > 1:
                source = UnknownWeights("an update from disk failed on some ranks")
            elif not is_partial and engine.get_parallel().pp_size > 1:
                source = UnknownWeights("no pipeline stage knows whether the others' updates succeeded")
            elif done:
                source = self._updated(_loaded(model_path, began_s), is_partial)
            elif message.startswith("Failed to get"):  # It found no loader or no files, and wrote nothing.
                source = self.source
            return done, message
        finally:
            self._change(source)

    def _updated(self, new: Source, is_partial: bool) -> Source:
        """Return what SGLang holds after an update. It leaves a tensor as it was if the new files lack it."""
        if isinstance(new, UnknownWeights) or new == self.source:
            return new
        has_all = isinstance(self._first, WeightFiles) and new.tensors and new.tensors == self._first.tensors
        if not is_partial and (has_all or new == self._first):
            return new
        return UnknownWeights("an update from disk may have replaced only some of them")

    def _change(self, source: Source) -> None:
        if source != self.source:
            self.source = source
            self._set_stale(True)

    def _set_stale(self, is_stale: bool) -> None:
        if is_stale != self.is_stale:
            self.is_stale = is_stale
            for listener in self.listeners:
                listener()


@functools.cache
def watch() -> WeightWatch:
    """Start to follow the weights of this process."""
    weights = WeightWatch(_at_first())
    wrap(f"{_UPDATER}.update_weights_from_disk", weights.on_disk_update)
    for method in _UPDATES_FROM_MEMORY:
        wrap(f"{_UPDATER}.{method}", weights.on_update)
    wrap("sglang.srt.model_executor.weight_checker.WeightChecker.handle", weights.on_check)
    wrap("sglang.srt.utils.torch_memory_saver_adapter._TorchMemorySaverAdapterReal.pause", weights.on_release)
    wrap(f"{TREE}.reset", weights.on_flush)
    return weights


def in_server() -> bool:
    return bool(engine.get_context().is_config_namespace_published("model"))


def _at_first() -> Source:
    if engine.get_model().load_format == "dummy":
        return UnknownWeights("--load-format dummy makes them up", are_dummy=True)
    if engine.get_memory().hicache_storage_backend is None:
        return UnknownWeights("kvtier was not attached at the launch, and cannot tell what has updated them")
    return _loaded(engine.get_model().model_path, psutil.Process().create_time())


def _from_each_rank(value: bool) -> list[bool]:
    from sglang.srt.distributed.communication_op import control_request_all_gather_object

    return list(control_request_all_gather_object(value))


def _loaded(model_path: str, since_s: float) -> Source:
    """Return the files that SGLang has read for this path, which it began no earlier than `since_s`."""
    from sglang.srt.model_loader.loader import loaded_checkpoint_files  # It is heavy, but a server has it.

    flags = engine.get_model()
    if not (loaded := loaded_checkpoint_files(model_path, flags.revision)):
        return UnknownWeights(f"SGLang does not say which files --load-format {flags.load_format} reads")
    folder, files, is_whole = Path(loaded[0]).absolute(), {Path(file).absolute() for file in loaded[1]}, False
    with suppress(ModelError):
        is_whole = files == set(weight_files(folder))
    if not is_whole:  # Of a model that is loaded in several parts, SGLang lists only the last.
        files.update(folder.rglob("*.safetensors"))
    try:
        tensors = {name for file in files if file.suffix == ".safetensors" for name in _tensors(file)}
        # The hub's cache never rewrites a file, and SGLang may just have downloaded it.
        in_hub = {file for file in files if "snapshots" in file.parts and "blobs" in file.resolve().parts}
        require_unchanged(files - in_hub, since_s)
        return WeightFiles({file: file_version(file) for file in sorted(files)}, tensors)
    except (OSError, SafetensorError, ValueError) as error:
        return UnknownWeights(str(error))


def _tensors(file: Path) -> list[str]:
    """Return the names of the file's tensors that shape KV."""
    with safe_open(file, "pt") as opened:
        return [name for name in opened.offset_keys() if "lm_head" not in name and "inv_freq" not in name]
