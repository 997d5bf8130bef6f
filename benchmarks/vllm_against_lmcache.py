"""The time that a host hit adds to vLLM's first token: with `kvtier controller`, and with LMCache's server.

For each, that is the time to the first token after vLLM's own cache was emptied, less that of the same
request again, which vLLM's own cache serves. The hit is 2,048 tokens of a model with 8 layers of Llama 3 8B's
KV, or 67 MB, and few weights. LMCache has its faster mode, `lmcache_driven`. It is tuned for GPUs, and these
are its CPU paths.
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
sys.path.insert(0, str(Path(__file__).parent))

from cache_servers import lmcache_server, print_rows, rows_in_own_network
from peers import python_of
from report import Row, show
from served import ratio

_TITLE = "time that a host hit adds to vLLM's first token: kvtier / LMCache"
_TOKENS, _ROUNDS = 2048, 40
_FLAGS = ("--dtype", "bfloat16", "--max-model-len", _TOKENS + 32, "--kv-cache-memory-bytes", 160 << 20)


def _lmcache_connector(port: int) -> str:
    settings = {"host": "tcp://127.0.0.1", "port": port, "mp_transfer_mode": "lmcache_driven"}
    return json.dumps(
        {
            "kv_connector": "LMCacheMPConnector",
            "kv_connector_module_path": "lmcache_in_vllm",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {f"lmcache.mp.{name}": value for name, value in settings.items()},
        }
    )


def _measure(lmcache_python: Path) -> list[Row]:
    from support.cluster import TESTS, assert_same_output, prompt
    from support.engines.driver import SITE
    from support.engines.vllm import VLLM, AttachedVLLM
    from support.machine_controller import MachineController
    from support.models import tiny_model

    ids, (packages,) = prompt(_TOKENS + 1), lmcache_python.parents[1].glob("lib/python*/site-packages")

    def hit_s(engine: VLLM) -> float:
        began_s = time.perf_counter()
        reply = engine.generate(ids, 1)
        took_s = time.perf_counter() - began_s
        assert reply["meta_info"]["cached_tokens"] == _TOKENS
        assert_same_output(reply, computed[engine])
        return took_s

    with tempfile.TemporaryDirectory() as folder:
        model = tiny_model(Path(folder, "model"), num_hidden_layers=8, num_key_value_heads=8, head_dim=128)
        Path(folder, "lmcache_in_vllm.py").symlink_to(
            Path(__file__).resolve().with_name("lmcache_in_vllm.py")
        )
        env = {"PYTHONPATH": os.pathsep.join(map(str, (SITE, TESTS, folder, packages)))}
        with (
            MachineController("--hicache-size=1GiB") as controller,
            lmcache_server(lmcache_python, 1) as port,
            AttachedVLLM(model, folder, *_FLAGS, controller=controller.start()) as ours,
            VLLM(model, folder, *_FLAGS, "--kv-transfer-config", _lmcache_connector(port), env=env) as theirs,
        ):
            ours.wait_until_attached(times=1)
            computed = {engine: engine.generate(ids, 1) for engine in (theirs, ours)}
            added: dict[VLLM, list[float]] = {ours: [], theirs: []}
            for number in range(_ROUNDS + 1):
                for engine in (ours, theirs)[:: (-1) ** number]:
                    engine.forget()
                    added[engine].append(hit_s(engine) - hit_s(engine))
    # A difference may be near 0, so this is the ratio of the medians.
    return [Row(_TITLE, *ratio([median(added[ours][1:])], [median(added[theirs][1:])]), at_most=0.5)]


def run() -> list[Row]:
    if not (python_of("vllm") and (python := python_of("stores"))):
        return [Row(_TITLE, None, "vLLM or LMCache could not be installed")]
    return rows_in_own_network(_TITLE, [sys.executable, "-P", __file__, str(python)])


if __name__ == "__main__":
    print_rows(_measure(Path(sys.argv[1]))) if sys.argv[1:] else show(run())
