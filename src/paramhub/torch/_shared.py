"""A parameter of a worker's model, beside its tensor or table on the servers."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from msgspec import structs

from paramhub._client import whole
from paramhub._client.adapter import WorkerAdapter, are_joined, read_part
from paramhub._client.table import Table
from paramhub._client.tensor import Tensor
from paramhub._client.whole import Arrays, Replacement
from paramhub._client.worker import Worker
from paramhub._core.rule import Rule
from paramhub._core.spec import Spec, TableSpec, TensorSpec
from paramhub.torch._contents import Attribute
from paramhub.torch._host import HostView, checksum, checksum_of_flat, to_host
from paramhub.torch._load_watch import LoadWatch
from paramhub.torch._parameter import TableParameter
from paramhub.torch._rows import Held

if TYPE_CHECKING:
    from paramhub.torch._claims import Claim


class Shared(ABC):
    """Notices what the user writes into a parameter. All optimisers of one worker use the same object for it."""

    def __init__(self, worker: Worker, name: str, values: torch.Tensor, attribute: Attribute) -> None:
        self.name, self.values, self.attribute = name, values, attribute
        self._worker, self._adapter = worker, WorkerAdapter(worker)
        self.generation = 0  # counts the optimisers and models that have started it afresh
        self.claimant: Claim | None = None  # of the last optimiser that was given it
        self.state_owner: Claim | None = None  # of the optimiser whose state the servers have
        self.replaced = False  # whether a new model has taken its name

    @property
    def spec(self) -> Spec:
        return self._adapter.current(self.name)

    @property
    @abstractmethod
    def handle(self) -> Table | Tensor: ...

    @abstractmethod
    def declare(self, rule: Rule | None, bits: int | None) -> None:
        """Opens it, and checks it against the servers'. With a `rule`, it creates it or declares those settings."""

    @abstractmethod
    def create(self, rule: Rule, bits: int | None, replace: bool) -> None:
        """Creates it on the servers with this model's values."""

    @abstractmethod
    def restart(self, rule: Rule) -> None:
        """Gives it a rule with fresh state, and keeps the servers' values."""

    @abstractmethod
    def reopen(self) -> None:
        """Call it after any worker has replaced or restarted it."""

    @abstractmethod
    def written(self, thorough: bool) -> Replacement | None:
        """What the user has written into it since it had the servers' values, if anything."""

    @abstractmethod
    def snapshot(self) -> Replacement:
        """What gives the servers the values that it has now."""

    @abstractmethod
    def mark_sent(self) -> None: ...

    @abstractmethod
    def restore_own(self) -> None:
        """Gives it the values again that it had before it first took the servers', unless it was written since."""

    @abstractmethod
    def forget_own(self) -> None: ...


class SharedTensor(Shared):
    tensor: Tensor

    def __init__(
        self, worker: Worker, name: str, values: torch.Tensor, attribute: Attribute, secure_range: float | None
    ) -> None:
        super().__init__(worker, name, values, attribute)
        self.secure_range = secure_range
        self.start: torch.Tensor | None = None  # the values before the local steps that have not been pushed yet
        self.loads: LoadWatch | None = None  # during those steps
        self.own: torch.Tensor | None = values.detach().to("cpu", copy=True)  # for `restore_own`
        self.view = HostView()
        self._checksum: int | None = None
        self._seen = -1, values.dtype  # the version counter and the type that go with the checksum

    @property
    def handle(self) -> Tensor:
        return self.tensor

    def declare(self, rule: Rule | None, bits: int | None) -> None:
        self.tensor = self._worker.tensor(
            self.name,
            to_host(self.values),
            rule,
            bits=bits,
            secure=bool(self.secure_range),
            secure_range=self.secure_range,
        )

    def create(self, rule: Rule, bits: int | None, replace: bool) -> None:
        shape, reduce = tuple(self.values.shape), rule._kind.traits.reduce
        spec = TensorSpec(self.name, shape, rule._spec, reduce, bits or 32, self.secure_range)  # type: ignore[arg-type]
        self._adapter.create(spec, rule, Arrays(to_host(self.values)), replace)
        self.own = None

    def restart(self, rule: Rule) -> None:
        old = self.spec
        new = structs.replace(old, rule=rule._spec, reduce=rule._kind.traits.reduce)
        values = None if new.layout == old.layout else read_part(self.tensor, "values")[0]
        self._adapter.create(new, rule, values, replace=True)

    def reopen(self) -> None:
        self.tensor = self._adapter.reopen(self.name)

    def begin_local_steps(self) -> None:
        self.start = self.values.detach().to("cpu", torch.float32, copy=True)
        self.loads = LoadWatch(self.attribute.module, self.values)

    def end_local_steps(self) -> torch.Tensor | None:
        """Returns the values from before them."""
        if self.loads:
            self.loads.remove()
        start, self.start, self.loads = self.start, None, None
        return start

    def rebase(self, pulled: torch.Tensor) -> None:
        """Makes the servers' new values the start of the local steps, and leaves the parameter as it is."""
        if self.start is not None:
            self.start, self._checksum = pulled, checksum(pulled.to(self.values.dtype))

    def shift(self, amount: torch.Tensor) -> None:
        self.values.detach().add_(amount.to(self.values.device))

    def follow_module(self) -> None:
        """Takes up a new tensor that the module has got, as from `load_state_dict(assign=True)`."""
        current = self.attribute.get()
        if type(current) is type(self.values) and current is not self.values and current.shape == self.values.shape:
            self.values, self._seen = current, (-1, current.dtype)

    def written(self, thorough: bool) -> Replacement | None:
        """A write through `.data` leaves no trace in torch's version counter, so a checksum decides.

        Frozen parameters may be most of a large model, so for them the counter is trusted unless `thorough`.
        """
        values, (version, dtype) = self.values, self._seen
        if self._checksum is None or self.start is not None or values.is_meta:
            return None
        if values.dtype is not dtype and values._version == version:  # It was only converted, as by `model.half()`.
            self.mark_sent()
        suspect = thorough or values.requires_grad or values._version != version
        if not suspect or self._current_checksum() == self._checksum:
            return None
        if values.shape != self.tensor.shape:
            raise ValueError(
                f"{self.name!r} has the shape {self.tensor.shape} on the servers, but was given data of shape "
                f"{tuple(values.shape)}; assign a new nn.Parameter to its module instead"
            )
        new = to_host(values)
        if self.spec.bits < 32 or values.element_size() < 4:  # The servers keep their exact values of the others.
            unchanged = new == to_host(torch.from_numpy(self.tensor.pull()).to(values.dtype))
            new = np.where(unchanged, read_part(self.tensor, "values")[0].values.reshape(new.shape), new)
        return Replacement(self.spec, "values", Arrays(new))

    def snapshot(self) -> Replacement:
        return Replacement(self.spec, "values", Arrays(to_host(self.values).copy()))

    def mark_sent(self) -> None:
        values = self.values
        self._checksum, self._seen = self._current_checksum(), (values._version, values.dtype)

    def restore_own(self) -> None:
        if self.own is not None and not self.written(thorough=True):
            self.values.detach().copy_(self.own)

    def forget_own(self) -> None:
        self.own = None

    def _current_checksum(self) -> int:
        return checksum(self.values) if (flat := self.view.of(self.values)) is None else checksum_of_flat(flat)


class SharedTable(Shared):
    table: Table

    def __init__(self, worker: Worker, name: str, values: TableParameter, attribute: Attribute) -> None:
        super().__init__(worker, name, values, attribute)
        self.parameter, self.rows, self.rule = values, values.rows, values.rows.declaration.rule
        self._own: Held | None = self.rows.held if self.rows.was_loaded else None
        self.factor: float | None = 1.0  # by which a schedule has scaled the rate of its own rule, if that is known
        self._rates: tuple[Any, Any] = None, None  # that rate before and after

    @property
    def handle(self) -> Table:
        return self.table

    def declare(self, rule: Rule | None, bits: int | None) -> None:
        declared = self.rows.declaration
        self.table = self._worker.table(self.name, declared.dim, rule, declared.init, **declared.options)
        if not (self.rows.source and are_joined(self.rows.source, self.table)):
            self.rows.connect(self.table)
        if self.rule:
            self._rates = self.rule._spec.settings.get("lr"), self.spec.rule.settings.get("lr")

    def scale_rate(self, factor: float) -> None:
        if factor != self.factor and (current := self.spec.rule.settings.get("lr")) is not None:
            rate: Any = self._rates[0] if current == self._rates[1] else current  # The user may have configured it.
            self.table.configure(lr=rate * factor)
            self.factor, self._rates = factor, (rate, self.spec.rule.settings["lr"])

    def create(self, rule: Rule, bits: int | None, replace: bool) -> None:
        declared, rows = self.rows.declaration, self.rows
        reduce, seed = rule._kind.traits.reduce, self._adapter.config.seed
        spec = TableSpec(self.name, rows.dim, rule._spec, reduce, declared.init._spec(), seed, **declared.options)
        held = rows.held if rows.held and rows.held.base is None else rows.copy() if rows.source else None
        first = Arrays(to_host(held.weight), held.ids) if held else Arrays(to_host(rows.like), whole.NO_IDS)
        self._adapter.create(spec, rule, first, replace)
        self._own = None

    def restart(self, rule: Rule) -> None:
        new = structs.replace(self.spec, rule=rule._spec, reduce=rule._kind.traits.reduce)
        self._adapter.create(new, rule, None, replace=True)

    def reopen(self) -> None:
        self.table = self._adapter.reopen(self.name)

    def written(self, thorough: bool) -> Replacement | None:
        return None if self.replaced or not self.rows.is_written() else self.snapshot()

    def snapshot(self) -> Replacement:
        held = self.rows.held
        ids, weight, _ = held if held and held.base is None else self.rows.copy()
        return Replacement(self.spec, "values", Arrays(to_host(weight), ids))

    def mark_sent(self) -> None:
        self.rows.take_source()

    def restore_own(self) -> None:
        if self._own and not self.rows.is_written():
            self.rows.replace(self._own.ids, self._own.weight)

    def forget_own(self) -> None:
        self._own = None
