"""A server's state machine, in memory."""

import numpy as np
import pytest
from msgspec import structs

import paramhub as ph
from paramhub._core.settings import ClusterConfig
from paramhub._core.spec import InitSpec, TableSpec, TensorSpec
from paramhub._protocol import control, entries, queries, values
from paramhub._protocol.shard_map import ShardMap
from paramhub._server.copying import CopySource, ReplicaCopier
from paramhub._server.parameters import ParameterStore
from paramhub._server.state import ServerState
from paramhub._stats import Recorder
from paramhub._store.pager import Pager
from paramhub._store.table import TableShard

MEMBER = 7
ATTACH = queries.Attach(MEMBER, epoch=0, partition=0)
STEP = queries.Step([queries.Section(("w",), bytes(8))])


def ask(server, query, inputs=(), outputs=(), seen=0, attach=ATTACH):
    request = queries.Request(0, seen, query, [], [])
    assert server.can_answer(attach, request)
    return server.answer(attach, request, *([each.view(np.uint8) for each in its] for its in (inputs, outputs)))


def stage(server, number, action, numbers):
    reply, _ = ask(server, queries.Stage(number, action), [np.empty(0, np.int64), np.array(numbers, np.float32)])
    assert not reply.failure


def pull(server):
    ask(server, queries.Read([], [("w", -1, 32)]), outputs=[found := np.empty(2, np.float32)])
    return found.tolist()


def round_of(number):
    return entries.Round(0, [((MEMBER, number), 1.0, True)], ("w",))


def holding(rule):
    """A server with the tensor "w", at position 1."""
    config = ClusterConfig(1, 1, ph.BSP(), 0, "tcp", 60.0, None, 1)
    server = ServerState(control.Joined(config, map=ShardMap.first(config)), Recorder("server 0"), None, None)
    stage(server, 1, queries.Create(TensorSpec("w", (2,), rule._spec, "sum")), [1, 2])
    assert server.apply(entries.Perform((MEMBER, 1))) == entries.Done(1, outcomes={0: None})
    return server


@pytest.fixture
def server():
    return holding(ph.rules.Add())


def test_a_step_that_is_staged_again_counts_once_and_a_late_copy_is_not_kept(server):
    for _ in range(2):
        stage(server, 2, STEP, [10, 20])
    assert pull(server) == [1, 2]
    server.apply(round_of(2))
    stage(server, 2, STEP, [10, 20])
    assert pull(server) == [11, 22]
    assert not server.replicas[0].staged


@pytest.mark.parametrize("entry", [round_of(3), entries.Perform((MEMBER, 3))])
def test_an_entry_that_names_a_missing_stage_stops_the_server(server, entry):
    stage(server, 2, STEP, [10, 20])
    with pytest.raises(LookupError, match="never staged"):
        server.apply(entry)
    assert server.position == 1


def test_only_the_committed_steps_of_a_dead_member_stay(server):
    for number in (2, 3):
        stage(server, number, STEP, [number, number])
    server.apply(entries.Forget(MEMBER, committed=[2]))
    assert list(server.replicas[0].staged) == [(MEMBER, 2)]
    server.apply(round_of(2))
    assert pull(server) == [3, 4]


def test_the_results_of_a_writing_function_can_be_collected_again(server):
    @ph.function(writes=True)
    def double(ids, rows):
        rows *= 2
        return rows.sum()

    ask(server, queries.Stage(2, queries.Compute("w", double.key, None)), [values.encode([[], {}])])
    server.apply(entries.Perform((MEMBER, 2)))
    assert [values.decode_each(ask(server, queries.Collect(2))[1][0]) for _ in range(2)] == [[6], [6]]
    assert pull(server) == [2, 4]


def test_an_exception_in_a_rule_is_reported_until_the_worker_has_seen_it():
    @ph.rule(whole=True)
    def refusing(value, grad, state, t):
        if grad[0] == 13:
            raise ArithmeticError("unlucky")

    stage(server := holding(refusing()), 2, STEP, [13, 13])
    server.apply(round_of(2))
    first, again, later = (ask(server, queries.Collect(), seen=seen)[0].deferred for seen in (0, 0, 2))
    assert first == again
    assert "unlucky" in first[1].text
    assert later is None


def test_a_request_waits_for_its_position_and_a_prefetch_for_its_step(server):
    read = queries.Read([], [("w", -1, 32)], after=2)
    requests = queries.Request(2, 0, queries.Collect(), [], []), queries.Request(0, 0, read, [], [])
    stage(server, 2, STEP, [10, 20])
    assert [server.can_answer(ATTACH, each) for each in requests] == [False, False]
    server.apply(entries.Confirm())
    assert [server.can_answer(ATTACH, each) for each in requests] == [True, False]
    server.apply(round_of(2))
    assert [server.can_answer(ATTACH, each) for each in requests] == [True, True]


def test_a_request_of_another_epoch_is_refused(server):
    reply, _ = ask(server, queries.Stage(2, STEP), attach=queries.Attach(MEMBER, epoch=1, partition=0))
    assert reply.outdated
    assert not server.replicas[0].staged


def test_a_replica_that_is_copied_across_a_load_stamps_its_rows_as_its_source_does():
    spec = TableSpec("t", 1, ph.rules.Add()._spec, "sum", InitSpec("uniform", 0.0, 0.0), 0, "hash", expire_after=5)
    config = ClusterConfig(1, 1, ph.BSP(), 0, "tcp", 60.0, None, 1)
    old = ShardMap.first(config)
    copier = ReplicaCopier(1, entries.StartCopy(old, structs.replace(old, replica_servers=[[0, 1]])), 1, Pager())
    pieces, row = CopySource(source := ParameterStore(0, 1), queries.ReadCopy(1, 0, 1)), np.ones(1, np.float32)
    for rounds in (3, 1):  # The second table is from an earlier round, as a loaded one may be.
        source.install(table := TableShard(spec, 0, 1))
        table.t = rounds
        table.assign(np.array([7]), row, 0)
        copier.cycle(lambda *_: pieces.next_piece(1))
    copy = copier.replicas[0].parameters.get("t")
    for each in (table, copy):
        each.assign(np.array([7]), row, 0)
    stamps = [each.rows.recency.stamps.array[each.rows.index.find(np.array([7]))[0]].item() for each in (table, copy)]
    assert stamps[0] == stamps[1]


def test_a_new_replica_has_its_rule_ready_before_the_first_step_and_takes_a_table_with_no_rule():
    spec = TableSpec("t", 1, ph.rules.Add()._spec, "sum", InitSpec("uniform", 0.0, 0.0), 0, "hash")
    old, source = ShardMap.first(ClusterConfig(1, 1, ph.BSP(), 0, "tcp", 60.0, None, 1)), ParameterStore(0, 1)
    for each in (spec, structs.replace(spec, name="loaded", rule=structs.replace(spec.rule, code=""))):
        source.install(table := TableShard(each, 0, 1))
        table.assign(np.array([7]), np.ones(1, np.float32), 0)
    copier = ReplicaCopier(1, entries.StartCopy(old, structs.replace(old, replica_servers=[[0, 1]])), 1, Pager())
    pieces = CopySource(source, queries.ReadCopy(1, 0, 1))
    copier.cycle(lambda *_: pieces.next_piece(1))
    copies = copier.replicas[0].parameters
    assert copies.get("t")._update is not None
    assert len(copies.get("loaded")) == 1
