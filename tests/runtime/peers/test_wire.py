"""Whatever bytes arrive, a peer's reader gives the message that was sealed, or nothing."""

import math
from random import Random

import msgpack
import pytest
import zmq

from kvtier.runtime import Cache, KVSpec
from kvtier.runtime.core.peers import Find, Found, Lend, Prefill, Release, Sent, Share, Terms
from kvtier.runtime.peers import wire
from kvtier.runtime.peers.shares import page_bytes, pieces, share_of
from kvtier.runtime.peers.wire import BadFrame, Frame, Session
from support.engine import SPEC, assert_idle, config, serve
from support.peering import endpoints, key_file, wait_reachable

KEY, TERMS = bytes.fromhex("7" * 64), Terms(math.inf, False, "")
MESSAGES = [
    Find(1, TERMS, bytes(64), 1, False, "room", True),
    Lend(2, TERMS, bytes(32), 0, Share(0, 2, 0, 2, 128), (b"agent", 1 << 40)),
    Release("room"),
    Found(1, 3, Prefill.RUNNING, 4, (("", 9, Share(0, 1, 0, 1, 8)),)),
    Sent(2, 1, 0.5),
]


def sessions():
    return Session(KEY, b"a" * 16, b"b" * 16), Session(KEY, b"b" * 16, b"a" * 16)


def damaged(random, frame):
    at = random.randrange(len(frame))
    flipped = frame[:at] + bytes([frame[at] ^ 1 << random.randrange(8)]) + frame[at + 1 :]
    return memoryview(random.choice([flipped, frame[:at], frame + b"\0", random.randbytes(at)]))


def test_a_message_opens_once_undamaged_and_only_at_the_other_end():
    random, (near, far) = Random(0), sessions()
    for message in random.choices(MESSAGES, k=2000):
        frame = near.seal(message)
        for session, bad in ((far, damaged(random, frame)), (near, frame), (Session(KEY, b"c", b"a"), frame)):
            with pytest.raises(BadFrame):
                session.open(memoryview(bad))
        assert far.open(memoryview(frame)) == message
        with pytest.raises(BadFrame):
            far.open(memoryview(frame))


def test_a_piece_is_sealed_and_opens_only_in_its_place():
    random, (near, far) = Random(1), sessions()
    for number in range(500):
        data = random.randbytes(random.randint(16, 200))
        frame, opened = memoryview(bytearray(len(data) + wire.ADDED_BYTES)), memoryview(bytearray(len(data)))
        near.seal_piece(5, number, memoryview(data), frame)
        assert data[:16] not in bytes(frame)
        for bad in ((5, number, damaged(random, bytes(frame))), (6, number, frame), (5, number + 1, frame)):
            with pytest.raises(BadFrame):
                far.open_piece(*bad, opened)
        far.open_piece(5, number, frame, opened)
        assert opened == data


def test_the_pieces_of_all_ranks_fill_a_share_exactly():
    random = Random(2)
    for _ in range(200):
        spec = KVSpec.mha(random.choice([4, 6]), random.choice([1, 2, 4]), 2, "uint8")
        splits = [(random.choice([1, 2, 4]), random.choice([1, 2, 3])) for _ in range(2)]
        theirs, ours = ([spec.shard(rank, tp, pp) for rank in range(tp * pp)] for tp, pp in splits)

        def page(share):
            heads, layers = range(share.heads), range(share.layers)
            cells = [
                (share.first_head + head, share.first_layer + layer) for head in heads for layer in layers
            ]
            return [(*cell, at) for cell in cells for at in range(share.cell_bytes)]

        target = share_of(ours, random.randrange(len(ours)), 3)
        filled = [None] * page_bytes(target)
        for source in (share_of(theirs, rank, 3) for rank, each in enumerate(theirs) if not each.replica):
            for at, to, size in pieces(source, target):
                assert not any(filled[to : to + size])
                filled[to : to + size] = page(source)[at : at + size]
        assert filled == page(target)


def test_a_cache_outlives_any_frames_with_or_without_the_key(tmp_path):
    random, (endpoint,), tokens = Random(3), endpoints(1), list(range(41))
    settings = {"peer_key_file": key_file(tmp_path), "hicache_storage_backend": "none"}
    with (
        Cache(SPEC, config(tmp_path, peer_endpoint=endpoint, **settings), model_id="m") as lender,
        zmq.Context() as context,
        context.socket(zmq.DEALER) as socket,
    ):
        serve(lender, tokens)
        socket.linger, socket.rcvtimeo = 0, 30_000
        socket.connect(endpoint)
        socket.send(wire.greeting(Frame.HELLO, bytes(32), bytes(16)))
        assert socket.recv() == bytes([Frame.REFUSED])
        socket.send(wire.greeting(Frame.HELLO, KEY, own := bytes(16)))
        session = Session(KEY, own, wire.proven_nonce(memoryview(socket.recv()), Frame.WELCOME, KEY, own))
        tree = lender._controller._core.state.tiers.tree
        hashes = next(iter(tree.root.children.values())).hashes
        odd = [-1, 0, 1, 2**63, 1.5, math.nan, None, "", b"", hashes, hashes[:33], [], [0] * 5, [2**40] * 5]
        odd += [[-(2**40), 2**41, -1, 9, 128], [math.nan, True, ""]]
        sound = [
            Find(0, TERMS, hashes, 0, True),
            Lend(0, TERMS, hashes, 0, Share(0, 2, 0, 2, 128)),
            *MESSAGES,
        ]
        for ticket in range(1500):
            message = random.choice(sound)
            fields = vars(message) | {"ticket": ticket, random.choice([*vars(message)]): random.choice(odd)}
            header, nonce = session._next(Frame.MESSAGE)
            frame = header + session._sealer.encrypt(
                nonce, msgpack.packb((type(message).__name__, fields)), header
            )
            socket.send(frame if random.random() < 0.8 else damaged(random, frame))
        socket.send(session.seal(Find(2**62, TERMS, hashes, 0)))
        while (frame := socket.recv())[0] != Frame.MESSAGE or session.open(memoryview(frame)).ticket != 2**62:
            pass
        assert_idle(lender)
        with Cache(SPEC, config(tmp_path, peers=[endpoint], **settings), model_id="m") as reader:
            wait_reachable(reader.stats)
            assert serve(reader, tokens) == (0, 0, 40)
