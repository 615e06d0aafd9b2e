"""Large replies: their pieces, the memory that those leave from, and the copies that bypass the cache."""

import contextlib
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paramhub as ph
from paramhub._core.spec import NO_RULE, InitSpec, TableSpec
from paramhub._protocol.queries import PIECE, Collect, Reply
from paramhub._server import outbox
from paramhub._store import moves
from paramhub._store.reading import Piece, TableReader
from paramhub._store.table import TableShard
from paramhub._transport import link
from paramhub._transport.channel import Channel
from paramhub._transport.memory import Buffer, ClientMemory, Memory


@pytest.fixture
def channels():
    """A server's and a client's end, with buffers that hold more than an outbox's ring if the system allows it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for option in (socket.SO_RCVBUF, socket.SO_SNDBUF):
            listener.setsockopt(socket.SOL_SOCKET, option, 2**24)
        with socket.create_connection(listener.getsockname()) as near, listener.accept()[0] as far:
            near.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**24)
            yield Channel(far), Channel(near)


def cut(values, most, rng):
    """Pieces of uneven sizes, as rows of several dims give."""
    edges = [0]
    while edges[-1] < len(values):
        edges.append(min(edges[-1] + rng.choice([most, rng.integers(1, most)]), len(values)))
    return [Piece(len(part), lambda out, part=part: np.copyto(out, part)) for part in np.split(values, edges[1:-1])]


def pass_on(box, client, outputs, most=PIECE // 4):
    """Sends outputs in pieces, and returns what a link makes of them."""
    rng, reader = np.random.default_rng(0), link.Link.__new__(link.Link)
    reader._channel, reader.shares = client, False
    request = link.ShardRequest(0, Collect(), outputs=[Buffer(np.empty_like(values)) for values in outputs])
    parts = [(np.empty(values.nbytes, np.uint8), cut(values, most, rng), True) for values in outputs]
    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(box.send, Reply(streamed=list(range(len(outputs)))), parts)
        reader.receive(request)
        sending.result()
    return [each.array for each in request.outputs]


@pytest.mark.parametrize(("nearby", "most"), [(True, 9_000), (True, PIECE // 4), (True, PIECE), (False, PIECE // 4)])
def test_a_slow_reader_gets_every_piece_as_it_was_made(channels, nearby, most, monkeypatch):
    monkeypatch.setattr(outbox, "is_nearby", lambda _: nearby)
    (server, client), rng = channels, np.random.default_rng(0)
    box, receive_into = outbox.Outbox(server, outbox.Rings(), lambda piece, out: piece.fill(out)), client.receive_into
    monkeypatch.setattr(client, "receive_into", lambda array: (time.sleep(0.002), receive_into(array)))
    replies = [PIECE // 4], [PIECE], [PIECE + 1], [20_001] * 150, [5 * PIECE + 3, 17_000, PIECE - 1], [200_000]
    with mock.patch("os.sendfile", wraps=os.sendfile) as sendfile:
        for sizes in replies:
            outputs = [rng.random(size, np.float32) for size in sizes]
            assert all(map(np.array_equal, pass_on(box, client, outputs, most), outputs))
            client.send_array(np.ones(1, np.uint8))  # No receipt may be left over before the next request.
            server.receive_into(following := np.empty(1, np.uint8))
            assert following == 1
    assert sendfile.called == (nearby and most > 9_000)


@pytest.mark.parametrize("cause", ["all in use", "short of memory"])
def test_a_reply_that_gets_no_ring_is_copied(channels, cause, monkeypatch):
    (server, client), rings, values = channels, outbox.Rings(), np.arange(2 * PIECE, dtype=np.float32)
    with contextlib.ExitStack() as others:
        if cause == "all in use":
            while others.enter_context(rings.lend(16)):
                pass
        else:
            monkeypatch.setattr(outbox.memory, "is_plentiful", lambda: False)
        (received,) = pass_on(outbox.Outbox(server, rings, lambda piece, out: piece.fill(out)), client, [values])
    assert np.array_equal(received, values)
    assert os.fstat(rings.descriptor).st_blocks == 0


def test_a_ring_is_kept_for_the_next_reply_unless_its_connection_has_failed(channels):
    (server, client), rings, values = channels, outbox.Rings(), np.ones(PIECE, np.float32)
    box = outbox.Outbox(server, rings, lambda piece, out: piece.fill(out))
    sizes = {(pass_on(box, client, [values]), os.fstat(rings.descriptor).st_blocks)[1] for _ in range(3)}
    assert len(sizes) == 1
    assert 0 not in sizes
    client.close()
    with pytest.raises(ConnectionError):
        box.send(Reply(streamed=[0]), [(values.view(np.uint8), [Piece(PIECE, lambda out: None)], True)])
    assert os.fstat(rings.descriptor).st_blocks == 0


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 12)), min_size=1, max_size=5), st.integers(9, 40))
def test_the_pieces_of_a_read_are_full_and_make_up_the_whole(shapes, most):
    specs = [TableSpec(str(k), dim, NO_RULE, "mean", InitSpec("normal", 0, 1), 0) for k, (dim, _) in enumerate(shapes)]
    reader = TableReader([TableShard(spec, 0, 1) for spec in specs], [False] * len(specs))
    ids = np.arange((counts := np.array([count for _, count in shapes])).sum())
    reader.read(counts, ids, whole := np.empty(reader.values_for(counts, ids), np.float32))
    pieces, parts = reader.pieces(counts, ids, most), []
    for piece in pieces:
        piece.fill(part := np.empty(piece.size, np.float32))
        parts.append(part)
    assert np.array_equal(np.concatenate(parts), whole)
    assert all(most - 9 < piece.size <= most for piece in pieces[:-1])
    assert pieces[-1].size <= most


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_large_pull_of_tables_and_tensors_gives_each_its_own_values(transport, monkeypatch):
    monkeypatch.setattr(moves, "CACHE_BYTES", 2**20)
    rng, ids, sizes = np.random.default_rng(0), np.arange(40_000), (3_000_001, 5, 17_000, 300_000)
    with ph.Cluster(workers=1, servers=1, transport=transport) as cluster, cluster.connect() as worker:
        tables = [worker.table(f"t{dim}", dim, ph.rules.Add(), ph.init.Zeros()) for dim in (1, 48, 3)]
        tensors = [worker.tensor(f"w{size}", np.zeros(size), ph.rules.Add()) for size in sizes]
        grads = [rng.random((len(ids), table.dim), np.float32) for table in tables]
        grads += [rng.random(size, np.float32) for size in sizes]
        for step in (1, 2):
            for table, grad in zip(tables, grads, strict=False):
                table.push(ids, grad)
            for tensor, grad in zip(tensors, grads[len(tables) :], strict=True):
                tensor.push(grad)
            worker.step()
            pulled = worker.pull(*((table, ids) for table in tables), *tensors)
            assert all(np.array_equal(got, step * grad) for got, grad in zip(pulled, grads, strict=True))
        tensors[0].assign(grads[len(tables)])
        unaligned = np.zeros(4 * sizes[0] + 1, np.uint8)[1:].view(np.float32)  # as from np.memmap with an offset
        assert np.array_equal(tensors[0].pull(out=unaligned), grads[len(tables)])


@pytest.mark.parametrize("to_zero", [False, True])
@given(st.lists(st.floats(width=32) | st.just(-0.0), max_size=70), st.integers(0, 16))
def test_a_copy_past_the_cache_has_the_bits_of_any_other(to_zero, values, offset):
    source, target = np.array(values, np.float32), np.full(100, 7, np.float32)
    expected = target.copy()
    with np.errstate(invalid="ignore"):
        expected[offset : offset + len(source)] = source + np.float32(0) if to_zero else source
    assert moves.past_cache(source, target[offset : offset + len(source)], to_zero) == np.isfinite(source).all()
    assert target.tobytes() == expected.tobytes()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_one_value_that_is_not_finite_is_noticed_at_any_place(bad):
    largest = np.full(39, np.finfo(np.float32).max)  # Rows go by 16 values at a time, then by 4, and then by 1.
    assert moves.add(largest, np.empty_like(largest), True)
    for place in range(len(largest)):
        spoiled = np.where(np.arange(len(largest)) == place, np.float32(bad), largest)
        assert not moves.add(spoiled, np.empty_like(largest), True)
        assert not moves.past_cache(spoiled, np.empty_like(largest), True)


def test_shared_buffers_keep_their_values_as_their_region_moves_to_huge_pages():
    memory, rng, taken = Memory(share=True), np.random.default_rng(0), []
    region, seen = memory.region(), ClientMemory(os.dup(memory.descriptor))
    for size in (10, 2**19, 2**19 - 65, 1, 2**21, 2**20, 5 * 2**20):
        (buffer := region.take(size, np.dtype(np.uint8))).array[:] = values = rng.integers(256, size=size)
        taken.append((buffer, seen.view(buffer.address, size), values))
    for buffer, view, values in taken:
        assert np.array_equal(buffer.array, values)
        assert np.array_equal(view, values)
    region.release()
    assert os.fstat(memory.descriptor).st_blocks == 0
