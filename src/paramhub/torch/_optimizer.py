"""`DistributedOptimizer`: what PyTorch expects of an optimiser, in front of one of the two modes."""

import collections
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from paramhub import _limits, rules
from paramhub._client import inputs
from paramhub._client.adapter import WorkerAdapter
from paramhub._client.worker import Worker
from paramhub._rule import Rule
from paramhub.torch._connection import TableConnection
from paramhub.torch._contents import ModelContents
from paramhub.torch._modes import LocalSteps, Mode, ServerSteps
from paramhub.torch._server_rules import Group, require_usable

_optimizers_of: weakref.WeakKeyDictionary[Worker, "weakref.WeakSet[DistributedOptimizer]"] = weakref.WeakKeyDictionary()


class DistributedOptimizer(Optimizer):
    """Trains `model` together with the other workers. Use it in place of `optimizer`, whose groups it shares.

    Parameters, buffers and tables are named by their path in the model. Rank 0 creates those that are absent, and every
    worker's model then gets the servers' values, so a restart overwrites nothing. What is loaded or written into the
    model afterwards becomes the servers' values at the next step, unless the worker was restarted. `optimizer` may be
    a list of optimisers for different parameters, such as Muon and AdamW.

    By default `step` pushes the gradients, and the servers do what the optimiser would, with each group's current
    settings. They keep its state. With `local_steps=n` the optimiser runs here, and every n steps `start - end` is
    pushed to the rule `outer`: `ph.rules.SGD(lr=1.0)`, the default, averages the workers' models, and
    `ph.rules.SGD(lr=0.7, momentum=0.9, nesterov=True)` is DiLoCo.

    `bits` is what a value of a dense parameter costs on the wire, as in `worker.tensor`. Buffers and frozen parameters
    keep 32, and each table has its own.

    What cannot work is a `ValueError` here: `LBFGS`, `differentiable=True`, a parameter that is not in the model and,
    without `local_steps`, a class that is not of `torch.optim`.
    """

    def __init__(
        self,
        optimizer: Optimizer | Sequence[Optimizer],
        model: nn.Module,
        worker: Worker,
        *,
        local_steps: int | None = None,
        outer: Rule | None = None,
        bits: int | None = None,
    ) -> None:
        self._optimizers = _listed(optimizer)
        if not isinstance(worker, Worker):
            raise TypeError(f"worker must be the ph.Worker from cluster.run or connect, not {worker!r:.80}")
        contents = ModelContents(model, WorkerAdapter(worker).find)
        if not isinstance(outer, Rule | None):
            raise TypeError(f"outer must be a rule such as ph.rules.SGD(lr=1.0), not {outer!r:.80}")
        if outer and local_steps is None:
            raise ValueError("outer is the servers' rule for local steps, so it needs local_steps")
        bits = inputs.bits(bits, "a tensor", 32, 16, 8, 4, 2, 1)
        for each in self._optimizers:
            require_usable(each, on_servers=local_steps is None)
        groups = [group for each in self._optimizers for group in each.param_groups]
        self._buffers = [contents.attributes[name] for name in contents.buffers]
        self._anchors: dict[TableConnection, torch.Tensor] = {each: each.anchor for each in contents.tables.values()}
        self._require_in_model(groups, contents.parameters.values())
        self._mode: Mode
        if local_steps is None:
            self._mode = ServerSteps(self._optimizers, contents, worker, bits)
        else:
            period = _limits.whole("local_steps", local_steps, 1)
            self._mode = LocalSteps(self._optimizers, contents, worker, bits, period, outer or rules.SGD(lr=1.0))
        state = {parameter: held for each in self._optimizers for parameter, held in each.state.items()}
        # As unpickling does: the constructor would add each group a second time.
        self.__setstate__({"defaults": dict(self._optimizers[0].defaults), "param_groups": groups, "state": {}})
        self._share_state(state)
        self._take_tables(contents, _optimizers_of.setdefault(worker, weakref.WeakSet()))

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether `step` deals with scaled gradients itself. The two readers of this flag need different answers.

        With True, `GradScaler` calls `step` after an overflow too, so that no other worker waits for this one. But
        Lightning would take True to mean that it must not unscale the gradients first, and refuse to clip them.
        """
        return isinstance(sys._getframe(1).f_locals.get("self"), torch.amp.GradScaler)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None, *, weight: float = 1.0) -> Any:
        """Trains on the gradients, and waits as the sync mode asks. Then the model holds the new values.

        `weight` is this batch's share in the mean over the workers, usually its size; with 0 the gradients are ignored.
        A `closure` is called once first, and its result is returned. If a gradient has NaN or infinity, the step counts
        with weight 0 and raises `ValueError`; training can go on. An overflow under `GradScaler` raises nothing.
        """
        weight = _limits.real("weight", weight, 0, 1e300)
        with torch.enable_grad():
            loss = closure() if closure else None
        self._follow_replacements()
        if getattr(self, "found_inf", False):
            weight = 0.0
        elif (scale := getattr(self, "grad_scale", None)) is not None:
            self._unscale(float(scale))
        for each in self._optimizers:
            each._opt_called = True  # type: ignore[attr-defined]  # Without this, its own scheduler would warn.
        self._mode.step(weight, self._tables)
        return loss

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def flush(self) -> None:
        """Sends the local steps and the writes that the servers lack, and gives the model the servers' values.

        With `local_steps`, call it after the last batch: what is not pushed is lost when the worker returns.
        """
        self._follow_replacements()
        self._mode.flush()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Resets the gradients, and forgets those of `Embedding` and `EmbeddingBag`."""
        self._follow_replacements()
        for table in self._tables:
            table.anchor.grad = None
        super().zero_grad(set_to_none)

    def add_param_group(self, param_group: Group) -> None:
        """Starts to train more of the model's parameters, with the first optimiser. Call it on every worker."""
        self._follow_replacements()
        first = self._optimizers[0]
        first.add_param_group(param_group)
        try:
            self._require_in_model([param_group], self._mode.sync.parameters)
            self._mode.add_group(first, param_group)
        except BaseException:
            first.param_groups.pop()
            raise
        self.param_groups.append(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the groups' settings and, with `local_steps`, the local state. `cluster.load` restores the rest."""
        groups = self.param_groups
        super().load_state_dict(state_dict)
        for group, loaded in zip(groups, self.param_groups, strict=True):
            group.update(loaded)  # the wrapped optimisers hold these very dicts
        self.param_groups = groups
        self._share_state(self.state)

    def _share_state(self, state: dict[torch.Tensor, Any]) -> None:
        self.state = collections.defaultdict(dict, state)
        for each in self._optimizers:
            each.state = self.state
        if isinstance(self._mode, ServerSteps) and any(held and held.get("step", True) for held in state.values()):
            text = "the optimiser's state from earlier steps is not used: the servers keep their own"
            warnings.warn(text, RuntimeWarning, stacklevel=3)

    def _follow_replacements(self) -> None:
        """Trains the new tensor wherever a module has replaced a parameter, as in a move to some devices."""
        replaced = self._mode.sync.follow_replacements()
        for table, known in self._anchors.items():
            if table.anchor is not known:
                replaced[known] = self._anchors[table] = table.anchor
        for group in self.param_groups if replaced else ():
            group["params"][:] = [replaced.get(each, each) for each in group["params"]]
        for old, new in replaced.items():
            if old in self.state:
                self.state[new] = self.state.pop(old)

    def _require_in_model(self, groups: list[Group], parameters: Iterable[torch.Tensor]) -> None:
        known = {*parameters, *self._anchors.values(), *(attribute.get() for attribute in self._buffers)}
        owners: dict[torch.Tensor, Group] = {}
        for group in groups:
            for parameter in group["params"]:
                if parameter not in known:
                    raise ValueError(
                        f"the optimiser has a parameter of shape {tuple(parameter.shape)} that is not in the model, "
                        "so it has no name on the servers; pass a module that holds it too, such as an nn.ModuleDict"
                    )
                if owners.setdefault(parameter, group) is not group:
                    raise ValueError(
                        f"two of the optimisers have the same parameter, of shape {tuple(parameter.shape)}"
                    )

    def _take_tables(self, contents: ModelContents, earlier: "weakref.WeakSet[DistributedOptimizer]") -> None:
        """Chooses the tables that this optimiser trains: those that it was given, and those that no other was given.

        An earlier optimiser with a parameter in common is being replaced by this one, so its claims do not count.
        """
        self._given = {each for group in self.param_groups for each in group["params"]}
        claimed = {each for other in earlier if self._given.isdisjoint(other._given) for each in other._given}
        self._tables = [table for table in contents.tables.values() if table.anchor not in claimed]
        first = self.param_groups[0]
        for name, table in contents.tables.items():
            if table in self._tables:
                for other in earlier:
                    other._release(table)
                if table.anchor not in self._given:  # `GradScaler` finds gradients only through the groups.
                    first["params"].append(table.anchor)
                    first.get("param_names", []).append(name)
        earlier.add(self)

    def _release(self, table: TableConnection) -> None:
        """Leaves a table that this optimiser was not given to a later one, so that its gradient is pushed once."""
        if table in self._tables and table.anchor not in self._given:
            self._tables.remove(table)
            first = self.param_groups[0]
            position = [each is table.anchor for each in first["params"]].index(True)
            del first["params"][position], first.get("param_names", [])[position : position + 1]

    def _unscale(self, scale: float) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.detach().div_(scale)


def _listed(given: Optimizer | Sequence[Optimizer]) -> list[Optimizer]:
    optimizers = list(given) if isinstance(given, Sequence) else [given]
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, or a list of them, not {given!r:.80}")
    if any(isinstance(each, DistributedOptimizer) for each in optimizers):
        raise TypeError("optimizer is a DistributedOptimizer already")
    return optimizers
