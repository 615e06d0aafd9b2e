"""The rule on the servers that does what a torch optimiser would do."""

import functools
import inspect
import json
from typing import Any

import torch
from msgspec import structs
from torch.optim import Optimizer

from paramhub import rules
from paramhub._rule import Rule, RuleKind
from paramhub._spec import Spec
from paramhub._torch_rule import TorchOptimizer, run_step

Group = dict[str, Any]

_HOW_NOT_WHAT = ("foreach", "fused", "capturable", "differentiable")
_BUILT_IN: dict[type, RuleKind[...]] = {
    getattr(torch.optim, kind.__name__): kind
    for kind in (rules.SGD, rules.Adagrad, rules.RMSprop, rules.Adadelta, rules.Adam, rules.AdamW, rules.Adamax)
}


def require_usable(optimizer: Optimizer, on_servers: bool) -> None:
    """Refuses an optimiser that cannot work, with the reason."""
    kind = type(optimizer)
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise ValueError(
            f"{kind.__name__} needs all gradients in one place, and evaluates the loss again within a step; "
            "servers update each tensor by itself, once a round"
        )
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise ValueError("differentiable=True cannot work: autograd cannot follow an update through the servers")
    if on_servers and getattr(torch.optim, kind.__name__, None) is not kind:
        raise ValueError(
            f"{kind.__module__}.{kind.__qualname__} is not a class of torch.optim, and servers run no code that a "
            "worker sends. Pass local_steps=1 to run it on the workers, and average the results"
        )


def options_of(optimizer: Optimizer, group: Group) -> dict[str, Any]:
    """The group's current hyperparameters, as plain values."""
    return {key: _plain(group[key]) for key in optimizer.defaults if key not in _HOW_NOT_WHAT}


def built_in_rule(optimizer: Optimizer, options: dict[str, Any]) -> Rule | None:
    kind, options = _BUILT_IN.get(type(optimizer)), dict(options)
    if kind in (rules.Adam, rules.AdamW) and "decoupled_weight_decay" in options:
        kind = rules.AdamW if options.pop("decoupled_weight_decay") else rules.Adam
    return kind(**options) if kind and options.keys() <= kind.__signature__.parameters.keys() else None


def whole_rule(optimizer: Optimizer, options: dict[str, Any], shape: torch.Size) -> Rule:
    """The rule that runs the optimiser as itself, on a tensor of this shape."""
    kind, rest = type(optimizer).__name__, {key: value for key, value in options.items() if key != "lr"}
    defaults = json.dumps(options_of(optimizer, optimizer.defaults))
    return TorchOptimizer(kind, json.dumps(rest), _layout(kind, defaults, shape), options["lr"])


def spare_rule(optimizer: Optimizer, shape: torch.Size) -> Rule:
    """For a parameter that the optimiser does not hold: the rule that `add_param_group` would need."""
    options = options_of(optimizer, optimizer.defaults)
    try:
        return built_in_rule(optimizer, options) or whole_rule(optimizer, options, shape)
    except ValueError:  # as Muon takes only matrices
        return rules.SGD()


def require_same_kind(existing: Spec, rule: Rule) -> None:
    """The core sees one rule in all classes that run as themselves, but none can use another's state."""
    has, wants = (
        spec.settings["kind"] if spec.name == TorchOptimizer.__name__ else spec.name
        for spec in (existing.rule, rule._spec)
    )
    if has != wants:
        raise ValueError(f"{existing.name!r} has the rule {has} on the servers, so it cannot be trained with {wants}")


def with_room_for_momentum(rule: Rule) -> Rule:
    """A parameter's state is laid out when it is created, and `OneCycleLR` and `CyclicLR` turn momentum on later."""
    if rule._kind not in (rules.SGD, rules.RMSprop):
        return rule
    slots = rule._kind.spec(**rule._spec.settings | {"momentum": 0.9}).slots
    return Rule(rule._kind, structs.replace(rule._spec, slots=slots))


@functools.cache
def _layout(kind: str, options: str, shape: torch.Size) -> str:
    """The shapes of the optimiser's state, from a trial step."""
    values, grad = (torch.ones(shape, dtype=torch.float32, device="cpu") for _ in range(2))
    state = run_step(kind, json.loads(options), values, grad, {})
    return json.dumps({key: None if isinstance(value, int) else list(value.shape) for key, value in state.items()})


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value.item() if hasattr(value, "item") else value
