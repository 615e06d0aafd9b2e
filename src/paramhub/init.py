"""Initial rows of a table. A row is a function of the cluster's seed, the table's name and the id alone."""

from dataclasses import dataclass

from paramhub._core import limits
from paramhub._core.spec import InitSpec

__all__ = ["Constant", "Normal", "Uniform", "Zeros"]

_LARGEST = limits.INITIAL_VALUE


class _Initialiser:
    def __post_init__(self) -> None:
        self._spec()

    def _spec(self) -> InitSpec:
        raise NotImplementedError


@dataclass(frozen=True)
class Zeros(_Initialiser):
    """Every value is 0."""

    def _spec(self) -> InitSpec:
        return InitSpec("uniform", 0.0, 0.0)


@dataclass(frozen=True)
class Constant(_Initialiser):
    """Every value is `value`.

    Args:
        value: Any finite number.
    """

    value: float

    def _spec(self) -> InitSpec:
        return InitSpec("uniform", limits.real("value", self.value, -_LARGEST, _LARGEST), 0.0)


@dataclass(frozen=True)
class Normal(_Initialiser):
    """Values from a normal distribution.

    Args:
        std: Its standard deviation.
        mean: Its mean.
    """

    std: float = 0.01
    mean: float = 0.0

    def _spec(self) -> InitSpec:
        mean = limits.real("mean", self.mean, -_LARGEST, _LARGEST)
        return InitSpec("normal", mean, limits.real("std", self.std, 0, _LARGEST))


@dataclass(frozen=True)
class Uniform(_Initialiser):
    """Values from a uniform distribution.

    Args:
        low: Its lower end.
        high: Its upper end.
    """

    low: float = -0.05
    high: float = 0.05

    def _spec(self) -> InitSpec:
        low = limits.real("low", self.low, -_LARGEST, _LARGEST)
        return InitSpec("uniform", low, limits.real("high", self.high, low, _LARGEST) - low)
