"""The queries that only read parameters. A model that is loaded into a process answers them too."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from paramhub._core import limits
from paramhub._core.errors import OutOfMemory
from paramhub._protocol import queries
from paramhub._protocol.queries import CHANGE, FULL, INLINE, PIECE, ROUNDED, UNCHANGED, WORTH_STREAMING, Reply, Request
from paramhub._server.compute import compute, operands_of
from paramhub._server.parameters import ParameterStore
from paramhub._store import codec, moves, search
from paramhub._store.arrays import Bytes, Floats
from paramhub._store.cores import Parts, threads
from paramhub._store.decay import STAMP_WORDS
from paramhub._store.pager import Hold
from paramhub._store.paging import ColdRows
from paramhub._store.reading import Located, Piece
from paramhub._store.scan import Chunk, Scan
from paramhub._store.table import TableShard
from paramhub._store.tensor import TensorShard

Arrays = list[np.ndarray]
Scanning = queries.Compute | queries.TopK

_FEW_VALUES = 1 << 14  # that are not worth a piece of their own
_ROW_PIECE = 1 << 20  # values; all cores gather a piece of rows, so it is larger than a tensor's
WORTH_KEEPING = range(2048, 1 << 20)  # ids of a read; with fewer, it is quicker for the round to find them again


def answer(parameters: ParameterStore, query: object, inputs: list[Bytes]) -> tuple[Reply, Arrays]:
    """The reply to any query but a `Read`, with its extra arrays."""
    match query:
        case queries.CountRows():
            return Reply(queries.RowCount(len(parameters.find(query.name, TableShard)))), []
        case queries.Contains():
            (ids,) = inputs
            return Reply(), [parameters.find(query.name, TableShard).contains(ids.view(np.int64))]
        case queries.ReadChunk():
            chunk_ids, rows, following = (table := parameters.find(query.name, TableShard)).chunk(query.start)
            return Reply(queries.Page(following, table.t)), [chunk_ids, rows.reshape(-1)]
        case queries.ReadPart():
            values, its_ids, ages, following = (shard := parameters.get(query.name)).read_part(query.part, query.start)
            return Reply(queries.Page(following, shard.t)), [values.reshape(-1), its_ids, ages]
        case queries.Compute():
            (arguments,) = inputs
            return Reply(), [compute(parameters, query, arguments)]
        case queries.TopK():
            table = parameters.find(query.name, TableShard)
            return Reply(), _top_k(table, table.chunks(None), query, inputs)
        case queries.Windows():
            (windows,) = (each.view(np.int64) for each in inputs)
            if len(windows) and not 0 <= windows.min() <= windows.max() < query.count:
                raise ValueError("a window is out of range")
            return Reply(), [parameters.find(query.name, TableShard).rows.index.ids_in(windows, query.count)]
        case queries.RequireRoom():
            store = (table := parameters.find(query.name, TableShard)).rows
            try:
                table.require(store.index.nbytes + len(store) * (store.bytes_a_row + 4 * STAMP_WORDS))
            except MemoryError as error:
                raise OutOfMemory(f"another decay needs a second copy of {query.name!r} for a while: {error}") from None
            return Reply(), []
        case queries.Prepare():
            parameters.get(query.name).try_change(query.change)
            return Reply(), []
    raise ValueError(f"{type(query).__name__} is out of place")


def start_scan(parameters: ParameterStore, query: Scanning) -> Scan:
    if isinstance(query, queries.TopK):
        return Scan(parameters.find(query.name, TableShard), None)
    return Scan(parameters.get(query.name), query.slot, operands_of(parameters, query))


def go_through(
    parameters: ParameterStore, scan: Scan, chunks: Iterable[Chunk], query: Scanning, inputs: list[Bytes]
) -> Arrays:
    """Returns the extra arrays of the query's reply."""
    if isinstance(query, queries.Compute):
        (arguments,) = inputs
        return [compute(parameters, query, arguments, scan=chunks)]
    assert isinstance(scan.shard, TableShard)
    return _top_k(scan.shard, chunks, query, inputs)


def _top_k(shard: TableShard, chunks: Iterable[Chunk], query: queries.TopK, inputs: list[Bytes]) -> Arrays:
    flat, excluded, edges = (
        each.view(kind) for each, kind in zip(inputs, (np.float32, np.int64, np.int64), strict=True)
    )
    if (len(edges) - 1) * shard.spec.dim != len(flat) or (len(edges) - 1) * query.k > limits.IDS_PER_CALL:
        raise ValueError(f"the queries do not fit {shard.spec}")
    if not 0 <= edges.min() <= edges.max() <= len(excluded):
        raise ValueError("the ids to leave out do not fit the queries")
    found = search.top_k(chunks, flat.reshape(-1, shard.spec.dim), query.k, excluded, edges)
    return [each.reshape(-1) for each in found]


def read(
    parameters: ParameterStore,
    request: Request,
    query: queries.Read,
    inputs: list[Bytes],
    outputs: list[Any],
    position: int,
    member: int,
    readers: int,
) -> tuple[Reply, Arrays]:
    """Fills the outputs. In a large read, it puts their pieces in the place of the larger ones.

    So the client takes one piece while the server prepares the next, and a round waits for one piece at most. Rounds
    between two pieces show in the later ones, as they would in the parts of other shards.

    It shares the cores with the other `readers`, of which it is one.
    """
    found = queries.Values(position, [], [], parameters.pager.misses_lately)
    reply, extras, number = Reply(found), [], 0
    if len(inputs) != len(query.sections) or len(outputs) != len(inputs) + len(query.tensors):
        raise ValueError("a read must have ids for each section, and an output for each section and tensor")
    # Rows that go to the client's own memory never come in pieces.
    shared_rows = sum(size for address, size in request.outputs[: len(inputs)] if address != INLINE)
    is_large = sum(map(len, outputs)) - shared_rows > WORTH_STREAMING
    parts: Parts = "large" if readers == 1 else max(threads() // readers, 1)
    for section in query.sections:
        reader = parameters.reader(section.names, section.zeros)
        counts, ids = section.count_array(), inputs[number].view(np.int64)
        rows = outputs[number].view(np.float32)
        if reader.values_for(counts, ids) != len(rows):
            raise ValueError(f"the rows of {', '.join(map(repr, section.names[:5]))} have another dim than this handle")
        located = None
        if len(ids) in WORTH_KEEPING and (reads := parameters.reads.get(member)) is not None:
            located = reads[section.names] = Located(reader, counts, ids)
        if section.bits:
            reader.read(counts, ids, rows, located, parts)
            extras.append(codec.encode_rows(rows, counts, reader.dims, row_bits(section), ids, 0))
            reply.skipped.append(number)
        elif is_large and len(rows) > _FEW_VALUES and request.outputs[number][0] == INLINE and reader.needs_no_disk:
            outputs[number] = reader.pieces(counts, ids, _ROW_PIECE, located, parts)
            reply.streamed.append(number)
        else:
            reader.read(counts, ids, rows, located, parts)
        number += 1
    for name, known, bits in query.tensors:
        tensor, out = parameters.find(name, TensorShard), outputs[number].view(np.float32)
        form, source = _read_tensor(tensor, known, bits, len(out))
        found.versions.append(tensor.version)
        found.forms.append(form)
        if form != FULL:
            reply.skipped.append(number)
            extras += [source] * (form != UNCHANGED)
        # What is published must be of one version, as changes are added to it.
        elif is_large and source is tensor.values and len(out) > _FEW_VALUES:
            outputs[number] = _pieces(tensor)
            reply.streamed.append(number)
        else:
            tensor.finish_round(0, len(out))
            moves.copy(source, out)
        number += 1
    return reply, extras


def cold_rows(parameters: ParameterStore, query: queries.ReadAhead, inputs: list[Bytes]) -> list[ColdRows]:
    cold = []
    for section, ids in zip(query.sections, inputs, strict=True):
        parameters.reader(section.names, section.zeros).values_for(counts := section.count_array(), ids.view(np.int64))
        cold += Hold([parameters.get(name) for name in section.names], counts, ids.view(np.int64)).cold_rows()
    return cold


def row_bits(section: queries.Section) -> np.ndarray:
    if len(section.bits) != len(section.names) or min(section.bits) < 8:
        raise ValueError("a section must have 8, 16 or 32 bits for each of its tables")
    return np.array(section.bits)


def _read_tensor(tensor: TensorShard, known: int, bits: int, size: int) -> tuple[int, np.ndarray]:
    """The form of the reply, and the values or their code."""
    if size != len(tensor.values):
        raise ValueError(f"{tensor.spec.name!r} is {tensor.spec}, and so no longer the tensor of this handle")
    if known == tensor.version:
        return UNCHANGED, tensor.values
    if 8 <= bits < 32:
        tensor.finish_round(0, size)
        return ROUNDED, codec.encode_blocks(tensor.values, bits)
    published = tensor.published if bits == tensor.spec.bits else None
    if published is not None and tensor.change and tensor.change[0] == known:
        return CHANGE, tensor.change[1]
    return FULL, tensor.values if published is None else published


def _pieces(tensor: TensorShard) -> list[Piece]:
    def fill(start: int, out: Floats) -> None:
        tensor.finish_round(start, start + len(out))
        out[:] = tensor.values[start : start + len(out)]

    size, step = len(tensor.values), PIECE // 4
    return [Piece(min(step, size - start), functools.partial(fill, start)) for start in range(0, size, step)]
