"""One module's part of a look-up: the ids to pull, and how their rows become its output."""

import math
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from paramhub._client import inputs
from paramhub._store.arrays import Floats, Ids
from paramhub._store.merge import number_distinct
from paramhub._store.pooling import Bags
from paramhub.torch._host import to_host

BagMode = Literal["sum", "mean", "max"]


class Read:
    """The call of an `Embedding`. `ids` is flat and without padding, and may share memory with the caller's."""

    constant_id: int | None = None  # an id whose row is read, but gets no gradient
    mode: BagMode = "sum"
    weights: torch.Tensor | None = None  # one for each of `ids`
    edges: Ids | None = None  # where each output's ids start, and the last one's end, unless all have equally many
    _kept: NDArray[np.intp] | None = None  # the positions that are not padding, if any is

    def __init__(self, ids: Ids, dim: int, padding_id: int | None) -> None:
        self.ids: Ids = ids if ids.ndim == 1 else ids.reshape(-1)
        self.shape, self.dim, self.outputs = (*ids.shape, dim), dim, ids.size
        if padding_id is not None and not (real := self.ids != padding_id).all():
            self._kept = np.flatnonzero(real)
            self.ids, self.edges = self.ids[self._kept], np.append(0, np.cumsum(real))

    def for_output(self, like: torch.Tensor) -> "Read":
        """Returns the read that gives an output of this type and device. The kernels pool only float32 on the host."""
        constant_weights = self.weights is None or not self.weights.requires_grad
        if like.dtype is torch.float32 and like.is_cpu and self.mode != "max" and constant_weights:
            return self
        return DistinctRead(self, like)

    def bags(self) -> Bags:
        """Describes the read to the kernels. The result is valid while the read lives."""
        edges_at = weights_at = 0
        if self.edges is not None:
            edges_at = self.edges.ctypes.data
        if self.weights is not None:
            self._host_weights: Floats = to_host(self.weights).copy()  # The backward pass needs them unchanged.
            weights_at = self._host_weights.ctypes.data
        return len(self.ids), self.dim, self.outputs, edges_at, weights_at, self.mode == "mean"


class BagRead(Read):
    """The call of an `EmbeddingBag`."""

    def __init__(
        self,
        ids: Ids,
        dim: int,
        padding_id: int | None,
        mode: BagMode,
        offsets: torch.Tensor | None,
        include_last_offset: bool,
        weights: torch.Tensor | None,
    ) -> None:
        super().__init__(ids, dim, padding_id)
        weights = torch.tensor(weights) if isinstance(weights, np.ndarray) else weights
        if weights is not None and mode != "sum":
            raise NotImplementedError(f"per_sample_weights is only supported for mode='sum', not {mode!r}")
        if weights is not None and weights.shape != ids.shape:
            raise ValueError(f"per_sample_weights must have the ids' shape {ids.shape}, not {tuple(weights.shape)}")
        if ids.ndim == 2 and offsets is None:
            self.outputs = len(ids)
            if self.edges is not None:
                self.edges = self.edges[:: ids.shape[1]].copy()
        else:
            edges = _bag_edges(ids.shape, offsets, include_last_offset)
            self.outputs, self.edges = len(edges) - 1, edges if self.edges is None else self.edges[edges]
            self.ids = self.ids[: self.edges[-1]]  # The ids after the last offset belong to no bag.
        if weights is not None:
            weights = weights.reshape(-1)[slice(None) if self._kept is None else self._kept][: len(self.ids)]
        self.shape, self.mode, self.weights = (self.outputs, dim), mode, weights


class DistinctRead(Read):
    """Gets only the distinct rows of another read, as float32 on the device of `like`. Then torch pools them there."""

    def __init__(self, read: Read, like: torch.Tensor) -> None:
        distinct, self._inverse = np.empty_like(read.ids), np.empty_like(read.ids)
        count = number_distinct(read.ids.copy(), distinct, self._inverse)
        super().__init__(distinct[:count], read.dim, None)
        self._read, self.like, self.constant_id = read, like, read.constant_id

    def finish(self, rows: torch.Tensor) -> torch.Tensor:
        """Returns the other read's output. Gradients are summed in at least 32 bits, whatever the output's type."""
        read, device = self._read, self.like.device
        rows, inverse = rows.to(torch.promote_types(self.like.dtype, rows.dtype)), torch.from_numpy(self._inverse)
        if read.edges is None and read.weights is None and len(inverse) == read.outputs:
            output = functional.embedding(inverse.to(device).view(read.shape[:-1]), rows)
        else:
            size = len(inverse) // max(read.outputs, 1)
            edges = torch.from_numpy(np.arange(read.outputs + 1) * size if read.edges is None else read.edges)
            output = functional.embedding_bag(
                inverse.to(device),
                rows,
                edges.to(device),
                mode=read.mode,
                per_sample_weights=None if read.weights is None else read.weights.to(rows),
                include_last_offset=True,
            )
        return (output if output.shape == read.shape else output.view(read.shape)).to(self.like.dtype)


class Landing:
    """Host memory for the rows of some `DistinctRead`s, which then go to their device in one copy."""

    def __init__(self, reads: list[DistinctRead], device: torch.device) -> None:
        self._reads, self._device, self._sizes = reads, device, [math.prod(read.shape) for read in reads]
        self._flat = torch.empty(sum(self._sizes), dtype=torch.float32, device="cpu", pin_memory=device.type == "cuda")
        self.on_host = self._flat.split_with_sizes(self._sizes)

    def on_device(self) -> list[torch.Tensor]:
        """Returns each read's rows, rounded as a matrix of the output's type would have them."""
        parts = self._flat.to(self._device, non_blocking=self._device.type == "cuda").split_with_sizes(self._sizes)
        return [
            part.view(read.shape).to(read.like.dtype).float() for read, part in zip(self._reads, parts, strict=True)
        ]


def integers(values: torch.Tensor | np.ndarray, what: str = "ids") -> Ids:
    if type(values) is torch.Tensor and values.dtype is torch.int64 and values.is_cpu and not values.is_nested:
        return values.numpy()  # `force` costs four calls into torch.
    if isinstance(values, np.ndarray):
        return inputs.ids(values, 1)[0].reshape(values.shape)
    if not isinstance(values, torch.Tensor):
        raise TypeError(f"{what} must be a tensor or a NumPy array of integers, not {type(values).__name__}")
    if values.is_nested:
        raise TypeError(f"{what} cannot be a nested tensor; pass its `values()`, and to a bag also its `offsets()`")
    if values.is_floating_point() or values.is_complex() or values.dtype == torch.bool:
        raise TypeError(f"{what} must be a tensor of integers, not {values.dtype}")
    return values.numpy(force=True).astype(np.int64, copy=False)


def _bag_edges(shape: tuple[int, ...], offsets: torch.Tensor | None, include_last_offset: bool) -> Ids:
    """Where each bag starts among the flat ids, and then where the last one ends."""
    if len(shape) != 1 or offsets is None or offsets.ndim != 1:
        given = "no offsets" if offsets is None else f"offsets of shape {tuple(offsets.shape)}"
        raise ValueError(
            f"bags are 2-D ids with no offsets, or 1-D ids with 1-D offsets, not shape {shape} with {given}"
        )
    starts = integers(offsets, "offsets")
    edges = starts.copy() if include_last_offset else np.concatenate((starts, shape))
    if not len(edges) or edges[0] != 0 or edges[-1] > shape[0] or np.count_nonzero(edges[1:] < edges[:-1]):
        raise ValueError(f"offsets must start at 0, never fall, and stay within the {shape[0]} ids; they are {starts}")
    return edges
