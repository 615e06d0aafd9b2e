"""Saves, checkpoints and deltas. Servers write the parts from a snapshot; the manifest is written here, last.

A save takes its snapshot, has its folder prepared, is written, and is finished. Saves of one path take turns, as do the
checkpoints and the deltas. If a writer is lost, the save starts again from a new snapshot.
"""

import hashlib
from collections.abc import Callable
from typing import Literal, NamedTuple

from msgspec import Struct, structs

from paramhub._checkpoint import folder
from paramhub._coordinator import disk
from paramhub._coordinator.loads import Loads
from paramhub._coordinator.log import PendingEntry
from paramhub._coordinator.servers import Servers
from paramhub._coordinator.shared import Shared
from paramhub._core import code
from paramhub._core.errors import ClusterLost, Failure
from paramhub._core.spec import TensorSpec
from paramhub._protocol import control, entries
from paramhub._protocol.saved import FileProgress, Lineage, Model, SavedParameter, SetUp, TaskProgress

_MOST_COPIED = 64 << 20  # bytes of tensors for which more than one checkpoint may wait, each with its own copy
_LONGEST_PAUSE = 5.0  # seconds between two attempts while deltas fail


class Progress(NamedTuple):
    """How far the workers have come. A job that resumes goes on from here."""

    steps: list[int]  # by rank
    tasks: dict[str, TaskProgress]
    set_up: SetUp
    batches: list[FileProgress]


class CheckpointPolicy(Struct, frozen=True):
    """`Checkpoints`, with an absolute path."""

    root: str
    every: int
    keep: int
    delta_seconds: float | None


class Save(Struct):
    kind: Literal["save", "checkpoint", "delta"]
    calls: list[control.CallId] = []
    path: str = ""
    stage: Literal["new", "taken", "beginning", "writing", "ending"] = "new"
    snapshot: int = 0  # its position
    holds: int = 0  # the log's `written` at that position
    model: Model | None = None
    writers: list[int] = []
    optional: bool = False
    job: int = 0  # on the disk
    folder: str = ""  # for the parts
    written: PendingEntry | None = None
    failure: Failure | None = None
    again: bool = False  # this attempt is given up for a later one

    @property
    def queue(self) -> str:
        return self.path if self.kind == "save" else self.kind


class SavesState(Struct):
    seed: str  # random, for the names of parts and histories
    policy: CheckpointPolicy | None
    saves: list[Save] = []
    saved: int = 0  # the log's `written` at the newest state in the folder of checkpoints
    chain: Lineage | None = None  # the state that the next delta starts from; None while servers track no changes
    chain_written: int = 0  # the log's `written` at that state
    rooted: bool = False  # a finished checkpoint leads to that state
    delta_failed: bool = False
    deltas: int = 0  # the number of the last one
    failures: int = 0  # of the writes in a row that `delta_due` began
    pause: int = 0  # how often `delta_due` is yet to be ignored because of them
    failing: set[str] = set()  # the kinds of save whose last failure has been reported


class Saves:
    def __init__(
        self, state: SavesState, shared: Shared, servers: Servers, loads: Loads, progress: Callable[[], Progress]
    ) -> None:
        self.state, self.policy, self._progress = state, state.policy, progress
        self._servers, self._loads = servers, loads
        self._outbox, self._members, self._log, self._groups = shared.outbox, shared.members, shared.log, shared.groups
        self._catalog, self._tally, self._disk = shared.catalog, shared.tally, shared.disk

    @property
    def writes_deltas(self) -> bool:
        return bool(self.policy and self.policy.delta_seconds)

    @property
    def unsaved(self) -> bool:
        """Whether there is a folder of checkpoints, and it lacks a change that has been applied."""
        return bool(self.policy) and self._log.state.written > self.state.saved

    def save(self, call: control.CallId, path: str) -> None:
        self.state.saves.append(Save("save", [call], path))

    def checkpoint(self, call: control.CallId | None = None) -> None:
        """The snapshot is taken at once, so that the checkpoint holds this very round."""
        if not self.policy:
            if call:
                self._members.answer(call, self._log.reached())
            return
        save = Save("checkpoint", [call] if call else [])
        waiting = [each for each in self.state.saves if each.kind == "checkpoint"][1:]
        if waiting and waiting[-1].stage == "new":
            waiting[-1].calls += save.calls
            return
        if len(waiting := [each for each in waiting if not each.again]) >= self._most_waiting(self.policy):
            save.calls, waiting[0].calls = waiting[0].calls + save.calls, []
            self._give_up(waiting[0])
        self.state.saves.append(save)
        self._take_snapshot(save)

    def flush(self, call: control.CallId) -> None:
        """Answers once the folder holds every change that has been applied. It writes no more than that takes."""
        state = self.state
        coming = (each for each in state.saves if each.kind == "checkpoint" and not (each.again or each.failure))
        if not self.unsaved:
            self._members.answer(call, self._log.reached())
        elif state.rooted:
            state.saves.append(Save("delta", [call]))
        elif current := next((each for each in coming if each.holds == self._log.state.written), None):
            current.calls.append(call)
        else:
            self.checkpoint(call)

    def after_rounds(self, count: int) -> None:
        if self.policy and self._log.state.round % self.policy.every < count:
            self.checkpoint()

    def delta_due(self) -> None:
        if self.state.pause:
            self.state.pause -= 1
        else:
            self._start_delta()

    def _start_delta(self) -> None:
        state, kinds = self.state, {save.kind for save in self.state.saves}
        if not self.writes_deltas or not self._servers.state.ready or "delta" in kinds:
            return
        if state.chain and state.rooted:
            if self._log.state.written > state.chain_written:
                state.saves.append(Save("delta"))
        elif self._log.state.written and "checkpoint" not in kinds:
            self.checkpoint()

    def continues_deltas(self, model: Model) -> bool:
        """Whether deltas go on from the state that the job resumes from."""
        return bool(model.lineage and self.writes_deltas)

    def resumed(self, model: Model) -> None:
        """Notes that the log's last entry installs this state."""
        state, position = self.state, self._log.state.position
        if model.steps:  # A model that only gives the job its first values has none, and is not in the folder.
            state.saved = position
        if self.continues_deltas(model):
            state.chain, state.chain_written, state.rooted = model.lineage, position, True
        state.deltas = model.lineage.deltas if model.lineage else 0

    def map_switched(self) -> None:
        """A new replica does not know what changed before it was copied, so the deltas start anew at a checkpoint."""
        self.state.chain, self.state.rooted = None, False

    def repeat_writes(self, index: int) -> None:
        for save in self.state.saves:
            if index in save.writers and not save.written and (save.stage == "writing" or save.again):
                self._send(index, save)

    def answered(self, pending: PendingEntry) -> None:
        for save in self.state.saves:
            if save.snapshot == pending.position:
                save.written = pending

    def disk_done(self, done: disk.DiskDone) -> None:
        for save in [save for save in self.state.saves if save.job == done.number]:
            save.failure = save.failure or done.failure
            if save.stage == "ending":
                self._end(save)
            else:
                save.stage, save.folder = "writing", done.parts_folder
                for index in sorted(set(save.writers)):
                    self._send(index, save)

    def advance(self) -> None:
        busy: set[str] = set()
        for save in list(self.state.saves):
            if save.stage == "taken" and save.again:
                if save.written:
                    self.state.saves.remove(save)
            elif save.queue not in busy:
                busy.add(save.queue)
                self._advance(save)

    def _advance(self, save: Save) -> None:
        if self._members.lost and save.stage in ("new", "taken"):
            self._end(save)
            return
        if save.stage == "new":
            self._take_snapshot(save)
        if not save.model:
            return
        root = self.policy.root if self.policy and save.kind == "checkpoint" else None
        if save.stage == "taken":
            save.stage, save.job = "beginning", self._disk.start(disk.BeginSave(save.path, save.model.parts, root))
        elif save.stage == "writing" and save.written:
            failure, answers = save.written.failure, save.written.answers
            if not save.failure and (cause := self._loads.state.resume_failure):
                # A server lacks its part of the model, so no save may replace the whole one.
                text = f"nothing is saved, as the cluster could not resume: {cause.text}"
                save.failure = Failure("CheckpointError", text)
            save.again = not save.failure and (
                not answers.keys() >= set(save.writers) or bool(failure and save.optional)
            )
            save.failure = save.failure or (None if save.again else failure)
            if save.again or save.failure or self._members.lost:
                save.stage, save.job = "ending", self._disk.start(disk.AbandonSave(save.path, save.model.parts))
            elif not self._awaits_delta(save):
                model = structs.replace(save.model, parameters=_joined(answers))
                job = disk.FinishSave(save.path, model, root, self.policy.keep if self.policy else 0)
                save.stage, save.job, save.written = "ending", self._disk.start(job), None

    def _most_waiting(self, policy: CheckpointPolicy) -> int:
        """How many checkpoints may wait behind the one that is being written. Any more than `keep` would be pruned."""
        tensors = (spec for spec in self._catalog.specs.values() if isinstance(spec, TensorSpec))
        copied = 4 * sum(spec.size + spec.state_before(spec.size) for spec in tensors)
        return max(min(policy.keep, _MOST_COPIED // max(copied, 1)), 1)

    def _awaits_delta(self, save: Save) -> bool:
        """A checkpoint appears only after a delta has reached it, so that followers never need to read it."""
        state, lineage = self.state, save.model and save.model.lineage
        if save.kind != "checkpoint" or not lineage or lineage.history != self._history():
            return False
        if not state.rooted or state.delta_failed or state.chain_written >= lineage.position:
            return False
        self._start_delta()
        return True

    def _take_snapshot(self, save: Save) -> None:
        state, log, map = self.state, self._log.state, self._servers.map
        starts_chain = save.kind == "checkpoint" and self.writes_deltas and not state.chain
        if self._members.lost or (starts_chain and any(each.kind == "delta" for each in state.saves)):
            return
        if save.kind == "delta" and not state.chain:
            state.saves.remove(save)
            for call in save.calls:
                self.checkpoint(call)
            return
        self._groups.level()
        lineage = None
        if self.policy and save.kind == "checkpoint":
            save.path = folder.checkpoint_path(self.policy.root, log.round)
            save.optional = next(each for each in state.saves if each.kind == "checkpoint") is not save
            lineage = Lineage(self._history(), log.written, state.deltas) if self.writes_deltas else None
        elif self.policy and state.chain and save.kind == "delta":
            save.path = folder.delta_path(self.policy.root, state.deltas + 1)
            lineage = Lineage(self._history(), log.written, state.deltas + 1, state.chain.history, state.chain.position)
        if starts_chain:
            state.chain, state.chain_written, state.delta_failed = lineage, log.written, False
        save.writers = [map.replica_servers[partition][0] for partition in map.with_state]
        entry = entries.Snapshot(save.writers, save.kind == "delta", state.delta_failed, starts_chain, save.optional)
        save.stage, save.snapshot, save.holds = "taken", self._log.append_pending(entry, "save"), log.written
        (steps, tasks, set_up, batches), parts = self._progress(), f"parts-{self._digest(save.snapshot)}"
        set_up, time = {} if save.kind == "save" else set_up, log.round_time or self._tally.now
        save.model = Model(log.round, steps, map.shards, parts, [], tasks, lineage, set_up, batches, time)

    def _give_up(self, save: Save) -> None:
        save.again = True
        for index in sorted(set(save.writers)):
            self._send(index, save)

    def _send(self, index: int, save: Save) -> None:
        if server := self._servers.state.servers.get(index):
            self._members.send(server.member, control.Write(save.snapshot, save.folder))

    def _end(self, save: Save) -> None:
        state, finished = self.state, not (save.failure or save.again or save.written) and save.stage == "ending"
        state.saves.remove(save)
        lineage = save.model and save.model.lineage
        if save.kind == "delta":
            state.deltas += finished
        if finished and save.kind != "save":
            state.saved = max(state.saved, save.holds)
        if lineage and state.chain and lineage.history == self._history():
            state.rooted |= finished
            if save.kind == "delta":
                state.delta_failed = not finished
                if finished:
                    state.chain, state.chain_written = lineage, lineage.position
        if save.again and not self._members.lost:
            self._repeat(save)
            return
        failure = Failure.of(ClusterLost(self._members.lost)) if self._members.lost and not finished else save.failure
        for call in save.calls:
            self._members.answer(call, failure or self._log.reached())
        if finished and save.model and save.kind == "checkpoint":
            self._tally.mark("checkpoint", f"round {save.model.round:,}", save.model.round)
        if save.kind != "save" and not self._members.lost:
            self._note_outcome(save, failure)

    def _note_outcome(self, save: Save, failure: Failure | None) -> None:
        """Deltas fall due every few seconds, so while they fail they are tried less often, and reported once."""
        state, seconds = self.state, self.policy and self.policy.delta_seconds
        if not failure:
            if save.kind in state.failing:
                self._outbox.warnings.append(f"a {save.kind} was written again, at round {self._log.state.round:,}")
            state.failing.discard(save.kind)
            state.failures = state.pause = 0
            return
        if not save.calls and save.kind not in state.failing:
            self._outbox.warnings.append(f"a {save.kind} failed, and training goes on: {failure.text}")
            state.failing |= {save.kind} if seconds else set()
        if seconds and (save.kind == "delta" or not state.rooted):
            state.pause = min(2 ** min(state.failures, 30) - 1, int(_LONGEST_PAUSE / seconds))
            state.failures += 1

    def _repeat(self, save: Save) -> None:
        later = [each for each in self.state.saves if each.kind == "checkpoint" and not each.again]
        if save.kind == "checkpoint" and later:
            later[0].calls += save.calls
        else:
            self.state.saves.insert(0, Save(save.kind, save.calls, save.path))

    def _history(self) -> str:
        return self._digest(f"epoch {self._servers.map.epoch}")

    def _digest(self, what: object) -> str:
        return hashlib.sha256(f"{self.state.seed} {what}".encode()).hexdigest()[:16]


def _joined(answers: dict[int, entries.Done]) -> list[SavedParameter]:
    parameters: dict[str, SavedParameter] = {}
    for saved in (saved for _, done in sorted(answers.items()) for saved in done.saved):
        rule = structs.replace(saved.spec.rule, code=code.lasting(saved.spec.rule.code))
        first = parameters.get(saved.spec.name) or structs.replace(
            saved, spec=structs.replace(saved.spec, rule=rule), files=[]
        )
        parameters[saved.spec.name] = structs.replace(
            first, files=first.files + saved.files, finite=first.finite and saved.finite
        )
    return list(parameters.values())
