"""The model that train.py trains and serve.py serves."""

import numpy as np
import torch
from torch import nn

import paramhub as ph
from paramhub.torch import Embedding, EmbeddingBag, EmbeddingCollection

DIM = 32


class TwoTowers(nn.Module):
    """One tower makes a query of a user and their latest items. The other is the row of an item."""

    def __init__(self):
        super().__init__()
        options = {"rule": ph.rules.Adagrad(lr=0.1), "init": ph.init.Normal(std=0.05), "missing": "zeros"}
        user, item = Embedding(DIM, **options), Embedding(DIM, **options)
        history = EmbeddingBag.sharing(item, mode="mean")
        self.tables = EmbeddingCollection({"user": user, "item": item, "history": history})
        self.query = nn.Sequential(nn.Dropout(0.2), nn.Linear(2 * DIM, DIM))

    @property
    def items(self):
        return self.tables["item"].table

    def forward(self, inputs):
        """Returns the queries, and the rows of the items if `inputs` has any."""
        rows = self.tables(inputs)
        return self.query(torch.cat([rows["user"], rows["history"]], 1)), rows.get("item")

    @torch.no_grad()
    def recommend(self, users, histories, k):
        """The ids and scores of each user's k best items, apart from those in the user's history."""
        histories = [np.array(each, np.int64) for each in histories]
        offsets = np.cumsum([0, *map(len, histories[:-1])])
        queries, _ = self({"user": np.array(users), "history": (np.concatenate(histories), offsets)})
        return self.items.top_k(queries, k, exclude=histories)
