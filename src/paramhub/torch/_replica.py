"""A worker's model, tied to the parameters on the servers."""

from collections.abc import Iterable, Mapping, Set

import torch

from paramhub import rules
from paramhub._client.adapter import WorkerAdapter
from paramhub._client.tensor import Tensor
from paramhub._client.worker import Worker
from paramhub._rule import Rule, require_room
from paramhub._spec import Change, Spec
from paramhub.torch._host import fits_float32, pull_into, to_host
from paramhub.torch._matching import require_same_kind, with_room_for_momentum
from paramhub.torch._parts import BufferPlace, Parts


class Replica:
    """Declares every part of the model, and fills it with the servers' values.

    Parameters that no optimiser `held` are declared too, so that they are equal on all workers, are saved, and can be
    trained later. If they exist, they may have any rule.
    """

    def __init__(
        self, worker: Worker, parts: Parts, rule_of: Mapping[torch.Tensor, Rule], held: Set[torch.Tensor]
    ) -> None:
        self.worker, self.adapter, self.tables = worker, WorkerAdapter(worker), list(parts.tables.values())
        self.tensors = {
            parameter: self._declare(name, parameter, rule_of[parameter], insist=parameter in held)
            for name, parameter in parts.parameters.items()
        }
        self._buffers = [
            _Buffer(place, self._declare(name, place.get(), rules.Replace(), insist=True))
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

    def configure(self, parameter: torch.Tensor, rule: Rule) -> None:
        """`Tensor.configure`, without checking the same settings again for each of hundreds of tensors."""

        def change(spec: Spec) -> Change:
            require_same_kind(spec, rule)
            require_room(spec.rule, rule._spec)
            return Change(rule._spec.settings)

        self.adapter.configure(self.tensors[parameter].name, change)

    def _declare(self, name: str, values: torch.Tensor, rule: Rule, insist: bool) -> Tensor:
        initial = to_host(values)
        if self.worker.rank:
            self.worker.tensor(name)  # waits for rank 0
        if not (spec := self.adapter.find(name)):
            return self.worker.tensor(name, initial, with_room_for_momentum(rule))
        existing = self.worker.tensor(name, initial)
        if insist:
            require_same_kind(spec, rule)
            self.worker.tensor(name, rule=rule)
        return existing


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
        if not torch.equal(values, self.shared) and self._is_shareable(values):
            values.detach().copy_(self.shared)
        self._seen = values, values._version

    def _is_shareable(self, values: torch.Tensor) -> bool:
        """A buffer that has changed its shape, or a counter that has outgrown float32, stays the worker's own."""
        return values.shape == self.shared.shape and (values.is_floating_point() or fits_float32(values))
