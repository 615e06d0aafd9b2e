"""A small regression, and its training in plain NumPy. Workers import this, so it leaves pytest out."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import paramhub as ph


class ThreadCluster(ph.Cluster):
    """Real servers, with threads for workers: a run costs milliseconds instead of a process for each rank."""

    def run(self, fn, *args):
        def work(worker):
            with worker:
                return fn(worker, *args)

        workers = [self.connect(rank) for rank in range(len(self.status().workers))]
        with ThreadPoolExecutor(len(workers)) as pool:
            return list(pool.map(work, workers))


def regression(rows, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 3))
    return x, x @ [1.0, -2.0, 3.0] + 0.5 + rng.normal(scale=0.1, size=rows)


def start(name):
    """Each test has a name of its own, so that tests can share a cluster."""
    return {f"{name}.w": np.array([0.1, 0.2, 0.3]), f"{name}.b": np.array(0.0)}


def gradients(model, x, y):
    w, b = model
    error = x @ model[w] + model[b] - y
    return {w: x.T @ error / len(y), b: error.mean()}


def loss(model, x, y):
    w, b = model.values()
    return float(np.mean((x @ w + b - y) ** 2))


def batches(data, size):
    return [tuple(array[at : at + size] for array in data) for at in range(0, len(data[0]), size)]


def joined(parts):
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def mean(arrays, weights):
    return {name: np.average([each[name] for each in arrays], axis=0, weights=weights) for name in arrays[0]}


class NumpyAdam:
    def __init__(self, model, lr):
        self.model, self.lr, self.t = dict(model), lr, 0
        self.first, self.second = dict.fromkeys(model, 0.0), dict.fromkeys(model, 0.0)

    def apply(self, grads):
        self.t += 1
        for name, g in grads.items():
            first = self.first[name] = 0.9 * self.first[name] + 0.1 * g
            second = self.second[name] = 0.999 * self.second[name] + 0.001 * g * g
            change = first / (1 - 0.9**self.t) / (np.sqrt(second / (1 - 0.999**self.t)) + 1e-8)
            self.model[name] = self.model[name] - self.lr * change

    def train(self, batches):
        for batch in batches:
            self.apply(gradients(self.model, *batch))
        return self


def assert_close(model, expected):
    assert list(model) == list(expected)
    for name in model:
        assert model[name].shape == np.shape(expected[name])
        np.testing.assert_allclose(model[name], expected[name], rtol=1e-5, atol=1e-5)
