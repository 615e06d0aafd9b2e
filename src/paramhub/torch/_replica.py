"""A worker's model, tied to the parameters on the servers."""

from collections.abc import Iterable, Mapping

import torch

from paramhub import rules
from paramhub._client.tensor import Tensor
from paramhub._client.worker import Worker
from paramhub._rule import Rule
from paramhub.torch._host import fits_float32, pull_into, to_host
from paramhub.torch._matching import with_room_for_momentum
from paramhub.torch._parts import BufferPlace, Parts


class Replica:
    """Declares every part of the model, and fills it with the servers' values.

    `trained` has the rule of each parameter that the optimiser holds. The others are created with `spare`, so that
    they are equal on all workers, are saved, and can be trained later.
    """

    def __init__(
        self, worker: Worker, parts: Parts, trained: Mapping[torch.Tensor, Rule], spare: Rule, roomy: bool
    ) -> None:
        self.worker, self.tables = worker, list(parts.tables.values())
        self.tensors: dict[torch.Tensor, Tensor] = {}
        for name, parameter in parts.parameters.items():
            rule = trained.get(parameter)
            initial_rule = with_room_for_momentum(rule or spare) if roomy else rule or spare
            self.tensors[parameter] = self._declare(name, parameter, rule, initial_rule)
        self._buffers = [
            _Buffer(place, self._declare(name, place.get(), rules.Replace(), rules.Replace()))
            for name, place in parts.buffers.items()
            if fits_float32(place.get())
        ]
        for name, module in parts.tables.items():
            if worker.rank:
                worker.table(name)
            module._table = worker.table(name, module.dim, **module._declaration)
        self.pull(self.tensors)

    def push_tables(self) -> None:
        for module in self.tables:
            module._push()

    def commit(self, weight: float, trained: Iterable[torch.Tensor]) -> None:
        """Ends the worker's step with the buffers in it, and takes the new values, even if the step is refused."""
        steps = self.worker.steps
        try:
            for buffer in self._buffers if weight else ():
                buffer.push()
            self.worker.step(weight)
        except ValueError:
            if self.worker.steps == steps:
                self.worker.step(0)  # the others need not wait for this worker's next batch
            self.pull(trained)
            raise
        self.pull(trained)

    def pull(self, parameters: Iterable[torch.Tensor]) -> None:
        targets = list(parameters)
        tensors = [self.tensors[parameter] for parameter in targets]
        pull_into(tensors + [each.tensor for each in self._buffers], targets + [each.shared for each in self._buffers])
        for buffer in self._buffers:
            buffer.adopt()

    def _declare(self, name: str, values: torch.Tensor, rule: Rule | None, initial_rule: Rule) -> Tensor:
        """Opens a tensor, which must have `rule` if that is given. If it is absent, rank 0 creates it."""
        initial = to_host(values)
        if self.worker.rank:
            self.worker.tensor(name)
        try:
            self.worker.tensor(name, initial)
        except TypeError:  # it does not exist, so it needs a rule
            return self.worker.tensor(name, initial, initial_rule)
        return self.worker.tensor(name, initial, rule)


class _Buffer:
    """Only a buffer that was written is pushed, so that constants cost no bytes and averaging cannot round them."""

    def __init__(self, place: BufferPlace, tensor: Tensor) -> None:
        self.tensor, self._place = tensor, place
        self.shared = place.get().detach().clone()  # the servers' values, as last pulled
        self._seen = place.get(), place.get()._version

    def push(self) -> None:
        values, (seen, version) = self._place.get(), self._seen
        # BatchNorm's kernel writes without counting a version, so the values are compared too.
        written = values is not seen or values._version != version or not torch.equal(values, self.shared)
        if written and self._is_shareable(values):
            self.tensor.push(to_host(values))

    def adopt(self) -> None:
        values = self._place.get()
        if self._is_shareable(values):
            values.detach().copy_(self.shared)
        self._seen = values, values._version

    def _is_shareable(self, values: torch.Tensor) -> bool:
        """A buffer that has changed its shape, or a counter that has outgrown float32, stays the worker's own."""
        return values.shape == self.shared.shape and (values.is_floating_point() or fits_float32(values))
