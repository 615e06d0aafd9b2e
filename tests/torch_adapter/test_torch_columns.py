"""Modules that read the columns of one batch share a request, and give what they would give with one each."""

import numpy as np
import pytest
import torch
from torch import nn, optim

import paramhub as ph
from paramhub._client.stepping import WorkerSession
from paramhub.torch import Embedding, EmbeddingBag


@pytest.fixture
def requests(monkeypatch):
    """The number of tables in each pull of rows."""
    sizes, pull = [], WorkerSession.pull

    def counting(self, rows, tensors):
        sizes.extend(len(read.sizes) for read in rows)
        pull(self, rows, tensors)

    monkeypatch.setattr(WorkerSession, "pull", counting)
    return sizes


def wrapped(job, worker, name="tables"):
    start = ph.init.Constant(0.25)  # Random rows would depend on the table's name.
    item = Embedding(2, ph.rules.Adam(lr=0.1), start, padding_id=0, missing="zeros")
    tables = nn.ModuleList(
        [
            Embedding(2, ph.rules.Adagrad(lr=0.1), start),
            item,
            EmbeddingBag.sharing(item),
            Embedding(2, ph.rules.SGD(), start),
        ]
    )
    return tables, job.wrap(optim.SGD(tables.parameters()), nn.ModuleDict({name: tables}), worker)


def columns(batch):
    return batch[:, 0], batch[:, 1], batch[:, 2:5], batch[:, 5]


def step(tables, optimizer, batch):
    optimizer.zero_grad()
    sum(table(ids).sum() for table, ids in zip(tables, columns(batch), strict=True)).backward()
    optimizer.step()


def test_columns_take_one_request_from_the_second_batch_on(job, requests):
    def work(worker):
        tables, optimizer = wrapped(job, worker)
        for batch in torch.randint(9, (3, 8, 6)):
            step(tables, optimizer, batch)

    job.alone(work)
    assert requests == [1, 1, 1, 1, 4, 4]


def test_any_mix_of_calls_gives_the_bits_of_separate_requests(job, requests):
    def train(worker, name, prepare):
        rng, seen = np.random.default_rng(worker.rank), []
        tables, optimizer = wrapped(job, worker, name)
        for _ in range(60):
            optimizer.zero_grad()
            tables.train(rng.random() < 0.8)
            batch = torch.from_numpy(rng.integers(40, size=(rng.choice([8, 8, 8, 8, 3]), rng.choice([6, 6, 6, 9]))))
            outputs = []
            for table, ids in zip(tables, columns(batch), strict=True):
                if rng.random() < 0.05:
                    batch += 1
                if not outputs or rng.random() < 0.95:
                    outputs.append(table(prepare(ids)))
            for _ in range(rng.integers(1, 3)):
                used = [each for each in outputs if each is outputs[0] or rng.random() < 0.9]
                (sum(used) - 1).square().sum().backward(retain_graph=True)
                if rng.random() < 0.3:
                    nn.utils.clip_grad_norm_(tables.parameters(), 0.5)
            optimizer.step()
            seen += [each.tolist() for each in outputs]
        return seen

    separate = job.run(lambda worker: train(worker, "copies", torch.clone))
    assert set(requests) == {1}
    assert job.run(lambda worker: train(worker, "views", lambda ids: ids)) == separate
    assert requests.count(4) > 10


@pytest.mark.parametrize("change", ["by the worker", "by the driver", "a step", "a drop"])
def test_a_change_between_two_calls_is_seen(job, requests, change):
    def work(worker):
        (tables, optimizer), batch = wrapped(job, worker), torch.ones(1, 6, dtype=torch.int64)
        step(tables, optimizer, batch)
        last = tables[3].table
        if change == "a drop":
            job.cluster.drop(last.name)
        tables[0](batch[:, 0]), tables[1](batch[:, 1]), tables[2](batch[:, 2:5])
        assert 4 in requests
        if change == "a drop":
            with pytest.raises(KeyError, match=r"tables\.3"):
                tables[3](batch[:, 5])
            return
        before = last.pull([1])
        if change == "a step":
            last.push([1], [[1, 1]])
            worker.step()
        else:
            (last if change == "by the worker" else job.cluster[last.name]).assign([1], [[7, 7]])
        assert tables[3](batch[:, 5]).tolist() == last.pull([1]).tolist() != before.tolist()

    job.alone(work)
