"""A workload that stores every kind of record, and that earlier releases can run with their own `support`.

As a program it takes a folder and the names of `KINDS`, and prints where kvtier is and each result.
"""

import sys
from pathlib import Path

from kvtier import runtime
from kvtier.runtime import Cache, KVSpec
from support.engine import SPEC, config, serve

PROMPTS = [list(range(seed, seed + 17)) for seed in range(0, 600, 100)]
IMAGE = bytes(range(200)) * 3


def plain(folder):
    with Cache(SPEC, config(folder), model_id="plain") as cache:
        namespace = {"salt": "salt", "adapter": "lora", "spans": [(5, 7, b"image")]}
        hits = [serve(cache, tokens, **options)[2] for tokens in PROMPTS for options in ({}, namespace)]
        assert cache.drain() == 0
        return hits == [16] * len(hits)


def tenants(folder):
    """Bob's capacity holds only his last prompt."""
    with Cache(SPEC, config(folder), model_id="tenants") as cache:
        cache.set_tenants({"alice": {"ttl_s": 3600}, "bob": {"storage_capacity": 7000}})
        hits = [serve(cache, tokens, "alice", tenant="alice")[2] for tokens in PROMPTS]
        hits.append(serve(cache, PROMPTS[-1], "bob", tenant="bob")[2])
        for tokens in PROMPTS if not hits[-1] else ():
            assert cache.drain() == 0
            cache.flush()
            serve(cache, tokens, "bob", tenant="bob")
        assert cache.drain() == 0
        assert 0 < cache.stats()["tenants"]["bob"]["storage_bytes"] <= 7000
        return hits == [16] * len(hits)


def sealed(folder):
    from support import floats
    from support.engine import with_options

    (folder / "key").write_text("0123456789abcdef" * 4)
    options = {"codec": "int8", "encryption_key_file": folder / "key", "local": {"path": folder / "local"}}
    with Cache(KVSpec.mha(1, 1, 4, "bfloat16"), with_options(folder, options), model_id="sealed") as cache:
        hits = [floats.serve(cache, tokens) for tokens in PROMPTS]
        assert cache.drain() == 0
        return hits == [((0, 0, 16), "rounded")] * len(hits)


def checkpoints(folder):
    from support import states

    spec = KVSpec.hybrid([KVSpec.mha(1, 1, 2, "float32")], [runtime.StateSpec("state", (1, 3), "float32")])
    with Cache(spec, config(folder), model_id="hybrid") as cache:
        hits = [states.serve(cache, tokens)[2] for tokens in PROMPTS]
        assert cache.drain() == 0
        return hits == [16] * len(hits)


def blobs(folder):
    from kvtier.runtime.operations import GetBlob, Namespace, PutBlob

    with Cache(SPEC, config(folder), model_id="blobs") as cache:
        names = [{"namespace": Namespace(tenant=tenant), "name": b"image"} for tenant in ("", "alice")]
        if [cache.submit(GetBlob(**name)).wait(30) for name in names] == [IMAGE, IMAGE]:
            return True
        assert all(cache.submit(PutBlob(**name, data=IMAGE)).wait(30) for name in names)
        return False


KINDS = {kind.__name__: kind for kind in (plain, tenants, sealed, checkpoints, blobs)}
"""Each stores its records under a folder, and returns whether all of them were there already."""

if __name__ == "__main__":
    print(runtime.__file__, *(KINDS[name](Path(sys.argv[1])) for name in sys.argv[2:]))
