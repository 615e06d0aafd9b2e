"""`worker.pull` and `worker.prefetch`, against NumPy and against the same job without them."""

import os
import signal
import sys

import numpy as np
import pytest
from support import in_threads, until

import paramhub as ph
from paramhub._transport.link import Link

STEPS = 6


@pytest.fixture
def requests(monkeypatch):
    """The kinds of query that this process sends."""
    sent, send = [], Link.send
    monkeypatch.setattr(Link, "send", lambda link, ask, *rest: (sent.append(type(ask.query)), send(link, ask, *rest)))
    return sent


def ids_at(rank, step, table):
    return np.random.default_rng([rank, step, table]).integers(-30, 30, (5, 4))


def job(prefix, hint):
    """Each gradient depends on what was pulled. Returns all pulls."""

    def train(worker):
        narrow = worker.table(f"{prefix} a", 3, ph.rules.Adam(0.1), ph.init.Constant(1))
        wide = worker.table(f"{prefix} b", 20, ph.rules.SGD(0.1), ph.init.Constant(2), placement="modulo")
        head, pulled = worker.tensor(f"{prefix} w", np.ones(40_000), ph.rules.SGD(0.1)), []

        def reads(step):
            return (narrow, ids_at(worker.rank, step, 0)), head, (wide, ids_at(worker.rank, step, 1))

        for step in range(STEPS):
            if step == 3:
                worker.barrier()
                if worker.rank == 1:
                    narrow.assign(np.arange(-30, 30), np.full((60, 3), 7))
                    head.assign(np.full(40_000, 3))
                worker.barrier()
            (_, narrow_ids), _, (_, wide_ids) = reads(step)
            if hint in ("none", "apart"):
                arrays = [narrow.pull(narrow_ids), head.pull(), wide.pull(wide_ids)]
            else:
                arrays = worker.pull(*reads(step))
            if hint != "none":
                worker.prefetch(*reads(step + (2 if hint == "wrong" else 1)))
            narrow.push(narrow_ids, arrays[0] * (worker.rank + 1))
            head.push(arrays[1] - arrays[2].sum())
            wide.push(wide_ids, arrays[2] + arrays[0][..., :1])
            worker.step()
            pulled += [array.tobytes() for array in arrays]
        return pulled

    return train


@pytest.mark.parametrize(("servers", "transport"), [(1, "auto"), (3, "tcp")])
def test_no_hint_changes_a_pull(servers, transport):
    with ph.Cluster(2, servers, transport=transport, balance_check=None) as cluster:
        plain, *hinted = (in_threads(cluster, 2, job(hint, hint)) for hint in ("none", "right", "wrong", "apart"))
    assert hinted == [plain] * 3


def test_a_batch_is_one_request_to_each_server_and_a_hinted_one_is_none(worker, name, requests):
    tables = [worker.table(f"{name} {k}", k + 1, ph.rules.Add()) for k in range(5)]
    head, ids = worker.tensor(name, np.zeros(40_000), ph.rules.Add()), np.arange(50)
    reads = [*((table, ids) for table in tables), head]
    requests.clear()
    assert [array.shape for array in worker.pull(*reads)] == [*((50, k + 1) for k in range(5)), (40_000,)]
    assert len(requests) == 2
    tables[4].push(ids, np.ones((50, 5)))
    worker.prefetch(*reads)
    worker.step()
    requests.clear()
    assert worker.pull(*reads)[4].tolist() == tables[4].pull(ids).tolist() == [[1] * 5] * 50
    assert not requests


def test_what_the_driver_assigns_after_a_hint_is_pulled(shared_cluster, worker, name):
    table = worker.table(name, 1, ph.rules.Add())
    for change in (lambda: shared_cluster[name].assign([1], [[5]]), lambda: table.delete([1])):
        table.push([1], [[1]])
        worker.prefetch((table, [1]))
        worker.step()
        change()
        assert table.pull([1]) == shared_cluster[name].pull([1])
    assert table.pull([1]) == 0


def test_a_worker_that_keeps_pulling_sees_the_others_rounds():
    with ph.Cluster(2, sync=ph.ASP()) as cluster, cluster.connect() as first, cluster.connect() as second:
        reads = (first.table("t", 1, ph.rules.Add()), [1]), first.tensor("w", [0], ph.rules.Add())
        first.prefetch(*reads)
        first.step()
        first.pull(*reads)
        second.table("t").push([1], [[1]])
        second.tensor("w").push([1])
        second.step()
        until(lambda: all(first.pull(*reads)))
        assert reads[0][0].pull([1]) == reads[1].pull() == 1


def test_stale_reads_miss_exactly_one_round_through_a_failover():
    with ph.Cluster(1, 2, replicas=2) as cluster, cluster.connect() as worker:
        table, ids = worker.table("t", 1, ph.rules.Add()), np.arange(40)
        total = worker.tensor("w", np.zeros(40_000), ph.rules.Add())
        for step in range(6):
            rows, values = worker.pull((table, ids), total)
            assert set(rows.ravel()) == set(values) == {max(step - 1, 0)}
            if step == 3:
                os.kill(victim := cluster.status().servers[0].pid, signal.SIGSTOP)
            worker.prefetch((table, ids), total, stale=True)
            if step == 3:
                os.kill(victim, signal.SIGKILL)
            table.push(ids, np.ones((40, 1)))
            total.push(np.ones(40_000))
            worker.step()
        assert set(table.pull(ids[:5]).ravel()) == {6}  # These ids were not hinted.


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_large_reads_come_whole_in_pieces(transport):
    rng = np.random.default_rng(0)
    sizes, ids = [700_001, 5, 20_000, 0, 2**18], rng.integers(50_000, size=30_000)
    values, rows = [rng.random(size, np.float32) for size in sizes], rng.random((50_000, 56), np.float32)
    with ph.Cluster(1, 2, transport=transport) as cluster, cluster.connect() as worker:
        tensors = [worker.tensor(f"w{k}", each, ph.rules.Add()) for k, each in enumerate(values)]
        (table := worker.table("t", 56, ph.rules.Add())).assign(np.arange(50_000), rows)
        for step in range(3):  # fresh, hinted, and unchanged
            pulled = worker.pull((table, ids), *tensors)
            assert all(map(np.array_equal, pulled, [rows[ids], values[0] + min(step, 1), *values[1:]]))
            if not step:
                tensors[0].push(np.ones(sizes[0]))
                worker.prefetch((table, ids), *tensors)
            worker.step()
        assert np.array_equal(cluster["w0"].pull(), values[0] + 1)


def test_wrong_reads_are_named(shared_cluster, worker, name):
    table = worker.table(name, 1, ph.rules.Add())
    assert worker.pull() == []
    for read, error, text in [
        (table, TypeError, r"\(Table, ids\) pair"),
        ((table, ["a"]), TypeError, "hash_ids"),
        ((shared_cluster[name], [1]), ValueError, "not this worker's"),
    ]:
        for call in (worker.pull, worker.prefetch):
            with pytest.raises(error, match=text):
                call(read)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("call", ["count", "assign", "barrier"])
def test_a_forked_child_that_uses_the_worker_leaves_its_parents_prefetch_alone(worker, name, call):
    tensor = worker.tensor(name, np.full(5000, 3), ph.rules.Add())
    table = worker.table(f"{name} rows", 1, ph.rules.Add())
    tensor.pull()
    worker.prefetch(tensor)
    worker.step()
    if not (child := os.fork()):
        try:
            {"count": table.__len__, "assign": lambda: table.assign(1, [1]), "barrier": worker.barrier}[call]()
        finally:
            os._exit(not isinstance(sys.exception(), ph.ClusterLost))
    assert os.waitpid(child, 0)[1] == 0
    assert (tensor.pull() == 3).all()


def test_a_tensor_with_both_kinds_of_hint_never_goes_back_to_the_stale_one():
    with ph.Cluster(2, sync=ph.ASP()) as cluster, cluster.connect() as worker:
        total = worker.tensor("total", 0, ph.rules.Add())
        worker.prefetch(total, stale=True)
        worker.prefetch(total)
        total.push(1)
        worker.step()
        assert [total.pull(), total.pull()] == [1, 1]


def test_the_hints_of_a_discarded_step_hide_no_later_assignment(shared_cluster, worker, name):
    table = worker.table(name, 1, ph.rules.Add())
    worker.prefetch((table, [1]), stale=True)
    table.push([1], [[np.nan]])
    with pytest.raises(ValueError, match="discarded"):
        worker.step()
    shared_cluster[name].assign([1], [[5]])
    worker.barrier()
    assert table.pull([1]).tolist() == [[5]]
