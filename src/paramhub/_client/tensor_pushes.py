"""A step's gradients of the tensors that travel as they are."""

from collections.abc import Iterator

import numpy as np

from paramhub._client.inputs import FLOAT32
from paramhub._client.plan import TensorLayout
from paramhub._client.uploader import WORTH_UPLOADING, Uploader
from paramhub._protocol.queries import INBOX_BITS, PIECE, TENSORS_INBOX
from paramhub._store import moves
from paramhub._store.arrays import Floats
from paramhub._transport.memory import Memory, Region

_RUN = PIECE  # values that are copied before they are handed to the uploader


class TensorPushes:
    """Tensors lie one after another in a region for each shard, so that any number of them are one array there.

    That array is uploaded while it grows.
    """

    def __init__(self, memory: Memory, uploader: Uploader) -> None:
        self._memory, self._uploader = memory, uploader
        self.regions: list[Region] = []

    def clear(self, shards: int) -> None:
        while len(self.regions) < shards:
            self.regions.append(self._memory.region())
        for region in self.regions:
            region.used = 0
        self._shards, self._uploaded = shards, [0] * shards  # bytes of each region
        self.names: list[list[str]] = [[] for _ in range(shards)]
        self._places: dict[str, tuple[TensorLayout, list[int]]] = {}  # with its offset in each of its shards' regions
        self._offered: dict[str, bool] = {}  # those that are not pushed yet, and whether they are finite
        self._is_torn = False  # whether an interrupt has left a part of a tensor in the regions

    def add(self, layout: TensorLayout, grad: Floats) -> bool:
        """Returns whether the tensor's sum is finite."""
        # An offer may have been for an earlier tensor of this name.
        if self._is_torn or (layout.name in self._offered and self._places[layout.name][0].key != layout.key):
            self._lay_out_anew(self._shards)
        if layout.name not in self._places:
            return self._append(layout, grad)
        if len(grad) != self._places[layout.name][0].size:
            raise ValueError(f"this step has pushed to an earlier {layout.name!r}, of another shape")
        parts = [(grad[span], part) for span, part in self._parts_of(layout.name)]
        if (is_offered := layout.name in self._offered) and all(moves.equal(*pair) for pair in parts):
            return self._offered.pop(layout.name)
        spans = zip(self._places[layout.name][1], layout.ranges(self._shards), strict=True)
        if any(4 * offset < self._uploaded[shard] for offset, (shard, _, _) in spans):
            self._uploader.note_waste()
        finite = [moves.add(*pair, is_offered) for pair in parts]
        self._offered.pop(layout.name, None)
        return all(finite)

    def offer(self, layout: TensorLayout, grad: Floats) -> None:
        """The gradient takes its place and is uploaded, but it counts only if `add` gets the same values."""
        if not (self._is_torn or layout.name in self._places) and self._uploader.is_wanted(self._shards):
            self._append(layout, grad, is_offer=True)

    def lay_out(self, shards: int) -> None:
        """Leaves out what was only offered, and cuts anew what was pushed before a resize."""
        if self._is_torn or self._offered or shards != self._shards:
            self._lay_out_anew(shards)

    def upload_rest(self, shard: int) -> bool:
        """If a part of a shard's array was uploaded, has the rest follow and returns True."""
        if was_begun := self._uploaded[shard] > 0:
            self._upload(shard)
        return was_begun

    def _append(self, layout: TensorLayout, grad: Floats, is_offer: bool = False) -> bool:
        offsets, finite, self._is_torn = [], True, True
        for shard, start, stop in layout.ranges(self._shards):
            offsets.append(offset := (region := self.regions[shard]).used // 4)
            self.names[shard].append(layout.name)
            source, target = grad[start:stop], region.extend(stop - start, FLOAT32)
            if region.used < self._uploaded[shard] + WORTH_UPLOADING or not self._uploader.is_wanted(self._shards):
                finite &= moves.add_to_zero(source, target, 4 * offset)
                continue
            for at in range(0, len(source), _RUN):
                finite &= moves.add(source[at : at + _RUN], target[at : at + _RUN], True)
                self._upload(shard, offset + at + _RUN)
        if is_offer:
            self._offered[layout.name] = finite
        self._places[layout.name], self._is_torn = (layout, offsets), False
        return finite

    def _upload(self, shard: int, stop: int | None = None) -> None:
        values = self.regions[shard].contents(FLOAT32).array[self._uploaded[shard] // 4 : stop]
        self._uploader.add(shard, (TENSORS_INBOX << INBOX_BITS) + self._uploaded[shard], values)
        self._uploaded[shard] += values.nbytes

    def _lay_out_anew(self, shards: int) -> None:
        self._uploader.note_waste()
        pushed = [layout for name, (layout, _) in self._places.items() if name not in self._offered]
        grads = [np.empty(layout.size, np.float32) for layout in pushed]
        for layout, grad in zip(pushed, grads, strict=True):
            for span, part in self._parts_of(layout.name):
                grad[span] = part
        self.clear(shards)
        for layout, grad in zip(pushed, grads, strict=True):
            self._append(layout, grad)

    def _parts_of(self, name: str) -> Iterator[tuple[slice, Floats]]:
        """Each shard's span of the tensor, and its values."""
        layout, offsets = self._places[name]
        for offset, (shard, start, stop) in zip(offsets, layout.ranges(self._shards), strict=True):
            yield slice(start, stop), self.regions[shard].contents(FLOAT32).array[offset : offset + stop - start]
