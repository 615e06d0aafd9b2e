"""Functions over several parameters."""

import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file
from sklearn.linear_model import LogisticRegression
from support import until

import paramhub as ph
from paramhub.functions import axpy, copy, dot


@ph.function(merge=sum)
def difference_after_a_pause(ids, rows, folder, other):
    import time
    from pathlib import Path

    Path(folder, "begun").touch()
    while not Path(folder, "trained").exists():
        time.sleep(0.01)
    return float(np.abs(rows - other).sum())


@ph.function(writes=True)
def multiply(ids, rows, first, second):
    rows[:] = first * second


@pytest.mark.parametrize("shape", [(), (7, 3), (3 * 16384 + 5,)])
def test_tensors_of_any_name_and_rule_meet_on_the_servers(worker, shared_cluster, tmp_path, shape):
    x, y = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)
    a, c = worker.tensor("a", x, ph.rules.Adam()), worker.tensor("d", x, ph.rules.Add())
    b = worker.tensor("b", y, ph.rules.Add())
    before = shared_cluster.stats().counters["bytes_pulled"]
    assert a.compute(dot, other=b) == pytest.approx(np.sum(x * y, dtype=np.float64), rel=1e-5)
    a.compute(axpy, alpha=2.0, other=b)
    shared_cluster["d"].compute(multiply, shared_cluster["a"], second=shared_cluster["b"])
    b.compute(axpy(-0.5, b))
    assert shared_cluster.stats().counters["bytes_pulled"] == before
    np.testing.assert_array_equal(worker.pull(a, b, c), [x + 2 * y, y / 2, (x + 2 * y) * y])
    with pytest.raises(ValueError, match="Nothing was changed"):
        b.compute(axpy, 3e38, worker.tensor("huge", np.full(shape, 1e30), ph.rules.Add()))
    a.compute(copy, other=b)
    a.compute(copy, other=b, slot=1)
    assert a.compute(dot, other=b, slot=1) == pytest.approx(np.sum(y * y, dtype=np.float64) / 4, rel=1e-5)
    shared_cluster.save(tmp_path)
    saved = ph.load(tmp_path)
    assert saved["a"].compute(dot, other=saved["b"]) == pytest.approx(np.sum(y * y, dtype=np.float64) / 4, rel=1e-5)


def test_a_table_gets_the_rows_that_a_pull_of_its_ids_would_give(worker):
    a, b = worker.table("a", 2, ph.rules.Add()), worker.table("b", 2, ph.rules.Add(), ph.init.Constant(10))
    a.assign([1, 2], [[1, 2], [3, 4]])
    b.assign([2, 3], [[5, 6], [7, 8]])
    assert a.compute(dot, other=b) == 30 + 39
    a.compute(axpy, alpha=2, other=b)
    assert (a.pull([1, 2]).tolist(), len(a), len(b)) == ([[21, 22], [13, 16]], 2, 2)


def test_what_does_not_match_is_refused(worker, shared_cluster):
    add = ph.rules.Add()
    table, tensor = worker.table("t", 2, add), worker.tensor("w", [1, 2], add)
    table.assign([1], [[1, 2]])
    for parameter, other, cause in [
        (tensor, table, "tensors of one shape"),
        (tensor, worker.tensor("column", [[1], [2]], add), "tensors of one shape"),
        (table, worker.table("modulo", 2, add, placement="modulo"), "placements"),
        (table, worker.table("narrow", 1, add), "same dim"),
        (tensor, shared_cluster["w"], "same worker"),
        (tensor, np.ones((2, 1)), "other must be a tensor"),
    ]:
        with pytest.raises(ValueError, match=cause):
            parameter.compute(dot, other=other)


@pytest.mark.parametrize("kind", ["tables", "tensors"])
def test_all_operands_are_at_one_round_while_training_goes_on(worker, shared_cluster, tmp_path, kind):
    ids, ones = np.arange(1500), np.ones((1500, 4096), np.float32)  # Each server has several chunks.
    if kind == "tables":
        pair = [worker.table(name, 4096, ph.rules.Add(), decay=ph.Decay(l2=0.5)) for name in "ab"]
    else:
        pair = [worker.tensor(name, ones, ph.rules.Add()) for name in "ab"]

    def step():
        for each in pair:
            each.push(ids[:: 1 + worker.steps], ones[:: 1 + worker.steps]) if kind == "tables" else each.push(ones)
        worker.step()

    step()
    shared_cluster["a"].compute(difference_after_a_pause, str(ready(tmp_path / "first")), shared_cluster["b"])
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(
            shared_cluster["a"].compute, difference_after_a_pause, str(tmp_path), shared_cluster["b"]
        )
        until((tmp_path / "begun").exists)
        step()
        pair[0].compute(ph.functions.nnz)  # Every server has applied the step.
        (tmp_path / "trained").touch()
    assert result.result() == 0


def test_no_round_waits_for_a_slow_function_that_has_its_table_as_an_operand(tmp_path):
    ids = np.arange(4096)

    def declare(worker):
        for name in "ab":
            worker.table(name, 1024, ph.rules.Add()).assign(ids, np.ones((4096, 1024), np.float32))

    def train(worker):
        table = worker.table("b", 1024, ph.rules.Add())
        for _ in range(2):  # The first round sets 16 MB aside, which is more than a function's own table may.
            table.push(ids, np.ones((4096, 1024), np.float32))
            worker.step()
        return float(table.pull(ids).min())

    with ph.Cluster(workers=1, memory_limit="200MB") as cluster, ThreadPoolExecutor(1) as thread:
        cluster.run(declare)
        a, b = cluster["a"], cluster["b"]
        a.compute(difference_after_a_pause, str(ready(tmp_path / "first")), b)
        result = thread.submit(a.compute, difference_after_a_pause, str(tmp_path), b)
        until((tmp_path / "begun").exists)
        assert cluster.run(train) == [3]
        (tmp_path / "trained").touch()
        assert result.result() == 0  # A round that had waited in vain would have cancelled the function.


def ready(folder):
    folder.mkdir()
    (folder / "trained").touch()
    return folder


@pytest.mark.slow
def test_owl_qn_reaches_scikit_learns_objective(tmp_path, monkeypatch, capsys):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(500, 30))
    labels = np.sign(features[:, :5].sum(1) + rng.logistic(size=500))
    dump_svmlight_file(features, labels, str(tmp_path / "data"))
    monkeypatch.setattr(sys, "argv", ["lbfgs.py", str(tmp_path / "data"), "--l1", "0.02"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "lbfgs.py"), run_name="__main__")
    reference = LogisticRegression(l1_ratio=1, C=1 / (0.02 * 500), solver="liblinear", fit_intercept=False, tol=1e-8)
    (weights,) = reference.fit(features, labels).coef_
    objective = np.logaddexp(0, -labels * (features @ weights)).mean() + 0.02 * np.abs(weights).sum()
    words = capsys.readouterr().out.replace(",", "").split()
    assert (float(words[1]), int(words[3])) == (pytest.approx(objective, rel=1e-4), np.count_nonzero(weights))
