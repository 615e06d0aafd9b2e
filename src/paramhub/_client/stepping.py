"""A worker's session: it gathers pushes, and takes each step along the one path of stage, commit and apply."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from msgspec import structs

from paramhub._client.balance import Balance
from paramhub._client.pushes import Pushes
from paramhub._client.session import ClusterSession, Publisher
from paramhub._code import Definition
from paramhub._errors import ClusterLost
from paramhub._messages import control
from paramhub._spec import Change, Spec
from paramhub._stats.record import Key
from paramhub._wire.membership import Membership


class WorkerSession(ClusterSession):
    keeps_copies = True

    def __init__(self, member: Membership, publisher: Publisher | None) -> None:
        super().__init__(member, publisher)
        config = member.config
        self.steps = member.joined.steps
        self.specs: dict[str, Spec] = {}
        self._copy = self._state_copy = config.copy_of(member.joined.rank)
        self._own_copy = range(self._copy, self._copy + 1)
        self._recorder = member.recorder
        # Servers read a step from shared memory when they apply it. They have done so once they accept the next.
        self._pushes, self._last_pushes = (Pushes(self.memory.region(), self.shards) for _ in range(2))
        self._changes: dict[str, Change] = {}
        self._balance = Balance(config.balance_check, self.shards)
        self._may_drop = self._must_begin = config.max_lag is not None
        self._left = False
        self._returned_at = perf_counter()  # since when the user's own code has run

    def catch_up(self) -> None:
        self.membership.check()

    def offer(self, definition: Definition) -> None:
        super().offer(definition)
        self.open(control.Open("-"))  # for a position at which the servers have all code that the driver has sent

    def pull(self, operation: Callable[..., int], *args: Any) -> None:
        with self.lock:
            start = self._begin()
            self._recorder.count("bytes_pulled", self.read(operation, *args))
            self._end("worker.pull", start)

    def push(self, operation: Callable[[Pushes], None]) -> None:
        with self.lock:
            self.membership.check()
            start = self._begin()
            operation(self._pushes)
            self._end("worker.push", start)

    def configure(self, name: str, change: Callable[[Spec], Change]) -> None:
        with self.lock:
            self.membership.check()
            spec = self.specs[name]
            new = change(spec)
            self.specs[name] = structs.replace(spec, rule=spec.rule.changed(new))
            self._changes[name] = self._changes[name].then(new) if name in self._changes else new

    def has_pending_change(self, name: str) -> bool:
        return name in self._changes

    def step(self, weight: float) -> bool:
        with self.lock:
            self.membership.check()
            pushes, start = self._pushes, self._stop_computing()
            try:
                names = pushes.names if weight else []
                asks = pushes.asks() if names else []
                if names and pushes.not_finite:
                    raise ValueError(
                        f"the gradient of {pushes.not_finite!r} has NaN or infinity; the step is discarded"
                    )

                def commit(number: int) -> bool:
                    self._end("worker.push", start)
                    return self._commit(control.Commit(number, weight, names, self._changes))

                applied = self._stage(asks, self._own_copy, commit) if names else commit(0)
                if names:
                    self._pushes, self._last_pushes = self._last_pushes, pushes
                    self._recorder.count("bytes_pushed", sum(each.array.nbytes for ask in asks for each in ask.inputs))
                    if pushes.has_whole_rule:  # plain Python may raise, which belongs to this step
                        self._collect(self._own_copy)
                    if self._balance.watching:
                        self._balance.note(pushes.sparse_loads())
                return applied
            finally:
                self._pushes.clear()
                self._must_begin = self._may_drop

    def barrier(self) -> None:
        with self.lock, self.outside_compute():
            self.position = self._wait(control.Barrier(self._changes)).position
            self._changes = {}
            if not self._pushes.names:
                self._must_begin = self._may_drop

    @contextlib.contextmanager
    def outside_compute(self, key: Key | None = None) -> Iterator[None]:
        """Keeps a stretch of time out of `worker.compute`, and records it under `key`."""
        start = self._stop_computing()
        try:
            yield
        finally:
            self._returned_at = perf_counter()
            if key:
                self._recorder.span(key, start, self._returned_at)

    def leave(self, failed: bool) -> None:
        if self._left or self.membership.forked:
            return
        self._left = True
        try:
            if failed:
                with contextlib.suppress(ClusterLost):  # the caller's own exception matters more
                    self.membership.call(control.Leave({}, failed=True), control.Reached)
                return
            with self.lock:
                self._return()
        finally:
            self.membership.close(f"worker {self.membership.joined.rank} has left the cluster")
            self.close()
            self._pushes = self._last_pushes = Pushes(self.memory.region(), self.shards)

    def _return(self) -> None:
        if names := self._pushes.names:
            text = f"pushes to {', '.join(map(repr, names[:5]))} are discarded, as no worker.step() followed them"
            warnings.warn(text, RuntimeWarning, stacklevel=4)
        failed = True
        try:
            self.membership.check()
            self._collect(self._own_copy)  # a rule's exception in the last round must not pass unseen
            failed = False
        finally:
            self.membership.call(control.Leave(self._changes, failed), control.Reached)

    def _commit(self, commit: control.Commit) -> bool:
        start, reached = self._returned_at, self._wait(commit)
        self.position = reached.position
        self.steps += 1
        if reached.applied:  # a dropped step's settings go with the next
            self._changes = {}
        self._end("worker.wait", start)
        return reached.applied

    def _wait(self, command: control.Commit | control.Barrier) -> control.Reached:
        try:
            return self.membership.call(command, control.Reached)
        except ClusterLost as lost:
            self.membership.close(str(lost))
            raise
        except BaseException:  # after an interrupt it is unknown whether the call took effect
            self.membership.close("this worker was interrupted while it waited for the others; connect again")
            raise

    def _begin(self) -> float:
        start = self._stop_computing()
        if self._must_begin:
            self.position = self.membership.call(control.Begin(), control.Reached).position
            self._must_begin = False
        return start

    def _stop_computing(self) -> float:
        now = perf_counter()
        self._recorder.span("worker.compute", self._returned_at, now)
        self._returned_at = now
        return now

    def _end(self, key: Key, start: float) -> None:
        self._returned_at = perf_counter()
        self._recorder.span(key, start, self._returned_at)
