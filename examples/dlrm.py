"""DLRM (Naumov et al., 2019) with a table for each column, all read in one request that rides on the step before.

    python examples/dlrm.py train.csv test.csv --numeric hour
    python examples/dlrm.py train.csv test.csv --numeric hour --onnx dlrm.onnx    # needs the package onnxscript

The files have a header, and may be gzipped. The first column is the label, 0 or 1. The `--numeric` columns go through
the bottom MLP, and every other column holds ids. The ONNX file takes `numbers` and `ids`, where the ids of a column
are `ph.hash_ids(cells)`, and runs without paramhub and torch.
"""

import argparse
import csv
import gzip
import itertools
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import paramhub as ph
from paramhub.torch import DistributedOptimizer, Embedding, EmbeddingCollection, freeze, load

DIM, BATCH = 16, 512


class Dlrm(nn.Module):
    def __init__(self, numeric, categorical):
        super().__init__()
        rule = ph.rules.Adagrad(lr=0.05, weight_decay=1e-4)
        self.tables = EmbeddingCollection({f"c{i}": Embedding(DIM, rule, missing="zeros") for i in range(categorical)})
        self.bottom = nn.Sequential(nn.BatchNorm1d(numeric), nn.Linear(numeric, 64), nn.ReLU(), nn.Linear(64, DIM))
        first, second = torch.triu_indices(categorical + 1, categorical + 1, 1)
        self.register_buffer("pairs", first * (categorical + 1) + second, persistent=False)
        self.top = nn.Sequential(nn.Linear(DIM + len(first), 64), nn.ReLU(), nn.Linear(64, 1))

    def by_table(self, ids):
        return dict(zip(self.tables, ids.unbind(1), strict=True))

    def forward(self, numbers, ids):
        bottom = self.bottom(numbers)
        vectors = torch.stack([bottom, *self.tables(self.by_table(ids)).values()], 1)
        dots = (vectors @ vectors.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
        return self.top(torch.cat([bottom, dots], 1)).squeeze(1)


def read(path, numeric):
    """The numbers, the ids and the labels."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", newline="") as file:
        columns = {name: cells for name, *cells in zip(*csv.reader(file), strict=True)}
    labels = np.array(columns.pop(next(iter(columns))), np.float32)
    numbers = np.stack([np.array(columns.pop(name), np.float32) for name in numeric], axis=1)
    ids = np.stack([ph.hash_ids(cells) for cells in columns.values()], axis=1)
    return torch.from_numpy(numbers), torch.from_numpy(ids), torch.from_numpy(labels)


def train(worker, args):
    torch.manual_seed(worker.rank)
    numbers, ids, labels = (each[worker.rank :: worker.size] for each in read(args.train, args.numeric))
    model = Dlrm(numbers.shape[1], ids.shape[1])
    optimizer = DistributedOptimizer(torch.optim.Adam(model.parameters(), lr=3e-3), model, worker)
    count = -(-len(labels) // BATCH)
    batches = [batch for _ in range(args.epochs) for batch in torch.randperm(len(labels)).tensor_split(count)]
    for batch, following in itertools.zip_longest(batches, batches[1:]):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(numbers[batch], ids[batch]), labels[batch]).backward()
        if following is not None:
            model.tables.prefetch(model.by_table(ids[following]))
        optimizer.step(weight=len(batch))


def auc(scores, labels):
    """The chance that a positive scores above a negative, with ties as a half."""
    negatives, positives = scores[labels == 0].sort().values, scores[labels == 1]
    below = torch.searchsorted(negatives, positives) + torch.searchsorted(negatives, positives, right=True)
    return below.double().mean() / 2 / len(negatives)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--numeric", nargs="+", required=True, metavar="COLUMN")
    parser.add_argument("--onnx", type=Path, help="export the trained model to this file")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()

    numbers, ids, labels = read(args.test, args.numeric)
    model = Dlrm(numbers.shape[1], ids.shape[1])
    with ph.Cluster(workers=args.workers) as cluster, tempfile.TemporaryDirectory() as folder:
        cluster.run(train, args)
        cluster.save(folder)
        load(model, folder)
    with torch.no_grad():
        print(f"test AUC {auc(model.eval()(numbers, ids), labels):.4f}")
    if args.onnx:
        any_batch = [{0: torch.export.Dim.DYNAMIC}] * 2
        torch.onnx.export(freeze(model), (numbers, ids), args.onnx, dynamic_shapes=any_batch, verbose=False)


if __name__ == "__main__":
    main()
