"""What happens during a backward pass, or to a scripted module, is noticed as it is with plain torch."""

import pytest
import torch
from torch import nn, optim

from paramhub.torch import Embedding
from paramhub.torch._contents import Structure


def twins():
    return Embedding.from_pretrained(torch.ones(4, 2)), nn.Embedding.from_pretrained(torch.ones(4, 2), freeze=False)


def first_column(grad):
    return None if grad is None else grad.to_dense()[:, 0].tolist()


@pytest.mark.parametrize("inner", ["grad", "backward"])
def test_a_pass_inside_another_has_its_own_gradient(inner):
    def gradients(module):
        def nested(_):
            with torch.enable_grad():
                loss = module(torch.tensor([1])).sum()
                found.extend(torch.autograd.grad(loss, module.weight) if inner == "grad" else [loss.backward()])

        found, rows = [], module(torch.tensor([0]))
        rows.register_hook(nested)
        found.extend(torch.autograd.grad(rows.sum(), module.weight))
        return list(map(first_column, [*found, module.weight.grad]))

    ours, theirs = map(gradients, twins())
    assert ours == theirs


def test_zero_grad_during_a_pass_keeps_that_pass_whole(job):
    def gradient(module, optimizer):
        first, second = module(torch.tensor([0])), module(torch.tensor([1]))
        first.register_hook(lambda _: optimizer.zero_grad())
        (first + second).sum().backward()
        return first_column(module.weight.grad)

    ours, theirs = twins()
    found = job.alone(lambda worker: gradient(ours, job.wrap(optim.SGD(ours.parameters()), ours, worker)))
    assert found == gradient(theirs, optim.SGD(theirs.parameters())) == [1, 1, 0, 0]


@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
def test_a_new_parameter_of_a_scripted_module_is_a_change():
    structure = Structure(model := nn.Sequential(torch.jit.script(nn.Linear(2, 2))))
    assert not structure.has_changed()
    model[0].weight = nn.Parameter(torch.ones(2, 2))
    assert structure.has_changed()
