"""Small models and data, and the one-process training that the workers must equal."""

import copy

import torch
from torch import nn

SHARES = slice(0, 5), slice(5, 8)  # unequal, so that the weights matter


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))


def batches(count=6):
    generator = torch.Generator().manual_seed(1)
    return [(torch.randn(8, 4, generator=generator), torch.randn(8, 1, generator=generator)) for _ in range(count)]


def shares(data, rank):
    return [tuple(each[SHARES[rank]] for each in batch) for batch in data]


def backward(model, x, y):
    nn.functional.mse_loss(model(x), y).backward()


def train(model, optimizer, data, schedule=None, weighted=False):
    for x, y in data:
        optimizer.zero_grad()
        backward(model, x, y)
        optimizer.step(**{"weight": len(y)} if weighted else {})
        if schedule:
            schedule.step()
    return model


def scrambled(model, rank=1):
    """A copy; with other values unless it is for rank 0."""
    model = copy.deepcopy(model)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += rank
    return model


def assert_same(model, expected, **tolerances):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), **tolerances)
