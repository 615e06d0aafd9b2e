import pytest

import paramhub as ph


@pytest.fixture(scope="session")
def shared_cluster():
    """For tests that use names of their own, and leave no worker behind."""
    with ph.Cluster(workers=1, servers=2, balance_check=None) as cluster:
        yield cluster


@pytest.fixture
def worker(shared_cluster):
    with shared_cluster.connect() as connected:
        yield connected


@pytest.fixture
def name(request):
    return request.node.name
