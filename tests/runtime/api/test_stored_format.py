"""What a release has stored must still hit. Never write these fixtures anew."""

import shutil
from pathlib import Path

from kvtier.runtime import Cache, KVSpec, StateSpec
from kvtier.runtime.operations import GetBlob, Namespace
from support import states
from support.engine import SPEC, assert_idle, config, serve


def test_keys_and_records_of_format_version_1_still_hit(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "fixtures" / "cache-v1", tmp_path / "store")
    with Cache(SPEC, config(tmp_path), model_id="fixture") as cache:
        options = {"salt": "tenant", "adapter": "lora", "spans": [(5, 7, b"image")]}
        assert serve(cache, list(range(13)), **options) == (0, 0, 12)
        assert_idle(cache)


def test_checkpoints_of_format_version_1_still_hit(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "fixtures" / "checkpoints-v1", tmp_path / "store")
    kept = [StateSpec("window", (1, 4), "bfloat16", window=7), StateSpec("state", (1, 3), "float32")]
    layers = [KVSpec.mha(1, 1, 2, "float32"), KVSpec.mha(1, 2, 2, "bfloat16")]
    for paged in (layers[:1], layers, []):
        with Cache(KVSpec.hybrid(paged, kept), config(tmp_path), model_id="fixture") as cache:
            assert states.serve(cache, list(range(9))) == (0, 0, 8)
            assert_idle(cache)


def test_blobs_of_format_version_1_still_hit(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "fixtures" / "blobs-v1", tmp_path / "store")
    with Cache(SPEC, config(tmp_path), model_id="fixture") as cache:
        read = GetBlob(namespace=Namespace("tenant", adapter="digest"), name=b"image")
        assert cache.submit(read).wait(30) == bytes(range(200)) * 3
