"""The two ways to train: the servers apply each step's gradients, or the workers step by themselves for a while."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from paramhub._client.worker import Worker
from paramhub._rule import Rule
from paramhub.torch._connection import TableConnection, push_gradients
from paramhub.torch._contents import ModelContents
from paramhub.torch._host import to_host
from paramhub.torch._server_rules import Group, built_in_rule, default_rule, options_of, whole_rule
from paramhub.torch._shared import SharedParameter
from paramhub.torch._sync import ModelSync


class Mode(ABC):
    sync: ModelSync

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers

    @abstractmethod
    def step(self, weight: float, tables: Collection[TableConnection]) -> None:
        """Uses the gradients of the optimisers' parameters and of these tables, unless `weight` is 0."""

    @abstractmethod
    def flush(self) -> None: ...

    @abstractmethod
    def add_group(self, optimizer: Optimizer, group: Group) -> None:
        """Prepares for a group that the optimiser has just got."""

    def _groups(self) -> Iterator[tuple[Optimizer, Group]]:
        return ((optimizer, group) for optimizer in self._optimizers for group in optimizer.param_groups)

    def _dense(self, group: Group) -> list[torch.Tensor]:
        return [parameter for parameter in group["params"] if parameter in self.sync.parameters]

    def _held(self) -> list[torch.Tensor]:
        return [parameter for _, group in self._groups() for parameter in self._dense(group)]


class ServerSteps(Mode):
    """Pushes gradients, and keeps the servers' settings those of the parameter groups."""

    def __init__(
        self, optimizers: Sequence[Optimizer], contents: ModelContents, worker: Worker, bits: int | None
    ) -> None:
        super().__init__(optimizers)
        self._sent: dict[int, dict[str, Any]] = {}  # the options that the servers have, by the id of their group
        dense = set(contents.parameters.values())
        rule_of: dict[torch.Tensor, Rule] = {}
        for optimizer, group in self._groups():
            rule_of |= _rules_for(optimizer, group, [each for each in group["params"] if each in dense])
            self._sent[id(group)] = options_of(optimizer, group)
        others = {each: default_rule(optimizers[0], each.shape) for each in dense if each not in rule_of}
        self.sync = ModelSync(worker, contents, rule_of | others, rule_of.keys(), bits)
        self._resuming = self.sync.adapter.restarted

    def step(self, weight: float, tables: Collection[TableConnection]) -> None:
        for optimizer in self._optimizers if weight else ():
            for hook in optimizer._optimizer_step_pre_hooks.values():
                hook(optimizer, (optimizer,), {})
        self.sync.begin_step(counts=bool(weight))
        self._send_settings()
        held = self._held()
        if weight:
            for parameter in held:
                if parameter.grad is not None:
                    self.sync.parameters[parameter].tensor.push(to_host(parameter.grad))
            push_gradients(tables)
        self.sync.commit(weight, [each for each in held if each.requires_grad or each.grad is not None])
        for optimizer in self._optimizers if weight else ():
            for post_hook in optimizer._optimizer_step_post_hooks.values():
                post_hook(optimizer, (optimizer,), {})

    def flush(self) -> None:
        self.sync.refresh()

    def add_group(self, optimizer: Optimizer, group: Group) -> None:
        self._configure(optimizer, group)
        for parameter in self._dense(group):
            self.sync.set_bits(parameter)

    def _configure(self, optimizer: Optimizer, group: Group) -> None:
        for parameter, rule in _rules_for(optimizer, group, self._dense(group)).items():
            self.sync.configure(parameter, rule)

    def _send_settings(self) -> None:
        for optimizer, group in self._groups():
            options = options_of(optimizer, group)
            # A restarted worker must not reset the learning rate, so its settings are ignored unless it has a
            # scheduler, which leaves "initial_lr" in the group.
            if self._resuming and "initial_lr" in group:
                self._sent.pop(id(group), None)
            if options != self._sent.get(id(group)):
                self._configure(optimizer, group)
                self._sent[id(group)] = options
        self._resuming = False


def _rules_for(optimizer: Optimizer, group: Group, parameters: list[torch.Tensor]) -> dict[torch.Tensor, Rule]:
    options = options_of(optimizer, group)
    shared = built_in_rule(optimizer, options)
    return {each: shared or whole_rule(optimizer, options, each.shape) for each in parameters}


class LocalSteps(Mode):
    """Runs the optimisers here, and every `period` steps pushes how far they have moved the model."""

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        contents: ModelContents,
        worker: Worker,
        bits: int | None,
        period: int,
        outer: Rule,
    ) -> None:
        super().__init__(optimizers)
        self._period, self._outer, self._weight = period, outer, 0.0
        self._moved: list[SharedParameter] = []  # since the last round
        held = {each for _, group in self._groups() for each in group["params"]}
        self.sync = ModelSync(worker, contents, dict.fromkeys(contents.parameters.values(), outer), held, bits)
        self._tables = list(contents.tables.values())
        self._count_steps(0)

    def __del__(self) -> None:
        if self._weight:
            text = f"the last {self._steps} local steps are discarded, as no optimizer.flush() followed them"
            warnings.warn(text, RuntimeWarning, stacklevel=1)

    def step(self, weight: float, tables: Collection[TableConnection]) -> None:
        not_finite = self._first_not_finite(tables) if weight else None
        self.sync.begin_step(counts=bool(weight) and not not_finite)
        if weight and not not_finite:
            with self.sync.adapter.outside_compute("worker.local_update"):
                self._step_locally(tables)
            push_gradients(tables)
            self._weight += weight
        self._count_steps(self._steps + 1)  # A skipped step counts too, so that all workers reach the round together.
        if self._steps >= self._period:
            self._end_round()
        if not_finite:
            raise ValueError(f"the gradient of {not_finite!r} has NaN or infinity; the step is discarded")

    def flush(self) -> None:
        if self._steps:
            self.sync.begin_step(counts=bool(self._weight))
            self._end_round()
        self.sync.refresh()

    def add_group(self, optimizer: Optimizer, group: Group) -> None:
        for parameter in self._dense(group):
            self.sync.start_training(parameter, self._outer)
            self.sync.set_bits(parameter)

    def _count_steps(self, steps: int) -> None:
        self._steps = steps
        for table in self._tables:
            table.next_step_commits = steps + 1 >= self._period

    def _end_round(self) -> None:
        weight, moved = self._weight, self._moved
        self._weight, self._moved = 0.0, []
        self._count_steps(0)
        for shared in moved:
            start, shared.start = shared.start, None
            if start is not None:
                shared.tensor.push(start.numpy() - to_host(shared.values))
        trained = [each for each in self._held() if each.requires_grad] + [shared.values for shared in moved]
        self.sync.commit(weight, dict.fromkeys(trained))

    def _first_not_finite(self, tables: Collection[TableConnection]) -> str | None:
        """The name of a gradient with NaN or infinity, which would stay in the optimiser's state for good."""
        named = [(each, self.sync.parameters[each].tensor.name) for each in self._held()]
        for parameter, name in named + [(each.anchor, each.table.name) for each in tables if each.table]:
            if parameter.grad is not None and not parameter.grad.float().sum().isfinite():
                return name
        return None

    def _step_locally(self, tables: Collection[TableConnection]) -> None:
        for parameter in self._held():
            if parameter.grad is not None and (shared := self.sync.parameters[parameter]).start is None:
                shared.start = parameter.detach().to("cpu", torch.float32, copy=True)
                self._moved.append(shared)
        hidden = {table: table.anchor.grad for table in tables}  # The tables' own rules update them.
        for table in hidden:
            table.anchor.grad = None
        try:
            for optimizer in self._optimizers:
                optimizer.step()
        finally:
            for table, grad in hidden.items():
                table.anchor.grad = grad
