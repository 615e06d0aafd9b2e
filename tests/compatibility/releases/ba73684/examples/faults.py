import paramhub as ph


def train(worker, steps):
    total = worker.tensor("total", 0, rule=ph.rules.Add())
    for _ in range(worker.steps, steps):
        total.push(1)
        worker.step()


for steps, servers in ((10, 1), (25, 2)):  # the second cluster resumes at step 10
    with ph.Cluster(1, servers, checkpoints=ph.Checkpoints("checkpoints", every=1000, keep=2)) as cluster:
        cluster.run(train, steps)
assert ph.load("checkpoints")["total"].pull() == 25
