"""What the modules of one table have in common: its declaration, its handle, and its gradient so far."""

import copy
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from paramhub._client.batch import Lookup, TableBatch
from paramhub._client.table import Table
from paramhub._store.arrays import Floats, Ids
from paramhub._store.merge import sum_repeats
from paramhub.torch._host import to_host


@dataclass(eq=False, slots=True)
class Sums:
    """The gradients of one look-up, summed for each distinct id, in the one array that `lookup.push` takes."""

    lookup: Lookup
    total: Floats


class Anchor(nn.Parameter):
    """An empty parameter that stands for a table, and whose `grad` has a row for each id that was used.

    So Python code that walks over parameters treats the table like any other: clipping, `GradScaler`, `zero_grad`,
    `to`. Autograd and `DistributedDataParallel` work in C++, where they see only an empty gradient of their own.
    """

    _rows: torch.Tensor | None = None

    @classmethod
    def of(cls, parameter: nn.Parameter) -> "Anchor":
        """Converts in place, as unpickling and some moves of a model give plain parameters that others refer to."""
        parameter.__class__ = cls
        torch.Tensor.grad.__set__(parameter, None)  # type: ignore[union-attr]  # Autograd's may be on an old device.
        return cast(Anchor, parameter)

    @property
    def grad(self) -> torch.Tensor | None:
        # `torch.compile` and `torch.export` copy a parameter's gradient in `safe_grad`, and insist on its shape.
        if not torch.compiler.is_dynamo_compiling() and sys._getframe(1).f_code.co_name == "safe_grad":
            return None
        return self._rows

    @grad.setter
    def grad(self, rows: torch.Tensor | None) -> None:
        self._rows = rows

    def __getstate__(self) -> None:
        """As with any parameter, the gradient is not pickled."""


class TableConnection:
    """A deep copy reads the same table. A pickled one has none, as a connection cannot leave its process."""

    def __init__(self, anchor: nn.Parameter, declaration: dict[str, Any]) -> None:
        self.anchor, self.declaration = Anchor.of(anchor), declaration
        self.table: Table | None = None
        self.last_batch: tuple[object, TableBatch] | None = None  # that began with this table, and its key
        self._grad_ids: Ids = np.empty(0, np.int64)
        self._sums: Sums | None = None
        self._address = 0  # of this table's part of the sums

    def __reduce__(self) -> tuple[Any, ...]:
        return TableConnection, (self.anchor, self.declaration)

    def __deepcopy__(self, memo: dict[int, Any]) -> "TableConnection":
        copied = TableConnection(copy.deepcopy(self.anchor, memo), self.declaration)
        copied.table = self.table
        return copied

    def add_gradient(self, sums: Sums, number: int) -> None:
        """Adds what the look-up's read of this number has summed."""
        lookup, dim = sums.lookup, self.anchor.shape[1]
        ids, rows = lookup.distinct(number), sums.total[lookup.edges[number] : lookup.edges[number + 1]]
        earlier = self.anchor.grad
        if earlier is not None and earlier.any():  # `model.zero_grad(set_to_none=False)` leaves zeros.
            # Repeats are summed now, so that clipping sees the true norm.
            ids, rows = sum_repeats(np.concatenate([self._grad_ids, ids]), np.append(to_host(earlier), rows), dim)
            self._sums = None
        else:
            self._sums = sums
        grad = torch.from_numpy(rows.reshape(-1, dim))
        self._grad_ids, self._address = ids, grad.data_ptr()
        self.anchor.grad = grad.to(self.anchor.device) if len(ids) else None


def push_gradients(connections: Iterable[TableConnection]) -> None:
    """Pushes a look-up's sums at once, if they still are the gradients of all its tables. The rest go one by one."""
    groups: dict[Sums | None, list[tuple[TableConnection, torch.Tensor]]] = {}
    for each in connections:
        if (grad := each.anchor.grad) is not None and grad.numel():
            groups.setdefault(each._sums if grad.data_ptr() == each._address else None, []).append((each, grad))
    for sums, members in groups.items():
        if sums and len(members) == len(sums.lookup.counts):
            sums.lookup.push(sums.total)
        else:
            for each, grad in members:
                assert each.table
                each.table.push(each._grad_ids, to_host(grad))
