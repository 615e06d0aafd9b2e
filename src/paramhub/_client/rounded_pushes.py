"""A step's gradients of the tensors that travel in fewer bits."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from paramhub._client.plan import TensorLayout
from paramhub._client.uploader import WORTH_UPLOADING, Uploader
from paramhub._store import codec, moves
from paramhub._store.arrays import Bytes, Floats

# What rounding has added to each tensor's pushes so far, by `TensorLayout.key`. The next push makes up for it.
Residuals = dict[tuple[str, int, bool, int], Floats]


class Rounded(NamedTuple):
    codes: dict[int, Bytes]  # by shard
    residual: Floats  # as it will be if the step is applied
    uploaded: dict[int, int]  # where each shard's inbox has its code


class _Early(NamedTuple):
    """A rounding that was made before the step, with all that it depends on."""

    rounded: Rounded
    grad: Floats
    residual: Floats | None
    ranges: Sequence[tuple[int, int, int]]


class Rounder:
    """Rounds a large gradient when it first comes, so that it can be uploaded. The step checks that it still holds."""

    def __init__(self, uploader: Uploader, residuals: Residuals) -> None:
        self._uploader, self._residuals = uploader, residuals
        self._early: dict[object, _Early] = {}  # by `TensorLayout.key`

    def clear(self) -> None:
        self._early = {}

    def offer(self, layout: TensorLayout, grad: Floats, shards: int) -> None:
        if grad.nbytes < WORTH_UPLOADING or layout.key in self._early or not self._uploader.is_wanted(shards):
            return
        if moves.all_finite(grad):
            rounded = _round(layout, grad, residual := self._residuals.get(layout.key), shards)
            rounded.uploaded.update(
                {shard: self._uploader.append(shard, code) for shard, code in rounded.codes.items()}
            )
            self._early[layout.key] = _Early(rounded, grad.copy(), residual, layout.ranges(shards))

    def round_all(self, pushes: Sequence[tuple[TensorLayout, Floats]], shards: int) -> list[Rounded]:
        results, unused = [], len(self._early)
        for layout, grad in pushes:
            early, residual = self._early.get(layout.key), self._residuals.get(layout.key)
            holds = early and early.residual is residual and early.ranges == layout.ranges(shards)
            if early and holds and moves.equal(early.grad, grad):
                results.append(early.rounded)
                unused -= 1
            else:
                results.append(_round(layout, grad, residual, shards))
        self.clear()
        if unused:
            self._uploader.note_waste()
        return results


def _round(layout: TensorLayout, grad: Floats, residual: Floats | None, shards: int) -> Rounded:
    """Error feedback: it sends the gradient less what earlier rounding added, and notes what this one adds."""
    with np.errstate(over="ignore"):
        wanted = grad.copy() if residual is None else grad - residual
    if not moves.all_finite(wanted):  # A gradient near the largest float32 has no room for the residual.
        wanted = grad.copy()
    codes, bits = {}, layout.spec.bits
    for shard, start, stop in layout.ranges(shards):
        codes[shard] = codec.encode_blocks(part := wanted[start:stop], bits)
        codec.add_blocks(codes[shard], bits, np.negative(part, out=part))
    return Rounded(codes, wanted, {})
