"""The `@function` decorator."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paramhub._core import code
from paramhub._core.spec import Spec, TableSpec, TensorSpec

Merge = Callable[[list[Any]], Any]


class Function(code.Definition):
    """What `@function` makes of a function. Calling it with arguments binds them, for `compute`."""

    def __init__(self, function: Callable[..., Any], merge: Merge | None, writes: bool) -> None:
        super().__init__(function)
        self.merge, self.writes = merge, writes
        parameters = list(inspect.signature(function).parameters.values())
        if len(parameters) < 2:
            raise TypeError(f"function {self.__name__} must take (ids, rows) and then its own arguments")
        self.__signature__ = inspect.Signature(parameters[2:])
        self.register()

    def __call__(self, /, *args: Any, **kwargs: Any) -> "Bound":
        return Bound(self, args, kwargs)

    def __repr__(self) -> str:
        return f"<function {self.__name__}{self.__signature__} for compute>"


@dataclass(frozen=True)
class Bound:
    function: Function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def require_matching(spec: Spec, operand: Spec) -> None:
    """Raises unless each server has the part of `operand` that matches its part of `spec`."""
    names = f"{spec.name!r} and {operand.name!r}"
    if isinstance(spec, TableSpec) and isinstance(operand, TableSpec):
        if spec.placement != operand.placement:
            raise ValueError(f"{names} have different placements, so their rows of one id are on different servers")
    elif not (isinstance(spec, TensorSpec) and isinstance(operand, TensorSpec) and spec.shape == operand.shape):
        raise ValueError(f"a function takes tables, or tensors of one shape, but {names} are {spec} and {operand}")
    elif spec.name != operand.name and (spec.rule.whole or operand.rule.whole):
        raise ValueError(f"{names} are on different servers, as a tensor with a whole rule is not cut into blocks")


def function(merge: Merge | None = None, *, writes: bool = False) -> Callable[[Callable[..., Any]], Function]:
    """Decorates `function(ids, rows, ...)` as one that `compute` runs on the servers, chunk by chunk.

    For a tensor, `ids` are flat positions and `rows` has one column. Further arguments and the results are numbers,
    strings, arrays, or lists of them. An argument that is a table, or a tensor of the same shape, arrives as its
    matching chunk, read-only and at the same round. For a table, that is what a pull of `ids` would give.

    Args:
        merge: Gets the list of the chunks' results at the caller. The list is empty for an empty table. Without it,
            `compute` returns that list, or None if the function returns nothing.
        writes: Lets the function change `rows` in place, between two rounds. It is first tried on a copy, so that an
            exception or a NaN changes nothing. So it runs twice, and must depend on its arguments alone.

    Returns:
        The decorator.

    Examples:
        >>> @ph.function(merge=sum)
        ... def count_above(ids, rows, limit):
        ...     return int((rows > limit).sum())
        >>> worker.tensor("scores", [1, 5, 9], ph.rules.Add()).compute(count_above, limit=2)
        2
    """
    if merge is not None and not callable(merge):
        raise TypeError(f"merge must be a function of the list of results, not {merge!r:.80}")
    return lambda decorated: Function(decorated, merge, bool(writes))
