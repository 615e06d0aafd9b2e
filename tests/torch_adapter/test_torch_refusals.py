"""What cannot work is refused with its reason."""

import gc
import importlib
import sys

import pytest
import torch
from torch import nn, optim
from torch_support import batches, mlp, train

import paramhub as ph
from paramhub.torch import DistributedOptimizer, Embedding, EmbeddingBag


class MyAdam(optim.Adam):
    pass


def sgd(model):
    return optim.SGD(model.parameters())


REFUSED = [
    (mlp, lambda model: optim.LBFGS(model.parameters()), {}, ValueError, "LBFGS needs all gradients in one place"),
    (mlp, lambda model: optim.LBFGS(model.parameters()), {"local_steps": 2}, ValueError, "LBFGS"),
    (
        mlp,
        lambda model: MyAdam(model.parameters()),
        {},
        ValueError,
        "MyAdam is not a class of torch.optim.*local_steps",
    ),
    (mlp, lambda model: optim.SGD(model.parameters(), differentiable=True), {}, ValueError, "differentiable"),
    (mlp, lambda _: sgd(mlp()), {}, ValueError, r"shape \(6, 4\) that is not in the model"),
    (mlp, lambda model: [sgd(model), sgd(model[0])], {}, ValueError, "have the same parameter"),
    (mlp, lambda _: optim.SGD, {}, TypeError, "must be a torch.optim.Optimizer"),
    (mlp, sgd, {"local_steps": 0}, ValueError, "local_steps must be at least 1"),
    (mlp, sgd, {"outer": ph.rules.SGD()}, ValueError, "needs local_steps"),
    (mlp, sgd, {"local_steps": 2, "outer": "sgd"}, TypeError, "outer must be a rule"),
    (lambda: nn.LazyLinear(2), sgd, {}, ValueError, "has no shape yet"),
    (lambda: nn.Linear(2, 2, device="meta"), sgd, {}, ValueError, "meta device"),
    (lambda: nn.Linear(2, 2, dtype=torch.complex64), sgd, {}, TypeError, "real numbers"),
]


@pytest.mark.parametrize(("build", "make", "options", "kind", "text"), REFUSED)
def test_refused_at_construction(job, build, make, options, kind, text):
    model = build()
    with pytest.raises(kind, match=text):
        job.alone(lambda worker: job.wrap(make(model), model, worker, **options))
    assert f"{job.prefix}.0.weight" not in job.cluster


def test_a_model_that_differs_from_the_servers_is_refused(job):
    def work(worker):
        model, wider = nn.Linear(2, 1), nn.Linear(3, 1)
        job.wrap(sgd(model), model, worker)
        with pytest.raises(ValueError, match=r"shape=\(1, 2\).*shape=\(1, 3\)"):
            job.wrap(sgd(wider), wider, worker)
        with pytest.raises(ValueError, match=r"has the rule SGD.*with Adam"):
            job.wrap(optim.Adam(model.parameters()), model, worker)

    job.run(work)


def test_one_class_does_not_take_over_the_state_of_another(job):
    def work(worker):
        job.wrap(optim.RAdam(model.parameters()), model, worker)
        with pytest.raises(ValueError, match=r"has the rule RAdam.*with Rprop"):  # whose state has the same size
            job.wrap(optim.Rprop(model.parameters()), model, worker)

    model = mlp()
    job.alone(work)


def test_local_steps_that_are_never_flushed_are_warned_of(job):
    def work(worker):
        train(model, job.wrap(sgd(model), model, worker, local_steps=3), batches(5))
        gc.collect()

    model = mlp()
    with pytest.warns(RuntimeWarning, match=r"last 2 local steps are discarded.*flush"):
        job.alone(work)


def test_bad_arguments_leave_the_optimizer_as_it_was(job):
    model = mlp()

    def work(worker):
        optimizer = job.wrap(sgd(model), model, worker)
        with pytest.raises(ValueError, match="weight must be at least 0"):
            optimizer.step(weight=-1)
        with pytest.raises(ValueError, match="not in the model"):
            optimizer.add_param_group({"params": mlp().parameters()})
        train(model, optimizer, batches(1))
        return len(optimizer.param_groups), worker.steps

    assert job.alone(work) == (1, 1)


def test_state_that_the_servers_will_not_use_is_warned_of(job):
    model = mlp()
    train(model, optimizer := optim.Adam(model.parameters()), batches(1))
    with pytest.warns(RuntimeWarning, match="state from earlier steps is not used"):
        job.alone(lambda worker: job.wrap(optimizer, model, worker))


def test_bad_arguments_of_embeddings():
    with pytest.raises(TypeError, match="takes no vocabulary size"):
        Embedding(1000, 16)
    with pytest.raises(ValueError, match="mode must be"):
        EmbeddingBag(4, ph.rules.SGD(), mode="median")
    with pytest.raises(TypeError, match=r"integers, not torch\.float32"):
        Embedding(4, ph.rules.SGD())(torch.ones(2))


def test_without_torch_the_import_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "paramhub.torch")
    with pytest.raises(ImportError, match=r'pip install "\.\[torch\]"'):
        importlib.import_module("paramhub.torch")


def test_buffers_cannot_be_averaged_over_server_groups():
    model = nn.BatchNorm1d(2)
    with (
        ph.Cluster(workers=2, servers=2, sync=ph.Groups(1, server_groups=2)) as cluster,
        cluster.connect() as worker,
        pytest.raises(ValueError, match=r"'running_mean' cannot .* server_groups"),
    ):
        DistributedOptimizer(sgd(model), model, worker)
