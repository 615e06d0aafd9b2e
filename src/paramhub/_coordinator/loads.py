"""Loading a saved model. All servers read it aside first, so that one damaged file changes nothing anywhere."""

from msgspec import Struct, structs

from paramhub._coordinator import disk
from paramhub._coordinator.events import ParametersLoaded
from paramhub._coordinator.log import PendingEntry
from paramhub._coordinator.shared import Shared
from paramhub._core.errors import ClusterLost, Failure
from paramhub._protocol import control, entries
from paramhub._protocol.saved import Model, Source


class LoadsState(Struct):
    reading: dict[int, control.CallId] = {}  # the manifests, by their job on the disk
    aside: dict[int, Model] = {}  # by the position of their `Load`
    resume: Model | None = None  # the checkpoint that the cluster started from, without its parameters
    resuming: bool = False
    resume_failure: Failure | None = None
    awaiting_resume: list[control.CallId] = []


class Loads:
    def __init__(self, state: LoadsState, shared: Shared) -> None:
        self.state, self._events, self._members, self._log = state, shared.events, shared.members, shared.log
        self._groups, self._catalog, self._disk = shared.groups, shared.catalog, shared.disk

    @property
    def busy(self) -> bool:
        return bool(self.state.reading or self.state.aside or self.state.resuming)

    def load(self, call: control.CallId, command: control.LoadModel) -> None:
        self.state.reading[self._disk.start(command)] = call

    def resume(self, source: Source, model: Model, track: bool) -> None:
        """The first entries of the log. There is nothing to go back to, so workers need not wait for the verdict."""
        self.state.resume, self.state.resuming = structs.replace(model, parameters=[]), True
        load = self._log.append_pending(entries.Load(source), "resume")
        self._log.append_pending(entries.Install(load, True, track), "change")
        self._add(model)

    def await_resume(self, call: control.CallId) -> None:
        if self.state.resuming:
            self.state.awaiting_resume.append(call)
        else:
            self._members.answer(call, self.state.resume_failure or self._log.reached())

    def disk_done(self, done: disk.DiskDone) -> None:
        if not (call := self.state.reading.pop(done.number, None)):
            return
        if failure := done.failure or (done.found and self._refusal(done.found[1])):
            self._members.answer(call, failure)
        elif done.found:
            self.state.aside[self._log.append_pending(entries.Load(done.found[0]), "load", call)] = done.found[1]

    def answered(self, pending: PendingEntry) -> None:
        failure = Failure.of(ClusterLost(self._members.lost)) if self._members.lost else pending.failure
        if pending.purpose == "resume":
            self.state.resuming, self.state.resume_failure = False, failure
            while self.state.awaiting_resume:
                self.await_resume(self.state.awaiting_resume.pop())
            return
        model = self.state.aside.pop(pending.position)
        failure = failure or self._refusal(model)  # again, for what was declared meanwhile
        self._groups.level()
        self._log.append_pending(entries.Install(pending.position, not failure), "change", pending.call, failure)
        if not failure:
            self._add(model, pending.call)

    def _refusal(self, model: Model) -> Failure | None:
        try:
            for parameter in model.parameters:
                self._catalog.check_loaded(parameter.spec)
        except ValueError as error:
            return Failure.of(error)
        return None

    def _add(self, model: Model, call: control.CallId | None = None) -> None:
        if model.round > self._log.state.round:
            self._log.state.round, self._log.state.round_time = model.round, model.time
        for parameter in model.parameters:
            self._catalog.add(parameter.spec, loaded=True)
        self._events.append(ParametersLoaded(call))
