"""A server that answers prepared requests with a kernel gives what one with only the general path gives."""

import itertools
import os
import random
import socket
import types

import msgspec
import numpy as np
import pytest
from msgspec import structs
from support import contents, in_threads

import paramhub as ph
from paramhub._core.settings import ClusterConfig, MemorySettings
from paramhub._core.spec import Change, TableSpec, TensorSpec
from paramhub._protocol import control, entries, queries
from paramhub._protocol.queries import INLINE, Section
from paramhub._protocol.shard_map import ShardMap
from paramhub._server import fast_path, prepared
from paramhub._server.connection import Connection
from paramhub._server.running import RunningState
from paramhub._stats import Recorder
from paramhub._transport.channel import Channel, frame
from paramhub._transport.memory import ClientMemory, Memory

MEMBER, RULE, INIT = 7, ph.rules.Adagrad(lr=0.5)._spec, ph.init.Normal()._spec()
LONG = "a name of more than thirty-one bytes"
SPECS = {
    "a": TableSpec("a", 3, RULE, "mean", INIT, 0),
    LONG: TableSpec(LONG, 17, RULE, "mean", INIT, 0, dtype="bfloat16"),
    "c": TableSpec("c", 1, RULE, "mean", INIT, 0, decay=ph.Decay(l2=0.1)),
    "v": TensorSpec("v", (5,), RULE, "mean"),
    "w": TensorSpec("w", (300,), RULE, "mean"),
}


@pytest.fixture(autouse=True, scope="module")
def _compiled():
    prepared.rehearse()


class Server:
    """A real connection, whose socket gives each call's bytes in chosen pieces. The client runs while it waits."""

    family = socket.AF_INET

    def __init__(self, fast, shares=False):
        config, self.recorder = ClusterConfig(1, 1, ph.BSP(), 0, "tcp", 60.0, None, 1), Recorder("server 0")
        joined, view = control.Joined(config, map=ShardMap.first(config)), types.SimpleNamespace(map=None)
        member = types.SimpleNamespace(joined=joined, recorder=self.recorder, view=view)
        self.running = RunningState(member, lambda _: None, MemorySettings())
        self.running.lock.close()  # A request that would wait ends the connection.
        self.state, self.general, self.numbers = self.running.state, 0, itertools.count(1)
        self._kernel = types.SimpleNamespace(ready=fast, count_request=lambda _: None)
        self._memory = Memory(shares)
        self.region = self._memory.region()
        answer = self.running.answer

        def counted(*arguments):
            self.general += 1
            return answer(*arguments)

        self.running.answer = counted

    def run(self, client):
        """`client` yields the pieces of each request, and is sent the bytes of its reply. Returns whether it ended."""
        self._client, self._pieces, self._sent, self._ended = client, [frame(queries.Attach(MEMBER, 0, 0))], None, False
        connection = Connection(Channel(self), self.running, self._kernel)
        connection._memory = self._memory.descriptor and ClientMemory(os.dup(self._memory.descriptor))
        with pytest.raises(ConnectionError):
            connection.serve(60)
        return self._ended

    def recv_into(self, room):
        if not self._pieces:
            if self._sent == b"":  # The server waits for more of a request.
                return 0
            try:
                self._pieces, self._sent = list(filter(None, self._client.send(self._sent))), b""
            except StopIteration:
                self._ended, self._sent = True, b""
                return 0
        piece = self._pieces.pop(0)
        room[: len(piece)] = piece[: len(room)]
        self._pieces[:0] = filter(None, [piece[len(room) :]])
        return min(len(piece), len(room))

    def sendall(self, data, *_):
        self._sent += bytes(data)

    def setsockopt(self, *_):
        pass

    close = setsockopt

    def ask(self, query, inputs=(), sizes=(), need=0, edit=lambda data: [data]):
        """Returns the reply, the bytes that follow it, and the outputs in shared memory."""
        self.region.used = 0 if type(query) is queries.Stage else 1 << 20
        held = [self.region.take(size, np.dtype(np.uint8)) for size in (*(each.nbytes for each in inputs), *sizes)]
        for buffer, array in itertools.zip_longest(held, inputs):
            buffer.array[:] = 0 if array is None else array.view(np.uint8)
        blobs = [(address, len(array)) for array, address in map(structs.astuple, held)]
        data = frame((need, 0, query, blobs[: len(inputs)], blobs[len(inputs) :], b""))
        sent = yield edit(
            data + b"".join(each.array.tobytes() for each in held[: len(inputs)] if each.address == INLINE)
        )
        end = 4 + int.from_bytes(sent[:4], "little")
        outputs = [each.array.tobytes() for each in held[len(inputs) :]]
        return msgspec.msgpack.decode(sent[4:end], type=queries.Reply), sent[end:], outputs

    def create(self, spec):
        values = np.ones(spec.size if type(spec) is TensorSpec else 0, np.float32)
        yield from self.ask(queries.Stage(number := next(self.numbers), queries.Create(spec)), [IDS[:0], values])
        self.running.apply(entries.Perform((MEMBER, number)))

    def finish_round(self, number):
        self.running.apply(entries.Round(0, [((MEMBER, number), 1.0, True)], tuple(SPECS)))


IDS = np.arange(4)
READ = queries.Read([Section(("a",), np.array([4]).tobytes(), (), (False,))], [("v", -1, 32)]), [IDS], [48, 20]
STEP = queries.Step([Section(("a",), np.array([4]).tobytes())]), [IDS, np.ones(12, np.float32)]


def random_job(server, rng, seen):
    """Reads and steps of a few forms. Some do not fit, and the parameters change between them."""
    specs, versions = dict(SPECS), {}

    def cut(data):
        edges = sorted(rng.randrange(len(data)) for _ in range(rng.choice([0, 0, 3])))
        return [data[start:stop] for start, stop in itertools.pairwise([0, *edges, len(data)])]

    def wrong(number, unit=1):
        return max(number + unit * rng.choice([-1, 1]), 0) if rng.random() < 0.02 else number

    def sections():
        for names in rng.choice([[("a",)], [("a", LONG), ("c",)], []]):
            counts = [rng.choice([0, 1, 40, 200]) for _ in names]
            ids = np.array([each for count in counts for each in rng.sample(range(-500, 500), count)], np.int64)
            values = sum(count * specs[name].dim for name, count in zip(names, counts, strict=True))
            yield names, np.array(list(map(wrong, counts))).tobytes(), ids, wrong(values)

    for spec in specs.values():
        yield from server.create(spec)
    for _ in range(600):
        parts, tensors, chance = list(sections()), rng.choice([(), ("v", "w")]), rng.random()
        if chance < 0.55:
            zeros, bits, row_bits = rng.random() < 0.5, rng.choice([32] * 9 + [8]), rng.choice([()] * 9 + [(8,)])
            query = queries.Read(
                [Section(names, counts, row_bits * len(names), (zeros,) * len(names)) for names, counts, _, _ in parts],
                [(name, versions.get(name, -1) if rng.random() < 0.7 else -1, bits) for name in tensors],
            )
            sizes = [4 * values for *_, values in parts] + [wrong(4 * specs[name].size, 4) for name in tensors]
            seen.append(answer := (yield from server.ask(query, [ids for _, _, ids, _ in parts], sizes, edit=cut)))
            versions |= dict(zip(tensors, answer[0].body.versions, strict=True)) if answer[0].body else {}
        elif chance < 0.97:
            if tensors:
                counts = np.array([wrong(0), 0]).tobytes()
                parts.insert(rng.choice([0, 2]), (tensors, counts, IDS[: wrong(0)], wrong(305)))
            step = queries.Stage(next(server.numbers), queries.Step([Section(*part[:2]) for part in parts]))
            grads = np.random.default_rng(step.number)
            inputs = [each for *_, ids, size in parts for each in (ids, grads.standard_normal(size, np.float32))]
            seen.append(answer := (yield from server.ask(step, inputs, edit=cut)))
            if answer[0].failure or rng.random() < 0.1:
                server.running.apply(entries.Discard((MEMBER, step.number)))
            else:
                server.running.apply(entries.Configure({"a": Change({"lr": rng.random()})}))
                server.finish_round(step.number)
            if rng.random() < 0.1:  # a late copy
                seen.append((yield from server.ask(step, inputs)))
        elif chance < 0.98:
            server.running.apply(entries.Drop("a"))
            seen.append((yield from server.ask(*READ)))
            specs["a"] = structs.replace(specs["a"], dim=rng.choice([3, 8]))
            yield from server.create(specs["a"])
        elif chance < 0.99:
            specs["w"] = structs.replace(specs["w"], bits=rng.choice([32, 32, 4]))
            server.running.apply(entries.Alter(specs["w"]))


@pytest.mark.parametrize("shares", [False, True], ids=["by socket", "shared memory"])
@pytest.mark.parametrize("seed", range(3))
def test_the_kernel_gives_the_replies_and_the_model_of_the_general_path(seed, shares):
    servers, results = [Server(fast, shares) for fast in (False, True)], []
    for server in servers:
        seen = []
        assert server.run(random_job(server, random.Random(seed), seen))
        server.running.apply(entries.Confirm())
        replica, record = server.state.replicas[0], server.recorder.drain()
        assert not replica.staged
        model = {name: replica.parameters.get(name).read_part("state", 0)[0].tobytes() for name in SPECS}
        results.append((seen, model, record.counters, record.phases["server 0"]["server.pull"].count))
    assert results[0] == results[1]
    assert any(reply.failure for reply, _, _ in results[0][0])
    assert servers[1].general < 0.6 * servers[0].general


def practised(server):
    """Makes the server prepare `READ` and `STEP`."""
    for name in "av":
        yield from server.create(SPECS[name])
    for _ in range(3):
        before = server.general
        yield from server.ask(*READ)
        yield from server.ask(queries.Stage(number := next(server.numbers), STEP[0]), STEP[1])
        server.finish_round(number)
    assert server.general == before or not server._kernel.ready


@pytest.mark.parametrize("shares", [False, True], ids=["by socket", "shared memory"])
def test_a_damaged_message_has_the_same_outcome_on_both_paths(shares):
    def client(server, seed, seen):
        def damage(data):
            at, rng = random.Random(seed).randrange(4, 4 + data[0]), random.Random(-seed)
            return [
                data[:at] + bytes([rng.choice([data[at] ^ 1 << rng.randrange(8), rng.randrange(256)])]) + data[at + 1 :]
            ]

        yield from practised(server)
        request = READ if seed % 2 else (queries.Stage(next(server.numbers), STEP[0]), STEP[1])
        seen.append((yield from server.ask(*request, edit=damage)))

    answered = 0
    for seed in range(150):
        results = []
        for fast in (False, True):
            (server := Server(fast, shares)).run(client(server, seed, seen := []))
            results.append(seen)
        assert results[0] == results[1], seed
        answered += bool(seen)
    assert 10 < answered < 140


@pytest.mark.parametrize("shares", [False, True], ids=["by socket", "shared memory"])
def test_a_large_gradient_is_left_to_the_general_path_only_if_it_must_be_copied(shares):
    grad = np.random.default_rng(0).standard_normal(200_000, np.float32)

    def client():
        yield from practised(server)
        yield from server.create(TensorSpec("w", grad.shape, ph.rules.Add()._spec, "sum"))
        for _ in range(4):
            before, step = server.general, queries.Step([Section(("w",), bytes(8))])
            yield from server.ask(queries.Stage(number := next(server.numbers), step), [IDS[:0], grad])
            server.finish_round(number)
        assert server.general - before == (not shares)

    server = Server(fast=True, shares=shares)
    assert server.run(client())
    assert np.array_equal(server.state.replicas[0].parameters.get("w").values, 1 + grad + grad + grad + grad)


@pytest.mark.parametrize(("key", "is_small"), [(b"", True), (bytes(32), False)], ids=["shared", "uploaded"])
def test_an_uploaded_step_does_not_count_towards_compiling(key, is_small):
    step = queries.Step([Section(("w",), bytes(8))])
    request = queries.Request(0, 0, queries.Stage(1, step), [(INLINE, 0), (0, 8 << 20)], [], key)
    assert prepared.is_small(request, step) == is_small


@pytest.mark.parametrize("cause", ["position", "own step", "writer"])
def test_a_prepared_read_waits_as_any_other(cause):
    def client():
        yield from practised(server)
        if cause == "writer":
            server.running.lock.acquire_write()
        query = structs.replace(READ[0], after=99 * (cause == "own step"))
        seen.append("asked")
        seen.append((yield from server.ask(query, *READ[1:], need=99 * (cause == "position"))))

    server, seen = Server(fast=True), []
    assert not server.run(client())
    assert seen == ["asked"]


def test_a_prepared_request_of_an_ended_epoch_is_outdated():
    def client():
        yield from practised(server)
        yield from server.ask(queries.Stage(next(server.numbers), STEP[0]), STEP[1])
        server.running.apply(entries.Switch(structs.replace(server.state.map, epoch=1)))
        for _ in range(3):
            assert (yield from server.ask(*READ))[0].outdated
        assert not server.state.replicas[0].staged

    server = Server(fast=True)
    assert server.run(client())


def test_a_late_stage_is_not_prepared_as_nothing_has_checked_it():
    def client():
        yield from practised(server)
        unknown = queries.Step([Section(("dropped",), bytes(8))]), [IDS[:0], IDS[:0]]
        for number in (1, 1, 99):
            reply, _, _ = yield from server.ask(queries.Stage(number, unknown[0]), unknown[1])
            assert bool(reply.failure) == (number == 99)

    server = Server(fast=True)
    assert server.run(client())


def test_a_prepared_step_is_refused_once_its_rule_cannot_run():
    def client():
        yield from practised(server)
        server.running.apply(entries.Configure({"a": Change({"no_such_setting": 1.0})}))
        assert (yield from server.ask(queries.Stage(next(server.numbers), STEP[0]), STEP[1]))[0].failure

    server = Server(fast=True)
    assert server.run(client())


def test_an_exception_in_a_rule_reaches_a_worker_whose_requests_are_prepared(worker, name):
    @ph.rule()
    def refusing(w, g, state, t):
        if g[0] == 13:
            raise ValueError("unlucky")
        w += g

    table = worker.table(name, 1, refusing(), ph.init.Zeros())
    for step in range(14):
        assert table.pull([5]) == sum(range(step))
        table.push([5], [[step]])
        worker.step()
    with pytest.raises(Exception, match="unlucky"):
        table.pull([5])


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_small_reads_see_whole_rounds_while_others_step(transport):
    def work(worker):
        table, ids = worker.table("t", 8, ph.rules.Add(), ph.init.Zeros(), reduce="sum"), np.arange(500)
        for step in range(200):
            rows = table.pull(ids)
            assert step <= rows.min() == rows.max()
            table.push(ids, np.ones_like(rows))
            worker.step()

    with ph.Cluster(3, sync=ph.ASP(), transport=transport) as cluster:
        in_threads(cluster, 3, work)
        assert contents(cluster["t"]) == {id: [600] * 8 for id in range(500)}


@pytest.mark.parametrize(
    ("is_on_disk", "pattern", "due_at"),
    [
        (False, [True], 1000),
        (False, [True, False, False], None),
        (False, [True, True, False], None),
        (False, [True] * 26 + [False], 41 * 27 + 16),
        (True, [False, False, True], 3),
    ],
)
def test_only_a_job_of_mostly_small_requests_waits_for_the_compiler(is_on_disk, pattern, due_at, monkeypatch):
    compiled = []
    monkeypatch.setattr(fast_path, "is_compiled", lambda _: is_on_disk)
    monkeypatch.setattr(prepared, "rehearse", lambda: compiled.append(number))
    kernel = fast_path.FastKernel()
    for number, is_small in zip(range(1, 10_000), itertools.cycle(pattern), strict=False):  # noqa: B007
        kernel.count_request(is_small)
    assert compiled == ([due_at] if due_at else [])
    assert kernel.ready == bool(due_at)
