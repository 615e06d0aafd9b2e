"""All that the coordinator knows, and all that can happen to it. A journal is one state and the inputs since."""

from msgspec import Struct

from paramhub._coordinator.catalog import CatalogState
from paramhub._coordinator.disk import DiskDone
from paramhub._coordinator.disk_queue import DiskState
from paramhub._coordinator.files import progress_of
from paramhub._coordinator.groups import GroupsState
from paramhub._coordinator.loads import LoadsState
from paramhub._coordinator.log import LogState
from paramhub._coordinator.members import MembersState
from paramhub._coordinator.migration import MigrationState
from paramhub._coordinator.ranks import RunState
from paramhub._coordinator.saves import CheckpointPolicy, Progress, SavesState
from paramhub._coordinator.servers import ServersState
from paramhub._coordinator.set_up import SetUpRecord, SetUpState
from paramhub._coordinator.tally import Tally
from paramhub._core.settings import ClusterConfig
from paramhub._protocol import control, entries
from paramhub._protocol.base import Message
from paramhub._protocol.saved import Model, Source


class Started(Message, frozen=True):
    """A process has become the coordinator. Only the first is given a checkpoint to resume from."""

    process: control.Process
    resume: tuple[Source, Model] | None = None


class Reported(Message, frozen=True):
    member: int
    report: control.Pong | entries.Done


class Gone(Message, frozen=True):
    member: int
    cause: str
    lingers: bool = False


class Tick(Message, frozen=True):
    pass


class DeltaDue(Message, frozen=True):
    pass


class Journalled(Message, frozen=True):
    """The journal has failed for this cause or, with none, works again."""

    failure: str


Input = (
    Started | control.Join | control.Follow | control.Call | Reported | Gone | Tick | DeltaDue | DiskDone | Journalled
)


class State(Struct):
    config: ClusterConfig
    persistent: bool  # the journal outlives the driver
    servers: ServersState
    migration: MigrationState
    log: LogState
    saves: SavesState
    members: MembersState
    groups: GroupsState
    catalog: CatalogState
    loads: LoadsState
    set_up: SetUpState
    tally: Tally
    disk: DiskState
    run: RunState | None = None
    epoch: int = 0  # how often a coordinator has started
    process: control.Process = control.NO_PROCESS
    held: list[control.Call] = []  # until a migration's pause is over
    journal_failure: str = ""

    def progress(self) -> Progress:
        set_up = SetUpRecord(self.set_up).copy()
        if self.run:
            tasks = {name: each.progress() for name, each in self.run.tasks.items() if not each.files}
            batches = progress_of({name: each.files for name, each in self.run.tasks.items() if each.files})
            return Progress([rank.steps for rank in self.run.ranks], tasks, set_up, batches)
        resume, workers = self.loads.resume, self.config.workers
        steps = ((resume.steps if resume else []) + [0] * workers)[:workers]
        return Progress(steps, resume.tasks if resume else {}, set_up, resume.batches if resume else [])

    @classmethod
    def first(
        cls, config: ClusterConfig, policy: CheckpointPolicy | None, seed: str, launched: bool, persistent: bool = False
    ) -> "State":
        """`launched` says that the driver starts the servers. `seed` is a random text."""
        return cls(
            config,
            persistent,
            ServersState.first(config, launched),
            MigrationState(list(range(config.servers))),
            LogState(applied=dict.fromkeys(range(config.servers), 0)),
            SavesState(seed, policy),
            *(MembersState(), GroupsState(), CatalogState(), LoadsState(), SetUpState(), Tally(), DiskState()),
        )
