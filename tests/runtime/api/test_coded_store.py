"""A cache whose store has the `int8` codec."""

import pytest
import torch

from kvtier.runtime import Cache, CacheError, KVSpec, StateSpec
from kvtier.runtime.operations import GetBlob, Namespace, PutBlob
from support import floats, states
from support.cluster import prompt
from support.engine import PAGE, assert_idle, config, forget, with_options
from support.floats import serve
from support.ranks import Ranks

SPEC, A, INT8 = KVSpec.mha(2, 2, 4, "bfloat16"), prompt(33), {"codec": "int8"}
MISS = (0, 0, 0), "exact"


def coded(folder, spec=SPEC, **settings):
    return Cache(spec, with_options(folder, INT8, **settings), model_id="m")


def test_a_coded_reader_and_an_exact_one_never_meet(tmp_path):
    with coded(tmp_path) as lossy, Cache(SPEC, config(tmp_path), model_id="m") as exact:
        assert serve(lossy, A) == MISS and serve(lossy, A) == ((32, 0, 0), "exact")
        forget(lossy)
        assert serve(lossy, prompt(41)) == ((0, 0, 32), "rounded")
        forget(lossy)
        assert serve(exact, prompt(41)) == MISS
        forget(exact)
        assert serve(exact, prompt(41)) == ((0, 0, 40), "exact")
        assert serve(lossy, prompt(41)) == ((0, 0, 40), "rounded")
        assert assert_idle(lossy)["storage"]["corrupt"] == assert_idle(exact)["storage"]["corrupt"] == 0


@pytest.mark.parametrize("detaches", [False, True])
def test_dropping_the_codec_drops_what_came_through_it(tmp_path, detaches):
    with coded(tmp_path) as cache:
        serve(cache, A)
        forget(cache)
        running = cache.open(prompt(41))
        running.admit(41)
        running.wait()
        if detaches:
            cache.set_storage(hicache_storage_backend="none")
        exact = config(tmp_path).hicache_storage_backend_extra_config
        cache.set_storage(hicache_storage_backend="file", hicache_storage_backend_extra_config=exact)
        with running:
            assert floats.step(cache, 0, prompt(41), running.cached_tokens, running.pages) > 0
            running.commit(prompt(41))
        assert cache.drain() == 0 and assert_idle(cache)["storage"]["used_bytes"] > 0
        assert serve(cache, prompt(41)) == MISS


def test_an_engine_that_holds_its_own_pages_cannot_drop_the_codec(tmp_path):
    tensors = [[torch.zeros(16, 2, PAGE, 4, dtype=torch.bfloat16) for _ in "kv"] for _ in range(2)]
    with Cache(SPEC, with_options(tmp_path, INT8), model_id="m", tensors=tensors, device_tier=False) as cache:
        exact = config(tmp_path).hicache_storage_backend_extra_config
        with pytest.raises(ValueError, match="restart it"):
            cache.set_storage(hicache_storage_backend_extra_config=exact)


def test_a_page_that_is_read_and_stored_again_has_the_same_bytes(tmp_path):
    def records():
        slots = b"".join(file.read_bytes() for file in sorted(tmp_path.rglob("*.slots")))
        return sorted(record[:156] for record in slots.split(b"KVTR")[1:])

    with coded(tmp_path) as cache:
        serve(cache, A)
        forget(cache)
        first = records()
        for _ in range(3):
            assert serve(cache, A) == ((0, 0, 32), "rounded")
            cache.clear_storage()
            serve(cache, A)
            forget(cache)
        assert records() == first and len(first) == 16


def test_the_store_takes_at_most_54_hundredths_of_the_bytes(tmp_path):
    spec, used = KVSpec.mha(30, 3, 64, "bfloat16"), []
    for number, options in enumerate([{}, INT8]):
        settings = with_options(tmp_path / str(number), options, page_size=64, max_total_tokens=128)
        with Cache(spec, settings, model_id="m") as cache, cache.open(prompt(65)) as lease:
            lease.admit(65)
            lease.wait()
            lease.commit(prompt(65))
            assert cache.drain() == 0
            used.append(cache.stats()["storage"]["used_bytes"])
    assert 0.5 < used[1] / used[0] <= 0.54


def test_a_page_that_is_not_finite_is_not_stored_and_the_store_stays_in_use(tmp_path):
    with coded(tmp_path) as cache:
        for seed in range(5):
            with cache.open(tokens := prompt(33, seed)) as lease:
                lease.admit(33)
                lease.wait()
                floats.step(cache, 0, tokens, 0, lease.pages)
                cache.layers[1][0][lease.pages[2], 1, 3, 0] = torch.inf
                lease.commit(tokens)
            assert cache.drain() > 0
        cache.flush()
        assert serve(cache, tokens) == ((0, 0, 8), "rounded")
        storage = assert_idle(cache)["storage"]
        assert storage["healthy"] and storage["errors"] == storage["corrupt"] == 0


def test_checkpoints_and_blobs_stay_exact(tmp_path, monkeypatch):
    kept = [StateSpec("window", (1, 4), "bfloat16", window=7), StateSpec("state", (1, 3), "float32")]
    monkeypatch.setattr(states, "step", floats.step)
    options = INT8 | {"local": {"path": str(tmp_path / "local")}}
    with Cache(KVSpec.hybrid([SPEC], kept), with_options(tmp_path, options), model_id="m") as cache:
        states.serve(cache, A)
        assert cache.submit(PutBlob(namespace=Namespace(), name=b"n", data=b"\xff" * 999)).wait(30)
    for local in ("other", "other"):  # through the shared store, and then through its copy
        options = INT8 | {"local": {"path": str(tmp_path / local)}}
        with Cache(KVSpec.hybrid([SPEC], kept), with_options(tmp_path, options), model_id="m") as cache:
            assert states.serve(cache, A) == (0, 0, 32)
            assert cache.submit(GetBlob(namespace=Namespace(), name=b"n")).wait(30) == b"\xff" * 999
            stats = assert_idle(cache)
    assert stats["requests"]["local_hit_tokens"] == 32


def test_fp8_kv_is_refused_at_the_start(tmp_path):
    with pytest.raises(CacheError, match=r"'codec'.*float8_e4m3fn"):
        coded(tmp_path, KVSpec.mha(2, 2, 4, "fp8_e4m3"))
    assert not (tmp_path / "store").exists()


def test_two_ranks_read_what_one_has_coded_and_sealed(tmp_path):
    (tmp_path / "key").write_text("ab" * 32)
    options = INT8 | {"encryption_key_file": str(tmp_path / "key")}
    with Cache(SPEC, with_options(tmp_path, options), model_id="m") as cache:
        serve(cache, A)
    options["local"] = {"path": str(tmp_path / "local")}
    with Ranks(tmp_path, SPEC, with_options(tmp_path, options), 2) as ranks:
        for local_tokens in (0, 32):
            with ranks.cache.open(A) as lease:
                lease.admit(33)
                lease.wait()
                assert (lease.cached_tokens_by_tier["storage"], lease.local_tokens) == (32, local_tokens)
                ranks.everywhere(floats.check, A, 32, list(lease.pages))
            forget(ranks.cache)
        assert_idle(ranks.cache)
