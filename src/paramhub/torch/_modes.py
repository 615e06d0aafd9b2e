"""The two ways to train: the servers apply each step's gradients, or the workers step by themselves for a while."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from paramhub._client.worker import Worker
from paramhub._rule import Rule
from paramhub.torch._host import to_host
from paramhub.torch._matching import Group, built_in_rule, options_of, spare_rule, whole_rule
from paramhub.torch._parts import Parts
from paramhub.torch._replica import Replica


class Mode(ABC):
    _replica: Replica

    def __init__(self, optimizers: Sequence[Optimizer], parts: Parts) -> None:
        self._optimizers = optimizers
        self._names = {parameter: name for name, parameter in parts.parameters.items()}

    @abstractmethod
    def step(self, weight: float) -> None:
        """Uses the gradients, unless `weight` is 0."""

    @abstractmethod
    def flush(self) -> None: ...

    @abstractmethod
    def add_group(self, optimizer: Optimizer, group: Group) -> None:
        """Prepares for a group that the optimiser has just got."""

    def _groups(self) -> Iterator[tuple[Optimizer, Group]]:
        return ((optimizer, group) for optimizer in self._optimizers for group in optimizer.param_groups)

    def _dense(self, group: Group) -> list[torch.Tensor]:
        return [parameter for parameter in group["params"] if parameter in self._names]

    def _held(self) -> list[torch.Tensor]:
        return [parameter for _, group in self._groups() for parameter in self._dense(group)]


class OnServers(Mode):
    """Pushes gradients, and keeps the servers' settings those of the parameter groups."""

    def __init__(self, optimizers: Sequence[Optimizer], parts: Parts, worker: Worker) -> None:
        super().__init__(optimizers, parts)
        self._sent: dict[int, dict[str, Any]] = {}  # the options that the servers have, by the id of their group
        rule_of: dict[torch.Tensor, Rule] = {}
        for optimizer, group in self._groups():
            rule_of |= self._rules_for(optimizer, group)
            self._sent[id(group)] = options_of(optimizer, group)
        spare = {each: spare_rule(optimizers[0], each.shape) for each in self._names if each not in rule_of}
        self._replica = Replica(worker, parts, rule_of | spare, rule_of.keys())
        self._resuming = self._replica.adapter.restarted

    def step(self, weight: float) -> None:
        self._send_settings()
        held = self._held()
        if weight:
            for parameter in held:
                if parameter.grad is not None:
                    self._replica.tensors[parameter].push(to_host(parameter.grad))
            self._replica.push_tables()
        self._replica.commit(weight, [each for each in held if each.requires_grad or each.grad is not None])

    def flush(self) -> None:
        self._replica.pull(self._replica.tensors)

    def add_group(self, optimizer: Optimizer, group: Group) -> None:
        for parameter, rule in self._rules_for(optimizer, group).items():
            self._replica.configure(parameter, rule)

    def _rules_for(self, optimizer: Optimizer, group: Group) -> dict[torch.Tensor, Rule]:
        options = options_of(optimizer, group)
        shared = built_in_rule(optimizer, options)
        return {each: shared or whole_rule(optimizer, options, each.shape) for each in self._dense(group)}

    def _send_settings(self) -> None:
        for optimizer, group in self._groups():
            options = options_of(optimizer, group)
            # After a restart the servers keep their settings, unless a scheduler has the say.
            if self._resuming and "initial_lr" in group:
                self._sent.pop(id(group), None)
            if options != self._sent.get(id(group)):
                for parameter, rule in self._rules_for(optimizer, group).items():
                    self._replica.configure(parameter, rule)
                self._sent[id(group)] = options
        self._resuming = False


class OnWorkers(Mode):
    """Runs the optimisers here, and every `period` steps pushes how far they have moved the model."""

    def __init__(self, optimizers: Sequence[Optimizer], parts: Parts, worker: Worker, period: int, outer: Rule) -> None:
        super().__init__(optimizers, parts)
        self._period, self._steps, self._weight = period, 0, 0.0
        self._anchors: dict[torch.Tensor, str] = {module._anchor: name for name, module in parts.tables.items()}
        self._replica = Replica(worker, parts, dict.fromkeys(self._names, outer), set(self._held()))
        self._starts: dict[torch.Tensor, torch.Tensor] = {}  # of the parameters that have moved since the last round

    def __del__(self) -> None:
        if self._weight:
            text = f"the last {self._steps} local steps are discarded, as no optimizer.flush() followed them"
            warnings.warn(text, RuntimeWarning, stacklevel=1)

    def step(self, weight: float) -> None:
        spoilt = self._first_not_finite() if weight else None
        if weight and not spoilt:
            with self._replica.adapter.outside_compute("worker.local_update"):
                self._step_locally()
            self._replica.push_tables()
            self._weight += weight
        self._steps += 1  # a skipped step too, so that all workers reach the round together
        if self._steps >= self._period:
            self.flush()
        if spoilt:
            raise ValueError(f"the gradient of {spoilt!r} has NaN or infinity; the step is discarded")

    def flush(self) -> None:
        if not self._steps:
            self._replica.pull(self._replica.tensors)
            return
        weight, starts = self._weight, self._starts
        self._steps, self._weight, self._starts = 0, 0.0, {}
        for parameter, start in starts.items():
            self._replica.tensors[parameter].push(start.numpy() - to_host(parameter))
        self._replica.commit(weight, [each for each in self._held() if each.requires_grad or each in starts])

    def add_group(self, optimizer: Optimizer, group: Group) -> None:
        """Every parameter has the outer rule already."""

    def _first_not_finite(self) -> str | None:
        """One NaN would stay in the optimiser's state for good."""
        for parameter in [*self._held(), *self._anchors]:
            if parameter.grad is not None and not parameter.grad.float().sum().isfinite():
                return self._names.get(parameter) or self._anchors[parameter]
        return None

    def _step_locally(self) -> None:
        for parameter in self._held():
            if parameter.grad is not None and parameter not in self._starts:
                self._starts[parameter] = parameter.detach().to("cpu", torch.float32, copy=True)
        hidden = {module: module._anchor.grad for module in self._replica.tables}  # their own rules update them
        for module in hidden:
            module._set_grad(None)
        try:
            for optimizer in self._optimizers:
                optimizer.step()
        finally:
            for module, grad in hidden.items():
                module._set_grad(grad)
