"""L1-regularised logistic regression by OWL-QN (Andrew and Gao, ICML 2007), whose history never leaves the servers.

    python examples/lbfgs.py a9a

The file is in libsvm's format, and is read with scikit-learn. The workers only pull the weights and push gradients.
Rank 0 also steers the search, with functions that run on the servers and return single numbers.
"""

import argparse
import itertools
import math

import numpy as np

import paramhub as ph
from paramhub.functions import axpy, copy, dot, norm, scale

HISTORY = 10


@ph.function(merge=math.fsum)
def l1_norm(ids, rows):
    return float(np.abs(rows).sum(dtype=np.float64))


@ph.function(writes=True)
def set_pseudo_gradient(ids, rows, weights, gradient, l1):
    """The slope of the objective in the direction that descends. At a weight of zero, the penalty has two slopes."""
    rows[:] = np.where(weights, gradient + l1 * np.sign(weights), gradient - gradient.clip(-l1, l1))


@ph.function(writes=True)
def keep_descending(ids, rows, slope):
    rows *= rows * slope < 0


@ph.function(writes=True)
def move_within_orthant(ids, rows, start, direction, length):
    """A weight that would change its sign stops at zero."""
    moved = start + length * direction
    rows[:] = np.where(moved * start < 0, 0, moved)


def evaluate(worker, features, labels):
    """Leaves the mean loss's gradient on the servers, and returns that loss."""
    margins = labels * (features @ worker.tensor("weights").pull().astype(np.float64))
    worker.tensor("gradient").push(features.T @ (-labels * np.exp(-np.logaddexp(0, margins))) / len(labels))
    worker.step(weight=len(labels))
    total, count = np.sum(worker.all_gather([np.logaddexp(0, -margins).sum(), len(labels)]), axis=0)
    return total / count


def set_direction(direction, slope, history):
    """The two loops of L-BFGS. Each item of the history is a step, its change of the gradient, and their product."""
    direction.compute(copy, other=slope)
    alphas = []
    for step, change, curvature in reversed(history):
        alphas.append(step.compute(dot, other=direction) / curvature)
        direction.compute(axpy, alpha=-alphas[-1], other=change)
    direction.compute(scale, history[-1][2] / history[-1][1].compute(norm) ** 2 if history else 1.0)
    for (step, change, curvature), alpha in zip(history, reversed(alphas), strict=True):
        direction.compute(axpy, alpha=alpha - change.compute(dot, other=direction) / curvature, other=step)
    direction.compute(scale, -1.0)
    direction.compute(keep_descending, slope)


def minimise(vector, loss, l1, iterations):
    weights, gradient, slope, direction, start = map(vector, ["weights", "gradient", "slope", "direction", "start"])
    spare = itertools.cycle([(vector(f"step {k}"), vector(f"change {k}")) for k in range(HISTORY + 1)])
    objective, history, (step, change) = loss(), [], next(spare)
    for _ in range(iterations):
        slope.compute(set_pseudo_gradient, weights, gradient, l1)
        set_direction(direction, slope, history)
        start.compute(copy, other=weights)
        change.compute(copy, other=gradient)
        for length in 0.5 ** np.arange(30):
            weights.compute(move_within_orthant, start, direction, length)
            step.compute(copy, other=weights)
            step.compute(axpy, alpha=-1.0, other=start)
            if (found := loss() + l1 * weights.compute(l1_norm)) <= objective + 1e-4 * step.compute(dot, other=slope):
                break
        gain, objective = objective - found, found
        if gain <= 1e-8 * objective:
            break
        change.compute(scale, -1.0)
        change.compute(axpy, alpha=1.0, other=gradient)
        if (curvature := step.compute(dot, other=change)) > 0:
            history, (step, change) = [*history, (step, change, curvature)][-HISTORY:], next(spare)
    return objective


def train(worker, features, labels, l1, iterations):
    share = features[worker.rank :: worker.size], labels[worker.rank :: worker.size]

    def vector(name):
        return worker.tensor(name, np.zeros(features.shape[1]), ph.rules.Replace())

    def loss():
        worker.broadcast(True)
        return evaluate(worker, *share)

    if worker.rank:
        while worker.broadcast(None):
            evaluate(worker, *share)
        return None
    return minimise(vector, loss, l1, iterations)


def main():
    from sklearn.datasets import load_svmlight_file

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--l1", type=float, default=1e-3, help="the penalty beside the mean loss")
    parser.add_argument("--iterations", type=int, default=100)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()

    features, labels = load_svmlight_file(args.data)
    with ph.Cluster(args.workers, servers=2) as cluster:
        objective, *_ = cluster.run(train, features, np.where(labels > 0, 1.0, -1.0), args.l1, args.iterations)
        used = cluster["weights"].compute(ph.functions.nnz)
    print(f"objective {objective:.6f}, with {used} of {features.shape[1]} weights in use")


if __name__ == "__main__":
    main()
