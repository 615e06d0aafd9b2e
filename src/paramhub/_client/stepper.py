"""A worker's steps. Each gathers pulls and pushes, and ends on the one path of stage, commit and apply."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import structs

from paramhub._client.balance import Balance
from paramhub._client.editor import Editor
from paramhub._client.metrics import PendingMetrics
from paramhub._client.plan import ReadPlan, TableList, TensorLayout, TensorRead
from paramhub._client.prefetch import Prefetcher
from paramhub._client.reader import ServerReader
from paramhub._client.rounded_pushes import Residuals
from paramhub._client.step_buffer import RoutedSums, StepBuffer
from paramhub._client.tasks import TaskLoops
from paramhub._client.timer import PhaseTimer
from paramhub._core.errors import CheckpointError, ClusterLost, JournalFull, OutOfMemory
from paramhub._core.spec import Change, Spec, TensorSpec
from paramhub._protocol import control, queries
from paramhub._store.arrays import Floats
from paramhub._transport.endpoint import Outdated
from paramhub._transport.link import ShardRequest

if TYPE_CHECKING:
    from paramhub._client.masking import Masker

_T = TypeVar("_T")
# After one of these it is known what became of a call, so the worker can go on.
_REFUSALS = (Outdated, KeyError, ValueError, JournalFull, CheckpointError, OutOfMemory)


class Stepper:
    """Holds what travels with the current step: gradients, hints, new settings, metrics and finished tasks."""

    _buffer: StepBuffer
    _last_buffer: StepBuffer

    def __init__(self, reader: ServerReader, editor: Editor) -> None:
        self._reader, self._editor, self._router = reader, editor, reader.router
        self._member = member = reader.router.member
        self.steps, self.timer = member.joined.steps, PhaseTimer(member.recorder)
        self.metrics, self.tasks = PendingMetrics(), TaskLoops(self._take_task)
        self.logged_meanwhile: PendingMetrics | None = None  # while another thread takes a step
        self.specs: dict[str, Spec] = {}  # of the opened parameters, with the settings that this worker has given
        self.changes: dict[str, Change] = {}  # the settings that are yet to be sent
        self.before_leaving: Callable[[], None] | None = None  # a training loop's chance to send what it still holds
        # A training loop's chance to send what it holds before a save or a load, and to take the values of a load.
        self.around_saved: Callable[[bool], contextlib.AbstractContextManager[None]] = lambda _: (
            contextlib.nullcontext()
        )
        self._traffic = member.recorder.traffic
        self._residuals: Residuals = {}
        self._drops = member.joined.drops
        self._seed = (member.config.seed * 0x9E3779B1 + member.joined.rank << 40) % 2**62 + 1
        self._balance = Balance(member.config.balance_check, reader.shards)
        # If late steps are dropped, the coordinator must hear when each step begins.
        self._may_drop = self._must_begin = member.config.max_lag is not None
        self._left = False
        self._take_buffers()

    def pull(self, plans: Sequence[ReadPlan], tensors: Sequence[TensorRead]) -> None:
        with self._router.lock:
            self._begin()
            self._prefetcher.pull(plans, tensors)
            seconds = self.timer.end("worker.pull")
            for plan in plans:
                self._traffic.count(plan.tables, plan.merge.counts if plan.merge else plan.sizes, seconds / len(plans))

    def prefetch(self, plans: Sequence[ReadPlan], tensors: Sequence[TensorRead], stale: bool) -> None:
        with self._router.lock:
            self._begin()
            self._prefetcher.hint(plans, tensors, stale)
            self.timer.end("worker.pull")

    def push(self, add: Callable[..., None], *args: Any) -> None:
        """Calls `add(step_buffer, *args)` as part of the current step."""
        with self._router.lock:
            self._begin()
            self._add(add, *args)
            self.timer.end("worker.push")

    def with_room(self, tables: TableList, values: int, fill: Callable[[RoutedSums | None], _T]) -> _T:
        """Calls `fill` with room in the step buffer, or with None. It never waits for another thread's step."""
        if self._member.view.lost is not None or not self._router.lock.acquire(blocking=False):
            return fill(None)
        try:
            return fill(self._buffer.lend(tables, values))
        finally:
            self._router.lock.release()

    def offer(self, layout: TensorLayout, grad: Floats) -> None:
        """See `StepBuffer.offer`. It never waits for another thread's step."""
        if self._member.view.lost is None and self._router.lock.acquire(blocking=False):
            try:
                self._add(StepBuffer.offer, layout, grad)
            finally:
                self._router.lock.release()

    def log(self, values: dict[str, Any]) -> None:
        if self.logged_meanwhile:
            self.logged_meanwhile.add(values)
            return
        with self._router.lock:
            self.metrics.add(values)

    def configure(self, name: str, change: Callable[[Spec], Change]) -> None:
        with self._router.lock:
            self._member.view.check()
            spec = self.specs[name]
            new = change(spec)
            self.specs[name] = structs.replace(spec, rule=spec.rule.changed(new))
            self.changes[name] = self.changes[name].then(new) if name in self.changes else new

    def step(self, weight: float, clip: control.Clip | None = None) -> bool:
        """Stages the step buffer on the servers and commits it. Returns whether the step was applied."""
        with self._router.lock:
            self._member.view.check()
            self.timer.begin()
            buffer, done, steps = self._buffer, self.tasks.done(), self.steps
            names = list(buffer.names) if weight else []
            requests, applied, masker = list[ShardRequest](), False, None

            def build(shards: int) -> list[ShardRequest]:
                requests[:] = buffer.requests(shards, self._seed + steps) if names else ()
                return requests

            def commit(stage: int, epoch: int) -> bool:
                self.timer.end("worker.push")
                extras = self.changes, self._prefetcher.has_hints, self.metrics.values(), done, clip if names else None
                last = self.tasks.advanced(), masker.attempt if masker else 0
                return self._commit(control.Commit(stage, epoch, weight, names, *extras, *last), masker)

            try:
                if names and (secure := buffer.secure_specs()):
                    masker = self._mask(buffer, secure, weight)
                applied = self._router.stage(build, commit)
                if names:
                    # Servers read a step from shared memory when they apply it. They have once they accept the next.
                    self._buffer, self._last_buffer = self._last_buffer, buffer
                    sent = sum(each.array.nbytes for request in requests for each in request.inputs)
                    self._member.recorder.count("bytes_pushed", sent)
                    for tables, rows in buffer.pushed_rows():
                        self._traffic.count(tables, rows)
                    if applied and buffer.residuals:
                        self._residuals |= buffer.residuals
            except Exception:
                if done and self._member.view.lost is None:
                    self._member.call(control.ReturnTasks(done), control.Reached)
                raise
            finally:
                self._router.uploader.end_step()
                self._buffer.clear(self._router.shards, buffer.nbytes)
                self.tasks.end_step(applied)
                self._prefetcher.end_step(committed=self.steps > steps)
                self._must_begin = self._may_drop
            if names and buffer.has_whole_rule:  # Plain Python may raise, which belongs to this step.
                self._router.broadcast(queries.Collect())
            if names and self._balance.watching:
                self._balance.note(buffer.sparse_loads())
            return applied

    def barrier(
        self, point: control.Point, purpose: control.Gather | control.UseSaved | None = None
    ) -> control.Reached:
        with self._router.lock, self.timer.outside_compute():
            if self._buffer.names and self.tasks.has_done_tasks:
                raise ValueError(
                    "a barrier reassigns unfinished tasks, so call worker.step() between work.done and the barrier"
                )
            self._router.settle()
            try:
                reached = self._wait(control.Barrier(self.changes, point, purpose, self.tasks.kept()))
            finally:  # A barrier whose purpose has failed has been passed nonetheless.
                self.tasks.release()
            self.changes = {}
            if not self._buffer.names:
                self._must_begin = self._may_drop
            return reached

    def use_saved(self, point: control.Point, command: control.UseSaved) -> bool:
        """Has the model saved or loaded at a barrier. Returns False if the other workers have done that already."""
        with self._router.lock, self.around_saved(command.load):
            reached = self.barrier(point, command)
            if reached.applied and command.load:
                self._router.position.edited = reached.written
                for spec in filter(None, map(self._reader.find, list(self.specs))):
                    self.adopt(spec)
            return reached.applied

    def open_files(self, command: control.OpenFiles) -> bool:
        with self._router.lock:
            return self._member.call(command, control.Reached).applied

    def meet(self, offers: dict[str, int], everyone: bool) -> dict[int, dict[str, int]]:
        """See `control.Meet`. Returns the offers of all ranks that were there."""
        with self._router.lock, self.timer.outside_compute("worker.wait"):
            self._router.settle()
            return self._wait(control.Meet(offers, everyone)).offers

    def adopt(self, spec: Spec) -> None:
        """Forgets what this worker has noted about an earlier parameter of this name."""
        with self._router.lock:
            self.specs[spec.name] = spec
            self.changes.pop(spec.name, None)
            self._forget_residuals(lambda name: name == spec.name)

    def forget_dropped(self) -> None:
        """Forgets the rounding errors of parameters that the cluster has dropped."""
        if self._drops != self._router.position.drops:
            self._drops, names = self._router.position.drops, set(self._reader.names() if self._residuals else ())
            self._forget_residuals(lambda name: name not in names)

    def leave(self, failed: bool, unfinished: bool = False) -> None:
        """See `control.Leave`."""
        if self._left or self._member.forked:
            return
        self._left = True
        try:
            if failed:
                with contextlib.suppress(ClusterLost):  # The caller's own exception matters more.
                    self._member.call(control.Leave({}, True, self.metrics.values()), control.Reached)
                return
            with self._router.lock:
                self._finish(unfinished)
        finally:
            self.before_leaving = None
            self._member.close(f"worker {self._member.joined.rank} has left the cluster")
            with self._router.lock:
                self._router.close()
                self._take_buffers()

    def _add(self, add: Callable[..., None], *args: Any) -> None:
        try:
            add(self._buffer, *args)
        except BaseException:  # A part may have been uploaded that the step will lack.
            self._router.uploader.give_up()
            raise

    def _forget_residuals(self, is_gone: Callable[[str], bool]) -> None:
        for key in [key for key in self._residuals if is_gone(key[0])]:
            del self._residuals[key]

    def _take_buffers(self) -> None:
        memory, self._prefetcher = self._router.buffers.memory, Prefetcher(self._reader)
        self._buffer = StepBuffer(memory, self._router.uploader, self._residuals)
        self._last_buffer = StepBuffer(memory, self._router.uploader, self._residuals)
        self._buffer.clear(self._router.shards)

    def _finish(self, unfinished: bool) -> None:
        failed = True
        try:
            if self.before_leaving:
                self.before_leaving()
            if names := list(self._buffer.names):
                text = f"pushes to {', '.join(map(repr, names[:5]))} are discarded, as no worker.step() followed them"
                warnings.warn(text, RuntimeWarning, stacklevel=4)
            self._router.broadcast(queries.Collect())  # A rule's exception in the last round must not pass unseen.
            failed = False
        finally:
            self._member.call(control.Leave(self.changes, failed, self.metrics.values(), unfinished), control.Reached)

    def _mask(self, buffer: StepBuffer, specs: list[TensorSpec], weight: float) -> "Masker":
        from paramhub._client.masking import Masker

        self._router.settle()
        masker = Masker(self._member.joined.rank, weight, specs, self._wait)
        self.timer.end("worker.wait")
        for spec in specs:
            buffer.mask(spec.name, masker.mask)
        return masker

    def _commit(self, commit: control.Commit, masker: "Masker | None") -> bool:
        reached = self._wait(commit, self._prefetcher.before_commit(commit.stage))
        if masker and reached.included:
            reached = self._wait(masker.reveal(reached.included))
        self.steps += 1
        self._editor.set_up = None
        self.metrics.clear()
        if reached.applied:  # A dropped step's settings go with the next.
            self.changes = {}
        if reached.tasks:
            self.tasks.receive(reached.tasks)
        self.timer.end("worker.wait")
        return reached.applied

    def _take_task(self, name: str, count: int | None) -> None:
        with self._router.lock, self.timer.outside_compute("worker.wait"):
            self._router.settle()
            self.tasks.receive(self._wait(control.TakeTask(name, count)).tasks)
            if not self._buffer.names:
                self._must_begin = self._may_drop

    def _wait(self, command: control.WorkerCommand, meanwhile: Callable[[], None] | None = None) -> control.Reached:
        """Makes a call that waits for other workers."""
        try:
            return self._router.position.note(self._member.call(command, control.Reached, meanwhile))
        except ClusterLost as lost:
            self._member.close(str(lost))
            raise
        except BaseException as error:
            if not isinstance(error, _REFUSALS):  # After an interrupt it is unknown whether the call took effect.
                self._member.close("this worker was interrupted while it waited for the others; connect again")
            raise

    def _begin(self) -> None:
        self._member.view.check()
        self.timer.begin()
        if self._must_begin:
            self._router.position.call(control.Begin())
            self._must_begin = False
        self.forget_dropped()
