import numpy as np
import paramhub as ph


def train(worker):
    weights = worker.table("weights", dim=1, rule=ph.rules.Adagrad(lr=0.5))  # a row for any int64 id
    for step in range(200):
        users = np.random.default_rng([worker.rank, step]).integers(100, size=32)
        ids, clicked = ph.hash_ids(users.astype(str)), users[:, None] % 2
        weights.push(ids, 1 / (1 + np.exp(-weights.pull(ids))) - clicked)
        worker.step(weight=len(ids))  # counts on all servers or on none, exactly once


with ph.Cluster(workers=2, servers=2, sync=ph.SSP(staleness=2)) as cluster:
    cluster.run(train)
    cluster.save("model")
    print(cluster.stats())

print(ph.load("model")["weights"].pull(ph.hash_ids(["6", "7"])))  # below 0 and above 0
