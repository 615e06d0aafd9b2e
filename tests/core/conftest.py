import pytest

import paramhub as ph


@pytest.fixture(scope="session")
def running_cluster():
    with ph.Cluster(workers=1, servers=2, balance_check=None) as cluster:
        yield cluster


@pytest.fixture
def shared_cluster(running_cluster):
    """For tests that leave no worker behind. Their parameters are dropped, as a damaged one would fail later saves."""
    yield running_cluster
    for name in list(running_cluster):
        running_cluster.drop(name)


@pytest.fixture
def worker(shared_cluster):
    with shared_cluster.connect() as connected:
        yield connected


@pytest.fixture
def name(request):
    return request.node.name
