"""Partitions and steps, which need no cluster. The numbers are those of SystemDS and DL4J."""

import numpy as np
import pytest
import scipy.sparse

from paramhub._fit import examples
from paramhub._fit.schedule import Schedule


def parts(rows, workers, scheme, seed=0):
    partition = examples.Partition((np.arange(rows), -np.arange(rows)), scheme, workers, seed)
    made = [partition.part(rank) for rank in range(workers)]
    assert all(np.array_equal(x, -y) for x, y in made)
    return [x.tolist() for x, _ in made]


def schedule(sizes, batch_size, local_steps=1, balance=None):
    return Schedule(tuple(sizes), 1, batch_size, local_steps, balance, 0)


def test_contiguous_parts_lose_no_last_row():
    assert parts(10, 3, "contiguous") == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert parts(7, 3, "contiguous") == [[0, 1, 2], [3, 4, 5], [6]]
    assert parts(2, 3, "contiguous") == [[0], [1], []]


def test_round_robin_parts():
    assert parts(10, 3, "round_robin") == [[0, 3, 6, 9], [1, 4, 7], [2, 5, 8]]
    assert parts(1, 2, "round_robin") == [[0], []]


def test_random_parts_cut_one_permutation_that_the_seed_decides():
    made = parts(100, 3, "random")
    rows = np.concatenate(made).tolist()
    assert list(map(len, made)) == [34, 34, 32]
    assert sorted(rows) == list(range(100)) != rows
    assert parts(100, 3, "random") == made != parts(100, 3, "random", seed=1)


def test_overlapping_parts_have_all_rows_in_orders_of_their_own():
    first, second = parts(100, 2, "overlap")
    assert sorted(first) == sorted(second) == list(range(100))
    assert first != second


def test_a_sparse_matrix_is_cut_by_rows():
    data = examples.checked((scipy.sparse.coo_matrix(np.eye(5)), range(5)), "data")
    x, y = examples.Partition(data, "round_robin", 2, 0).part(1)
    np.testing.assert_array_equal(x.toarray(), np.eye(5)[y])


@pytest.mark.parametrize(
    ("balance", "counts"), [(None, [2, 4, 12]), ("min", [2, 2, 2]), ("mean", [6, 6, 6]), ("max", [12, 12, 12])]
)
def test_balance_sets_the_batches_of_an_epoch_and_ignores_an_empty_site(balance, counts):
    config = schedule([100, 200, 600, 0], 50, balance=balance)
    assert [config.batches_per_epoch(rank) for rank in range(4)] == [*counts, 0]
    assert config.total_batches == sum(counts)


def test_a_balanced_site_cycles_on_from_where_its_last_epoch_ended():
    config = schedule([20, 25], 10, "epoch", "min")
    rows = [[config.rows(1, batch) for step in config.steps(1, epoch) for batch in step] for epoch in range(2)]
    assert rows == [[slice(0, 10), slice(10, 20)], [slice(20, 25), slice(0, 10)]]


def test_a_step_is_cut_at_the_end_of_an_epoch():
    assert list(map(len, schedule([70], 10, local_steps=3).steps(0, 1))) == [3, 3, 1]
    assert list(map(len, schedule([70], 10, local_steps="epoch").steps(0, 1))) == [7]
    assert list(schedule([70, 0], 10, local_steps="epoch").steps(1, 0)) == []


def test_a_round_with_dl4js_defaults_has_320_examples():
    config = schedule([1000] * 4, 16, local_steps=5)
    rows = [config.rows(rank, batch) for rank in range(4) for batch in next(config.steps(rank, 0))]
    assert sum(each.stop - each.start for each in rows) == 320
