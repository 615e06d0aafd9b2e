"""DeepFM (Guo et al., 2017) with embeddings on the servers, so that no column needs a vocabulary.

    python examples/deepfm.py train.csv test.csv

The files have a header, and may be gzipped. The first column is the label, 0 or 1; every other column holds ids.
"""

import argparse
import csv
import gzip
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import paramhub as ph
from paramhub.torch import DistributedOptimizer, Embedding, load

FACTORS, BATCH = 16, 512


class DeepFM(nn.Module):
    def __init__(self, fields, bits=32):
        super().__init__()
        self.rows = Embedding(1 + FACTORS, ph.rules.Adagrad(lr=0.05), bits=bits)  # a linear weight, then the factors
        self.deep = nn.Sequential(nn.Linear(fields * FACTORS, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, ids):
        """The logits, and the mean squared length of the factors that they used, for an L2 penalty."""
        rows = self.rows(ids)
        total, factors = rows.sum(1), rows[:, :, 1:].flatten(1)
        squares = factors.square().sum(1)
        pairs = (total[:, 1:].square().sum(1) - squares) / 2
        return total[:, 0] + pairs + self.deep(factors).squeeze(1), squares.mean()


def read(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", newline="") as file:
        labels, *columns = zip(*csv.reader(file), strict=True)
    ids = np.stack([ph.hash_ids(cells, namespace=name) for name, *cells in columns], axis=1)
    return torch.from_numpy(ids), torch.tensor([float(label) for label in labels[1:]])


def train(worker, args):
    torch.manual_seed(worker.rank)
    ids, labels = (each[worker.rank :: worker.size] for each in read(args.train))
    model = DeepFM(ids.shape[1], args.bits)
    optimizer = DistributedOptimizer(torch.optim.Adam(model.deep.parameters(), lr=1e-2), model, worker, bits=args.bits)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)
    for epoch in range(1, args.epochs + 1):
        for batch in torch.randperm(len(labels)).split(BATCH):
            optimizer.zero_grad()
            logits, penalty = model(ids[batch])
            loss = nn.functional.binary_cross_entropy_with_logits(logits, labels[batch])
            (loss + args.l2 * penalty).backward()
            optimizer.step(weight=len(batch))
        schedule.step()
        if worker.rank == 0:
            print(f"epoch {epoch}: last batch's loss {loss.item():.3f}")


def auc(scores, labels):
    """The chance that a positive scores above a negative, with ties as a half."""
    negatives, positives = scores[labels == 0].sort().values, scores[labels == 1]
    below = torch.searchsorted(negatives, positives) + torch.searchsorted(negatives, positives, right=True)
    return below.double().mean() / 2 / len(negatives)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--l2", type=float, default=3e-3)
    parser.add_argument("--bits", type=int, default=32, help="the number of bits sent for each value: 32, 16 or 8")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()

    ids, labels = read(args.test)
    model = DeepFM(ids.shape[1])
    with ph.Cluster(workers=args.workers) as cluster, tempfile.TemporaryDirectory() as folder:
        cluster.run(train, args)
        cluster.save(folder)
        load(model, folder)
    with torch.no_grad():
        print(f"test AUC {auc(model(ids)[0], labels):.4f}")


if __name__ == "__main__":
    main()
