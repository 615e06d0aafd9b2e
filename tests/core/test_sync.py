"""The sync modes on real clusters, against one NumPy process."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import contents, in_threads, until

import paramhub as ph

Add, SGD = ph.rules.Add, ph.rules.SGD
DIM, WIDE = 5, 40_000
BATCHES = [6, 0, 9, 4]  # by rank


def batch(rank, step):
    rng = np.random.default_rng([rank, step])
    size = rng.integers(1, 30)
    return rng.zipf(1.5, size) % 50 - 25, rng.standard_normal(size)


def gradients(rows, head, targets):
    """Of the mean squared error of `rows @ head[::8000]`."""
    errors, head_grad = (rows @ head[::8000] - targets) / len(targets), np.zeros(WIDE)
    head_grad[::8000] = errors @ rows
    return np.outer(errors, head[::8000]), head_grad


def train(worker):
    table = worker.table("rows", DIM, ph.rules.Adagrad(lr=0.1, eps=1e-3), ph.init.Normal(std=0.5))
    head = worker.tensor("head", np.ones(WIDE), SGD(lr=0.1, momentum=0.9))
    start = table.pull(np.arange(-25, 25))
    worker.barrier()
    for step in range(BATCHES[worker.rank]):
        ids, targets = batch(worker.rank, step)
        row_grads, head_grad = gradients(table.pull(ids), head.pull(), targets)
        table.push(ids, row_grads)
        head.push(head_grad)
        worker.step(weight=len(ids))
    return start


def in_one_process(rows):
    squares, head, velocity = np.zeros_like(rows), np.ones(WIDE), 0
    for step in range(max(BATCHES)):
        joined = [batch(rank, step) for rank, count in enumerate(BATCHES) if step < count]
        ids, targets = map(np.concatenate, zip(*joined, strict=True))
        row_grads, head_grad = gradients(rows[ids + 25], head, targets)
        np.add.at(total := np.zeros_like(rows), ids + 25, row_grads)
        squares += total**2
        rows = rows - 0.1 * total / (np.sqrt(squares) + 1e-3)
        velocity = 0.9 * velocity + head_grad
        head = head - 0.1 * velocity
    return rows, head


def test_bsp_equals_one_process_and_has_the_same_bits_everywhere():
    results = []
    for servers, transport, replicas in [(1, "auto", 1), (2, "tcp", 1), (3, "auto", 2)]:
        with ph.Cluster(4, servers, transport=transport, replicas=replicas) as cluster:
            start, *_ = cluster.run(train) if servers == 1 else in_threads(cluster, 4, train)
            rows, head = cluster["rows"].pull(np.arange(-25, 25)), cluster["head"].pull()
            results.append(rows.tobytes() + head.tobytes())
            assert cluster.status().round == max(BATCHES)
        stats = cluster.stats()
        assert stats.counters["steps"] == stats["worker.wait"].count == sum(BATCHES)
        assert stats.counters["rounds"] == max(BATCHES)
        assert stats["server.update"].count == max(BATCHES) * servers * replicas
    expected_rows, expected_head = in_one_process(start.astype(float))
    np.testing.assert_allclose(rows, expected_rows, atol=1e-4)
    np.testing.assert_allclose(head, expected_head, atol=1e-5)
    assert results[0] == results[1] == results[2]


@pytest.fixture(scope="module")
def bsp():
    with ph.Cluster(workers=3, servers=2) as cluster:
        yield cluster


def test_how_a_round_weighs_its_steps(bsp):
    def work(worker):
        rules = {"mean": (SGD(lr=1), None), "sum": (SGD(lr=1), "sum"), "add": (Add(), None)}
        for name, (rule, reduce) in (rules | {"replace": (ph.rules.Replace(), None)}).items():
            worker.table(name, 1, rule, reduce=reduce).push([worker.rank, 9], [[4], [8 * (worker.rank + 1)]])
        worker.step(weight=[1e300, 3e300, 0][worker.rank])

    in_threads(bsp, 3, work)
    for name, expected in {
        "mean": [-1, -3, -14],
        "sum": [-4, -4, -24],
        "add": [4, 4, 24],
        "replace": [4, 4, 14],
    }.items():
        assert len(bsp[name]) == 3
        assert bsp[name].pull([0, 1, 9]).ravel() == pytest.approx(expected)


def test_the_lowest_rank_sets_the_settings(bsp):
    def work(worker):
        tensor = worker.tensor("scheduled", 0, SGD(lr=1))
        if worker.rank:
            tensor.configure(lr=10**worker.rank)
        tensor.push(1)
        worker.step()

    in_threads(bsp, 3, work)
    assert bsp["scheduled"].pull() == -10


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_the_lowest_rank_wins_whoever_is_quicker(bsp, name, order):
    turns = [threading.Event() for _ in range(4)]
    turns[0].set()

    def work(worker):
        turns[turn := order.index(worker.rank)].wait()
        tensor = worker.tensor(name, 0, SGD(lr=1 + worker.rank))
        turns[turn + 1].set()
        for _ in range(2):
            tensor.push(1)
            worker.step()
            tensor.configure(lr=10 * (1 + worker.rank))
            worker.barrier()

    in_threads(bsp, 3, work)
    assert bsp[name].pull() == -11


def test_every_worker_starts_from_the_warmed_values(bsp):
    def work(worker):
        shared = worker.tensor("warmed") if worker.rank else worker.tensor("warmed", 0, Add())
        shared.pull()
        for _ in range(0 if worker.rank else 5):
            shared.push(1)
            worker.step()
        worker.barrier()
        return shared.pull()

    assert in_threads(bsp, 3, work) == [5, 5, 5]


def test_waiting_for_a_name_ends_once_nobody_can_create_it(bsp):
    def work(worker):
        if worker.rank == 0:
            with pytest.raises(KeyError, match="never"):
                worker.table("never")
        return worker.step() if worker.rank == 1 else None

    assert in_threads(bsp, 3, work) == [None, True, None]


@pytest.mark.parametrize("action", ["raise", "warn"])
def test_the_balance_check(action):
    def push(worker, name, placement, steps):
        table = worker.table(name, 2, Add(), placement=placement)
        for ids in steps:
            table.push(ids, np.ones((len(ids), 2)))
            worker.step()

    even, too_few, all_ids = np.arange(128) * 2, np.arange(127) * 2, np.arange(128)
    with ph.Cluster(1, 2, balance_check=ph.BalanceCheck(steps=10, action=action)) as cluster:
        for name, placement, steps in [
            ("a", "hash", [even] * 10),
            ("b", "modulo", [too_few] * 10 + [even] * 6 + [all_ids] * 4),
        ]:
            with cluster.connect() as worker:
                push(worker, name, placement, steps)
        complaint = pytest.raises if action == "raise" else pytest.warns
        kind = ph.UnbalancedError if action == "raise" else RuntimeWarning
        with cluster.connect() as worker, complaint(kind, match=r"'c'.*7 of 10.*\[17408, 3072\].*hash"):
            push(worker, "c", "modulo", [even] * 7 + [all_ids] * 3)


def test_paddles_balance_cases():
    from paramhub._client.balance import is_unbalanced

    assert [is_unbalanced(sent, 2.0) for sent in ([10, 10, 40], [9, 11, 40], [0, 0, 0])] == [False, True, False]


def test_ssp_reaches_its_bound_and_never_passes_it():
    with ph.Cluster(2, 2, ph.SSP(staleness=2)) as cluster, cluster.connect() as slow, ThreadPoolExecutor() as threads:
        counts, leads = slow.table("counts", 1, Add()), []

        def hurry():
            with cluster.connect() as fast:
                for _ in range(12):
                    mine, theirs = fast.table("counts").pull([1, 0]).ravel()
                    leads.append(mine - theirs)
                    fast.table("counts").push([1], [[1]])
                    fast.step()

        hurried = threads.submit(hurry)
        for ended in range(10):
            until(lambda: counts.pull(1) >= ended + 3)  # noqa: B023
            assert counts.pull(1) == ended + 3
            counts.push([0], [[1]])
            slow.step()
        hurried.result()
    assert leads == [0, 1] + [2] * 10


def test_a_late_backup_step_counts_on_no_server():
    with ph.Cluster(3, 2, ph.BSP(backups=1)) as cluster:
        began, closed = threading.Barrier(3), threading.Barrier(3)

        def work(worker):
            table = worker.table("w", 1, SGD(lr=0.1), ph.init.Constant(1), placement="modulo")
            table.push([0, 1], [[[2, 4, 100][worker.rank]]] * 2)
            began.wait()
            applied = worker.rank < 2 and worker.step()
            closed.wait()
            return applied or worker.step(), table.pull([0, 1]).ravel().tolist(), worker.steps

        assert in_threads(cluster, 3, work) == [(rank < 2, pytest.approx([0.7, 0.7]), 1) for rank in range(3)]
        assert cluster.stats().counters["steps_dropped"] == 1


def test_asp_drops_what_lags_and_a_slow_declaration_undoes_no_schedule():
    with ph.Cluster(2, 1, ph.ASP(max_lag=1)) as cluster, cluster.connect() as a, cluster.connect() as b:
        ours = a.tensor("w", 0, SGD(lr=100))
        ours.configure(lr=1)
        a.step()
        theirs, applied = b.tensor("w", 0, SGD(lr=100)), []
        for rounds_between in (1, 2, 0):
            theirs.push(10)
            for _ in range(rounds_between):
                ours.push(1)
                a.step()
            applied.append(b.step())
        assert (applied, theirs.pull()) == ([True, False, True], -23)


def test_server_groups_meet_through_the_master():
    with ph.Cluster(2, 2, ph.Groups(1, server_groups=2, reconcile_every=2)) as cluster:
        with cluster.connect() as a, cluster.connect() as b:
            copies = [worker.tensor("w", 10, Add()) for worker in (a, b)]

            def step(worker, change):
                copies[worker.rank].push(change)
                worker.step()
                return [copies[worker.rank].pull(), cluster["w"].pull()]

            assert [step(a, -1), step(a, -1)] == [[9, 10], [8, 8]]
            assert [step(b, 1), step(b, 2)] == [[11, 8], [11, 11]]  # SINGA's case: base 10, replica 13, master 8
            assert step(a, 100) == [108, 11]
            for options in ({"rule": ph.rules.Replace()}, {"rule": ph.rules.FTRL()}, {"rule": Add(), "max_rows": 5}):
                with pytest.raises(ValueError, match="server_groups"):
                    a.table("refused", 1, **options)
        assert cluster["w"].pull() == 111


@pytest.mark.slow
def test_server_groups_lose_no_update(tmp_path):
    def work(worker):
        table, tensor = worker.table("t", 1, Add(), ph.init.Constant(1)), worker.tensor("w", np.zeros(WIDE), Add())
        for step in range(20 + worker.rank):
            table.push([-1, step], [[1], [1]])
            tensor.push(np.ones(WIDE))
            worker.step()
        worker.barrier()
        return table.pull(-1).item(), set(tensor.pull().tolist())

    with ph.Cluster(4, 4, ph.Groups(2, server_groups=2, reconcile_every=3)) as cluster:
        assert in_threads(cluster, 4, work) == [(87, {86})] * 4
        cluster.save(tmp_path)
        expected = {-1: [87], **{step: [1 + min(4, 23 - step)] for step in range(23)}}
        assert contents(cluster["t"]) == contents(ph.load(tmp_path)["t"]) == expected


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"workers": 0}, ValueError, "workers"),
        ({"servers": 1.5}, TypeError, "servers"),
        ({"sync": "bsp"}, TypeError, "ph.BSP"),
        ({"sync": ph.BSP(backups=2)}, ValueError, "backups=2"),
        ({"replicas": 2}, ValueError, "replicas=2"),
        ({"servers": 3, "sync": ph.Groups(1, 2)}, ValueError, "server_groups=2"),
        ({"servers": 4, "sync": ph.Groups(1, 2), "replicas": 2}, ValueError, "replicas"),
        ({"transport": "shm"}, ValueError, "'auto' or 'tcp'"),
        ({"engine": "dask"}, ValueError, "engine"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"checkpoints": "folder"}, TypeError, "ph.Checkpoints"),
    ],
)
def test_wrong_clusters(options, error, text):
    with pytest.raises(error, match=text):
        ph.Cluster(**options)
