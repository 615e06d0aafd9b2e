"""Tables and tensors, as one worker and the driver use them."""

import numpy as np
import pytest
from support import contents

import paramhub as ph

Add, SGD = ph.rules.Add, ph.rules.SGD
EXTREMES = [0, -1, -2, 2**63 - 1, -(2**63)]


def test_no_id_is_reserved_and_repeats_are_summed_first(worker, name):
    table = worker.table(name, 1, ph.rules.Adagrad(lr=1))
    table.push(EXTREMES * 2, [[3]] * 5 + [[-1]] * 5)
    table.push(np.array([2**64 - 1], np.uint64), [[-6]])
    assert worker.step()
    assert contents(table) == {key: [1.0 if key == -1 else -1.0] for key in EXTREMES}


def test_ids_of_any_shape_and_inputs_of_any_layout(worker, name):
    table = worker.table(name, 3, Add())
    ids, grads = np.arange(24, dtype=">i2").reshape(4, 6)[::2, ::3], np.arange(12.0).reshape(3, 2, 2).T
    expected = grads.copy()
    table.push(ids, grads)
    grads[:] = 99  # inputs may be reused at once
    table.push([], [])
    worker.step()
    assert np.array_equal(table.pull(ids), expected)
    assert table.pull(3).tolist() == expected[0, 1].tolist()
    assert table.pull([]).shape == (0, 3)
    assert table.pull(np.empty((2, 0), int)).shape == (2, 0, 3)


@pytest.mark.parametrize("options", [{}, {"max_rows": 10**6}])
def test_large_steps_with_an_assignment_between_pull_and_push(worker, name, options):
    table, rng = worker.table(name, 16, Add(), **options), np.random.default_rng(0)
    expected, stored = np.zeros((100_000, 16), np.float32), set()
    for step in range(6):
        if step % 3 == 0:
            ids = rng.permutation(len(expected))[:40_000]
        assert np.array_equal(table.pull(ids), expected[ids])
        if step % 3 == 0:
            table.assign(ids[::7], np.ones((len(ids[::7]), 16)))
            expected[ids[::7]] = 1
        if step == 2:
            ids[[100, 20_000]] = ids[[20_000, 100]]
        table.push(ids, grads := rng.integers(9, size=(len(ids), 16)))
        worker.step()
        expected[ids] += grads
        stored.update(ids.tolist())
    assert np.array_equal(table.pull(range(len(expected))), expected)
    assert len(table) == len(stored)


def test_a_push_after_the_pulled_ids_changed_in_place(worker, name):
    table, ids = worker.table(name, 1, Add()), np.array([1, 1, 2])
    table.pull(ids)
    ids[1] = 3
    table.push(ids, [[1], [2], [4]])
    worker.step()
    assert contents(table) == {1: [1], 3: [2], 2: [4]}


def test_pulls_store_nothing_and_initial_rows_are_fixed(worker, name):
    table = worker.table(name, 7, Add(), ph.init.Normal(std=2, mean=1))
    rows = table.pull(np.arange(30_000))
    assert len(table) == 0
    assert (rows.mean(), rows.std()) == pytest.approx((1, 2), abs=0.02)
    assert (np.abs(rows - 1) > 2 * 1.96).mean() == pytest.approx(0.05, abs=0.003)
    assert np.abs(np.corrcoef(np.hstack([rows[1:], rows[:-1]]).T) - np.eye(14)).max() < 0.03
    table.push([5], np.zeros((1, 7)))
    worker.step()
    assert np.array_equal(table.pull([6, 5], missing="zeros"), [np.zeros(7), rows[5]])
    assert not np.array_equal(worker.table(f"{name} 2", 7, Add(), ph.init.Normal(std=2, mean=1)).pull(5), rows[5])
    uniform = worker.table(f"{name} 3", 5, Add(), ph.init.Uniform(2, 3)).pull(np.arange(9000))
    assert (uniform.min(), uniform.mean(), uniform.max()) == pytest.approx((2, 2.5, 3), abs=0.01)
    assert worker.table(f"{name} 4", 2, Add(), ph.init.Constant(4)).pull([9]).tolist() == [[4, 4]]


def test_what_no_step_pushed_is_not_touched(worker, name):
    rule = SGD(lr=0.5, momentum=0.5, weight_decay=1)
    table, tensor = worker.table(name, 1, rule, ph.init.Constant(1)), worker.tensor(f"{name} 2", [1], rule)
    table.push([1], [[1]])
    tensor.push([1])
    for _ in range(3):
        table.push([2], [[1]])
        worker.step()
    assert table.pull(1) == tensor.pull() == 0


def test_assign_keeps_the_state(worker, shared_cluster, name):
    table, tensor = worker.table(name, 1, SGD(1, 0.5)), worker.tensor(f"{name} 2", 0, SGD(1, 0.5))
    for grad in (2, 0):
        shared_cluster[name].assign([7, 7], [[5], [10]])
        shared_cluster[f"{name} 2"].assign(10)
        table.push([7], [[grad]])
        tensor.push(grad)
        worker.step()
    assert table.pull(7) == tensor.pull() == 9


@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (3, 700_001)])
def test_tensors_of_any_shape(worker, shared_cluster, name, shape):
    start = np.random.default_rng(0).standard_normal(shape).astype(np.float32)
    tensor = worker.tensor(name, start, Add())
    tensor.push(start)
    tensor.push(2 * start)
    worker.step()
    expected, out = start + (start + 2 * start), np.empty(shape, np.float32, order="F")
    assert tensor.pull(out=out) is out
    for result in (out, tensor.pull(), shared_cluster[name].pull()):
        assert result.shape == shape
        assert np.array_equal(result, expected)


def test_a_pull_of_the_latest_version_moves_no_values(shared_cluster, name):
    for _ in range(2):  # The second worker joins after a drop.
        with shared_cluster.connect() as worker:
            tensor = worker.tensor(name, np.ones(50_000), Add())
            before = shared_cluster.stats().counters["bytes_pulled"]
            tensor.pull()[:] = 5  # the caller's array is its own
            worker.step()
            assert (tensor.pull() == 1).all()
            assert shared_cluster.stats().counters["bytes_pulled"] - before == 200_000
            shared_cluster[name].assign(np.zeros(50_000))
            assert not tensor.pull().any()
        shared_cluster.drop(name)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e300])
@pytest.mark.parametrize("where", ["rows", "repeats", "tensor"])
def test_a_gradient_that_is_not_finite_discards_the_whole_step(worker, name, bad, where):
    table, tensor = worker.table(name, 1, Add()), worker.tensor(f"{name} 2", [0], Add())
    table.push([1, 2 - (where == "repeats")], [[1], [1 if where == "tensor" else bad]])
    tensor.push([bad if where == "tensor" else 1])
    with pytest.raises(ValueError, match="NaN or infinity"):
        worker.step()
    table.push([3], [[bad]])
    assert worker.step(weight=0)
    table.push([4], [[1]])
    worker.step()
    assert (contents(table), tensor.pull(), worker.steps) == ({4: [1]}, 0, 2)


def test_wrong_arguments_change_nothing(worker, shared_cluster):
    table, tensor = worker.table("rows", 2, SGD(lr=1)), worker.tensor("values", [0, 0], SGD(lr=1))
    table.push([1], [[1, 1]])
    for call, error, text in [
        (lambda: table.pull([1.5]), TypeError, "integers"),
        (lambda: table.pull(["a"]), TypeError, "hash_ids"),
        (lambda: table.pull([True]), TypeError, "bool"),
        (lambda: table.pull([2**64]), TypeError, "int64"),
        (lambda: table.pull([1], missing="none"), ValueError, "'init' or 'zeros'"),
        (lambda: table.pull(np.broadcast_to(1, 2**40)), ValueError, "limit"),
        (lambda: table.pull(range(2**40)), ValueError, "limit"),
        (lambda: table.push([1], [1, 1]), ValueError, r"'rows'.*\(1, 2\), not \(2,\)"),
        (lambda: table.push([1], [["a", "b"]]), TypeError, "real numbers"),
        (lambda: table.assign([1], [[np.nan, 1]]), ValueError, "NaN"),
        (lambda: table.configure(rate=1), TypeError, "no setting 'rate'"),
        (lambda: table.configure(lr=-1), ValueError, "lr"),
        (lambda: table.configure(momentum=0.9), ValueError, "other optimiser state"),
        (lambda: tensor.push([1]), ValueError, "shape"),
        (lambda: tensor.push([1j, 1]), TypeError, "complex"),
        (lambda: tensor.pull(out=np.zeros(2)), TypeError, "float32"),
        (lambda: tensor.pull(out=np.zeros(3, np.float32)), ValueError, "shape"),
        (lambda: worker.step(weight=-1), ValueError, "weight"),
        (lambda: worker.step(weight=np.nan), ValueError, "weight"),
        (lambda: worker.table("rows", 3, SGD()), ValueError, "dim=2.*dim=3"),
        (lambda: worker.table("rows", 2, ph.rules.Adam()), ValueError, "SGD.*Adam"),
        (lambda: worker.table("rows", 2, SGD), TypeError, "call it"),
        (lambda: worker.table("values"), ValueError, "tensor of shape"),
        (lambda: worker.tensor("values", [0], SGD()), ValueError, r"\(2,\).*\(1,\)"),
        (lambda: worker.table("wide", 2**20, SGD()), ValueError, "dim must be at most"),
        (lambda: worker.tensor("huge", np.broadcast_to(0, 2**40), SGD()), ValueError, "limit"),
        (lambda: worker.table("ruleless", 2), TypeError, "dim and rule"),
        (lambda: worker.table("absent"), KeyError, "absent"),
        (lambda: worker.table(""), ValueError, "name"),
        (lambda: shared_cluster["absent"], KeyError, "absent"),
        (lambda: shared_cluster["rows"].push([1], [[1, 1]]), TypeError, "only a worker"),
    ]:
        with pytest.raises(error, match=text):
            call()
    worker.step()
    assert (contents(table), tensor.pull().tolist()) == ({1: [-1, -1]}, [0, 0])


def test_settings_change_from_the_current_step_on(worker, shared_cluster, name):
    table, ids = worker.table(name, 1, SGD(lr=1)), np.arange(20)

    def change():
        before = table.pull(ids)
        table.push(ids, np.ones((20, 1)))
        worker.step()
        (difference,) = set((before - table.pull(ids)).ravel().tolist())
        return difference

    table.configure(lr=2)
    assert (change(), change()) == (2, 2)
    shared_cluster[name].configure(lr=4)
    assert change() == 4
    worker.table(name, 1, SGD(lr=8), ph.init.Constant(5))
    assert change() == 8
    assert table.pull(99) == 0


def test_pending_pushes_are_discarded_with_a_warning(shared_cluster, name):
    with pytest.warns(RuntimeWarning, match="discarded"), shared_cluster.connect() as worker:
        table = worker.table(name, 1, Add())
        table.push([1], [[1]])
    assert len(shared_cluster[name]) == 0
    with pytest.raises(ph.ClusterLost, match="has left"):
        table.pull([1])


def test_min_count_counts_rounds_and_discards_earlier_gradients(worker, name):
    table = worker.table(name, 1, Add(), min_count=3)
    for turn, ids in enumerate([[1, 2, 2, 2], [1, 2], [1], [1, 3]]):
        table.push(ids, np.full((len(ids), 1), 10**turn))
        worker.step()
    assert contents(table) == {1: [1100]}


def test_max_rows_keeps_the_rows_updated_last(worker, name):
    table = worker.table(name, 1, SGD(1, 0.5), placement="modulo", max_rows=4)
    for ids in ([0, 1], [2, 3], [0], [4, 5]):
        table.push(ids, np.ones((len(ids), 1)))
        table.pull([2])  # reading is no update
        worker.step()
    assert contents(table) == {0: [-2.5], 3: [-1], 4: [-1], 5: [-1]}
    table.assign(np.arange(100, 200), np.ones((100, 1)))
    assert len(table) == 4


def test_chunks_cover_a_large_table(worker, name):
    table, ids = worker.table(name, 64, Add()), np.arange(60_000) * 7
    table.assign(ids, np.repeat(ids[:, None], 64, axis=1))
    chunks = list(table.chunks())
    assert len(chunks) > 2
    assert np.array_equal(np.sort(np.concatenate([ids for ids, _ in chunks])), ids)
    assert all((rows == ids[:, None]).all() for ids, rows in chunks)
