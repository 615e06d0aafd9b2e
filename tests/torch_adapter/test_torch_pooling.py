"""Pooling in the kernels, against `nn.EmbeddingBag`, for any dims, bags and numbers of tables."""

import numpy as np
import pytest
import torch
from torch import nn, optim

from paramhub.torch import Embedding, EmbeddingBag, EmbeddingCollection

ROWS = 50


def random_call(rng, mode, bags):
    """The arguments of a bag's call: either bags of one size, or ragged ones, of which some are empty."""
    if rng.random() < 0.4:
        ids, offsets = torch.tensor(rng.integers(ROWS, size=(bags, rng.integers(1, 9)))), None
    else:
        lengths = rng.integers(0, 12, bags)
        ids, offsets = torch.tensor(rng.integers(ROWS, size=lengths.sum())), torch.tensor(lengths.cumsum() - lengths)
    return ids, offsets, torch.rand(ids.shape) if mode == "sum" and rng.random() < 0.5 else None


@pytest.mark.parametrize(("seed", "bags", "threads"), [(0, 1, 1), (1, 7, 1), (2, 33, 1), (3, 33, 2), (4, 3000, 2)])
def test_bags_train_as_in_torch(job, seed, bags, threads):
    rng, plain, ours = np.random.default_rng(seed), {}, {}
    for key in map(str, range(rng.integers(3, 9))):
        weights, mode = torch.randn(ROWS, rng.integers(1, 70)), str(rng.choice(["sum", "mean"]))
        padding = None if rng.random() < 0.5 else 3
        plain[key] = nn.EmbeddingBag.from_pretrained(weights.clone(), freeze=False, mode=mode, padding_idx=padding)
        ours[key] = EmbeddingBag.from_pretrained(weights, mode=mode, padding_id=padding)
    steps = [{key: random_call(rng, bag.mode, bags) for key, bag in plain.items()} for _ in range(3)]

    def train(look_up, optimizer):
        outputs = []
        for calls in steps:
            optimizer.zero_grad()
            outputs.append(torch.cat(list(look_up(calls).values()), 1))
            outputs[-1].sin().mean().backward()
            optimizer.step()
        return outputs

    def on_servers(worker):
        tables = EmbeddingCollection(ours)
        return train(tables, job.wrap(optim.SGD(tables.parameters(), 5.0), tables, worker))

    optimizer = optim.SGD(nn.ModuleDict(plain).parameters(), 5.0)
    expected = train(lambda calls: {key: plain[key](*call) for key, call in calls.items()}, optimizer)
    torch.set_num_threads(threads)
    try:
        torch.testing.assert_close(job.alone(on_servers), expected, atol=1e-4, rtol=1e-4)
    finally:
        torch.set_num_threads(1)


def test_a_gradient_that_is_kept_over_steps_keeps_its_values(job):
    def train(worker):
        table, ids = Embedding.from_pretrained(torch.zeros(8, 4)), torch.arange(8)
        optimizer = job.wrap(optim.SGD(table.parameters(), 1.0), table, worker)
        for step in range(5):  # With no `zero_grad`, step n pushes the sum of the first n gradients.
            (table(ids) * 10**step).sum().backward()
            optimizer.step()
        return table(ids).detach()

    assert (job.alone(train) == -(1 + 11 + 111 + 1111 + 11111)).all()
