"""Framing, the token and the limits, on real sockets."""

import contextlib
import resource
import socket
import threading
from unittest import mock

import msgspec
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import paramhub as ph
from paramhub._client import links
from paramhub._core import limits
from paramhub._core.settings import ClusterConfig
from paramhub._core.spec import InitSpec, TableSpec
from paramhub._protocol import control, entries, queries, values
from paramhub._protocol.shard_map import ServerAddress, ShardMap
from paramhub._transport import sockets
from paramhub._transport.channel import Channel, frame, parse
from paramhub._transport.credentials import Credentials
from paramhub._transport.endpoint import Endpoint, call_once
from paramhub._transport.sockets import dial, split_address

requests, replies = msgspec.msgpack.Decoder(queries.Request), msgspec.msgpack.Decoder(queries.Reply)
names, counts = st.text("ab/é😀\0", min_size=1, max_size=20), st.integers(0, 2**63 - 1)
sections = st.lists(
    st.builds(queries.Section, st.lists(names, max_size=3).map(tuple), st.binary(max_size=24)), max_size=2
)
any_query = st.one_of(
    st.builds(queries.Contains, names),
    st.builds(queries.Stage, counts, st.builds(queries.Step, sections)),
    st.builds(queries.Read, sections, st.lists(st.tuples(names, counts, st.just(8)), max_size=3), counts),
)


@settings(max_examples=40)
@given(
    st.lists(st.tuples(any_query, st.lists(st.sampled_from([0, 1, 77, 2100]), max_size=3)), max_size=4),
    st.sampled_from([3, 100, 9000]),
)
def test_messages_and_arrays_arrive_however_the_stream_is_cut(messages, piece):
    sent = [(queries.Request(1, 0, query, [], []), [np.arange(size) for size in sizes]) for query, sizes in messages]
    stream = b"".join(frame(request) + b"".join(map(bytes, data)) for request, data in sent)

    class Trickle:
        left = memoryview(stream)

        def recv(self, most):
            data, self.left = self.left[: min(most, piece)], self.left[min(most, piece) :]
            return bytes(data)

        def recv_into(self, buffer, *_):
            data = self.recv(len(buffer))
            buffer[: len(data)] = data
            return len(data)

        def close(self):
            pass

    channel = Channel(Trickle())
    for request, data in sent:
        assert channel.receive(requests) == request
        for array in data:
            channel.receive_into(received := np.empty_like(array))
            assert np.array_equal(received, array)
    with pytest.raises(ConnectionError):
        channel.receive(requests)


@given(any_query, st.data())
def test_an_altered_message_is_valid_or_refused(query, data):
    body = bytearray(frame(queries.Request(1, 0, query, [(0, 8)], []))[4:])
    body[data.draw(st.integers(0, len(body) - 1))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(ConnectionError):
        request = parse(requests, body)
        assert request.need >= 0
        assert all(size >= 0 for _, size in request.inputs + request.outputs)


@settings(max_examples=40)
@given(
    st.recursive(st.integers(-(2**63), 2**63) | st.floats(allow_nan=False) | names, st.lists, max_leaves=8),
    arrays.arrays(
        st.sampled_from(["?", "i1", ">i4", "u8", "f2", "f4", "f8", "c8", "S2"]),
        arrays.array_shapes(min_dims=0, min_side=0, max_side=2),
    ),
)
def test_values_come_back_as_they_went(value, array):
    same, copy = values.decode(values.encode([value, array]))
    assert same == value
    assert (copy.dtype, copy.shape, copy.tobytes()) == (array.dtype, array.shape, array.tobytes())


@pytest.mark.parametrize("scale", [1e300, float("nan"), -1.0])
def test_an_initialiser_that_overflows_is_refused(scale):
    """Found by tools/fuzz.py."""
    spec = TableSpec("t", 2, ph.rules.Add()._spec, "sum", InitSpec("normal", 0.0, scale), 0)
    with pytest.raises(ConnectionError, match="scale"):
        parse(requests, frame(queries.Request(0, 0, queries.Stage(1, queries.Create(spec)), [], []))[4:])


def addresses(cluster):
    return [cluster.address, cluster._driver.membership.wait_for_servers().servers[0].tcp]


def test_a_stranger_gets_nothing(shared_cluster):
    with pytest.raises(ph.AuthenticationError, match="another token"):
        ph.connect(shared_cluster.address, token="guess")
    for address in addresses(shared_cluster):
        for credentials, privileged in [
            (Credentials(""), False),
            (Credentials("", b""), True),
            (Credentials("", shared_cluster.token.encode()), True),
        ]:
            with pytest.raises(ph.AuthenticationError):
                dial(address, credentials, 60, privileged)
        with socket.create_connection(split_address(address)) as stranger, contextlib.suppress(ConnectionResetError):
            stranger.sendall(frame(control.Call((0, 0, 0), control.GetStatus())) * 5)
            assert stranger.recv(100) == b""


def test_the_token_does_not_give_the_drivers_rights(shared_cluster, tmp_path):
    endpoint = Endpoint(shared_cluster.address, Credentials(shared_cluster.token))
    assert len(call_once(endpoint, control.GetStatus(), control.Status).servers) == 2
    for command in (control.SaveModel(str(tmp_path)), entries.Publish("key", b"code", "", b"")):
        with pytest.raises(ph.AuthenticationError, match="only the driver"):
            call_once(endpoint, command, control.Reached)


def test_servers_ignore_code_that_is_not_signed(shared_cluster, worker, name):
    @ph.function(merge=sum)
    def count(ids, rows):
        return len(ids)

    tensor = worker.tensor(name, [1, 2], ph.rules.Add())
    shared_cluster._driver.call(entries.Publish(count.key, b"no pickle", "", bytes(32)), control.Reached)
    assert tensor.compute(count) == 2


def test_idle_strangers_keep_nobody_out(shared_cluster, name):
    with contextlib.ExitStack() as strangers:
        for address in addresses(shared_cluster):
            idle = [strangers.enter_context(socket.create_connection(split_address(address))) for _ in range(300)]
            assert idle[0].recv(1) == b""  # the oldest was closed
            dial(address, Credentials(shared_cluster.token), 60).close()
        with shared_cluster.connect() as worker:
            assert worker.tensor(name, 3, ph.rules.Add()).pull() == 3


def test_a_peer_that_is_not_paramhub():
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def answer():
            with listener.accept()[0] as caller:
                caller.recv(100)
                caller.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

        threading.Thread(target=answer).start()
        with pytest.raises(ph.AuthenticationError, match="does not answer as paramhub"):
            ph.connect(f"127.0.0.1:{listener.getsockname()[1]}", token="any")


def test_requests_past_a_limit_are_refused_under_a_memory_cap():
    with ph.Cluster(workers=1) as cluster, cluster.connect() as worker:
        table = worker.table("t", 4, ph.rules.Add())
        table.pull([1])
        server = psutil.Process(cluster.status().servers[0].pid)
        server.rlimit(resource.RLIMIT_AS, (server.memory_info().vms + 2**30,) * 2)
        for address in addresses(cluster):
            channel = dial(address, Credentials(cluster.token), 60)
            channel.socket.sendall((limits.HEADER_BYTES + 1).to_bytes(4, "little"))
            assert channel.socket.recv(1) == b""
        channel = dial(address, Credentials(cluster.token), 60)
        channel.send(queries.Attach(0, 0, 0))
        read = queries.Read([queries.Section(("t",), np.array([2]).tobytes(), zeros=(False,))], [])
        for outputs, text in [
            ([(-1, 2**50)], "past the limit"),
            ([(-1, 2**35)], "no memory"),
            ([(0, 16)], "not shared"),
        ]:
            channel.send(queries.Request(0, 0, read, [(-1, 0)], outputs))
            assert text in channel.receive(replies).failure.text
        for ids, text in [(2, "another dim"), (1, "do not add up")]:
            channel.send(queries.Request(0, 0, read, [(-1, 8 * ids)], [(-1, 16)]), [np.arange(ids)])
            assert text in channel.receive(replies).failure.text
        table.push([1], [[1, 2, 3, 4]])
        worker.step()
        assert table.pull(1).tolist() == [1, 2, 3, 4]


def test_a_client_that_was_frozen_after_a_broken_link_tries_again_before_it_reports_the_server(monkeypatch):
    config, now = ClusterConfig(1, 2, ph.BSP(), 0, "tcp", 10.0, None, 2), [0.0]
    addresses = {index: ServerAddress(f"host:{index}", "") for index in (0, 1)}
    member = mock.Mock(config=config)
    member.view.map = member.wait_for_servers.return_value = msgspec.structs.replace(
        ShardMap.first(config), servers=addresses
    )
    member.view.wait_for.side_effect = lambda *_: now.append(
        now[-1] + 7
    )  # The process sleeps through most of the timeout.
    monkeypatch.setattr(links, "time", mock.Mock(monotonic=lambda: now[-1]))
    client = links.Links(member, None, lambda: None, mock.Mock(side_effect=ConnectionResetError))
    for reports in (0, 0, 1):  # The second failure makes the client probe the other servers.
        with pytest.raises(links.Again):
            client.send([((0, 0), None)], 0)
        assert member.call.call_count == reports


@pytest.mark.parametrize(
    ("system", "nearby", "chosen"), [("bbr", 10**6, "reno"), ("bbr", 0, "bbr"), ("cubic", 10**6, "cubic")]
)
def test_only_bbr_is_replaced_and_only_on_a_short_path(system, nearby, chosen, monkeypatch):
    monkeypatch.setattr(sockets, "_NEARBY", nearby)
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()) as sock:
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, system.encode())
        except OSError:
            pytest.skip(f"this system does not offer {system}")
        sockets._tune(sock)
        assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).rstrip(b"\0") == chosen.encode()
