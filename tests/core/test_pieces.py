"""Pushes that leave before their step, and replies that leave before their round is finished."""

import contextlib
import math
import os
import resource
import signal
import threading
from unittest import mock

import numpy as np
import psutil
import pytest
from support import in_threads, until

import paramhub as ph
from paramhub._client import uploader
from paramhub._client.adapter import WorkerAdapter
from paramhub._core.spec import BLOCK, TensorSpec
from paramhub._protocol import queries
from paramhub._server.state import ServerState
from paramhub._store.applying import RoundPlan
from paramhub._store.pushes import Pushes, tensor_pushes
from paramhub._store.tensor import TensorShard
from paramhub._transport.channel import Channel
from paramhub._transport.credentials import Credentials
from paramhub._transport.sealing import seal
from paramhub._transport.sockets import dial

SIZE = 700_001


@pytest.fixture
def sent(monkeypatch):
    """The bytes that have left in uploads, and with a `Stage`."""
    counts, send = {"early": 0, "late": 0}, Channel.send

    def counting(channel, message, arrays=()):
        send(channel, message, arrays)
        if isinstance(message, tuple) and isinstance(message[2], queries.Upload | queries.Stage):
            counts["early" if isinstance(message[2], queries.Upload) else "late"] += sum(each.nbytes for each in arrays)

    monkeypatch.setattr(Channel, "send", counting)
    monkeypatch.setattr(uploader, "_LEAST_LEAD", -math.inf)
    return counts


@pytest.fixture(scope="module")
def remote():
    with ph.Cluster(workers=1, servers=3, replicas=2, transport="tcp", balance_check=None) as cluster:
        yield cluster


def whole_numbers(rng, *shape):
    return rng.integers(-9, 10, shape).astype(np.float32)


def test_a_large_step_leaves_straight_from_the_workers_memory(remote, name, monkeypatch):
    monkeypatch.setattr(uploader, "_LEAST_LEAD", math.inf)
    rng, expected, ids = np.random.default_rng(0), 0, np.arange(30_000)
    with remote.connect() as worker, mock.patch("os.sendfile", wraps=os.sendfile) as sendfile:
        tensor = worker.tensor(name, np.zeros((30_000, 80)), ph.rules.Add())
        table = worker.table(f"{name} rows", 80, ph.rules.Add(), ph.init.Zeros())
        for _ in range(4):  # Each of the two buffers is used again, with no pull in between.
            sendfile.reset_mock()
            tensor.push(grad := whole_numbers(rng, 30_000, 80))
            table.push(ids, 2 * grad)
            worker.step()
            expected += grad
        assert sum(call.args[3] for call in sendfile.call_args_list) >= 4 * grad.nbytes
        assert np.array_equal(tensor.pull(), expected)
        assert np.array_equal(table.pull(ids), 2 * expected)


def test_pushes_leave_before_their_step_and_only_once(remote, sent, name):
    rng, ids = np.random.default_rng(0), np.arange(20_000)
    with remote.connect() as worker:
        tensor = worker.tensor(name, np.zeros(SIZE), ph.rules.Add())
        table = worker.table(f"{name} rows", 16, ph.rules.Add(), ph.init.Zeros())
        sent.update(late=0)
        tensor.push(values := whole_numbers(rng, SIZE))
        table.push(ids, rows := whole_numbers(rng, len(ids), 16))
        until(lambda: sent["early"] == 2 * (values.nbytes + rows.nbytes))
        assert not tensor.pull().any()
        worker.step()
        assert sent == {"early": 2 * (values.nbytes + rows.nbytes), "late": 2 * ids.nbytes}
        assert np.array_equal(tensor.pull(), values)
        assert np.array_equal(table.pull(ids), rows)


@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_pushes_offers_and_reads_gives_the_sums(remote, sent, name, seed):
    rng, sizes = np.random.default_rng(seed), (3, 90_000, SIZE, 2 * SIZE)
    wanted = [*(np.zeros(size, np.float32) for size in sizes), *np.zeros((2, 30_000, 16), np.float32)]
    with remote.connect() as worker:
        handles = [worker.tensor(f"{name} {size}", np.zeros(size), ph.rules.Add()) for size in sizes]
        handles += [worker.table(f"{name} rows {k}", 16, ph.rules.Add(), ph.init.Zeros()) for k in range(2)]

        def check(k):
            assert np.array_equal(handles[k].pull() if k < 4 else handles[k].pull(np.arange(30_000)), wanted[k])

        for _ in range(20):
            worker._router.uploader._rest = 0
            sums, offered, spoiled = [np.zeros_like(each) for each in wanted], {}, False
            for k in rng.permutation(4)[: rng.integers(3)]:
                WorkerAdapter(worker).offer(handles[k], offered.setdefault(k, whole_numbers(rng, sizes[k])))
            for k in [*rng.permutation(6)[: rng.integers(3, 7)], *rng.integers(6, size=int(rng.random() < 0.3))]:
                if k < 4:
                    grad = offered[k] if k in offered and rng.random() < 0.8 else whole_numbers(rng, sizes[k])
                    if rng.random() < 0.03:
                        grad[-1], spoiled = np.nan, True
                    handles[k].push(grad)
                    sums[k] += grad
                else:
                    ids = rng.integers(30_000, size=rng.choice([5, 40_000]))
                    handles[k].push(ids, grad := whole_numbers(rng, len(ids), 16))
                    np.add.at(sums[k], ids, grad)
                if rng.random() < 0.2:
                    check(rng.integers(6))
                elif rng.random() < 0.1:
                    worker.prefetch((handles[4], np.arange(29_999)), stale=True)
            if rng.random() < 0.1:
                worker.step(0)
            elif spoiled:
                with pytest.raises(ValueError, match="NaN"):
                    worker.step()
            else:
                worker.step()
                wanted = [old + new for old, new in zip(wanted, sums, strict=True)]
        for k in range(6):
            check(k)
    assert sent["early"] > 0 < sent["late"]


def test_a_worker_that_keeps_changing_its_pushes_stops_sending_them_early(remote, sent, name):
    with remote.connect() as worker:
        tensor, grad = worker.tensor(name, np.zeros(SIZE), ph.rules.Add()), np.ones(SIZE, np.float32)
        for _ in range(20):
            tensor.push(grad)
            worker._router.uploader.finish()
            tensor.push(grad)
            worker.step()
        assert (tensor.pull() == 40).all()
    assert sent["early"] == 3 * 2 * grad.nbytes  # in the steps 0, 2 and 8, to two replicas


@pytest.mark.parametrize("fault", ["kill", "freeze", "resize"])
def test_a_step_counts_once_whatever_becomes_of_its_uploads(sent, fault):
    grad = whole_numbers(np.random.default_rng(0), 8 * SIZE)
    with (
        ph.Cluster(1, 2, replicas=2, transport="tcp", timeout=4 if fault == "freeze" else 60) as cluster,
        cluster.connect() as worker,
    ):
        tensor, server = worker.tensor("w", np.zeros_like(grad), ph.rules.Add()), cluster.status().servers[0].pid
        if fault != "resize":
            os.kill(server, signal.SIGSTOP)  # The upload then cannot end.
        tensor.push(grad)
        until(lambda: sent["early"])
        if fault == "kill":
            os.kill(server, signal.SIGKILL)
        elif fault == "resize":
            cluster.resize(servers=3)
        for _ in range(3):
            worker.step()
            tensor.push(grad)
        worker.step(0)
        assert np.array_equal(tensor.pull(), 3 * grad)


def test_a_worker_can_leave_while_a_frozen_server_holds_up_its_upload(sent):
    with ph.Cluster(1, transport="tcp") as cluster:
        server = cluster.status().servers[0].pid
        try:
            with pytest.raises(KeyError), cluster.connect() as worker:
                tensor = worker.tensor("w", np.zeros(16 * SIZE), ph.rules.Add())
                os.kill(server, signal.SIGSTOP)
                tensor.push(np.ones(16 * SIZE))
                until(lambda: sent["early"])
                raise KeyError
        finally:
            os.kill(server, signal.SIGCONT)
        assert not cluster["w"].pull().any()


def test_an_upload_that_is_out_of_place_or_finds_no_memory_changes_nothing(sent):
    with ph.Cluster(1, transport="tcp") as cluster, cluster.connect() as worker:
        table, ids = worker.table("t", 1024, ph.rules.Add(), ph.init.Zeros()), np.arange(50_000)
        table.push([0], np.ones((1, 1024)))
        worker.step()
        table.pull([0])
        (server,) = cluster.status().servers
        for address, size in [(64, 4), (2 << queries.INBOX_BITS, 4), (0, 2**38)]:
            channel = dial(cluster._driver.membership.wait_for_servers().servers[0].tcp, Credentials(cluster.token), 60)
            channel.send(queries.Attach(0, 0, 0))
            channel.send(queries.Request(0, 0, queries.Upload(address, size), [], []))
            assert channel.socket.recv(1) == b""
        process = psutil.Process(server.pid)
        process.rlimit(resource.RLIMIT_AS, (process.memory_info().vms + 2**26, resource.RLIM_INFINITY))
        table.push(ids, np.ones((len(ids), 1024), np.float32))
        with pytest.raises(ph.OutOfMemory, match="out of memory for 't'"):
            worker.step()
        process.rlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
        table.push(ids[:1000], np.ones((1000, 1024)))
        worker.step()
        assert (len(table), table.pull([0, 1])[:, 0].tolist()) == (1000, [2, 1])


def test_a_reader_finishes_just_the_part_of_a_round_that_it_needs():
    rule, sizes = ph.rules.SGD(lr=1.0)._spec, [5 * SIZE, 7, 3 * SIZE]
    shards = [TensorShard(TensorSpec(str(size), (size,), rule, "sum"), 0, 1) for size in sizes]
    grads, addresses = np.ones(sum(sizes), np.float32), np.array([each.address for each in shards])
    step = Pushes(tensors=tensor_pushes(np.arange(3), addresses, grads))
    prepared = RoundPlan(shards, [0, 1, 2]).prepare([step, step], [1.0, 1.0])
    (remainder,), rng = prepared.apply(1, defer=True).remainders, np.random.default_rng(0)
    for shard in [*shards, *shards] * 3:
        start = rng.integers(len(shard.values))
        shard.finish_round(start, stop := min(start + rng.choice([1, BLOCK]), len(shard.values)))
        assert (shard.values[start:stop] == -2).all()
    assert not shards[0].values.all()
    readers = [threading.Thread(target=each.finish_round, args=(0, len(each.values))) for each in shards]
    for reader in readers:
        reader.start()
    assert remainder.finish() == []
    for reader, shard in zip(readers, shards, strict=True):
        reader.join()
        assert (shard.values == -2).all()


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_no_kind_of_read_sees_a_round_in_part(transport, tmp_path):
    sizes, bits = (8 * SIZE, 100, SIZE), (32, 32, 16)

    def work(worker):
        tensors = [
            worker.tensor(f"w{k}", np.zeros(size), ph.rules.SGD(lr=1.0), bits=bits[k]) for k, size in enumerate(sizes)
        ]
        grads = [np.full(size, -1, np.float32) for size in sizes]
        for step in range(1, 13):
            for tensor, grad in zip(tensors, grads, strict=True):
                tensor.push(grad)
            if step % 2:
                worker.prefetch(*tensors)
            worker.step()
            if step % 4 == 0:
                assert tensors[0].compute(ph.functions.dot, other=tensors[0]) == sizes[0] * step**2
            elif step == 6 and not worker.rank:
                cluster.save(tmp_path / "model")
            for tensor in tensors[:: 1 if worker.rank else -1]:
                assert (tensor.pull() == step).all()

    with ph.Cluster(2, transport=transport) as cluster:
        in_threads(cluster, 2, work)
    assert (ph.load(tmp_path / "model")["w0"].pull() == 6).all()


@pytest.mark.parametrize("bits", [16, 2])
def test_rounded_pushes_that_leave_early_give_the_bits_of_those_that_do_not(remote, sent, name, bits):
    def train(name, early):
        rng = np.random.default_rng(0)
        with remote.connect() as worker:
            tensors = [worker.tensor(f"{name} {k}", np.zeros(SIZE), ph.rules.Add(), bits=bits) for k in range(2)]
            for step in range(8):
                worker._router.uploader._rest = 0 if early else 1
                grads = rng.standard_normal((3, SIZE), np.float32)
                WorkerAdapter(worker).offer(tensors[0], grads[2 if step == 2 else 0])
                for k in [[1], [0, 1, 1]][step - 3] if step in (3, 4) else [0, 1]:
                    tensors[k].push(grads[k])
                worker.step(0 if step == 5 else 1)
        values = [remote[tensor.name].pull() for tensor in tensors]
        for tensor in tensors:
            remote.drop(tensor.name)
        return values

    late = train(name, early=False)
    assert not sent["early"]
    assert np.array_equal(train(name, early=True), late)
    assert sent["early"] > 4 * 2 * 2 * SIZE * bits // 8


@pytest.mark.parametrize("bits", [32, 16])
@pytest.mark.parametrize("change", ["none", "noise", "second push", "discarded", "left out", "interrupted"])
def test_servers_can_read_only_what_a_step_has(remote, sent, monkeypatch, name, change, bits):
    uploads, keys, send = [], [], Channel.send

    def tap(channel, message, arrays=()):
        if isinstance(message, tuple) and isinstance(message[2], queries.Upload):
            uploads.append((message[2].address, arrays[0].copy()))
        elif isinstance(message, tuple) and message[5]:
            keys.append(message[5])
        send(channel, message, arrays)

    def can_be_read():
        opened = [data for _, data in uploads]
        for key in keys:
            for address, data in uploads:
                seal(key, address, data, out := np.empty_like(data))
                opened.append(out)
        pattern = np.full(8, 3, np.float32).tobytes() if bits == 32 else bytes([0x40] * 32)  # 3 as bfloat16
        return any(pattern in each.tobytes() for each in opened)

    def interrupt(*args):
        if len(calls) == 1:
            raise KeyboardInterrupt
        calls.append(add(*args))

    monkeypatch.setattr(Channel, "send", tap)
    raw, noise, calls, add = np.full(3 * SIZE, 3, np.float32), np.ones(3 * SIZE, np.float32), [], uploader.Uploader.add
    with remote.connect() as worker:
        tensor = worker.tensor(name, np.zeros_like(raw), ph.rules.Add(), bits=bits)
        other = worker.tensor(f"{name} other", np.zeros_like(raw), ph.rules.Add())
        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            if change == "interrupted":
                patch.setattr(uploader.Uploader, "add", interrupt)
            WorkerAdapter(worker).offer(tensor, raw)
        worker._router.uploader.finish()
        pushes = {"noise": [raw + noise], "second push": [raw, noise], "left out": [], "interrupted": [noise]}
        for grad in pushes.get(change, [raw]):
            tensor.push(grad)
        for weight in (0 if change == "discarded" else 1, 1):
            other.push(noise)
            worker.step(weight)
        wanted = 0 if change == "discarded" else sum(pushes.get(change, [raw]))
        assert (remote[name].pull() == wanted).all()
    assert can_be_read() == (change == "none")


def test_a_secure_tensor_never_leaves_early(sent):
    def work(worker):
        tensor = worker.tensor("w", np.zeros(SIZE), ph.rules.Add(), secure=True)
        WorkerAdapter(worker).offer(tensor, grad := np.ones(SIZE, np.float32))
        tensor.push(grad)
        worker.step()
        return tensor.pull()

    with ph.Cluster(2, transport="tcp") as cluster:
        np.testing.assert_allclose(in_threads(cluster, 2, work), 2, atol=1e-5)
    assert not sent["early"]


def test_only_a_read_is_let_in_while_a_round_is_unfinished():
    state = mock.Mock(position=1, unfinished=True, can_read=lambda *args: ServerState.can_read(state, *args))
    for query in (queries.Read([], []), queries.Stage(1, queries.Step([])), queries.Collect()):
        request = queries.Request(1, 0, query, [], [])
        assert ServerState.can_answer(state, queries.Attach(0, 0, 0), request) == isinstance(query, queries.Read)
