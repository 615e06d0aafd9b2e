"""What a server is asked. A request names its arrays by address and size; the arrays themselves are never parsed."""

from typing import Annotated

from msgspec import Meta, Struct

from paramhub._errors import Failure
from paramhub._messages.control import Message
from paramhub._spec import Change, Count, Name, Spec

INLINE = -1  # the address of an array that follows on the socket, not in shared memory
Blob = tuple[Annotated[int, Meta(ge=INLINE, le=2**62)], Count]


class Attach(Message, frozen=True):
    """A connection's first message: who asks, and about which shard."""

    member: Count
    copy: Count
    shard: Count


class PullRows(Message, frozen=True):
    """In: ids. Out: rows."""

    name: Name
    zeros: bool


class PullPieces(Message, frozen=True):
    """Out: one run of values for each (tensor, start), unless the asker has its version. Numbers: the versions."""

    pieces: list[tuple[Name, Count, int]]


class CountRows(Message, frozen=True):
    name: Name


class ReadChunk(Message, frozen=True):
    """Extras: ids and rows."""

    name: Name
    start: Count


class Compute(Message, frozen=True):
    """In: the encoded arguments. Extras: the encoded results. Staged, it is a writing function."""

    name: Name
    code: str
    slot: int | None


class Prepare(Message, frozen=True):
    """Compiles another definition of a parameter's rule, or fails."""

    name: Name
    change: Change


class Step(Message, frozen=True):
    """In: ids and gradients for each name. A tensor's ids are empty."""

    names: list[Name]


class Create(Message, frozen=True):
    """In: no ids, and a tensor's initial values."""

    spec: Spec


class Assign(Message, frozen=True):
    """In: ids and values."""

    name: Name


Action = Step | Create | Assign | Compute


class Stage(Message, frozen=True):
    """The server checks the action and holds it, until the log says what becomes of it."""

    number: Count
    action: Action


class Collect(Message, frozen=True):
    """Extras: the encoded results of the asker's last writing function."""


class Exchange(Message, frozen=True):
    """From a server of another group. In: ids and changes for each name. Extras: ids and values for each of its own."""

    copy: Count
    names: list[Name]


Query = PullRows | PullPieces | CountRows | ReadChunk | Compute | Prepare | Stage | Collect | Exchange


class Request(Struct, frozen=True, array_like=True):
    need: Count  # the position of the log that must be applied first
    query: Query
    inputs: list[Blob]
    outputs: list[Blob]


class Reply(Struct, array_like=True, omit_defaults=True):
    """Inline outputs follow, but for the skipped ones, and then arrays of the sizes in `extras`."""

    numbers: list[int] = []
    skipped: list[Count] = []
    extras: list[Count] = []
    names: list[Name] = []
    failure: Failure | None = None  # then nothing follows
    notice: tuple[Count, Failure] | None = None  # an earlier entry failed on the asker's behalf, at this position
