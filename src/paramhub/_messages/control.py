"""What the coordinator says and hears. No parameter's values pass here.

A connection's first message sets its use. After a `Join...` it carries events; after `Heartbeat`, heartbeats; after
`Follow`, the log. Otherwise it carries calls, each with one answer.
"""

from typing import Annotated

from msgspec import Meta, Struct

from paramhub._errors import Failure
from paramhub._settings import ClusterConfig
from paramhub._spec import Change, Count, Name, Spec
from paramhub._stats import Record


class Message(Struct, frozen=True, tag=True, array_like=True):
    pass


_Host = Annotated[str, Meta(max_length=512)]


class Process(Struct, frozen=True):
    """A server or a worker. `host` and `pid` are None for one that has not joined yet."""

    host: _Host | None
    pid: Count | None
    alive: bool = True


class ServerAddress(Struct, frozen=True):
    """Where a server listens: on TCP, and on a Unix socket that only its own host has."""

    tcp: _Host
    local: _Host


# Joining, and events


class JoinWorker(Message, frozen=True):
    process: Process
    rank: Count | None
    ticket: Count = 0  # from the driver, if it launched this worker


class JoinServer(Message, frozen=True):
    process: Process
    index: Count | None
    address: ServerAddress


class JoinDriver(Message, frozen=True):
    pass


class Joined(Message, frozen=True):
    member: Count
    config: ClusterConfig
    rank: Count = 0  # or a server's index
    steps: Count = 0
    position: Count = 0
    resumed: bool = False


class Heartbeat(Message, frozen=True):
    member: Count


class Ping(Message, frozen=True):
    """Asks for the statistics since the last. The answer repeats `serial`."""

    serial: Count


class Recorded(Message, frozen=True):
    serial: Count
    record: Record


class Servers(Message, frozen=True):
    """Sent once all servers have joined, and again when one is lost, whose address is then None."""

    addresses: list[ServerAddress | None]


class Lost(Message, frozen=True):
    cause: str


class Evicted(Message, frozen=True):
    """Tells the driver that a worker it launched counts as dead, though its process may linger."""

    ticket: Count


Event = Ping | Servers | Lost | Evicted


# Calls of workers and of the driver


class Begin(Message, frozen=True):
    """Asks for the latest position, and marks the start of a worker's step."""


class Commit(Message, frozen=True):
    stage: Count  # 0: nothing was staged
    weight: Annotated[float, Meta(ge=0, le=1e308)]
    names: list[Name]
    changes: dict[Name, Change]


class Barrier(Message, frozen=True):
    changes: dict[Name, Change]


class Leave(Message, frozen=True):
    changes: dict[Name, Change]
    failed: bool


class Open(Message, frozen=True):
    """Looks a parameter up. With `declared`, the answer says whether that declaration is news."""

    name: Name
    wait: bool = False
    declared: Change | None = None


class Declare(Message, frozen=True):
    spec: Spec
    stage: Count


class Run(Message, frozen=True):
    """Has a staged assignment or writing function performed."""

    stage: Count


class Abandon(Message, frozen=True):
    stage: Count


class Set(Message, frozen=True):
    changes: dict[Name, Change]


class GetStatus(Message, frozen=True):
    pass


class GetStats(Message, frozen=True):
    pass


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
    cause: str


class SaveModel(Message, frozen=True):
    path: str


class LoadModel(Message, frozen=True):
    path: str


class AwaitResume(Message, frozen=True):
    pass


class Publish(Message, frozen=True):
    """A rule or function: its pickle, or the reason that there is none. Also an entry of the log."""

    key: str
    pickled: bytes
    problem: str
    signature: bytes


DriverCommand = StartRun | Launch | EndRun | ServerEnded | SaveModel | LoadModel | AwaitResume | Publish
Command = Begin | Commit | Barrier | Leave | Open | Declare | Run | Abandon | Set | GetStatus | GetStats | DriverCommand


class Call(Message, frozen=True):
    member: Count  # 0: a visitor, who may only look
    command: Command


class Reached(Message, frozen=True):
    """The call has taken effect for whoever needs this position of the log."""

    position: Count
    applied: bool = True


class Opened(Message, frozen=True):
    position: Count
    spec: Spec | None
    news: bool = False


class Ticket(Message, frozen=True):
    number: Count  # 0: the rank has failed for good
    cause: str = ""


class Status(Message, frozen=True):
    """A cluster at one moment: the rounds applied, and its servers and workers, each with `host`, `pid`, `alive`."""

    round: Count
    servers: list[Process]
    workers: list[Process]


Answer = Reached | Opened | Ticket | Status | Recorded | Joined | Failure


# The log: every server applies these in one order. An entry's position is its number, from 1.

StageKey = tuple[Count, Count]  # a member, and its number for what it staged


class Follow(Message, frozen=True):
    member: Count


class Round(Message, frozen=True):
    copy: Count
    steps: list[tuple[StageKey, float]]  # in the order of ranks, with their weights, all above 0
    names: list[Name]


class Configure(Message, frozen=True):
    changes: dict[Name, Change]


class Perform(Message, frozen=True):
    key: StageKey


class Discard(Message, frozen=True):
    key: StageKey


class Forget(Message, frozen=True):
    """A member is gone. Only what it committed stays staged."""

    member: Count
    committed: list[Count]


class Reconcile(Message, frozen=True):
    copy: Count


class File(Struct, frozen=True):
    """A file of a saved model."""

    name: Annotated[str, Meta(pattern=r"\A[0-9a-z-]{1,80}\.safetensors\Z")]
    bytes: Count
    xxh3: str
    shard: Count
    rows: Count = 0


class SavedParameter(Struct, frozen=True):
    spec: Spec
    rounds: Count
    files: list[File]


class Save(Message, frozen=True):
    folder: str
    writers: list[Count]  # the server that writes each shard


class Load(Message, frozen=True):
    """Reads parameters aside. `Install` follows once every server has answered."""

    folder: str
    shards: Count
    parameters: list[SavedParameter]


class Install(Message, frozen=True):
    load: Count
    wanted: bool


class Confirm(Message, frozen=True):
    pass


Entry = Round | Configure | Perform | Discard | Forget | Reconcile | Publish | Save | Load | Install | Confirm


class Done(Message, frozen=True):
    """A server's answer to `Save`, `Load` and `Confirm`."""

    position: Count
    failure: Failure | None
    saved: list[SavedParameter]


ToCoordinator = JoinWorker | JoinServer | JoinDriver | Heartbeat | Follow | Call | Recorded | Done
