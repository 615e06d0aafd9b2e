"""A model with four ids, of which every step uses all."""

import io
import threading

import torch
import torch.nn.utils.prune
from torch import nn
from torch_support import batches

ALL = torch.arange(4)
DATA = [(ALL.repeat(2), y) for _, y in batches()]  # Every step uses every row, as torch's dense optimisers do.
HASHED = torch.tensor([2**62 + 1, -5, 2**24 + 1, 3])
SEEDING = threading.Lock()  # The workers are threads, which share torch's generator.


def net(seed=0):
    with SEEDING:
        torch.manual_seed(seed)
        return nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 1))


def same_scores(model, twin):
    torch.testing.assert_close(model(ALL), twin(ALL))


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))
