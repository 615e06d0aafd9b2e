"""The `@rule` decorator, and the checks of a rule's settings."""

import inspect
import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, Protocol

from paramhub._core import code, limits
from paramhub._core.spec import Reduce, RuleSpec, Setting

P = ParamSpec("P")
Settings = Mapping[str, Any]
_LARGEST = 3.4028234663852886e38  # float32


@dataclass(frozen=True)
class Traits:
    """What a kind of rule needs. `rule` offers users the first two."""

    slots: int | Callable[[Settings], int] = 0
    whole: bool = False
    slot_width: Callable[[Settings], int] | None = None
    reduce: Reduce = "mean"
    replaces: bool = False
    additive: bool = True  # whether the changes that it makes to separate copies of a value can be summed
    check: Callable[[Settings], None] | None = None


@dataclass(frozen=True, repr=False)
class Rule:
    """An update rule with its settings, such as `ph.rules.Adam(lr=0.01)`."""

    _kind: "RuleKind[...]"
    _spec: RuleSpec

    def __repr__(self) -> str:
        return str(self._spec)


class RuleKind(code.Definition, Generic[P]):
    """What `@rule` makes of a function. Call it with settings to get a `Rule`."""

    def __init__(self, function: Callable[Concatenate[Any, Any, Any, Any, P], None], traits: Traits) -> None:
        super().__init__(function)
        self.traits = traits
        parameters = list(inspect.signature(function).parameters.values())
        if len(parameters) < 4 or any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters):
            raise TypeError(f"rule {self.__name__} must take (w, g, slots, t) and then each setting by its name")
        self.__signature__ = inspect.Signature(parameters[4:])
        self.register()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Rule:
        return Rule(self, self.spec(*args, **kwargs))

    def __repr__(self) -> str:
        return f"<rule {self.__name__}{self.__signature__}>"

    def spec(self, /, *args: Any, **kwargs: Any) -> RuleSpec:
        try:
            bound = self.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            names = ", ".join(self.__signature__.parameters) or "no settings"
            raise TypeError(f"{self.__name__} takes {names}: {error}") from None
        bound.apply_defaults()
        defaults = self.__signature__.parameters
        settings = {name: typed_setting(name, value, defaults[name].default) for name, value in bound.arguments.items()}
        traits = self.traits
        if traits.check:
            traits.check(settings)
        slots = traits.slots(settings) if callable(traits.slots) else traits.slots
        slot_width = traits.slot_width(settings) if traits.slot_width else None
        return RuleSpec(self.key, settings, slots, slot_width, traits.whole, traits.replaces)


class Decorator(Protocol):
    def __call__(self, function: Callable[Concatenate[Any, Any, Any, Any, P], None], /) -> RuleKind[P]: ...


def rule_with(traits: Traits) -> Decorator:
    def decorate(function: Callable[Concatenate[Any, Any, Any, Any, P], None], /) -> RuleKind[P]:
        return RuleKind(function, traits)

    return decorate


def rule(slots: int = 0, *, whole: bool = False) -> Decorator:
    """Decorates `function(w, g, slots, t, setting=default, ...)` as an optimiser that the servers run.

    The function changes `w` in place. `w` is one row of a table or one block of a tensor, and `g` is its gradient. `t`
    counts the parameter's rounds from 1. Numba compiles the function into the servers' loop, so write loops over
    scalars: array expressions allocate. Float settings arrive as float32.

    Args:
        slots: The number of arrays of state. `slots[i]` is as long as `w`, and at first zero.
        whole: With True, the function stays plain Python, and gets a whole tensor in its shape on one server.

    Returns:
        The decorator. Call its result with settings to get a rule.
    """
    if callable(slots):
        raise TypeError("write @ph.rule() or @ph.rule(slots=1), with the brackets")
    return rule_with(Traits(limits.whole("slots", slots, 0, limits.SLOTS), bool(whole)))


def checked_rule(rule: object) -> Rule:
    if not isinstance(rule, Rule):
        called = f"; call it, as in {rule.__name__}()" if isinstance(rule, RuleKind) else ""
        raise TypeError(f"rule must be a rule such as ph.rules.SGD(lr=0.1), not {rule!r:.60}{called}")
    return rule


def require_room(existing: RuleSpec, wanted: RuleSpec) -> None:
    """The state of a parameter is laid out once, when it is created."""
    if wanted.slots > existing.slots or (wanted.slot_width, wanted.whole) != (existing.slot_width, existing.whole):
        raise ValueError(
            f"{wanted} needs other optimiser state than {existing}, which the parameter was created with; "
            "create it with such settings from the start"
        )


def typed_setting(name: str, value: object, like: object) -> Setting:
    """Gives a value the type of its default, so that `lr=1` and `lr=1.0` share one compiled kernel."""
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's numbers
        value = value.tolist()
    if isinstance(like, bool) and value in (0, 1):
        return bool(value)
    if isinstance(like, tuple):
        if isinstance(value, tuple | list) and len(value) == len(like):
            return tuple(limits.real(name, item) for item in value)
    elif isinstance(value, tuple | list):
        if not isinstance(like, numbers.Real):
            return tuple(limits.real(name, item) for item in value)
    elif isinstance(value, int) and not isinstance(like, float):
        return value if isinstance(value, bool) else limits.whole(name, value, -(2**63))
    elif isinstance(value, int | float):
        if math.isnan(value):
            raise ValueError(f"{name} must not be NaN")
        return max(-_LARGEST, min(float(value), _LARGEST))  # JSON has no infinity
    elif isinstance(value, str | None) and not isinstance(like, numbers.Real):
        return value
    if like is inspect.Parameter.empty or like is None:
        raise TypeError(f"{name} must be a number, a string or a tuple of numbers, not {value!r:.80}")
    raise TypeError(f"{name} must be of the same type as {like!r}, not {value!r:.80}")
