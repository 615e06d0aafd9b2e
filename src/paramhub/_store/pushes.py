"""A staged step as kernels see it: one record for each table or tensor that the step pushes to."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from paramhub._core.jit import brief_kernel
from paramhub._store.arrays import Floats, Ids
from paramhub._store.descriptor import Records, record_type, table_at, tensor_at
from paramhub._store.intrinsics import empty, zeros

# `rows_at` has the row numbers that the step's pull found for the same ids. `table_at`, `end` and `moves` are the
# table's descriptor and two of its fields at the start of that pull. All four are 0 if there was no such pull.
LOCATION = record_type("rows_at", "table_at", "end", "moves")
# `handle` is the parameter's number on its server, and `step` is the step's place in its round. A tensor's push has
# only the first four fields.
PUSH = record_type("handle", "step", "count", "grads_at", "ids_at", "rows_at", "table_at", "end", "moves")
NOT_LOCATED, _NO_PUSHES = np.empty(0, LOCATION), np.empty(0, PUSH)


class Pushes(NamedTuple):
    """Whoever holds these must keep alive the arrays that they point into."""

    tables: Records = _NO_PUSHES
    tensors: Records = _NO_PUSHES


def joined(parts: Sequence[Records]) -> Records:
    """Concatenates records as plain bytes, which takes NumPy a fifth of the time."""
    if len(parts) < 2:
        return parts[0] if parts else _NO_PUSHES
    return np.frombuffer(bytearray().join([part.tobytes() for part in parts]), PUSH)


def of_round(steps: Sequence[Records]) -> Records:
    """Returns the pushes of a round's steps, each with the number of its step."""
    if len(steps) == 1:
        return steps[0]
    pushes = joined(steps)
    pushes["step"] = np.repeat(np.arange(len(steps)), list(map(len, steps)))
    return pushes


@brief_kernel
def table_pushes(handles: Ids, descriptors: Ids, counts: Ids, ids: Ids, grads: Floats, located: Records) -> Records:
    """Describes pushes of `counts[k]` rows to each table k, which lie one after another in `ids` and `grads`."""
    pushes, at_id, at_value = zeros(len(handles), PUSH), 0, 0
    if len(counts) != len(handles):
        raise ValueError("a push must have one count for each of its parameters")
    for k in range(len(handles)):
        if not 0 <= counts[k] <= len(ids):
            raise ValueError("a push's counts do not fit its ids")
        push = pushes[k]
        push.handle, push.count = handles[k], counts[k]
        push.ids_at, push.grads_at = ids.ctypes.data + 8 * at_id, grads.ctypes.data + 4 * at_value
        if len(located):
            found = located[k]
            push.rows_at, push.table_at, push.end, push.moves = found.rows_at, found.table_at, found.end, found.moves
        at_id, at_value = at_id + counts[k], at_value + counts[k] * table_at(descriptors[k]).width
    if at_id != len(ids) or at_value != len(grads):
        raise ValueError("a push's arrays do not fit its parameters")
    return pushes  # type: ignore[no-any-return]


@brief_kernel
def tensor_pushes(handles: Ids, descriptors: Ids, grads: Floats) -> Records:
    """Describes pushes to tensors, which lie one after another in `grads`."""
    pushes, at = zeros(len(handles), PUSH), 0
    for k in range(len(handles)):
        push = pushes[k]
        push.handle, push.count, push.grads_at = handles[k], tensor_at(descriptors[k]).size, grads.ctypes.data + 4 * at
        at += push.count
    if at != len(grads):
        raise ValueError("a push's arrays do not fit its parameters")
    return pushes  # type: ignore[no-any-return]


@brief_kernel
def by_handle(pushes: Records, handles: Ids) -> tuple[Ids, Ids]:
    """Sorts the pushes that are not empty by handle, and keeps the order of their steps.

    Returns `order` and `spans`, such that `order[spans[2 * k] : spans[2 * k + 1]]` are the pushes to `handles[k]`.
    """
    largest = 0
    for k in range(len(handles)):
        largest = max(largest, handles[k])
    places, order = zeros(largest + 1, np.int64), empty(len(pushes), np.int64)
    for i in range(len(pushes)):
        if pushes[i].handle <= largest and pushes[i].count:
            places[pushes[i].handle] += 1
    spans, used = empty(2 * len(handles), np.int64), 0
    for k in range(len(handles)):
        spans[2 * k], spans[2 * k + 1] = used, used + places[handles[k]]
        places[handles[k]], used = -1 - used, spans[2 * k + 1]  # A place below 0 marks a handle that is wanted.
    for i in range(len(pushes)):
        if pushes[i].handle <= largest and pushes[i].count and places[pushes[i].handle] < 0:
            order[-1 - places[pushes[i].handle]] = i
            places[pushes[i].handle] -= 1
    return order, spans
