"""Decides which declarations, actions and new settings take effect, and puts them into the log between two rounds."""

from msgspec import structs

from paramhub._coordinator.members import Member
from paramhub._coordinator.run import Run
from paramhub._coordinator.servers import Servers
from paramhub._coordinator.shared import Shared
from paramhub._protocol import control, entries
from paramhub._protocol.control import Answer, CallId


class Changes:
    """A method that returns None has the call answered once the servers have applied its entry."""

    def __init__(self, shared: Shared, servers: Servers) -> None:
        self._log, self._groups, self._catalog, self._servers = shared.log, shared.groups, shared.catalog, servers

    def make(self, call: CallId, member: Member, command: control.ChangeCommand, run: Run | None) -> Answer | None:
        """`run` is the one that the member is a worker of."""
        match command:
            case control.Declare() | control.Act() if command.epoch != self._servers.map.epoch:
                return control.Restage()
            case control.Declare():
                return self._declare(call, member, command)
            case control.Act() if self._is_due(run, member, command):
                self._groups.level()
                member.results_stage = command.stage * command.results
                self._log.append_pending(entries.Perform((member.number, command.stage)), "change", call)
                return None
            case control.Act() | control.Abandon():
                self._log.append(entries.Discard((member.number, command.stage)))
                return self._log.reached(applied=False)
            case control.Collected():
                member.collected = command.stage
            case control.Set():
                self._catalog.require(command.changes)
                self._catalog.configure(command.changes)
            case control.SetOptions():
                spec = self._catalog.with_options(command.name, command.options)
                self._log.append_pending(entries.Alter(spec), "change", call)
                return None
        return self._log.reached()

    def drop(self, call: CallId, name: str) -> None:
        self._catalog.drop(name)
        self._log.state.drops += 1
        self._groups.level()
        self._log.append_pending(entries.Drop(name), "change", call)

    def opened(self, member: Member, command: control.Open) -> control.Opened:
        opened = control.Opened(self._log.state.position, self._catalog.specs.get(command.name))
        if opened.spec and member.role == "worker":
            self._catalog.claim(command.name)
            if command.declared is not None and opened.spec.rule.code:
                standing = self._catalog.standing(command.name, member.rank, command.declared)
                return structs.replace(opened, standing=standing)
        return opened

    def _is_due(self, run: Run | None, member: Member, act: control.Act) -> bool:
        if run and act.set_up and act.set_up.name in self._catalog.specs:
            return run.is_due(member, act.set_up)
        return not act.conflict_key or self._catalog.wins(act.conflict_key, member.rank)

    def _declare(self, call: CallId, member: Member, command: control.Declare) -> control.Opened | None:
        spec, key = command.spec, (member.number, command.stage)
        opening, existing = control.Open(spec.name, False, spec.rule.settings), self._catalog.specs.get(spec.name)
        if existing and existing.rule.code and not command.replace:
            self._log.append(entries.Discard(key))
            return self.opened(member, opening)
        self._catalog.check(spec)
        if command.replace:
            self._groups.level()
        (self._catalog.replace if command.replace else self._catalog.add)(spec)
        position = self._log.append_pending(entries.Perform(key), "change", call)
        self._log.state.pending[position].answer = self.opened(member, opening)
        return None
