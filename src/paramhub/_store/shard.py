"""What the shards of tables and tensors have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import numpy as np
from msgspec import structs

from paramhub._core import memory
from paramhub._core.spec import Change, TableSpec, TensorSpec
from paramhub._store.arrays import Floats, Ids
from paramhub._store.compiling import RowKind
from paramhub._store.descriptor import MEAN, MEAN_OF_PUSHERS, SUM
from paramhub._store.rows import Rows
from paramhub._store.update import Update, update_for

CHUNK = 2**20  # A function or a reader gets this many values at a time.

Part = dict[str, np.ndarray]
_Spec = TypeVar("_Spec", TableSpec, TensorSpec)


class Shard(ABC, Generic[_Spec]):
    """One server's part of a parameter. Writes take `now`, their position in the log."""

    spillable: Rows | None = None  # the part of it that may move to the disk

    def __init__(self, spec: _Spec, width: int, descriptor: np.dtype, rows: RowKind) -> None:
        self.spec: _Spec = spec
        self._row_kind = rows
        self.descriptor = np.zeros(1, descriptor)
        self._t: Ids = self.descriptor["t"]
        self._has_rule: Ids = self.descriptor["has_rule"]
        self.address: int = self.descriptor.ctypes.data
        self.partial_write = ""  # This says which write failed halfway, if any. Such a shard must not be saved.
        self.limit_changes = 0
        self.require: Callable[[int], None] = memory.require  # It raises unless this many more bytes fit.
        self.descriptor["width"] = self._width = width
        by_pushers = MEAN_OF_PUSHERS if spec.rule.replaces else MEAN
        self.descriptor["reduce"] = SUM if spec.reduce == "sum" else by_pushers
        self._update: Update | None = None

    @property
    def t(self) -> int:
        """The rounds that have pushed to this parameter, on any shard."""
        return self._t.item()

    @t.setter
    def t(self, rounds: int) -> None:
        self._t[0] = rounds

    def prepare(self) -> Update:
        """Compiles the rule on first use, as a parameter that is only read does not need it."""
        if self._update is None:
            if not self.spec.rule.code:
                raise ValueError(f"{self.spec.name!r} was loaded with state=False; declare it with a rule to train it")
            self._update = update_for(self.spec.rule, self._width, self._row_kind)
            self._has_rule[0] = 1
        return self._update

    def try_change(self, change: Change) -> None:
        update_for(self.spec.rule.changed(change), self._width, self._row_kind)

    def configure(self, change: Change) -> None:
        self.spec, self._update = structs.replace(self.spec, rule=self.spec.rule.changed(change)), None
        self._has_rule[0] = 0

    def respecify(self, spec: _Spec) -> None:
        """Takes other settings, limits or bits. The layout of values and state must be the same."""
        self.limit_changes += spec.limits != self.spec.limits
        self.spec, self._update, self._has_rule[0] = spec, None, 0
        self.rehook()

    def partial_write_report(self) -> str:
        return (
            f"{self.spec.name!r} is changed only in part, as {self.partial_write}. "
            "The model cannot be saved until that parameter is loaded again or dropped."
        )

    def rehook(self) -> None:
        """Notes whether a round must call this shard's hooks. Call it when observers come or go."""
        self.descriptor["hooked"] = self._needs_hooks()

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
        """Raises `ValueError` unless these fit an assignment."""

    @abstractmethod
    def before_round(self, ids: Ids, rows: Ids, missing: int) -> None:
        """Runs before the rule runs on `ids`.

        The index has found `rows`, of which `missing` are -1. This stores the ids that may be stored, and replaces
        each row by its slot.
        """

    @abstractmethod
    def after_round(self, pushed: bool) -> None:
        """Runs after each round of the parameter, whether or not this shard was `pushed` to."""

    @abstractmethod
    def assign(self, ids: Ids, values: Floats, now: int) -> None: ...

    @abstractmethod
    def values_of(self, ids: Ids) -> Floats:
        """A copy of what `assign` with these ids would overwrite."""

    @abstractmethod
    def chunks(self, slot: int | None, writing_at: int | None = None) -> Iterator[tuple[Ids, Floats]]:
        """Copies of ids and rows, or of a slot. With `writing_at`, each is stored again once the caller is done."""

    @abstractmethod
    def restore(self, part: Part, fresh: bool = False) -> None:
        """Takes its share of a part of a snapshot, which any shard may have written. Set `t` first.

        With `fresh`, the caller knows that none of the part's ids is stored yet.
        """

    @abstractmethod
    def read_part(self, part: str, start: int) -> tuple[Floats, Ids, Ids, int]:
        """A copy of a piece of the values, the state or the admission counts, with its ids and ages.

        The last number is the `start` of the next piece, or 0 at the end.
        """

    @abstractmethod
    def check_part(self, part: str, ids: Ids, values: Floats, ages: Ids) -> None:
        """Raises `ValueError` unless these arrays fit `replace_part`."""

    @abstractmethod
    def replace_part(self, part: str, ids: Ids, values: Floats, ages: Ids, rounds: int, now: int) -> None:
        """Replaces all of the values, the state or the admission counts. With the state, `t` becomes `rounds`."""

    @abstractmethod
    def _needs_hooks(self) -> bool: ...
