"""An `EmbeddingCollection` gives the bits of its modules used one by one, whatever is prefetched."""

import contextlib
import os
import signal

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch_support import Job

import paramhub as ph
from paramhub.torch import DistributedOptimizer, Embedding, EmbeddingBag, EmbeddingCollection

STEPS = 4
ALL_IDS = np.arange(-1, 12)


def modules():
    start = ph.init.Constant(0.25)  # Random rows would depend on the table's name.
    item = Embedding(4, ph.rules.Adam(lr=0.1), start, padding_id=-1)
    return {
        "history": EmbeddingBag.sharing(item, mode="mean"),
        "user": Embedding(3, ph.rules.Adagrad(lr=0.1), start),
        "item": item,
        "best": EmbeddingBag.sharing(item, mode="max"),
        "tags": EmbeddingBag(17, ph.rules.SGD(lr=0.1, momentum=0.5), start, padding_id=0),
        "rare": Embedding(2, ph.rules.Adam(lr=0.1), start),
        "frozen": Embedding(1, ph.rules.SGD(lr=0.1), start).requires_grad_(False),
    }


def inputs_of(rank, step, part):
    generator = torch.Generator().manual_seed(100 * rank + 10 * step + part)
    ids, offsets = torch.randint(-1, 12, (7, 18), generator=generator), torch.tensor([0, 0, 5, 6, 12, 17])
    return {
        "history": (ids[0], offsets),
        "user": ids[1, :6],
        "item": ids[2, :6].int(),
        "best": ids[3].view(6, 3),
        "tags": [ids[4], offsets, torch.rand(18, generator=generator)],
        "rare": ids[5, :6],
        "frozen": ids[6, :6],
    }


def look_up_behind(node):
    """Torch itself takes a bag's maximum, and pools on any device but the CPU, from the rows of that node."""
    return node if node.name() == "_LookUpBackward" else look_up_behind(node.next_functions[0][0])


def train(worker, name, keys, passes, together=True, hint=None, after_hint=lambda step: None):
    torch.manual_seed(0)
    chosen = {key: module for key, module in modules().items() if key in keys}
    tables = (EmbeddingCollection if together else nn.ModuleDict)(chosen)
    head = nn.ParameterDict({key: torch.linspace(-1, 2, module.dim) for key, module in chosen.items()})
    model = nn.ModuleDict({name: nn.ModuleDict({"tables": tables, "head": head})})
    optimizer = DistributedOptimizer(optim.SGD(model.parameters(), 0.1), model, worker)
    scaler, losses = torch.amp.GradScaler("cpu"), []

    def chosen_inputs(step, part):
        return {key: value for key, value in inputs_of(worker.rank, step, part).items() if key in keys}

    for step in range(STEPS):
        optimizer.zero_grad()
        for part in range(passes):
            inputs = chosen_inputs(step, part)
            if together:
                rows = tables(inputs)
                nodes = {key: each.grad_fn for key, each in rows.items() if each.requires_grad}
                assert len(set(map(look_up_behind, nodes.values()))) == 1
            else:
                rows = {
                    key: tables[key](*x) if isinstance(x, tuple | list) else tables[key](x) for key, x in inputs.items()
                }
            used = [key for key in rows if key != "rare" or step % 2]
            loss = (sum(rows[key] @ head[key] for key in used) - torch.arange(6)).square().mean()
            scaler.scale(loss).backward()
            losses.append(loss.item())
        if hint:
            tables.prefetch(chosen_inputs(step + (2 if hint == "wrong" else 1), 0))
        after_hint(step)
        if step == 0:  # The barrier keeps this assignment from the other worker's look-ups of this step.
            worker.barrier()
            tables["item"].table.assign(ALL_IDS, np.outer(ALL_IDS, [0.1, 0.2, 0.3, 0.4]))
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        if step == 1:  # Both workers assign the same, so it does not matter which is first.
            tables["user"].table.assign(ALL_IDS, np.ones((len(ALL_IDS), 3)))
    worker.barrier()
    return losses, {key: module.table.pull(ALL_IDS).tolist() for key, module in tables.items()}


def run(cluster, name, *arguments, **options):
    return Job(cluster).run(lambda worker: train(worker, name, *arguments, **options))


WORKLOADS = {"accumulated and shared": (list(modules()), 2), "one pass": (["user", "item", "tags"], 1)}


@pytest.fixture(scope="module")
def one_by_one(torch_cluster):
    return {name: run(torch_cluster, name, *workload, together=False) for name, workload in WORKLOADS.items()}


@pytest.mark.parametrize("hint", [None, "right", "wrong"])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_collection_gives_the_bits_of_its_modules(job, one_by_one, workload, hint):
    assert run(job.cluster, job.prefix, *WORKLOADS[workload], hint=hint) == one_by_one[workload]
    assert f"{job.prefix}.tables.item" in job.cluster
    assert f"{job.prefix}.tables.history" not in job.cluster


@pytest.mark.parametrize(
    "layout",
    [
        {"transport": "tcp"},
        {"servers": 3, "replicas": 2},
        pytest.param({"servers": 2, "replicas": 2, "transport": "tcp"}, marks=pytest.mark.slow),
    ],
    ids=["1 by TCP", "3, failover", "2 by TCP, failover"],
)
def test_the_bits_are_the_same_on_other_servers(one_by_one, layout):
    def kill_a_server(step):
        if step == 2 and "replicas" in layout:
            with contextlib.suppress(ProcessLookupError):  # Both workers do it, in both workloads.
                os.kill(victim, signal.SIGKILL)

    with ph.Cluster(workers=2, **layout) as cluster:
        victim = cluster.status().servers[0].pid
        for name, workload in WORKLOADS.items():
            assert run(cluster, name, *workload, hint="right", after_hint=kill_a_server) == one_by_one[name]
            assert run(cluster, f"wrong, {name}", *workload, hint="wrong") == one_by_one[name]


def test_shared_tables_equal_tied_modules_of_torch(job):
    item = Embedding(2, ph.rules.SGD(lr=0.1), ph.init.Normal(std=1))
    tables = EmbeddingCollection({"history": EmbeddingBag.sharing(item, mode="mean"), "item": item})
    history, ids = torch.tensor([[1, 2], [2, 3]]), torch.tensor([3, 0])

    def work(worker):
        optimizer = job.wrap(optim.SGD(tables.parameters()), tables, worker)
        start = torch.tensor(item.table.pull(range(4))).requires_grad_()
        rows = tables({"item": ids, "history": history})
        assert list(rows) == ["item", "history"]
        (rows["history"] * rows["item"]).sum().backward()
        optimizer.step()
        return start

    start = job.alone(work)
    (start[history].mean(1) * start[ids]).sum().backward()
    torch.testing.assert_close(torch.tensor(job["item"].pull(range(4))), (start - 0.1 * start.grad).detach())


def test_hooks_run_and_bad_inputs_are_named(job):
    tables = EmbeddingCollection({key: EmbeddingBag(1, ph.rules.SGD(), ph.init.Constant(1)) for key in "ab"})
    tables["a"].register_forward_hook(lambda module, inputs, rows: -rows)
    ids = torch.tensor([[1, 2, 3]])

    def work(worker):
        job.wrap(optim.SGD(tables.parameters()), tables, worker)
        return tables({"a": ids, "b": ids}), tables({})

    assert job.alone(work) == ({"a": -3, "b": 3}, {})
    with pytest.raises(KeyError, match="no module 'c'"):
        tables({"c": ids})
    with pytest.raises(ValueError, match="input for 'b': offsets must start at 0, never fall"):
        tables({"b": (ids[0], torch.tensor([0, 2, 1]))})
    with pytest.raises(TypeError, match="'c' must be an Embedding"):
        tables["c"] = nn.Embedding(2, 2)
    with pytest.raises(TypeError, match="max_rows belongs to the table"):
        Embedding.sharing(tables["a"], max_rows=5)
