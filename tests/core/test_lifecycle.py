"""A model that lives for long: deleting and expiring rows, changing limits, dropping, warm starts, and attaching."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import safetensors.numpy
from support import contents, until

import paramhub as ph

IDS = np.arange(-40, 40)


@pytest.fixture(scope="module")
def other():
    """It has another number of servers than the shared cluster."""
    with ph.Cluster(workers=1, servers=3, balance_check=None) as cluster:
        yield cluster


class Reference:
    """A table of dim 1 with Adagrad(lr=1), by the rules in the docs."""

    def __init__(self, min_count, expire_after):
        self.min_count, self.expire_after, self.round = min_count, expire_after, 0
        self.rows, self.counts = {}, {}  # By id: a value and its sum of squares, or a count; and the last write.

    def push(self, ids, grads):
        self.round += 1
        for key, grad in zip(ids.tolist(), grads.ravel().tolist(), strict=True):
            count = self.counts.pop(key, (0, 0))[0] + 1
            if key in self.rows or count >= self.min_count:
                value, squares, _ = self.rows.get(key, (0, 0, 0))
                self.rows[key] = value - grad / (squares + grad**2) ** 0.5, squares + grad**2, self.round
            else:
                self.counts[key] = count, self.round
        self.set_limits(expire_after=self.expire_after)

    def assign(self, ids, values):
        for key, value in zip(ids.tolist(), values.ravel().tolist(), strict=True):
            self.counts.pop(key, None)
            self.rows[key] = value, self.rows.get(key, (0, 0, 0))[1], self.round

    def delete(self, ids):
        for key in ids.tolist():
            self.rows.pop(key, None)
            self.counts.pop(key, None)

    def set_limits(self, expire_after):
        self.expire_after = expire_after
        for store in (self.rows, self.counts):
            for key in [key for key, (*_, written) in store.items() if written + expire_after <= self.round]:
                del store[key]


def saved_arrays(path, name, key):
    model = json.loads((path / "manifest.json").read_text())["model"]
    (files,) = (each["files"] for each in model["parameters"] if each["spec"]["name"] == name)
    parts = [safetensors.numpy.load_file(path / model["parts"] / file["name"]) for file in files]
    return sorted(value for part in parts if key in part for value in part[key].tolist())


def test_deletion_and_expiry_follow_the_rules_on_any_servers_and_across_saves(shared_cluster, other, name, tmp_path):
    reference, rng = Reference(min_count=2, expire_after=7), np.random.default_rng(0)
    for life, cluster in enumerate([shared_cluster, other, shared_cluster]):
        if life:
            cluster.load(tmp_path, names=[name])
        with cluster.connect() as worker:
            table = worker.table(name, 1, ph.rules.Adagrad(lr=1), min_count=2, expire_after=reference.expire_after)
            for step in range(20):
                pushed, assigned, deleted = (rng.choice(IDS, size, replace=False) for size in (step % 4 * 8 + 1, 2, 4))
                grads, values = rng.random((len(pushed), 1), np.float32) + 1, rng.random((2, 1), np.float32)
                for each in (table, reference):
                    each.assign(assigned, values)
                    each.delete(np.concatenate([deleted, deleted[:1], [1000]]))
                    if step == 10:
                        each.set_limits(expire_after=(3, 9, 5)[life])
                    each.push(pushed, grads)
                worker.step()
                worker.step()  # A round that pushes nothing to the table is none of its rounds.
                assert IDS[table.contains(IDS)].tolist() == sorted(reference.rows)
                expected = [reference.rows.get(key, (0,))[0] for key in IDS.tolist()]
                np.testing.assert_allclose(table.pull(IDS).ravel(), expected, atol=1e-5)
        cluster.save(tmp_path)
        assert saved_arrays(tmp_path, name, "waiting_ids") == sorted(reference.counts) != []
    table = shared_cluster[name]
    assert len(table) == len(reference.rows) > 0
    assert table.contains(IDS.reshape(4, 2, 10)).shape == (4, 2, 10)
    assert table.contains([]).shape == (0,)
    table.delete([])


def test_limits_come_and_go(worker, name):
    table = worker.table(name, 1, ph.rules.Add(), placement="modulo")

    def push(*steps):
        for ids in steps:
            table.push(ids, np.ones((len(ids), 1)))
            worker.step()
        return sorted(contents(table))

    assert push([0], [2], [4]) == [0, 2, 4]
    table.set_limits(expire_after=2)  # The rows count as written in this round.
    assert push([6]) == [0, 2, 4, 6]
    assert push([2]) == [2, 6]
    table.set_limits(max_rows=2, min_count=2)  # The server of even ids has room for one.
    assert push() == [2]
    table.set_limits(max_rows=None)
    assert push([8], [8, 10]) == [8]
    table.set_limits(min_count=None, expire_after=None)
    assert push([12], [12], [12]) == [8, 12]
    for wrong in ({"expire_after": 0}, {"max_rows": -1}, {"min_count": 0}):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            table.set_limits(**wrong)
    with pytest.raises(ValueError, match="set_limits"):
        worker.table(name, expire_after=2)


def test_a_save_and_a_load_do_not_change_which_rows_are_evicted(shared_cluster, worker, name, tmp_path):
    rng, copy = np.random.default_rng(0), f"{name} again"
    tables = [worker.table(name, 1, ph.rules.Add(), max_rows=20)]
    for step in range(30):
        ids = rng.choice(IDS, 7)  # Rows of one round are equally old, and only some of them leave.
        for table in tables:
            table.push(ids, np.ones((7, 1)))
        worker.step()
        if step % 10 == 9:
            shared_cluster.save(tmp_path)
            shared_cluster.load(tmp_path, names={name: copy})
            tables[1:] = [worker.table(copy)]
        assert contents(tables[0]) == contents(tables[-1])
    assert len(tables[1]) == 20


def test_dropping_frees_the_memory_and_the_name(other):
    servers = [psutil.Process(server.pid) for server in other.status().servers]

    def memory():
        return sum(info.rss - info.shared for info in (server.memory_info() for server in servers))

    with other.connect() as worker:
        table = worker.table("large", 256, ph.rules.Adam())
        table.push(np.arange(20_000), np.ones((20_000, 256), np.float32))
        worker.step()
        assert len(table) == 20_000
        assert "large" in list(other)
        before = memory()
        other.drop("large")
        assert before - memory() > 0.9 * 20_000 * 3 * 256 * 4
        assert "large" not in list(other)
        for use in (
            lambda: table.pull([1]),
            lambda: table.delete([1]),
            lambda: len(table),
            lambda: other.drop("large"),
        ):
            with pytest.raises(KeyError, match="large"):
                use()
        assert worker.tensor("large", [1, 2], ph.rules.Add()).pull().tolist() == [1, 2]


def test_a_warm_start_keeps_the_values_and_takes_another_optimiser(shared_cluster, other, tmp_path):
    rng = np.random.default_rng(0)
    with shared_cluster.connect() as worker:
        table = worker.table("day 1 rows", 2, ph.rules.Adagrad(lr=1), max_rows=200)
        head = worker.tensor("day 1 head", np.zeros(40_000), ph.rules.SGD(lr=1, momentum=0.9))
        worker.tensor("day 1 unused", 0, ph.rules.Add())
        for _ in range(3):
            table.push(IDS, rng.normal(size=(80, 2)))
            head.push(rng.normal(size=40_000))
            worker.step()
        rows, values = table.pull(IDS), head.pull()
    shared_cluster.save(tmp_path)
    names = {"day 1 rows": "rows", "day 1 head": "head"}

    model = ph.load(tmp_path, names=names, state=False)
    assert (list(model), model.round) == (["rows", "head"], shared_cluster.status().round)
    assert np.array_equal(model["rows"].pull(IDS), rows)
    assert np.array_equal(model["head"].pull(), values)
    with pytest.raises(ValueError, match="no slot"):
        model["rows"].compute(ph.functions.sum, slot=0)
    for load in (ph.load, other.load):
        with pytest.raises(KeyError, match="no parameter 'absent'"):
            load(tmp_path, names=["absent"])
        with pytest.raises(TypeError, match="list of names"):
            load(tmp_path, names="day 1 rows")

    other.load(tmp_path, names=names, state=False)
    assert "day 1 unused" not in other
    with other.connect() as worker:
        with pytest.raises(ValueError, match="dim"):
            worker.table("rows", 3, ph.rules.Adam())
        table = worker.table("rows", 2, ph.rules.Adam(lr=0.5), expire_after=1)
        head = worker.tensor("head", np.ones(40_000), ph.rules.Adam(lr=0.5))
        table.push(IDS[:50], np.full((50, 2), 3))
        head.push(np.full(40_000, -2))
        worker.step()  # Adam's first step, from a state of zero, is the rate times the gradient's sign.
        assert len(table) == 50
        np.testing.assert_allclose(table.pull(IDS[:50]), rows[:50] - 0.5, atol=1e-5)
        np.testing.assert_allclose(head.pull(), values + 0.5, atol=1e-5)
        shared_cluster.load(tmp_path, names=["day 1 rows"])
    with shared_cluster.connect() as worker, pytest.raises(ValueError, match="state=False"):
        worker.table("day 1 rows", 2, ph.rules.Adam())


def test_an_attached_model_reads_during_a_run_and_holds_up_nothing(other):
    def count(worker):
        total, stop = worker.table("total", 1, ph.rules.Add()), worker.tensor("stop", 0, ph.rules.Add())
        while not stop.pull():
            total.push(IDS, np.ones((80, 1)))
            worker.step()
        return worker.steps

    first = other.status().round
    with ph.attach(other.address, other.token) as model, ThreadPoolExecutor(1) as thread:
        run = thread.submit(other.run, count)
        until(lambda: "stop" in model or run.done())
        try:
            for _ in range(3):
                before = model.round
                assert before - first <= model["total"].pull(7) <= model.round - first
                until(lambda: model.round > before + 5 or run.done())  # noqa: B023
            for change in (lambda: model["total"].delete([1]), lambda: model["stop"].assign(1)):
                with pytest.raises(TypeError, match="read-only"):
                    change()
        finally:
            other["stop"].assign(1)
        (steps,) = run.result()
        assert contents(model["total"]) == {key: [steps] for key in IDS.tolist()}
    with pytest.raises(ph.ClusterLost, match="closed"):
        model["total"]
