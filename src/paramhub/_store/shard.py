"""What the shards of tables and tensors have in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from msgspec import structs

from paramhub._spec import Change, TableSpec, TensorSpec
from paramhub._store.arrays import Floats, Ids
from paramhub._store.update import Update, update_for

CHUNK = 2**20  # values that a function or a reader gets at a time
PART = 2**22  # values in one file of a saved model

Part = dict[str, np.ndarray]
_Spec = TypeVar("_Spec", TableSpec, TensorSpec)


class Push(NamedTuple):
    """What one step holds for one shard. A tensor's has no ids."""

    weight: float
    ids: Ids
    grads: Floats


class Shard(ABC, Generic[_Spec]):
    """One server's part of a parameter. Writes take `now`, their position in the cluster's order."""

    def __init__(self, spec: _Spec, width: int) -> None:
        self.spec: _Spec = spec
        self.t = 0
        self._width = width
        self._update: Update | None = None

    def prepare(self) -> Update:
        """Compiles the rule, if it is not yet. A parameter that is only read needs none."""
        if self._update is None:
            self._update = update_for(self.spec.rule, self._width)
        return self._update

    def try_change(self, change: Change) -> None:
        update_for(self.spec.rule.changed(change), self._width)

    def configure(self, change: Change) -> None:
        self.spec, self._update = structs.replace(self.spec, rule=self.spec.rule.changed(change)), None

    def weigh(self, pushes: list[Push], weights: list[float]) -> tuple[list[np.float32], np.float32]:
        """Each push's factor, and the divisor of their sum. `weights` has those of all steps of the round."""
        if self.spec.reduce == "sum":
            return [np.float32(1)] * len(pushes), np.float32(1)
        exponent = -math.frexp(max(weights))[1]  # scaling by a power of two is exact, and keeps huge weights finite
        counted = [push.weight for push in pushes] if self.spec.rule.replaces else weights
        total = math.fsum(math.ldexp(weight, exponent) for weight in counted)
        return [np.float32(math.ldexp(push.weight, exponent)) for push in pushes], np.float32(total)

    def slot_columns(self, slot: int, width: int) -> slice:
        """Where a slot lies in the state of a row of this width."""
        rule = self.spec.rule
        if not 0 <= slot < rule.slots:
            raise ValueError(f"{self.spec.name!r} has no slot {slot}: {rule} keeps {rule.slots}")
        return slice(slot * (rule.slot_width or width), (slot + 1) * (rule.slot_width or width))

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def check(self, ids: Ids, values: Floats) -> None:
        """Raises `ValueError` unless these fit a push or an assignment."""

    @abstractmethod
    def aggregate(self, pushes: list[Push], weights: list[float]) -> tuple[Ids, Floats]:
        """The gradient of a round, summed in the order of `pushes`."""

    @abstractmethod
    def update(self, ids: Ids, grads: Floats, now: int) -> None: ...

    @abstractmethod
    def assign(self, ids: Ids, values: Floats, now: int) -> None: ...

    @abstractmethod
    def values_of(self, ids: Ids) -> Floats:
        """A copy of what `assign` with these ids would overwrite."""

    @abstractmethod
    def chunks(self, slot: int | None, writing_at: int | None = None) -> Iterator[tuple[Ids, Floats]]:
        """Copies of ids and rows, or of a slot. With `writing_at`, each is stored again once the caller is done."""

    @abstractmethod
    def parts(self, now: int) -> Iterator[Part]:
        """All that must be saved, as views of bounded size."""

    @abstractmethod
    def restore(self, part: Part, now: int) -> None:
        """Takes its share of a saved part, which any shard may have written."""
