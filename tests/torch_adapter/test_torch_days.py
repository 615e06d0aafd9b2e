"""A PyTorch model with NumPy inputs, `worker.save` and `worker.load`, and a follower."""

import copy
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn, optim

import paramhub as ph
from paramhub.torch import DistributedOptimizer, Embedding, EmbeddingBag, EmbeddingCollection, follow, freeze, load

IDS = torch.arange(6)


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(Embedding.from_pretrained(torch.randn(6, 3)), nn.BatchNorm1d(3), nn.Linear(3, 1))


def test_modules_take_numpy_arrays_as_they_take_tensors(job):
    def work(worker):
        tables = EmbeddingCollection({"user": Embedding(3), "basket": EmbeddingBag(2)})
        optimizer = job.wrap(optim.SGD(tables.parameters(), 1.0), tables, worker)
        arrays = {"user": np.int32([[1, 2]]), "basket": (np.uint8([3, 4, 4]), np.array([0, 1]), np.array([1, 2, 0.5]))}
        tensors = {"user": torch.tensor([[1, 2]]), "basket": tuple(map(torch.tensor, arrays["basket"]))}
        sum(each.sum() for each in tables(arrays).values()).backward()
        tables.prefetch(arrays)
        optimizer.step()
        for model in (tables, freeze(tables)):
            torch.testing.assert_close(model(arrays), tables(tensors))
        with pytest.raises(TypeError, match="hash_ids"):
            tables["user"](np.array(["a"]))

    job.alone(work)


@pytest.mark.parametrize("local_steps", [None, 2])
def test_a_load_brings_back_the_whole_model_and_the_optimisers_state_while_the_schedule_goes_on(tmp_path, local_steps):
    def step(model, optimizer, count):
        for _ in range(count):
            optimizer.zero_grad()
            model(IDS).sin().sum().backward()
            optimizer.step()

    def work(worker, model):
        inner = optim.Adam(model.parameters(), 0.1)
        optimizer = DistributedOptimizer(inner, model, worker, local_steps=local_steps)
        step(model, optimizer, 3)
        worker.save("best", at=0)
        best = copy.deepcopy(model.state_dict())
        inner.param_groups[0]["lr"] = 0.01
        step(model, optimizer, 3)
        worker.load("best", at=1)
        torch.testing.assert_close(model.state_dict(), best, rtol=0, atol=0)
        step(model, optimizer, 2)
        with worker:
            return model.eval()(IDS)

    with ph.Cluster(2, checkpoints=ph.Checkpoints(tmp_path)) as cluster, ThreadPoolExecutor(2) as threads:
        first, second = threads.map(work, [cluster.connect(rank) for rank in range(2)], [new_model(), new_model()])
    assert torch.equal(first, second)
    if not local_steps:
        plain = new_model()
        torch.manual_seed(0)
        plain[0] = nn.Embedding.from_pretrained(torch.randn(6, 3), freeze=False)
        step(plain, optimizer := optim.Adam(plain.parameters(), 0.1), 3)
        optimizer.param_groups[0]["lr"] = 0.01
        step(plain, optimizer, 2)
        torch.testing.assert_close(first, plain.eval()(IDS), atol=1e-4, rtol=1e-4)


class Difference(nn.Module):
    """Each round adds one to the row and to the dense weight. So it gives zero, unless it mixes two rounds."""

    def __init__(self, dim=1):
        super().__init__()
        self.rows, self.weight = Embedding(dim, init=ph.init.Zeros()), nn.Parameter(torch.zeros(dim))

    def forward(self):
        before = self.weight.clone()
        time.sleep(0.002)
        return self.rows(torch.tensor(0)) - before


def test_a_followed_model_never_mixes_two_rounds(tmp_path):
    def train(folder, rounds, dim=1):
        saving = ph.Checkpoints(folder, delta_seconds=0.01)
        with ph.Cluster(1, checkpoints=saving) as cluster, cluster.connect() as worker:
            optimizer = DistributedOptimizer(optim.SGD((model := Difference(dim)).parameters(), 1.0), model, worker)
            for _ in range(rounds):
                optimizer.zero_grad()
                (-model.rows(torch.tensor(0)) - model.weight).sum().backward()
                optimizer.step()
                time.sleep(0.03)

    def serve():
        results = set()
        while not stop.is_set():
            with torch.inference_mode():
                results.add(served().item())
        return results

    served, loaded, stop = Difference(), Difference(), threading.Event()
    with follow(served, tmp_path / "a") as follower, ThreadPoolExecutor(3) as threads:
        calls = [threads.submit(serve) for _ in range(3)]
        try:
            train(tmp_path / "a", 30)
            while served.weight.item() < 30:
                time.sleep(0.01)
            with follower.read() as model:
                load(loaded, model)
                kept = freeze(served)
            train(tmp_path / "wide", 1, dim=2)
            with pytest.raises(ph.CheckpointError, match="does not fit"):
                follower.switch(tmp_path / "wide")
            train(tmp_path / "b", 2)
            follower.switch(tmp_path / "b")
        finally:
            stop.set()
        assert [each.result() for each in calls] == [{0}] * 3
    assert (served.weight.item(), served().item(), kept.weight.item(), kept().item()) == (2, 0, 30, 0)
    with pytest.raises(RuntimeError, match=r"paramhub\.torch\.follow"):
        loaded()
    with pytest.raises(ph.CheckpointError, match="does not fit"):
        follow(Difference(), tmp_path / "wide")


def test_a_call_waits_while_the_trainer_has_declared_only_part_of_the_model(tmp_path):
    served, saving = Difference(), ph.Checkpoints(tmp_path, delta_seconds=0.01)
    with ph.Cluster(1, checkpoints=saving) as cluster, cluster.connect() as worker:
        worker.table("rows", 1, ph.rules.Add())
        with follow(served, tmp_path) as follower, ThreadPoolExecutor(1) as thread:
            try:
                call = thread.submit(served)
                while "does not fit" not in (follower.status().error or ""):
                    time.sleep(0.01)
            finally:
                worker.tensor("weight", [3], ph.rules.Add())
            assert call.result().item() == -3
