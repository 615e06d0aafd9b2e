"""Workers that die and come back."""

import copy
import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch
from torch import nn, optim

import paramhub as ph
from paramhub.torch import DistributedOptimizer, Embedding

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


def scalar(worker, value, name="0"):
    model = nn.ParameterDict({name: torch.tensor(value)})
    return model[name], DistributedOptimizer(optim.SGD(model.parameters(), 1.0), model, worker)


def descend(value, optimizer):
    optimizer.zero_grad()
    value.backward()
    optimizer.step()
    return value.item()


@pytest.mark.slow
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


@pytest.mark.filterwarnings("ignore:.* keeps SGD")
@pytest.mark.slow
def test_a_resumed_worker_keeps_the_servers_values_and_settings(tmp_path):
    with ph.Cluster(1, checkpoints=ph.Checkpoints(tmp_path, every=100)) as cluster, cluster.connect() as worker:
        for name in "plain", "scheduled":
            value, optimizer = scalar(worker, 0.0, name)
            optimizer.param_groups[0]["lr"] = 0.5
            assert descend(value, optimizer) == -0.5
        worker.tensor("old name", 0.0, ph.rules.SGD())
    with ph.Cluster(1, checkpoints=ph.Checkpoints(tmp_path, every=100)) as cluster, cluster.connect() as worker:
        plain, scheduled = (scalar(worker, 99.0, name) for name in ("plain", "scheduled"))
        nn.init.constant_(plain[0], 99.0)  # as its script would load its pretrained weights again
        with pytest.warns(RuntimeWarning) as warned:
            assert descend(*plain) == -1
        texts = " ".join(str(each.message) for each in warned)
        assert "loaded into 'plain' are ignored, as this worker was restarted" in texts
        assert "has loaded 'old name', which no worker has declared" in texts
        optim.lr_scheduler.LambdaLR(scheduled[1], lambda step: (step + worker.steps) / 2)
        assert descend(*scheduled) == pytest.approx(-2)


@pytest.fixture
def run(tmp_path):
    """Runs a function as the one worker of a job, which resumes from where the last call ended."""

    def run(function):
        with ph.Cluster(1, checkpoints=ph.Checkpoints(tmp_path)) as cluster, cluster.connect() as worker:
            model = nn.Sequential(Embedding.from_pretrained(torch.ones(1, 1), ids=[7]))
            optimizer = DistributedOptimizer(optim.SGD(model.parameters(), 1.0, momentum=0.5), model, worker)
            return function(worker, model, optimizer, lambda: descend(model(torch.tensor(7)), optimizer))

    return run


@pytest.mark.filterwarnings("error:Detected call of")
def test_a_resumed_job_imports_no_rows_again_and_its_schedule_must_go_on(run):
    def first(worker, model, optimizer, step):
        schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return [(step(), schedule.step())[0] for _ in range(2)]

    def second(worker, model, optimizer, step):
        schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        with pytest.raises(RuntimeError, match=r"scheduler is at its start.*range\(worker.steps\)"):
            step()
        for _ in range(worker.steps):
            schedule.step()
        return [step(), step()]

    assert run(first) + run(second) == [1, 0, -0.75, -0.75 - 0.25 * 1.75]


@pytest.mark.filterwarnings("ignore:.*was restarted")
def test_of_a_workers_own_checkpoint_and_the_servers_the_later_one_wins(run):
    def three_steps(worker, model, optimizer, step):
        return [(step(), copy.deepcopy((model.state_dict(), optimizer.state_dict())))[1] for _ in range(3)]

    def resume(saved):
        def work(worker, model, optimizer, step):
            model.load_state_dict(saved[0]), optimizer.load_state_dict(saved[1])
            return [step(), step()]

        return work

    with ph.Cluster(1) as cluster, cluster.connect() as worker:
        model = nn.Sequential(Embedding.from_pretrained(torch.ones(1, 1), ids=[7]))
        optimizer = DistributedOptimizer(optim.SGD(model.parameters(), 1.0, momentum=0.5), model, worker)
        saved = three_steps(worker, model, optimizer, lambda: descend(model(torch.tensor(7)), optimizer))
    run(lambda worker, model, optimizer, step: step())
    assert run(resume(saved[2])) == [-3.25, -5.125]
    assert run(resume(saved[0]))[0] == -7.0625
