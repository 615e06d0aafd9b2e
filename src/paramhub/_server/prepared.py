"""Reads and steps whose names have been looked up once, so that one kernel serves each further one of the same form.

It takes a scan's numbers in the order of their fields in `queries.py`. It refuses nothing: whatever does not fit is
declined, and left to `ServerState.answer`, which gives the same answers and all errors.
"""

import numpy as np

from paramhub._core.jit import brief_kernel, inline_with_arrays
from paramhub._protocol import queries
from paramhub._protocol.queries import FULL, INLINE, UNCHANGED
from paramhub._server.parameters import ParameterStore
from paramhub._server.reads import WORTH_KEEPING
from paramhub._server.scanning import BLOB, MOST_BYTES, MOST_SHARED, SCAN_FIELDS, scan_request, write_values
from paramhub._store.arrays import Bytes, Ids
from paramhub._store.descriptor import Record, Records, floats_at, ids_at, record_type, table_at, tensor_at
from paramhub._store.intrinsics import array_at, copy_row, empty, zeros
from paramhub._store.pushes import PUSH, Pushes
from paramhub._store.reading import count_values, read_rows
from paramhub._store.table import TableShard
from paramhub._store.tensor import TensorShard

# All that the kernel knows of a connection, and all that it says of the latest request.
CONTEXT = record_type(
    *SCAN_FIELDS,
    *("forms_at", "forms", "generation"),  # the prepared forms, and the generation in which they are valid
    *("gate_at", "writing_at"),  # `ServerState.gate`, and `ReadWriteLock.writing`
    "outcome",
    *("after", "number"),  # of a read, and of a stage
    "bytes",  # that the request has read or pushed
    *("values_at", "reply_start", "reply_stop"),  # The reply's frame ends where its values begin.
)
# The outcomes. A request may lack bytes, have a form that is not prepared, or have to wait for the log or the lock.
DECLINED, INCOMPLETE, UNKNOWN, EARLY, READ, STAGED = range(6)
FORM = record_type(
    *("hash", "size", "is_step"),
    "is_unusual",  # It has other numbers, or its values travel rounded or masked. So it is always declined.
    *("sections", "tables", "parameters"),  # how many it has
    "bytes_at",
    "edges_at",  # Section k has the parameters from `edges[k]` to `edges[k + 1]`.
    *("descriptors_at", "dims_at"),  # of each parameter; a tensor has dim 0, and in a read it is in no section
    "others_at",  # for a step each parameter's handle, and for a read each table's `zeros`
)
_MOST_IDS = WORTH_KEEPING.start
_STEP_HEAD, _PUSH_WORDS = 3, PUSH.itemsize // 8


def prepare(
    parameters: ParameterStore, query: queries.Read | queries.Step, form: Bytes, hash: int
) -> tuple[Records, list[np.ndarray]]:
    """Returns the `FORM` of a request that the general path has accepted, and the arrays that it points into."""
    sections, is_step = query.sections, isinstance(query, queries.Step)
    shards = [parameters.get(name) for section in sections for name in section.names]
    is_unusual = any(each.bits or each.masked or len(each.counts) != 8 * len(each.names) for each in sections)
    if isinstance(query, queries.Read):
        shards += (tensors := [parameters.find(name, TensorShard) for name, _, _ in query.tensors])
        is_unusual |= any(tensor.published is not None for tensor in tensors)
        others: np.ndarray = np.array([each for section in sections for each in section.zeros], np.bool)
    else:
        others = parameters.handles(shard.spec.name for shard in shards)
    dims = np.array([shard.spec.dim if isinstance(shard, TableShard) else 0 for shard in shards], np.int64)
    edges = np.cumsum([0, *(len(section.names) for section in sections)])
    arrays = [form, edges, np.array([shard.address for shard in shards], np.int64), dims, others]
    numbers = hash, len(form), is_step, is_unusual, len(sections), np.count_nonzero(dims), len(shards)
    return np.array([(*numbers, *(array.ctypes.data for array in arrays))], FORM), arrays


def is_small(request: queries.Request, query: queries.Read | queries.Step) -> bool:
    """Whether no array is uploaded, or too large for the kernel. A step's inputs are ids and gradients by turns."""
    ids = request.inputs[:: 2 if isinstance(query, queries.Step) else 1]
    if request.key or any(size >= 8 * _MOST_IDS for _, size in ids):
        return False
    shared = sum(size for address, size in request.inputs if address != INLINE)
    return sum(size for _, size in request.inputs + request.outputs) - shared <= MOST_BYTES and shared <= MOST_SHARED


def rehearse() -> None:
    context = np.zeros(1, CONTEXT)
    context["gate_at"] = context.ctypes.data
    serve(context.ctypes.data, 0, False)


def unpack_step(step: Ids) -> tuple[int, Pushes]:
    """Returns the number of the stage and its pushes, which point into `step` for what came by the socket."""
    number, tables, count = step[:_STEP_HEAD].tolist()
    pushes = np.frombuffer(step, PUSH, count, 8 * _STEP_HEAD)
    return number, Pushes(pushes[:tables], pushes[tables:])


@brief_kernel
def serve(address: int, have: int, is_let_in: bool) -> Ids | None:
    """Sets the `outcome` of the `CONTEXT` at this address, whose request has come as far as `have` bytes.

    For a step, it returns the array that `unpack_step` takes. Unless the caller `is_let_in` by the lock, this kernel's
    hold on the GIL keeps a writer from beginning.
    """
    context = array_at(address, 1, CONTEXT)[0]
    context.size, gate = scan_request(context, have), ids_at(context.gate_at, 2)
    position, numbers = gate[0], ids_at(context.numbers_at, 0)
    context.outcome = INCOMPLETE if have < context.size else UNKNOWN if have == context.size else DECLINED
    number = _find_form(context) if context.outcome == UNKNOWN and context.generation == gate[1] else -1
    if number < 0:
        return None
    form = array_at(context.forms_at, 0, FORM)[number]
    if form.is_unusual:
        context.outcome = DECLINED
        return None
    context.after = 0 if form.is_step else numbers[2 * form.parameters - form.tables]
    is_closed = ids_at(context.writing_at, 1)[0] or context.after
    if position < max(context.need, 0) or (is_closed and not is_let_in):
        context.outcome = EARLY
    elif not _fits(context, form):
        context.outcome = DECLINED
    elif form.is_step:
        context.outcome = STAGED
        return _stage(context, form)
    else:
        context.outcome = READ
        _read(context, form, position)
    return None


@inline_with_arrays
def _find_form(context: Record) -> int:
    forms, given = array_at(context.forms_at, 0, FORM), array_at(context.form_at, 0, np.uint8)
    for number in range(context.forms):
        form = forms[number]
        differences, known = (
            (form.hash ^ context.hash) | (form.size ^ context.form),
            array_at(form.bytes_at, 0, np.uint8),
        )
        for i in range(0 if differences else form.size):
            differences |= known[i] ^ given[i]
        if not differences:
            return number
    return -1


@inline_with_arrays
def _fits(context: Record, form: Record) -> bool:
    """Whether the arrays have the sizes that the numbers ask for, and nothing needs Python."""
    blobs, numbers = array_at(context.blobs_at, 0, BLOB), ids_at(context.numbers_at, 0)
    edges, descriptors, dims = ids_at(form.edges_at, 0), ids_at(form.descriptors_at, 0), ids_at(form.dims_at, 0)
    sections, alone = form.sections, 0 if form.is_step else form.parameters - form.tables
    if context.inputs != sections * (1 + form.is_step) or context.blobs != 2 * sections + alone:
        return False
    fits = True
    for k in range(sections):
        first, count = edges[k], edges[k + 1] - edges[k]
        ids, values = blobs[k + k * form.is_step].size, blobs[2 * k + 1 if form.is_step else sections + k].size
        counts = ids_at(context.numbers_at + 8 * (form.is_step + first), count)
        wanted = count_values(ids_at(form.dims_at + 8 * first, count), counts, ids // 8)
        for at in range(first, first + count * form.is_step):
            wanted += 0 if dims[at] else tensor_at(descriptors[at]).size
            fits &= table_at(descriptors[at]).has_rule > 0 if dims[at] else tensor_at(descriptors[at]).has_rule > 0
            fits &= (dims[at] > 0) | ((ids == 0) & (counts[at - first] == 0))
        fits &= (values == 4 * wanted) & (ids % 8 == 0) & (ids < 8 * _MOST_IDS)
    for k in range(alone):
        size, bits = tensor_at(descriptors[form.tables + k]).size, numbers[form.tables + 2 * k + 1]
        fits &= (blobs[2 * sections + k].size == 4 * size) & (bits == 32)
    return fits


@inline_with_arrays
def _read(context: Record, form: Record, position: int) -> None:
    """Its numbers are each table's count, and each tensor's version and bits, which become its version and form."""
    blobs, edges, sections = array_at(context.blobs_at, 0, BLOB), ids_at(form.edges_at, 0), form.sections
    found_at, used, context.bytes = context.numbers_at + 8 * form.tables, 0, 0
    for k in range(context.blobs - sections):
        output = blobs[sections + k]
        size, out = output.size, floats_at(context.values_at + used if output.inline else output.at, 0)
        if k < sections:
            first, count, ids = edges[k], edges[k + 1] - edges[k], empty(blobs[k].size // 8, np.int64)
            _copy(blobs[k], ids.ctypes.data)
            descriptors = ids_at(form.descriptors_at + 8 * first, count)
            gives_zeros = array_at(form.others_at + first, 0, np.bool)
            counts, cold = ids_at(context.numbers_at + 8 * first, count), empty(count, np.bool)
            read_rows(descriptors, gives_zeros, counts, ids, ids_at(0, 0), cold, out, 0, 0, len(ids))
        else:
            found = ids_at(found_at + 16 * (k - sections), 2)
            tensor = tensor_at(ids_at(form.descriptors_at, 0)[form.tables + k - sections])
            size *= found[0] != tensor.version
            found[0], found[1] = tensor.version, UNCHANGED if found[0] == tensor.version else FULL
            copy_row(out, 0, floats_at(tensor.values_at, 0), 0, size // 4)
        used, context.bytes = used + size * output.inline, context.bytes + size
    start = write_values(context.values_at, position, found_at, form.parameters - form.tables, sections)
    context.reply_start = start - context.request_at
    context.reply_stop = context.values_at + used - context.request_at


@inline_with_arrays
def _stage(context: Record, form: Record) -> Ids:
    """Its numbers are that of the stage, and each parameter's count."""
    blobs, edges, dims = array_at(context.blobs_at, 0, BLOB), ids_at(form.edges_at, 0), ids_at(form.dims_at, 0)
    numbers, words = ids_at(context.numbers_at, 0), _STEP_HEAD + _PUSH_WORDS * form.parameters
    step, context.bytes = zeros(words + context.size // 8 + context.blobs, np.int64), 0
    step[0], step[1], step[2] = numbers[0], form.tables, form.parameters
    start = np.int64(step.ctypes.data)
    pushes, free, tables, tensors = array_at(start + 8 * _STEP_HEAD, 0, PUSH), start + 8 * words, 0, form.tables
    for k in range(context.blobs):
        blob = blobs[k]
        if blob.inline:
            _copy(blob, free)
            blob.at = free
            free += blob.size + blob.size % 8
        context.bytes += blob.size
    for k in range(form.sections):
        ids, grads = blobs[2 * k].at, blobs[2 * k + 1].at
        for at in range(edges[k], edges[k + 1]):
            push, is_table = pushes[tables if dims[at] else tensors], dims[at] > 0
            push.count = numbers[1 + at] if is_table else tensor_at(ids_at(form.descriptors_at, 0)[at]).size
            push.handle, push.ids_at, push.grads_at = ids_at(form.others_at, 0)[at], ids * is_table, grads
            ids, grads = ids + 8 * push.count, grads + 4 * push.count * max(dims[at], 1)
            tables, tensors = tables + is_table, tensors + 1 - is_table
    context.number = numbers[0]
    return step  # type: ignore[no-any-return]


@inline_with_arrays
def _copy(blob: Record, address: int) -> None:
    """An array that came by the socket may start at any byte."""
    copy_row(floats_at(address, 0), 0, floats_at(blob.at, 0), 0, blob.size // 4)
