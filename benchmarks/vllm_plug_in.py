"""What the plug-in costs vLLM on prompts that never repeat: in a step of its scheduler, and in throughput.

The step is that of vLLM's own scheduler, with the cache's worker in its process, as on one GPU, and a pause
for the model. It is a mean, so it includes the saves. Throughput is that of `vllm serve` on a CPU, with the
tests' tiny model and interpreted kernels. Each takes turns with vLLM alone.

The plug-in runs on a machine's controller, and with a cache of its own. Both have a file store.
"""

from __future__ import annotations

import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
sys.path.insert(0, str(Path(__file__).parent))

from peers import python_of
from report import Row, show

from support.cluster import eventually
from support.machine_controller import MachineController

_MODES = {True: "on a controller", False: "with its own cache"}
_STEP_CASES = [(is_attached, tokens) for is_attached in _MODES for tokens in (512, 8192)]
_DECODING, _MODEL_S = 64, 0.003
_STEPS, _ROUNDS = 256, 4  # in so many steps, each request is saved once


def _clocks() -> np.ndarray:
    return np.array([time.perf_counter(), time.thread_time()])


def _fresh(length: int) -> list[int]:
    return random.choices(range(3, 256), k=length)


@contextmanager
def _controller() -> Iterator[MachineController]:
    with tempfile.TemporaryDirectory() as folder:
        store = f'--hicache-storage-backend-extra-config={{"path": "{folder}", "capacity": "1GiB"}}'
        with MachineController(
            "--hicache-size=256MiB", "--hicache-storage-backend=file", store
        ) as controller:
            yield controller.start()


def measure_steps(prompt_tokens: int, is_attached: bool) -> list[list[list[float]]]:
    """Return each round's mean step, in seconds and its thread's CPU seconds.

    Each has those of the plug-in, of a connector that does nothing, and of vLLM alone.
    This runs in vLLM's environment.
    """
    from support.engines import vllm_stand_in as stand_in
    from support.models import tiny_model

    length = prompt_tokens + _STEPS * (_ROUNDS + 2)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        model = tiny_model(folder, architectures=["HashForCausalLM"], max_position_embeddings=1 << 17)
        extra = (
            {"controller": stack.enter_context(_controller()).endpoint}
            if is_attached
            else {"hicache_size": 0}
        )
        sizes = {
            "max_model_len": length + 1,
            "max_num_seqs": _DECODING,
            "max_num_batched_tokens": length,
            "num_gpu_blocks_override": _DECODING * (length // stand_in.BLOCK + 2),
            "async_scheduling": True,
            "extra": extra,
        }
        idle = {"kv_connector": "IdleConnector", "kv_connector_module_path": stand_in.__name__}
        configs = [
            stand_in.configure(model, model / "store", transfer=each, **sizes) for each in ({}, idle, None)
        ]
        worker = stack.enter_context(stand_in.Worker(*configs[0]))
        schedulers = [stand_in.make_scheduler(*each) for each in configs]
        stack.callback(schedulers[0].shutdown)
        worker.greet(schedulers[0])

        cache = eventually(lambda: schedulers[0].connector._requests._link.client)

        def step(scheduler) -> np.ndarray:
            began_s = _clocks()
            planned = scheduler.schedule()
            spent_s = _clocks() - began_s
            names = list(planned.num_scheduled_tokens)
            tokens = [[] if scheduler.requests[name].is_prefill_chunk else [5] for name in names]
            output = stand_in.ModelRunnerOutput(names, sampled_token_ids=tokens)
            if scheduler is schedulers[0]:
                output.kv_connector_output = worker.hooks.no_forward(planned).kv_connector_output
            time.sleep(_MODEL_S)
            began_s = _clocks()
            scheduler.update_from_output(planned, output)
            return spent_s + _clocks() - began_s

        for number in range(_DECODING):
            ids = _fresh(prompt_tokens)
            for scheduler in schedulers:
                scheduler.add_request(stand_in.make_request(str(number), ids, length - prompt_tokens))
                for _ in range(_STEPS // _DECODING):
                    step(scheduler)
        rounds = []
        for _ in range(_ROUNDS):
            turns = [[step(scheduler) for scheduler in schedulers] for _ in range(_STEPS)]
            rounds.append(np.mean(turns, 0).tolist())
        assert all(len(scheduler.running) == _DECODING for scheduler in schedulers)
        assert cache.stats()["transfers"]["backup"]["bytes"]
    return rounds


def _step_rows(python: Path) -> Iterator[Row]:
    output = subprocess.run([python, "-P", __file__, "--steps"], stdout=subprocess.PIPE, check=True).stdout
    for (is_attached, tokens), rounds in zip(_STEP_CASES, json.loads(output.splitlines()[-1]), strict=True):
        ours, idle, alone = 1e6 * np.array(rounds).transpose(1, 0, 2)
        added, added_cpu = np.median(ours - alone, 0)
        yield Row(
            f"µs added to a step of vLLM's scheduler {_MODES[is_attached]}, "
            f"{_DECODING} decoding after {tokens:,} tokens",
            float(added),
            f"to {np.median(alone[:, 0]):.0f} µs; {added_cpu:.0f} µs of CPU time, "
            f"of which any connector costs {np.median(idle - alone, 0)[1]:.0f}",
            at_most=50,
        )


def _throughput_rows(rounds: int = 15) -> Iterator[Row]:
    from served import ratio

    from support.engines.vllm import VLLM, AttachedVLLM
    from support.models import tiny_model

    def batch_s(engine: VLLM, prompts: list[list[int]]) -> float:
        began_s = time.perf_counter()
        engine.call("/v1/completions", {"prompt": prompts, "max_tokens": 8, "temperature": 0})
        return time.perf_counter() - began_s

    with tempfile.TemporaryDirectory() as folder:
        model = tiny_model(Path(folder, "model"))
        with (
            _controller() as controller,
            AttachedVLLM(model, folder, controller=controller) as attached,
            VLLM(model, folder, hicache_storage_prefetch_policy="auto") as own,
            VLLM(model, folder, "--kv-transfer-config", "None") as alone,
        ):
            assert "kvtier: " not in alone.log
            attached.wait_until_attached(times=1)
            times: dict[VLLM, list[float]] = {attached: [], alone: [], own: []}
            for number in range(rounds + 1):
                prompts = [_fresh(512) for _ in range(16)]
                for engine in list(times)[:: (-1) ** number]:
                    times[engine].append(batch_s(engine, prompts))
                    engine.assert_idle()
            assert own.metric("kvtier_transfer_bytes_total", queue="backup")
            assert controller.stats()["transfers"]["backup"]["bytes"]
    for is_attached, engine in (True, attached), (False, own):
        title = f"vLLM's throughput with the plug-in {_MODES[is_attached]} / alone"
        yield Row(title, *ratio(times[alone][1:], times[engine][1:]), 0.97)


def run() -> list[Row]:
    if (python := python_of("vllm")) is None:
        return [Row("the plug-in in vLLM", None, "vLLM could not be installed")]
    return [*_step_rows(python), *_throughput_rows()]


if __name__ == "__main__":
    if sys.argv[1:] == ["--steps"]:
        print(json.dumps([measure_steps(tokens, is_attached) for is_attached, tokens in _STEP_CASES]))
    else:
        show(run())
