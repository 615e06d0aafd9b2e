"""An ordinary PyTorch script on the parameter server: an MLP on Fashion-MNIST.

    python examples/fashion_mlp.py /usr/share/datasets/fashion-mnist

The folder holds the four gzipped IDX files, as Debian's package dataset-fashion-mnist does.
"""

import argparse
import gzip
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import paramhub as ph
from paramhub.torch import DistributedOptimizer, load


def new_model():
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def read(folder, part):
    images = gzip.decompress((folder / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    images, labels = np.frombuffer(images, np.uint8, offset=16), np.frombuffer(labels, np.uint8, offset=8)
    return torch.tensor(images).view(-1, 784), torch.tensor(labels).long()


def train(worker, args):
    torch.manual_seed(worker.rank)
    images, labels = (each[worker.rank :: worker.size] for each in read(args.folder, "train"))  # this worker's share
    model = new_model()
    optimizer = DistributedOptimizer(torch.optim.Adam(model.parameters(), lr=2e-3), model, worker)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)
    for epoch in range(1, args.epochs + 1):
        for batch in torch.randperm(len(labels)).split(64):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images[batch] / 255), labels[batch])
            loss.backward()
            optimizer.step(weight=len(batch))
        schedule.step()
        if worker.rank == 0:
            print(f"epoch {epoch}: last batch's loss {loss.item():.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()

    images, labels = read(args.folder, "t10k")
    model = new_model()
    with ph.Cluster(workers=args.workers) as cluster, tempfile.TemporaryDirectory() as folder:
        cluster.run(train, args)
        cluster.save(folder)
        load(model, folder)
    with torch.no_grad():
        print(f"test accuracy {(model(images / 255).argmax(1) == labels).float().mean():.4f}")


if __name__ == "__main__":
    main()
