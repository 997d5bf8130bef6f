import json
import os
import resource
import signal
import socket
import stat
import sys
import time

import psutil
import pytest

from support.cluster import Cluster, alive, eventually


class Stub(Cluster):
    command = (sys.executable, "-P", "-m", "support.stub_cluster")

    def __init__(self, folder, *faults, env=None, **settings):
        super().__init__(folder, env={"STUB_FOLDER": str(folder)} | (env or {}), **settings)
        for name in ("events", *faults):
            (folder / name).touch()

    def events(self, *kinds):
        return [line for line in (self.folder / "events").read_text().splitlines() if line.startswith(kinds)]

    def seen(self, actor):
        return json.loads((self.folder / f"{actor}.json").read_text())


def assert_gone(processes, run_folder):
    assert not [process for process in processes if alive(process)]
    assert not run_folder.exists()


@pytest.fixture(scope="module")
def stub(tmp_path_factory):
    settings = {"tp_size": 2, "hicache_size": "3mb", "gc_warning_threshold_secs": 1e-9}
    env = {"KVTIER_API_KEY": "hunter2", "OMP_NUM_THREADS": "3"}
    stub = Stub(tmp_path_factory.mktemp("stub"), env=env, **settings)
    stub.command = ("sh", "-c", 'ulimit -Sn 256 && exec "$@"', "sh", *stub.command)
    with stub:
        yield stub


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells another process's limits")
def test_every_process_may_open_as_many_files_as_the_hard_limit_allows(stub):
    for process in stub.descendants():
        soft, hard = process.rlimit(resource.RLIMIT_NOFILE)
        assert soft == min(hard, 1 << 20)


def test_the_ready_text_gives_a_curl_and_the_store(stub):
    assert f"curl {stub.url}/generate" in stub.log
    assert "/somewhere, at most 1.0 GiB; --hicache-storage-backend none turns it off" in stub.log


def test_settings_reach_actors_whole_and_secrets_stay_out_of_sight(stub):
    seen = stub.seen("controller1")
    assert (seen["settings"]["hicache_size"], seen["settings"]["api_key"]) == (3_000_000, "hunter2")
    assert seen["settings"]["port"] == int(stub.url.rpartition(":")[2])
    assert seen["threads"] == 3
    assert "hunter2" not in stub.log + str([(p.cmdline(), p.environ()) for p in stub.descendants()])


def test_the_run_folder_is_private(stub):
    assert stat.S_IMODE(stub.traces()[1].stat().st_mode) == 0o700


def test_garbage_collection_is_reported_and_frozen(stub):
    before = stub.get("/collect").json()["frozen_objects"]
    assert "tokenizer 0: garbage collection of generation 2 took" in stub.log
    stub.get("/freeze_gc")
    eventually(lambda: stub.get("/").json()["frozen_objects"] > before)
    eventually(lambda: "controller 1: garbage collection of generation 2" in stub.log)


@pytest.mark.parametrize(
    ("victim", "restarted"),
    [("scheduler", {"scheduler"}), ("controller", {"controller", "scheduler"}), ("tokenizer", {"tokenizer"})],
)
def test_a_crash_restarts_just_what_it_must(stub, victim, restarted):
    before = {role: stub.pids(role) for role in ("tokenizer", "scheduler", "controller")}
    unready = len(stub.events("unready"))
    os.kill(before[victim][-1], signal.SIGKILL)
    stub.wait_replaced(victim, before[victim][-1])
    for role, old in before.items():
        new = stub.pids(role)
        assert len(new) == len(old)
        if role in restarted:
            assert not any(pid in new or psutil.pid_exists(pid) for pid in old)
        else:
            assert new == old
    assert (len(stub.events("unready")) > unready) == (victim != "tokenizer")
    assert f" {len(before[victim]) - 1} was killed by SIGKILL" in stub.log


def test_a_restarted_scheduler_gets_the_updated_weights(stub):
    pid, launched_from = stub.pids("scheduler")[0], stub.seen("scheduler1")["folder"]
    os.kill(pid, signal.SIGUSR2)
    incarnation = eventually(lambda: (state := stub.get("/").json())["model_path"] == "new" and state)
    os.kill(pid, signal.SIGKILL)
    stub.wait_replaced("scheduler", pid)
    assert stub.seen("scheduler1")["weights"] == str(stub.folder / "new")
    assert stub.seen("scheduler1")["folder"] == launched_from != str(stub.folder / "new")
    assert stub.get("/").json()["scheduler_incarnation"] > incarnation["scheduler_incarnation"]
    assert stub.seen("scheduler1")["settings"]["dtype"] == "float32", "or the new config.json would choose"


@pytest.mark.parametrize(
    "freeze", [signal.SIGSTOP, pytest.param(signal.SIGUSR1, id="deadlock", marks=pytest.mark.slow)]
)
def test_a_frozen_actor_is_killed_and_replaced(stub, freeze):
    pid = stub.pids("controller")[1]
    os.kill(pid, freeze)
    stub.wait_replaced("controller", pid)
    assert not psutil.pid_exists(pid)
    assert "controller rank 1 failed: it froze" in stub.log


@pytest.mark.slow
def test_a_suspended_machine_is_not_a_frozen_actor(tmp_path):
    with Stub(tmp_path) as stub:
        processes = [psutil.Process(stub.process.pid), *stub.descendants()]
        for process in processes:
            process.suspend()
        time.sleep(12)
        for process in reversed(processes):
            process.resume()
        time.sleep(3)
        assert all(map(alive, processes)), stub.log


@pytest.mark.slow
def test_a_dead_fork_server_is_replaced(tmp_path):
    with Stub(tmp_path) as stub:
        pid = stub.pids("scheduler")[0]
        psutil.Process(pid).parent().kill()
        stub.wait_replaced("scheduler", pid)
        assert "its fork server ended" in stub.log


def test_a_stopped_fork_server_hides_no_crash_and_costs_no_cache(stub):
    scheduler, controllers = stub.pids("scheduler")[0], stub.pids("controller")
    psutil.Process(scheduler).parent().suspend()
    os.kill(scheduler, signal.SIGKILL)
    stub.wait_replaced("scheduler", scheduler)
    assert stub.pids("controller") == controllers


@pytest.mark.slow
def test_a_deadlocked_fork_server_is_killed_and_replaced(tmp_path):
    with Stub(tmp_path, "deadlock-fork-server") as stub:
        pid = stub.pids("scheduler")[0]
        time.sleep(2)  # so that it has answered a ping
        (server := psutil.Process(pid).parent()).send_signal(signal.SIGUSR1)
        stub.wait_replaced("scheduler", pid)
        assert not alive(server) and f"a fork server (pid {server.pid}) froze" in stub.log


@pytest.mark.slow
def test_a_start_that_makes_no_progress_is_ended(tmp_path):
    assert "its start made no progress" in Stub(tmp_path, "stall-scheduler0").fail_to_start()


def test_repeated_crashes_end_the_cluster_with_the_cause(tmp_path):
    with Stub(tmp_path) as stub:
        traces = stub.traces()
        (tmp_path / "crash-scheduler0").touch()
        os.kill(stub.pids("scheduler")[0], signal.SIGKILL)
        assert stub.process.wait(60) == 1
        assert stub.log.splitlines()[-1] == (
            "kvtier serve: giving up after 8 crashes in a row: "
            "scheduler rank 0 failed: ZeroDivisionError: a bug"
        )
        assert 'raise ZeroDivisionError("a bug")' in stub.log
        assert stub.events("stopped controller"), "the controller may still have writes to store"
        assert_gone(*traces)


@pytest.mark.parametrize(
    ("number", "to_all"),
    [
        (signal.SIGINT, False),
        (signal.SIGTERM, True),
        pytest.param(signal.SIGINT, True, marks=pytest.mark.slow),
        pytest.param(signal.SIGHUP, True, marks=pytest.mark.slow),
    ],
)
def test_a_signal_stops_the_roles_in_order(tmp_path, number, to_all, request):
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, the server would ignore it too
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, inherited))
    with Stub(tmp_path) as stub:
        traces = stub.traces()
        for process in [stub.process, *(traces[0] if to_all else [])]:
            process.send_signal(number)
        assert stub.process.wait(60) == 0
        roles = ("tokenizer", "scheduler", "controller")
        assert stub.events("stop") == [
            f"{step} {role}0" for role in roles for step in ("stopping", "stopped")
        ]
        assert "Traceback" not in stub.log and "ERROR" not in stub.log
        assert_gone(*traces)


def test_a_second_signal_stops_at_once(tmp_path):
    with Stub(tmp_path, "linger-controller0") as stub:
        traces = stub.traces()
        stub.process.send_signal(signal.SIGINT)
        eventually(lambda: stub.events("stopping controller"))
        time.sleep(0.6)  # or it would be taken for an echo of the first
        stub.process.send_signal(signal.SIGINT)
        assert stub.process.wait(60) == 0
        assert "did not stop within" not in stub.log
        assert_gone(*traces)


def test_a_signal_after_another_machines_stop_is_not_a_second_one(tmp_path):
    with Stub(tmp_path, "linger-controller0") as stub:
        stub.get("/stop_elsewhere")
        eventually(lambda: stub.events("stopping controller"))
        stub.process.terminate()
        time.sleep(0.3)
        (tmp_path / "linger-controller0").unlink()
        assert stub.process.wait(60) == 0
        assert stub.events("stopped controller"), "its queued writes were lost"


@pytest.mark.slow
def test_a_controller_that_dies_while_it_stores_its_writes_is_named(tmp_path):
    with Stub(tmp_path, "linger-controller0") as stub:
        (pid,) = stub.pids("controller")
        stub.process.terminate()
        eventually(lambda: stub.events("stopping controller"))
        os.kill(pid, signal.SIGKILL)
        stub.process.wait(60)
        assert "controller rank 0 was killed by SIGKILL" in stub.log


@pytest.mark.slow
def test_an_actor_that_does_not_stop_is_killed_at_its_deadline(tmp_path):
    with Stub(tmp_path, "linger-scheduler0") as stub:
        assert stub.stop() == 0
        assert "scheduler 0 did not stop within 5 s" in stub.log
        assert stub.events("stopped controller")


@pytest.mark.parametrize("stage", ["importing", "loading"])
def test_a_signal_during_the_start_leaves_nothing(tmp_path, stage):
    stub = Stub(tmp_path, "dawdle-scheduler0")
    stub.spawn()
    eventually(lambda: "starting" in stub.log if stage == "importing" else stub.events("start scheduler"))
    traces = stub.traces()
    assert stub.stop() == 0
    assert "Traceback" not in stub.log
    assert_gone(*traces)


def test_sigkill_of_the_supervisor_leaves_no_orphan_not_even_a_frozen_one(tmp_path):
    with Stub(tmp_path) as stub:
        processes, run_folder = stub.traces()
        os.kill(stub.pids("scheduler")[0], signal.SIGSTOP)
        stub.process.kill()
        eventually(lambda: not any(map(alive, processes)))
        assert not run_folder.exists()


@pytest.mark.parametrize(
    ("fault", "ranks", "line"),
    [
        ("refuse-controller0", 1, "the pools need more memory than there is"),
        ("refuse-controller1", 2, "controller rank 1 failed: the pools need more memory than there is"),
        ("die-scheduler1", 2, "scheduler rank 1 was killed by SIGKILL (by a person, or for lack of memory)"),
    ],
)
def test_a_failure_during_the_start_ends_it_with_one_line(tmp_path, fault, ranks, line):
    stub = Stub(tmp_path, fault, "dawdle-scheduler0", tp_size=ranks)
    assert stub.fail_to_start() == f"kvtier serve: {line}", stub.log
    assert "Traceback" not in stub.log


def test_a_message_longer_than_the_sockets_buffer_arrives_whole(tmp_path):
    assert Stub(tmp_path, "ramble-controller0").fail_to_start().endswith("word and an end")


def test_a_taken_port_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} on 127.0.0.1 is already in use" in Stub(tmp_path, port=port).fail_to_start()


def test_half_of_torchruns_variables_are_named(tmp_path):
    assert "but RANK is not" in Stub(tmp_path, env={"TORCHELASTIC_RUN_ID": "left over"}).fail_to_start()


def test_a_missing_model_and_an_impossible_split_are_named(tmp_path):
    missing = Stub(tmp_path, "real-reader", model_path=tmp_path / "nowhere")
    assert "nowhere' is not a folder" in missing.fail_to_start()
    assert "--tp-size 3 cannot split" in Stub(tmp_path, "real-reader", tp_size=3).fail_to_start()


@pytest.mark.slow
def test_a_long_temporary_folder_does_not_make_socket_paths_too_long(tmp_path):
    (deep := tmp_path / ("d" * 100)).mkdir()
    with Stub(tmp_path, env={"TMPDIR": str(deep)}) as stub:
        assert len(stub.seen("controller0")["endpoint"]) < 100
