"""Functions on the servers, against NumPy."""

import threading

import numpy as np
import pytest

import paramhub as ph
from paramhub import functions

IDS = np.arange(-20_000, 20_000) * 3
ROWS = np.random.default_rng(0).standard_normal((len(IDS), 64), np.float32).round(1)


@pytest.fixture
def table(worker, name):
    table = worker.table(name, 64, ph.rules.SGD(lr=0, momentum=0.5))
    table.assign(IDS, ROWS)
    return table


def test_built_in_functions(worker, table, name):
    for parameter in (table, worker.tensor(f"{name} 2", ROWS, ph.rules.Add())):
        assert parameter.compute(functions.sum) == pytest.approx(ROWS.sum(dtype=float))
        assert (parameter.compute(functions.min), parameter.compute(functions.max)) == (ROWS.min(), ROWS.max())
        assert parameter.compute(functions.nnz) == np.count_nonzero(ROWS)
        assert parameter.compute(functions.scale, factor=4) is None
        parameter.compute(functions.scale(0.5))
        assert parameter.compute(functions.norm) == pytest.approx(2 * np.linalg.norm(ROWS.astype(float)))
        parameter.compute(functions.fill, value=3)
        assert parameter.compute(functions.sum) == 3 * ROWS.size


def test_top_k(table):
    query = np.random.default_rng(1).standard_normal(64)
    ids, scores = table.compute(functions.top_k, query=query, k=5)
    best = np.argsort(-(ROWS @ query))[:5]
    assert ids.tolist() == IDS[best].tolist()
    np.testing.assert_allclose(scores, (ROWS @ query)[best], rtol=1e-5)
    assert len(table.compute(functions.top_k(query, 10**9))[0]) == len(IDS)


def test_an_empty_table(worker, name):
    table = worker.table(name, 2, ph.rules.Add())
    assert table.compute(functions.sum) == table.compute(functions.norm) == 0
    assert [len(part) for part in table.compute(functions.top_k([1, 1], 3))] == [0, 0]
    with pytest.raises(ValueError, match="stores none"):
        table.compute(functions.max)


def test_slots_and_flat_positions(worker, table, shared_cluster, name):
    @ph.function(merge=lambda parts: sorted(pair for part in parts for pair in part))
    def nonzero(ids, rows, label):
        return [[label, int(ids[at]), float(rows[at].sum())] for at in np.flatnonzero(rows.any(axis=1))]

    tensor, grad = worker.tensor(f"{name} 2", np.zeros((200, 200)), ph.rules.Adam(betas=(0.5, 0.75))), np.zeros(40_000)
    grad[[3, 39_999]] = 2
    tensor.push(grad.reshape(200, 200))
    table.push([3], np.ones((1, 64)))
    worker.step()
    assert table.compute(nonzero, slot=0, label="a") == [["a", 3, 64]]
    tensor.compute(functions.scale, slot=1, factor=5)
    assert shared_cluster[f"{name} 2"].compute(nonzero, slot=1, label="b") == [["b", 3, 5], ["b", 39_999, 5]]
    with pytest.raises(ValueError, match="no slot 1"):
        table.compute(functions.sum, slot=1)


def test_a_failing_function_changes_nothing_and_shows_its_traceback(table):
    @ph.function(writes=True)
    def fails_late(ids, rows):
        rows[:] = 0
        if IDS[-1] in ids:
            raise LookupError("the last row")

    @ph.function(merge=sum)
    def writes_unasked(ids, rows):
        rows[:] = 0

    lock = threading.Lock()

    @ph.function()
    def unsendable(ids, rows):
        return lock.locked()

    for function, arguments, error, text in [
        (fails_late, {}, LookupError, r"(?s)in fails_late.*the last row"),
        (writes_unasked, {}, ValueError, "read-only"),
        (unsendable, {}, ValueError, "cannot be sent.*lock"),
        (functions.fill, {"value": np.nan}, ValueError, "NaN"),
        (functions.fill, {"value": object()}, TypeError, "numbers, strings"),
        (functions.fill, {"values": 1}, TypeError, "fill takes"),
        (len, {}, TypeError, "@ph.function"),
    ]:
        with pytest.raises(error, match=text):
            table.compute(function, **arguments)
    assert np.array_equal(table.pull(IDS), ROWS)


def test_workers_send_names_and_never_code(shared_cluster, name):
    @ph.function(merge=sum)
    def from_the_driver(ids, rows):
        return len(ids)

    def work(worker):
        @ph.function(merge=sum)
        def from_a_worker(ids, rows):
            return len(ids)

        tensor = worker.tensor(name, np.zeros(5), ph.rules.Add())
        try:
            return tensor.compute(from_a_worker)
        except ValueError as error:
            return tensor.compute(from_the_driver), str(error)

    ((count, refusal),) = shared_cluster.run(work)
    assert count == 5
    assert "never code" in refusal
