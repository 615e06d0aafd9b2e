import numpy as np

import paramhub as ph


def train(worker):
    items = worker.table("items", dim=8, rule=ph.rules.Adagrad(lr=0.1), init=ph.init.Normal(std=0.01))
    head = worker.tensor("head", np.ones(8), rule=ph.rules.Adam(lr=0.01))
    for step in range(worker.steps, 100):  # after a restart, go on where this rank stopped
        numbers = np.random.default_rng([worker.rank, step]).integers(50, size=64)
        ids, targets = ph.hash_ids(numbers.astype(str), namespace="item"), numbers % 2
        rows, weights = items.pull(ids), head.pull()
        errors = (rows @ weights - targets) / len(ids)
        items.push(ids, np.outer(errors, weights))
        head.push(errors @ rows)
        worker.step(weight=len(ids))
    return float(np.abs(errors).sum())


cluster = ph.Cluster(workers=2, servers=2)  # usually in a `with` block
assert max(cluster.run(train)) < 0.05

@ph.rule(slots=1)  # state of the row's length, at first zero
def SignMomentum(w, g, slots, t, lr=0.01, beta=0.9):
    for i in range(len(w)):  # one row of a table, or up to 16,384 values of a tensor
        slots[0, i] = beta * slots[0, i] + g[i]
        w[i] -= lr * np.sign(slots[0, i])  # t counts this parameter's rounds, from 1


def one_step(worker):
    signs = worker.tensor("signs", [0, 0], rule=SignMomentum(lr=0.5))
    signs.push([3, -3])
    worker.step()


cluster.run(one_step)
assert cluster["signs"].pull().tolist() == [-0.5, 0.5]

@ph.function(merge=sum)  # merge gets the list of the chunks' results
def count_above(ids, rows, limit):
    return int((rows > limit).sum())


items = cluster["items"]
assert items.compute(count_above, limit=-100) == 50 * 8
best_ids, scores = items.compute(ph.functions.top_k, query=cluster["head"].pull(), k=5)
items.compute(ph.functions.scale, factor=0.5, slot=0)  # Adagrad's sums of squares

cluster.save("model")
cluster.close()

model = ph.load("model")  # read-only, with no cluster and no rule's code
scores = model["items"].pull(ph.hash_ids(["6", "7"], namespace="item")) @ model["head"].pull()
assert scores.round().tolist() == [0, 1]
