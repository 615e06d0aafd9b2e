"""The entries of the log, which every server applies in one order. An entry's position is its number, from 1."""

from typing import Annotated

from msgspec import Meta, Struct

from paramhub._core.errors import Failure
from paramhub._core.spec import Change, Count, Name, Spec
from paramhub._protocol.base import Message, StageKey
from paramhub._protocol.saved import SavedParameter, Source
from paramhub._protocol.secure import Unmasking
from paramhub._protocol.shard_map import ShardMap


class Round(Message, frozen=True):
    rank: Count  # of one of its workers, which decides the partitions that it applies to
    steps: list[tuple[StageKey, float, bool]]  # in the order of ranks, with their weights and whether they are staged
    names: tuple[Name, ...]
    clipped: tuple[Name, ...] = ()  # the parameters whose summed gradients are multiplied by `factor`
    factor: float = 1.0
    unmasking: list[Unmasking] = []


class Configure(Message, frozen=True):
    changes: dict[Name, Change]


class Discard(Message, frozen=True):
    key: StageKey


class Forget(Message, frozen=True):
    """A member is gone. Only what it committed stays staged."""

    member: Count
    committed: list[Count]


class Reconcile(Message, frozen=True):
    """A server group adds its changes to the master, and takes the master's values."""

    group: Count


class Publish(Message, frozen=True):
    """A rule or function: its pickle, or the reason that there is none. Also a call of the driver."""

    key: str
    pickled: bytes
    problem: str
    signature: bytes


class Switch(Message, frozen=True):
    """Ends a `StartCopy`: the new map takes effect or, with None, what was copied is dropped."""

    map: ShardMap | None


# Every server answers each of the following with `Done`.


class Perform(Message, frozen=True):
    """Performs a staged action that is no step."""

    key: StageKey


class Measure(Message, frozen=True):
    """Sums a round's steps without applying them, for the norm of the gradients that it clips."""

    round: Round


class Alter(Message, frozen=True):
    """Gives a parameter other limits or bits."""

    spec: Spec


class Drop(Message, frozen=True):
    name: Name


class Snapshot(Message, frozen=True):
    """Each shard's writer takes a snapshot, and answers once a `Write` event has had it written."""

    writers: list[Count]
    changes: bool = False  # only those since the last such snapshot, or since tracking began
    repeat: bool = False  # the last such snapshot was not saved, so this one includes its changes
    track: bool = False  # tracking begins here
    optional: bool = False  # it waits behind another, and is given up sooner than hold up the rounds


class Load(Message, frozen=True):
    """Reads parameters aside. `Install` follows once every server has answered."""

    source: Source


class Install(Message, frozen=True):
    load: Count
    wanted: bool
    track: bool = False


class StartCopy(Message, frozen=True):
    """Servers copy what `target` gives them from the servers of `source`, and answer once nearly caught up."""

    source: ShardMap
    target: ShardMap


class CatchUp(Message, frozen=True):
    """They copy the rest, up to this position. No value changes from here to the `Switch`."""


class Confirm(Message, frozen=True):
    """Shows that the servers have applied all earlier entries."""


Acknowledged = Perform | Measure | Alter | Drop | Snapshot | Load | Install | StartCopy | CatchUp | Confirm
Entry = Round | Configure | Discard | Forget | Reconcile | Publish | Switch | Acknowledged


class Done(Struct, frozen=True, tag=True, array_like=True):
    position: Count
    failure: Failure | None = None
    saved: list[SavedParameter] = []
    outcomes: dict[Count, Failure | None] = {}  # of `Perform`, by partition
    squares: dict[Count, dict[Annotated[int, Meta(ge=-328, le=300)], Count]] = {}  # of `Measure`, by partition
