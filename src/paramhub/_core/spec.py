"""What describes a parameter, on the wire and in a saved model. Decoding checks every bound."""

import math
import zlib
from typing import Annotated, Literal

from msgspec import Meta, Struct, field, structs

from paramhub._core import limits

BLOCK = 16384  # values in a tensor's block; a rule sees the same blocks on any number of servers
EXACT = ".exact"  # ends the name of a table that holds the bytes of a buffer, and so must never be rounded

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Name = Annotated[str, Meta(min_length=1, max_length=limits.NAME_LENGTH)]
Setting = bool | int | float | str | tuple[float, ...] | None
Reduce = Literal["mean", "sum"]
Placement = Literal["hash", "modulo"]
Bits = Literal[32, 16, 8, 4, 2, 1]
Dtype = Literal["float32", "bfloat16", "float16", "int8"]  # of a table's stored values; the last is only for serving
LARGEST: dict[Dtype, float] = {"bfloat16": 3.3895313892515355e38, "float16": 65504.0}


class Change(Struct, frozen=True, omit_defaults=True):
    """New values for some settings; or, with `code`, a new definition of the rule and all its settings."""

    settings: dict[str, Setting]
    code: str = ""
    notes: dict[Name, Count] = field(default_factory=dict)

    def then(self, later: "Change") -> "Change":
        settings = later.settings if later.code else self.settings | later.settings
        return Change(settings, later.code or self.code, self.notes | later.notes)


class RuleSpec(Struct, frozen=True, omit_defaults=True):
    """A rule by name. Its code is found through `paramhub._core.code`."""

    code: str
    settings: dict[str, Setting]
    slots: Annotated[int, Meta(ge=0, le=limits.SLOTS)]
    slot_width: Annotated[int, Meta(ge=1, le=limits.TENSOR_VALUES)] | None = None  # None: as wide as the row
    whole: bool = False
    replaces: bool = False  # the rule overwrites the old value, so a mean leaves out the steps that pushed nothing
    notes: dict[Name, Count] = field(default_factory=dict)  # what a training loop needs again after a restart

    @property
    def name(self) -> str:
        return self.code.partition("#")[0].rpartition(".")[2] or "no rule"

    def state_width(self, row_width: int) -> int:
        """Floats of state beside a row."""
        return self.slots * (self.slot_width or row_width)

    def changed(self, change: Change) -> "RuleSpec":
        merged = Change(self.settings, self.code, self.notes).then(change)
        return structs.replace(self, code=merged.code, settings=merged.settings, notes=merged.notes)

    def __str__(self) -> str:
        settings = ", ".join(f"{key}={value!r}" for key, value in self.settings.items())
        return f"{self.name}({settings})" if self.code else self.name


NO_RULE = RuleSpec("", {}, 0)  # of a parameter that was loaded without its state, until it is declared again


class InitSpec(Struct, frozen=True):
    """Initial values are `offset + scale * x`, with x standard normal or uniform in [0, 1)."""

    distribution: Literal["normal", "uniform"]
    offset: Annotated[float, Meta(ge=-limits.INITIAL_VALUE, le=limits.INITIAL_VALUE)]
    scale: Annotated[float, Meta(ge=0, le=2 * limits.INITIAL_VALUE)]


class Decay(Struct, frozen=True):
    """Regularisation of every stored row of a table, also of those that no step uses.

    In each of the table's rounds, after the rule, each value becomes `sign(w) * max(0, abs(w) * (1 - l2) - l1)`. The
    servers apply this when a row is next read or written, so a round costs only its own rows.

    Args:
        l2: The share of each value that a round takes away, from 0 to 1.
        l1: The amount by which a round moves each value towards zero.
    """

    l2: float = 0.0
    l1: float = 0.0

    def __post_init__(self) -> None:
        structs.force_setattr(self, "l2", limits.real("l2", self.l2, 0, 1))
        structs.force_setattr(self, "l1", limits.real("l1", self.l1, 0, limits.INITIAL_VALUE))


class TableSpec(Struct, frozen=True, tag="table", tag_field="kind"):
    name: Name
    dim: Annotated[int, Meta(ge=1, le=limits.DIM)]
    rule: RuleSpec
    reduce: Reduce
    init: InitSpec
    seed: Count
    placement: Placement = "hash"
    min_count: Annotated[int, Meta(ge=1, le=2**24)] = 1
    max_rows: Annotated[int, Meta(ge=1, le=2**63 - 1)] | None = None
    expire_after: Annotated[int, Meta(ge=1, le=limits.EXPIRY_ROUNDS)] | None = None
    bits: Literal[32, 16, 8] = 32
    dtype: Dtype = "float32"
    decay: Decay | None = None

    def __post_init__(self) -> None:
        if abs(self.init.offset) + 4 * self.init.scale > LARGEST.get(self.dtype, math.inf):
            raise ValueError(f"the initial values of table {self.name!r} are too large for {self.dtype}")
        if self.rule.whole:
            raise ValueError(f"table {self.name!r} cannot have {self.rule.name}: a rule with whole=True is for tensors")
        if (self.rule.slot_width or 1) > self.dim:
            raise ValueError(f"table {self.name!r} has a slot that is wider than its rows")

    @property
    def limits(self) -> tuple[int, int | None, int | None]:
        return self.min_count, self.max_rows, self.expire_after

    @property
    def layout(self) -> tuple[object, ...]:
        """What open handles and staged steps rely on."""
        return self.dim, self.placement

    def values_only(self) -> "TableSpec":
        """It keeps the decay, without which the stored rows could not be brought up to date."""
        return structs.replace(self, rule=NO_RULE, min_count=1, max_rows=None, expire_after=None, bits=32)

    def __str__(self) -> str:
        return f"a table of dim {self.dim} with {self.rule.name}"


class TensorSpec(Struct, frozen=True, tag="tensor", tag_field="kind"):
    name: Name
    shape: Annotated[tuple[Annotated[int, Meta(ge=0, le=limits.TENSOR_VALUES)], ...], Meta(max_length=64)]
    rule: RuleSpec
    reduce: Reduce
    bits: Bits = 32
    secure_range: Annotated[float, Meta(ge=1e-30, le=1e30)] | None = None  # None unless its pushes are masked

    def __post_init__(self) -> None:
        if self.size > limits.TENSOR_VALUES:
            raise ValueError(f"tensor {self.name!r} has {self.size:,} values; the limit is {limits.TENSOR_VALUES:,}")
        if self.secure_range and self.bits < 32:
            raise ValueError(f"tensor {self.name!r} cannot have bits={self.bits} with secure=True: masks need all 32")
        if not self.rule.whole and (self.rule.slot_width or 1) > BLOCK:
            raise ValueError(f"tensor {self.name!r} has a slot that is wider than its blocks")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def limits(self) -> tuple[int]:
        return (min(self.bits, 8),)

    @property
    def layout(self) -> tuple[object, ...]:
        """What open handles and staged steps rely on."""
        return self.shape, self.rule.whole

    @property
    def block(self) -> int:
        return max(self.size, 1) if self.rule.whole else BLOCK

    @property
    def turn(self) -> int:
        """Rotates the shards, so that small tensors do not all land on one.

        Tensors of one size are placed alike, so that a function finds their matching parts on one server. Those with a
        whole rule are spread by their names instead, as each is one server's work.
        """
        return zlib.crc32((self.name if self.rule.whole else str(self.size)).encode())

    def state_before(self, position: int) -> int:
        """Floats of state for the values before `position`, which is the start of a block or the end."""
        blocks, rest = divmod(position, self.block)
        return blocks * self.rule.state_width(self.block) + (self.rule.state_width(rest) if rest else 0)

    def values_only(self) -> "TensorSpec":
        return TensorSpec(self.name, self.shape, NO_RULE, self.reduce)

    def __str__(self) -> str:
        return f"a tensor of shape {self.shape} with {self.rule.name}"


Spec = TableSpec | TensorSpec
