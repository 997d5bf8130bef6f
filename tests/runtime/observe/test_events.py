import argparse
import json
import socket

import msgpack
import pytest
import zmq

from kvtier.actors.cli import controller as command
from kvtier.actors.settings.reader import read_settings
from kvtier.actors.settings.server import Settings
from kvtier.runtime.config import EventsConfig
from kvtier.runtime.observe.events import publishing
from support.cluster import Cluster, eventually, prompt
from support.events import Subscriber, check_copies, free_endpoints, published, serve, traffic, tree_of


@pytest.fixture
def events():
    return free_endpoints()


def test_a_subscribers_copy_equals_the_tree():
    check_copies(lambda payload: msgpack.unpackb(payload)[1])


def test_a_late_subscriber_is_told_everything(events):
    with published(events) as (cache, _):
        traffic(cache, 0)
        with Subscriber(events) as subscriber:
            subscriber.wait_for(tree_of(cache))
            assert subscriber.pages


def test_a_replay_from_before_the_buffer_is_made_good(events):
    with published(events | {"buffer_steps": 2}) as (cache, _), Subscriber(events, live=False) as subscriber:
        traffic(cache, 0)
        subscriber.replay_until(tree_of(cache))
        assert subscriber.pages


def test_batches_count_from_0_and_on_over_a_restart(events, tmp_path):
    with Subscriber(events, live=False) as subscriber:
        for _ in range(2):
            with publishing(EventsConfig(**events), tmp_path / "count"):
                assert eventually(subscriber.replay)
        assert subscriber.last == 2  # each start and each stop clears


def test_a_newcomer_long_after_the_start_gets_a_new_count(events, tmp_path):
    (tmp_path / "count").write_bytes((10**9).to_bytes(8))
    with publishing(EventsConfig(**events), tmp_path / "count"), Subscriber(events, live=False) as newcomer:
        assert newcomer.replay() == 1
        assert newcomer.heard == [{"type": "AllBlocksCleared"}]
        assert eventually(newcomer.replay)  # the restatement


def test_a_full_queue_is_made_good(events, monkeypatch):
    with published(events | {"max_queue_size": 2}) as (cache, publisher), Subscriber(events) as subscriber:
        subscriber.wait_for(set())
        with monkeypatch.context() as asleep:
            asleep.setattr(publisher, "_has_rung", True)
            traffic(cache, 0)
            assert len(publisher._queue) <= 2
        publisher._bell.send(b"!")
        subscriber.wait_for(tree_of(cache))


def test_tenants_and_adapters_are_not_published(events):
    with published(events) as (cache, _), Subscriber(events) as subscriber:
        subscriber.wait_for(set())
        serve(cache, [1] * 9, salt="tenant")
        serve(cache, [2] * 9, adapter="lora")
        serve(cache, [3] * 5)
        subscriber.wait_for({("GPU", (3,) * 4), ("CPU", (3,) * 4)})
        assert {token for event in subscriber.heard for token in event.get("token_ids", ())} == {3}


def test_new_weights_clear_the_copy(events):
    with published(events) as (cache, _), Subscriber(events) as subscriber:
        serve(cache, [1] * 5)
        subscriber.wait_for(tree_of(cache))
        cache.set_model_id("another")
        serve(cache, [2] * 5)
        subscriber.wait_for({("GPU", (2,) * 4), ("CPU", (2,) * 4)})


def test_the_staging_buffer_is_no_tier(events, tmp_path):
    store = {"hicache_storage_backend": "file", "hicache_storage_backend_extra_config": {"path": tmp_path}}
    with published(events, hicache_ratio=0, **store) as (cache, _), Subscriber(events) as subscriber:
        subscriber.wait_for(set())
        traffic(cache, 0, requests=10)
        serve(cache, [9] * 5)
        assert cache.stats()["transfers"]["backup"]["bytes"]
        subscriber.wait_for({page for page in tree_of(cache) if page[0] == "GPU"})
        assert all(event.get("medium") != "CPU" for event in subscriber.heard)


def test_a_malformed_replay_request_is_ignored(events):
    with published(events) as (cache, _), Subscriber(events, live=False) as subscriber:
        serve(cache, [1] * 5)
        dealer = subscriber.connect(zmq.DEALER, "replay_endpoint")
        for frames in ([b"x"], [b"", b"short"], [b"", b"\x7f" * 8]):
            dealer.send_multipart(frames)
        assert dealer.recv_multipart() == [b"", b"", b"\xff" * 8, b""]
        subscriber.replay_until(tree_of(cache))


def test_it_can_connect_to_a_subscriber_that_listens(events):
    with zmq.Context.instance().socket(zmq.SUB) as router:
        router.linger, router.rcvtimeo = 0, 30_000
        router.bind(events["endpoint"])
        router.subscribe("")
        with published(events | {"bind": False}):
            assert msgpack.unpackb(router.recv_multipart()[2])[1][0] == {"type": "AllBlocksCleared"}


def read(config):
    return read_settings(Settings, ["--kv-events-config", json.dumps(config)], argparse.ArgumentParser())[0]


def test_it_is_off_or_on_loopback_unless_told_otherwise():
    assert read({"publisher": "zmq"}).events.endpoint == "tcp://127.0.0.1:5557"
    for config in ({}, {"publisher": "null"}, {"publisher": None}, {"enable_kv_cache_events": False}):
        assert read(config).events is None


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("publisher", "kafka"),
        ("endpoint", "5557"),
        ("replay_endpoint", "tcp://127.0.0.1:70000"),
        ("buffer_steps", 0),
        ("topic", "\ud800"),
        ("topics", "kv"),
    ],
)
def test_a_bad_config_ends_the_start_with_one_line(key, value, capsys):
    with pytest.raises(SystemExit, match="2"):
        read({key: value})
    [line] = capsys.readouterr().err.splitlines()
    assert f"--kv-events-config: {key}" in line


@pytest.mark.parametrize("taken", ["endpoint", "replay_endpoint"])
def test_a_taken_port_ends_the_start_with_one_line(events, taken, capsys, monkeypatch):
    monkeypatch.setattr(command, "start_logging", lambda *_: None)
    port = int(events[taken].rpartition(":")[2])
    with socket.create_server(("127.0.0.1", port)):
        assert command.main(["--kv-events-config", json.dumps(events)]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert f"cannot listen on port {port}: Address already in use" in line


@pytest.mark.slow
def test_a_restarted_controller_makes_subscribers_drop_their_copy(events, tmp_path):
    import psutil

    def pages(tokens):
        return {(medium, tuple(tokens[:end])) for medium in ("GPU", "CPU") for end in (16, 32)}

    with Cluster(tmp_path, tp_size=2, kv_events_config=events) as cluster, Subscriber(events) as subscriber:
        cluster.generate(prompt(36))
        subscriber.wait_for(pages(prompt(36)))
        pid = cluster.pids("controller")[0]
        psutil.Process(pid).kill()
        subscriber.wait_for(set())
        cluster.wait_replaced("controller", pid)
        cluster.generate(prompt(36, seed=1))
        subscriber.wait_for(pages(prompt(36, seed=1)))
        with Subscriber(events, live=False) as newcomer:
            newcomer.replay_until(pages(prompt(36, seed=1)))
