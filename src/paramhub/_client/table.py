"""`Table`: rows by id."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from paramhub import _limits
from paramhub._client import inputs
from paramhub._client.inputs import FLOAT32, INT64
from paramhub._client.parameter import Parameter
from paramhub._client.session import Session
from paramhub._messages import queries
from paramhub._spec import TableSpec
from paramhub._store import moves
from paramhub._store.arrays import Floats, Ids
from paramhub._store.merge import Merge
from paramhub._wire.link import Ask
from paramhub._wire.memory import Buffer, Region

_FEW_VALUES = 256  # these go in the message itself sooner than their ids are merged


class Table(Parameter[TableSpec]):
    """Maps any int64 id to a row of `dim` float32 values. Get one from `worker.table`, `cluster[name]` or `ph.load`.

    Ids may be unsorted, repeated, empty or of any shape; uint64 ids keep their bits. Arguments may be reused as soon
    as a call returns.
    """

    def __init__(self, session: Session, spec: TableSpec) -> None:
        super().__init__(session, spec)
        self._pulls = {"init": queries.PullRows(spec.name, False), "zeros": queries.PullRows(spec.name, True)}
        self._last_merge: Merge | None = None

    @property
    def dim(self) -> int:
        """The length of a row."""
        return self._spec.dim

    def pull(self, ids: ArrayLike, missing: Literal["init", "zeros"] = "init") -> Floats:
        """The rows, in the shape `ids.shape + (dim,)`. It stores nothing.

        An id that is not stored gives its initial row, or zeros with `missing="zeros"`.
        """
        query = self._pulls[_limits.one_of("missing", missing, "init", "zeros")]
        flat, shape = inputs.ids(ids, self._spec.dim)
        out = np.empty((*shape, self._spec.dim), FLOAT32)
        self._session.pull(self._pull, query, flat, out.ravel())
        return out

    def push(self, ids: ArrayLike, grads: ArrayLike) -> None:
        """Adds a gradient for each id to this step. Repeats and several pushes are summed before the rule runs."""
        flat, shape = inputs.ids(ids, self.dim)
        values = inputs.floats(grads, (*shape, self.dim), f"the gradients for {self.name!r}")
        self._session.push(lambda pushes: pushes.add_rows(self._spec, self._merge(flat), values))

    def assign(self, ids: ArrayLike, rows: ArrayLike) -> None:
        """Sets and stores rows, between two rounds, and keeps the optimiser's state. Of repeated ids the last wins."""
        flat, shape = inputs.ids(ids, dim := self.dim)
        values = inputs.floats(rows, (*shape, dim), f"the rows for {self.name!r}")
        if not moves.all_finite(values):
            raise ValueError(f"the rows for {self.name!r} have NaN or infinity")

        def staging(region: Region) -> list[Ask]:
            merge = self._merge(flat, keep=False)
            distinct, merged = self._lay_out(merge, region)
            moves.scatter(values, dim, merge.inverse, merged.array, dim)
            action = queries.Assign(self.name)
            return [Ask(shard, action, part) for shard, part in enumerate(self._split(merge, distinct, merged))]

        self._session.perform(staging)

    def __len__(self) -> int:
        """The number of stored rows."""
        asks = [Ask(shard, queries.CountRows(self.name)) for shard in range(self._session.shards)]
        return sum(reply.numbers[0] for reply, _ in self._session.read(self._session.ask, asks))

    def __bool__(self) -> bool:
        return True

    def chunks(self) -> Iterator[tuple[Ids, Floats]]:
        """All stored rows, as `(ids, rows)` in chunks of a few megabytes, in any order."""
        for shard in range(self._session.shards):
            start = 0
            while True:
                ((_, (ids, rows)),) = self._session.read(
                    self._session.ask, [Ask(shard, queries.ReadChunk(self.name, start))]
                )
                if not ids.size:
                    break
                start += ids.nbytes // 8
                yield ids.view(INT64), rows.view(FLOAT32).reshape(-1, self.dim)

    def _merge(self, ids: Ids, keep: bool = True) -> Merge:
        """A push mostly names the ids of the pull before it."""
        merge = self._last_merge
        if not (merge and merge.describes(ids)):
            merge = Merge(ids, self._session.shards, self._spec.placement == "modulo")
        self._last_merge = merge if keep else None
        return merge

    def _lay_out(self, merge: Merge, region: Region) -> tuple[Buffer, Buffer]:
        count = len(merge.distinct)
        ids = region.take(count, INT64)
        ids.array[:] = merge.distinct
        return ids, region.take(count * self._spec.dim, FLOAT32)

    def _split(self, merge: Merge, ids: Buffer, rows: Buffer) -> list[tuple[Buffer, Buffer]]:
        if len(merge.edges) == 2:
            return [(ids, rows)]
        dim, ranges = self._spec.dim, zip(merge.edges, merge.edges[1:], strict=False)
        return [(ids.part(start, stop), rows.part(start * dim, stop * dim)) for start, stop in ranges]

    def _pull(self, query: queries.PullRows, ids: Ids, out: Floats) -> int:
        if len(out) <= _FEW_VALUES and self._session.shards == 1:
            self._session.ask([Ask(0, query, (Buffer(ids),), (Buffer(out),))])
            return out.nbytes
        merge = self._last_merge = Merge(ids, self._session.shards, self._spec.placement == "modulo")
        distinct, rows = self._lay_out(merge, self._session.scratch)
        if direct := merge.unchanged and rows.address == queries.INLINE:
            rows = Buffer(out)
        parts = enumerate(self._split(merge, distinct, rows))
        self._session.ask(
            [Ask(shard, query, (wanted,), (into,)) for shard, (wanted, into) in parts if len(wanted.array)]
        )
        if not direct:
            merge.expand(rows.array, out, self._spec.dim)
        return rows.array.nbytes
