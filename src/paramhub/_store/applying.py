"""Applies a round to any number of tables and tensors, in a few kernel calls.

`TableRound` and `TensorRound` each make jobs of the steps for all parameters of their kind. The compiled loop of each
rule then runs those jobs. Python sees a single shard only if that has hooks.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from paramhub._core.spec import BLOCK
from paramhub._store.arrays import Floats, Ids
from paramhub._store.clipping import sum_squares
from paramhub._store.cores import Pass
from paramhub._store.descriptor import Records
from paramhub._store.jobs import gradients
from paramhub._store.pushes import Pushes, tensor_pushes
from paramhub._store.shards import AnyShard
from paramhub._store.table import TableShard
from paramhub._store.table_round import TableRound
from paramhub._store.tensor import TensorShard
from paramhub._store.tensor_round import TensorRound
from paramhub._store.update import Update

_Round = TableRound | TensorRound
BeforeUpdate = Callable[[AnyShard, Ids], None]
_AS_IT_IS = np.empty(0)  # in place of the weights of a round whose one step needs no sum
_WORTH_DEFERRING = 2**21  # values


class Clip(NamedTuple):
    """The summed gradients of these parameters are multiplied by `factor`."""

    names: Collection[str]
    factor: float


class Remainder:
    """A rule's run over large tensors, which is left until the round counts as applied.

    It cannot be refused, and it is done piece by piece. So a reply takes the first values while the rest is updated.
    """

    def __init__(self, update: Update, jobs: Records, costs: Ids, tensors: Sequence[AnyShard]) -> None:
        self._jobs, self._tensors = jobs, [each for each in tensors if isinstance(each, TensorShard)]
        starts = (costs - costs[0]).tolist()
        self._pass: Pass[bool] = update.deferred(jobs, starts[-1])
        for tensor, (start, stop) in zip(self._tensors, itertools.pairwise(starts), strict=True):
            if start < stop:
                steps = (stop - start) // len(tensor.values)
                tensor.remainder = functools.partial(self._finish_values, start, steps, tensor.spec.block)

    def finish(self) -> list[AnyShard]:
        """Returns the tensors that have overflowed."""
        self._pass.run(in_order=True)
        for tensor in self._tensors:
            tensor.remainder = None
        return [self._tensors[number // TensorRound.JOBS_EACH] for number in self._jobs["overflowed"].nonzero()[0]]

    def _finish_values(self, first: int, steps: int, block: int, start: int, stop: int) -> None:
        """A block belongs to the part in which it begins."""
        self._pass.finish_span(first + start // block * block * steps, first + stop * steps)


class Applied(NamedTuple):
    failures: list[tuple[AnyShard, Exception, bool]]  # The flag says whether the shard was changed in part.
    overflowed: list[AnyShard]
    remainders: list[Remainder]


class _KindPlan:
    """The tables, or the tensors, of a `RoundPlan`. Those that share one call of a rule are adjacent."""

    def __init__(self, kind: type[_Round], members: list[tuple[AnyShard, int, Update]]) -> None:
        groups: dict[object, list[tuple[AnyShard, int]]] = {}
        for shard, handle, update in members:  # A user's rule runs apart, as it may raise.
            groups.setdefault(shard if update.may_raise else update, []).append((shard, handle))
        ordered = [each for group in groups.values() for each in group]
        self.kind, self.shards = kind, [shard for shard, _ in ordered]
        self.descriptors = np.array([shard.address for shard in self.shards], np.int64)
        self._narrow = any(isinstance(each, TableShard) and each.is_narrow for each in self.shards) or None
        self.handles = np.array([handle for _, handle in ordered], np.int64)
        edges = itertools.pairwise(itertools.accumulate(map(len, groups.values()), initial=0))
        self._groups = [(self.shards[first].prepare(), first, stop) for first, stop in edges]

    def run_rules(
        self,
        round: _Round,
        now: int,
        clip: Clip | None,
        before_update: BeforeUpdate | None,
        defer: bool,
        applied: Applied,
    ) -> None:
        round.store_new(self._make_room, self._narrow)
        (jobs, costs, any_hooked), each, hooked, overflowed = round.jobs(now), round.JOBS_EACH, [], False
        if any_hooked or before_update:
            numbers = range(len(self.shards)) if before_update else (jobs["hooked"].nonzero()[0] // each).tolist()
            hooked = [(self.shards[k], round.rows_of(k)) for k in numbers]
            for shard, rows in hooked:
                if rows:
                    if before_update:
                        before_update(shard, rows[0])
                    shard.before_round(*rows)
            jobs, costs, _ = round.jobs()  # Storing rows may have moved a table.
        if clip:
            jobs["factor"] = np.repeat(
                [clip.factor if shard.spec.name in clip.names else 1 for shard in self.shards], each
            )
        for update, first, stop in self._groups:
            shard = self.shards[first]
            try:
                if not (cost := costs.item(stop) - costs.item(first)):
                    continue
                if isinstance(shard, TensorShard) and shard.spec.rule.whole:
                    (grad,) = gradients(jobs[each * first : each * stop])
                    update.whole(shard.values, shard.state, grad, shard.spec.shape, shard.t)
                elif (
                    cost >= _WORTH_DEFERRING and defer and self.kind is TensorRound and not (hooked or update.may_raise)
                ):
                    own = jobs[each * first : each * stop], costs[first : stop + 1], self.shards[first:stop]
                    applied.remainders.append(Remainder(update, *own))
                else:
                    overflowed |= update.run(jobs[each * first : each * stop], cost)
            except MemoryError:
                raise  # Going on would silently lose part of a step.
            except Exception as error:
                applied.failures.append((shard, error, not shard.spec.rule.whole))
        for shard, rows in hooked:
            shard.after_round(pushed=bool(rows))
        if overflowed:
            applied.overflowed.extend(self.shards[number // each] for number in jobs["overflowed"].nonzero()[0])

    def _make_room(self, k: int, rows: int) -> None:
        if isinstance(shard := self.shards[k], TableShard) and not shard.descriptor["hooked"]:
            shard.rows.make_room(rows)


class RoundPlan:
    """Applies rounds that push to one list of parameters, until one of those is replaced or configured."""

    def __init__(self, shards: Sequence[AnyShard], handles: Sequence[int]) -> None:
        self._unusable: list[tuple[AnyShard, Exception, bool]] = []
        by_kind: dict[type[_Round], list[tuple[AnyShard, int, Update]]] = {}
        for shard, handle in zip(shards, handles, strict=True):
            try:
                member = shard, handle, shard.prepare()
            except MemoryError:
                raise
            except Exception as error:
                self._unusable.append((shard, error, False))
            else:
                by_kind.setdefault(TableRound if isinstance(shard, TableShard) else TensorRound, []).append(member)
        self._plans = [_KindPlan(kind, members) for kind, members in by_kind.items()]

    def prepare(self, steps: Sequence[Pushes], weights: Sequence[float], clip: Clip | None = None) -> "PreparedRound":
        """Groups the steps and finds their rows. It changes no parameter, and none may change until `apply`.

        Args:
            weights: One for each of `steps`, followed by those of the round's steps that pushed nothing.
        """
        scaled = _scaled(weights) if len(weights) > 1 or clip else _AS_IT_IS
        rounds = [(plan, plan.kind(plan.descriptors, plan.handles, steps, scaled)) for plan in self._plans]
        return PreparedRound(rounds, clip, self._unusable)


class PreparedRound(NamedTuple):
    """Whoever holds this must keep the steps alive."""

    rounds: list[tuple[_KindPlan, _Round]]
    clip: Clip | None
    unusable: list[tuple[AnyShard, Exception, bool]]

    def apply(self, now: int, before_update: BeforeUpdate | None = None, defer: bool = False) -> Applied:
        """Sums the steps in their order, and runs each parameter's rule once. `now` is the round's log position.

        With `defer`, it may leave `remainders`, and the caller must keep this round alive until they are finished.

        Raises:
            MemoryError: The round may then be applied in part.
        """
        applied = Applied(list(self.unusable), [], [])
        for plan, round in self.rounds:
            plan.run_rules(round, now, self.clip, before_update, defer, applied)
        return applied

    def measure(self, names: Collection[str]) -> dict[int, int]:
        """Returns the sum of the squares of these parameters' summed gradients. It changes no parameter."""
        return sum_squares(self._gradients(names))

    def _gradients(self, names: Collection[str]) -> Iterator[tuple[Floats, int]]:
        for plan, round in self.rounds:
            jobs, each = round.jobs()[0], round.JOBS_EACH
            for k, shard in enumerate(plan.shards):
                width = shard.spec.dim if isinstance(shard, TableShard) else BLOCK
                if shard.spec.name in names:
                    yield from ((piece, width) for piece in gradients(jobs[each * k : each * (k + 1)]))


def apply_gradients(tensors: Sequence[TensorShard], grads: Sequence[Floats]) -> None:
    """Applies one round to tensors in this process, with the arithmetic of a server."""
    handles, flat = np.arange(len(tensors)), np.concatenate(grads)
    step = Pushes(tensors=tensor_pushes(handles, np.array([tensor.address for tensor in tensors]), flat))
    for _, error, _ in RoundPlan(tensors, handles.tolist()).prepare([step], [1.0]).apply(0).failures:
        raise error


def _scaled(weights: Sequence[float]) -> np.ndarray:
    """Returns the weights, followed by their sum. They are scaled by a power of two, so that the sum stays finite."""
    exponent = -math.frexp(max(weights))[1]
    scaled = [math.ldexp(weight, exponent) for weight in weights]
    return np.array([*scaled, math.fsum(scaled)])
