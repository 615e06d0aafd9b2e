"""Turns read plans into one request for each shard, and decodes the replies."""

from collections.abc import Sequence

import numpy as np

from paramhub._client.inputs import FLOAT32, INT64
from paramhub._client.plan import ReadPlan, TableList, TensorLayout
from paramhub._core.spec import Bits
from paramhub._protocol.queries import CHANGE, FULL, ROUNDED, Read, Section, Values
from paramhub._store import codec, moves
from paramhub._store.arrays import Floats
from paramhub._store.merge import Merge
from paramhub._store.placement import common_shard
from paramhub._transport.link import Response, ShardRequest
from paramhub._transport.memory import Buffer, Region

UNKNOWN = -1  # as a version
_FEW_VALUES = 256


class TensorCopy:
    """The values of a tensor as a client last pulled them, with the version of each shard's part."""

    def __init__(self, layout: TensorLayout, values: Buffer, shards: int, bits: Bits) -> None:
        self.name, self.values, self.bits = layout.name, values.array, bits
        self.parts = {shard: values.part(start, stop) for shard, start, stop in layout.ranges(shards)}
        self.spans = {shard: slice(start, stop) for shard, start, stop in layout.ranges(shards)}
        self.versions = dict.fromkeys(self.parts, UNKNOWN)


class Fetch:
    """One read of any tables and tensors from the servers.

    Args:
        rows: For each read plan, its tables, the merge of its ids, and the buffer for its routed rows.
        copies: The tensors to bring up to date.
        region: The memory for the ids.
        rounded: Whether tables travel in their `bits`.
        after: If it is not 0, the servers wait until the client's stage of this number is settled.
        outs: An array for each of `copies`, if their values are wanted there too.
    """

    def __init__(
        self,
        rows: Sequence[tuple[TableList, Merge, Buffer]],
        copies: Sequence[TensorCopy],
        shards: int,
        region: Region,
        rounded: bool,
        after: int = 0,
        outs: Sequence[Floats] = (),
    ) -> None:
        self.rows, self.copies = rows, copies
        self.position = UNKNOWN  # the earliest that a server was at, once all have answered
        self.uses_disk = False  # whether a server has lately read rows from its disk
        self.requests: list[ShardRequest] = []
        self._reads: list[tuple[Read, list[tuple[TableList, Merge]], list[TensorCopy]]] = []
        all_ids = []
        for _, merge, _ in rows:
            all_ids.append(ids := region.take(len(merge.routed), INT64))
            ids.array[:] = merge.routed
        for shard in range(shards):
            sections, inputs, outputs, merges = [], [], [], []
            for (tables, merge, routed), ids in zip(rows, all_ids, strict=True):
                start, stop = merge.id_edges[shard : shard + 2]
                if start < stop:
                    counts = merge.by_shard[shard].tobytes()
                    sections.append(Section(tables.names, counts, tables.bits if rounded else (), tables.zeros))
                    inputs.append(ids.part(start, stop) if shards > 1 else ids)
                    outputs.append(routed.part(*merge.value_edges[shard : shard + 2]) if shards > 1 else routed)
                    merges.append((tables, merge))
            tensors, held, mirrors = [], [], {}
            for number, copy in enumerate(copies):
                if shard in copy.parts:
                    if outs and outs[number] is not copy.values:
                        mirrors[len(outputs)] = outs[number][copy.spans[shard]]
                    tensors.append((copy.name, copy.versions[shard], copy.bits))
                    outputs.append(copy.parts[shard])
                    held.append(copy)
            if outputs:
                self.requests.append(
                    ShardRequest(shard, read := Read(sections, tensors, after), inputs, outputs, mirrors)
                )
                self._reads.append((read, merges, held))

    def finish(self, responses: list[Response]) -> int:
        """Decodes what came in fewer bits, and notes the tensors' versions. Returns the bytes of values that came."""
        moved, position = 0, 2**63
        for request, (read, merges, held), (reply, extras) in zip(self.requests, self._reads, responses, strict=True):
            found, number, codes = reply.body_as(Values), 0, iter(extras)
            position, self.uses_disk = min(position, found.position), self.uses_disk or found.uses_disk
            for section in read.sections:
                rows = request.outputs[number].array
                if section.bits:
                    tables, merge = merges[number]
                    moved += len(code := next(codes))
                    codec.decode_rows(code, merge.by_shard[request.shard], tables.dims, np.array(section.bits), rows)
                else:
                    moved += rows.nbytes
                number += 1
            for at, copy in enumerate(held):
                form, values = found.forms[at], request.outputs[number + at].array
                copy.versions[request.shard] = UNKNOWN  # in case of an interrupt
                if form == FULL:
                    moved += values.nbytes
                elif form in (ROUNDED, CHANGE):
                    moved += len(code := next(codes))
                    if form == ROUNDED:
                        values[:] = 0
                    codec.add_blocks(code, copy.bits, values)
                copy.versions[request.shard] = found.versions[at]
            for number in request.mirrors.keys() - reply.streamed if request.mirrors else ():
                moves.copy(request.outputs[number].array, request.mirrors[number])
        self.position = position
        return moved


def room_for(merge: Merge, region: Region) -> Buffer:
    return region.take(merge.value_edges[-1], FLOAT32)


def unmerged(plan: ReadPlan, shards: int) -> ShardRequest | None:
    """A few rows of one shard travel in the messages themselves, which is quicker than merging their ids."""
    tables = plan.tables
    if not 0 < plan.values <= _FEW_VALUES or tables.bits:
        return None
    if (shard := 0 if shards == 1 else common_shard(plan.ids, plan.sizes, tables.modulo, shards)) < 0:
        return None
    section = Section(tables.names, plan.sizes.tobytes(), (), tables.zeros)
    return ShardRequest(shard, Read([section], []), (Buffer(plan.ids),), (Buffer(plan.out),))
