"""Workers that die and come back."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch
from torch import nn, optim

import paramhub as ph
from paramhub.torch import DistributedOptimizer

DIES_WITH_A_LOADER = """
import os, signal, torch, paramhub as ph
from paramhub.torch import DistributedOptimizer

class Data(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield from [os.getpid()] * 2
        signal.pause()  # so that the forked child outlives the worker

model = torch.nn.ParameterList([torch.tensor(99.0)])
optimizer = DistributedOptimizer(torch.optim.SGD(model.parameters(), 1.0), model, ph.connect(rank=1))
batches = iter(torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork"))
for _ in range(2):
    loader = int(next(batches))
    optimizer.zero_grad()
    (3 * model[0]).backward()
    optimizer.step()
print(loader, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def scalar(worker, value):
    model = nn.ParameterList([torch.tensor(value)])
    return model[0], DistributedOptimizer(optim.SGD(model.parameters(), 1.0), model, worker)


def descend(value, optimizer):
    optimizer.zero_grad()
    value.backward()
    optimizer.step()
    return value.item()


def test_a_forking_data_loader_neither_stops_training_nor_hides_the_workers_death():
    with ph.Cluster(workers=2, timeout=3600) as cluster, cluster.connect(0) as worker:
        environment = os.environ | {"PARAMHUB_ADDRESS": cluster.address, "PARAMHUB_TOKEN": cluster.token}
        command = [sys.executable, "-c", DIES_WITH_A_LOADER]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, start_new_session=True) as other:
            try:
                value, optimizer = scalar(worker, 0.0)
                assert [descend(value, optimizer) for _ in range(4)] == [-2, -4, -5, -6]
                assert psutil.Process(int(other.stdout.readline())).status() != psutil.STATUS_ZOMBIE
            finally:
                os.killpg(other.pid, signal.SIGKILL)


def test_a_restarted_worker_keeps_the_servers_values_and_settings():
    with ph.Cluster(workers=1) as cluster:
        with contextlib.suppress(InterruptedError), cluster.connect() as worker:
            value, optimizer = scalar(worker, 0.0)
            optimizer.param_groups[0]["lr"] = 0.5
            assert descend(value, optimizer) == -0.5
            raise InterruptedError
        with contextlib.suppress(InterruptedError), cluster.connect() as worker:
            value, optimizer = scalar(worker, 99.0)
            nn.init.constant_(value, 99.0)  # as its script would load its pretrained weights again
            with pytest.warns(RuntimeWarning, match="loaded into '0' are ignored, as this worker was restarted"):
                assert descend(value, optimizer) == -1
            raise InterruptedError
        with cluster.connect() as worker:
            value, optimizer = scalar(worker, 99.0)
            optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + worker.steps) / 2)
            assert descend(value, optimizer) == pytest.approx(-2)
