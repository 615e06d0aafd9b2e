"""Several tables read and pushed to as one, with Python's cost paid once."""

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from paramhub._client import inputs
from paramhub._client.plan import ReadPlan, TableList
from paramhub._client.session import Session
from paramhub._client.step_buffer import RoutedSums, StepBuffer
from paramhub._client.table import Table
from paramhub._store import pooling
from paramhub._store.arrays import Floats, Ids
from paramhub._transport.memory import Buffer

_IN_TURN = np.empty(0, np.int64)


class TableBatch:
    """A fixed list of tables, in which one may come more than once.

    `zeros` says for each table whether an id that is not stored gives zeros.
    """

    def __init__(self, tables: Sequence[Table], zeros: Sequence[bool] | None = None) -> None:
        self.session = tables[0]._session
        if any(table._session is not self.session for table in tables):
            raise ValueError("tables that are read together must all come from one worker, or one loaded model")
        self._tables = TableList([table._spec for table in tables], zeros)

    def plan(self, ids: Ids, sizes: Sequence[int]) -> ReadPlan:
        """`ids` has `sizes[k]` ids of each table k in turn. The rows will lie in that order, in one flat array."""
        inputs.check_total(len(ids), values := sum(map(operator.mul, sizes, self._tables.widths)))
        return ReadPlan(self._tables, ids, np.array(sizes, np.int64), values)

    def pull(self, ids: Ids, sizes: Sequence[int], use: Callable[[Floats, Ids], None], merged: bool) -> ReadPlan:
        """Calls `use(rows, positions)`, whose arguments are those of `pooling.pool` and valid only during that call.

        Only with `merged` may the rows of repeated ids come once, in memory that `use` must not write to.
        """
        plan, used = self.plan(ids, sizes), False

        def use_routed(rows: Floats, positions: Ids) -> None:
            nonlocal used
            use(rows, positions)
            used = True

        plan.use_routed = use_routed if merged else None
        self.session.pull((plan,), ())
        if not used:
            use(plan.out, _IN_TURN)
        return plan

    def prefetch(self, ids: Ids, sizes: Sequence[int], stale: bool = False) -> None:
        self.session.prefetch((self.plan(ids, sizes),), stale)


class Lookup:
    """The ids of one pull, kept for summing their gradients and pushing those."""

    def __init__(self, session: Session, plan: ReadPlan) -> None:
        self._session, self.tables, self.merge = session, plan.tables, plan.merge or plan.merged(1)

    def spread(self, jobs: list[tuple[int, ...]], parallel: bool) -> "Sums":
        """Sums the gradients of each distinct id. The arguments are those of `pooling.spread`."""
        merge, values = self.merge, self.merge.value_edges[-1]

        def fill(lent: RoutedSums | None) -> Sums:
            sums = lent or RoutedSums(Buffer(np.empty(values, np.float32)))
            sums.finite = pooling.spread(sums.buffer.array, merge.positions, merge.inverse, jobs, parallel)
            return Sums(self, sums)

        return self._session.stepper.with_room(self.tables, values, fill) if self._session.steps else fill(None)


class Sums:
    """The gradients of one look-up, summed for each distinct id.

    They stay where the servers will read them, until someone asks for `rows`. Each table's rows are then in the order
    in which its ids first occur. That order does not depend on the servers, so neither does a norm of the sums.
    """

    def __init__(self, lookup: Lookup, routed: RoutedSums) -> None:
        self.lookup = lookup
        self._values: RoutedSums | Floats = routed

    def ids(self, table: int) -> Ids:
        return self.lookup.merge.distinct[slice(*self._edges[0][table : table + 2])]

    def rows(self, table: int) -> Floats:
        """One table's flat sums. What is written into them is pushed."""
        if isinstance(self._values, RoutedSums):
            self._values = self.lookup.merge.unroute(self._values.buffer.array)
        return self._values[slice(*self._edges[1][table : table + 2])]

    def push(self) -> None:
        lookup = self.lookup
        if isinstance(self._values, RoutedSums):
            lookup._session.stepper.push(StepBuffer.add_sums, lookup.tables, lookup.merge, self._values)
        else:
            lookup._session.stepper.push(StepBuffer.add_rows, lookup.tables, lookup.merge, self._values, True)

    @functools.cached_property
    def _edges(self) -> list[list[int]]:
        """Where each table starts among the distinct ids, and among their values."""
        counts = self.lookup.merge.counts
        return [[0, *np.cumsum(each).tolist()] for each in (counts, counts * self.lookup.tables.dims)]
