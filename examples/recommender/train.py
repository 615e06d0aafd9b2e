"""Trains on one day, and keeps its best epoch. It goes on from whatever the folder of checkpoints holds.

python train.py days/day-1 checkpoints
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from torch import nn
from towers import TwoTowers

import paramhub as ph
from paramhub.torch import DistributedOptimizer

BATCH, NEGATIVES = 256, 256


def inputs_of(batch, worker, model):
    """The batch's own items come first, and then the negatives. The first step has no stored item to draw."""
    seed = worker.steps * worker.size + worker.rank
    negatives = model.items.sample(NEGATIVES, seed) if worker.steps else batch["item"]
    return batch | {"item": np.concatenate([batch["item"], negatives])}


def train_epoch(worker, model, optimizer, batches):
    model.train()
    for batch in batches:
        optimizer.zero_grad()
        queries, items = model(inputs_of(batch, worker, model))
        chosen, negatives = items.split([len(queries), len(items) - len(queries)])
        scores = torch.cat([(queries * chosen).sum(1, keepdim=True), queries @ negatives.T], 1)
        loss = nn.functional.cross_entropy(scores, torch.zeros(len(queries), dtype=torch.int64))
        loss.backward()
        worker.log(loss=loss.item())
        optimizer.step(weight=len(queries))


def hits_of(model, rows):
    """For each held-out row, whether its item is among the ten that are recommended."""
    ids, _ = model.eval().recommend(rows["user"], rows["history"], 10)
    return (ids == np.array(rows["item"])[:, None]).any(axis=1)


def train_day(worker, day, epochs):
    torch.manual_seed(worker.rank)
    model = TwoTowers()
    optimizer = DistributedOptimizer(torch.optim.Adam(model.query.parameters(), lr=3e-3), model, worker)
    held_out = pq.read_table(day / "test.parquet")[worker.rank :: worker.size].to_pydict()
    # Each day's best score is on the servers, so that a job that resumes knows it.
    best_scores = worker.table("best scores", 1, ph.rules.Replace(), ph.init.Constant(-1))
    key = ph.hash_ids([day.name])
    for epoch in range(epochs):
        batches = worker.batches(f"epoch {epoch}", day / "train.parquet", BATCH, shuffle=True)
        train_epoch(worker, model, optimizer, batches)
        worker.barrier(at=(epoch, 0))
        optimizer.flush()  # A worker that ran out of batches first now gets the last rounds' weights.
        best = best_scores.pull(key).item()
        if not (all_hits := worker.all_gather(hits_of(model, held_out), at=(epoch, 1))):
            continue  # This worker was restarted, and the others are further on.
        recall = np.concatenate(all_hits).mean(dtype=np.float32)
        if recall > best:
            worker.save(day.name, at=(epoch, 2))
            best_scores.assign(key, [[recall]])
        if worker.rank == 0:
            print(f"{day.name}, epoch {epoch}: recall@10 {recall:.4f}", flush=True)
        worker.barrier(at=(epoch, 3))
    worker.load(day.name, at=epochs)
    return hits_of(model, held_out)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("day", type=Path)
    parser.add_argument("checkpoints")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()

    checkpoints = ph.Checkpoints(args.checkpoints, every=10_000, keep=7, delta_seconds=0.5)
    with ph.Cluster(args.workers, checkpoints=checkpoints) as cluster:
        hits = np.concatenate(cluster.run(train_day, args.day, args.epochs, restarts=3))
        print(f"{args.day.name} ends at round {cluster.status().round}, with recall@10 {hits.mean():.4f}")


if __name__ == "__main__":
    main()
