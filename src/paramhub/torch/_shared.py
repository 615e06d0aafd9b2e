"""A parameter or buffer of a worker's model, beside its tensor on the servers."""

import numpy as np
import torch
import xxhash

from paramhub._client.tensor import Tensor
from paramhub.torch._contents import Attribute
from paramhub.torch._host import fits_float32, to_host


class SharedParameter:
    """Notices what the user writes into the parameter. All optimisers of one worker use the same object for it."""

    def __init__(self, values: torch.Tensor, attribute: Attribute, tensor: Tensor) -> None:
        self.values, self.attribute, self.tensor = values, attribute, tensor
        self.start: torch.Tensor | None = None  # the values before the local steps that have not been pushed yet
        self._checksum: int | None = None
        self._version = 0

    def remember(self) -> None:
        """Notes that the parameter now has the servers' values."""
        self._checksum, self._version = _checksum(self.values), self.values._version

    def follow_module(self) -> None:
        """Takes up a new tensor that the module has got, as from `load_state_dict(assign=True)`."""
        if (current := self.attribute.get()) is not self.values and current is not None:
            self.values, self._version = current, -1

    def was_written(self, thorough: bool) -> bool:
        """Whether the values differ from those remembered, for another reason than local steps.

        A write through `.data` leaves no trace in torch's version counter, so a checksum decides. Frozen parameters
        may be most of a large model, so for them the counter is trusted unless `thorough`.
        """
        values = self.values
        if self._checksum is None or self.start is not None or values.is_meta:
            return False
        suspect = thorough or values.requires_grad or values._version != self._version
        return suspect and _checksum(values) != self._checksum


class SharedBuffer:
    """Only a buffer that was written is pushed, so that constants cost no bytes and averaging cannot round them."""

    def __init__(self, values: torch.Tensor, attribute: Attribute, tensor: Tensor) -> None:
        self.attribute, self.tensor = attribute, tensor
        self.pulled = torch.from_numpy(to_host(values).copy())  # the servers' values as last pulled, on the host
        self._seen = values, _version(values)

    def changed_values(self) -> torch.Tensor | None:
        """The buffer, if it differs from the servers' values."""
        values = self._shareable()
        return None if values is None or torch.equal(values, self._pulled_like(values)) else values

    def written_values(self) -> torch.Tensor | None:
        """The buffer, if it was written at all. BatchNorm's kernel counts no version, so values are compared too."""
        values, (seen, version) = self._shareable(), self._seen
        return values if values is not seen or _version(seen) != version else self.changed_values()

    def take_pulled(self) -> None:
        if (values := self.changed_values()) is not None:
            with torch.inference_mode(values.is_inference()):
                values.detach().copy_(self._pulled_like(values))
        if (values := self.attribute.get()) is not None:
            self._seen = values, _version(values)

    def _pulled_like(self, values: torch.Tensor) -> torch.Tensor:
        return (self.pulled if values.is_floating_point() else self.pulled.round()).to(values)

    def _shareable(self) -> torch.Tensor | None:
        """A buffer that has changed its shape, or a counter that has outgrown float32, stays the worker's own."""
        values = self.attribute.get()
        if values is None or values.is_meta or values.shape != self.pulled.shape:
            return None
        return values if values.is_floating_point() or fits_float32(values) else None


def _version(values: torch.Tensor) -> int:
    """A tensor that was made under `inference_mode` has no version counter."""
    return 0 if values.is_inference() else values._version


def _checksum(values: torch.Tensor) -> int:
    if values.is_cpu:
        return xxhash.xxh3_64_intdigest(np.ascontiguousarray(to_host(values)).data)
    return int(values.detach().float().view(torch.int32).sum())  # This is weaker, but needs no copy to the host.
