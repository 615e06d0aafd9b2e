"""Clipping, schedules and changed groups reach the servers as they reach a plain optimiser."""

import copy

import pytest
import torch
import torch.nn.utils.prune
from tiny_net import ALL, DATA, net, same_scores, through_a_file
from torch import nn, optim
from torch.optim import lr_scheduler
from torch_support import Job, backward, batches, cpu_only, shares, train

import paramhub as ph
from paramhub.torch import Embedding, convert


@pytest.mark.parametrize("sync", [ph.BSP(), ph.ASP()], ids=str)
def test_clipping_the_mean_gives_ddps_result(sync):
    def work(worker):
        model = convert(copy.deepcopy(twin))
        optimizer = ph.torch.DistributedOptimizer(optim.Adam(model.parameters(), 0.1, eps=1), model, worker)
        for batch in shares(DATA, worker.rank) if sync == ph.BSP() else DATA * (not worker.rank):
            optimizer.zero_grad()
            backward(model, *batch)
            optimizer.clip_grad_norm_(0.2)
            optimizer.step(weight=len(batch[0]))
        return model

    twin = net()
    with ph.Cluster(workers=2, servers=2, sync=sync) as cluster:
        model = Job(cluster).run(work)[0]
    optimizer = optim.Adam(twin.parameters(), 0.1, eps=1)
    for batch in DATA:
        optimizer.zero_grad()
        backward(twin, *batch)
        assert nn.utils.clip_grad_norm_(twin.parameters(), 0.2) > 0.2
        optimizer.step()
    same_scores(model, twin)


def halving(optimizer):
    return lambda: optimizer.param_groups[0].update(lr=optimizer.param_groups[0]["lr"] / 2)


def plateau(optimizer):
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    scheduler.step(1.0)
    return lambda: scheduler.step(1.0)


@pytest.mark.parametrize("schedule", [halving, plateau, lambda each: lr_scheduler.ExponentialLR(each, 0.5).step])
@pytest.mark.parametrize(("held", "rows"), [(True, [-1.75, -0.175]), (False, [-3, 0])])
def test_a_groups_schedule_reaches_the_tables_that_it_holds(job, schedule, held, rows):
    def work(worker):
        zeros = ph.init.Zeros()
        model = nn.ModuleList([Embedding(1, ph.rules.SGD(lr=1.0), zeros), Embedding(1, init=zeros), nn.Linear(1, 1)])
        optimizer = job.wrap(optim.SGD((model if held else model[2]).parameters(), 0.1), model, worker)
        advance = schedule(optimizer)
        for _ in range(3):
            model.zero_grad()
            (model[0](ALL) + model[1](ALL)).sum().backward()
            optimizer.step()
            advance()
        return [each(ALL)[0].item() for each in model[:2]]

    assert job.alone(work) == pytest.approx(rows)


def test_a_schedule_that_cannot_scale_a_rule_is_refused(job):
    def work(worker):
        model = Embedding(1, ph.rules.FTRL())
        optimizer = job.wrap(optim.SGD(model.parameters(), 0.1), model, worker)
        optimizer.step()
        halving(optimizer)()
        with pytest.raises(ValueError, match=r"FTRL has no lr\. Leave the table out"):
            optimizer.step()

    job.alone(work)


def test_momentum_that_is_turned_on_later_keeps_the_rest_of_the_state(job):
    def run(model, wrap):
        optimizer = wrap(optim.RMSprop(model.parameters()))
        train(model, optimizer, DATA[:3])
        optimizer.param_groups[0]["momentum"] = 0.5
        for each in model.parameters():
            optimizer.state[each].setdefault("momentum_buffer", torch.zeros(each.shape))
        return train(model, optimizer, DATA[3:])

    model = convert(net())
    job.alone(lambda worker: run(model, lambda inner: job.wrap(inner, model, worker)))
    same_scores(model, run(net(), lambda inner: inner))


@cpu_only
def test_a_list_of_optimisers_with_a_sparse_one_is_scheduled_saved_and_loaded(job):
    def both(model):
        return [optim.SparseAdam(model[0].parameters(), 0.1), optim.SGD(model[1].parameters(), 0.1, momentum=0.5)]

    def cycle(optimizer, **options):
        return lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=8, **options)

    def work(worker):
        model = convert(net())
        optimizer = job.wrap(both(model), model, worker)
        with pytest.raises(ValueError, match="cycle_momentum"):
            cycle(optimizer)
        schedule = cycle(optimizer, cycle_momentum=False)
        train(model, optimizer, data[:3], schedule)
        saved = through_a_file((model.state_dict(), optimizer.state_dict()))
        train(model, optimizer, data[:1])
        model.load_state_dict(saved[0]), optimizer.load_state_dict(saved[1])
        return train(model, optimizer, data[3:], schedule)

    data, twin = [(torch.randint(4, (8,)) // (1 + step % 2), y) for step, (_, y) in enumerate(batches())], net()
    twin[0].sparse = True
    schedules = [cycle(each, cycle_momentum=False) for each in both(twin)]
    for batch in data:
        twin.zero_grad()
        backward(twin, *batch)
        for each in schedules:
            each.optimizer.step(), each.step()
    same_scores(job.alone(work), twin)


def test_a_group_that_is_added_to_the_wrapped_optimiser_is_trained(job):
    def run(model, wrap):
        optimizer = wrap(inner := optim.Adam(model[1].parameters(), 0.1))
        model[0].requires_grad_(False)
        train(model, optimizer, DATA[:2])
        inner.add_param_group({"params": model[0].requires_grad_().parameters(), "weight_decay": 0.5})
        return train(model, optimizer, DATA[2:])

    model = convert(net())
    job.alone(lambda worker: run(model, lambda inner: job.wrap(inner, model, worker)))
    same_scores(model, run(net(), lambda inner: inner))
