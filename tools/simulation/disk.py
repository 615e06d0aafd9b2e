"""The disk that saves go to. It checks each save, and outlives a run so that the job can resume."""

import collections
from typing import NamedTuple

from msgspec import structs

from paramhub._checkpoint import reading
from paramhub._coordinator import disk
from paramhub._core.errors import CheckpointError, Failure
from paramhub._protocol import control
from paramhub._protocol.saved import Lineage, Model, Source
from paramhub._store.shards import new_shard
from simulation import checks
from simulation.reference import TOTAL, Counters
from simulation.scheduler import Violation, sleep, world


class Saved(NamedTuple):
    model: Model
    counters: Counters
    run: int
    position: int  # Of its snapshot, in that run's log.


class Disk:
    def __init__(self, run, earlier):
        self._run, self.full_until = run, 0.0
        self.model = None  # The driver's last save.
        self._files = earlier._files if earlier else collections.defaultdict(list)
        self._checkpoints, self._deltas = (earlier._checkpoints, earlier._deltas) if earlier else ({}, {})
        self._resumed = self._chain()

    def to_resume(self):
        """What the driver gives the coordinator, and the reference's counters at that state."""
        if not self._resumed:
            return None
        model, counters = self._resumed[-1][:2]
        lineage = model.lineage and Lineage(model.lineage.history, model.lineage.position, max(self._deltas, default=0))
        return (Source("/saves", model.parts), structs.replace(model, lineage=lineage)), counters.copy()

    def require(self, position, when):
        """The folder of checkpoints must hold every change of this run up to the position."""
        chain = self._chain()
        if position > (held := chain[-1].position if chain and chain[-1].run == self._run.number else 0):
            raise Violation(f"{when}, the folder holds the position {held}, and lacks the change at {position}")

    def write_parts(self, folder, shard, parameters, its_parts, file_bytes):
        for number, part in its_parts:
            self._require_room()
            self._files[folder].append((parameters[number].spec.name, part))
            sleep(world.log_uniform(1e-3, 0.03))
        return parameters

    def read_parts(self, source, shard, shards, pager):
        held = {}
        for model in [each.model for each in self._resumed] if source.path == "/saves" else [self._to_load()]:
            before, held = held, {}
            for saved in model.parameters:
                name = saved.spec.name
                held[name] = before[name] if saved.partial else new_shard(saved.spec, shard, shards)
                pager.adopt(held[name])
                held[name].respecify(saved.spec)
                held[name].t = saved.rounds
            for name, part in self._files[model.parts]:
                if name in held:
                    held[name].restore(part)
        return list(held.values())

    def perform(self, number, job):
        sleep(world.log_uniform(1e-3, 0.05))
        try:
            if isinstance(job, control.LoadModel):
                return disk.DiskDone(number, found=(Source(job.path, (model := self._to_load()).parts), model))
            if isinstance(job, disk.BeginSave):
                self._require_room()
                return disk.DiskDone(number, parts_folder=job.parts)
            if isinstance(job, disk.FinishSave):
                self._finish(job.model)
        except CheckpointError as error:
            return disk.DiskDone(number, Failure.of(error))
        return disk.DiskDone(number)

    def _to_load(self):
        """Only the counters are loaded, so that the learned bits stay comparable."""
        wanted = [each for each in self.model.model.parameters if each.spec.name in ("ledger", TOTAL)]
        return structs.replace(self.model.model, parameters=wanted)

    def _require_room(self):
        if world.now < self.full_until:
            raise CheckpointError("No space left on device")

    def _finish(self, model):
        """A new coordinator repeats this, and is then told that it has taken effect."""
        run, finished = self._run, (self.model, *self._checkpoints.values(), *self._deltas.values())
        if any(each and each.model.parts == model.parts for each in finished):
            return
        self._require_room()
        for save in run.coordinator.state.saves.saves:
            if save.model and save.model.parts == model.parts:
                checks.check_save(model, self._files[model.parts], save.snapshot, run.reference, run.job.drops_steps)
                run.counts["saves"] += 1
                saved = Saved(model, run.reference.at(save.snapshot), run.number, save.snapshot)
                if save.kind == "save":
                    self.model = saved
                elif save.kind == "delta":
                    self._deltas[model.lineage.deltas] = saved
                else:
                    self._checkpoints[model.round] = saved

    def _chain(self):
        """The newest checkpoint, and the deltas that lead on from it."""
        chain = [self._checkpoints[max(self._checkpoints)]] if self._checkpoints else []
        if chain and (first := chain[0].model.lineage):
            for number in range(first.deltas + 1, max(self._deltas, default=0) + 1):
                if reading.applies(reading.Save("", self._deltas[number].model), chain[-1].model.lineage):
                    chain.append(self._deltas[number])
        return chain
