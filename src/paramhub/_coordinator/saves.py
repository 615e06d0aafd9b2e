"""Saving and loading, as entries of the log. Servers write the parts; the manifest is written here."""

import functools
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec import structs

from paramhub import _code
from paramhub._checkpoint import manifest
from paramhub._coordinator.catalog import Catalog
from paramhub._coordinator.log import Answers, Log
from paramhub._coordinator.loop import Loop
from paramhub._errors import CheckpointError, Failure
from paramhub._messages import control
from paramhub._settings import Checkpoints, ClusterConfig

_log = logging.getLogger("paramhub.coordinator")
Then = Callable[[Failure | None], None]


class Saves:
    def __init__(
        self, config: ClusterConfig, checkpoints: Checkpoints | None, loop: Loop, log: Log, catalog: Catalog
    ) -> None:
        self.checkpoints = checkpoints
        self.steps = [0] * config.workers  # each rank's settled steps in this run
        self._config, self._loop, self._log, self._catalog = config, loop, log, catalog
        self._disk = ThreadPoolExecutor(1)  # syncing may take long, and checkpoints must finish in their order
        self._under_way: dict[Path, list[Callable[[], None]]] = {}  # with the saves that wait for that folder
        self._resumed: list[Failure | None] = []
        self._awaiting_resume: list[Then] = []

    def save(self, path: Path, then: Then) -> None:
        self._save(lambda: path, then, lambda: None)

    def checkpoint(self, then: Then) -> None:
        if not self.checkpoints:
            then(None)
            return
        folder, keep = Path(self.checkpoints.path), self.checkpoints.keep
        self._save(
            lambda: manifest.checkpoint_path(folder, self._log.round), then, lambda: manifest.prune(folder, keep)
        )

    def after_rounds(self, count: int) -> None:
        if self.checkpoints and self._log.round % self.checkpoints.every < count:
            self.checkpoint(_warn)

    def load(self, path: Path, then: Then) -> None:
        """All servers read the model aside first, so that one damaged file changes nothing anywhere."""
        folder, model = manifest.read(path)
        self._check(model)

        def install(answers: Answers) -> None:
            failure = self._log.failure(answers)
            try:
                self._check(model)  # again, for what was declared meanwhile
            except ValueError as error:
                failure = Failure.of(error)
            self._install(model, position, wanted=failure is None)
            self._log.ask(control.Confirm(), lambda answers: then(failure or self._log.failure(answers)))

        position = self._log.ask(control.Load(str(folder), model.shards, model.parameters), install)

    def resume(self, folder: Path, model: manifest.Model) -> None:
        """The first entries of the log. There is nothing to go back to, so workers need not wait for the verdict."""

        def finish(answers: Answers) -> None:
            self._resumed.append(self._log.failure(answers))
            for then in self._awaiting_resume:
                self.await_resume(then)

        self.steps[:] = model.steps
        self._install(model, self._log.ask(control.Load(str(folder), model.shards, model.parameters), finish), True)

    def await_resume(self, then: Then) -> None:
        if self._resumed:
            then(self._resumed[0])
        else:
            self._awaiting_resume.append(then)

    def _check(self, model: manifest.Model) -> None:
        for parameter in model.parameters:
            self._catalog.check(parameter.spec)

    def _install(self, model: manifest.Model, load: int, wanted: bool) -> None:
        self._log.level_copies()
        self._log.append(control.Install(load, wanted))
        if wanted:
            self._log.round = max(self._log.round, model.round)
            for parameter in model.parameters:
                self._catalog.add(parameter.spec)

    def _save(self, where: Callable[[], Path], then: Then, tidy: Callable[[], None]) -> None:
        path, again = where(), functools.partial(self._save, where, then, tidy)
        if path in self._under_way:
            self._under_way[path].append(again)
            return
        try:
            if failure := self._log.failure({}):
                then(failure)
                return
            parts = manifest.begin(path)
        except CheckpointError as error:
            then(Failure.of(error))
            return
        self._under_way[path] = []
        self._log.level_copies()
        writers = self._log.first_holders()
        model = manifest.Model(self._log.round, self.steps.copy(), self._config.shards, parts.name, [])

        def end(next_action: Callable[[], None]) -> None:
            for action in (next_action, *self._under_way.pop(path)):
                action()

        def on_disk(answers: Answers, failure: Failure | None) -> None:
            complete = all(writer in answers for writer in writers)
            try:
                if failure or not complete:
                    manifest.abandon(parts)
                else:
                    manifest.finish(parts, structs.replace(model, parameters=_joined(answers)))
                    tidy()
            except Exception as error:
                failure = Failure.of(error)
            self._loop.post(lambda: end(functools.partial(then, failure) if failure or complete else again))

        def written(answers: Answers) -> None:
            self._disk.submit(on_disk, answers, self._log.failure(answers))

        self._log.ask(control.Save(str(parts), writers), written)


def _joined(answers: Answers) -> list[control.SavedParameter]:
    parameters: dict[str, control.SavedParameter] = {}
    for _, done in sorted(answers.items()):
        for saved in done.saved:
            rule = saved.spec.rule
            spec = structs.replace(saved.spec, rule=structs.replace(rule, code=_code.lasting(rule.code)))
            parameters.setdefault(spec.name, control.SavedParameter(spec, saved.rounds, [])).files.extend(saved.files)
    return list(parameters.values())


def _warn(failure: Failure | None) -> None:
    if failure:
        _log.warning("a checkpoint failed, and training goes on: %s", failure.text)
