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

_IMPLEMENTATION_OPTIONS = ("foreach", "fused", "capturable", "differentiable")
_MOST_SLOTS = 3  # of Adam with amsgrad, and of centred RMSprop
_PLACEHOLDER = rules.SGD(lr=0.0, dampening=1.0)  # It changes nothing, and no optimiser in use has these settings.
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
    return {key: _plain(group[key]) for key in optimizer.defaults if key not in _IMPLEMENTATION_OPTIONS}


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


def default_rule(optimizer: Optimizer, shape: torch.Size) -> Rule:
    """The rule that a parameter would get from `add_param_group`."""
    options = options_of(optimizer, optimizer.defaults)
    try:
        return built_in_rule(optimizer, options) or whole_rule(optimizer, options, shape)
    except ValueError:  # Muon, for one, takes only matrices.
        return rules.SGD()


def placeholder(likely: Rule, requires_grad: bool) -> Rule:
    """The rule of a parameter that no optimiser holds yet, which the first one to hold it replaces.

    The state is laid out when a parameter is created, so there is room for that of the `likely` rule. A parameter that
    is not frozen may be meant for a second optimiser, so it has room for any built-in one.
    """
    if likely._kind not in _BUILT_IN.values():
        return likely
    slots = _MOST_SLOTS if requires_grad else likely._spec.slots
    return Rule(_PLACEHOLDER._kind, structs.replace(_PLACEHOLDER._spec, slots=slots))


def is_placeholder(spec: Spec) -> bool:
    return (spec.rule.code, spec.rule.settings) == (_PLACEHOLDER._spec.code, _PLACEHOLDER._spec.settings)


def require_same_kind(existing: Spec, rule: Rule) -> None:
    """All classes that run as themselves have the rule `TorchOptimizer`, so for them the class is compared."""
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
