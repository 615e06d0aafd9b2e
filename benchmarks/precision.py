"""What 16-bit training and 8-bit serving cost in quality: python precision.py TRAIN.csv TEST.csv RATINGS.csv

It trains a factorisation machine on the flights that `paramhub demo` writes, and one on MovieLens's ratings, of which
every fifth is for the test. Exits 1 if an AUC or an RMSE is more than 0.002 from float32's.
"""

import sys
import tempfile

import numpy as np
import pyarrow.csv
from sklearn.metrics import roc_auc_score, root_mean_squared_error

import paramhub as ph

FACTORS, BATCH = 16, 512


def columns(path, label, features=None):
    table = pyarrow.csv.read_csv(path)
    names = features or [name for name in table.column_names if name != label]
    ids = [ph.hash_ids(table[name].cast("string").to_pylist(), name) for name in names]
    return np.stack(ids, 1), table[label].to_numpy().astype(np.float32)


def scores(rows):
    """The first value of a row is its weight, and the others are its factors."""
    factors = rows[..., 1:]
    return rows[..., 0].sum(1) + (np.square(factors.sum(1)) - np.square(factors).sum(1)).sum(1) / 2


def train(worker, dtype, ids, labels, link, epochs, l2):
    table = worker.table("t", 1 + FACTORS, ph.rules.Adagrad(lr=0.05), ph.init.Normal(std=0.01), dtype=dtype)
    for epoch in range(epochs):
        for batch in np.array_split(np.random.default_rng(epoch).permutation(len(ids)), len(ids) // BATCH):
            rows = table.pull(ids[batch])
            slopes = rows.sum(1, keepdims=True) - rows
            slopes[..., 0] = 1
            table.push(ids[batch], (link(scores(rows)) - labels[batch])[:, None, None] * slopes + l2 * rows)
            worker.step()


def compare(name, measure, data, test_ids, test_labels, *settings):
    results = {}
    for dtype in ("float32", "bfloat16", "float16"):
        with tempfile.TemporaryDirectory() as folder, ph.Cluster(1) as cluster, cluster.connect() as worker:
            train(worker, dtype, *data, *settings)
            cluster.save(folder)
            for served in (None, "int8"):
                rows = ph.load(folder, dtype=served)["t"].pull(test_ids)
                results[f"{dtype}{', served as int8' if served else ''}"] = measure(test_labels, scores(rows))
    for kind, result in results.items():
        print(f"{name:18}{kind:28}{result:.4f}  {result - results['float32']:+.4f}")
    return max(abs(result - results["float32"]) for result in results.values()) <= 0.002


def main(train_path, test_path, ratings_path):
    flights = columns(train_path, "late"), *columns(test_path, "late")
    met = compare("flights, AUC", roc_auc_score, *flights, lambda score: 1 / (1 + np.exp(-score)), 2, 0.01)
    ids, ratings = columns(ratings_path, "rating", ["userId", "movieId"])
    test, ratings = np.arange(len(ids)) % 5 == 4, ratings - ratings.mean()
    split = (ids[~test], ratings[~test]), ids[test], ratings[test]
    met &= compare("MovieLens, RMSE", root_mean_squared_error, *split, lambda score: score, 10, 0.1)
    sys.exit(not met)


if __name__ == "__main__":
    main(*sys.argv[1:])
