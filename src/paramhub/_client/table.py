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
    """An embedding table with no vocabulary: any int64 id has a row of `dim` float32 values.

    Get one from `worker.table`, `cluster[name]` or `ph.load`. Ids may be unsorted, repeated, empty or of any shape, and
    uint64 ids keep their bits. You may overwrite an argument as soon as its call returns.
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
        """Reads rows. It stores nothing, so evaluation does not grow the table.

        Args:
            ids: Integers in any shape.
            missing: What an id that is not stored gives: "init" for its initial row, or "zeros".

        Returns:
            The rows, in the shape `ids.shape + (dim,)`.
        """
        zeros = missing != "init" and limits.one_of("missing", missing, "init", "zeros")
        flat, shape = inputs.ids(ids, self._spec.dim)
        out = np.empty((*shape, self._spec.dim), FLOAT32)
        plan = ReadPlan(self._with_zeros if zeros else self._alone, flat, np.array([len(flat)]), out.ravel())
        self._session.pull((plan,), ())
        self._last_merge = plan.merge
        return out

    def push(self, ids: ArrayLike, grads: ArrayLike) -> None:
        """Adds gradients to this worker's current step. Those of one id are summed before the rule runs.

        Args:
            ids: Integers in any shape.
            grads: A gradient for each id, in the shape `ids.shape + (dim,)`.
        """
        flat, shape = inputs.ids(ids, self._spec.dim)
        values = inputs.floats(grads, (*shape, self._spec.dim), "the gradients for", self._spec.name)
        self._session.stepper.push(self._push, flat, values)

    def assign(self, ids: ArrayLike, rows: ArrayLike) -> None:
        """Sets and stores rows between two rounds. The optimiser's state stays as it is.

        Args:
            ids: Integers in any shape. If an id is repeated, its last row wins.
            rows: The values, in the shape `ids.shape + (dim,)`.
        """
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
        """Removes rows between two rounds, with their optimiser state and their counts for `min_count`.

        Args:
            ids: Integers in any shape. Those that are not stored are ignored.
        """
        flat, action = inputs.ids(ids, 1)[0], queries.Delete(self.name)

        def staging(_: Region, shards: int) -> list[ShardRequest]:
            return [
                ShardRequest(shard, action, (part,))
                for shard, part in enumerate(_ids_by_shard(self._merge(flat, shards)))
            ]

        self._session.editor.perform(staging, call=Call(self.name, "delete", (flat,)))

    def contains(self, ids: ArrayLike) -> Mask:
        """Tells which ids have a stored row.

        Args:
            ids: Integers in any shape.

        Returns:
            Booleans in the same shape.
        """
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
        """Finds the stored rows with the greatest dot product with each query.

        Args:
            queries: A matrix with one query of length `dim` in each row.
            k: The number of results for each query.
            exclude: One array of ids for each query, which that query leaves out.

        Returns:
            The ids and their scores, both in the shape `(len(queries), k)` and with the best first. Of equal scores,
            the lower id comes first. If there are too few rows, the rest has the id -1 and the score minus infinity.

        Examples:
            >>> films = worker.table("films", dim=2, rule=ph.rules.Add())
            >>> films.assign([10, 20, 30], [[1, 0], [0, 1], [2, 2]])
            >>> films.top_k([[1, 0]], k=2, exclude=[[30]])[0].tolist()
            [[10, 20]]
        """
        return retrieval.top_k(self._session.reader, self._spec, queries, k, exclude)

    def sample(self, n: int, seed: int | None = None) -> Ids:
        """Draws stored ids uniformly and with replacement, in a time that does not grow with the table.

        Args:
            n: The number of ids.
            seed: A seed gives the same result whenever the table stores the same ids, on any number of servers.

        Returns:
            The ids.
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
        """Changes the options that are given, between two rounds. None removes an option.

        Rows past the new limits are evicted at once. If the table had neither `max_rows` nor `expire_after`, all its
        rows count as written in this round.

        Args:
            min_count: As in `worker.table`.
            max_rows: As in `worker.table`.
            expire_after: As in `worker.table`.
            decay: As in `worker.table`. To change it, the servers copy the table.

        Raises:
            OutOfMemory: A server has no room for that copy. Nothing has changed.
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
        """Reads all stored rows, a few megabytes at a time and in any order.

        A row that is stored throughout comes exactly once, even if a resize or a rebuild moves it meanwhile.

        Yields:
            Pairs of ids and their rows.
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
