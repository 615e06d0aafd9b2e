"""What a worker has pushed in its current step, merged and laid out where the servers will read it."""

import collections
import weakref
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from msgspec import Struct

from paramhub._client.inputs import FLOAT32, INT64
from paramhub._client.plan import TableList, TensorLayout
from paramhub._client.rounded_pushes import Residuals, Rounder
from paramhub._client.tensor_pushes import TensorPushes
from paramhub._client.trimming import Trimmer
from paramhub._client.uploader import WORTH_UPLOADING, Uploader
from paramhub._core.spec import TensorSpec
from paramhub._protocol.queries import INBOX_BITS, TENSORS_INBOX, Section, Step
from paramhub._store import codec, moves
from paramhub._store.arrays import Floats, Ids
from paramhub._store.merge import Merge
from paramhub._transport.link import ShardRequest
from paramhub._transport.memory import NO_IDS, Buffer, Memory


class _Rows(Struct, frozen=True):
    tables: TableList
    merge: Merge
    ids: Buffer
    grads: Buffer  # both routed
    uploaded: Sequence[int] = ()  # where each shard's inbox has its part of `grads`

    def by_table(self) -> Iterator[tuple[TableList, Ids, Floats]]:
        counts, count = self.merge.by_shard, len(self.tables.names)
        ids = np.split(self.ids.array, np.cumsum(counts)[:-1])
        grads = np.split(self.grads.array, np.cumsum(counts * self.tables.dims)[:-1])
        for k, spec in enumerate(self.tables.specs):
            tables = self.tables if count == 1 else TableList([spec])
            yield tables, np.concatenate(ids[k::count]), np.concatenate(grads[k::count])


class RoutedSums:
    """The summed gradients of a look-up, in the order in which they travel. They may lie in a step buffer's memory."""

    __slots__ = ("__weakref__", "buffer", "finite")

    def __init__(self, buffer: Buffer) -> None:
        self.buffer, self.finite = buffer, True


class StepBuffer:
    """One step's gradients, summed straight into the memory that is sent. Large ones are uploaded as they come."""

    def __init__(self, memory: Memory, uploader: Uploader, residuals: Residuals) -> None:
        self._region, self._uploader, self._tensors = memory.region(), uploader, TensorPushes(memory, uploader)
        self._rounder, self._trimmer = Rounder(uploader, residuals), Trimmer()
        self._lent: dict[tuple[str, ...], weakref.ref[RoutedSums]] = {}  # by the names of their tables
        self.clear(1)

    @property
    def nbytes(self) -> int:
        return self._region.used + sum(region.used for region in self._tensors.regions)

    def lend(self, tables: TableList, values: int) -> RoutedSums | None:
        """Returns room for sums that are likely to be pushed in this step, so that pushing them needs no copy.

        The same tables get room only once a step, so a loop of backward passes does not fill the memory.
        """
        if tables.names in self._lent:
            return None
        self._lent[tables.names] = weakref.ref(sums := RoutedSums(self._region.take(values, FLOAT32)))
        return sums

    def clear(self, shards: int, latest: int = 0) -> None:
        """Empties the buffer. The worker's latest step took `latest` bytes; see `Trimmer`."""
        for lent in self._lent.values():
            if sums := lent():  # The user has kept this gradient.
                sums.buffer = Buffer(sums.buffer.array.copy())
        self._lent = {}
        self._trimmer.trim([self._region, *self._tensors.regions], latest)
        self._region.used = 0
        self.names: dict[str, None] = {}
        self.not_finite: str | None = None  # the name of a parameter whose gradient is not
        self.has_whole_rule = self._has_repeats = False
        self.residuals: Residuals = {}  # as they will be if the step is applied
        self._rows: list[_Rows] = []
        self._encoded: dict[str, tuple[TensorLayout, Floats]] = {}  # the tensors that travel rounded or masked
        self._masked: dict[str, Buffer] = {}
        self._shards = shards
        self._rounder.clear()
        self._tensors.clear(shards)

    def add_rows(self, tables: TableList, merge: Merge, grads: Floats, summed: bool = False) -> None:
        """`grads` has a row for each of the merged ids or, if `summed`, for each distinct one."""
        routed = self._region.take(merge.value_edges[-1], FLOAT32)
        self._append(tables, merge, routed, (merge.route if summed else merge.add_up)(grads, routed.array))

    def add_sums(self, tables: TableList, merge: Merge, sums: RoutedSums) -> None:
        """The caller may not write to `sums` afterwards, as servers read them until the next step."""
        if (lent := self._lent.get(tables.names)) and lent() is sums:
            routed = sums.buffer
        else:
            moves.copy(sums.buffer.array, (routed := self._region.take(len(sums.buffer.array), FLOAT32)).array)
        self._append(tables, merge, routed, sums.finite)

    def add_values(self, layout: TensorLayout, grad: Floats) -> None:
        name, finite = layout.name, True
        if name in self._encoded:
            finite = moves.add(grad, self._encoded[name][1], False)
        elif layout.spec.bits < 32 or layout.spec.secure_range:
            self._encoded[name] = layout, (total := np.empty_like(grad))
            finite = moves.add_to_zero(grad, total)
            self.offer(layout, total)
        else:
            finite = self._tensors.add(layout, grad)
        self.names[name] = None
        self.has_whole_rule |= layout.spec.rule.whole
        if not finite:
            self.not_finite = name

    def offer(self, layout: TensorLayout, grad: Floats) -> None:
        """Says what is likely to be pushed to a tensor, so that it can leave now. It changes no result."""
        if layout.spec.secure_range:
            return
        if layout.spec.bits < 32:
            self._rounder.offer(layout, grad, self._shards)
        else:
            self._tensors.offer(layout, grad)

    def secure_specs(self) -> list[TensorSpec]:
        """The secure tensors that were pushed to. It raises if a gradient cannot be masked."""
        secure = [(layout.spec, grad) for layout, grad in self._encoded.values() if layout.spec.secure_range]
        for spec, grad in secure:
            self._require_finite()
            if (largest := max(grad.max(initial=0), -grad.min(initial=0))) > spec.secure_range:
                raise ValueError(
                    f"the push to {spec.name!r} has a value of size {largest:.6g}, beyond its secure_range of "
                    f"{spec.secure_range:g}; the step is discarded. Clip the values, or declare a wider range"
                )
        return [spec for spec, _ in secure]

    def mask(self, name: str, masker: Callable[[str, Floats, np.ndarray], None]) -> None:
        layout, grad = self._encoded[name]
        self._masked[name] = self._region.take(layout.size, FLOAT32)
        masker(name, grad, self._masked[name].array.view(np.uint32))

    def requests(self, shards: int, seed: int) -> list[ShardRequest]:
        """Each shard's part of the step. Rows are rounded at random, by `seed`, which must not be 0."""
        self._lay_out(shards)
        self._require_finite()
        requests = []
        for shard in range(shards):
            sections: list[Section] = []
            inputs: list[Buffer] = []
            uploaded: dict[int, int] = {}
            for rows in self._rows:
                tables, merge, ids, grads = rows.tables, rows.merge, rows.ids, rows.grads
                start, stop = merge.id_edges[shard : shard + 2]
                if start < stop:
                    if shards > 1:
                        ids, grads = ids.part(start, stop), grads.part(*merge.value_edges[shard : shard + 2])
                    if tables.bits:
                        arguments = merge.by_shard[shard], tables.dims, np.array(tables.bits), ids.array, seed
                        grads = Buffer(codec.encode_rows(grads.array, *arguments))
                    sections.append(Section(tables.names, merge.by_shard[shard].tobytes(), tables.bits))
                    inputs += ids, grads
                    if rows.uploaded:
                        uploaded[len(inputs) - 1] = rows.uploaded[shard]
            if names := self._tensors.names[shard]:
                sections.append(Section(tuple(names), bytes(8 * len(names))))
                inputs += NO_IDS, self._tensors.regions[shard].contents(FLOAT32)
                if self._tensors.upload_rest(shard):
                    uploaded[len(inputs) - 1] = TENSORS_INBOX << INBOX_BITS
            requests.append(ShardRequest(shard, Step(sections), inputs, uploaded=uploaded))
        rounded = {layout: grad for layout, grad in self._encoded.values() if not layout.spec.secure_range}
        for layout, codes in zip(rounded, self._rounder.round_all(list(rounded.items()), shards), strict=True):
            self.residuals[layout.key] = codes.residual
            for shard, code in codes.codes.items():
                section = Section((layout.name,), bytes(8), (layout.spec.bits,))
                _add_section(requests[shard], section, Buffer(code), codes.uploaded.get(shard))
        for name, masked in self._masked.items():
            for shard, start, stop in self._encoded[name][0].ranges(shards):
                _add_section(requests[shard], Section((name,), bytes(8), masked=True), masked.part(start, stop))
        self._uploader.finish(self.nbytes + sum(grad.nbytes for grad in rounded.values()))
        return requests

    def pushed_rows(self) -> list[tuple[TableList, Ids]]:
        """After `requests`: the distinct ids of each table."""
        return [(rows.tables, rows.merge.counts) for rows in self._rows]

    def sparse_loads(self) -> dict[str, tuple[list[int], int]]:
        """After `requests`: for each table, its distinct ids on each shard, and the bytes of a row."""
        return {
            spec.name: (counts, 8 + 4 * spec.dim)
            for rows in self._rows
            for spec, counts in zip(rows.tables.specs, rows.merge.by_shard.T.tolist(), strict=True)
        }

    def _require_finite(self) -> None:
        if self.not_finite:
            raise ValueError(f"the gradient of {self.not_finite!r} has NaN or infinity; the step is discarded")

    def _append(self, tables: TableList, merge: Merge, routed: Buffer, finite: bool) -> None:
        (ids := self._region.take(len(merge.routed), INT64)).array[:] = merge.routed
        self._rows.append(rows := _Rows(tables, merge, ids, routed, self._upload(tables, merge, routed.array)))
        before = len(self.names)
        self.names.update(dict.fromkeys(tables.names))
        self._has_repeats |= len(self.names) - before < len(tables.names)
        if not finite:
            self.not_finite = next(one.names[0] for one, _, values in rows.by_table() if not moves.all_finite(values))

    def _upload(self, tables: TableList, merge: Merge, grads: Floats) -> Sequence[int]:
        if grads.nbytes < WORTH_UPLOADING or tables.bits or not self._uploader.is_wanted(merge.shards):
            return ()
        return [self._uploader.append(*each) for each in enumerate(np.split(grads, merge.value_edges[1:-1]))]

    def _lay_out(self, shards: int) -> None:
        """Gives each table one place in the step, and routes anew what was pushed before a resize."""
        if self._has_repeats or any(rows.merge.shards != shards for rows in self._rows):
            uses = collections.Counter(name for rows in self._rows for name in rows.tables.names)
            pieces: dict[str, list[tuple[TableList, Ids, Floats]]] = {}
            all_rows, self._rows = self._rows, []
            for rows in all_rows:
                if rows.merge.shards == shards and all(uses[name] == 1 for name in rows.tables.names):
                    self._rows.append(rows)
                else:
                    if rows.uploaded:
                        self._uploader.note_waste()
                    for piece in rows.by_table():
                        pieces.setdefault(piece[0].names[0], []).append(piece)
            for its in pieces.values():
                tables, ids = its[0][0], np.concatenate([ids for _, ids, _ in its])
                merge = tables.merge(ids, np.array([len(ids)]), shards)
                self.add_rows(tables, merge, np.concatenate([grads for _, _, grads in its]))
            self._has_repeats = False
        self._tensors.lay_out(shards)


def _add_section(request: ShardRequest, section: Section, values: Buffer, uploaded: int | None = None) -> None:
    request.query.sections.append(section)  # type: ignore[union-attr]
    request.inputs.extend((NO_IDS, values))  # type: ignore[attr-defined]
    if uploaded is not None:
        request.uploaded[len(request.inputs) - 1] = uploaded  # type: ignore[index]
