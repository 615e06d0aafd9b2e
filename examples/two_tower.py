"""A two-tower recommender that predicts each user's next item. The history and the candidates share one table.

    python examples/two_tower.py ratings.csv

The file is like MovieLens's: a header, and then a user's number, an item's number, a rating and a time. Each user's
last item is held out, and ranked among all items that the user has not rated before.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import paramhub as ph
from paramhub.torch import DistributedOptimizer, Embedding, EmbeddingBag, EmbeddingCollection, load

DIM, BATCH, HISTORY, RECENT, PADDING = 32, 256, 30, 3, -1


class TwoTower(nn.Module):
    def __init__(self):
        super().__init__()
        item = Embedding(DIM, ph.rules.Adagrad(lr=0.1), ph.init.Normal(std=0.05), PADDING, missing="zeros")
        bags = {key: EmbeddingBag.sharing(item, mode="mean") for key in ("history", "recent")}
        self.tables = EmbeddingCollection({"item": item, **bags})
        self.query = nn.Sequential(nn.Dropout(0.2), nn.Linear(2 * DIM, DIM))

    def forward(self, inputs):
        """The score of each of the items for each of the histories."""
        rows = self.tables(inputs)
        return self.query(torch.cat([rows["history"], rows["recent"]], 1)) @ rows["item"].T


def inputs_of(histories, items):
    return {"item": items, "history": histories, "recent": histories[:, -RECENT:]}


def read(path):
    """Each user's items, in the order of time."""
    users, items, times = np.loadtxt(path, np.int64, delimiter=",", skiprows=1, usecols=(0, 1, 3), unpack=True)
    # Ties in time are shuffled, or else the order of the items' numbers would give the next one away.
    order = np.lexsort((np.random.default_rng(0).random(len(users)), times, users))
    return torch.from_numpy(items[order]).split(np.unique(users, return_counts=True)[1].tolist())


def windows(sequence):
    """For each item after the first, a row of the items before it and then itself."""
    return nn.functional.pad(sequence, (HISTORY, 0), value=PADDING).unfold(0, HISTORY + 1, 1)[1:]


def train(worker, args, examples):
    torch.manual_seed(worker.rank)
    _, inverse, counts = examples[:, -1].unique(return_inverse=True, return_counts=True)
    examples, log_counts = (each[worker.rank :: worker.size] for each in (examples, counts[inverse].log()))
    model = TwoTower()
    optimizer = DistributedOptimizer(torch.optim.Adam(model.parameters(), lr=3e-3), model, worker)
    batches = [batch for _ in range(args.epochs) for batch in torch.randperm(len(examples)).split(BATCH)]
    inputs = (inputs_of(examples[batch, :-1], examples[batch, -1]) for batch in batches)
    following = next(inputs)
    for batch in batches:
        current, following = following, next(inputs, {})
        optimizer.zero_grad()
        # The batch's other items are the negatives. Popular ones are so more often, which the log corrects.
        loss = nn.functional.cross_entropy(model(current) - log_counts[batch], torch.arange(len(batch)))
        loss.backward()
        model.tables.prefetch(following)
        optimizer.step(weight=len(batch))


def report(name, scores, catalog, sequences):
    """Prints how high each user's last item ranks. Ties count against it."""
    ranks = []
    for row, sequence in zip(scores, sequences, strict=True):
        ranks.append(1 + (row[~torch.isin(catalog, sequence)] >= row[catalog == sequence[-1]]).sum())
    ranks = torch.stack(ranks).double()
    hits = ranks <= 10
    gains = hits / (ranks + 1).log2()
    print(f"{name}: recall@10 {hits.double().mean():.4f}, NDCG@10 {gains.mean():.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ratings", type=Path)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()

    sequences = [sequence for sequence in read(args.ratings) if len(sequence) > 2]
    examples = torch.cat([windows(sequence[:-1]) for sequence in sequences])
    model = TwoTower()
    with ph.Cluster(workers=args.workers) as cluster, tempfile.TemporaryDirectory() as folder:
        cluster.run(train, args, examples)
        cluster.save(folder)
        load(model, folder)

    catalog, histories = torch.cat(sequences).unique(), torch.stack([windows(each)[-1, :-1] for each in sequences])
    popularity = torch.searchsorted(catalog, examples[:, -1].contiguous()).bincount(minlength=len(catalog))
    report("most popular", popularity.expand(len(sequences), -1), catalog, sequences)
    with torch.no_grad():
        report("two towers", model.eval()(inputs_of(histories, catalog)), catalog, sequences)


if __name__ == "__main__":
    main()
