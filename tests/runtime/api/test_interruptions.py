"""Signal handlers, finalizers, forks and exits, which come at any point of a program."""

import contextlib
import gc
import os
import random
import signal
import socket
import subprocess
import sys
import threading

import pytest
import torch

from kvtier.runtime import Cache, CacheError
from kvtier.runtime.core.state import CoreState
from kvtier.runtime.store.lanes import GuardedLane
from support.cluster import eventually, prompt
from support.engine import SPEC, assert_idle, config, forget, forward, serve

A, B = prompt(33), prompt(17, seed=1)


@contextlib.contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


@contextlib.contextmanager
def at_line(count, action):
    """Calls `action` before the `count`th line that this thread runs of the runtime. Yields those run."""
    lines = []

    def trace(frame, event, _):
        if not frame.f_globals["__name__"].startswith(("kvtier.runtime", "kvtier.actors")):
            return None
        if event == "line":
            lines.append(frame.f_code.co_name)
            if len(lines) == count:
                action()
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(before)


def request(cache, tokens, leases):
    """One request that makes each kind of call. Its lease is added to `leases`."""
    done, asking = threading.Event(), cache.wait_set()
    done.set()
    with cache.batch():
        leases.append(lease := cache.open(tokens[:9]))
        lease.admit(len(tokens))
    asking.add(lease)
    asking.wait()
    forward(cache, tokens, lease.cached_tokens, lease.pages)
    lease.commit(tokens[:13])
    lease.commit(tokens, after=done)
    lease.close()
    cache.drain()


def places(cache, count):
    """Some of the numbers of the lines that a request runs."""
    with at_line(0, None) as lines:
        request(cache, B, [])
    return random.Random(0).sample(range(1, len(lines)), count)


def interrupt():
    signal.raise_signal(signal.SIGINT)


def test_a_keyboard_interrupt_at_any_line_leaves_the_cache_whole(make_cache):
    cache, interrupted = make_cache(), 0
    with handling(signal.SIGINT, signal.default_int_handler):
        for place in places(cache, 60):
            tokens, leases = prompt(17, place), []
            try:
                with at_line(place, interrupt):
                    request(cache, tokens, leases)
            except KeyboardInterrupt:
                interrupted += 1
            for lease in leases or list(cache._connection.leases.values()):
                lease.close()
            serve(cache, tokens)
            assert sum(serve(cache, tokens)) == 16
    assert interrupted > 30
    assert_idle(cache)


@pytest.mark.parametrize("function", ["__enter__", "handle_held_signals", "__exit__", "run"])
def test_an_interrupt_at_the_entry_of_a_function_leaks_no_lease(make_cache, function):
    """That is where Python looks for signals, and no line has run there yet."""
    cache = make_cache()

    def trace(frame, *_):
        if frame.f_code.co_name == function and frame.f_globals["__name__"].startswith("kvtier"):
            sys.settrace(before)
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)

    with handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        lease, before = cache.open(A), sys.gettrace()
        sys.settrace(trace)
        with lease:
            pass
    assert cache.stats()["open_leases"] == 0


def test_a_handler_can_use_the_cache_at_any_line(make_cache):
    cache, found = make_cache(max_total_tokens=128), []
    serve(cache, A)
    with handling(signal.SIGTERM, lambda *_: found.append(sum(serve(cache, A)) + cache.drain())):
        for place in places(cache, 30):
            with at_line(place, lambda: signal.raise_signal(signal.SIGTERM)):
                request(cache, prompt(17, place), [])
    assert len(found) > 15 and set(found) == {32}


def test_a_close_in_a_handler_keeps_the_writes_of_the_commit_that_it_interrupts(make_cache):
    cache, stored = make_cache(), []
    other, transmit = make_cache(), cache._connection.transmit

    def handler(*_):
        cache._connection.transmit = transmit
        cache.close()
        assert signal.getsignal(signal.SIGTERM) is handler, "the program's own handler is back"
        stored.append(eventually(lambda: other.lookup(A)["storage"] == 32))
        sys.exit(0)

    with handling(signal.SIGTERM, handler), pytest.raises(SystemExit), cache.open(A) as lease:
        lease.admit(33)
        lease.wait()
        forward(cache, A, 0, lease.pages)
        cache._connection.transmit = lambda batch: (signal.raise_signal(signal.SIGTERM), transmit(batch))
        lease.commit(A)
    assert stored and serve(other, A) == (0, 0, 32)


def test_a_close_that_is_interrupted_goes_on(tmp_path):
    cache, step = Cache(SPEC, config(tmp_path), model_id="model"), threading.Event()
    with cache.open(A) as lease:
        lease.admit(33)
        lease.wait()
        forward(cache, A, 0, lease.pages)
        lease.commit(A, after=step)

    def interrupt_the_wait():
        eventually(lambda: cache._closed._wakers)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt_the_wait).start()
        cache.close()
    step.set()
    cache.close()
    with Cache(SPEC, config(tmp_path), model_id="model") as cache:
        assert serve(cache, A) == (0, 0, 32)


def test_an_exception_that_cannot_be_held_back_ends_the_client_before_it_does_harm(make_cache):
    """Here the controller has the commit's new tokens and the lease has not, and would send them again."""
    cache = make_cache()
    with cache, cache.open(A[:9]) as lease:
        lease.admit(33)
        lease.wait()
        lease._extend = lambda *_: sys.exit()
        with pytest.raises(SystemExit):
            lease.commit(A[:17])
        with pytest.raises(CacheError, match="cut short by SystemExit"):
            lease.commit(A)


def test_a_finalizer_can_commit_and_close_a_lease_at_any_line(make_cache):
    cache = make_cache(max_total_tokens=128)
    for place in places(cache, 30):
        abandoned = cache.open(tokens := prompt(17, -place))
        abandoned.admit(17)
        abandoned.wait()
        forward(cache, tokens, 0, abandoned.pages)

        def finalize(lease=abandoned, tokens=tokens):
            lease.commit(tokens)
            lease.close()

        with at_line(place, finalize) as lines:
            request(cache, prompt(17, place), [])
        if len(lines) < place:
            finalize()
        assert sum(serve(cache, tokens)) == 16
    assert_idle(cache)


def test_a_finalizer_in_the_core_is_refused_a_wait_and_can_close_the_cache(tmp_path, monkeypatch):
    cache, commit = Cache(SPEC, config(tmp_path), model_id="model"), CoreState.commit

    def finalize_and_commit(*arguments):
        for call in cache.stats, cache.drain, lambda: cache.open(B):
            with pytest.raises(CacheError, match="finalizer has interrupted"):
                call()
        cache.close()
        commit(*arguments)

    monkeypatch.setattr(CoreState, "commit", finalize_and_commit)
    serve(cache, A)
    monkeypatch.undo()
    eventually(lambda: cache._closed.ready)
    with Cache(SPEC, config(tmp_path), model_id="model") as cache:
        assert serve(cache, A) == (0, 0, 32)


def test_a_finalizer_on_a_worker_that_holds_a_lock_can_close_a_lease_and_the_cache(tmp_path, monkeypatch):
    cache, run_next = Cache(SPEC, config(tmp_path), model_id="model"), GuardedLane._run_next
    lease = cache.open(A)
    lease.admit(33)
    lease.wait()
    forward(cache, A, 0, lease.pages)

    def finalize_and_run(lane):
        with lane._lock:
            lease.close()
            cache.close()
        run_next(lane)

    monkeypatch.setattr(GuardedLane, "_run_next", finalize_and_run)
    lease.commit(A)
    eventually(lambda: cache._closed.ready, 20)
    monkeypatch.undo()
    with Cache(SPEC, config(tmp_path), model_id="model") as cache:
        assert serve(cache, A) == (0, 0, 32)


def test_a_programs_thread_that_is_named_after_kvtier_is_no_finalizer(make_cache):
    cache, hits = make_cache(), []
    thread = threading.Thread(target=lambda: hits.append(serve(cache, A)), name="kvtier-loop", daemon=True)
    thread.start()
    thread.join()
    assert hits == [(0, 0, 0)]


def test_a_forked_child_is_told_at_once_and_harms_nothing(make_cache):
    cache = make_cache()
    serve(cache, A)
    forget(cache)
    lease, asking = cache.open(B), cache.wait_set()
    lease.admit(17)
    lease.wait()
    holding, forked = threading.Event(), threading.Event()

    def hold_the_lock():
        with cache._connection.lock:
            holding.set()
            forked.wait()

    threading.Thread(target=hold_the_lock).start()
    holding.wait()
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            for call in lambda: cache.open(A), cache.stats, cache.drain, lease.wait, asking.wait:
                with pytest.raises(CacheError, match="forked process"):
                    call()
            with pytest.raises(CacheError, match="forked process"):
                lease.commit(B)
            if isinstance(cache, Cache) and sys.platform == "linux":
                assert not cache.layers[0][0].numpy().any(), "it keeps no copy of the parent's pool"
            lease.close()
            cache.close()
            gc.collect()
            os._exit(0)
        finally:
            os._exit(1)
    forked.set()
    assert os.waitpid(child, 0)[1] == 0
    assert cache.stats()["device"]["held"] == 20
    lease.close()
    assert serve(cache, A) == (0, 0, 32)
    assert serve(cache, B) == (0, 0, 0)


def test_a_new_cache_in_a_child_shares_the_store_after_the_parents_has_closed(tmp_path):
    ours, theirs = socket.socketpair()
    with Cache(SPEC, config(tmp_path), model_id="model") as cache:
        serve(cache, A)
        cache.drain()
        if (child := os.fork()) == 0:
            try:
                ours.close()
                torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
                with Cache(SPEC, config(tmp_path), model_id="model") as own:
                    theirs.send(bytes(serve(own, A)))
                    theirs.recv(1)
                    serve(own, B)
                    theirs.send(bytes([own.drain()]))
                    theirs.recv(1)
            finally:
                os._exit(0)
        theirs.close()
        assert ours.recv(3) == bytes((0, 0, 32))
    with ours:
        ours.send(b"x")
        assert ours.recv(1) == b"\0"
        with Cache(SPEC, config(tmp_path), model_id="model") as cache:
            assert serve(cache, B) == (0, 0, 16)
    os.waitpid(child, 0)


PROGRAM = """
import os, pathlib, sys, threading
from kvtier.runtime import Cache
from support.cluster import prompt
from support.engine import SPEC, config, forward, serve

class Engine:
    def __del__(self):
        self.lease.close()
        self.cache.close()

engine = Engine()
cache = engine.cache = Cache(SPEC, config(pathlib.Path(sys.argv[1])), model_id="model")
serve(cache, prompt(17, seed=1))
lease = engine.lease = cache.open(prompt(33))
if os.fork() == 0:
    sys.exit()
assert os.wait()[1] == 0
lease.admit(33)
lease.wait()
forward(cache, prompt(33), 0, lease.pages)
lease.commit(prompt(33), after=(step := threading.Event()))
timer = threading.Timer(0.2, step.set)
timer.daemon = True
timer.start()
"""


@pytest.mark.slow
def test_a_program_whose_child_exits_and_that_never_closes_keeps_its_writes(tmp_path):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-P", "-c", PROGRAM, tmp_path], env=env, capture_output=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (0, b"")
    with Cache(SPEC, config(tmp_path), model_id="model") as cache:
        assert (serve(cache, A), serve(cache, B)) == ((0, 0, 32), (0, 0, 16))
