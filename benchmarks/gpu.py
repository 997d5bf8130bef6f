"""The benchmarks that need a card. The models have real shapes and random weights: no download."""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent))

import transfers
from report import Row, show

from kvtier.runtime.copy.copier import Copier
from kvtier.runtime.pools.pool import Pool

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "torch_dtype": "bfloat16",
}
REHEARSAL = {"vocab_size": 32000, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4}
QWEN_9B = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "max_position_embeddings": 32768,
    "torch_dtype": "bfloat16",
}
PATHS = {
    "Llama 8B shape": (LLAMA_8B, "native"),
    "Llama 8B shape by transformers": (LLAMA_8B, "transformers"),
    "hybrid Qwen3.5 9B shape": (QWEN_9B, "transformers"),
}
HIT = "{}, first token: recomputed / 16,000-token host hit"
DECODE = "{}, decode: during transfers / alone"


def serving_rows(
    name: str, device: str, prefix: int, pages: int, rounds: int = 5, **changes: int
) -> list[Row]:
    """The transfers run in this process, both ways at once, as a controller's do beside its scheduler."""
    from served import fresh_tokens, ratio, server, settle, timed

    config, model_impl = PATHS[name]
    cold, hits, alone, beside = [], [], [], []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config | changes))
        with (
            server(
                folder,
                model_path=folder,
                load_format="dummy",
                skip_tokenizer_init=True,
                device=device,
                model_impl=model_impl,
                max_total_tokens=prefix + (64 if config is LLAMA_8B else 4096),  # with two checkpoints
                max_running_requests=8,
                hicache_ratio=3,
                hicache_storage_backend="none",
                radix_eviction_policy="lru",
            ) as target,
            closing(Pool.allocate(transfers.LLAMA_8B, 64, pages, device)) as own,
            closing(Pool.allocate(transfers.LLAMA_8B, 64, pages, near=own.device)) as host,
            closing(Copier(own, host)) as copier,
            ThreadPoolExecutor(2) as threads,
        ):

            def repeat(copy: transfers.Copy, stop: threading.Event) -> None:
                while not stop.is_set():
                    copy()

            earlier = None
            for _ in range(rounds + 1):
                document = fresh_tokens(prefix)
                cold.append(timed(target, document + fresh_tokens(32)).first_s)
                settle(target)
                if earlier:
                    hits.append(timed(target, earlier + fresh_tokens(32), 1, "host").first_s)
                earlier = document
            for _ in range(rounds):
                alone.append(timed(target, fresh_tokens(prefix // 4), 128).each_s)
                stop = threading.Event()
                copying = [threads.submit(repeat, copy, stop) for copy in transfers.scattered(copier, pages)]
                try:
                    beside.append(timed(target, fresh_tokens(prefix // 4), 128).each_s)
                finally:
                    stop.set()
                for future in copying:
                    future.result()
    return [
        Row(HIT.format(name), *ratio(cold[1:], hits), at_least=10),
        Row(DECODE.format(name), *ratio(beside, alone), at_most=1.05),
    ]


def run(transfers_only: bool = False, rehearse: bool = False) -> list[Row]:
    if rehearse:
        return [row for name in PATHS for row in serving_rows(name, "cpu", 4096, 4, rounds=2, **REHEARSAL)]
    rows = transfers.run("cuda")
    if not torch.cuda.is_available():
        return rows + [
            Row(what.format(name), None, "no CUDA device") for name in PATHS for what in (HIT, DECODE)
        ]
    print(torch.cuda.get_device_name(), flush=True)
    for name in () if transfers_only else PATHS:
        show(rows)  # they stand even if the server cannot start
        torch.cuda.empty_cache()
        rows += serving_rows(name, "cuda", prefix=16000, pages=128)
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--transfers-only", action="store_true", help="needs only torch, triton, numpy and rich"
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="try the script on a CPU; its figures mean nothing"
    )
    show(run(**vars(parser.parse_args())))
