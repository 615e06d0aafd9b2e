"""What the coordinator says and hears. No parameter's values pass here.

A connection's first message sets its use. After `Join` it carries events; after `Heartbeat`, heartbeats; after
`Follow`, the log. Otherwise it carries calls, each with one answer.

Every message may be sent again, with the same result.
"""

import secrets
from typing import Annotated, Literal

from msgspec import Meta, Struct

from paramhub._core import limits
from paramhub._core.declaration import Standing
from paramhub._core.errors import Failure
from paramhub._core.settings import ClusterConfig
from paramhub._core.spec import Change, Count, Decay, Name, Setting, Spec
from paramhub._protocol.base import Host, Message
from paramhub._protocol.entries import Done, Publish
from paramhub._protocol.secure import Advert, Cohort
from paramhub._protocol.shard_map import ServerAddress, ShardMap
from paramhub._stats import Record

Role = Literal["driver", "worker", "server", "reader"]
Point = tuple[int, ...]  # of a barrier
STOPPED = "the cluster was told to stop"
RETIRED = "the cluster was resized, and needs this server no longer"


class Process(Struct, frozen=True):
    """A coordinator, a server or a worker.

    Attributes:
        host: The name of its host, or None before it has joined.
        pid: Its process id, or None before it has joined.
        alive: Whether it is in the cluster now.
    """

    host: Host | None
    pid: Count | None
    alive: bool = True


NO_PROCESS = Process(None, None, alive=False)

# Joining, and events


class Join(Message, frozen=True):
    """A process picks its own random number as a member, so that it can join again when the coordinator restarts."""

    member: Annotated[int, Meta(ge=1, le=2**63 - 1)]
    role: Role
    process: Process
    rank: Count | None = None  # or a server's index
    incarnation: Count = 0  # from the driver, if it launched this process
    address: ServerAddress | None = None
    again: bool = False
    interpreter: Count = secrets.randbits(62)  # A container that is started again has the same host and pid.


class Joined(Message, frozen=True):
    config: ClusterConfig
    rank: Count = 0
    steps: Count = 0
    position: Count = 0
    resumed: bool = False  # the worker continues a rank that another process began, or a job that has resumed
    epoch: Count = 0  # how often the coordinator has started; a member never goes back to an earlier one
    persistent: bool = False  # the coordinator may come back even after its address has refused a connection
    map: ShardMap | None = None  # for a server that holds shards from the start
    restartable: bool = False  # the driver may start the worker again, or the job may resume from a checkpoint
    drops: Count = 0  # as in `Reached`


class Heartbeat(Message, frozen=True):
    member: Count


class Follow(Message, frozen=True):
    """Asks for the log after `position`. Later it tells how far the server has come."""

    member: Count
    position: Count


class Ping(Message, frozen=True):
    """Answered with a `Pong`, unless `serial` is 0 and there is nothing to report."""

    serial: Count
    oldest_pending: Count = 0  # A server may forget its `Done` for earlier entries of the log.


class Invalidate(Message, frozen=True):
    """Tells a worker that what it has prefetched before this position is out of date. It answers with a `Pong`."""

    serial: Count
    position: Count


class Pong(Message, frozen=True):
    serial: Count
    record: Record


class Write(Message, frozen=True):
    """Tells a server where to write a snapshot or, with no folder, to give it up."""

    snapshot: Count
    folder: str


class Lost(Message, frozen=True):
    cause: str


class Evicted(Message, frozen=True):
    """Tells the driver that a worker it launched counts as dead, though its process may linger."""

    incarnation: Count


class Roster(Message, frozen=True):
    """Tells the driver which servers it should have running: an incarnation for each index."""

    incarnations: dict[Count, Count]


Event = Ping | Invalidate | ShardMap | Write | Lost | Evicted | Roster

# Calls of members


class Begin(Message, frozen=True):
    """Asks for the latest position, and marks the start of a worker's step."""


class Renew(Message, frozen=True):
    """Fails unless the caller is still a member.

    A worker uses what it has prefetched only for one tick after it sent this call or a commit. A change that would
    have to tell a dead worker waits that long instead, so a frozen worker never wakes to read what is out of date.
    """


class Clip(Struct, frozen=True, array_like=True):
    """Asks that the round's mean gradient of these parameters has at most this norm."""

    max_norm: Annotated[float, Meta(ge=0, le=1e308)]
    names: list[Name]


class Commit(Message, frozen=True):
    stage: Count
    epoch: Count
    weight: Annotated[float, Meta(ge=0, le=1e308)]
    names: list[Name]  # empty if nothing was staged
    changes: dict[Name, Change] = {}
    prefetches: bool = False
    metrics: dict[Name, float] = {}
    done: dict[Name, list[Count]] = {}  # tasks
    clip: Clip | None = None
    advanced: dict[Name, dict[Count, Count]] = {}  # row groups that the step has done in part, with their rows so far
    attempt: Count = 0  # that of the cohort, if the step has masked pushes


class Advertise(Message, frozen=True):
    """Begins a step with masked pushes. The answer has the `cohort`, once every other worker has ended its step."""

    advert: Advert


class Deal(Message, frozen=True):
    """Sealed shares of the caller's secrets, for each other rank. The answer has the `shares` that they have dealt."""

    attempt: Count
    shares: dict[Count, Annotated[bytes, Meta(max_length=256)]]


class Reveal(Message, frozen=True):
    """Follows a commit whose answer has `included`. It has a share of one secret of each rank, and ends the step."""

    shares: dict[Count, Annotated[bytes, Meta(max_length=256)]]


class Meet(Message, frozen=True):
    """Waits until no rank is computing, so that a change can neither disturb a reader nor be made twice.

    With `everyone`, the caller is out of the rounds meanwhile, so the others train on until they come here too.
    """

    offers: dict[str, Count]
    everyone: bool = False


SavedName = Annotated[str, Meta(pattern=r"\A\w([\w .=-]{0,98}[\w=-])?\Z")]


class Gather(Message, frozen=True):
    """The ranks at a barrier get each other's `data`. With a `root`, only that rank has any."""

    data: bytes | None
    root: Count | None = None


class UseSaved(Message, frozen=True):
    """The servers save the model under a name, or `load` it. The coordinator makes this call once a barrier opens."""

    name: SavedName
    load: bool


class Barrier(Message, frozen=True):
    """With a `purpose`, the answer is not `applied` if the other ranks have fulfilled that without this one."""

    changes: dict[Name, Change]
    point: Annotated[Point, Meta(max_length=limits.POINT_LENGTH)] = ()  # empty if it is matched by count
    purpose: Gather | UseSaved | None = None
    kept: dict[Name, list[Count]] = {}  # the row groups that its current step has rows of, which it goes on holding


class Leave(Message, frozen=True):
    changes: dict[Name, Change]
    failed: bool
    metrics: dict[Name, float] = {}
    unfinished: bool = False  # it is closed while an exception is under way, so another process may continue its rank


class OpenFiles(Message, frozen=True):
    """Makes tasks of the row groups of these files, each of which is its key and the rows of its groups.

    The answer is not `applied` if all of these files are done.
    """

    name: Name
    files: list[tuple[Count, list[Count]]]
    shuffle: bool


class TakeTask(Message, frozen=True):
    name: Name
    count: Count | None  # None for the row groups of files


class ReturnTasks(Message, frozen=True):
    numbers: dict[Name, list[Count]]


class Open(Message, frozen=True):
    """Looks a parameter up. With the `declared` settings, the answer says how they stand among the other workers'."""

    name: Name
    wait: bool = False
    declared: dict[str, Setting] | None = None


class ListNames(Message, frozen=True):
    unclaimed: bool = False  # only those that were loaded, and that no worker has opened since


class Declare(Message, frozen=True):
    """Creates a staged parameter, unless one of that name has a rule already and `replace` is False."""

    spec: Spec
    stage: Count
    epoch: Count
    replace: bool = False


class SetUpCall(Struct, frozen=True, array_like=True):
    """Identifies a change that a worker makes before its process's first step."""

    name: Name
    digest: Annotated[str, Meta(min_length=1, max_length=40)]
    idempotent: bool


class Act(Message, frozen=True):
    """Has a staged assignment, deletion or writing function performed, and waits for that.

    Of the workers that give the same `conflict_key` within a round, the lowest rank wins. With `results`, no shard
    moves until the caller has sent `Collected`, or is gone. The answer is not `applied` if a lower rank has won, or
    if a restarted worker repeats its `set_up`.
    """

    stage: Count
    epoch: Count
    conflict_key: str = ""
    results: bool = False
    set_up: SetUpCall | None = None


class Abandon(Message, frozen=True):
    stage: Count


class Collected(Message, frozen=True):
    """The caller no longer needs the results of this stage. After an interrupt, this may overtake the stage's `Act`."""

    stage: Count


class Set(Message, frozen=True):
    changes: dict[Name, Change]


class SetOptions(Message, frozen=True):
    name: Name
    options: dict[Literal["min_count", "max_rows", "expire_after", "decay", "bits"], int | Decay | None]


class Unreachable(Message, frozen=True):
    """The caller cannot reach these servers. The answer is a failure if it is to blame."""

    servers: dict[Count, ServerAddress]
    reached: Count  # how many other servers have answered it
    cause: str


class Checkpoint(Message, frozen=True):
    """Waits for a checkpoint of the latest round, if the cluster writes any."""

    delta: bool = False  # a delta is enough, and nothing is written if the folder holds every change already


# Calls that need only the token


class GetStatus(Message, frozen=True):
    pass


class GetSummary(Message, frozen=True):
    """Unlike `GetStats`, it asks no other process, and so may come often."""


class GetStats(Message, frozen=True):
    pass


class Resize(Message, frozen=True):
    servers: Count


# Calls that need the driver's key


class StartRun(Message, frozen=True):
    restarts: Count


class Launch(Message, frozen=True):
    """Asks whether a rank may be started, for the first time or after its process ended with no result."""

    rank: Count


class EndRun(Message, frozen=True):
    failed: bool


class ServerEnded(Message, frozen=True):
    index: Count
    incarnation: Count
    cause: str
    no_room: bool = False  # it never ran, as the engine had no slot for it


class SaveModel(Message, frozen=True):
    path: str


class LoadModel(Message, frozen=True):
    path: str
    names: list[Name] | dict[Name, Name] | None = None
    state: bool = True


class DropParameter(Message, frozen=True):
    name: Name


class AwaitResume(Message, frozen=True):
    pass


class Shutdown(Message, frozen=True):
    """Tells every member that the cluster has ended, so that none waits for a new coordinator."""

    cause: str


WorkerCommand = Commit | Advertise | Deal | Reveal | Barrier | Meet | Leave | OpenFiles | TakeTask | ReturnTasks
ChangeCommand = Declare | Act | Abandon | Collected | Set | SetOptions
MemberCommand = Begin | Renew | Open | ListNames | Unreachable | Checkpoint
VisitorCommand = GetStatus | GetSummary | GetStats | Resize
DriverCommand = (
    StartRun | Launch | EndRun | ServerEnded | SaveModel | LoadModel | DropParameter | AwaitResume | Shutdown | Publish
)
Command = WorkerCommand | ChangeCommand | MemberCommand | VisitorCommand | DriverCommand | UseSaved
CallId = tuple[Count, Count, Count]


class Call(Message, frozen=True):
    """`id` is the member, or 0 for a visitor; a stream, which has one call at a time; and the call's number in it."""

    id: CallId
    command: Command


class Piece(Struct, frozen=True, array_like=True):
    """The row group that a task stands for. Its rows before `start` are done."""

    file: Count
    group: Count
    start: Count
    shuffled: bool


class Dealt(Struct, frozen=True, array_like=True):
    numbers: list[Count]
    finished: bool = False  # all numbers are done
    pieces: list[Piece] = []  # one for each number, if they are row groups


class Reached(Message, frozen=True):
    """The answer to most calls. A read at this log position sees the call's change."""

    position: Count
    written: Count = 0  # the position of the last entry that changed a parameter
    applied: bool = True
    tasks: dict[Name, Dealt] = {}
    offers: dict[Count, dict[str, Count]] = {}  # of the ranks that have met
    drops: Count = 0  # how many parameters have been dropped so far
    gathered: list[bytes] = []  # in the order of ranks
    cohort: Cohort | None = None
    shares: dict[Count, bytes] = {}
    included: list[Count] = []  # the ranks whose masked pushes are in the round


class Restage(Message, frozen=True):
    """The stage was of an earlier epoch, and nothing of it took effect."""


class Opened(Message, frozen=True):
    position: Count
    spec: Spec | None
    standing: Standing = "plain"


class Names(Message, frozen=True):
    names: list[Name]


class Incarnation(Message, frozen=True):
    """Numbers one start of a process, so that the coordinator can tell the process from an earlier one."""

    number: Count  # 0: the rank has failed for good
    cause: str = ""


class Status(Message, frozen=True):
    """A cluster at one moment.

    Attributes:
        round: The number of rounds that have been applied.
        servers: The process of each server.
        workers: The process of each rank.
        copies: The fewest live, up-to-date copies that any shard has.
        coordinator: The coordinator's process.
    """

    round: Count
    servers: list[Process]
    workers: list[Process]
    copies: Count
    coordinator: Process


class Summary(Message, frozen=True):
    status: Status
    steps: Count
    metrics: dict[Name, float]  # the latest value of each
    checkpoint_age: float | None  # in seconds; None until this cluster has written one
    unsaved: bool = False  # the cluster has a folder of checkpoints, which lacks changes that have been applied


Answer = Reached | Restage | Opened | Names | Incarnation | Status | Summary | Pong | Joined | Failure
ToCoordinator = Join | Heartbeat | Follow | Call | Pong | Done
