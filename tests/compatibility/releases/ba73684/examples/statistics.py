import time

import numpy as np
import paramhub as ph


def train(worker):
    weights = worker.tensor("weights", np.zeros(1000), rule=ph.rules.SGD(lr=0.1))
    for _ in range(20):
        gradient = weights.pull() - 1
        time.sleep(0.05 if worker.rank == 1 else 0.005)  # worker 1 is slow
        weights.push(gradient)
        worker.step()


if __name__ == "__main__":
    with ph.Cluster(workers=2) as cluster:
        cluster.run(train)
        stats = cluster.stats()

    print(stats)  # a table, and a sentence on where the time went
    print(stats["worker.wait"].total, stats.counters["steps"])
    stats.to_html("report.html")
    stats.to_csv("stats.csv")
    stats.to_trace("trace.json")
