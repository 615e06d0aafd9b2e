"""Checking what a client stages. Whatever could go wrong later is raised now, while refusing still changes nothing."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from paramhub._core.spec import TableSpec
from paramhub._protocol import queries
from paramhub._server.compute import compute
from paramhub._server.parameters import ParameterStore, Targets
from paramhub._server.reads import row_bits
from paramhub._store import codec
from paramhub._store.arrays import Bytes, Floats, Ids
from paramhub._store.pager import Hold
from paramhub._store.pushes import NOT_LOCATED, Pushes, joined, table_pushes, tensor_pushes
from paramhub._store.reading import count_values
from paramhub._store.shards import AnyShard, new_shard
from paramhub._store.table import TableShard
from paramhub._store.tensor import TensorShard


class StagedStep(NamedTuple):
    pushes: Pushes
    owners: list[object]  # of the memory that the pushes point into
    masked: dict[str, tuple[Ids, np.ndarray]]  # by name: the tensor's handle, and its masked integers
    has_sums: bool = False  # The sums of its round's masked pushes have been added to its own.


class _Part(NamedTuple):
    name: str
    part: queries.Part
    rounds: int
    ids: Ids
    values: Floats
    ages: Ids


Performance = Callable[[int], Bytes | None]  # takes the log's position, and gives a writing function's results
Staged = StagedStep | Performance


def typed(arrays: list[Bytes]) -> list[tuple[Ids, Floats]]:
    """Pairs of ids and values, from their bytes."""
    pairs = zip(arrays[::2], arrays[1::2], strict=True)
    return [(ids.view(np.int64), values.view(np.float32)) for ids, values in pairs]


def stage(parameters: ParameterStore, action: queries.Action, inputs: list[Bytes], member: int) -> Staged:
    match action:
        case queries.Step():
            return _stage_step(parameters, action, inputs, member)
        case queries.Assign():
            assignments = dict(zip(action.names, typed(inputs), strict=True))
            _check(parameters, assignments)
            holds = [Hold([parameters.get(name)], np.array([len(ids)]), ids) for name, (ids, _) in assignments.items()]
            return functools.partial(_assign, parameters, assignments, list(map(parameters.pager.hold, holds)))
        case queries.Restore():
            arrays = zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True)
            parts = [
                _Part(name, part, rounds, ids.view(np.int64), values.view(np.float32), ages.view(np.int64))
                for (name, part, rounds), (ids, values, ages) in zip(action.parts, arrays, strict=True)
            ]
            _check_parts(parameters, parts)
            return functools.partial(_restore, parameters, parts)
        case queries.Delete():
            (ids,) = inputs
            parameters.find(action.name, TableShard)
            return functools.partial(_delete, parameters, action.name, ids.view(np.int64))
        case queries.Compute():
            (arguments,) = inputs
            compute(parameters, action, arguments)
            return lambda now: compute(parameters, action, arguments, now)
        case queries.Create():
            ((first_ids, values),) = typed(inputs)
            created = new_shard(action.spec, parameters.shard, parameters.shards)
            created.prepare()
            earlier = _predecessor(parameters, created) if action.keep else parameters.by_name.get(action.spec.name)
            if isinstance(created, TableShard) and isinstance(earlier, TableShard):
                _require_convertible(earlier, created, action.keep)
            if not action.keep:
                created.check(first_ids, values)
                if len(values):
                    created.assign(first_ids, values, 0)
            return functools.partial(_create, parameters, created, action.keep)


def _stage_step(parameters: ParameterStore, step: queries.Step, inputs: list[Bytes], member: int) -> StagedStep:
    if len(inputs) != 2 * len(step.sections):
        raise ValueError("a step must have ids and gradients for each section")
    tables, tensors, owners, reads = [], [], list[object](), parameters.reads.get(member, {})
    parameters.reads[member], masked = {}, {}
    for number, section in enumerate(step.sections):
        targets, counts = parameters.targets(section.names), section.count_array()
        ids, sent = inputs[2 * number].view(np.int64), inputs[2 * number + 1]
        if section.masked:
            if len(sent) != parameters.find(section.names[0], TensorShard).values.nbytes:
                raise ValueError("a push's arrays do not fit its parameters")
            masked[section.names[0]] = targets.handles, sent.view(np.uint32)
            continue
        if targets.has_secure:
            raise ValueError("a secure tensor takes only masked pushes; open it again, with secure=True")
        grads = _decoded(targets, section, counts, ids, sent) if section.bits else sent.view(np.float32)
        owners += ids, grads
        if isinstance(targets.shards[0], TensorShard):
            if len(ids) or counts.any():
                raise ValueError("a push's counts do not fit its ids")
            tensors.append(tensor_pushes(targets.handles, targets.descriptors, grads))
            continue
        locations, in_memory = NOT_LOCATED, False
        if (located := reads.get(section.names)) and located.describes(counts, ids):
            locations, in_memory = located.locations, located.departures == parameters.pager.departures
            owners.append(located)
        tables.append(table_pushes(targets.handles, targets.descriptors, counts, ids, grads, locations))
        if parameters.pager.folder:
            owners.append(parameters.pager.hold(Hold(targets.shards, counts, ids), in_memory))
    return StagedStep(Pushes(joined(tables), joined(tensors)), owners, masked)


def _decoded(targets: Targets, section: queries.Section, counts: Ids, ids: Ids, code: Bytes) -> Floats:
    if isinstance(tensor := targets.shards[0], TensorShard):
        grads = np.zeros(len(tensor.values), np.float32)
        codec.add_blocks(code, section.bits[0], grads)
        return grads
    dims = np.array([shard.spec.dim if isinstance(shard.spec, TableSpec) else 0 for shard in targets.shards])
    if not 0 <= (values := count_values(dims, counts, len(ids))) <= len(code):
        raise ValueError("a push's counts do not fit its arrays")
    codec.decode_rows(code, counts, dims, row_bits(section), grads := np.empty(values, np.float32))
    return grads


def _check(parameters: ParameterStore, assignments: dict[str, tuple[Ids, Floats]]) -> None:
    for name, (ids, values) in assignments.items():
        parameters.get(name).check(ids, values)


def _assign(parameters: ParameterStore, assignments: dict[str, tuple[Ids, Floats]], _: list[Hold], now: int) -> None:
    _check(parameters, assignments)  # A parameter may have been dropped since.
    for name, (ids, values) in assignments.items():
        parameters.get(name).assign(ids, values, now)


def _delete(parameters: ParameterStore, name: str, ids: Ids, now: int) -> None:
    parameters.find(name, TableShard).delete(ids)


def _check_parts(parameters: ParameterStore, parts: list[_Part]) -> None:
    for each in parts:
        parameters.get(each.name).check_part(each.part, each.ids, each.values, each.ages)


def _restore(parameters: ParameterStore, parts: list[_Part], now: int) -> None:
    _check_parts(parameters, parts)  # A parameter may have been replaced since.
    for each in parts:
        parameters.get(each.name).replace_part(each.part, each.ids, each.values, each.ages, each.rounds, now)


def _predecessor(parameters: ParameterStore, created: AnyShard) -> AnyShard:
    """The shard whose values a new one takes over."""
    earlier = parameters.get(created.spec.name)
    if earlier.spec.layout != created.spec.layout:
        raise ValueError(f"{created.spec.name!r} is {earlier.spec}, whose values do not fit {created.spec}")
    return earlier


def _require_convertible(earlier: TableShard, created: TableShard, keep: bool) -> None:
    if (keep or not earlier.spec.rule.code) and created.spec.dtype not in ("float32", earlier.spec.dtype):
        for _, rows in earlier.chunks(None):
            created.check_range(rows)


def _create(parameters: ParameterStore, created: AnyShard, keep: bool, now: int) -> None:
    parameters.pager.adopt(created)
    earlier = _predecessor(parameters, created) if keep else parameters.by_name.get(created.spec.name)
    if isinstance(created, TensorShard):
        if keep and isinstance(earlier, TensorShard):
            created.values[:] = earlier.values
        created.set_version(now)
    elif isinstance(earlier, TableShard) and earlier.spec.dim == created.spec.dim:
        if not earlier.spec.rule.code:  # It was loaded without its state, as a warm start.
            created.t = 0 if earlier.spec.decay else earlier.t  # Only the decay needed its count of rounds.
            created.take_values(earlier)
        elif keep and created.has_layout_of(earlier):  # The rows need no second copy.
            earlier.respecify(created.spec)
            earlier.clear_state(rounds=0)
            created = earlier
        elif keep:
            created.take_values(earlier)
    parameters.install(created)
