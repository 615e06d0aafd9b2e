"""`DistributedOptimizer`: what PyTorch expects of an optimiser, in front of one of the two modes."""

import collections
import sys
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from paramhub import rules
from paramhub._client import inputs
from paramhub._client.worker import Worker
from paramhub._core import limits
from paramhub._core.rule import Rule
from paramhub.torch._local_steps import LocalSteps
from paramhub.torch._modes import Mode, ServerSteps, Wrapped
from paramhub.torch._parameter import TableParameter
from paramhub.torch._server_rules import Group, require_usable
from paramhub.torch._state import JoinedState, owner_of
from paramhub.torch._streaming import Streaming


class DistributedOptimizer(Optimizer):
    """Trains a model together with the other workers. Use it in place of the optimiser that it wraps.

    By default, `step` pushes the gradients, and the servers do what the optimiser would, with each group's current
    settings. Parameters, buffers and tables are named by their path in the model. Rank 0 creates those that the servers
    lack, and every worker's model then gets the servers' values, so a restart overwrites nothing. What you load or
    write into the model afterwards becomes the servers' values at the next `step` or `flush`.

    Args:
        optimizer: An optimiser of `torch.optim`, or a list of them for different parameters, such as Muon and AdamW.
        model: A module that holds all their parameters.
        worker: The worker from `cluster.run` or `connect`.
        local_steps: With n, the optimiser runs on this worker, and may be of any class. Every n steps, the worker
            pushes `start - end` to the rule `outer`.
        outer: The servers' rule for local steps. `ph.rules.SGD(lr=1.0)`, the default, averages the workers' models, and
            `ph.rules.SGD(lr=0.7, momentum=0.9, nesterov=True)` is DiLoCo.
        fragments: For streaming DiLoCo, the parameters are dealt into this many fragments. Each has a round of its own
            in every `local_steps` steps.
        overlap: A round travels while the worker takes this many more local steps, at most `local_steps // fragments`.
            Its result is added to the model after exactly that step.
        bits: The number of bits sent for each value of a dense parameter, as in `worker.tensor`. Buffers and frozen
            parameters keep 32, and each table has its own.
        secure: Masks what this worker pushes, so that the servers learn only each round's sum. The model may have no
            tables, and no buffers that training changes.
        secure_range: The largest absolute value that a secure push may have. By default, 8.
        reset: For a new model under names that this worker has already used. True starts them afresh, as for the next
            fold, and every worker must make the same call. False takes the servers' values. None refuses.

    Raises:
        ValueError: The optimiser is `LBFGS`, is differentiable, has a parameter that is not in the model or, without
            `local_steps`, is not a class of `torch.optim`.

    Examples:
        >>> model = torch.nn.Sequential(Embedding(dim=4), torch.nn.Linear(4, 1))
        >>> optimizer = DistributedOptimizer(torch.optim.Adam(model.parameters()), model, worker)
        >>> model(torch.tensor([3, 10**12])).sum().backward()
        >>> optimizer.step()
        >>> len(model[0].table)
        2
    """

    def __init__(
        self,
        optimizer: Optimizer | Sequence[Optimizer],
        model: nn.Module,
        worker: Worker,
        *,
        local_steps: int | None = None,
        outer: Rule | None = None,
        fragments: int = 1,
        overlap: int = 0,
        bits: int | None = None,
        secure: bool = False,
        secure_range: float | None = None,
        reset: bool | None = None,
    ) -> None:
        self._optimizers = optimizers = _listed(optimizer)
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {model!r:.80}")
        if not isinstance(worker, Worker):
            raise TypeError(f"worker must be the ph.Worker from cluster.run or connect, not {worker!r:.80}")
        if not isinstance(outer, Rule | None):
            raise TypeError(f"outer must be a rule such as ph.rules.SGD(lr=1.0), not {outer!r:.80}")
        if not isinstance(reset, bool | None):
            raise TypeError(f"reset must be True, False or None, not {reset!r:.80}")
        if outer and local_steps is None:
            raise ValueError("outer is the servers' rule for local steps, so it needs local_steps")
        bits = inputs.bits(bits, "a tensor", 32, 16, 8, 4, 2, 1)
        for each in optimizers:
            require_usable(each, on_servers=local_steps is None)
        wrapped = Wrapped(optimizers, model, worker, bits, reset, inputs.secure_range(secure, secure_range))
        self._mode: Mode
        if local_steps is None:
            if (fragments, overlap) != (1, 0):
                raise ValueError("fragments and overlap spread the rounds of local steps, so they need local_steps")
            self._mode = ServerSteps(wrapped)
        else:
            period, outer = limits.whole("local_steps", local_steps, 1), outer or rules.SGD(lr=1.0)
            fragments = limits.whole("fragments, of which each needs a local step,", fragments, 1, period)
            overlap = limits.whole("overlap, which ends before the next round,", overlap, 0, period // fragments)
            streams = fragments > 1 or overlap
            self._mode = (
                Streaming(wrapped, period, outer, fragments, overlap) if streams else LocalSteps(wrapped, period, outer)
            )
        self._max_norm: float | None = None
        # A scheduler takes `defaults` to hold for every group.
        defaults = {
            key: value
            for key, value in optimizers[0].defaults.items()
            if all(key in each.defaults for each in optimizers)
        }
        super().__setstate__({"defaults": defaults})  # As unpickling does: the constructor would add groups of its own.
        self._mode.checkpoints.hook_into(self)
        if worker.steps:  # A scheduler that catches up with those steps would warn that none was taken.
            for each in (self, *optimizers):
                each._opt_called = True  # type: ignore[attr-defined]

    @property  # type: ignore[override]
    def param_groups(self) -> Sequence[Group]:
        """The groups of the wrapped optimisers."""
        if len(self._optimizers) == 1:
            return self._optimizers[0].param_groups
        return tuple(group for each in self._optimizers for group in each.param_groups)

    @param_groups.setter
    def param_groups(self, groups: Sequence[Group]) -> None:
        for optimizer, its in zip(self._optimizers, self._split(groups), strict=True):
            optimizer.param_groups = its

    @property  # type: ignore[override]
    def state(self) -> MutableMapping[Any, Any]:
        """The state of the wrapped optimisers. An entry that is on the servers is a copy, until the next step."""
        return self._optimizers[0].state if len(self._optimizers) == 1 else JoinedState(self._optimizers)

    @state.setter
    def state(self, state: MutableMapping[Any, Any]) -> None:
        for optimizer, its in zip(self._optimizers, self._split_state(state), strict=True):
            optimizer.state = its
        self._mode.follow()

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

        Args:
            closure: A function that is called once first, as in torch.
            weight: This batch's share in the mean over the workers, usually its size. With 0, the gradients are
                ignored.

        Returns:
            The result of `closure`, or None.

        Raises:
            ValueError: A gradient has NaN or infinity. The step counts with weight 0, and training can go on. An
                overflow under `GradScaler` raises nothing.
        """
        try:
            weight = limits.real("weight", weight, 0, 1e300)
            if torch._C._current_graph_task_id() != -1:
                raise RuntimeError(
                    "a step cannot be taken during a backward pass, as from a hook, since it gives the whole model new "
                    "values; call `step` once after `backward`"
                )
            with torch.enable_grad():
                loss = closure() if closure else None
            self._mode.follow()
            if getattr(self, "found_inf", False):
                weight = 0.0
            elif (scale := getattr(self, "grad_scale", None)) is not None:
                self._unscale(float(scale))
            for each in self._optimizers:
                each._opt_called = True  # type: ignore[attr-defined]  # Without this, its own scheduler would warn.
            self._mode.step(weight, self._max_norm)
        except BaseException:
            vars(self).pop("grad_scale", None)  # `GradScaler` would multiply its next scale by this one.
            raise
        finally:
            self._max_norm = None
        return loss

    def clip_grad_norm_(self, max_norm: float) -> None:
        """Clips the next step, as `torch.nn.utils.clip_grad_norm_` does after DDP's backward pass.

        The servers scale the round's mean gradient, tables included. Its norm is known only once the round has closed,
        so nothing is returned. With `local_steps`, this worker's own gradient is clipped.

        Args:
            max_norm: The largest Euclidean norm of the gradient of this optimiser's parameters.
        """
        self._max_norm = limits.real("max_norm", min(max_norm, 1e300), 0)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def flush(self) -> None:
        """Sends the local steps and the writes that the servers lack, and gives the model the servers' values."""
        self._mode.flush()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Resets the gradients of all parameters in the groups, tables included.

        Args:
            set_to_none: As in torch.
        """
        self._mode.follow()
        for each in self._optimizers:
            if set_to_none and getattr(each.zero_grad, "__func__", None) is Optimizer.zero_grad:
                for group in each.param_groups:  # Torch would read each `grad`, which makes a tensor for a table.
                    for parameter in group["params"]:
                        if type(parameter) is not TableParameter or parameter.gradient.total:
                            parameter.grad = None
            else:
                each.zero_grad(set_to_none)

    def add_param_group(self, param_group: Group) -> None:
        """Starts to train more of the model's parameters, with the first optimiser. Call it on every worker.

        Args:
            param_group: As in torch.
        """
        self._mode.follow()
        first, parameters = self._optimizers[0], param_group["params"]
        if not isinstance(parameters, torch.Tensor | set):
            param_group["params"] = parameters = list(parameters)
        for each in [parameters] if isinstance(parameters, torch.Tensor) else parameters:
            claim = self._mode.claims.all.get(each[1] if isinstance(each, tuple) else each)
            if claim and not claim.given and isinstance(claim.parameter, TableParameter):
                self._mode.claims.release(claim)
        first.add_param_group(param_group)
        try:
            self._mode.follow()
        except BaseException:
            first.param_groups.pop()
            raise

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` ends with this call."""
        parts = zip(
            self._optimizers, self._split(state["param_groups"]), self._split_state(state["state"]), strict=True
        )
        for optimizer, groups, its in list(parts):
            optimizer.__setstate__({"param_groups": groups, "state": its})

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError(
            "a DistributedOptimizer cannot be copied or pickled, as it is connected to the servers; "
            "keep `copy.deepcopy(optimizer.state_dict())`, and restore it with `load_state_dict`"
        )

    def _split(self, groups: Sequence[Group]) -> list[list[Group]]:
        """Each wrapped optimiser's groups. The last gets all that are new."""
        rest, parts = list(groups), []
        for each in self._optimizers[:-1]:
            parts.append(rest[: len(each.param_groups)])
            rest = rest[len(each.param_groups) :]
        return [*parts, rest]

    def _split_state(self, state: MutableMapping[Any, Any]) -> list[Any]:
        parts: dict[Optimizer, Any] = {each: collections.defaultdict(dict) for each in self._optimizers}
        for key, entry in state.items():
            parts[owner_of(key, self._optimizers)][key] = entry
        return list(parts.values())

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
