"""The coordinator's state machine and its journal, in memory."""

import contextlib
import os
from unittest import mock

import msgspec
import pytest

import paramhub as ph
from paramhub._cluster.state import file_in_memory
from paramhub._coordinator import disk, journal
from paramhub._coordinator.coordinator import Coordinator
from paramhub._coordinator.saves import CheckpointPolicy
from paramhub._coordinator.service import _Service
from paramhub._coordinator.state import Gone, Reported, Started, State, Tick
from paramhub._core import limits
from paramhub._core.errors import Failure
from paramhub._core.settings import ClusterConfig
from paramhub._core.spec import TensorSpec
from paramhub._protocol import control, entries
from paramhub._protocol.saved import Model, Source
from paramhub._protocol.shard_map import ServerAddress

PROCESS = control.Process("host", 1)
DRIVER, WORKERS = 1, (2, 3)


class Harness:
    """Two workers, two servers that both hold every shard, and a tensor "w". Servers answer when told to."""

    def __init__(self, restarts=None, policy=None):
        config = ClusterConfig(2, 2, ph.BSP(), 0, "tcp", 60.0, None, 2)
        self.coordinator = Coordinator(State.first(config, policy, "seed", launched=True))
        self.state, self.inputs, self.log, self.answers = self.coordinator.state, [], [], {}
        self.on_input, self._calls, self._restarts = lambda input: None, 0, restarts

    def start(self, resume=None):
        self.handle(Started(PROCESS, resume))
        self.handle(control.Join(DRIVER, "driver", PROCESS))
        for index in (0, 1):
            self.join_server(index)
        if self._restarts is not None:
            self.call(DRIVER, control.StartRun(self._restarts))
        for rank, member in enumerate(WORKERS):
            self.join_worker(member, rank)
        if resume:
            return self
        self.call(2, control.Declare(TensorSpec("w", (1,), ph.rules.Add()._spec, "sum"), 1, 0))
        self.acknowledge_entries()
        self.log.clear()
        return self

    def handle(self, input):
        result, outbox = self.coordinator.handle(input, 0.0), self.coordinator.outbox
        self.log += [msgspec.msgpack.decode(data[4:], type=entries.Entry) for data in outbox.entries]
        self.answers.update(outbox.answers)
        outbox.clear()
        self.inputs.append(input)
        self.on_input(input)
        return result

    def call(self, member, command):
        self._calls += 1
        self.handle(call := control.Call((member, 0, self._calls), command))
        return call

    def commit(self, member, stage, epoch=0):
        return self.call(member, control.Commit(stage, epoch, 1.0, ["w"]))

    def join_worker(self, member, rank):
        incarnation = 0 if self._restarts is None else self.answers[self.call(DRIVER, control.Launch(rank)).id].number
        return self.handle(control.Join(member, "worker", control.Process("host", member), rank, incarnation))

    def join_server(self, index):
        incarnation = self.state.servers.servers[index].incarnation
        joined = self.handle(
            control.Join(100 + incarnation, "server", PROCESS, index, incarnation, ServerAddress(f"{incarnation}", ""))
        )
        self.handle(control.Follow(100 + incarnation, joined.position))

    def kill_server(self, index):
        self.handle(Gone(self.state.servers.servers[index].member, "it was killed"))

    def acknowledge_entries(self):
        for pending in list(self.state.log.pending.values()):
            for index in sorted(pending.waiting):
                self.handle(Reported(self.state.servers.servers[index].member, entries.Done(pending.position)))

    def rounds(self):
        return [[key for key, _, _ in entry.steps] for entry in self.log if isinstance(entry, entries.Round)]


def test_a_commit_that_comes_again_counts_once_and_gets_the_same_answer():
    cluster = Harness().start()
    cluster.handle(first := cluster.commit(2, stage=2))
    assert not cluster.log
    cluster.commit(3, stage=1)
    answer = cluster.answers.pop(first.id)
    cluster.call(DRIVER, control.GetStats())  # The log moves on, but the answer must not.
    cluster.handle(first)
    assert cluster.answers[first.id] == answer
    assert cluster.rounds() == [[(2, 2), (3, 1)]]


def test_a_dead_worker_can_change_nothing_but_its_committed_step_counts():
    cluster = Harness().start()
    cluster.commit(2, stage=2)
    cluster.handle(Gone(2, "it was killed"))
    assert "worker 0 was declared dead" in cluster.answers[cluster.commit(2, stage=3).id].text
    assert cluster.join_worker(4, rank=0).steps == 1
    cluster.commit(3, stage=1)
    assert cluster.log[0] == entries.Forget(2, [2])
    assert cluster.rounds() == [[(2, 2), (3, 1)]]


def test_steps_that_wait_when_the_map_changes_are_staged_again():
    cluster = Harness().start()
    cluster.kill_server(0)
    cluster.join_server(0)
    waiting = cluster.commit(2, stage=2)
    cluster.acknowledge_entries()
    held = cluster.commit(3, stage=1)
    assert cluster.coordinator.status().copies == 1
    cluster.acknowledge_entries()
    assert [type(entry) for entry in cluster.log] == [entries.StartCopy, entries.CatchUp, entries.Switch]
    assert cluster.answers[waiting.id] == cluster.answers[held.id] == control.Restage()
    assert cluster.coordinator.status().copies == 2
    cluster.commit(2, stage=2, epoch=1)
    cluster.commit(3, stage=1, epoch=1)
    assert cluster.rounds() == [[(2, 2), (3, 1)]]


def test_a_server_that_dies_again_and_again_ends_the_job_with_its_cause():
    cluster = Harness().start()
    for _ in range(limits.RESTARTS - 1):
        cluster.kill_server(0)
        cluster.join_server(0)
    assert not cluster.state.members.lost
    cluster.kill_server(0)
    failure = cluster.answers[cluster.commit(2, stage=2).id]
    assert isinstance(failure, Failure)
    assert "it was killed. It has died 10 times" in failure.text


@pytest.fixture
def files():
    with contextlib.ExitStack() as opened:
        yield file_in_memory(opened), file_in_memory(opened)


def recovered(files):
    state, inputs = journal.Journal(files).recover()
    coordinator = Coordinator(state)
    for now, input in inputs:
        coordinator.handle(input, now)
    return state


@pytest.mark.parametrize("least_bytes", [0, 1 << 20])
def test_the_journal_gives_the_same_state_after_every_input_and_stays_bounded(files, monkeypatch, least_bytes):
    monkeypatch.setattr(journal, "_LEAST_BYTES", least_bytes)
    cluster, writer = Harness(), journal.Journal(files)

    def record(input):
        writer.record(0.0, input, cluster.state)
        assert recovered(files) == cluster.state

    cluster.on_input = record
    cluster.start().kill_server(0)
    cluster.join_server(0)
    for stage in range(2, 6):
        cluster.commit(2, stage, cluster.state.servers.map.epoch)
        cluster.acknowledge_entries()
        cluster.commit(3, stage, cluster.state.servers.map.epoch)
    assert cluster.rounds()
    cluster.on_input = lambda input: writer.record(0.0, input, cluster.state)
    for _ in range(2000):
        cluster.handle(Tick())
    assert recovered(files) == cluster.state
    assert sum(os.fstat(file).st_size for file in files) < 4 * len(msgspec.msgpack.encode(cluster.state)) + least_bytes


def test_a_journal_that_is_torn_anywhere_gives_the_state_before_the_torn_record(files):
    cluster, writer, states = Harness(), journal.Journal(files), {}

    def record(input):
        writer.record(0.0, input, cluster.state)
        states[os.fstat(files[1]).st_size] = msgspec.msgpack.encode(cluster.state)

    cluster.on_input = record
    cluster.start()
    whole = os.pread(files[1], 1 << 20, 0)
    os.write(files[0], whole[: min(states) - 1])  # A kill may also tear the next whole state.
    for size in range(len(whole), min(states) - 1, -3):
        os.ftruncate(files[1], size)
        expected = states[max(end for end in states if end <= size)]
        assert recovered(files) == msgspec.msgpack.decode(expected, type=State)
    os.ftruncate(files[1], min(states) - 1)
    assert journal.Journal(files).recover() is None


@pytest.mark.parametrize("ending", ["fetches", "dies", "was interrupted"])
def test_no_shard_moves_while_a_live_caller_waits_for_a_functions_results(ending):
    cluster = Harness().start()
    cluster.kill_server(0)
    cluster.join_server(0)
    if ending == "was interrupted":
        cluster.call(2, control.Collected(1))
    cluster.call(2, control.Act(1, 0, results=True))
    cluster.acknowledge_entries()
    if ending != "was interrupted":
        for _ in range(3 * cluster.state.config.timeout_ticks):
            cluster.handle(Tick())
        assert entries.CatchUp() not in cluster.log
        cluster.call(2, control.Collected(1)) if ending == "fetches" else cluster.handle(Gone(2, "it was killed"))
    assert entries.CatchUp() in cluster.log


def test_a_call_is_answered_though_its_first_sending_arrives_after_its_second():
    harness, broken, new = Harness().start(), mock.Mock(privileged=False), mock.Mock(privileged=False)
    service = _Service(None, harness.coordinator, mock.Mock(failure=""))
    barrier = control.Barrier({})
    for peer in (new, broken):
        service.receive(peer, control.Call((2, 0, 100), barrier))
    new.send.assert_not_called()
    service.receive(mock.Mock(privileged=False), control.Call((3, 0, 100), barrier))
    assert isinstance(new.send.call_args.args[0], control.Reached)


@pytest.mark.parametrize("fails", [False, True])
def test_no_checkpoint_is_finished_after_a_server_could_not_resume(fails):
    cluster = Harness(policy=CheckpointPolicy("/saves", 100, 1, None))
    cluster.start(resume=(Source("/saves/7", "parts"), Model(7, [7, 7], 2, "parts", [])))
    call, jobs = cluster.call(WORKERS[0], control.Checkpoint()), []
    if fails:
        server = cluster.state.servers.servers[1].member
        cluster.handle(Reported(server, entries.Done(1, Failure("OutOfMemory", "it is too large"))))
    while call.id not in cluster.answers:
        cluster.acknowledge_entries()
        for number, (job, _) in list(cluster.state.disk.jobs.items()):
            jobs.append(type(job))
            cluster.handle(disk.DiskDone(number, parts_folder="new"))
    assert jobs == [disk.BeginSave, disk.AbandonSave if fails else disk.FinishSave]
    assert ("could not resume: it is too large" in str(cluster.answers[call.id])) == fails
