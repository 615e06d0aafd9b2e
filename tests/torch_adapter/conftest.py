import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import paramhub as ph
from paramhub.torch import DistributedOptimizer

_numbers = itertools.count()


class Job:
    """Two workers in threads. A file's tests share one cluster, so each has its own prefix for its names."""

    def __init__(self, cluster):
        self.cluster, self.prefix = cluster, f"job{next(_numbers)}"

    def named(self, model):
        return nn.ModuleDict({self.prefix: model})

    def wrap(self, optimizer, model, worker, **options):
        return DistributedOptimizer(optimizer, self.named(model), worker, **options)

    def run(self, function):
        """The result of `function(worker)` for each rank."""

        def work(worker):
            try:
                return function(worker)
            finally:
                worker.close()

        workers = [self.cluster.connect(rank) for rank in range(2)]
        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(work, workers))

    def alone(self, function):
        return self.run(lambda worker: None if worker.rank else function(worker))[0]

    def __getitem__(self, name):
        return self.cluster[f"{self.prefix}.{name}"]


@pytest.fixture(scope="module")
def torch_cluster():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with ph.Cluster(workers=2, servers=2) as cluster:
        yield cluster
    torch.set_num_threads(threads)


@pytest.fixture
def job(torch_cluster):
    torch.manual_seed(0)
    return Job(torch_cluster)
