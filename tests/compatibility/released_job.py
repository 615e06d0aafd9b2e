"""A job that a release trains halfway and saves, and that today's code finishes."""

import numpy as np

import paramhub as ph

HALFWAY, END = 20, 30
IDS = np.array([*range(-30, 60), 2**63 - 1, -(2**63)])  # Some are never pushed, and so show their initial rows.


@ph.rule(slots=1)
def SignMomentum(w, g, slots, t, lr=0.01, beta=0.9):
    for i in range(len(w)):
        slots[0, i] = beta * slots[0, i] + g[i]
        w[i] -= lr * np.sign(slots[0, i]) / t


TABLES = {
    "adam": {"rule": ph.rules.Adam(lr=0.05), "init": ph.init.Normal(std=0.1)},
    "ftrl": {"rule": ph.rules.FTRL(), "placement": "modulo"},
    "admitted": {"rule": ph.rules.RowwiseAdagrad(lr=0.1), "min_count": 3},
    "bounded": {"rule": ph.rules.Adagrad(lr=0.1), "max_rows": 12},
    "both": {"rule": ph.rules.SGD(lr=0.1), "min_count": 2, "max_rows": 8},
}
TENSORS = {"dense": (np.arange(6).reshape(2, 3), ph.rules.AdamW(lr=0.1)), "own rule": (1.0, SignMomentum())}


def train(worker, steps):
    """The gradients depend on the values, so that any lost value or optimiser state shows at the end."""
    tables = [worker.table(name, dim=3, **options) for name, options in TABLES.items()]
    tensors = [worker.tensor(name, *arguments) for name, arguments in TENSORS.items()]
    for step in steps:
        random = np.random.default_rng(step)
        for table in tables:
            # A bounded table gets one id a round, so that no tie decides which row is evicted.
            ids = {"bounded": [step], "both": [(step + 1) // 2]}.get(table.name) or random.integers(-20, 20, size=8)
            table.push(ids, table.pull(ids) - random.normal(size=(len(ids), 3)))
        for tensor in tensors:
            tensor.push(tensor.pull() - random.normal(size=tensor.shape))
        worker.step()


def contents(model):
    found = {name: model[name].pull().tolist() for name in TENSORS}
    for name in TABLES:
        stored = sorted(int(each) for ids, _ in model[name].chunks() for each in ids)
        found |= {name: model[name].pull(IDS).tolist(), f"{name} ids": stored}
    return found
