"""`Table`: rows by id."""

from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from paramhub._client import inputs, retrieval, scan
from paramhub._client.inputs import FLOAT32
from paramhub._client.parameter import Parameter
from paramhub._client.plan import ReadPlan, TableList
from paramhub._client.session import Session
from paramhub._client.set_up import Call
from paramhub._client.step_buffer import StepBuffer
from paramhub._core import limits
from paramhub._core.spec import Decay, TableSpec
from paramhub._protocol import queries
from paramhub._store import moves
from paramhub._store.arrays import Floats, Ids, Mask
from paramhub._store.merge import Merge
from paramhub._transport.link import ShardRequest
from paramhub._transport.memory import Buffer, Region


class Table(Parameter[TableSpec]):
    """Maps any int64 id to a row of `dim` float32 values. Get one from `worker.table`, `cluster[name]` or `ph.load`.

    Ids may be unsorted, repeated, empty or of any shape; uint64 ids keep their bits. Arguments may be reused as soon
    as a call returns.
    """

    def __init__(self, session: Session, spec: TableSpec) -> None:
        super().__init__(session, spec)
        self._alone, self._with_zeros = TableList([spec]), TableList([spec], [True])
        self._last_merge: Merge | None = None  # A push mostly names the ids of the pull before it.

    @property
    def dim(self) -> int:
        """The length of a row."""
        return self._spec.dim

    def pull(self, ids: ArrayLike, missing: Literal["init", "zeros"] = "init") -> Floats:
        """The rows, in the shape `ids.shape + (dim,)`. It stores nothing.

        An id that is not stored gives its initial row, or zeros with `missing="zeros"`.
        """
        zeros = missing != "init" and limits.one_of("missing", missing, "init", "zeros")
        flat, shape = inputs.ids(ids, self._spec.dim)
        out = np.empty((*shape, self._spec.dim), FLOAT32)
        plan = ReadPlan(self._with_zeros if zeros else self._alone, flat, np.array([len(flat)]), out.ravel())
        self._session.pull((plan,), ())
        self._last_merge = plan.merge
        return out

    def push(self, ids: ArrayLike, grads: ArrayLike) -> None:
        """Adds a gradient for each id to this step. Repeats and several pushes are summed before the rule runs."""
        flat, shape = inputs.ids(ids, self._spec.dim)
        values = inputs.floats(grads, (*shape, self._spec.dim), "the gradients for", self._spec.name)
        self._session.stepper.push(self._push, flat, values)

    def assign(self, ids: ArrayLike, rows: ArrayLike) -> None:
        """Sets and stores rows, between two rounds, and keeps the optimiser's state. Of repeated ids the last wins."""
        flat, shape = inputs.ids(ids, self.dim)
        values = inputs.floats(rows, (*shape, self.dim), "the rows for", self.name)
        if not moves.all_finite(values):
            raise ValueError(f"the rows for {self.name!r} have NaN or infinity")

        def staging(region: Region, shards: int) -> list[ShardRequest]:
            merge = self._merge(flat, shards)
            routed = region.take(merge.value_edges[-1], FLOAT32)
            merge.keep_last(values, routed.array)
            parts = (routed.part(*merge.value_edges[shard : shard + 2]) for shard in range(shards))
            pairs = enumerate(zip(_ids_by_shard(merge), parts, strict=True))
            return [ShardRequest(shard, queries.Assign([self.name]), pair) for shard, pair in pairs]

        self._session.editor.perform(staging, call=Call(self.name, "assign", (flat, values)))

    def delete(self, ids: ArrayLike) -> None:
        """Removes rows, their optimiser state and their admission counts, between two rounds.

        Unknown ids are ignored.
        """
        flat, action = inputs.ids(ids, 1)[0], queries.Delete(self.name)

        def staging(_: Region, shards: int) -> list[ShardRequest]:
            return [
                ShardRequest(shard, action, (part,))
                for shard, part in enumerate(_ids_by_shard(self._merge(flat, shards)))
            ]

        self._session.editor.perform(staging, call=Call(self.name, "delete", (flat,)))

    def contains(self, ids: ArrayLike) -> Mask:
        """Whether each id has a stored row, in the shape of `ids`."""
        (flat, shape), merges = inputs.ids(ids, 1), []

        def build(shards: int) -> list[ShardRequest]:
            merges.append(merge := self._merge(flat, shards))
            return [
                ShardRequest(shard, queries.Contains(self.name), (part,))
                for shard, part in enumerate(_ids_by_shard(merge))
            ]

        routed = np.concatenate([extras[0].view(np.bool) for _, extras in self._session.reader.query(build)])
        return routed[merges[-1].routed_positions()].reshape(shape)

    def top_k(self, queries: ArrayLike, k: int, *, exclude: Sequence[ArrayLike] | None = None) -> tuple[Ids, Floats]:
        """The `k` stored rows with the greatest dot product with each query, as `(ids, scores)`, best first.

        Both have the shape `(len(queries), k)`. `exclude` has one array of ids for each query. Of equal scores the
        lower id comes first. If there are too few rows, the rest has the id -1 and the score minus infinity.
        The search runs on a snapshot, and holds up no round.
        """
        return retrieval.top_k(self._session.reader, self._spec, queries, k, exclude)

    def sample(self, n: int, seed: int | None = None) -> Ids:
        """`n` stored ids, drawn uniformly and with replacement, in a time that does not grow with the table.

        A `seed` gives the same ids whenever the table stores the same ones, on any number of servers.
        """
        n, seed = limits.whole("n", n, 0, limits.IDS_PER_CALL), None if seed is None else limits.whole("seed", seed)
        return retrieval.sample(self._session.reader, self.name, n, seed)

    def set_limits(
        self,
        *,
        min_count: int | EllipsisType | None = ...,
        max_rows: int | EllipsisType | None = ...,
        expire_after: int | EllipsisType | None = ...,
        decay: Decay | EllipsisType | None = ...,
    ) -> None:
        """Changes the limits that are given, between two rounds; `None` removes one.

        Rows past the new limits leave at once. If the table had neither `max_rows` nor `expire_after`, its rows count
        as written in this round. Another `decay` has the servers copy the table, and needs the memory for that.
        """
        given = {"min_count": 1 if min_count is None else min_count, "max_rows": max_rows, "expire_after": expire_after}
        checked = {name: inputs.limit(name, value) for name, value in given.items() if value is not ...}
        self._session.editor.set_options(self.name, checked | ({} if decay is ... else {"decay": inputs.decay(decay)}))

    def __len__(self) -> int:
        """The number of stored rows."""
        return retrieval.count_rows(self._session.reader, self.name)

    def __bool__(self) -> bool:
        return True

    def chunks(self) -> Iterator[tuple[Ids, Floats]]:
        """All stored rows, as `(ids, rows)` in chunks of a few megabytes, in any order.

        A row that is stored throughout comes exactly once, even if a resize or a rebuild moves it meanwhile.
        """
        return scan.chunks(self._session.reader, self._spec)

    def _merge(self, ids: Ids, shards: int) -> Merge:
        return self._alone.merge(ids, np.array([len(ids)]), shards)

    def _push(self, buffer: StepBuffer, ids: Ids, grads: Floats) -> None:
        merge = self._last_merge
        if not (merge and len(ids) == len(merge.inverse) and merge.describes(ids, merge.sizes)):
            merge = self._last_merge = self._merge(ids, self._session.reader.shards)
        buffer.add_rows(self._alone, merge, grads)


def _ids_by_shard(merge: Merge) -> list[Buffer]:
    return [Buffer(merge.routed[slice(*merge.id_edges[shard : shard + 2])]) for shard in range(merge.shards)]
