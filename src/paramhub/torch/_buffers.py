"""A buffer of a worker's model, beside its copy on the servers.

A buffer is a tensor there, which the workers that wrote it average. One that float32 cannot hold, or that changes its
shape, has its bytes in the table `NAME.exact` instead. From then on it is not averaged: the lowest rank's wins.
"""

from typing import Any

import numpy as np
import safetensors.torch
import torch

from paramhub import rules
from paramhub._client.adapter import WorkerAdapter, read_part
from paramhub._client.table import Table
from paramhub._client.tensor import Tensor
from paramhub._client.whole import Arrays, Replacement
from paramhub._client.worker import Worker
from paramhub._core.spec import EXACT, TableSpec, TensorSpec
from paramhub._store.arrays import Floats
from paramhub.init import Zeros
from paramhub.torch._contents import Attribute
from paramhub.torch._host import checksum, fits_float32, to_host

_DIM = 64


class SharedBuffer:
    """Only a buffer that was written is pushed, so that constants cost no bytes and averaging cannot round them."""

    def __init__(self, worker: Worker, name: str, attribute: Attribute) -> None:
        self.name, self.attribute, self.replaced = name, attribute, False
        self._worker, self._adapter = worker, WorkerAdapter(worker)
        self.tensor: Tensor | None = None  # while it is averaged
        self.pulled = torch.empty(0)  # that tensor's values as last pulled, on the host
        self._table: Table | None = None
        self._checksum: int | None = None  # of the bytes that the table has
        self._seen: tuple[torch.Tensor | None, int] = None, 0
        values = attribute.get()
        self._own = None if values is None else values.detach().to("cpu", copy=True)  # for `restore_own`

    def declare(self) -> None:
        """Opens it on the servers, or creates it with this model's values."""
        values, found = self._values(), self._adapter.find(self.name)
        if values is None or self.open_exact():
            return
        if (
            isinstance(found, TensorSpec)
            and found.shape == values.shape
            and (found.rule.replaces or not found.rule.code)
        ):
            self.tensor = self._worker.tensor(self.name, rule=rules.Replace())
        elif not found and fits_float32(values):
            self.tensor = self._worker.tensor(self.name, _on_host(values).numpy(), rules.Replace())
        else:
            self._make_exact(values)
        self.pulled = _on_host(values) if self.tensor else self.pulled

    def open_exact(self) -> bool:
        """Goes over to the table of its bytes, if any worker has made one."""
        if not self._table and self._adapter.find(self.name + EXACT):
            self._table, self.tensor = self._worker.table(self.name + EXACT, _DIM, rules.Add()), None
        return bool(self._table)

    def is_spoiled(self) -> bool:
        """Whether it has got NaN or infinity, as a running mean does in a forward pass that overflows."""
        values = self._values()
        return bool(self.tensor) and values is not None and values.is_floating_point() and not values.isfinite().all()

    def to_push(self) -> torch.Tensor | None:
        """The buffer, if it is averaged and was written. BatchNorm's kernel counts no version, so values count too."""
        values, (seen, version) = self._values(), self._seen
        if not self.tensor or values is None or not self._can_average(values):
            return None
        return values if values is not seen or _version(values) != version or self._differs(values) else None

    def written(self, also_averaged: bool) -> Replacement | None:
        """New values that no push takes along. With `also_averaged`, no push follows."""
        if (values := self._values()) is None or self.replaced:
            return None
        if self.tensor and self._can_average(values):
            differs = also_averaged and self._differs(values)
            return (
                Replacement(self._adapter.current(self.name), "values", Arrays(_on_host(values).numpy()))
                if differs
                else None
            )
        if not self._table:
            self._make_exact(values)
        rows = _encode(values)
        if checksum(rows.values) == self._checksum:
            return None
        return Replacement(self._adapter.current(self.name + EXACT), "values", rows)

    def mark_sent(self) -> None:
        if (values := self._values()) is not None and self._table:
            self._checksum = checksum(_encode(values).values)
        elif values is not None:
            self.pulled = _on_host(values)

    def take_pulled(self) -> None:
        """Gives an averaged buffer the values of `pulled`."""
        if (values := self._values()) is not None and self.tensor:
            if values.shape != self.pulled.shape or self._differs(values):
                put(self.attribute, self._pulled_like(values))
            self._seen = self.attribute.get(), _version(self.attribute.get())

    def has_changed(self) -> bool:
        if (values := self._values()) is None or self.replaced:
            return False
        if self.tensor:
            return values.shape != self.pulled.shape or self._differs(values)
        return checksum(_encode(values).values) != self._checksum

    def current(self) -> Floats:
        """A copy of an averaged buffer's values."""
        values = self._values()
        return (self.pulled if values is None or values.shape != self.pulled.shape else _on_host(values)).numpy().copy()

    def rebase(self, pulled: torch.Tensor) -> None:
        """Notes the servers' values, and leaves the buffer as it is."""
        self.pulled = pulled

    def shift(self, amount: torch.Tensor) -> None:
        if (values := self._values()) is not None and values.shape == amount.shape:
            put(self.attribute, values + (amount if values.is_floating_point() else amount.round()).to(values))

    def pull_exact(self) -> None:
        if self._table and self._values() is not None:
            put(self.attribute, read_exact(self._table))
            self.mark_sent()

    def restore_own(self) -> None:
        if self._own is not None and not self.written(also_averaged=True):
            put(self.attribute, self._own)

    def forget_own(self) -> None:
        self._own = None

    def _values(self) -> torch.Tensor | None:
        values = self.attribute.get()
        return None if values is None or values.is_meta or values.layout != torch.strided else values

    def _make_exact(self, values: torch.Tensor) -> None:
        rule = rules.Add()
        spec = TableSpec(self.name + EXACT, _DIM, rule._spec, "sum", Zeros()._spec(), 0)
        self._adapter.create(spec, rule, _encode(values), replace=False)
        self.open_exact()

    def _can_average(self, values: torch.Tensor) -> bool:
        return values.shape == self.pulled.shape and fits_float32(values)

    def _differs(self, values: torch.Tensor) -> bool:
        return not torch.equal(
            _on_host(values), self.pulled if values.dtype is torch.float64 else _on_host(self._pulled_like(values))
        )

    def _pulled_like(self, values: torch.Tensor) -> torch.Tensor:
        return (self.pulled if values.is_floating_point() else self.pulled.round()).to(values.dtype)


def read_exact(table: Any) -> torch.Tensor:
    """The buffer whose bytes a table has."""
    words = read_part(table, "values")[0].values.astype("<u2").reshape(-1)
    return safetensors.torch.load(words[4:].tobytes()[: words[:4].view("<u8").item()])["buffer"]


def put(attribute: Attribute, new: torch.Tensor) -> None:
    """Gives a buffer these values, in place if it has their shape."""
    values = attribute.get()
    assert values is not None
    if values.shape != new.shape:
        values.data = new.to(values, copy=True)
    elif not torch.equal(values.cpu(), new.to("cpu", values.dtype)):  # A constant may be a view that takes no write.
        with torch.inference_mode(values.is_inference()):
            values.detach().copy_(new)


def _encode(values: torch.Tensor) -> Arrays:
    """Rows of 16-bit numbers, which float32 holds exactly: the length of a safetensors file, and then that file."""
    data = safetensors.torch.save({"buffer": values.detach().to("cpu", copy=True).contiguous()})
    data = len(data).to_bytes(8, "little") + data + bytes(-(len(data) + 8) % (2 * _DIM))
    rows = np.frombuffer(data, "<u2").astype(np.float32).reshape(-1, _DIM)
    return Arrays(rows, np.arange(len(rows)))


def _on_host(values: torch.Tensor) -> torch.Tensor:
    """Always a copy, since a tensor whose memory NumPy has seen can never be resized."""
    return torch.from_numpy(to_host(values.detach().to("cpu", torch.float32, copy=True).contiguous()))


def _version(values: torch.Tensor | None) -> int:
    """A tensor that was made under `inference_mode` has no version counter."""
    return 0 if values is None or values.is_inference() else values._version
