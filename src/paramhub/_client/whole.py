"""Reading and replacing a parameter as a whole: all its values, or all the state of its rule."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from paramhub._client import inputs
from paramhub._client.editor import Staging
from paramhub._client.inputs import FLOAT32, INT64
from paramhub._client.plan import TableList
from paramhub._client.session import Reader
from paramhub._core.errors import Error
from paramhub._core.spec import Spec, TableSpec, TensorSpec
from paramhub._protocol import queries
from paramhub._store import moves
from paramhub._store.arrays import Floats, Ids
from paramhub._store.placement import tensor_range
from paramhub._transport.link import ShardRequest
from paramhub._transport.memory import Buffer, Region

NO_IDS = np.empty(0, np.int64)


class Arrays(NamedTuple):
    """One part of a parameter. A tensor's `values` are flat, and a table's have a row for each of its distinct `ids`.

    `ages` is empty, or says how long ago each row was written, in the units of the table's stamps.
    """

    values: Floats
    ids: Ids = NO_IDS
    ages: Ids = NO_IDS


class Replacement(NamedTuple):
    """New contents for one part of a parameter. With the state comes the number of `rounds` that the rule has run."""

    spec: Spec
    part: queries.Part
    arrays: Arrays
    rounds: int = 0


def read(reader: Reader, spec: Spec, part: queries.Part) -> tuple[Arrays, int]:
    """A copy of one part, with a table's rows in order of their ids, and the number of the parameter's rounds."""
    while not (found := _read_pieces(reader, spec, part)):
        pass  # The shards moved meanwhile.
    pieces, rounds = found
    values, ids, ages = (np.concatenate(each) for each in zip(*pieces, strict=True))
    if isinstance(spec, TensorSpec):
        return Arrays(values), rounds
    width = {"values": spec.dim, "state": spec.rule.state_width(spec.dim), "waiting": 1}[part]
    if len(values) != len(ids) * width:
        raise Error(f"{spec.name!r} was replaced while it was read")
    distinct, first = np.unique(ids, return_index=True)  # Outside BSP, an evicted id may come back during the read.
    return Arrays(values.reshape(len(ids), width)[first], distinct, ages[first] if len(ages) else ages), rounds


def count_rounds(reader: Reader, spec: Spec) -> int:
    """The number of rounds that have pushed to a parameter."""
    query = queries.ReadPart(spec.name, "state", queries.PAST_THE_END)
    return reader.query(lambda _: [ShardRequest(0, query)], state=True)[0][0].body_as(queries.Page).rounds


def replacing(replacements: Sequence[Replacement]) -> Staging:
    """Stages one action that makes all these replacements."""
    for spec, part, arrays, _ in replacements:
        if part == "values" and not moves.all_finite(np.ascontiguousarray(arrays.values).reshape(-1)):
            raise ValueError(f"the values of {spec.name!r} have NaN or infinity")
    action = queries.Restore([(spec.name, part, rounds) for spec, part, _, rounds in replacements])

    def staging(region: Region, shards: int) -> list[ShardRequest]:
        routed = [_by_shard(spec, part, arrays, region, shards) for spec, part, arrays, _ in replacements]
        return [
            ShardRequest(shard, action, [buffer for each in routed for buffer in each[shard]])
            for shard in range(shards)
        ]

    return staging


def creating(spec: Spec, values: Arrays | None) -> Staging:
    """Stages the creation of a parameter. With no `values`, it keeps those of the parameter that it replaces."""
    if values and not moves.all_finite(np.ascontiguousarray(values.values).reshape(-1)):
        raise ValueError(f"the values of {spec.name!r} have NaN or infinity")
    action, given = queries.Create(spec, keep=values is None), values or Arrays(np.empty(0, FLOAT32))

    def staging(region: Region, shards: int) -> list[ShardRequest]:
        return [
            ShardRequest(at, action, each[:2])
            for at, each in enumerate(_by_shard(spec, "values", given, region, shards))
        ]

    return staging


def _read_pieces(reader: Reader, spec: Spec, part: queries.Part) -> tuple[list[Arrays], int] | None:
    """The pieces of all shards, or None if a resize or a rebuild moved the rows between two of them."""
    by_shard: dict[int, list[Arrays]] = {}
    shard, start, shards, order, rounds = 0, 0, 0, None, 0
    while shard < max(shards, 1):
        request = ShardRequest(shard, queries.ReadPart(spec.name, part, start))
        responses = reader.query(lambda now: [request] if request.shard < now else [], state=part != "values")  # noqa: B023
        if (shards and shards != reader.shards) or (start and order != reader.row_order(shard)):
            return None
        ((reply, (values, ids, ages)),), order, shards = responses, reader.row_order(shard), reader.shards
        by_shard.setdefault(shard, []).append(Arrays(values.view(FLOAT32), ids.view(INT64), ages.view(INT64)))
        page = reply.body_as(queries.Page)
        start, rounds = page.following, page.rounds
        shard += not start
    in_turn = sorted(by_shard, key=lambda at: tensor_range(spec, at, shards) if isinstance(spec, TensorSpec) else at)
    return [piece for at in in_turn for piece in by_shard[at]], rounds


def _by_shard(spec: Spec, part: queries.Part, arrays: Arrays, region: Region, shards: int) -> list[list[Buffer]]:
    """Each shard's ids, values and ages, copied to where the servers read them."""
    values, ids, ages = arrays
    if isinstance(spec, TableSpec) and not len(ids):  # In a first run, the server need not wait while a merge compiles.
        return [[_staged(each, region) for each in (ids, values, ages)]] * shards
    if isinstance(spec, TableSpec):
        inputs.check_total(len(ids), values.size)
        merge = TableList([spec]).merge(ids, np.array([len(ids)]), shards)
        if len(merge.routed) < len(ids):
            raise ValueError(f"the rows for {spec.name!r} have an id more than once")
        order = np.argsort(merge.routed_positions())
        spans = [order[slice(*merge.id_edges[shard : shard + 2])] for shard in range(shards)]
        pieces = ((ids[span], values[span], ages[span] if len(ages) else ages) for span in spans)
    else:
        ranges = (tensor_range(spec, shard, shards) for shard in range(shards))
        edges = (map(spec.state_before, each) if part == "state" else each for each in ranges)
        pieces = ((ids, values.reshape(-1)[slice(*each)], ages) for each in edges)
    return [[_staged(array, region) for array in piece] for piece in pieces]


def _staged(array: np.ndarray, region: Region) -> Buffer:
    staged = region.take(array.size, array.dtype)
    staged.array[:] = array.reshape(-1)
    return staged
