"""The queries that only read parameters. A model that is loaded into a process answers them too."""

import numpy as np

from paramhub._messages import queries
from paramhub._messages.queries import CHANGE, FULL, ROUNDED, UNCHANGED, Reply
from paramhub._server.compute import compute
from paramhub._server.parameters import Parameters
from paramhub._store import codec, moves
from paramhub._store.arrays import Bytes
from paramhub._store.table import TableShard
from paramhub._store.tensor import TensorShard

Arrays = list[np.ndarray]


def answer(parameters: Parameters, query: object, inputs: list[Bytes]) -> tuple[Reply, Arrays]:
    """The reply to any query but a `Read`, with its extra arrays."""
    match query:
        case queries.CountRows():
            return Reply([len(parameters.find(query.name, TableShard))]), []
        case queries.Contains():
            (ids,) = inputs
            return Reply(), [parameters.find(query.name, TableShard).contains(ids.view(np.int64))]
        case queries.ReadChunk():
            chunk_ids, rows, following = parameters.find(query.name, TableShard).chunk(query.start)
            return Reply([following]), [chunk_ids, rows.reshape(-1)]
        case queries.Compute():
            (arguments,) = inputs
            return Reply(), [compute(parameters.get(query.name), query, arguments)]
        case queries.Prepare():
            parameters.get(query.name).try_change(query.change)
            return Reply(), []
    raise ValueError(f"{type(query).__name__} is out of place")


def read(
    parameters: Parameters, query: queries.Read, inputs: list[Bytes], outputs: list[Bytes], position: int
) -> tuple[Reply, Arrays]:
    """Fills the outputs."""
    reply, extras, number = Reply([position]), [], 0
    if len(inputs) != len(query.sections) or len(outputs) != len(inputs) + len(query.tensors):
        raise ValueError("a read must have ids for each section, and an output for each section and tensor")
    for section in query.sections:
        reader = parameters.reader(section.names, section.zeros)
        counts, ids = np.frombuffer(section.counts, np.int64), inputs[number].view(np.int64)
        rows = outputs[number].view(np.float32)
        if reader.values_for(counts, ids) != len(rows):
            raise ValueError(f"the rows of {', '.join(map(repr, section.names[:5]))} have another dim than this handle")
        reader.read(counts, ids, rows)
        if section.bits:
            extras.append(codec.encode_rows(rows, counts, reader.dims, row_bits(section), ids, 0))
            reply.skipped.append(number)
        number += 1
    for name, known, bits in query.tensors:
        tensor = parameters.find(name, TensorShard)
        form, code = _read_tensor(tensor, known, bits, outputs[number])
        reply.numbers += tensor.version, form
        if form != FULL:
            reply.skipped.append(number)
        if code is not None:
            extras.append(code)
        number += 1
    return reply, extras


def row_bits(section: queries.Section) -> np.ndarray:
    if len(section.bits) != len(section.names) or min(section.bits) < 8:
        raise ValueError("a section must have 8, 16 or 32 bits for each of its tables")
    return np.array(section.bits)


def _read_tensor(tensor: TensorShard, known: int, bits: int, out: Bytes) -> tuple[int, Bytes | None]:
    if len(out) != tensor.values.nbytes:
        raise ValueError(f"{tensor.spec.name!r} is {tensor.spec}, and so no longer the tensor of this handle")
    if known == tensor.version:
        return UNCHANGED, None
    if 8 <= bits < 32:
        return ROUNDED, codec.encode_blocks(tensor.values, bits)
    published = tensor.published if bits == tensor.spec.bits else None
    if published is not None and tensor.change and tensor.change[0] == known:
        return CHANGE, tensor.change[1]
    moves.copy(tensor.values if published is None else published, out.view(np.float32))
    return FULL, None
