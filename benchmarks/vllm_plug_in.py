"""What the plug-in costs vLLM on prompts that never repeat: in a step of its scheduler, and in throughput.

The step is that of vLLM's own scheduler, with the cache's worker in its process, as on one GPU, and a pause
for the model. It is a mean, so it includes the saves. Throughput is that of `vllm serve` on a CPU, with the
tests' tiny model and interpreted kernels. Each takes turns with vLLM alone.
"""

from __future__ import annotations

import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import mean, median

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
sys.path.insert(0, str(Path(__file__).parent))

from peers import python_of
from report import Row, show

_DECODING, _MODEL_S = 64, 0.003
_STEPS, _ROUNDS = 256, 8  # in so many steps, each request is saved once


def _fresh(length: int) -> list[int]:
    return random.choices(range(3, 256), k=length)


def measure_steps(prompt_tokens: int) -> list[list[float]]:
    """The mean seconds of a step in each round, with the plug-in and without. Runs in vLLM's environment."""
    from support.engines import vllm_stand_in as stand_in
    from support.models import tiny_model

    length = prompt_tokens + _STEPS * (_ROUNDS + 2)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        model = tiny_model(folder, architectures=["HashForCausalLM"], max_position_embeddings=1 << 17)
        sizes = {
            "max_model_len": length + 1,
            "max_num_seqs": _DECODING,
            "max_num_batched_tokens": length,
            "num_gpu_blocks_override": _DECODING * (length // stand_in.BLOCK + 2),
            "async_scheduling": True,
            "extra": {"hicache_size": 0},
        }
        configs = [stand_in.configure(model, model / "store", transfer=each, **sizes) for each in ({}, None)]
        worker = stack.enter_context(stand_in.Worker(*configs[0]))
        schedulers = [stand_in.make_scheduler(*each) for each in configs]
        stack.callback(schedulers[0].shutdown)
        worker.greet(schedulers[0])

        def step(scheduler) -> float:
            began_s = time.perf_counter()
            planned = scheduler.schedule()
            spent_s = time.perf_counter() - began_s
            names = list(planned.num_scheduled_tokens)
            tokens = [[] if scheduler.requests[name].is_prefill_chunk else [5] for name in names]
            output = stand_in.ModelRunnerOutput(names, sampled_token_ids=tokens)
            if scheduler.connector:
                output.kv_connector_output = worker.hooks.no_forward(planned).kv_connector_output
            time.sleep(_MODEL_S)
            began_s = time.perf_counter()
            scheduler.update_from_output(planned, output)
            return spent_s + time.perf_counter() - began_s

        for number in range(_DECODING):
            ids = _fresh(prompt_tokens)
            for scheduler in schedulers:
                scheduler.add_request(stand_in.make_request(str(number), ids, length - prompt_tokens))
                for _ in range(_STEPS // _DECODING):
                    step(scheduler)
        rounds = []
        for _ in range(_ROUNDS):
            pairs = [[step(scheduler) for scheduler in schedulers] for _ in range(_STEPS)]
            rounds.append([mean(side) for side in zip(*pairs, strict=True)])
        assert all(len(scheduler.running) == _DECODING for scheduler in schedulers)
        assert schedulers[0].connector._requests._cache.stats()["transfers"]["backup"]["bytes"]
    return rounds


def _step_row(python: Path, prompt_tokens: int) -> Row:
    command = [python, "-P", __file__, "--steps", str(prompt_tokens)]
    rounds = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
    ours, alone = (1e6 * median(side) for side in zip(*rounds, strict=True))
    return Row(
        f"µs added to a step of vLLM's scheduler, {_DECODING} decoding after {prompt_tokens:,} tokens",
        1e6 * median(a - b for a, b in rounds),
        f"{ours:.0f} µs against {alone:.0f}",
        at_most=50,
    )


def _throughput_row(rounds: int = 15) -> Row:
    from served import ratio

    from support.engines.vllm import VLLM
    from support.models import tiny_model

    def batch_s(engine: VLLM, prompts: list[list[int]]) -> float:
        began_s = time.perf_counter()
        engine.call("/v1/completions", {"prompt": prompts, "max_tokens": 8, "temperature": 0})
        return time.perf_counter() - began_s

    with tempfile.TemporaryDirectory() as folder:
        model = tiny_model(Path(folder, "model"))
        with (
            VLLM(model, folder, hicache_storage_prefetch_policy="auto") as ours,
            VLLM(model, folder, "--kv-transfer-config", "None") as alone,
        ):
            assert "kvtier: " not in alone.log
            times: dict[VLLM, list[float]] = {ours: [], alone: []}
            for number in range(rounds + 1):
                prompts = [_fresh(512) for _ in range(16)]
                for engine in (ours, alone)[:: (-1) ** number]:
                    times[engine].append(batch_s(engine, prompts))
                    ours.assert_idle()
            assert ours.metric("kvtier_transfer_bytes_total", queue="backup")
    return Row("vLLM's throughput with the plug-in / alone", *ratio(times[alone][1:], times[ours][1:]), 0.97)


def run() -> list[Row]:
    if (python := python_of("vllm")) is None:
        return [Row("the plug-in in vLLM", None, "vLLM could not be installed")]
    return [_step_row(python, 512), _step_row(python, 8192), _throughput_row()]


if __name__ == "__main__":
    if sys.argv[1:2] == ["--steps"]:
        print(json.dumps(measure_steps(int(sys.argv[2]))))
    else:
        show(run())
