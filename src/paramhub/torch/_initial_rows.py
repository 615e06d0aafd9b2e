"""A table's initial rows in torch's own operators, for a frozen model. They have the bits of `_store/initial.py`."""

import torch
from torch import nn

from paramhub._core.spec import TableSpec
from paramhub._store.initial import Initial

_GOLDEN = 0x9E3779B97F4A7C15


class InitialRows(nn.Module):
    """ONNX has no shift of signed integers and torch no arithmetic of unsigned ones, so the hash works on int64."""

    key: torch.Tensor
    steps: torch.Tensor
    knots: torch.Tensor
    rounding: torch.dtype | None = None  # the type of a 16-bit table

    def __init__(self, spec: TableSpec) -> None:
        super().__init__()
        initial, self.dim = Initial(spec), spec.dim
        self.rounding = {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(spec.dtype)
        steps = [_signed((word + 1) * _GOLDEN) for word in range((spec.dim + 1) // 2)]
        self.register_buffer("key", torch.tensor(_signed(int(initial._key))), persistent=False)
        self.register_buffer("steps", torch.tensor(steps), persistent=False)
        self.register_buffer("knots", torch.tensor(initial._knots), persistent=False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """The rows of flat ids."""
        rows = self._unrounded(ids)
        return rows if self.rounding is None else rows.to(self.rounding).to(rows.dtype)

    def _unrounded(self, ids: torch.Tensor) -> torch.Tensor:
        if len(self.knots) == 1:
            return self.knots.expand(ids.shape[0], self.dim)
        hashes = _mix(_mix(ids ^ self.key).unsqueeze(1) + self.steps)
        bits = torch.stack([hashes & 0xFFFFFFFF, _shifted(hashes, 32)], 2).flatten(1)[:, : self.dim]
        piece, along = bits & (len(self.knots) - 2), (_shifted(bits, 12).float() * 2**-20).to(self.knots.dtype)
        return self.knots[piece] + along * (self.knots[piece + 1] - self.knots[piece])


def _mix(value: torch.Tensor) -> torch.Tensor:
    value = (value ^ _shifted(value, 30)) * _signed(0xBF58476D1CE4E5B9)
    value = (value ^ _shifted(value, 27)) * _signed(0x94D049BB133111EB)
    return value ^ _shifted(value, 31)


def _shifted(value: torch.Tensor, bits: int) -> torch.Tensor:
    """The unsigned shift to the right. The division is exact, since the low bits are cleared first."""
    return torch.floor_divide(value & -(1 << bits), 1 << bits) & ((1 << (64 - bits)) - 1)


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63
