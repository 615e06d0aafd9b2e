"""Chooses ids of a table on its servers: the best for some queries, or some at random."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from paramhub._client import inputs
from paramhub._client.inputs import INT64
from paramhub._client.session import Reader
from paramhub._core import limits
from paramhub._core.spec import TableSpec
from paramhub._protocol import queries
from paramhub._store import moves
from paramhub._store.arrays import Floats, Ids
from paramhub._store.index import windows_of
from paramhub._store.search import NO_ID
from paramhub._transport.link import ShardRequest
from paramhub._transport.memory import Buffer

_PLACES = 12  # A window holds one id on average, and more than this many with a chance of 1 in 10**10.
_MOST_DRAWS = 1 << 20


def top_k(
    reader: Reader, spec: TableSpec, vectors: ArrayLike, k: int, exclude: Sequence[ArrayLike] | None
) -> tuple[Ids, Floats]:
    given = inputs.numbers(vectors, "the queries for", spec.name)
    if given.ndim != 2 or given.shape[1] != spec.dim:
        raise ValueError(f"queries must have the shape (n, {spec.dim}), not {given.shape}; for one, pass [query]")
    count, k = len(given), limits.whole("k", k, 1)
    if count * k > limits.IDS_PER_CALL:
        raise ValueError(
            f"{count:,} queries with k={k:,} are past the limit of {limits.IDS_PER_CALL:,} ids; split them"
        )
    if not moves.all_finite(flat := inputs.floats(given, given.shape, "the queries for", spec.name)):
        raise ValueError(f"the queries for {spec.name!r} have NaN or infinity")
    lists = [()] * count if exclude is None else list(exclude)
    if len(lists) != count or any(isinstance(each, int | np.integer) for each in lists):
        raise ValueError(f"exclude must have one array of ids for each of the {count:,} queries")
    excluded = [np.sort(inputs.ids(each, 1)[0]) for each in lists] if exclude is not None else []
    edges = np.append(0, np.cumsum([len(each) for each in excluded] or np.zeros(count, INT64), dtype=INT64))
    arrays = [Buffer(each) for each in (flat, np.concatenate([np.empty(0, INT64), *excluded]), edges)]
    query = queries.TopK(spec.name, k)
    responses = reader.query(lambda shards: [ShardRequest(shard, query, arrays) for shard in range(shards)])
    ids, scores = (
        np.concatenate([extras[at].view(kind).reshape(count, k) for _, extras in responses], 1)
        for at, kind in enumerate(("int64", "float32"))
    )
    order = np.lexsort((ids, -scores))[:, :k]
    ids, scores = np.take_along_axis(ids, order, 1), np.take_along_axis(scores, order, 1)
    return np.where((ids == NO_ID) & (scores == -np.inf), -1, ids), scores


def count_rows(reader: Reader, name: str) -> int:
    query = queries.CountRows(name)
    responses = reader.query(lambda shards: [ShardRequest(shard, query) for shard in range(shards)])
    return sum(reply.body_as(queries.RowCount).rows for reply, _ in responses)


def sample(reader: Reader, name: str, count: int, seed: int | None) -> Ids:
    """Cuts the range of the ids' hashes into as many windows as there are rows, and draws a window and a place in it.

    A draw counts if the window has an id at that place. So each id is as likely as any other, and the result does not
    depend on the servers or on the order of their rows.
    """
    generator, found = np.random.default_rng(seed), [np.empty(0, INT64)]
    while (missing := count - sum(map(len, found))) > 0:
        if not (windows := min(count_rows(reader, name), 2**32)):
            raise ValueError(f"{name!r} stores no id, so there is none to sample")
        places = min(windows, _PLACES)
        draws = min(int(places * (missing + 4 * missing**0.5 + 4)), _MOST_DRAWS)
        drawn, place = generator.integers(windows, size=draws), generator.integers(places, size=draws)
        query, arrays = queries.Windows(name, windows), [Buffer(np.unique(drawn))]
        responses = reader.query(lambda shards: [ShardRequest(at, query, arrays) for at in range(shards)])  # noqa: B023
        ids = np.sort(np.concatenate([extras[0].view(INT64) for _, extras in responses]))
        order = np.argsort(its := windows_of(ids, windows), kind="stable")
        at, its = np.searchsorted(its[order], drawn) + place, np.append(its[order], -1)
        found.append(ids[order[at[its[np.minimum(at, len(ids))] == drawn][:missing]]])
    return np.concatenate(found)
