"""What every worker of a fit is told."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from paramhub._core.rule import Rule
from paramhub._core.spec import TensorSpec
from paramhub._fit.layout import Layout
from paramhub._transport import rpc
from paramhub.rules import SGD, Replace

Gradients = Callable[..., Mapping[str, Any] | tuple[Any, Mapping[str, Any]]]
Load = Callable[[int, int], Any]
Average = bool | Literal["state"]


@dataclass(frozen=True)
class FitTensors:
    """The tensors that a fit keeps in the cluster."""

    layout: Layout
    rule: Rule
    average: Average
    bits: int
    secure_range: float | None

    @property
    def averages_changes(self) -> bool:
        """Rounding a whole model would wipe out small steps, so with fewer bits the workers send how far it moved."""
        return bool(self.average) and self.bits < 32

    def server_rule(self, name: str) -> Rule:
        if not self.average:
            return self.rule
        return SGD(lr=1.0) if self.averages_changes and name in self.layout.tensors else Replace()

    @property
    def local_specs(self) -> list[TensorSpec]:
        """The model's tensors, with the rule that a worker runs on its local model."""
        return [TensorSpec(name, shape, self.rule._spec, "mean") for name, shape in self.layout.tensors.items()]

    @property
    def state_sizes(self) -> dict[str, int]:
        """The tensors in which the optimiser's state is averaged. The last value of each is its count of updates."""
        specs = self.local_specs if self.average == "state" else []
        return {f"{spec.name}:state": spec.state_before(spec.size) + 1 for spec in specs}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self.layout.tensors | {name: (size,) for name, size in self.state_sizes.items()}


@dataclass(frozen=True)
class Job:
    """Without `load`, the driver sends each worker its part. With `shuffle`, a worker shuffles what it has loaded."""

    driver: rpc.Stub
    parameters: FitTensors
    gradients: Gradients
    load: Load | None
    shuffle: bool
    validates: bool
