"""The S3 backend on its real client, against a server whose answers the test chooses."""

import os
import random
import socket
import struct
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kvtier.backends import BackendError, Context
from kvtier.backends.registry import open_backend
from support.store_servers import client, free_ports
from support.stores import chain, fetch, keys_of


class EmptyBucket(BaseHTTPRequestHandler):
    """It can be listed. All else is a 404, and a put's comes only once `may_put` is set."""

    def do_GET(self):
        self.server.tokens.append(self.headers["x-amz-security-token"])
        self.answer(*((200, b"<ListBucketResult/>") if "list-type" in self.path else (404, b"")))

    do_HEAD = do_GET

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.is_putting.set()
        self.server.may_put.wait()
        self.answer(404, b"<Error><Code>NoSuchBucket</Code></Error>")

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)


class FlakyBucket(EmptyBucket):
    """It keeps objects, but lets the server's `fails(path)` choose requests for its `fault`."""

    def do_GET(self):
        if "list-type" in self.path:
            self.answer(200, b"<ListBucketResult/>")
        elif not self.has_failed():
            value = self.server.objects[self.path]
            self.send_response(200)
            self.send_header("Content-Length", len(value))
            self.send_header("ETag", '"1"')
            self.end_headers()
            self.wfile.write(value if self.command == "GET" else b"")

    do_HEAD = do_GET

    def do_PUT(self):
        value = self.rfile.read(int(self.headers["Content-Length"]))
        if not self.has_failed():
            self.server.objects[self.path] = value
            self.send_response(200)
            self.send_header("Content-Length", 0)
            self.send_header("ETag", '"1"')
            self.end_headers()

    def has_failed(self):
        if not self.server.fails((self.command, self.path)):
            return False
        if self.server.fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.rfile.close()
            self.connection.close()
        elif self.server.fault != "close":
            self.answer(self.server.fault, b"")
        return True

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    client("obstore")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), EmptyBucket) as server:
        server.url, server.tokens = f"http://127.0.0.1:{server.server_port}", []
        server.is_putting, server.may_put = threading.Event(), threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.may_put.set()
        server.shutdown()


def opened(**options):
    keys = {"bucket": "kv", "access_key_id": "test", "secret_access_key": "hunter2"}
    return closing(open_backend("s3", keys | options, Context()))


def test_a_put_that_hangs_holds_up_no_read_and_a_lost_bucket_is_an_error(server):
    values = chain("a", 1, length=10)
    with opened(endpoint=server.url, connections=1, timeout_s=30) as store, ThreadPoolExecutor(1) as thread:
        put = thread.submit(store.put, values)
        assert server.is_putting.wait(30)
        assert store.exists(keys_of(values)) == fetch(store, values) == [False, False]
        assert not put.done()
        server.may_put.set()
        with pytest.raises(BackendError, match="NoSuchBucket"):
            put.result()


@pytest.mark.parametrize("fault", [503, 500, 429, "close", "reset"])
def test_a_request_that_fails_several_times_is_retried(server, fault):
    failures = Counter()
    server.RequestHandlerClass, server.objects, server.fault = FlakyBucket, {}, fault
    server.fails = lambda request: failures.update([request]) or failures[request] <= 4
    values = chain("a", 2, length=10)
    with opened(endpoint=server.url, timeout_s=30) as store:
        assert all(store.put(values) + store.exists(keys_of(values)) + fetch(store, values))
    assert set(failures.values()) == {5}


def test_no_batch_fails_when_one_request_in_twenty_does(server):
    choose = random.Random(0)
    server.RequestHandlerClass, server.objects, server.fault = FlakyBucket, {}, 503
    server.fails = lambda request: choose.random() < 0.05
    with opened(endpoint=server.url, connections=4, timeout_s=30) as store:
        for name in range(32):
            values = chain(name, 32, length=10)
            assert all(store.put(values) + fetch(store, values))


@pytest.mark.parametrize(("fault", "is_retried"), [(503, True), ("reset", True), (403, False)])
def test_retries_end_with_the_cause(server, fault, is_retried):
    requests = []
    server.RequestHandlerClass, server.fault = FlakyBucket, fault
    server.fails = lambda request: requests.append(request) or True
    with opened(endpoint=server.url, timeout_s=1) as store, pytest.raises(BackendError, match=server.url):
        store.put(chain("a", 1, heads=1, length=10))
    assert (len(requests) > 1) == is_retried


@pytest.mark.parametrize("variable", ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"])
def test_the_endpoint_comes_from_the_option_or_else_from_a_variable(server, variable, monkeypatch):
    for url, options in (server.url, {}), (f"http://127.0.0.1:{free_ports(1)[0]}", {"endpoint": server.url}):
        monkeypatch.setenv(variable, url)
        with opened(**options) as store:
            assert store.info() == {"location": f"{server.url}/kv"}
    assert len(server.tokens) == 2


def test_a_variables_token_goes_only_with_its_own_keys(server, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "other")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "theirs")
    for options in ({}, {"session_token": "ours"}, {"secret_access_key": None}):
        with opened(endpoint=server.url, **options):
            pass
    assert server.tokens == [None, "ours", "theirs"]


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("access_key_id", "hunter2\n", "no line break"),
        ("session_token", "hunter2\n", "no line break"),
        ("region", "us-east-1\n", "a name of letters"),
        ("bucket", "s3://kv", "a name of letters"),
        ("endpoint", "http://127.0.0.1:99999", "invalid port"),
        ("endpoint", "127.0.0.1:1", "valid URL"),
        ("endpoint", "http://user:hunter2@127.0.0.1:1", "expected http[s]://HOST"),
    ],
)
def test_a_bad_option_is_named_before_the_client_can_panic(server, name, value, words):
    with pytest.raises(BackendError, match=f"option '{name}'") as caught:
        opened(**{"endpoint": server.url, name: value})
    assert words in str(caught.value) and "hunter2" not in str(caught.value)
