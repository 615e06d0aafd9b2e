"""The choice of features, the linear start, and the test that an epoch must pass to replace it."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge

from paramhub.tabular._data.batch import Batch
from paramhub.tabular._models.numbers import choose_numbers
from paramhub.tabular._models.posterior import Posterior
from paramhub.tabular._models.quality import Scored
from paramhub.tabular._models.sparse import Linear
from paramhub.tabular._models.target import Target

BINARY = Target("binary", 0.0, 1.0)


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_one_pass_over_blocks_comes_close_to_solving_all_rows(task):
    random, rows, penalty = np.random.default_rng(0), 8000, 4.0
    # Each row has the bias, two correlated numbers, one of 7 frequent ids and one of 800 rare ones.
    ids = np.column_stack([[1] * rows, [2] * rows, random.integers(3, 10, rows), random.integers(10, 810, rows)])
    values = np.ones((rows, 4), np.float32)
    values[:, :2] = random.normal(size=(rows, 1)) + random.normal(0, 0.3, (rows, 2))
    matrix = np.zeros((rows, 810))
    np.put_along_axis(matrix, ids, values, axis=1)
    noise = random.logistic(size=rows) if task == "binary" else random.normal(size=rows)
    labels = matrix @ random.normal(0, 0.5, 810) + noise
    labels, weights = (labels > 0) * 1.0 if task == "binary" else labels, random.uniform(1, 3, rows).astype(np.float32)
    batch = Batch(labels, np.arange(rows + 1) * 4, ids.ravel(), values.ravel(), weights)

    def solved(count):
        model = LogisticRegression(C=1 / penalty, tol=1e-6) if task == "binary" else Ridge(penalty)
        model.fit(matrix[:count], labels[:count], weights[:count] / 2)
        return np.append(model.intercept_, model.coef_.ravel()[1:])

    seen = np.union1d(ids[:1000], [0])
    first, penalties = Linear(seen, solved(1000)[seen]), np.where(seen, penalty, 1e-6)
    posterior = Posterior(first, np.arange(10), penalties, batch.between(0, 1000), Target(task, 0.0, 1.0), unit=0.5)
    for start in range(1000, rows, 1000):
        posterior.add(batch.between(start, start + 1000), lambda new: np.full(len(new), penalty))
    exact = Linear(np.arange(810), solved(rows)).scores(batch)
    assert np.abs(posterior.model().scores(batch) - exact).mean() < 0.03
    assert np.abs(first.scores(batch) - exact).mean() > 0.2


def test_a_few_positive_rows_do_not_show_that_a_surer_model_is_better():
    def beats(copies):
        truth = np.tile([1.0] * 3 + [0.0] * 72, copies)
        start, surer = (Scored(truth, np.where(truth, 0.5, low), np.ones(len(truth))) for low in (0.02, 0.001))
        return surer.beats(start, BINARY)

    assert not beats(1)
    assert beats(10)


def test_counts_are_amounts_and_popular_ids_are_not_though_both_have_a_heavy_tail():
    random, rows = np.random.default_rng(0), 30_000
    counts = np.floor(np.exp(random.normal(2, 2, rows)))
    popularity = random.pareto(1, 3000)
    films = random.choice(np.cumsum(np.ceil(np.geomspace(1, 5000, 3000))), rows, p=popularity / popularity.sum())
    values = np.column_stack([counts, films]).astype(np.float32).ravel()
    sample = Batch(random.integers(2, size=rows) * 1.0, np.arange(rows + 1) * 2, np.ones(2 * rows, np.int64), values)
    assert list(choose_numbers(sample, {"count": "both", "film": "both"}, rows)) == ["count"]


@pytest.mark.parametrize("seed", range(3))
def test_ids_that_are_numbered_by_frequency_are_not_taken_for_counts(seed):
    random, rows = np.random.default_rng(seed), 50_000
    counts, items = np.floor(np.exp(random.normal(2, 2, rows))), (20_000 ** random.random(rows)).astype(int)
    scores = 0.3 * np.sin(np.log1p(counts)) + random.normal(0, 0.5, 20_000)[items]
    values = np.column_stack([counts, items]).astype(np.float32).ravel()
    labels = (scores > random.logistic(size=rows)) * 1.0
    sample = Batch(labels, np.arange(rows + 1) * 2, np.ones(2 * rows, np.int64), values)
    assert list(choose_numbers(sample, {"count": "both", "item": "both"}, 10 * rows)) == ["count"]


def test_counts_whose_smallest_values_differ_most_are_not_taken_for_ids():
    rows, kinds = 50_000, dict.fromkeys("abcdef", "both")
    for seed in range(12):
        random = np.random.default_rng(seed)
        counts = np.floor(np.exp(random.normal(np.arange(6) / 2, 2, (rows, 6))))
        scores = 0.3 * np.sin(np.log1p(counts) * random.uniform(0.3, 1.5, 6) + np.arange(6)).sum(axis=1)
        labels, values = (scores > random.logistic(size=rows) + 1) * 1.0, counts.astype(np.float32).ravel()
        sample = Batch(labels, np.arange(rows + 1) * 6, np.ones(6 * rows, np.int64), values)
        assert list(choose_numbers(sample, kinds, 10 * rows)) == list(kinds), seed
