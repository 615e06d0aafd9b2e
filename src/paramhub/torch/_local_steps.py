"""The other way to train: the workers step by themselves for a while, and then push how far they have come."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from paramhub._client.local_table import LocalTable
from paramhub._core.rule import Rule
from paramhub._store.arrays import Floats, Ids
from paramhub.torch import _entries
from paramhub.torch._claims import Claim
from paramhub.torch._host import to_host
from paramhub.torch._modes import Mode, Wrapped
from paramhub.torch._registry import Write
from paramhub.torch._server_rules import options_of, table_rule
from paramhub.torch._shared import Shared, SharedTable, SharedTensor
from paramhub.torch._state import is_persistent


class _TableEntry(dict[str, Any]):
    """Stands in an optimiser's `state` for that of a table, as tensors could not hold a growing number of rows."""

    def __init__(self, local: LocalTable) -> None:
        self.local = local

    def __missing__(self, key: str) -> Any:
        return self.read()[key]

    def read(self) -> _entries.Entry:
        return _entries.read(self.local.table, self.local.spec)[0]


class LocalSteps(Mode):
    """Runs the optimisers here, and every `period` steps pushes `start - end` to the servers' rule `outer`.

    A table that a group trains is treated so too, in the rows that were used. One with a rule of its own stays fixed
    between two rounds, and then gets the sum of its gradients.
    """

    def __init__(self, wrapped: Wrapped, period: int, outer: Rule) -> None:
        self._period, self._weight, self._steps = period, 0.0, 0
        # Those of the tables with a rule, since the last round.
        self._gradients: dict[SharedTable, list[tuple[Ids, Floats]]] = {}
        self._unsaved: dict[Claim, _TableEntry] = {}  # of the tables that stay out of state dicts
        self._loaded: Mapping[str, Any] = {}  # the place between two rounds at which a loaded state dict was saved
        super().__init__(wrapped, outer)
        self._count_steps(0)

    def step(self, weight: float, max_norm: float | None) -> None:
        not_finite = self._first_not_finite() if weight else None
        counts = bool(weight) and not not_finite
        self._begin_here(counts)
        if counts:
            with self.registry.adapter.outside_compute("worker.local_update"):
                if max_norm is not None:
                    nn.utils.clip_grad_norm_(list(self.claims.all), max_norm)
                self._step_locally()
        self._after_step(weight * counts)  # A skipped step counts too, so that all workers reach the round together.
        if not_finite:
            raise ValueError(f"the gradient of {not_finite!r} has NaN or infinity; the step is discarded")

    def end_local_steps(self) -> None:
        if (self._steps or self._loaded) and self.is_in_use:
            self.registry.settle_set_up()
            loaded = [] if self.has_loaded_steps() else self._take_loads()
            writes = [Write(part, [part.snapshot()]) for part in loaded]
            self._begin_here(counts=True)
            self._end_round()
            # The round has added the other workers' steps to what was loaded.
            self.registry.send(writes, wait=False)
            self.registry.pull(loaded)

    def extend(self, state: dict[int, Any], claims: Mapping[int, Claim]) -> dict[str, Any]:
        if self._loaded and not self.registry.resuming:
            self._resume_between_rounds(counts=True)
        servers, starts, gradients = {}, dict[int, Any](), {}
        for number, claim in claims.items():
            part = claim.part
            if isinstance(part, SharedTable) and (entry := state.pop(number, None)) is not None:
                entry = entry.read() if isinstance(entry, _TableEntry) else entry
                state |= {number: entry} if is_persistent(claim) and not _entries.is_blank(entry) else {}
            if not is_persistent(claim):
                continue
            servers[number] = self.states[claim.optimizer][claim.parameter]
            if isinstance(part, SharedTensor) and part.start is not None:
                starts[number] = part.start.clone()
            elif isinstance(part, SharedTable) and part.rows.has_local_steps and part.rows.held:
                starts[number] = torch.tensor(part.rows.held.ids), torch.tensor(part.rows.held.base)
            elif isinstance(part, SharedTable) and part in self._gradients:
                gradients[number] = [tuple(map(torch.tensor, each)) for each in self._gradients[part]]
        return {
            "servers": servers,
            "starts": starts,
            "gradients": gradients,
            "steps": self._steps,
            "weight": self._weight,
        }

    def take_loaded(
        self, optimizer: Optimizer, extra: Mapping[str, Any], rounds: Mapping[torch.Tensor, int], has_state: bool
    ) -> None:
        for claim, entry in self._unsaved.items():
            claim.optimizer.state[claim.parameter] = entry
        if "servers" in extra:
            own = {key: entry for key, entry in extra["servers"].items() if self.claims.all[key].optimizer is optimizer}
            self.states[optimizer].load(own, rounds)
            if extra["steps"] or self._steps:
                self._loaded = extra

    def has_loaded_steps(self) -> bool:
        return bool(self._loaded.get("steps"))

    def drop_loaded(self) -> None:
        self._loaded = {}
        super().drop_loaded()

    def _begin_here(self, counts: bool) -> None:
        self.registry.settle_set_up()
        self._resume_between_rounds(counts)
        self._take_loads()
        self._begin(counts)

    def _take_loads(self) -> list[Shared]:
        """The parameters that were loaded since the last local step. Their steps are dropped, so that is a write."""
        loaded: list[Shared] = []
        for claim in self.claims.all.values():
            if isinstance(part := claim.part, SharedTensor) and part.loads and part.loads.take():
                part.end_local_steps()
                loaded.append(part)
        tables = self._tables(self.claims.all.values())
        # A table with a rule has the same rows throughout a round. Only the rest of the model shows a load to be older.
        is_another_model = bool(loaded) or any(table.rows.is_replaced for table in tables)
        for table in tables:
            if table.rows.is_replaced or (table.rows.was_put_back and is_another_model):
                self._gradients.pop(table, None)
                loaded.append(table)
            table.rows.was_put_back = False
        return loaded

    def _resume_between_rounds(self, counts: bool) -> None:
        """Goes back to a loaded place between two rounds. The servers get the values from before its local steps."""
        if not (loaded := self._loaded):
            return
        self._loaded, reached = {}, dict[Claim, Any]()
        for claim in self.claims.all.values():
            part, start = claim.part, loaded["starts"].get(claim.parameter)
            if isinstance(part, SharedTensor):
                part.end_local_steps()
                if start is not None:
                    reached[claim] = claim.parameter.detach().clone()
                    claim.parameter.detach().copy_(start)
            elif isinstance(part, SharedTable):
                part.rows.has_local_steps = False
                if start is not None:
                    reached[claim] = (ids := start[0].numpy(force=True)), part.rows.pull(ids)
                    part.rows.write(ids, to_host(start[1]))
        self._begin(counts)
        for claim, values in reached.items():
            if isinstance(part := claim.part, SharedTensor):
                part.begin_local_steps()
                claim.parameter.detach().copy_(values)
            elif isinstance(part, SharedTable):
                part.rows.write(*values)
                part.rows.has_local_steps = True
        self._gradients = {
            table: [(ids.numpy(force=True), to_host(rows)) for ids, rows in loaded["gradients"][table.values]]
            for table in self._tables(self.claims.all.values())
            if table.values in loaded["gradients"]
        }
        self._weight = loaded["weight"]
        self._count_steps(loaded["steps"])

    def _local_table(self, claim: Claim) -> LocalTable:
        """What keeps the optimiser's state for a table, with the group's current settings."""
        rule = table_rule(claim.optimizer, options_of(claim.optimizer, claim.group))
        entry = claim.optimizer.state.get(claim.parameter, {})
        if isinstance(entry, _TableEntry):
            if rule._spec.slots <= entry.local.spec.rule.slots:
                entry.local.configure(rule)
                return entry.local
            entry = entry.read()  # A schedule has turned the momentum on.
        local = LocalTable(claim.part.name, claim.parameter.shape[1], rule)
        if not _entries.is_blank(entry):
            local.replace(_entries.replacements(local.spec, entry, None))
        claim.optimizer.state[claim.parameter] = entry = _TableEntry(local)
        if not is_persistent(claim):
            self._unsaved[claim] = entry
        return local

    def _count_steps(self, steps: int) -> None:
        self._steps = steps
        for table in self._tables(self.claims.all.values()):
            table.rows.next_step_commits = steps + 1 >= self._period

    def _after_step(self, weight: float) -> None:
        self._weight += weight
        self._count_steps(self._steps + 1)
        if self._steps >= self._period:
            self._end_round()

    def _end_round(self) -> None:
        weight, gradients, self._weight, self._gradients = self._weight, self._gradients, 0.0, {}
        self._count_steps(0)
        self._commit(weight, self.claims.all.values(), gradients)

    def _commit(
        self, weight: float, claims: Iterable[Claim], gradients: Mapping[SharedTable, list[tuple[Ids, Floats]]]
    ) -> None:
        trained = []
        for claim in claims:
            if isinstance(part := claim.part, SharedTensor):
                if (start := part.end_local_steps()) is not None:
                    part.tensor.push(start.numpy() - to_host(part.values))
                if start is not None or claim.parameter.requires_grad:
                    trained.append(claim.part)
            elif isinstance(part, SharedTable):
                for ids, rows in gradients.get(part, ()):
                    part.table.push(ids, rows)
                if part.rows.has_local_steps and (held := part.rows.held):
                    moved = held.base - to_host(held.weight)  # type: ignore[operator]
                    part.table.push(held.ids[used := moved.any(1)], moved[used])
                part.rows.has_local_steps = False
                trained.append(part)
        self.sync.commit(weight, trained)

    def _step_locally(self) -> None:
        hidden = {}
        for claim in self.claims.all.values():
            if isinstance(part := claim.part, SharedTensor):
                if part.start is None and claim.parameter.grad is not None:
                    part.begin_local_steps()
            elif isinstance(part, SharedTable) and (total := part.parameter.gradient.total):
                hidden[part.parameter.gradient], part.parameter.gradient.total = total, None
                ids, grads = total.used()
                if claim.own_rule:
                    self._gradients.setdefault(part, []).append((ids.copy(), grads.copy()))
                else:
                    part.rows.write(ids, self._local_table(claim).step(ids, part.rows.held_rows(ids), grads))
                    part.rows.has_local_steps = True
        try:
            self._is_stepping = True
            for optimizer in self.claims.optimizers:
                optimizer.step()
        finally:
            self._is_stepping = False
            for gradient, total in hidden.items():
                gradient.total = total
