import pytest
import torch
from torch_support import Job

import paramhub as ph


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
