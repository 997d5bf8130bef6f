"""A whole cache on the stand-in cards, embedded and behind a controller, through its public interface."""

import contextlib
import os
import signal
import tempfile
import threading

import pytest
import torch

from kvtier.actors import connect
from kvtier.actors.cli.controller import main
from kvtier.runtime import Cache, CacheError
from support import cards as stand_ins
from support.engine import SPEC, assert_idle, config, forget, processes, tiers_of, true_kv
from support.layouts import engine_layers, snapshot

CARD = torch.device("cuda", 1)
TEXTS = [list(range(start, start + 41)) for start in (0, 100, 200)]


@pytest.fixture(autouse=True)
def cards():
    with stand_ins.stand_in_cards() as cards:
        torch.cuda.set_device(CARD)
        yield cards


def serve(cache, tokens):
    """Checks the hit, and commits the rest while its writes are still queued. Returns the hit by tier."""
    with cache.open(tokens) as lease:
        lease.admit(len(tokens))
        lease.wait()
        hit, positions = lease.cached_tokens, torch.arange(len(tokens))
        pages, slots = (
            torch.tensor(list(lease.pages))[positions // cache.page_size],
            positions % cache.page_size,
        )
        pages, slots, writes = pages.to(CARD), slots.to(CARD), []
        for views, truths in zip(cache.layers, true_kv(SPEC, tokens), strict=True):
            for view, truth in zip(views, truths, strict=True):
                raw = view.view(torch.uint8)
                assert torch.equal(raw.cpu()[pages.cpu()[:hit], :, slots.cpu()[:hit]], truth[:hit]), (
                    "a wrong page"
                )
                writes.append((raw, truth[hit:].to(CARD)))
        for raw, truth in writes:
            raw[pages[hit:], :, slots[hit:]] = truth
        (done := torch.cuda.Event()).record()
        lease.commit(tokens, after=done)
        tiers = tiers_of(lease)
    assert cache.drain() == 0
    return tiers


def check_every_tier(cache):
    assert cache.layers[0][0].device == CARD
    assert [serve(cache, text) for text in TEXTS[:1] * 2] == [(0, 0, 0), (40, 0, 0)]
    for text in TEXTS[1:]:
        serve(cache, text)
    assert serve(cache, TEXTS[0]) == (0, 40, 0)
    assert_idle(cache)
    forget(cache)
    assert serve(cache, TEXTS[0]) == (0, 0, 40)
    assert_idle(cache)


def settings(folder, **others):
    tiers = {"hicache_ratio": 4, "hicache_load_back_threshold": 0, "radix_eviction_policy": "lru"}
    return config(folder, device="cuda", hicache_write_policy="write_through", **tiers, **others)


def test_an_embedded_cache_serves_from_every_tier(tmp_path, cards):
    with Cache(SPEC, settings(tmp_path), model_id="m") as cache:
        check_every_tier(cache)
    assert cards.contexts() == [1]


def test_a_commit_that_does_not_wait_for_its_step_is_seen(tmp_path, monkeypatch):
    record = stand_ins.Event.record  # The engine's is the one call that names no stream.
    monkeypatch.setattr(
        stand_ins.Event, "record", lambda event, stream=None: stream and record(event, stream)
    )
    with (
        Cache(SPEC, settings(tmp_path), model_id="m") as cache,
        pytest.raises(AssertionError, match="a wrong page"),
    ):
        check_every_tier(cache)


@contextlib.contextmanager
def controller(folder, **others):
    file = folder / "controller.json"
    file.write_text(settings(folder, **others).model_dump_json(exclude_unset=True))
    with tempfile.TemporaryDirectory() as short:
        arguments = ["--endpoint", f"ipc://{short}/cache", "--config", str(file)]
        process = processes.Process(target=stand_ins.run_on_cards, args=(main, arguments))
        process.start()
        try:
            yield arguments[1], process
        finally:
            process.terminate()
            process.join(60)


@pytest.mark.slow
def test_a_controller_lends_its_pool_and_stops_only_after_its_client(tmp_path):
    with controller(tmp_path, base_gpu_id=1) as (endpoint, process):
        with connect(endpoint, SPEC, model_id="m") as cache:
            check_every_tier(cache)
            before = snapshot(cache.layers)
            process.terminate()
            process.join(1)
            assert process.is_alive()
            assert torch.equal(snapshot(cache.layers), before)
        process.join(60)
        assert process.exitcode == 0


def commit_until_it_ends(cache):
    """Each prompt is new, so each needs a copy to the host."""
    with pytest.raises(CacheError) as ended:
        for start in range(1000, 3000, 10):
            with cache.open(tokens := list(range(start, start + 9))) as lease:
                lease.admit(len(tokens))
                lease.wait(60)
                lease.commit(tokens)
            cache.drain(60)
    with pytest.raises(CacheError):
        cache.stats()
    return str(ended.value)


def test_a_failed_card_ends_the_cache_and_stores_nothing_more(tmp_path, cards):
    with Cache(SPEC, settings(tmp_path), model_id="m") as cache:
        serve(cache, TEXTS[0])
        cards.fail(CARD)
        assert "illegal memory access" in commit_until_it_ends(cache)
    cards.library.reset()  # as in a new process
    torch.cuda.set_device(CARD)
    with Cache(SPEC, settings(tmp_path), model_id="m") as cache:
        assert serve(cache, TEXTS[0]) == (0, 0, 40)
        assert serve(cache, list(range(1000, 1009))) == (0, 0, 0)


@pytest.mark.slow
def test_a_controller_whose_context_has_failed_exits(tmp_path):
    with controller(tmp_path, base_gpu_id=1) as (endpoint, process):
        with connect(endpoint, SPEC, model_id="m") as cache:
            serve(cache, TEXTS[0])
            os.kill(process.pid, signal.SIGUSR1)
            commit_until_it_ends(cache)
        process.join(60)
        assert process.exitcode == 1


def test_wait_layer_makes_the_engines_stream_wait(tmp_path, monkeypatch):
    layers = engine_layers(SPEC, 4, 32, "NHD", CARD)
    saved, options = snapshot(layers[:1])[:10], settings(tmp_path, hicache_io_backend="direct")
    with Cache(SPEC, options, model_id="m", tensors=layers, device_tier=False) as cache:
        with cache.open(TEXTS[0]) as lease:
            lease.admit()
            lease.wait()
            assert lease.save_from(range(10)).wait() == 40

        def first_layer_is_there(pages):
            """Read while the copy's thread has not yet begun its own wait."""
            with cache.open(TEXTS[0]) as lease, monkeypatch.context() as patch:
                read, synchronize = threading.Event(), stand_ins.Event.synchronize
                patch.setattr(
                    stand_ins.Event, "synchronize", lambda event: read.wait(60) and synchronize(event)
                )
                lease.admit()
                lease.wait()
                loading = lease.load_into(pages)
                loading.wait_layer(0)
                found = snapshot(layers[:1])[pages]
                read.set()
                assert loading.wait() == 40
            return torch.equal(found, saved)

        assert first_layer_is_there(list(range(10, 20)))
        monkeypatch.setattr(stand_ins.Event, "wait", lambda event: None)
        assert not first_layer_is_there(list(range(20, 30)))
