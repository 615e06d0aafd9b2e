"""Between torch's tensors, of any device, type and layout, and the float32 arrays that servers take and give."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
import xxhash

from paramhub._client import adapter
from paramhub._client.tensor import Tensor
from paramhub._store.arrays import Floats

_PLAIN = torch.Tensor, torch.nn.Parameter


def to_host(values: torch.Tensor) -> Floats:
    """The values as an array, which shares their memory where it can."""
    if _is_plain(values) and _is_float32_on_host(values):  # This is several times as quick as `force`.
        return (values.detach() if values.requires_grad else values).numpy()
    if type(values) not in _PLAIN or values.layout is not torch.strided:
        values = values.to_dense()
    return values.float().numpy(force=True)


def from_host(array: Floats, like: torch.Tensor) -> torch.Tensor:
    """A tensor of the type and device of `like`, which shares the array's memory where it can."""
    values = torch.from_numpy(array)
    return values if _is_float32_on_host(like) else values.to(like)


class HostView:
    """Keeps a tensor's memory as a flat array, since making that anew takes longer than reading a small tensor."""

    def __init__(self) -> None:
        self._flat: Floats | None = None  # It keeps the memory, so no other tensor gets its address.
        self._address = 0

    def of(self, values: torch.Tensor) -> Floats | None:
        """None unless the tensor's values lie on the host as consecutive float32s."""
        if not (_is_plain(values) and _is_float32_on_host(values) and values.is_contiguous()):
            self._flat = None
        elif self._flat is None or values.data_ptr() != self._address or values.numel() != len(self._flat):
            self._flat, self._address = values.detach().numpy().reshape(-1), values.data_ptr()
        return self._flat


def pull_into(tensors: Sequence[Tensor], targets: Sequence[torch.Tensor], views: Sequence[HostView] = ()) -> None:
    """Overwrites each target with its tensor's values, in a few messages for them all. The first may have `views`."""
    own = [(view or HostView()).of(target) for target, view in itertools.zip_longest(targets, views)]
    landings = [
        np.empty(target.numel(), np.float32) if flat is None else flat
        for target, flat in zip(targets, own, strict=True)
    ]
    adapter.pull_into(tensors, landings)
    for target, flat, landing in zip(targets, own, landings, strict=True):
        if flat is None:
            values = torch.from_numpy(landing).view(target.shape)
            target.detach().copy_(values if target.is_floating_point() else values.round())
    torch.autograd.graph.increment_version(targets)  # so that autograd refuses a graph that saw the old values


def fits_float32(values: torch.Tensor) -> bool:
    """Whether servers can hold these values: they are finite, and float32 does not round away their units."""
    if values.is_complex() or values.layout != torch.strided:
        return False
    is_narrow = values.is_floating_point() and values.element_size() <= 4
    return bool(values.isfinite().all() if is_narrow else (values.float().abs() < 2**24).all())


def checksum_of_flat(values: Floats) -> int:
    """The `checksum` of one flat array."""
    return xxhash.xxh3_64_intdigest(values.data) >> 1


def checksum(*items: torch.Tensor | np.ndarray | int) -> int:
    """It is the same on every device, so a move does not look like a write."""
    state = xxhash.xxh3_64()
    for each in items:
        state.update(np.ascontiguousarray(to_host(each) if isinstance(each, torch.Tensor) else each).reshape(-1).data)
    return state.intdigest() >> 1


def _is_plain(values: torch.Tensor) -> bool:
    return type(values) in _PLAIN and values.layout is torch.strided and not values.is_neg()


def _is_float32_on_host(values: torch.Tensor) -> bool:
    return values.dtype is torch.float32 and values.is_cpu
