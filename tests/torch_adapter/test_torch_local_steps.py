"""Local SGD and DiLoCo equal the same sums done with torch.optim."""

import copy

import pytest
import torch
from torch import optim
from torch_support import assert_same, batches, mlp, scrambled, shares, train

import paramhub as ph


class SignDescent(optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter -= group["lr"] * parameter.grad.sign()


@pytest.mark.parametrize("inner", [optim.AdamW, SignDescent])
@pytest.mark.parametrize("outer", [None, {"lr": 0.7, "momentum": 0.9, "nesterov": True}], ids=["average", "DiLoCo"])
def test_local_steps(job, inner, outer):
    start, data = mlp(), batches(8)

    def work(worker):
        model = scrambled(start, worker.rank)
        rule = outer and ph.rules.SGD(**outer)
        optimizer = job.wrap(inner(model.parameters(), lr=0.02), model, worker, local_steps=3, outer=rule)
        train(model, optimizer, shares(data, worker.rank), weighted=True)
        assert worker.steps == 2
        optimizer.flush()
        optimizer.flush()
        assert worker.steps == 3
        return model

    models = job.run(work)
    sites = [copy.deepcopy(start) for _ in range(2)]
    inners, outer_optimizer = [inner(site.parameters(), lr=0.02) for site in sites], optim.SGD(start.parameters(), 1.0)
    outer_optimizer.param_groups[0].update(outer or {})
    for stretch in data[:3], data[3:6], data[6:]:
        for rank, site in enumerate(sites):
            site.load_state_dict(start.state_dict())
            train(site, inners[rank], shares(stretch, rank))
        for shared, first, second in zip(start.parameters(), *(site.parameters() for site in sites), strict=True):
            shared.grad = (shared - (5 * first + 3 * second) / 8).detach()
        outer_optimizer.step()
    for model in models:
        assert_same(model, start)
    assert job.cluster.stats()["worker.local_update"].count >= 16


def test_a_worker_that_comes_back_starts_from_the_servers_with_its_saved_state(job):
    start, data = mlp(), batches()

    def run(model, part, state=None):
        def work(worker):
            optimizer = job.wrap(optim.Adam(model.parameters(), lr=0.5), model, worker, local_steps=3)
            if state:
                optimizer.load_state_dict(state)
            else:
                optimizer.param_groups[0]["lr"] = 0.02
            train(model, optimizer, part)
            return optimizer.state_dict()

        return job.alone(work)

    run(model := scrambled(start), data[3:], run(copy.deepcopy(start), data[:3]))
    assert_same(model, train(start, optim.Adam(start.parameters(), lr=0.02), data))
