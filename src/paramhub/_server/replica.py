"""One partition on one server: its parameters, what is staged for them, and the rounds that apply it."""

import logging
import weakref
from collections.abc import Callable

import numpy as np
from msgspec import structs

from paramhub._core.errors import Failure
from paramhub._core.spec import Change, Spec, TableSpec
from paramhub._protocol import entries
from paramhub._protocol.base import StageKey
from paramhub._server.parameters import ParameterStore
from paramhub._server.staging import Staged, StagedStep
from paramhub._store.applying import Applied, Clip, PreparedRound, Remainder
from paramhub._store.arrays import Bytes, Ids
from paramhub._store.descriptor import MEAN
from paramhub._store.pager import Pager
from paramhub._store.pushes import Pushes, joined, tensor_pushes
from paramhub._store.shards import AnyShard
from paramhub._store.snapshot import Tracker
from paramhub._store.table import TableShard
from paramhub._store.tensor import TensorShard

_log = logging.getLogger("paramhub.server")


class Replica:
    def __init__(self, shard: int, shards: int, pager: Pager) -> None:
        self.parameters = ParameterStore(shard, shards, pager)
        self.staged: dict[StageKey, Staged] = {}
        self.tracker: Tracker | None = None  # of the changes that the next delta will hold
        self.before_update: Callable[[AnyShard, Ids], None] | None = None
        # What the last round has left to do, with all that must live until then:
        self._unfinished: tuple[list[Remainder], object] | None = None
        self._overflowed: weakref.WeakSet[AnyShard] = weakref.WeakSet()

    def prepare_round(self, round: entries.Round, now: int) -> PreparedRound | None:
        """Changes no parameter. It returns None if no step has pushed, and raises if a step is missing."""
        if round.unmasking:
            self._unmask(round)
        steps, weights = self._steps_of(round, now)
        clip = Clip(set(round.clipped), round.factor) if round.factor != 1 else None
        return self.parameters.plan(round.names).prepare(steps, weights, clip) if steps else None

    def apply_round(self, round: entries.Round, prepared: PreparedRound | None, now: int) -> Failure | None:
        """Returns what a rule raised. A lack of memory raises, as to go on would lose a step.

        It may leave the round `unfinished`.
        """
        applied = prepared.apply(now, self.before_update, defer=True) if prepared else Applied([], [], [])
        steps = [self.staged.pop(key, None) for key, _, _ in round.steps]
        self._unfinished = (applied.remainders, (prepared, steps)) if applied.remainders else None
        self._warn_of_overflow(applied.overflowed)
        failures = [_explained(shard, error, in_part) for shard, error, in_part in applied.failures]
        return failures[0] if failures else None

    @property
    def unfinished(self) -> bool:
        return self._unfinished is not None

    def finish_round(self) -> None:
        """Does what `apply_round` has left. Only one thread at a time may call it."""
        if self._unfinished:
            for remainder in self._unfinished[0]:
                self._warn_of_overflow(remainder.finish())
            self._unfinished = None

    def measure(self, round: entries.Round, now: int) -> dict[int, int]:
        """This shard's part of the squared norm of the gradients that the round clips."""
        prepared = self.prepare_round(round, now)
        return prepared.measure(set(round.clipped)) if prepared else {}

    def perform(self, key: StageKey, now: int) -> tuple[Failure | None, Bytes | None]:
        """Returns what the action raised, and a writing function's results."""
        if not callable(performance := self.staged.pop(key, None)):
            raise LookupError(f"the action at {now} was never staged here")
        try:
            return None, performance(now)
        except MemoryError:
            raise
        except Exception as error:
            return Failure.of(error), None

    def configure(self, changes: dict[str, Change]) -> None:
        for name, change in changes.items():
            if (shard := self.parameters.by_name.get(name)) is not None:
                shard.configure(change)
        self.parameters.forget_rules()

    def alter(self, spec: Spec, now: int) -> None:
        """With another decay, a table's rows are brought up to date and copied, as their layout may change."""
        shard = self.parameters.get(spec.name)
        if isinstance(shard, TableShard) and isinstance(spec, TableSpec) and spec.decay != shard.spec.decay:
            self.parameters.pager.adopt(copy := shard.like(structs.replace(shard.spec, decay=spec.decay)))
            copy.take_values(shard, with_state=True)
            self.parameters.install(shard := copy)
        shard.respecify(spec)  # type: ignore[arg-type]
        self.parameters.forget_lists()
        shard.enforce_limits() if isinstance(shard, TableShard) else shard.set_version(now)

    def track_changes(self, wanted: bool) -> None:
        """Starts anew, or stops."""
        if self.tracker:
            self.tracker.close()
        self.tracker = Tracker(self.parameters.by_name) if wanted else None

    def _warn_of_overflow(self, shards: list[AnyShard]) -> None:
        for shard in shards:
            if shard not in self._overflowed:
                self._overflowed.add(shard)
                _log.warning("%r has overflowed to infinity or NaN; its learning rate may be too high", shard.spec.name)

    def _unmask(self, round: entries.Round) -> None:
        """Gives the round's heaviest step one push for each secure tensor, which has the effect of all masked ones."""
        from paramhub._store.masks import unmask

        steps = [
            (weight, key, one) for key, weight, _ in round.steps if isinstance(one := self.staged.get(key), StagedStep)
        ]
        heaviest, key, step = max(steps, key=lambda each: each[0])
        pushes, owners = [step.pushes.tensors], list(step.owners)
        for each in () if step.has_sums else round.unmasking:
            shard = self.parameters.by_name.get(each.name)
            found = [(weight, *its.masked[each.name]) for weight, _, its in steps if each.name in its.masked]
            if found and isinstance(shard, TensorShard) and {len(push) for *_, push in found} == {len(shard.values)}:
                weights, handles, masked = zip(*found, strict=True)
                share = sum(weight / heaviest for weight in weights) if shard.descriptor["reduce"] == MEAN else 1
                owners.append(grads := unmask(masked, each.unit * share, each.streams, each.number, shard.start))
                pushes.append(tensor_pushes(handles[0], np.array([shard.address]), grads))
        self.staged[key] = StagedStep(Pushes(step.pushes.tables, joined(pushes)), owners, step.masked, has_sums=True)

    def _steps_of(self, round: entries.Round, now: int) -> tuple[list[Pushes], list[float]]:
        steps, weights = [], []
        for key, weight, is_staged in round.steps:
            if is_staged:
                if not isinstance(step := self.staged.get(key), StagedStep):
                    raise LookupError(f"the round at {now} has a step that was never staged here")
                steps.append(step.pushes)
                weights.append(weight)
        # A step that pushed nothing still has its share in the mean.
        return steps, weights + [weight for _, weight, is_staged in round.steps if weight and not is_staged]


def _explained(shard: AnyShard, error: Exception, in_part: bool) -> Failure:
    failure, name = Failure.of(error), shard.spec.name
    if not in_part:
        return structs.replace(
            failure, text=f"{failure.text}\n{name!r} is unchanged, but the rest of the round counts."
        )
    shard.partial_write = shard.partial_write or f"its rule raised an exception in its round {shard.t:,}"
    return structs.replace(failure, text=f"{failure.text}\n{shard.partial_write_report()}")
