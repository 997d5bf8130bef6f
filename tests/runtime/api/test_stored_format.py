"""What a release has stored must still hit. Never write these fixtures anew."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest

from kvtier.runtime import Cache, KVSpec, StateSpec
from kvtier.runtime.config import StorageTuning
from kvtier.runtime.core.options import CoreOptions
from kvtier.runtime.core.state import CoreState
from kvtier.runtime.keys import ModelIdentity
from kvtier.runtime.operations import GetBlob, Namespace
from kvtier.runtime.store.format import Format
from kvtier.runtime.store.inventory import models_in
from kvtier.runtime.store.lanes import GuardedLane, log_error
from kvtier.runtime.store.notes import Notes
from support import floats, states
from support.engine import SPEC, assert_idle, config, serve, with_options
from support.stores import open_file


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


def test_a_tenants_records_of_format_version_1_still_hit_and_tell_their_age(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "fixtures" / "tenants-v1", tmp_path / "store")
    with Cache(SPEC, config(tmp_path), model_id="fixture") as cache:
        assert serve(cache, list(range(9)), tenant="alice", salt="salt") == (0, 0, 8)
        assert assert_idle(cache)["tenants"]["alice"]["storage_bytes"] > 0
        cache.set_tenants({"alice": {"ttl_s": 1}})
        assert serve(cache, list(range(9)), tenant="alice", salt="salt") == (0, 0, 0)


def test_a_file_store_of_format_version_2_still_hits(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "fixtures" / "file-v2", tmp_path / "store")
    with Cache(SPEC, config(tmp_path), model_id="fixture") as cache:
        assert serve(cache, list(range(5))) == serve(cache, list(range(5)), tenant="alice") == (0, 0, 4)
        assert assert_idle(cache)["tenants"]["alice"]["storage_bytes"] > 0


def test_blobs_of_format_version_1_still_hit(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "fixtures" / "blobs-v1", tmp_path / "store")
    with Cache(SPEC, config(tmp_path), model_id="fixture") as cache:
        read = GetBlob(namespace=Namespace("tenant", adapter="digest"), name=b"image")
        assert cache.submit(read).wait(30) == bytes(range(200)) * 3


@pytest.mark.parametrize(("codec", "is_sealed"), [("int8", False), ("none", True), ("int8", True)])
def test_coded_and_sealed_records_of_format_version_1_still_hit(tmp_path, codec, is_sealed):
    shutil.copytree(Path(__file__).parents[2] / "fixtures" / "coded-sealed-v1", tmp_path / "store")
    (tmp_path / "key").write_text("0123456789abcdef" * 4)
    options = {"codec": codec, "encryption_key_file": tmp_path / "key" if is_sealed else None}
    with Cache(KVSpec.mha(1, 1, 4, "bfloat16"), with_options(tmp_path, options), model_id="fixture") as cache:
        assert floats.serve(cache, list(range(9))) == ((0, 0, 8), "rounded" if codec == "int8" else "exact")
        assert_idle(cache)


def test_notes_and_credits_of_format_version_1_are_still_read(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "fixtures" / "notes-v1", tmp_path / "store")
    with closing(open_file(tmp_path / "store", None)) as store:
        [model] = models_in(store)
        assert model.name == "a fixture" and model.oldest_s > 1.79e9
        found, lane = [], GuardedLane("notes", 1, log_error)
        Notes(store, Format(StorageTuning()), lane).load_policy(
            ModelIdentity("fixture", SPEC.parts, 4).name, found.append
        )
        assert lane.close(30)
    [learned] = found
    state = CoreState(CoreOptions(4, 8, eviction_policy="adaptive"))
    state.write_admission.load_policy(learned)
    assert state.tiers.policy.hazard.price(20) > 0
