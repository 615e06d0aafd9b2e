"""What all models and optimisers of one worker have in common: the names in use, and the way to change the servers."""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from paramhub._client.adapter import WorkerAdapter
from paramhub._client.whole import Replacement
from paramhub._client.worker import Worker
from paramhub._core.spec import Change
from paramhub.torch._buffers import SharedBuffer
from paramhub.torch._host import checksum, pull_into
from paramhub.torch._shared import Shared, SharedTable, SharedTensor

if TYPE_CHECKING:
    from paramhub.torch._modes import Mode

Part = Shared | SharedBuffer


class Write(NamedTuple):
    """What the user has changed in a part of a model or, with None, in an optimiser's state."""

    part: Part | None
    replacements: Sequence[Replacement]


_registries: weakref.WeakValueDictionary[int, "Registry"] = weakref.WeakValueDictionary()  # by the `id` of the worker


class Registry:
    """It lives until the worker leaves, and then sends what the models still hold.

    A worker that was restarted runs its set-up code again, while the servers have trained on. Until its first step it
    is `resuming`, and what it loads or writes then is dropped, unless that is further along than the servers are.
    """

    def __init__(self, worker: Worker) -> None:
        self.worker, self.adapter = worker, (adapter := WorkerAdapter(worker))
        self.parts: dict[str, Part] = {}
        self.modes: list[Mode] = []
        self.has_stepped = False
        self.resuming = adapter.restarted and bool(worker.steps or (worker.size > 1 and adapter.latest_round()))
        if self.resuming:
            _WatchForTraining(self)
        adapter.before_leaving(self._leave)
        adapter.around_saved(self._around_saved)

    @classmethod
    def of(cls, worker: Worker) -> "Registry":
        return _registries.get(id(worker)) or _registries.setdefault(id(worker), cls(worker))

    @contextlib.contextmanager
    def _around_saved(self, loading: bool) -> Iterator[None]:
        """A save has all that the models hold. After a load they have its values, and keep their present settings."""
        modes = [mode for mode in self.modes if mode.is_in_use]
        for mode in modes:
            mode.flush()
        shared = [part for part in self.parts.values() if isinstance(part, Shared) and not part.replaced]
        rules = {part: part.spec.rule for part in shared} if loading else {}
        yield
        for part, rule in rules.items():
            if (part.spec.rule.code, part.spec.rule.slots) == (rule.code, rule.slots):
                self.adapter.configure(part.name, Change(rule.settings, notes=rule.notes))
            elif claim := part.state_owner:  # It was saved under another optimiser, so this one starts afresh.
                part.state_owner, claim.has_state, claim.sent, claim.options = None, False, None, None
        for mode in modes if loading else ():
            mode.sync.refresh()

    def together(self, offers: dict[str, int], act: Callable[[list[str]], None], everyone: bool = False) -> set[str]:
        """Has each change made once, by the lowest rank that offers it, while no worker reads the model.

        `act` gets the keys that fall to this worker, and those are returned.
        """
        return self._together(offers, act, everyone, lambda _: None)

    def send(self, writes: Sequence[Write], wait: bool, must_agree: bool = False) -> None:
        """Makes these the servers' values and state. With `wait`, a worker under BSP lets the others read first.

        Of the workers that write the same parameter, the lowest rank wins, unless they `must_agree`.
        """
        if not writes:
            return
        by_key = {f"{each.part} {each.spec.name}": each for write in writes for each in write.replacements}
        if not (wait and self.adapter.config.in_lockstep and self.worker.size > 1):
            self.adapter.replace(list(by_key.values()))
            lost = set()
        else:
            offers = {key: checksum(*each.arrays, each.rounds) for key, each in by_key.items()}
            checked = [f"values {part.name}" for part, _ in writes if must_agree and isinstance(part, Shared)]
            won = self._together(
                offers,
                lambda keys: self.adapter.replace([by_key[key] for key in keys]),
                False,
                lambda met: _require_agreement(checked, met),
            )
            lost = {each.spec.name for key, each in by_key.items() if key not in won and each.part == "values"}
        for part, _ in writes:
            if part:
                part.mark_sent()
        self.pull(part for part, its in writes if part and its[0].spec.name in lost)

    def pull(self, parts: Iterable[Part]) -> None:
        """Gives these the servers' values. A tensor between two rounds of local steps is left as it is."""
        parts = list(parts)
        tensors, buffers = self.to_pull(parts)
        handles = [each.tensor for each in tensors] + [each.tensor for each in buffers if each.tensor]
        targets = [each.values for each in tensors] + [each.pulled for each in buffers]
        pull_into(handles, targets, [each.view for each in tensors])
        for tensor in tensors:
            tensor.mark_sent()
        for buffer in buffers:
            buffer.take_pulled()
        for part in parts:
            if isinstance(part, SharedTable) and part.rows.held and not part.rows.has_local_steps:
                part.rows.take_source()
            elif isinstance(part, SharedBuffer):
                part.pull_exact()

    @staticmethod
    def to_pull(parts: Sequence[Part]) -> tuple[list[SharedTensor], list[SharedBuffer]]:
        """Those of the parts that are tensors on the servers, and may be pulled now."""
        tensors = [each for each in parts if isinstance(each, SharedTensor) and each.start is None]
        return tensors, [each for each in parts if isinstance(each, SharedBuffer) and each.tensor]

    def begin_training(self) -> None:
        """Call it at the start of each step."""
        if not self.has_stepped:
            if names := self.adapter.unclaimed():
                warn(
                    f"the cluster has loaded {listed(names)}, which no worker has declared; if the model has those "
                    "under other names now, they start afresh. Rename them with cluster.load(path, names={old: new})"
                )
            self.settle_set_up(after_forward=True)
            self.has_stepped, self.resuming = True, False

    def settle_set_up(self, after_forward: bool = False) -> None:
        """Decides what becomes of the state dicts and other writes of a worker that is resuming.

        `after_forward`, a buffer that differs from the servers' is no such write, unless parameters were written too.
        """
        if not self.resuming:
            return
        if any(mode.checkpoints.is_ahead() for mode in self.modes):
            self.resuming = False
            for mode in self.modes:
                mode.settings.resumed = False
        for mode in self.modes:
            mode.checkpoints.settle(keep=not self.resuming)
        if not self.resuming:
            return
        parts = [part for part in self.parts.values() if not part.replaced]
        written = [part for part in parts if isinstance(part, Shared) and part.written(thorough=True)]
        before = [_digest(part) for part in written]
        self.pull(parts if written or not after_forward else ())
        if names := [part.name for part, old in zip(written, before, strict=True) if _digest(part) != old]:
            warn(
                f"the values that were loaded into {listed(names)} are ignored, as this worker was restarted or its "
                "job has resumed: it goes on from the servers' values"
            )

    def _together(
        self,
        offers: dict[str, int],
        act: Callable[[list[str]], None],
        everyone: bool,
        check: Callable[[dict[int, dict[str, int]]], None],
    ) -> set[str]:
        if self.worker.size == 1:
            act(list(offers))
            return set(offers)
        done: set[str] = set()
        check(met := self.adapter.meet(offers, everyone))
        while True:
            leaders = {key: min(rank for rank in met if key in met[rank]) for key in offers}
            if mine := [key for key, rank in leaders.items() if rank == self.worker.rank and key not in done]:
                act(mine)
                done.update(mine)
            met = self.adapter.meet(offers)
            if all(key in met.get(rank, ()) for key, rank in leaders.items()):  # Else one died before it was done.
                return done

    def _leave(self) -> None:
        for mode in self.modes:
            mode.finish()
        tables = [part for part in self.parts.values() if isinstance(part, SharedTable)]
        if tables and self.adapter.is_in_driver:  # The program goes on, and may use its model without the cluster.
            self.pull(self.parts.values())
        for table in tables:
            table.rows.disconnect(
                f"the table {table.name!r} is on servers that its worker has left. Use or save the model before that, "
                "or fill it with paramhub.torch.load",
                keep=self.adapter.is_in_driver,
            )


class _WatchForTraining:
    """Settles a resuming worker's set-up before a forward pass, so that its first gradient is of the right weights."""

    def __init__(self, registry: Registry) -> None:
        self._registry, self._thread = registry, threading.get_ident()
        self._seen: object = None
        self._hook = register_module_forward_pre_hook(self._before_forward)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_forward(self, *_: object) -> None:
        if not self._registry.resuming or self._registry.adapter.has_left:
            self._hook.remove()
        elif threading.get_ident() == self._thread and torch.is_grad_enabled() and self._seen != self._versions():
            self._registry.settle_set_up()
            self._seen = self._versions()

    def _versions(self) -> list[int]:
        parts = self._registry.parts.values()
        tables = [id(part.rows.held) for part in parts if isinstance(part, SharedTable) and part.rows.was_loaded]
        return tables + [part.values._version for part in parts if isinstance(part, SharedTensor)]


def _require_agreement(keys: list[str], met: dict[int, dict[str, int]]) -> None:
    if names := [key.partition(" ")[2] for key in keys if len({each[key] for each in met.values() if key in each}) > 1]:
        raise RuntimeError(
            f"the workers have written different values into {listed(names)}, as a forward pass that changes its "
            "weights does, so their models differ. Write the same values on every worker, or call "
            "optimizer.flush() after the write to make the lowest rank's count"
        )


def _digest(part: Shared) -> int:
    if isinstance(part, SharedTable):
        ids, weight, _ = part.rows.copy()
        return checksum(ids, weight)
    return checksum(part.values)


def listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def warn(text: str) -> None:
    warnings.warn(text, RuntimeWarning, stacklevel=2)
